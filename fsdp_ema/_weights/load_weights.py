"""`EMA.load_weights()`: opening the weights that a user gives, and planning their load."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from .._base import arguments
from .._base.locations import Url
from .._core.average import loading
from .._core.average.average import Average
from .._core.average.step_rule import Position
from .._core.model.scan import Entry, Scan
from . import other_libraries, weight_files
from .stand_ins import StandIns


class _Opened(NamedTuple):
    """The weights that a user gave, with the step counts that came with them."""

    state: object
    # A checkpoint of a run says that the run goes on, so its count is taken without being asked.
    of_a_run: Position | None
    # An export may as well be the start of a fine-tune, so its count takes `step="saved"`.
    on_request: Position | None = None
    stand_ins: StandIns | None = None  # if the tensors of `state` are yet to be read


def _open(weights: object) -> _Opened:
    if isinstance(weights, str | os.PathLike | Url):
        path = arguments.path("weights", weights)
        if stand_ins := StandIns.of(path):
            return _Opened(stand_ins.state, stand_ins.position, stand_ins=stand_ins)
        weights, config_step, in_header = weight_files.load(path)
        # Our export of a diffusers model copies its config, with the count of some earlier run.
        if in_header:
            return _Opened(weights, None, in_header)
        if config_step is not None:
            return _Opened(weights, Position(arguments.integer("step", config_step)))
    return _Opened(weights, *other_libraries.positions_in(weights))


def _position_for(step: object, opened: _Opened) -> Position | None:
    if step is None:
        return opened.of_a_run
    if not isinstance(step, str):
        return Position(arguments.integer("step", step))
    if step != "saved":
        raise ValueError(f'step must be a whole number, "saved" or None, not {step!r}.')
    position = opened.on_request or opened.of_a_run
    if position is None:
        raise ValueError(
            'These weights come with no step count for step="saved". A count is in the path of a '
            "safetensors export, in a state or a checkpoint of fsdp_ema, and in what diffusers' "
            "EMAModel saves. Pass the number of optimizer steps that the average has seen."
        )
    return position


def plan_load(
    average: Average, weights: object, step: int | Literal["saved"] | None
) -> Callable[[], None]:
    """Check `weights`, which may be a path. Returns the call that loads them."""
    opened = _open(weights)
    position = _position_for(step, opened)

    def find(scan: Scan, wanted: Sequence[Entry], is_pipeline: bool) -> dict[str, Tensor]:
        found = other_libraries.find_average(opened.state, scan, wanted, is_pipeline)
        if opened.stand_ins:
            for name, stand_in in found.items():
                found[name] = opened.stand_ins.read(stand_in, scan.by_name[name].tensor)
        return found

    return loading.plan_weights(average, find, position)
