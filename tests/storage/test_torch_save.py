"""Ctrl-C in the middle of `torch.save` stays an interrupt, and a failed write stays a failure."""

import io
from unittest.mock import patch

import pytest
import torch

from fsdp_ema import checkpoint
from fsdp_ema._storage.torch_save import torch_save
from fsdp_ema.checkpoint._write import data_file

LARGE = 1 << 16


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_inside_a_tensors_write_ends_the_save(interrupt, tmp_path):
    write = data_file._ChecksumStream.write

    def interrupted(stream, data):
        if len(data) >= LARGE:
            raise interrupt
        return write(stream, data)

    with patch.object(data_file._ChecksumStream, "write", interrupted), pytest.raises(interrupt):
        checkpoint.save({"values": torch.ones(LARGE)}, tmp_path, step=1)
    assert checkpoint.latest(tmp_path) is None


def test_a_save_that_fails_while_an_interrupt_is_handled_reports_its_own_failure():
    class Unsavable:
        def __reduce__(self):
            raise RuntimeError("it cannot be saved")

    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(RuntimeError, match="cannot be saved"):
            torch_save(Unsavable(), io.BytesIO())
