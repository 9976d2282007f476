"""`EMA.from_config`, on settings as people write them."""

import json
import re
from argparse import Namespace
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import yaml

from fsdp_ema import EMA, schedules
from models import Net, follow
from reference import assert_same


def same_average(config, **keywords):
    model = Net()
    ours, expected = EMA.from_config(model, config), EMA(model, **keywords)
    follow(model, range(7), ours, expected)
    assert_same(ours.weights(), expected.weights())
    assert repr(ours) == repr(expected)


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("true", {}),
        ("{}", {}),
        ("decay: 9e-1", {"decay": 0.9}),
        ("{enabled: 'True', decay: '0.5', fused: 'false', device: null}", {"decay": 0.5}),
        ("{update_after_step: 2e0, update_every: '2'}", {"start_step": 2, "update_every": 2}),
        ("{dtype: bf16, mode: full}", {"dtype": torch.bfloat16, "mode": "full"}),
        ("{dtype: torch.float64, device: CPU}", {"dtype": torch.float64}),
        ("decay: {type: power, sigma_rel: 1e-1}", {"decay": schedules.Power(0.1)}),
        ("decay: {type: Power, sigma_rel: null, gamma: 3}", {"decay": schedules.Power(gamma=3)}),
        ("decay: uniform", {"decay": schedules.Uniform()}),
        ("decay: {type: half_life, samples: 8, batch_size: 2}", {"decay": schedules.HalfLife(4.0)}),
        (
            "decay: {type: shifted, steps: 2, "
            "schedule: {type: linear-ramp, rate: .1, max_decay: 1}}",
            {"decay": schedules.Shifted(schedules.LinearRamp(0.1, 1), 2)},
        ),
        (
            "include: ['blocks.*']\nexclude: '*.bias'\nbuffers: ['*.running_*']",
            {"include": "blocks.*", "exclude": "*.bias", "buffers": "*.running_*"},
        ),
    ],
)
def test_a_config_gives_the_average_of_its_keywords(text, keywords):
    same_average(yaml.safe_load(text), **keywords)
    same_average(json.loads(json.dumps(yaml.safe_load(text))), **keywords)


@pytest.mark.parametrize("config", [None, False, "false", {"enabled": False}, {"enabled": "no"}])
def test_a_config_can_turn_the_average_off(config):
    assert EMA.from_config(Net(), config) is None


def test_overrides_win():
    ema = EMA.from_config(Net(), {"decay": 0.1, "update_after_step": 5}, decay=0.5, start_step=0)
    ema.update()
    assert ema.last_decay == 0.5


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"decya": 0.9}, "Did you mean 'decay'"),
        ({"decay": "0,999"}, "must be a number"),
        ({"decay": 99.9}, "between 0 and 1"),
        ({"decay": {"type": "powr"}}, "Did you mean 'power'"),
        ({"decay": {"sigma_rel": 0.1}}, "needs a 'type'"),
        ({"decay": {"type": "power", "sigma": 0.1}}, "Did you mean 'sigma_rel'"),
        ({"decay": {"type": "cosine", "start": 0.9}}, "needs 'end'"),
        ({"dtype": "int8"}, "dtype cannot be"),
        ({"enabled": "maybe"}, "true or false"),
        ({"update_every": 1.5}, "integer"),
        ({"start_step": 1, "update_after_step": 2}, "differ"),
        ({"validation": "often"}, "true, false or both"),
        ({"update_interval": 4}, "update_every"),
        (0.999, "mapping"),
    ],
)
def test_a_bad_config_says_what_is_wrong(config, words):
    with pytest.raises(ValueError, match=words):
        EMA.from_config(Net(), config)


@dataclass
class Decay:
    type: str = "power"
    sigma_rel: float = 0.1


@dataclass
class Settings:
    decay: object
    validation: bool = False
    device: str | None = None


@pytest.mark.parametrize("kind", [Settings, Namespace, SimpleNamespace])
@pytest.mark.parametrize("decay", [Decay(), schedules.Power(0.1)])
def test_dataclasses_and_namespaces_are_configs_and_validation_is_kept(kind, decay):
    config = kind(decay=decay, validation=False)
    same_average(config, decay=schedules.Power(0.1))
    assert EMA.from_config(Net(), config).validation is False
    assert EMA.from_config(Net(), {"validation": "yes"}).validation is EMA(Net()).validation is True


def test_all_unknown_keys_are_reported_at_once_each_with_advice_that_keeps_its_meaning():
    advice = {
        "every_n_steps": r"update_every=k.*\*\* \(1 / k\)",
        "beta": "for each update",
        "min_decay": "",
        "rate": "",  # Cosmos means a sigma_rel by it, and others a decay
        "exlude": "Did you mean 'exclude'",
    }
    with pytest.raises(ValueError) as caught:
        EMA.from_config(Net(), dict.fromkeys(advice, 1))
    notes = str(caught.value).split("It also has")
    for (key, words), note in zip(advice.items(), notes, strict=True):
        assert re.search(f"'{key}'.*{words}", note)
    assert str(caught.value).count("Did you mean") == 1 and "Use" not in notes[3]


@pytest.mark.parametrize("key", ["end_step", "update_until_step", "final_decay", "update", "lr"])
def test_no_guess_is_offered_for_a_word_with_a_meaning_of_its_own(key):
    with pytest.raises(ValueError, match=f"'{key}'. Known: enabled"):
        EMA.from_config(Net(), {key: 1})
