"""`posthoc=` in the Lightning callback."""

import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor

from fsdp_ema import EMAError, EMAWarning, cli
from fsdp_ema.integrations.lightning import EMACallback
from lightning_runs import batches, make_module, make_trainer, self_supervised
from manual import run_example
from models import batch, outputs, plain_outputs, whole
from posthoc_runs import kill_all_ranks, power_average, record, run_until_killed, snapshot_steps
from ranks import run
from reference import assert_close, assert_same, pick, read_export


def score(network_outputs):
    return (network_outputs - batch(0)[1][:5]).square().mean().item()


def scored_module(folder, seed=0, kill_at=None):
    """Return a module that logs `val_loss`, and records each step's live weights."""

    class Module(type(make_module(seed=seed))):
        def validation_step(self, *_):
            self.log("val_loss", score(outputs(self.net)), sync_dist=True, batch_size=1)

        def on_train_batch_end(self, *_):
            record(self.net, folder, self.global_step)
            if self.global_step == kill_at:
                kill_all_ranks()

    return Module()


def of_the_net(state):
    return {name.removeprefix("net."): value for name, value in state.items()}


def search(callback, trainer, module):
    def loss():
        return trainer.validate(module, batches(1), verbose=False)[0]["val_loss"]

    return callback.posthoc.search(loss, [0.05, 0.1])


def fit(folder, module, callback, epochs=1, ckpt_path=None):
    """Fit for epochs of 3 steps, save a checkpoint, and return the trainer."""
    trainer = make_trainer(folder, callback, max_epochs=epochs)
    trainer.fit(module, batches(3), batches(1), ckpt_path=ckpt_path)
    trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return trainer


def the_manuals_run(folder, strategy, resume_from):
    os.chdir(folder)
    module = scored_module(folder, seed=bool(resume_from), kill_at=None if resume_from else 8)
    options = {"max_epochs": 3, "logger": CSVLogger("logs"), "enable_checkpointing": True}

    def trainer_class(callbacks):
        saver = ModelCheckpoint(save_top_k=1)
        return make_trainer(folder, *callbacks, saver, strategy=strategy, **options)

    given = {"module": module, "train_loader": batches(3), "val_loader": batches(1)}
    names = run_example(
        "docs/posthoc.md", "With Lightning", Trainer=trainer_class, resume_from=resume_from, **given
    )
    assert isinstance(module.net.gate.weight, DTensor) == strategy.startswith("fsdp")
    return names["found"].sigma_rel, names["found"].losses


@pytest.mark.parametrize("strategy", ["fsdp_sharded", "fsdp", "ddp"])
def test_a_killed_run_resumes_on_other_ranks_and_ships_what_the_search_reported(strategy, tmp_path):
    run_until_killed(2, the_manuals_run, tmp_path, strategy, None)
    logs = tmp_path / "logs/lightning_logs"
    (kept,) = logs.glob("version_0/checkpoints/*")
    world = 3 if strategy == "fsdp_sharded" else 1
    sigma_rel, losses = run(world, the_manuals_run, tmp_path, strategy, kept)[0]

    # The resumed run has its own folder, with the killed run's snapshots up to the checkpoint.
    assert [path.name for path in logs.glob("version_1/checkpoints/*")] == ["epoch=2-step=9.ckpt"]
    assert snapshot_steps(logs / "version_0/snapshots") == list(range(1, 9))
    assert snapshot_steps(logs / "version_1/snapshots") == list(range(1, 10))
    assert len(losses) > 2
    for width, loss in losses.items():
        expected = power_average(tmp_path, width, range(1, 10))
        assert loss == pytest.approx(score(plain_outputs(expected)), abs=2e-3)

    final = tmp_path / "final.ckpt"
    if final.is_dir():
        dcp_to_torch_save(final, final := tmp_path / "final.pt")
    shipped = of_the_net(torch.load(final)["state_dict"])
    assert score(plain_outputs(shipped)) == pytest.approx(losses[sigma_rel], abs=1e-6)
    assert losses[sigma_rel] == min(losses.values())


@pytest.mark.parametrize("validate", [True, False])
def test_a_later_trainer_searches_from_a_checkpoint(validate, tmp_path):
    make_callback = partial(EMACallback, validate=validate, posthoc=True)
    fit(tmp_path, scored_module(tmp_path), first := make_callback(), epochs=2)
    module, callback = scored_module(tmp_path, seed=1), make_callback()
    trainer = make_trainer(tmp_path / "elsewhere", callback)
    assert callback.posthoc is None
    trainer.validate(module, batches(1), ckpt_path=tmp_path / "2.ckpt", verbose=False)
    for width, loss in search(callback, trainer, module).losses.items():
        expected = power_average(tmp_path, width, range(1, 7))
        assert loss == pytest.approx(score(plain_outputs(expected)), abs=1e-5)

    assert cli.main(["export", str(tmp_path / "2.ckpt"), str(tmp_path / "usual.pt")]) == 0
    usual = first.ema.weights()
    assert_same(pick(read_export(tmp_path / "usual.pt"), usual), usual)


def test_a_search_that_would_load_a_checkpoint_is_refused_and_loses_nothing(tmp_path):
    module, callback = scored_module(tmp_path), EMACallback(posthoc=True)
    trainer = fit(tmp_path, module, callback)
    with pytest.raises(EMAError, match=r"Cannot load .*1\.ckpt while averaged weights are applied"):
        callback.posthoc.search(lambda: trainer.validate(module, batches(1), tmp_path / "1.ckpt"))
    callback.restore_live_weights()
    assert_same(module.net, torch.load(tmp_path / "live-3.pt"))


@pytest.mark.parametrize("cause", ["no post-hoc averages", "a hook has dropped or changed"])
def test_the_averages_start_again_if_the_snapshots_are_not_of_the_loaded_weights(cause, tmp_path):
    has_hook = "hook" in cause
    fit(tmp_path, scored_module(tmp_path), EMACallback(posthoc=has_hook))
    module, callback = scored_module(tmp_path, seed=1), EMACallback(posthoc=True)
    if has_hook:
        module.on_load_checkpoint = lambda saved: saved["state_dict"]["net.gate.bias"].add_(5)
    with pytest.warns(EMAWarning, match=f"{cause}.*after step 3"):
        fit(tmp_path, module, callback, epochs=2, ckpt_path=tmp_path / "1.ckpt")
    weights = of_the_net(callback.posthoc.synthesize(0.1).weights())
    assert_close(weights, pick(power_average(tmp_path, 0.1, range(4, 7)), weights))


def test_a_callback_that_is_made_anew_goes_on_with_the_same_averages(tmp_path):
    module = scored_module(tmp_path)
    module.configure_callbacks = lambda: EMACallback(posthoc={"snapshot_every": "2"})
    trainer = make_trainer(tmp_path)
    trainer.fit(module, batches(4), batches(1))
    (callback,) = trainer.callbacks
    expected = power_average(tmp_path, 0.1, range(1, 5))
    found = search(callback, trainer, module)
    assert found.losses[0.1] == pytest.approx(score(plain_outputs(expected)), abs=1e-5)
    assert trainer.callbacks[0].posthoc is callback.posthoc
    assert snapshot_steps(tmp_path / "snapshots") == [2, 4]


@pytest.mark.parametrize("is_of_another_callback", [False, True])
def test_a_teacher_inside_the_module_is_not_averaged_again(is_of_another_callback, tmp_path):
    module, callbacks = self_supervised(0), [EMACallback(0.5, target="teacher", posthoc=True)]
    if is_of_another_callback:
        callbacks = [EMACallback(0.5, target="teacher", validate=False), EMACallback(posthoc=True)]
    make_trainer(tmp_path, *callbacks).fit(module, batches(3))
    callback = callbacks[-1]
    teacher = whole(module.teacher)
    found = callback.posthoc.synthesize(0.1)
    assert all(name.startswith("net.") for name in found.weights())
    found.copy_to(module)
    assert_same(module.teacher, teacher)
    assert list(tmp_path.glob("snapshots*/frozen-*")) == []


def test_the_interval_is_a_32nd_of_the_run_and_must_be_given_if_that_has_no_end(tmp_path):
    options = {"accumulate_grad_batches": 2, "limit_val_batches": 0}
    make_trainer(tmp_path, EMACallback(posthoc=True), **options).fit(Tiny(), batches(130))
    assert snapshot_steps(tmp_path / "snapshots") == [*range(2, 65, 2), 65]
    with pytest.raises(ValueError, match="needs 'snapshot_every'"):
        make_trainer(tmp_path, EMACallback(posthoc=True), max_epochs=-1).fit(Tiny(), batches(1))


def test_a_search_with_nothing_to_search_or_on_the_wrong_callback_says_so(tmp_path):
    fit(tmp_path, scored_module(tmp_path), EMACallback())
    module, callback = scored_module(tmp_path), EMACallback(posthoc=True)
    trainer = make_trainer(tmp_path, callback)
    trainer.validate(module, batches(1), ckpt_path=tmp_path / "1.ckpt", verbose=False)
    with pytest.raises(ValueError, match="load a full checkpoint of a run with posthoc="):
        search(callback, trainer, module)

    trainer = make_trainer(tmp_path, EMACallback(), EMACallback(validate=False, posthoc=True))
    with pytest.raises(ValueError, match="to the EMACallback that validates"):
        trainer.fit(module, batches(1))


def test_a_resume_that_leaves_them_out_is_warned(tmp_path):
    fit(tmp_path, scored_module(tmp_path), EMACallback(posthoc=True))
    with pytest.warns(EMAWarning, match="this run has no posthoc="):
        fit(tmp_path, scored_module(tmp_path), EMACallback(), 2, tmp_path / "1.ckpt")


class Tiny(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def training_step(self, *_):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
