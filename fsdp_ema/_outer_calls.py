"""The methods of `EMA` that need files or other ranks. This is the core's one way out.

`ema.py` imports this file inside those methods. This file imports the layers of all of them at
once. So if the package is upgraded on disk after that first import, a long job's final export does
not mix the new files with the old ones that are already loaded.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ._base.arguments import Group, StrPath
from ._base.locations import Location
from ._comm import agreement, background, collective, mesh_collectives
from ._comm import health as measuring
from ._comm.copy_to import copy_to
from ._core.average.average import Average, Use
from ._core.model.scan import Scan
from ._export.averaged_state import ExportOptions
from ._export.export import Export
from ._export.stream import TensorSpec, WeightStream
from ._weights.load_weights import plan_load

__all__ = [
    "ExportOptions",
    "TensorSpec",
    "WeightStream",
    "async_export",
    "copy_to",
    "export",
    "health",
    "plan_load",
    "whole_state",
    "whole_weights",
]


def health(average: Average, group: Group) -> dict[str, float]:
    """Collective. Carry out `EMA.health()`."""
    with collective.call("EMA.health", group) as ranks:
        return measuring.health(ranks, average)


@contextmanager
def _reading_together(average: Average, call: str, group: Group, live: bool) -> Iterator[Scan]:
    """Collective. Begin the method of `EMA` that is named `call`, and yield a scan of the model.

    With `live`, refuse a model that an average is applied to.
    """
    with collective.call(f"EMA.{call}", group) as ranks:
        action = f"take the EMA's {call}()"
        scan = agreement.scan_together(ranks, average, action, live, allow_lost=True)
        average.warn_if_changed_without_updates(scan)
        yield scan


def whole_weights(average: Average, group: Group) -> dict[str, Tensor]:
    """Collective. Carry out `EMA.weights()` in mode "full"."""
    with _reading_together(average, "weights", group, live=False) as scan:
        return mesh_collectives.whole_tensors(average.shards(scan, Use.KEEP))


def whole_state(average: Average, group: Group) -> dict[str, Any]:
    """Collective. Carry out `EMA.state_dict()` in mode "full"."""
    with _reading_together(average, "state_dict", group, live=True) as scan:
        return mesh_collectives.whole_state(average.state(scan, Use.FILL))


def export(
    average: Average, path: StrPath, max_shard_size: int | str, options: ExportOptions, group: Group
) -> Location:
    """Collective. Carry out `EMA.export()`."""
    background.wait_for_background()
    with collective.call("EMA.export", group) as ranks:
        job = Export(ranks, average, path, max_shard_size, options)
        job.write(ranks)
    return job.path


def async_export(
    average: Average, path: StrPath, max_shard_size: int | str, options: ExportOptions, group: Group
) -> Future[Location]:
    """Collective. Carry out `EMA.async_export()`."""
    background.wait_for_room()
    with collective.call("EMA.async_export", group) as ranks:
        job = Export(ranks, average, path, max_shard_size, options)
        ranks.together(job.copy_to_host, "copy the average")
        return background.run_in_background(ranks, job.write, job.path)
