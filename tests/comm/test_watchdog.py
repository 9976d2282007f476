"""A call that the other ranks do not make says so in the log, and goes on waiting."""

import contextlib
import logging
import re
import threading
import time
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, checkpoint
from fsdp_ema._comm import watchdog
from models import Net, follow, sharded_net
from ranks import barrier, on_ranks, rank
from reference import Reference, assert_close


def warning_while_rank_1_is_late(call, log_file):
    """Rank 1 makes `call` only after rank 0 has printed a line. Return that line."""
    patch.object(watchdog, "WARN_AFTER_SECONDS", 0.1).start()
    logging.getLogger().handlers.clear()  # as in a script that has not set up logging
    if rank() == 0:
        with open(log_file, "w") as file, contextlib.redirect_stderr(file):
            call()
    else:
        deadline = time.monotonic() + 30
        while not (log_file.exists() and log_file.read_text()):
            assert time.monotonic() < deadline, "Rank 0 waits in silence."
            time.sleep(0.01)
        call()
    barrier()
    return log_file.read_text().splitlines()[0]


@on_ranks(2)
def test_a_first_or_later_call_names_itself_and_ends_when_the_others_come(tmp_path):
    ema, stop = EMA(sharded_net()), checkpoint.StopSignal([])

    def export():
        ema.export(tmp_path / "a.safetensors")

    for case in ("first", "later"):
        line = warning_while_rank_1_is_late(export, tmp_path / case)
        assert re.match(r"EMA\.export\(\) has waited .* make the call on every rank", line)
    threads = threading.active_count()

    next(held := iter(ema.stream()))
    if rank() == 0:
        del held  # so its next call first waits for rank 1 to leave the loop too
    assert "EMA.export()" in warning_while_rank_1_is_late(export, tmp_path / "after a stream")

    stop.requested()
    line = warning_while_rank_1_is_late(
        lambda: [stop.requested(), stop.requested()], tmp_path / "poll"
    )
    assert "StopSignal.requested()" in line
    assert threading.active_count() == threads


@on_ranks(2)
def test_under_ddp_the_advice_lets_one_rank_export_alone(tmp_path):
    plain = Net()
    ema, reference = EMA(nn.parallel.DistributedDataParallel(plain), 0.5), Reference(plain, 0.5)
    follow(plain, range(2), ema, reference)
    line = warning_while_rank_1_is_late(ema.health, tmp_path / "log")
    *_, on_every_rank, argument = re.findall("`(.*?)`", line)
    exec(on_every_rank, names := {"torch": torch, "ema": ema, "path": tmp_path / "a.safetensors"})
    if rank() == 0:
        assert_close(load_file(eval(f"ema.export(path, {argument})", names)), reference.state())
