"""What saves with no warning resumes, and what a load cannot put back is found before a change."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.fx.immutable_collections import immutable_dict

from fsdp_ema import EMAError, EMAWarning, checkpoint, cli
from models import Net
from reference import assert_same
from spies import no_warnings
from values import Holder


@dataclass
class Typed:
    lr: float = 0.1
    optim: dict = field(default_factory=dict)
    sizes: list = field(default_factory=list)
    twice: float = 0
    seed: int = 0


def config(lr, kind):
    values = {"lr": lr, "optim": {"betas": [lr, 0.9]}, "sizes": [{"a": 1}], "twice": "${lr}"}
    made = OmegaConf.create(values | {"seed": "???"})
    if kind == "typed":
        return OmegaConf.merge(OmegaConf.structured(Typed), made)
    OmegaConf.set_struct(made, True)  # as Hydra does
    OmegaConf.set_readonly(made, kind == "read-only")
    return made


@pytest.mark.parametrize("kind", ["struct", "read-only", "typed"])
def test_a_hydra_config_resumes(kind, tmp_path):
    def state(lr):
        held, listed = Holder(config(lr, kind)), [config(lr, kind).sizes]
        return {"config": config(lr, kind), "held": held, "listed": listed}

    loaded = state(0.1)
    own, inner = loaded["config"], loaded["config"].optim
    with no_warnings():
        checkpoint.save(state(0.5), tmp_path, step=1)
        assert checkpoint.resume(loaded, tmp_path) == 1
    expected = OmegaConf.to_container(config(0.5, kind), resolve=True)
    for found in (loaded["config"], loaded["held"].value):
        assert isinstance(found, DictConfig) and OmegaConf.to_container(found) == expected
    assert loaded["config"] is own and inner.betas[0] == 0.5
    assert bool(OmegaConf.is_readonly(own)) == (kind == "read-only")
    assert isinstance(loaded["listed"][0], ListConfig) and loaded["listed"] == [[{"a": 1}]]


@pytest.mark.parametrize("kind", ["struct", "typed"])
def test_a_config_with_other_keys_or_an_unresolved_value_resumes(kind, tmp_path):
    saved, own = OmegaConf.create({"folder": "${hydra:run.dir}"}), config(0.1, kind)
    with no_warnings():
        checkpoint.save({"config": saved}, tmp_path, step=1)
        checkpoint.resume({"config": own}, tmp_path)
    assert OmegaConf.to_container(own) == {"folder": "${hydra:run.dir}"}


def test_a_config_keeps_an_escaped_text_and_stays_whole_if_it_refuses_a_value(tmp_path):
    state = {"config": OmegaConf.create({"prompt": r"Hello \${name}"})}
    checkpoint.load(state, checkpoint.save(state, tmp_path, step=1))
    assert state["config"].prompt == "Hello ${name}"

    own, saved = config(0.1, "typed"), {"twice": 4.0, "lr": "high"}
    with pytest.warns(EMAWarning, match="in config comes back as plain data"):
        checkpoint.load(
            state := {"config": own}, checkpoint.save({"config": saved}, tmp_path, step=2)
        )
    assert state == {"config": saved} and own == config(0.1, "typed")


@dataclass
class Stage:
    width: int = 1
    ranks: dict[str, int] = field(default_factory=lambda: {"default": 8})


@dataclass
class Stages:
    listed: list[Stage] = field(default_factory=list)
    named: dict[str, Stage] = field(default_factory=dict)
    optional: Stage | None = None
    prompts: list[str] = field(default_factory=lambda: [r"\${name}"])


def stages(count):
    made = [Stage(count + index, {"own": index}) for index in range(count)]
    named = {f"at_{each.width}": each for each in made}
    return OmegaConf.structured(Stages(made, named, made[0] if made else None))


@pytest.mark.parametrize("saved", range(3))
@pytest.mark.parametrize("present", range(3))
def test_a_config_keeps_the_dataclasses_inside_it(saved, present, tmp_path):
    with no_warnings():
        checkpoint.save({"config": stages(saved)}, tmp_path, step=1)
        checkpoint.resume({"config": (own := stages(present))}, tmp_path)
    assert OmegaConf.to_object(own) == OmegaConf.to_object(stages(saved))


def test_a_config_whose_keys_are_reordered_gets_no_defaults_back(tmp_path):
    saved = OmegaConf.structured(Stages(named={"a": Stage(1, {"own": 1}), "b": Stage(2, {})}))
    own = OmegaConf.structured(Stages(named={"b": Stage()}))
    checkpoint.load({"config": own}, checkpoint.save({"config": saved}, tmp_path, step=1))
    assert OmegaConf.to_object(own) == OmegaConf.to_object(saved) and list(own.named) == ["a", "b"]


def test_one_interpolation_that_fails_leaves_the_others_resolved(tmp_path, monkeypatch):
    values = {"run": {"seed": "${oc.env:RUN_SEED}", "key": "${oc.env:NEVER_SET}"}}
    monkeypatch.setenv("RUN_SEED", "first")
    path = checkpoint.save({"config": OmegaConf.create(values)}, tmp_path, step=1)
    monkeypatch.setenv("RUN_SEED", "second")
    checkpoint.load({"config": (own := OmegaConf.create(values))}, path)
    assert own.run.seed == "first" and OmegaConf.is_interpolation(own.run, "key")


def drawn_config(draw, depth=0):
    kind = draw.choice([dict, list, int, None]) if depth else dict
    if kind is dict and depth < 3:
        return {key: drawn_config(draw, depth + 1) for key in draw.sample("abc", draw.randrange(4))}
    if kind is list and depth < 3:
        return [drawn_config(draw, depth + 1) for _ in range(draw.randrange(3))]
    return draw.choice([draw.random(), None, "???", "${shared}"])


def test_any_config_gets_exactly_the_saved_keys_in_their_order(tmp_path):
    draw = random.Random(0)

    def configs():
        made = [drawn_config(draw) | {"shared": {draw.choice("xy"): 1}} for _ in range(100)]
        return [OmegaConf.create(each, flags={"struct": True}) for each in made]

    saved, own = configs(), configs()
    with no_warnings():
        checkpoint.load({"all": list(own)}, checkpoint.save({"all": saved}, tmp_path, step=1))
    for expected, found in zip(saved, own, strict=True):
        assert OmegaConf.to_yaml(found) == OmegaConf.to_yaml(expected, resolve=True)


@pytest.mark.parametrize("frozen", [MappingProxyType, immutable_dict])
def test_a_frozen_mapping_is_replaced_by_one_of_its_class(frozen, tmp_path):
    state = {"outer": {"inner": frozen({"a": 0})}}
    with torch.serialization.safe_globals([frozen]), no_warnings():
        checkpoint.save({"outer": {"inner": frozen({"a": 1})}}, tmp_path, step=1)
        checkpoint.resume(state, tmp_path)
    assert type(state["outer"]["inner"]) is frozen and state["outer"]["inner"] == {"a": 1}


class Settings(Mapping):
    def __init__(self, *, size):
        self.size = size

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return 1


@pytest.mark.parametrize("present", [None, Settings(size=0)])
def test_a_mapping_whose_class_cannot_be_made_comes_back_as_a_dict_and_says_so(present, tmp_path):
    checkpoint.save({"settings": Settings(size=3)}, tmp_path, step=1)
    with pytest.warns(EMAWarning, match="in settings comes back as plain data"):
        checkpoint.resume(state := {"settings": present}, tmp_path)
    assert state == {"settings": {"size": 3}}


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_the_warning_names_the_module_whose_extra_state_lost_its_class(tmp_path):
    saved = torch.nn.Sequential(WithExtraState(Settings(size=3)), WithExtraState(7))
    loaded = torch.nn.Sequential(WithExtraState(None), WithExtraState(0))
    checkpoint.save({"model": saved}, tmp_path, step=1)
    with pytest.warns(EMAWarning, match="in model.0._extra_state comes back as plain data"):
        checkpoint.resume({"model": loaded}, tmp_path)
    assert [layer.extra for layer in loaded] == [{"size": 3}, 7]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("make_state", "words"),
    [
        (lambda model: MappingProxyType({"model": model, "value": None}), "as a dict"),
        (lambda model: {"model": model, "value": MappingProxyType({"a": 0})}, "mappingproxy"),
        (lambda model: {"model": model, "own": checkpoint.PerRank(torch.Generator())}, "generator"),
    ],
)
def test_what_cannot_be_put_back_is_found_before_the_model_changes(make_state, words, tmp_path):
    own = {"rank0": (torch.ones(3, dtype=torch.uint8),), "__ranks__": 1}
    dcp.save({"model": Net().state_dict(), "value": {"a": 1}, "own": own}, checkpoint_id=tmp_path)
    with pytest.raises((EMAError, ValueError), match=words):
        checkpoint.load(make_state(model := Net(1)), tmp_path)
    assert_same(model, Net(1))


class First:
    pass


class Second:
    pass


def test_a_refusal_names_the_classes_of_all_values(tmp_path):
    state = {"a": First(), "b": {"inner": Second()}}
    with pytest.warns(EMAWarning, match="a load will refuse"):
        checkpoint.save(state, tmp_path, step=1)
    with pytest.raises(EMAError, match=r"trust \S+First, \S+Second, allow them"):
        checkpoint.resume(state, tmp_path)


def test_metadata_with_the_further_field_of_a_newer_torch_opens(tmp_path):
    get_state = TensorProperties.__getstate__
    with patch.object(TensorProperties, "__getstate__", lambda self: (*get_state(self), None)):
        checkpoint.save({"model": Net()}, tmp_path, step=1)
    checkpoint.resume({"model": (model := Net(1))}, tmp_path)
    assert_same(model, Net())
    assert cli.main(["verify", str(tmp_path)]) == 0


class FailsToLoad:
    def __reduce__(self):
        return range, ("no number",)


def test_a_value_that_no_load_could_build_is_saved_with_a_warning(tmp_path):
    with pytest.warns(EMAWarning, match="value is saved, but a load will fail"):
        checkpoint.save({"value": FailsToLoad()}, tmp_path, step=1)
