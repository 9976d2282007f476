"""What holds once training has ended, beyond what `test_sequences.py` draws at random."""

import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import lightning.pytorch
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer, TrainerCallback

from accelerator import on_an_accelerator
from fsdp_ema import EMA, EMAError, EMAWarning
from fsdp_ema._core.torch import comparing, overwriting
from fsdp_ema.integrations._run import Run
from fsdp_ema.integrations.lightning import EMACallback
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import as_launched, llama, logits
from lightning_runs import batches, make_module, make_trainer
from models import Net, follow, outputs, train, whole
from ranks import on_ranks, rank
from reference import assert_close, assert_same, pick
from transformers_runs import DATA, Follow, arguments, opened, partly_trained, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def ended_run(model):
    ema = EMA(model, 0.5)
    follow(model, range(4), ema)
    live, run = whole(model), Run(ema)
    run.write_final([])
    return run, live


@on_an_accelerator
def test_the_live_weights_wait_on_the_host_and_outlast_a_move_and_an_exact_cast(kind):
    run, live = ended_run(model := Net().to(torch.bfloat16).to(kind))
    assert all(value.is_cpu for value in run._waiting._on_host.values())
    model.to("cpu").float()
    run.prepare_to_train(bool)
    assert_close(model, live, 0)


def test_an_interrupted_exchange_leaves_one_whole_set_of_weights():
    run, live = ended_run(model := Net())
    average, overwrite, calls = whole(model), overwriting.overwrite, []

    def interrupted(*args, **kwargs):
        calls.append(overwrite(*args, **kwargs))
        if len(calls) == 3:
            raise KeyboardInterrupt

    with patch.object(overwriting, "overwrite", interrupted), pytest.raises(KeyboardInterrupt):
        run.restore_live_weights()
    assert_same(model, average)
    run.restore_live_weights()
    assert_same(model, live)


def test_changed_statistics_and_frozen_weights_are_no_reason_to_give_the_live_weights_up():
    model = Net()
    model.gate.requires_grad_(False)
    run, live = ended_run(model)
    model.norm.running_mean.add_(1), model.gate.bias.add_(1)
    run.prepare_to_train(bool)
    assert_same(model, live | {"gate.bias": live["gate.bias"] + 1})


def test_a_head_of_another_size_cannot_take_the_live_weights_and_trains_on_as_it_stands():
    run, _ = ended_run(model := Net())
    model.gate = nn.Linear(8, 2)
    before = whole(model)
    with pytest.raises(EMAError, match=r"gate.weight, gate.bias were removed, merged, resized"):
        run.restore_live_weights()
    with pytest.warns(EMAWarning, match="averages are given up"):
        run.prepare_to_train(bool)
    run.ema.update()
    assert_same(model, before)


def test_an_interrupt_while_the_ending_hashes_the_model_keeps_the_live_weights():
    ema = EMA(model := Net(), 0.5)
    follow(model, range(4), ema)
    live, run = whole(model), Run(ema)
    interrupted = patch.object(comparing, "value_fingerprint", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        run.end_training([])
    run.restore_live_weights()
    assert_same(model, live)


def test_showing_the_live_weights_in_a_cast_model_does_not_round_them():
    run, live = ended_run(model := Net())
    model.to(torch.bfloat16)
    with run.showing_live():
        assert_close(model, live, 1e-2)
    model.float()
    run.restore_live_weights()
    assert_same(model, live)


def test_a_schedule_free_optimizer_gets_its_modes_back_when_the_users_own_loop_steps_it():
    from schedulefree import AdamWScheduleFree

    ema = EMA(model := Net(), 0.5)
    (optimizer := AdamWScheduleFree(model.parameters())).train()
    train(model, optimizer, range(4), ema.update)
    optimizer.eval()
    Run(ema).write_final([optimizer])
    optimizer.train()
    assert not optimizer.param_groups[0]["train_mode"]
    train(model, optimizer, range(1))  # which would raise in eval mode
    optimizer.eval()
    assert not optimizer.param_groups[0]["train_mode"]


# Lightning


def fitted(folder, decay=0.5, steps=6):
    module, callback = make_module(), EMACallback(decay)
    trainer = make_trainer(folder, callback)
    trainer.fit(module, batches(steps), batches(1))
    return module, callback, trainer


def test_the_ending_and_a_weights_only_checkpoint_warn_of_an_average_that_is_mostly_its_start(
    tmp_path,
):
    with pytest.warns(EMAWarning, match="still 94% the weights that it started from"):
        *_, trainer = fitted(tmp_path, 0.999, steps=64)
    with pytest.warns(EMAWarning, match="still 94%"):
        trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_weights_only=True)
    trainer = make_trainer(
        tmp_path, EMACallback(0.9), saver, enable_checkpointing=True, max_epochs=9
    )
    with pytest.warns(EMAWarning, match="still 73%"):
        trainer.fit(make_module(), batches(3))


def test_a_weights_only_checkpoint_counts_as_both_live_and_averaged(tmp_path):
    module, callback, trainer = fitted(tmp_path)
    trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    stored = whole(module)
    make_trainer(tmp_path, callback).fit(module, batches(2))
    trainer.validate(module, batches(1), path, verbose=False)
    assert "ema/distance" not in trainer.callback_metrics
    callback.restore_live_weights()
    assert_same(module, stored)
    assert callback.ema.step == 6
    assert_same(callback.ema.weights(), pick(stored, callback.ema.weights()))


@pytest.mark.parametrize("release", ["release 0.1", "WeightAveraging"])
def test_evaluating_an_older_or_another_librarys_checkpoint_ends_with_its_average(
    release, tmp_path
):
    module, callback, trainer = fitted(tmp_path)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    stored = torch.load(path)
    if release == "release 0.1":
        stored["state_dict"] = stored.pop("current_model_state")
    else:
        del stored["fsdp_ema"]
    torch.save(stored, path)
    other = make_module(seed=1)
    make_trainer(tmp_path, its_callback := EMACallback(0.5)).validate(other, batches(1), path)
    assert_same(other, module)
    callback.restore_live_weights(), its_callback.restore_live_weights()
    assert_same(other, module)


def test_the_modules_last_hooks_see_the_live_weights_and_then_the_average(tmp_path):
    def restore_too_early():
        with pytest.raises(EMAError, match="is for after training"):
            callback.restore_live_weights()

    module, callback, seen = make_module(), EMACallback(0.5), []
    module.on_train_end = module.on_fit_end = lambda: seen.append(whole(module))
    module.on_train_epoch_end = restore_too_early
    make_trainer(tmp_path, callback).fit(module, batches(6))
    assert_same(seen[1], module)
    callback.restore_live_weights()
    assert_same(seen[0], module)
    assert not torch.equal(*(each["net.gate.weight"] for each in seen))


def test_an_earlier_callback_finds_the_average_at_the_end_and_may_load_other_weights(tmp_path):
    def load(*_):
        assert_same(pick(whole(module), callback.ema.weights()), callback.ema.weights())
        module.load_state_dict(other.state_dict())

    module, other, callback = make_module(), make_module(seed=4), EMACallback(0.5)
    earlier = lightning.pytorch.callbacks.LambdaCallback(on_fit_end=load)
    make_trainer(tmp_path, earlier, callback).fit(module, batches(6))
    assert_same(module, other)


@pytest.mark.parametrize("change", ["weights", "statistics"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp_sharded", "fsdp_one_file"])
@on_ranks(2)
def test_a_resume_with_no_step_left_ends_with_the_model_as_it_was_saved(strategy, change, tmp_path):
    def fit(module, **resuming):
        trainer = make_trainer(tmp_path, callback := EMACallback(0.5), strategy=strategy)
        trainer.fit(module, batches(6), **resuming)
        return module, callback

    first, _ = fit(make_module())
    changed = first.net.gate.weight if change == "weights" else first.net.norm.running_mean
    changed.data.add_(1)
    first.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    requeued, callback = fit(make_module(seed=1), ckpt_path=path)
    assert_same(requeued, first)
    assert callback.ema.step == 6


def test_an_evaluated_checkpoint_keeps_its_live_weights_when_the_trainer_casts_the_module(tmp_path):
    def with_a_slow_weight():
        module = make_module()
        module.slow = nn.Parameter(torch.ones(()))
        module.on_train_start = lambda: starts.append(whole(module))
        return module

    # In bfloat16 this weight's average is its live value, and in float32 it is not.
    starts, first, callback = [], with_a_slow_weight(), EMACallback(0.5)
    first.on_before_optimizer_step = lambda _: first.slow.data.fill_(
        1.5 if first.global_step else 1
    )
    first.on_train_end = lambda: first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    make_trainer(tmp_path, callback, precision="bf16-true").fit(first, batches(12))
    assert callback.ema.weights()["slow"] != first.slow == 1.5
    callback.restore_live_weights()

    trainer = make_trainer(tmp_path, EMACallback(0.5), precision="bf16-true")
    (second := with_a_slow_weight()).validation_step = lambda *_: None
    trainer.validate(second, batches(1), tmp_path / "last.ckpt", verbose=False)
    trainer.fit(second, batches(1))
    assert_same(starts[-1], first)


def test_a_layer_that_is_frozen_now_is_evaluated_as_weight_averaging_stored_it(tmp_path):
    module, path = make_module(), tmp_path / "last.ckpt"
    theirs = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)
    module.on_train_start = lambda: None
    module.on_train_epoch_end = lambda: module.trainer.save_checkpoint(path)
    make_trainer(tmp_path, theirs).fit(module, batches(6))
    (tested := make_module(seed=1)).net.gate.requires_grad_(False)
    make_trainer(tmp_path, EMACallback(0.5)).test(tested, batches(1), path, verbose=False)
    assert_same(tested, torch.load(path)["state_dict"])


@pytest.mark.parametrize("tool", ["Tuner", "LearningRateFinder"])
def test_a_search_for_the_learning_rate_leaves_no_trace(tool, tmp_path):
    def fit_twice(searches):
        module, callback = make_module(), EMACallback(0.5)
        module.lr = 0.1
        for _ in range(2):
            finder = lightning.pytorch.callbacks.LearningRateFinder(
                num_training_steps=3, update_attr=False
            )
            finders = [finder] * (searches and tool == "LearningRateFinder")
            if searches and tool == "Tuner":
                tuner = Tuner(make_trainer(tmp_path, callback))
                tuner.lr_find(module, batches(3), num_training=3, update_attr=False)
            module.training_step = lambda *_: module.net(torch.arange(5)).square().mean()
            with warnings.catch_warnings():
                warnings.simplefilter("error", EMAWarning)
                make_trainer(tmp_path, *finders, callback).fit(module, batches(4))
        return module

    assert_same(fit_twice(searches=True), fit_twice(searches=False))


def test_a_module_that_was_merged_after_training_is_tested_and_saved_as_it_stands(tmp_path):
    module, callback = make_module(), EMACallback(0.5)
    module.on_train_start = lambda: None
    module.net = get_peft_model(module.net, LoraConfig(target_modules=["up"]))
    (trainer := make_trainer(tmp_path, callback)).fit(module, batches(6), batches(1))
    module.net.merge_adapter()
    with pytest.raises(EMAError, match="unmerge_adapter"):
        callback.restore_live_weights()
    module.net = module.net.merge_and_unload()
    trainer.test(module, batches(1), verbose=False)
    torch.testing.assert_close(module.seen[-1], module.seen[-2])
    with pytest.warns(EMAWarning, match="has only the model as it stands"):
        trainer.save_checkpoint(tmp_path / "merged.ckpt")
    assert_same(type(module).load_from_checkpoint(tmp_path / "merged.ckpt"), module)


def test_a_merge_before_the_ending_gets_a_warning_and_lets_the_script_go_on(tmp_path):
    module = make_module()
    module.on_train_start = lambda: None
    module.net = get_peft_model(module.net, LoraConfig(target_modules=["up"]))
    module.on_train_end = module.net.merge_adapter
    with pytest.warns(EMAWarning, match="still holds the live weights.*unmerge_adapter"):
        make_trainer(tmp_path, EMACallback(0.5)).fit(module, batches(6))


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("call", ["a mistyped path", "no epoch left", "lr_find"])
def test_a_fit_that_never_trains_leaves_the_ending_as_it_was(call, is_changed, tmp_path):
    module, callback, trainer = fitted(tmp_path)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    if is_changed:
        module.load_state_dict(make_module(seed=4).state_dict())
    before, module.lr = whole(module), 0.1
    if call == "a mistyped path":
        with pytest.raises(FileNotFoundError):
            trainer.fit(module, batches(6), ckpt_path=tmp_path / "lats.ckpt")
    elif call == "no epoch left":
        trainer.fit(module, batches(6))
    else:
        tuner = Tuner(make_trainer(tmp_path, callback))
        tuner.lr_find(module, batches(3), num_training=3, update_attr=False)
    assert_same(module, before)
    trainer.test(module, batches(1), verbose=False)
    assert torch.equal(module.seen[-1], outputs(module.net))
    if not (is_changed and call == "lr_find"):
        callback.restore_live_weights()
        live = torch.load(tmp_path / "last.ckpt")["current_model_state"]
        assert_same(*(pick(each, callback.ema.weights()) for each in (whole(module), live)))


def test_a_callback_that_the_module_makes_anew_for_each_call_goes_on_with_the_run(tmp_path):
    def fit_test_and_fit(make_callbacks):
        module, trainer = make_module(), make_trainer(tmp_path)
        module.configure_callbacks = make_callbacks
        trainer.fit(module, batches(4))
        trainer.test(module, batches(1), verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, batches(4))
        return module, trainer

    module, trainer = fit_test_and_fit(lambda: [EMACallback(lambda n: 0.5)])
    assert trainer.callbacks[0].ema.step == 8
    trainer.callbacks[0].restore_live_weights()
    assert_same(module, fit_test_and_fit(list)[0])


def test_a_resume_that_fails_half_way_loses_neither_set_of_weights(tmp_path):
    module, callback, trainer = fitted(tmp_path)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    stored, final = torch.load(path), whole(module)
    other = make_module(seed=3).state_dict() | {"unexpected": torch.zeros(1)}
    other["net.norm.num_batches_tracked"] += 6
    torch.save(stored | {"state_dict": other, "current_model_state": other}, path)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        trainer.fit(module, batches(6), ckpt_path=path)
    assert_same(module, final)
    callback.restore_live_weights()
    assert_same(module, stored["current_model_state"])


def test_a_resume_from_weights_alone_is_refused_and_loses_nothing(tmp_path):
    module, callback, trainer = fitted(tmp_path)
    trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    make_trainer(tmp_path, callback).fit(module, batches(6))
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    before = torch.load(tmp_path / "last.ckpt")
    average = before["fsdp_ema"]["shadow"]
    with pytest.raises(EMAError, match="has only the weights"):
        make_trainer(tmp_path, callback).fit(module, batches(6), ckpt_path=path)
    assert callback.ema.step == 12
    assert_same(callback.ema.state_dict()["shadow"], average)
    assert_same(module, before["state_dict"])
    callback.restore_live_weights()
    assert_same(module, before["current_model_state"])


def test_a_replacing_callbacks_filter_counts_by_the_tensors_that_it_picks(tmp_path):
    def fit_without(layer):
        callback = EMACallback(0.5, exclude=lambda name, _: layer in name)
        trainer.callbacks = [callback]
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, batches(3))
        return callback.ema

    module, trainer = make_module(), make_trainer(tmp_path, max_epochs=0)
    assert fit_without("gate") is fit_without("net.gate.")
    with pytest.warns(EMAWarning, match="replaced one with other settings"):
        assert "net.gate.weight" in fit_without("norm").state_dict()["shadow"]


def test_a_replacing_callback_brings_its_own_decay_or_says_that_it_starts_anew(tmp_path):
    module, first, trainer = fitted(tmp_path)
    trainer.callbacks, trainer.fit_loop.max_epochs = [second := EMACallback(0.25)], 2
    trainer.fit(module, batches(6))
    assert second.ema is first.ema and (second.ema.step, second.ema.last_decay) == (12, 0.25)
    trainer.callbacks, trainer.fit_loop.max_epochs = [third := EMACallback(update_every=2)], 3
    with pytest.warns(EMAWarning, match="replaced one with other settings"):
        trainer.fit(module, batches(6))
    assert third.ema.step == 6


def test_an_average_that_is_not_validated_outlasts_a_weights_only_checkpoint(tmp_path):
    module, other = make_module(), EMACallback(0.9, validate=False)
    (trainer := make_trainer(tmp_path, EMACallback(0.5), other)).fit(module, batches(6))
    before, final = whole(other.ema.weights()), whole(module)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    other.restore_live_weights()  # on either callback
    assert not torch.equal(module.net.gate.weight, final["net.gate.weight"])
    trainer.test(module, batches(1), tmp_path / "weights.ckpt", verbose=False)
    assert_same(module, final)
    assert_same(other.ema.weights(), before)


def test_after_training_a_checkpoint_has_the_live_weights_or_is_refused(tmp_path):
    module, callback, trainer = fitted(tmp_path)
    (unused := make_trainer(tmp_path, callback)).strategy.connect(module)
    with pytest.raises(EMAError, match="has not run yet"):
        unused.save_checkpoint(tmp_path / "last.ckpt")
    callback.ema.validation = False
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    callback.restore_live_weights()
    assert_same(torch.load(tmp_path / "last.ckpt")["current_model_state"], module)


@on_ranks(2)
def test_ranks_agree_on_a_checkpoint_after_one_of_them_has_resized_its_model(tmp_path):
    trainer = make_trainer(tmp_path, EMACallback(0.5), strategy="ddp")
    trainer.fit(module := make_module(), batches(6))
    if rank() == 0:
        module.net.gate = nn.Linear(8, 2)
    with pytest.warns(EMAWarning, match="has only the model as it stands"):
        trainer.save_checkpoint(tmp_path / "last.ckpt")


SPAWNED = """
import sys, lightning.pytorch as L, torch
from fsdp_ema import EMAError
from fsdp_ema.integrations.lightning import EMACallback

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, *_):
        return -self.weight
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

module, callback = Module(), EMACallback(0.5)
options = {"devices": 2, "accelerator": "cpu", "max_steps": 4, "barebones": True}
L.Trainer(strategy="ddp_fork", callbacks=[callback], **options).fit(module, [0] * 4)
try:
    callback.restore_live_weights()
except EMAError as error:
    print(module.weight.item(), error)
"""


def test_the_parent_of_spawned_ranks_gets_the_average_and_has_no_live_weights(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SPAWNED], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    last_line = done.stdout.strip().rpartition("\n")[
        2
    ]  # in some versions of torch, gloo prints too
    assert last_line.startswith(f"{4 / 2 + 3 / 4 + 2 / 8 + 1 / 16} This callback"), done.stderr


# transformers


@on_ranks(0)
def test_a_merged_adapter_is_saved_as_the_merged_average(tmp_path):
    given = arguments(tmp_path, save_strategy="no", label_names=["labels"])
    trainer = EMATrainer(
        partly_trained("lora"), given, train_dataset=DATA, ema={"validation": "both"}
    )
    trainer.train()
    trainer.ema.export(tmp_path / "adapter")
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "merged")
    expected = logits(opened("lora", tmp_path / "adapter"))
    torch.testing.assert_close(logits(opened("whole", tmp_path / "merged")), expected)
    with pytest.warns(EMAWarning, match="no figures for the live weights"):
        assert "eval_live_loss" not in trainer.evaluate(DATA)
    with pytest.raises(EMAError, match="no longer the model that was trained"):
        trainer.restore_live_weights()


class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 5:
            raise KeyboardInterrupt


@on_ranks(0)
def test_a_merge_after_an_interrupt_is_told_how_to_get_the_average(tmp_path):
    given = arguments(tmp_path, save_strategy="no", label_names=["labels"])
    trainer = EMATrainer(partly_trained("lora"), given, None, DATA, DATA, callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    for call in (trainer.evaluate, trainer.save_model):
        with pytest.raises(EMAError, match=r"held the live weights.*load the last checkpoint"):
            call()


@on_ranks(0)
def test_after_an_interrupt_a_checkpoint_of_the_model_alone_can_be_evaluated(tmp_path):
    trainer = start(tmp_path, 0, Interrupt(), save_only_model=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer._load_from_checkpoint(
        folder := str((tmp_path / "checkpoint-2").rename(tmp_path / "best"))
    )
    plain = Trainer(opened("whole", folder), arguments(tmp_path / "plain"))
    assert trainer.evaluate()["eval_loss"] == plain.evaluate(DATA)["eval_loss"]


@pytest.mark.parametrize("fsdp", [None, "SHARDED_STATE_DICT"])
@on_ranks(2)
def test_early_stopping_ends_as_if_at_the_best_checkpoint(fsdp, tmp_path):
    class Remember(Follow):
        def on_save(self, args, state, *_, **__):
            saved[state.global_step] = self.live, self.reference.state()

        def on_train_end(self, *_, model, **__):
            saved["end"] = whole(model)

    as_launched(fsdp)
    options = {"load_best_model_at_end": True, "greater_is_better": True, "fsdp": fsdp}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "num_train_epochs": 9}
    saved, trainer = {}, start(tmp_path, 0, Remember(), EarlyStoppingCallback(), **options)
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step < 27
    live, average = saved[trainer.state.best_global_step]
    assert_close(saved["end"], average)
    assert_close(trainer.model, average)

    trainer._load_from_checkpoint(f"{tmp_path}/checkpoint-{trainer.state.global_step}")
    assert_close(trainer.model, saved[trainer.state.global_step][1])
    trainer._load_best_model()
    trainer.restore_live_weights()
    assert_same(trainer.model, live)


@on_ranks(0)
def test_after_training_both_takes_the_waiting_weights_and_no_health_is_logged(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 6, "save_strategy": "no"}
    trainer = start(tmp_path, 0, ema={"validation": "both"}, **options)
    trainer.train()
    during, final = trainer.state.log_history[-2], whole(trainer.model)
    after, losses = trainer.evaluate(), ("eval_loss", "eval_live_loss")
    assert pick(after, losses) == pick(during, losses)
    assert "ema/distance" in during and "ema/distance" not in trainer.state.log_history[-1]
    assert_same(trainer.model, final)
    trainer.model.load_state_dict(llama(seed=5).state_dict())
    after = trainer.evaluate()
    assert after["eval_loss"] != during["eval_loss"]
    assert after["eval_live_loss"] == during["eval_live_loss"]


@on_ranks(0)
def test_a_schedule_free_optimizer_leaves_the_average_alone_and_trains_on_alike(tmp_path):
    def train_twice(ema):
        options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        trainer = start(tmp_path, 0, ema=ema, save_strategy="no", **options)
        trainer.train()
        final = whole(trainer.model)
        trainer.evaluate()
        if ema:
            assert_same(trainer.model, final)
        trainer.train()
        trainer.evaluate()
        trainer.restore_live_weights()
        return trainer.model

    assert_same(train_twice(True), train_twice(False))
    assert_same(train_twice({"validation": "both"}), train_twice(False))


@on_ranks(0)
def test_save_only_model_stores_the_model_alone_which_is_then_both_live_and_averaged(tmp_path):
    def size(folder):
        return sum(file.stat().st_size for file in Path(folder).rglob("*.*") if file.is_file())

    options = {"save_only_model": True, "load_best_model_at_end": True, "greater_is_better": True}
    options |= {"eval_strategy": "steps", "eval_steps": 2}
    Trainer(llama(), arguments(tmp_path / "plain", **options), None, DATA, DATA).train()
    trainer = start(tmp_path / "ours", 0, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(no average|never updated)")
        trainer.train()
    assert size(tmp_path / "ours") < 1.1 * size(tmp_path / "plain")
    best = AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert trainer.ema.step == trainer.state.best_global_step < 6
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    trainer.restore_live_weights()
    assert_same(trainer.model, best)
    assert_same(trainer.ema.weights(), best)

    resumed = start(tmp_path / "resumed", 1, **options)
    with pytest.warns(EMAWarning, match="holds no average"):
        resumed.train(resume_from_checkpoint=f"{tmp_path}/ours/checkpoint-4")
    assert resumed.state.log_history[-2]["ema/finite"] == 1


@on_ranks(0)
def test_a_rerun_into_one_folder_and_an_average_that_is_not_the_model(tmp_path):
    options = {"load_best_model_at_end": True, "greater_is_better": True}
    options |= {"eval_strategy": "steps", "eval_steps": 2}
    start(tmp_path, 0, **options).train()
    trainer = start(tmp_path, 1, save_only_model=True, **options)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric

    not_validated = {"decay": 0.5, "validation": False}
    trainer = start(tmp_path, 2, ema=not_validated, save_only_model=True, **options)
    trainer.train()
    average = trainer.ema.weights()["lm_head.weight"]
    assert not torch.equal(average, trainer.model.lm_head.weight)


@on_ranks(0)
def test_a_mistyped_path_changes_nothing_and_model_init_may_give_the_trained_model(tmp_path):
    model, given = llama(), arguments(tmp_path, save_strategy="no", num_train_epochs=1)
    trainer = EMATrainer(model, given, train_dataset=DATA, ema={"decay": 0.1})
    trainer.train()
    final = whole(model)
    with pytest.raises(ValueError, match="valid checkpoint"):
        trainer.train(resume_from_checkpoint=f"{tmp_path}/absent")
    assert_same(model, final)
    trainer.save_model(tmp_path / "final")
    trainer._load_from_checkpoint(f"{tmp_path}/final")
    trainer.save_model(), trainer.save_state()
    trainer._load_from_checkpoint(str(tmp_path))
    assert_same(model, final)
    trainer.restore_live_weights()
    assert not torch.equal(model.lm_head.weight, final["lm_head.weight"])

    def note_what_is_evaluated(*_, **__):
        if not model.training:
            evaluated.append(whole(model))

    evaluated, trainer.model_init = [], lambda: model
    model.register_forward_hook(note_what_is_evaluated)
    trainer.eval_dataset, trainer.args.eval_strategy = DATA[:2], "epoch"
    trainer.train()
    assert_same(evaluated[-1], trainer.ema.weights())
