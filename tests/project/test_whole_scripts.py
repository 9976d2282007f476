"""The scripts that open the manual's pages, run as they stand, and the examples that extend them.

Those of TRL, DeepSpeed and torchtitan run in `tests/trainers/`.
"""

import os

import lightning.pytorch
import pytest
import torch
from diffusers import DDPMPipeline
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from fsdp_ema import cli, schedules
from huggingface import as_launched
from manual import as_under_torchrun, examples, run_example, run_script
from models import whole
from ranks import barrier, on_ranks, run
from reference import Reference, assert_close, assert_same, pick

DEFAULT = schedules.Rational(0.9999)
TOLERANCE = 2e-5  # float32 against float64, over a few hundred steps


def without_the_last_line(script):
    """Leave out the line that ends the process group, so that a test can still gather tensors."""
    body, last_line = script.rstrip().rsplit("\n", 1)
    assert last_line in ("dist.destroy_process_group()", "accelerator.end_training()")
    return body


def run_the_guide(folder):
    os.chdir(folder)
    _store = as_under_torchrun()
    (script,) = examples("docs/guide.md", "Guide")
    names, reference = run_script(script, lambda names: names["model"], DEFAULT)
    assert isinstance(names["model"][0].weight, DTensor)
    return reference.average, names["live_loss"].item(), names["average_loss"].item()


def run_again(folder, page, heading):
    os.chdir(folder)
    _store = as_under_torchrun()
    return run_example(page, heading)["done"]


def test_the_guide_exports_the_average_and_resumes_on_other_ranks(tmp_path):
    average, live_loss, average_loss = run(2, run_the_guide, tmp_path)[0]
    exported = load_file(tmp_path / "runs/guide/ema.safetensors")
    assert_close(exported, average, TOLERANCE)
    assert average_loss < live_loss

    assert run(1, run_again, tmp_path, "docs/guide.md", "Guide") == [200]
    assert_same(load_file(tmp_path / "runs/guide/ema.safetensors"), exported)


def run_the_teacher(folder):
    os.chdir(folder)
    _store = as_under_torchrun()
    (script,) = examples("docs/teachers.md", "A momentum teacher")
    momentum = schedules.Cosine(0.996, 1.0, steps=100)
    names, reference = run_script(
        without_the_last_line(script), lambda names: names["student"], momentum
    )
    teacher = whole(names["teacher"])
    assert_close(teacher, pick(reference.average, teacher), TOLERANCE)
    assert "predictor.weight" not in names["ema"].weights()
    barrier()  # rank 0 has the store, so it must not leave first
    return teacher


def test_the_teacher_is_the_average_and_is_exported_and_resumed(tmp_path):
    teacher = run(2, run_the_teacher, tmp_path)[0]
    encoder = {name.removeprefix("encoder."): value for name, value in teacher.items()}
    assert_same(load_file(tmp_path / "runs/teacher/encoder.safetensors"), encoder)

    assert run(1, run_again, tmp_path, "docs/teachers.md", "A momentum teacher") == [100]
    assert_same(load_file(tmp_path / "runs/teacher/encoder.safetensors"), encoder)


TRANSFORMERS = "docs/transformers.md"


@on_ranks(0)
def test_transformers_saves_the_average_and_a_second_stage_starts_from_it(tmp_path):
    os.chdir(tmp_path)
    (script,) = examples(TRANSFORMERS, "transformers")
    names, first = run_script(script, lambda names: names["model"], DEFAULT)
    saved = AutoModelForCausalLM.from_pretrained("runs/transformers/final")
    assert_close(saved, first.average, TOLERANCE)

    second = run_example(TRANSFORMERS, "Start a second stage", **names)["trainer"]
    assert second.ema.step == 10
    assert_close(second.model, saved, 1e-3)  # ten steps at the default learning rate
    assert not torch.equal(second.model.lm_head.weight, saved.lm_head.weight)


@on_ranks(2)
def test_transformers_under_fsdp2(tmp_path):
    as_launched(fsdp=True)
    os.chdir(tmp_path)
    (script,) = examples(TRANSFORMERS, "transformers")
    (arguments,) = examples(TRANSFORMERS, "Under FSDP2")
    script = script.replace("trainer = ", f"{arguments}trainer = ").replace("=40", "=20")
    names, reference = run_script(script, lambda names: names["model"], DEFAULT)
    assert isinstance(names["model"].lm_head.weight, DTensor)

    barrier()
    exported = f"model-{os.environ['RANK']}"
    assert cli.main(["export", "runs/transformers/checkpoint-20", exported]) == 0
    for folder in ("runs/transformers/final", exported):
        assert_close(AutoModelForCausalLM.from_pretrained(folder), reference.average, TOLERANCE)


LIGHTNING = "docs/lightning.md"


@on_ranks(0)
def test_lightning_exports_the_average_and_its_checkpoint_loads_as_that(tmp_path):
    os.chdir(tmp_path)
    (script,) = examples(LIGHTNING, "Lightning")
    names, reference = run_script(script, lambda names: names["module"], DEFAULT)
    assert_close(load_file("runs/lightning/ema.safetensors"), reference.average, TOLERANCE)

    assert cli.main(["export", "runs/lightning/last.ckpt", "ema.safetensors"]) == 0
    assert_close(load_file("ema.safetensors"), reference.average, TOLERANCE)
    assert names["best"].best_model_path.endswith("step=96.ckpt")  # the last is the best
    averaged = run_example(LIGHTNING, "Load the average for inference", **names)["averaged"]
    assert_close(averaged, reference.average, TOLERANCE)

    starts = []
    names["Regressor"].on_train_start = lambda module: starts.append(whole(module))
    second = run_example(LIGHTNING, "Start a second stage", **names)["trainer"]
    assert_same(starts[0], averaged)
    assert second.callbacks[0].ema.step == 32


class GAN(lightning.pytorch.LightningModule):
    """Its critic steps in each batch, and its generator in every third."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(2, 3)
        self.critic = nn.Linear(3, 1)
        self.automatic_optimization = False
        self.reference = Reference(self.generator, DEFAULT)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 0.1) for net in (self.generator, self.critic)]

    def training_step(self, _, index):
        for_generator, for_critic = self.optimizers()
        self.take_step(for_critic, sign=1)
        if index % 3 == 2:
            self.take_step(for_generator, sign=-1)
            self.reference.update()

    def take_step(self, optimizer, sign):
        with optimizer.toggle_model():  # which freezes the other network meanwhile
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.generator(torch.randn(4, 2))).mean())
            optimizer.step()


@on_ranks(0)
def test_a_gan_under_lightning_averages_the_generator_at_its_own_steps(tmp_path):
    os.chdir(tmp_path)
    gan = GAN()
    given = {"L": lightning, "gan": gan, "train_loader": DataLoader(range(10))}
    callback = run_example(LIGHTNING, "A GAN", **given)["callback"]
    assert callback.ema.step == 3
    assert_close(load_file("generator.safetensors"), gan.reference.average)


class SelfSupervised(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(2, 3)
        self.teacher = nn.Linear(2, 3)
        self.predictor = nn.Linear(3, 3)
        self.reference = Reference(self.student, 0.996)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    def training_step(self, _):
        inputs = torch.randn(4, 2)
        return (self.predictor(self.student(inputs)) - self.teacher(inputs)).square().mean()

    def on_train_batch_end(self, *_):
        self.reference.update()
        self.trained_student = whole(self.student)


@on_ranks(0)
def test_a_teacher_under_lightning_leaves_the_student_alone_and_is_exported(tmp_path):
    os.chdir(tmp_path)
    module = SelfSupervised()
    given = {"L": lightning, "module": module, "train_loader": DataLoader(range(5))}
    trainer = run_example(LIGHTNING, "A teacher inside the module", **given)["trainer"]
    assert_same(module.student, module.trained_student)

    path = trainer.checkpoint_callback.best_model_path
    assert cli.main(["export", path, "teacher.safetensors", "--key", "state_dict.teacher"]) == 0
    assert_close(load_file("teacher.safetensors"), module.reference.average)


def run_under_accelerate(folder, name, model_name):
    """Run a page's script twice. The second run finds the state, and has no step left."""
    if torch.distributed.is_initialized():
        as_launched(fsdp=False)
    os.chdir(folder)
    (script,) = examples(f"docs/{name}.md", name)
    script = without_the_last_line(script)

    def find_model(names):
        return names["accelerator"].unwrap_model(names[model_name])

    first, reference = run_script(script, find_model, DEFAULT)
    barrier()
    second, stepped = run_script(script, find_model, DEFAULT)
    assert (second["ema"].step, stepped) == (first["ema"].step, None)
    return reference.average


@pytest.mark.parametrize("world", [0, 2])
def test_accelerate_exports_the_average_and_resumes(world, tmp_path):
    average = run(world, run_under_accelerate, tmp_path, "accelerate", "model")[0]
    assert_close(load_file(tmp_path / "runs/accelerate/ema.safetensors"), average, TOLERANCE)


@pytest.mark.parametrize("world", [0, 2])
def test_diffusers_saves_a_pipeline_with_the_average_and_resumes(world, tmp_path):
    average = run(world, run_under_accelerate, tmp_path, "diffusers", "unet")[0]
    pipeline = DDPMPipeline.from_pretrained(tmp_path / "runs/diffusers/pipeline")
    assert_close(pipeline.unet, average, TOLERANCE)
