"""Runs that release 0.1 saved go on with no new argument. Never rewrite fixtures/release-0.1.

That release wrote them with:

    PYTHONPATH=<its checkout>:tests/support python tests/integrations/test_release_0_1_runs.py DIR
"""

import shutil
import sys
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from fsdp_ema import EMA, checkpoint
from fsdp_ema.integrations.lightning import EMACallback
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import TOKENS, llama
from ranks import run
from reference import assert_close, assert_same, pick
from spies import no_warnings

SAVED = Path(__file__).parents[1] / "fixtures/release-0.1"
STATISTICS = "1.running_mean", "1.running_var"


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def loss(model, step):
    return model(torch.arange(8.0).view(4, 2).sin() * (step + 1)).sub(1).square().mean()


def plain_state():
    model = net()
    optimizer, ema = torch.optim.SGD(model.parameters(), lr=0.1), EMA(model)
    ema.attach(optimizer)
    return {"model": model, "ema": ema}, optimizer


def plain_loop(state, optimizer, steps):
    for step in steps:
        loss(state["model"], step).backward()
        optimizer.step(), optimizer.zero_grad()
    return state["model"].state_dict(), state["ema"].weights()


def restore_live_weights(owner):
    if hasattr(owner, "restore_live_weights"):  # release 0.1, which runs `write`, had no need to
        owner.restore_live_weights()


def in_lightning(steps, **resuming):
    class Module(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, *_):
            return loss(self.net, self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = lightning.pytorch.Trainer(
        max_epochs=steps, accelerator="cpu", callbacks=EMACallback(), **dict.fromkeys(quiet, False)
    )
    trainer.fit(module := Module(), DataLoader([0]), **resuming)
    return trainer, module


def ends_in_lightning(**resuming):
    trainer, module = in_lightning(4, **resuming)
    restore_live_weights(trainer.callbacks[0])
    return (module.state_dict(), trainer.callbacks[0].ema.weights())


def in_transformers(folder, resume=None):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.5, "optim": "sgd"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = EMATrainer(llama(), arguments, train_dataset=data)
    trainer.train(resume)
    restore_live_weights(trainer)
    return trainer.model.state_dict(), trainer.ema.weights()


def write(folder):
    """Each run is saved at step 2, and `ends.pt` has its live weights and average at step 4."""
    state, optimizer = plain_state()
    plain_loop(state, optimizer, range(2))
    checkpoint.save(state, folder / "plain", step=2)
    ends = {"plain": plain_loop(state, optimizer, range(2, 4)), "lightning": ends_in_lightning()}
    in_lightning(2)[0].save_checkpoint(folder / "lightning.ckpt")
    ends["transformers"] = in_transformers(folder)
    shutil.rmtree(folder / "checkpoint-4")
    (folder / "checkpoint-2/training_args.bin").unlink()  # it names this folder, and is never read
    torch.save(ends, folder / "ends.pt")


def assert_ends_as_released(name, live, average):
    released_live, released_average = torch.load(SAVED / "ends.pt")[name]
    assert_close(live, released_live)
    assert_close(pick(average, released_average), released_average)


@pytest.mark.parametrize("how", ["resume", "dcp"])
def test_a_plain_loop_keeps_its_decay_and_starts_its_statistics_from_the_loaded_ones(how):
    state, optimizer = plain_state()
    if how == "resume":
        with no_warnings():
            checkpoint.resume(state, SAVED / "plain")
    else:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state, checkpoint_id=SAVED / "plain/step-2", planner=planner)
    model, ema = state.values()
    assert model[1].running_mean.any()
    assert_same(pick(ema.weights(), STATISTICS), pick(model.state_dict(), STATISTICS))
    assert_ends_as_released("plain", *plain_loop(state, optimizer, range(2, 4)))
    assert ema.metrics()["ema/start_share"] == pytest.approx(0.9999**4)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning():
    assert_ends_as_released("lightning", *ends_in_lightning(ckpt_path=SAVED / "lightning.ckpt"))


@pytest.mark.skipif(
    np.__version__ < "2", reason="transformers stored its random state with NumPy 2"
)
def test_transformers(tmp_path):
    (ends,) = run(0, in_transformers, tmp_path, str(SAVED / "checkpoint-2"))
    assert_ends_as_released("transformers", *ends)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
