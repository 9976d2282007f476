"""What a run's first save or evaluation needs is tried before its first step."""

import os
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import lightning.pytorch
import pytest

from fsdp_ema import EMAError
from fsdp_ema._comm import connection
from fsdp_ema.integrations.lightning import EMACallback
from huggingface import as_launched
from lightning_runs import batches, make_module, make_trainer
from ranks import barrier, on_ranks, rank
from transformers_runs import start

NO_GLOO = r"Training does not start.*gloo cannot connect.*GLOO_SOCKET_IFNAME"


def break_new_gloo_groups():
    """The training group is connected already, and goes on working, as NCCL would."""
    patch.object(connection, "CONNECT_TIMEOUT", timedelta(seconds=0.2)).start()
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"


@on_ranks(2)
def test_transformers_needs_gloo_only_to_save_the_average_or_to_evaluate(tmp_path):
    as_launched(fsdp=False)
    evaluates = {"save_strategy": "no", "eval_strategy": "epoch"}
    for options in ({}, evaluates):
        trainer = start(tmp_path, 0, **options)
        break_new_gloo_groups()
        with pytest.raises(EMAError, match=NO_GLOO):
            trainer.train()
        assert trainer.state.global_step == 0
    for options in ({"save_strategy": "no"}, {"save_only_model": True}):
        trainer = start(tmp_path, 0, max_steps=2, **options)
        trainer.train(), trainer.train(), trainer.evaluate(), trainer.save_model()
        assert trainer.ema.step == 4


@on_ranks(2)
def test_transformers_refuses_a_disk_for_each_node_and_leaves_nothing_behind(tmp_path):
    """Each rank gets a disk of its own by a path that leads elsewhere on each."""
    as_launched(fsdp=False)
    (own := tmp_path / str(rank())).mkdir()
    os.chdir(own)
    trainer = start("/proc/self/cwd/run", 0, save_on_each_node=True)
    with pytest.raises(EMAError, match=r"Training does not start.*all ranks share"):
        trainer.train()
    barrier()
    assert trainer.state.global_step == 0 and not list(own.glob("run/*"))

    start(tmp_path / "shared", 0, max_steps=1).train()
    assert os.listdir(tmp_path / "shared") == ["checkpoint-1"]


@on_ranks(2)
def test_lightning_needs_gloo_only_for_full_checkpoints_and_validation(tmp_path):
    break_new_gloo_groups()
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    for savers, validation, is_refused in (
        ([saver(tmp_path)], None, True),
        ([], batches(1), True),
        ([saver(tmp_path, save_weights_only=True)], None, False),
        ([], None, False),
    ):
        module, callback = make_module(), EMACallback()
        for _ in range(2):
            options = {"strategy": "ddp", "enable_checkpointing": bool(savers)}
            trainer = make_trainer(tmp_path, callback, *savers, **options)
            with pytest.raises(EMAError, match=NO_GLOO) if is_refused else nullcontext():
                trainer.fit(module, batches(2), validation)
        assert callback.ema.step == (0 if is_refused else 4)
