"""`posthoc=` in the transformers trainer."""

import os
import re
import shutil
import warnings
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS
from transformers.utils.hub import hf_api

from fsdp_ema import EMAError, EMAWarning, cli
from fsdp_ema._process.report import log
from fsdp_ema.integrations.transformers import EMATrainer
from fsdp_ema.posthoc import PostHocEMA
from huggingface import TOKENS, as_launched, llama
from manual import run_example
from models import drift
from posthoc_runs import kill_all_ranks, power_average, record, run_until_killed, snapshot_steps
from ranks import on_ranks, run
from reference import assert_close, assert_same, files, read_export
from transformers_runs import DATA, arguments, plain, start


class Record(TrainerCallback):
    """Records each step's live weights, and calls `stop` at the step `stop_at`."""

    def __init__(self, folder, stop_at=None, stop=None):
        self.folder, self.stop_at, self.stop = folder, stop_at, stop

    def on_step_end(self, args, state, control, model, **_):
        record(model, self.folder, state.global_step)
        if state.global_step == self.stop_at:
            self.stop()


class GoAstray(TrainerCallback):
    """Spoils the weights after the checkpoint of step 6, so that any later snapshot would show."""

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 6:
            drift(model, step=0)


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss.item()


def search(trainer, **options):
    return trainer.posthoc.search(lambda: trainer.evaluate()["eval_loss"], **options)


def the_manuals_run(folder, resume_from):
    as_launched(fsdp=True)
    os.chdir(folder)
    args = arguments("run", "SHARDED_STATE_DICT", max_steps=9, save_steps=3, save_total_limit=1)
    args.gradient_accumulation_steps = 1
    args.per_device_eval_batch_size = 4
    recorder = Record(folder, None if resume_from else 8, kill_all_ranks)
    given = {"model": llama(seed=bool(resume_from)), "train": DATA, "held_out": DATA}
    callbacks = [*DEFAULT_CALLBACKS, recorder]
    if not resume_from:
        callbacks.append(GoAstray())
    with patch("transformers.trainer.DEFAULT_CALLBACKS", callbacks):
        names = run_example(
            "docs/posthoc.md",
            "With the transformers trainer",
            args=args,
            resume_from=resume_from,
            **given,
        )
    assert isinstance(names["trainer"].model.lm_head.weight, DTensor)
    return names["found"].sigma_rel, names["found"].losses


def test_a_killed_run_resumes_on_other_ranks_and_ships_what_the_search_reported(tmp_path):
    run_until_killed(2, the_manuals_run, tmp_path, None)
    sigma_rel, losses = run(3, the_manuals_run, tmp_path, True)[0]

    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-9"]
    # The killed run's steps 7 and 8 are still on the disk, and must not be mixed in.
    assert snapshot_steps(tmp_path / "run/snapshots") == [1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 9]
    assert len(losses) > 2
    for width, loss in losses.items():
        expected = power_average(tmp_path, width, range(1, 10))
        assert loss == pytest.approx(loss_of(plain(expected)), abs=2e-3)
    shipped = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert loss_of(shipped) == pytest.approx(losses[sigma_rel], abs=1e-6)
    assert losses[sigma_rel] == min(losses.values())


@pytest.mark.parametrize("ema", [False, {"validation": False}, {"validation": "both"}])
@on_ranks(0)
def test_the_search_works_whatever_the_usual_average_is_set_to(ema, tmp_path):
    trainer = start(tmp_path, 0, Record(tmp_path), ema=ema, posthoc=True)
    trainer.train()
    with warnings.catch_warnings():
        warnings.simplefilter("error", EMAWarning)
        found = search(trainer, sigma_rels=[0.05, 0.1])
    for width, loss in found.losses.items():
        expected = power_average(tmp_path, width, range(1, 7))
        assert loss == pytest.approx(loss_of(plain(expected)), abs=1e-5)


@on_ranks(0)
def test_a_search_in_mid_run_evaluates_the_candidates_and_leaves_training_alone(tmp_path):
    results = []
    callback = Record(tmp_path, 4, lambda: results.append(search(trainer, sigma_rels=[0.1])))
    trainer = start(tmp_path / "a", 0, callback, posthoc=True, save_strategy="no")
    trainer.train()
    expected = plain(power_average(tmp_path, 0.1, range(1, 5)))
    assert results[0].losses[0.1] == pytest.approx(loss_of(expected), abs=1e-5)

    without = start(tmp_path / "b", 0, save_strategy="no")
    without.train()
    assert_same(trainer.model, without.model)


@on_ranks(0)
def test_after_an_interrupt_the_search_waits_for_restore_live_weights(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    trainer = start(tmp_path, 0, Record(tmp_path, 5, interrupt), posthoc=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    for choose in (lambda: search(trainer), lambda: trainer.posthoc.synthesize(0.1)):
        with pytest.raises(EMAError, match=r"first call restore_live_weights\(\)"):
            choose()
    trainer.restore_live_weights()
    search(trainer, sigma_rels=[0.1]).ema.copy_to(trainer.model)
    trainer.save_model(tmp_path / "final")
    shipped = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_close(shipped, power_average(tmp_path, 0.1, range(1, 6)))


def by_the_command(folder):
    """Return the average of width 0.1 that the command makes from a run's output folder."""
    out = folder / "by-the-command.pt"
    assert cli.main(["posthoc", f"{folder}/snapshots", "--sigma-rel=0.1", f"--out={out}"]) == 0
    return read_export(out)


@on_ranks(0)
def test_a_resume_into_another_folder_finds_its_snapshots_and_leaves_the_old_run_alone(tmp_path):
    def resume(output, checkpoint, posthoc=True):
        trainer = start(tmp_path / output, 1, posthoc=posthoc, save_strategy="no")
        trainer.train(resume_from_checkpoint=str(tmp_path / checkpoint))
        return trainer.posthoc

    first = start(tmp_path / "a", 0, posthoc=True)
    first.train()
    expected = first.posthoc.synthesize(0.08).weights()
    old_files = files(tmp_path / "a")
    shutil.copytree(tmp_path / "a/checkpoint-4", tmp_path / "lone-checkpoint")
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    by_its_record = resume("b", "lone-checkpoint")
    assert files(tmp_path / "a") == old_files

    # This stands in for two file systems.
    no_links = patch.object(os, "link", side_effect=OSError("Invalid cross-device link"))
    with no_links, pytest.warns(EMAWarning, match="cannot be linked into"):
        not_linked = resume("c", "a/checkpoint-4")
    assert not_linked.directory == tmp_path / "a/snapshots"
    assert_same(not_linked.synthesize(0.08).weights(), expected)

    shutil.rmtree(tmp_path / "a")
    for posthoc in (by_its_record, resume("d", "moved/checkpoint-4")):
        assert snapshot_steps(posthoc.directory) == [1, 2, 3, 4, 5, 6]
        assert_same(posthoc.synthesize(0.08).weights(), expected)
    with pytest.warns(EMAWarning, match=r"snapshots step-1-.* are not in .*chosen"):
        resume("e", "moved/checkpoint-4", {"directory": tmp_path / "chosen"})
    with pytest.warns(EMAWarning, match="this run has no posthoc="):
        resume("f", "moved/checkpoint-4", None)


@on_ranks(0)
def test_the_command_and_a_later_process_reach_the_last_step(tmp_path):
    os.chdir(tmp_path)
    start("run", 0, Record(tmp_path), posthoc={"snapshot_every": 4}).train()
    expected = power_average(tmp_path, 0.1, range(1, 7))
    assert_close(by_the_command(tmp_path / "run"), expected)

    def distance(model):
        return (model.lm_head.weight - expected["lm_head.weight"]).norm().item()

    given = {"model": llama(1), "last_checkpoint": "run/checkpoint-6", "held_out_loss": distance}
    run_example("docs/posthoc.md", "Search in a later process", **given)
    assert_close(AutoModelForCausalLM.from_pretrained("chosen"), expected)


@pytest.mark.parametrize("ema", [False, True])
@on_ranks(0)
def test_a_schedule_free_optimizer_does_not_move_the_candidates(ema, tmp_path):
    options = {"optim": "schedule_free_adamw", "save_strategy": "no"}
    trainer = start(tmp_path, 0, Record(tmp_path), ema=ema, posthoc=True, **options)
    trainer.train()
    trainer.restore_live_weights()
    search(trainer, sigma_rels=[0.1]).ema.copy_to(trainer.model)
    trainer.evaluate()
    assert_close(trainer.model, power_average(tmp_path, 0.1, range(1, 7)))


@on_ranks(0)
def test_the_optimizer_can_be_freed_before_the_search(tmp_path):
    trainer = start(tmp_path, 0, ema=False, posthoc=True, max_steps=1, save_strategy="no")
    trainer.train()
    optimizer = weakref.ref(trainer.optimizer.optimizer)
    for holder in (trainer, trainer.callback_handler):
        holder.optimizer = holder.lr_scheduler = None
    trainer.accelerator.free_memory()  # this collects garbage too
    assert optimizer() is None


@on_ranks(0)
def test_the_live_weights_outlast_a_choice_that_tracks_more_than_the_usual_average(tmp_path):
    trainer = start(tmp_path, 0, Record(tmp_path), ema={"exclude": "*norm*"}, posthoc=True)
    trainer.train()
    trainer.posthoc.synthesize(0.1).copy_to(trainer.model)
    trainer.restore_live_weights()
    assert_same(trainer.model, torch.load(tmp_path / "live-6.pt"))


@on_ranks(2)
def test_with_no_usual_average_a_sharded_model_is_still_saved_and_rewound(tmp_path):
    as_launched(fsdp=True)
    options = {"fsdp": "SHARDED_STATE_DICT", "max_steps": 3}
    trainer = start(tmp_path, 0, Record(tmp_path), ema=False, posthoc=True, **options)
    trainer.train()
    trainer._load_from_checkpoint(f"{tmp_path}/checkpoint-2")
    trainer.posthoc.synthesize(0.1).copy_to(trainer.model)
    trainer.save_model(tmp_path / "final")
    shipped = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_close(shipped, power_average(tmp_path, 0.1, [1, 2]))


@on_ranks(0)
def test_a_retry_has_the_averages_and_a_resized_model_starts_them_again(tmp_path):
    trainer = start(tmp_path, 0, posthoc=True, max_steps=2)
    no_memory = patch.object(PostHocEMA, "__init__", side_effect=torch.OutOfMemoryError)
    with no_memory, pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    trainer.train()
    assert trainer.posthoc.step == 2

    trainer.model.resize_token_embeddings(13)
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.add_callback(Record(tmp_path))
    with pytest.warns(EMAWarning, match="resized after training, so the post-hoc averages start"):
        trainer.train()
    assert_close(trainer.posthoc.synthesize(0.1).weights(), power_average(tmp_path, 0.1, [1, 2]))


@on_ranks(0)
def test_it_can_be_added_at_a_resume_and_the_command_still_finds_the_usual_average(tmp_path):
    start(tmp_path, 0, max_steps=2).train()
    trainer = start(tmp_path, 1, Record(tmp_path), posthoc=True)
    with pytest.warns(EMAWarning, match="no post-hoc averages.*after step 2"):
        trainer.train(resume_from_checkpoint=True)
    assert_close(trainer.posthoc.emas[0.1].weights(), power_average(tmp_path, 0.1, range(3, 7)))

    assert cli.main(["export", str(tmp_path), str(tmp_path / "usual.pt")]) == 0
    assert_same(read_export(tmp_path / "usual.pt"), trainer.ema.weights())


@pytest.mark.parametrize("only_model", [False, True])
@on_ranks(0)
def test_the_best_checkpoint_takes_the_averages_back_if_it_has_them(only_model, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    best |= {"eval_steps": 2, "save_only_model": only_model}
    trainer = start(tmp_path, 0, Record(tmp_path), posthoc=True, **best)
    trainer.train()
    assert trainer.state.best_global_step == 2
    steps = range(1, 7 if only_model else 3)
    assert_close(trainer.posthoc.synthesize(0.1).weights(), power_average(tmp_path, 0.1, steps))
    assert_close(by_the_command(tmp_path), power_average(tmp_path, 0.1, steps))


@pytest.mark.parametrize("kind", ["fp32", "fp16", "lora with a reference"])
@on_ranks(0)
def test_the_log_says_how_much_disk_the_snapshots_take(kind, tmp_path):
    class WithReference(EMATrainer):
        ref_model = None

    sizes = {"vocab_size": 4000, "hidden_size": 128, "intermediate_size": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    options = {"posthoc": {"snapshot_every": 2, "snapshot_dtype": kind}}
    if kind.startswith("lora"):
        model = get_peft_model(model, LoraConfig(r=256, target_modules=["q_proj", "up_proj"]))
        options = {"posthoc": {"snapshot_every": 2}, "reference_ema": {"decay": 0.5}}
    args = arguments(tmp_path, save_strategy="no", max_steps=5)
    with patch.object(log, "warning") as logged:
        WithReference(model, args, train_dataset=DATA, **options).train()

    ((line,),) = [call.args for call in logged.call_args_list]
    megabytes = float(re.search(r"will write 3, with ([\d.]+)MB in all", line)[1])
    on_disk = sum(path.stat().st_size for path in tmp_path.glob("snapshots/*/*"))
    assert megabytes * 1e6 == pytest.approx(on_disk, rel=0.04)
    assert len(list(tmp_path.glob("snapshots/frozen-*"))) == kind.startswith("lora")


@on_ranks(0)
def test_the_snapshots_are_not_uploaded_to_the_hub(tmp_path):
    """The Hub's client is a stand-in here, which only applies the client's own filter."""
    uploaded = set()

    def upload_folder(folder_path, ignore_patterns, **_):
        paths = [path for path in Path(folder_path).rglob("*") if path.is_file()]
        names = [path.relative_to(folder_path).as_posix() for path in paths]
        uploaded.update(filter_repo_objects(names, ignore_patterns=ignore_patterns))

    trainer = start(tmp_path, 0, posthoc=True, max_steps=2)
    trainer.model.model.norm.requires_grad_(False)
    trainer.train()
    (tmp_path / "step-1-20260101").mkdir()
    (tmp_path / "step-1-20260101/sample.png").touch()
    trainer.hub_model_id = "nobody/nothing"
    trainer.push_in_progress = None
    with (
        patch.object(hf_api(), "upload_folder", upload_folder),
        patch.object(trainer, "create_model_card"),
    ):
        trainer.push_to_hub()
        trainer._push_from_checkpoint(str(tmp_path / "checkpoint-2"))
    assert "model.safetensors" in uploaded and list(tmp_path.glob("snapshots/frozen-*"))
    assert [name for name in uploaded if "/" in name] == ["step-1-20260101/sample.png"]


@pytest.mark.parametrize(
    ("posthoc", "words"),
    [
        ({"snapshot_evry": 5}, "posthoc has the unknown key.*Did you mean 'snapshot_every'"),
        ({"decay": 0.9}, "widths are sigma_rels"),
        ({"snapshot_every": 0}, "at least 1"),
        ({"sigma_rels": "0.05, 0.5"}, "sigma_rel"),
        ({"sigma_rels": []}, "different numbers"),
        ({"snapshot_dtype": "bf16"}, "snapshot_dtype must be"),
        ({"dtype": "bf16"}, "too coarse"),
        ("runs/snapshots", "must be a mapping"),
    ],
)
def test_bad_settings_are_refused_before_the_trainer_is_made(posthoc, words):
    with pytest.raises(ValueError, match=words):
        EMATrainer(posthoc=posthoc)


@on_ranks(0)
def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    trainer = start(tmp_path, 0, posthoc={"directory": tmp_path / "file/snapshots"})
    with pytest.raises(EMAError, match="does not start, since its snapshots would fail"):
        trainer.train()
    assert_same(trainer.model, llama())
