"""The folder of any other model opens as that model, or the export says what the folder lacks."""

import argparse
import enum
import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.errors import EMAWarning
from models import follow
from reference import files
from spies import no_warnings


def export_both_ways(model, tmp_path, capsys):
    """Return the folder and the warnings, which must be the same from the run and the command."""
    follow(model, range(4), ema := EMA(model, 0.5))
    with no_warnings():
        saved = checkpoint.save({"model": model, "ema": ema}, tmp_path / "run", step=4)
        ema.export(tmp_path / "a.safetensors")
        list(ema.stream())
    assert cli.main(["export", str(saved), f"{tmp_path}/b.safetensors", "--dtype=bf16"]) == 0
    assert not capsys.readouterr().err

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folder = ema.export(tmp_path / "folder")
    messages = [str(each.message) for each in caught if each.category is EMAWarning]
    assert cli.main(["export", str(saved), f"{tmp_path}/command"]) == 0
    printed = capsys.readouterr().err.splitlines()
    assert printed == [f"fsdp-ema export: warning: {message}" for message in messages]
    assert files(tmp_path / "command") == files(folder)
    return folder, "\n".join(messages)


def with_config(config):
    model = nn.Linear(2, 2)
    model.config = config
    return model


class Norm(enum.Enum):
    RMS = 1


@dataclass
class Block:
    width: int = 2
    layer: type = nn.GELU


@dataclass
class Settings:
    activation: object = torch.tanh
    blocks: list = field(default_factory=lambda: [Block(), Block(3)])
    initializers: tuple = (1.0, lambda weight: weight)
    data: Path = Path("a/b")
    dtype: torch.dtype = torch.bfloat16
    norm: Norm = Norm.RMS
    depth: object = field(default_factory=lambda: np.int64(3))
    stages: frozenset = frozenset({2, 1})


def test_a_config_is_written_without_its_functions_and_a_warning_names_them(tmp_path, capsys):
    folder, warning = export_both_ways(with_config(Settings()), tmp_path, capsys)
    assert "out activation, blocks[0].layer, blocks[1].layer, initializers, which" in warning
    assert json.loads((folder / "config.json").read_text()) == {
        "blocks": [{"width": 2}, {"width": 3}],
        "data": "a/b",
        "dtype": "torch.bfloat16",
        "norm": "Norm.RMS",
        "depth": 3,
        "stages": [1, 2],
    }
    # Or `--like` would repeat the warning after the user has mended the config.
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert "leaves out" not in str(file.metadata())


def test_a_config_of_another_type_is_named_in_a_warning(tmp_path, capsys):
    folder, warning = export_both_ways(with_config(argparse.Namespace(width=2)), tmp_path, capsys)
    assert "No config.json" in warning and "Namespace" in warning
    assert files(folder).keys() == {"model.safetensors"}


def test_a_manifest_describes_a_folder_with_only_the_fields_that_release_0_2_takes(tmp_path):
    saved = checkpoint.save({"model": with_config(Settings())}, tmp_path, step=0)
    recorded = json.loads((saved / "fsdp_ema.json").read_text())["libraries"]["model"]
    known = "stem can_shard files conversion metadata index config_has_dtype left_out float32"
    assert recorded.keys() == set(known.split())
