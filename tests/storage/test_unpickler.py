"""A checkpoint runs no code by default, and what ordinary runs store loads with no argument."""

import collections
import datetime
import decimal
import os
import pickle
import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli, schedules
from fsdp_ema._storage import unpickler
from fsdp_ema.posthoc import PostHocEMA
from pickles import archive_of
from spies import no_warnings


class MakesAFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


class Config:
    size = 3


def test_a_value_that_runs_code_is_refused_by_name_and_no_older_checkpoint_is_taken(tmp_path):
    checkpoint.save({"value": 1}, tmp_path, step=1)
    with pytest.warns(UserWarning, match="value is saved, but a load will refuse.*mkdir"):
        checkpoint.save({"value": MakesAFolder(tmp_path / "ran")}, tmp_path, step=2)
    with pytest.raises(EMAError, match=r"posix\.mkdir.*add_safe_globals.*weights_only=False"):
        checkpoint.resume(state := {"value": 0}, tmp_path)
    assert state == {"value": 0} and not (tmp_path / "ran").exists()
    assert checkpoint.resume(state, tmp_path, weights_only=False) == 2
    assert (tmp_path / "ran").exists()


def test_torchs_allow_list_is_honoured(tmp_path):
    with torch.serialization.safe_globals([Config]), no_warnings():
        checkpoint.save({"value": Config()}, tmp_path, step=1)
        checkpoint.resume(state := {"value": None}, tmp_path)
    assert isinstance(state["value"], Config)


def test_a_value_loads_once_the_names_in_the_warning_are_allowed(tmp_path):
    masked = np.ma.masked_array([1, 2], [True, False])
    with torch.serialization.safe_globals([type(masked), masked.__reduce__()[0]]), no_warnings():
        checkpoint.load(state := {"a": None}, checkpoint.save({"a": masked}, tmp_path, step=1))
    assert state["a"].tolist() == [None, 2]


def test_plain_values_and_random_states_load_with_no_argument(tmp_path):
    values = {
        "python": random.Random(1).getstate(),
        "numpy": np.random.RandomState(1).get_state(),
        "generator": np.random.default_rng(1).bit_generator.state,
        "arrays": (np.float32(2), np.arange(4, dtype=">i2").reshape(2, 2).T, np.array(["a"])),
        "recent": collections.deque([1, 2], maxlen=5),
        "lists": collections.defaultdict(list, a=[1]),
        "others": (Path("a"), datetime.date(2000, 1, 1), decimal.Decimal(1), range(3), {b"", 1j}),
        "from_numpy": (torch.Size(np.arange(2)), np.ndarray, Namespace(**{np.str_("a"): 1})),
        "schedule": schedules.Shifted(schedules.Power(0.1), 2),
    }
    with no_warnings():
        checkpoint.save(values, tmp_path, step=1)
        checkpoint.resume(loaded := dict.fromkeys(values), tmp_path)
    np.testing.assert_equal(loaded, values)
    assert loaded["recent"].maxlen == 5 and loaded["lists"].default_factory is list


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_command_runs_no_extra_state_for_a_pt_file(tmp_path, capsys):
    class Module(nn.Linear):
        def get_extra_state(self):
            return MakesAFolder(tmp_path / "ran")

    model = Module(2, 2)
    state = {"model": model, "ema": EMA(model)}
    PostHocEMA(model, tmp_path / "snapshots", snapshot_every=1).update()
    checkpoint.save(state, tmp_path / "run", step=1)
    for command in (
        "export {}/run",
        "merge {}/run --out",
        "posthoc {}/snapshots --sigma-rel .1 --out",
    ):
        assert cli.main([*command.format(tmp_path).split(), f"{tmp_path}/out.pt"]) == 1
        assert "would run code: posix.mkdir" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(np.array([None]), 2),
        pickle.dumps(np.dtype("f8"), 2).replace(b"K\x00t", b"K\x3ft"),  # it claims to hold objects
        b"\x80\x02cfsdp_ema.schedules\nConstant\nN}X\x01\x00\x00\x00xK\x01s\x86b.",
    ],
)
def test_allowed_names_cannot_be_turned_against_the_process(data):
    with pytest.raises((ValueError, EMAError), match=r"dtype|class"):
        unpickler.load(archive_of(data))
    assert not hasattr(schedules.Constant, "x")
