"""A warning's advice fits the settings, and following it helps."""

import re

import pytest
from torch import nn

from fsdp_ema import EMA, EMAWarning, schedules
from models import adam, whole
from spies import no_warnings


def export_after(steps, folder, decay=None, target=None, loads=False, **options):
    ema = EMA(model := nn.Linear(2, 2), decay, target=target, **options)
    if loads:
        ema.load_weights(whole(model))
    for _ in range(steps):
        ema.update()
    ema.export(folder / "a.safetensors")


@pytest.mark.parametrize(
    ("settings", "may_leave_decay_out"),
    [
        ({"decay": 0.9999}, True),
        ({"decay": 0.9999, "update_every": 3}, True),
        ({"loads": True}, False),
        ({"target": nn.Linear(2, 2)}, False),
        ({"target": nn.Linear(2, 2), "decay": 0.9999}, False),
    ],
)
@pytest.mark.parametrize("steps", [3, 100])
def test_the_decay_that_a_warning_names_ends_the_warning(
    settings, may_leave_decay_out, steps, tmp_path
):
    with pytest.warns(EMAWarning, match="the weights that it started from") as caught:
        export_after(steps, tmp_path, **settings)
    advice = str(caught[0].message)
    assert ("leave decay out" in advice) == may_leave_decay_out
    decay = float(re.search(r"a decay of ([\d.]+) or less", advice)[1])
    with no_warnings():
        export_after(steps, tmp_path, **settings | {"decay": decay})
        if may_leave_decay_out:
            export_after(steps, tmp_path, **settings | {"decay": None})


def test_an_attached_average_is_not_told_to_attach(tmp_path):
    (ema := EMA(model := nn.Linear(2, 2))).attach(adam(model))
    with pytest.warns(EMAWarning, match=r"averaged nothing\. Train first\.$"):
        ema.export(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"start_step": 3}, "leave start_step out"),
        ({"decay": schedules.Power(0.1), "update_every": 4}, "does not begin at 0"),
        ({"decay": schedules.Window(2, every=4)}, "another schedule"),
    ],
)
def test_the_warning_of_replaced_weights_names_the_setting_that_does_it(options, fix):
    ema = EMA(nn.Linear(2, 2), target=nn.Linear(2, 2), start_from="target", **options)
    with pytest.warns(EMAWarning, match=fix):
        ema.update()
