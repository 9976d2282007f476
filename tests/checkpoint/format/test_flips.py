"""A flipped bit never loads as other values."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import flips
from fsdp_ema import EMAError, checkpoint


@pytest.mark.filterwarnings("ignore:The fit for")
@pytest.mark.parametrize("make", [flips.checkpoint_trial, flips.snapshot_trial])
def test_a_seeded_sample_of_flips_is_right_or_refused_with_nothing_changed(make, tmp_path):
    path, trial = make(tmp_path)
    found = list(flips.outcomes(flips.flips(path, sample=100), trial))
    assert found.count("refused") >= 200 and trial() == "right"


def test_a_flip_that_makes_the_format_look_newer_is_damage(tmp_path):
    for step in (1, 2):
        file = checkpoint.save({"a": step}, tmp_path, step=step) / "fsdp_ema.json"
    file.write_text(file.read_text().replace('"format": 2', '"format": 3'))
    with pytest.warns(UserWarning, match="checksum is wrong"):
        assert checkpoint.resume({"a": 0}, tmp_path) == 1


def test_format_1_refuses_flips_in_the_zip_headers_that_its_checksums_leave_out(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1/step-6", tmp_path / "step-6")
    file = tmp_path / "step-6/__0_0.distcp"

    def trial():
        model = nn.Module()
        model.first = model.tied = nn.Parameter(torch.zeros(3, 2))
        model.row, model.frozen = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(2))
        model.register_buffer("count", torch.tensor(0))
        try:
            checkpoint.load({"model": model}, tmp_path / "step-6")
        except EMAError:
            assert not any(tensor.any() for tensor in model.state_dict().values())
            return "refused"
        return str(model.state_dict())

    right = trial()
    entries = [
        m.start() for m in re.finditer(rb"PK\x01\x02.{42}archive/data/0", file.read_bytes(), re.S)
    ]
    # In each tensor's directory entry: the folder attribute, the method, and the flags.
    bits = [
        (file, 8 * (at + byte) + bit) for at in entries for byte, bit in ((38, 4), (10, 3), (8, 0))
    ]
    assert set(flips.outcomes(bits, trial)) == {right, "refused"}
