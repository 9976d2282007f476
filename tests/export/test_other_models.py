"""The folder of any other model opens as that model, or the export says what the folder lacks."""

import argparse
import enum
import json
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors import safe_open
from safetensors.torch import save_model
from test_parity import assert_alike, averaged_twins, contents
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.errors import EMAWarning
from huggingface import llama
from models import follow
from ranks import on_ranks, rank
from reference import assert_same, files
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


class Scale:
    def __init__(self, value):
        self.value = value


class Published(
    nn.Module, PyTorchModelHubMixin, tags=["toy"], coders={Scale: (lambda x: x.value, Scale)}
):
    """Its settings change no shape, so with the defaults it would load without complaint."""

    def __init__(self, power: int = 1, scale: Scale | None = None):
        super().__init__()
        self.power, self.scale = power, scale
        self.tokens, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.tokens.weight


def refuse_the_network(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo")


@on_ranks(2)
def test_a_model_with_the_hubs_mixin_gets_the_folder_of_its_save_pretrained(tmp_path):
    sys.addaudithook(refuse_the_network)
    model, ema, plain = averaged_twins(lambda: Published(3, scale=Scale(0.5)))
    follow(model, range(1, 4), ema)
    with no_warnings():
        ema.export(tmp_path / "run", max_shard_size=20)
        saved = checkpoint.save({"model": model, "ema": ema}, tmp_path / "saved", step=4)
    ema.copy_to(plain)
    if rank():
        return
    assert cli.main(["export", str(saved), f"{tmp_path}/command", "--max-shard-size=20"]) == 0
    plain.save_pretrained(tmp_path / "library")
    for folder in (tmp_path / "run", tmp_path / "command"):
        assert_alike(contents(folder), contents(tmp_path / "library"))
        opened = Published.from_pretrained(folder, strict=True)
        assert (opened.power, opened.scale.value) == (3, 0.5)
        assert_same(opened, plain)


class Configured(nn.Linear, PyTorchModelHubMixin):
    def __init__(self, config: Block):
        super().__init__(config.width, 2)


def test_the_hubs_mixin_with_a_class_in_its_config_opens_with_the_rest(tmp_path, capsys):
    folder, warning = export_both_ways(Configured(Block(3)), tmp_path, capsys)
    assert "leaves out layer" in warning
    assert Configured.from_pretrained(folder, strict=True).in_features == 3


def test_a_folder_with_another_models_weights_is_refused_for_the_hubs_mixin_too(tmp_path):
    (tmp_path / "diffusion_pytorch_model.safetensors").touch()
    follow(model := Published(), range(4), ema := EMA(model, 0.5))
    with pytest.raises(EMAError, match="would load in place"):
        ema.export(tmp_path)


@dataclass
class PolicyConfig:
    horizon: int

    def save_pretrained(self, folder):
        Path(folder, "config.json").write_text(json.dumps({"type": "toy", **vars(self)}))


class Policy(nn.Module):
    """It saves itself as LeRobot's policies do, with no class of huggingface_hub."""

    saves = 0

    def __init__(self, config):
        super().__init__()
        self.config, self.tokens, self.head = config, nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.tokens.weight

    def _save_pretrained(self, folder):
        self.saves += 1
        self.config.save_pretrained(folder)
        save_model(self, folder / "model.safetensors")


class PolicyWithTheMixin(Policy, PyTorchModelHubMixin):
    pass


@pytest.mark.parametrize("kind", [Policy, PolicyWithTheMixin])
def test_a_models_own_saving_code_is_not_run_and_a_warning_says_so(kind, tmp_path, capsys):
    folder, warning = export_both_ways(model := kind(PolicyConfig(7)), tmp_path, capsys)
    assert f"{kind.__name__} has its own _save_pretrained()" in warning and not model.saves
    (tmp_path / "library").mkdir()
    model._save_pretrained(tmp_path / "library")
    found, expected = contents(folder), contents(tmp_path / "library")
    assert found["config.json"] == expected["config.json"]
    assert found["model.safetensors"].keys() == expected["model.safetensors"].keys()


def test_a_transformers_model_that_overrides_save_pretrained_gets_the_warning(tmp_path, capsys):
    model = llama()
    model.__class__ = type("WithExtras", (type(model),), {"save_pretrained": None})
    assert "its own save_pretrained()" in export_both_ways(model, tmp_path, capsys)[1]


def test_a_wrapper_with_its_inner_models_config_is_told_that_the_keys_differ(tmp_path, capsys):
    wrapper = nn.ModuleDict({"policy": llama()})
    wrapper.config = wrapper.policy.config
    assert "LlamaForCausalLM at 'policy'" in export_both_ways(wrapper, tmp_path, capsys)[1]


def test_a_warning_names_the_arguments_that_the_hubs_mixin_would_not_get_back(tmp_path, capsys):
    @dataclass
    class Config:
        norm: tuple = (Norm.RMS,)

    class WithFunction(nn.Linear, PyTorchModelHubMixin):
        def __init__(self, width, activation, **options):
            super().__init__(width, width)

    class WithEnum(nn.Linear, PyTorchModelHubMixin):
        def __init__(self, config):
            super().__init__(2, 2)

    for lost, model in (("activation", WithFunction(2, torch.tanh)), ("norm", WithEnum(Config()))):
        _, warning = export_both_ways(model, tmp_path / lost, capsys)
        assert f"cannot hold {lost} as the model has" in warning
