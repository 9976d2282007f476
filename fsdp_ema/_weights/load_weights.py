"""`EMA.load_weights()`: opening the weights that a user gives, and planning their load."""

import os
from collections.abc import Callable, Sequence

from torch import Tensor

from .._base import arguments
from .._base.locations import Url
from .._core.average import loading
from .._core.average.average import Average
from .._core.model.scan import Entry, Scan
from . import other_libraries, weight_files
from .stand_ins import StandIns


def plan_load(average: Average, weights: object, step: int | None) -> Callable[[], None]:
    """Check `weights`, which may be a path. Returns the call that loads them."""
    stand_ins = None
    if isinstance(weights, str | os.PathLike | Url):
        path = arguments.path("weights", weights)
        if stand_ins := StandIns.of(path):
            weights, saved_step = stand_ins.state, stand_ins.step
        else:
            weights, saved_step = weight_files.load(path)
        step = saved_step if step is None else step
    step = None if step is None else arguments.integer("step", step)

    def find(scan: Scan, wanted: Sequence[Entry], is_pipeline: bool) -> dict[str, Tensor]:
        found = other_libraries.find_average(weights, scan, wanted, is_pipeline)
        if stand_ins:
            for name, stand_in in found.items():
                found[name] = stand_ins.read(stand_in, scan.by_name[name].tensor)
        return found

    return loading.plan_weights(average, find, step)
