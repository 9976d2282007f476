"""The trainers' checkpoints of release 0.2 resume. Never rewrite fixtures/release-0.2.

That release (commit a60afd5) wrote them with:

    PYTHONPATH=<its checkout>:tests/support python tests/integrations/test_release_0_2_runs.py DIR

Each run has four steps, and was saved after the second. Beside its checkpoint, `expected.pt` has
the live weights and the average as they were at steps 2 and 4 of the unbroken run.
"""

import os
import shutil
import sys
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments

from fsdp_ema import cli
from fsdp_ema.integrations.lightning import EMACallback
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import TOKENS, as_launched, llama
from models import whole
from older_torch import FSDP_SUMS_GRADIENTS
from ranks import rank, run, world_size
from reference import assert_close, assert_same, pick

SAVED = Path(__file__).parents[1] / "fixtures/release-0.2"
# The world size of each run. 0 is one process with no process group.
LIGHTNING_RUNS = {"lightning": 0, "lightning-teacher": 0, "lightning-fsdp": 2}
TRANSFORMERS_RUNS = {"transformers": 0, "transformers-lora": 0, "transformers-fsdp": 2}
RUNS = LIGHTNING_RUNS | TRANSFORMERS_RUNS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def weights_of(model, ema):
    return {"live": whole(model), "average": whole(ema.weights())}


def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


class Module(lightning.pytorch.LightningModule):
    def __init__(self, seed, has_teacher=False):
        super().__init__()
        torch.manual_seed(seed)
        self.net = net()
        self.teacher = net().requires_grad_(False) if has_teacher else None

    def configure_model(self):
        if self.device_mesh and not isinstance(self.net[0].weight, DTensor):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, *_):
        inputs = torch.arange(8.0).view(4, 2).sin() * (self.global_step + 1)
        ranks_summed = world_size() if FSDP_SUMS_GRADIENTS else 1
        return self.net(inputs).sub(1).square().mean() / ranks_summed

    def validation_step(self, *_):
        self.validated = whole(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.5)


class AlreadyLaunched(LightningEnvironment):
    creates_processes_externally = True


def lightning_trainer(name, *callbacks):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = dict.fromkeys(quiet, False)
    if name == "lightning-fsdp":
        os.environ.update(LOCAL_RANK=str(rank()), MASTER_PORT="1")  # the group exists already
        options["plugins"] = [AlreadyLaunched()]
        options["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(world_size(), 1)
    average = EMACallback(0.5, target="teacher") if name == "lightning-teacher" else EMACallback()
    return lightning.pytorch.Trainer(
        max_epochs=4,
        accelerator="cpu",
        devices=world_size(),
        use_distributed_sampler=False,
        callbacks=[average, *callbacks],
        **options,
    )


def train_in_lightning(name, resume_from=None):
    """The weights after each step. A run that is not resumed saves into the working directory."""
    seen = {}

    class Record(lightning.pytorch.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen[trainer.global_step] = weights_of(module, trainer.callbacks[0].ema)
            if trainer.global_step == 2:
                trainer.save_checkpoint("step-2.ckpt")
                trainer.save_checkpoint("weights-only.ckpt", weights_only=True)

    module = Module(seed=1 if resume_from else 0, has_teacher=name == "lightning-teacher")
    ckpt_path = resume_from and resume_from / "step-2.ckpt"
    lightning_trainer(name, Record()).fit(module, DataLoader([0]), ckpt_path=ckpt_path)
    return seen


def divide_the_loss_by_the_ranks(model, inputs, output):
    output.loss = output.loss / world_size()


def train_in_transformers(name, resume_from=None):
    """The weights after each step. It saves into the working directory."""
    seen = {}

    class Record(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen[state.global_step] = weights_of(model, trainer.ema)

    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.5, "optim": "sgd"}
    model = llama(seed=1 if resume_from else 0)
    if name == "transformers-lora":  # its frozen base is in no checkpoint
        model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    if name == "transformers-fsdp":
        as_launched(fsdp=True)
        if FSDP_SUMS_GRADIENTS:
            model.register_forward_hook(divide_the_loss_by_the_ranks)
        options |= {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
    arguments = TrainingArguments(".", use_cpu=True, disable_tqdm=True, **options)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = EMATrainer(model, arguments, train_dataset=data, callbacks=[Record()])
    trainer.train(resume_from and str(resume_from / "checkpoint-2"))
    return seen


def train(name, folder, resume_from=None):
    os.chdir(folder)  # so that no stored file names an absolute path
    train_there = train_in_lightning if name in LIGHTNING_RUNS else train_in_transformers
    return train_there(name, resume_from)


def write(root):
    for name, world in RUNS.items():
        (folder := root / name).mkdir(parents=True)
        seen = run(world, train, name, folder)[0]
        torch.save(pick(seen, (2, 4)), folder / "expected.pt")
        shutil.rmtree(folder / "checkpoint-4", ignore_errors=True)
        (folder / "checkpoint-2/training_args.bin").unlink(missing_ok=True)  # it is never read


def expected(name, step):
    return torch.load(SAVED / name / "expected.pt")[step]


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_as_the_unbroken_one_did(name, tmp_path):
    if name in TRANSFORMERS_RUNS and np.__version__ < "2":
        pytest.skip("transformers stored its random state with NumPy 2")
    seen = run(RUNS[name], train, name, tmp_path, SAVED / name)[0]
    assert list(seen) == [3, 4]
    assert_close(seen[4]["live"], expected(name, 4)["live"])
    assert_close(seen[4]["average"], expected(name, 4)["average"])


@pytest.mark.parametrize("name", RUNS)
def test_the_command_exports_the_saved_average(name, tmp_path):
    saved = SAVED / name / ("step-2.ckpt" if name in LIGHTNING_RUNS else "checkpoint-2")
    out = tmp_path / "ema.safetensors"
    assert cli.main(["export", str(saved), str(out), "--tracked-only"]) == 0
    average = expected(name, 2)["average"]
    assert_same(pick(load_file(out), average), average)


def validate(name, file):
    module = Module(seed=1, has_teacher=name == "lightning-teacher")
    lightning_trainer(name).validate(module, DataLoader([0]), SAVED / name / file, verbose=False)
    return module.validated


@pytest.mark.parametrize("file", ["step-2.ckpt", "weights-only.ckpt"])
@pytest.mark.parametrize("name", LIGHTNING_RUNS)
def test_lightning_validates_the_saved_average(name, file):
    validated = run(RUNS[name], validate, name, file)[0]
    average = expected(name, 2)["average"]
    assert_same(pick(validated, average), average)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
