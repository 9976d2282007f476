"""`save` and `async_save`: taking the state, and storing it as a root's next checkpoint."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from .. import arguments, collective, replicas
from .. import state as stored
from ..ema import EMA
from . import background, catalog, tree, writer
from .bundle import RECORD, Bundle
from .model import ModelState, detached


@dataclass
class Capture:
    """A state as DCP takes it. Its tensors are still those of the model and the averages."""

    state: dict[str, Any] = field(default_factory=dict)
    # For each model, the tensor behind each of its keys: export needs it when it has no model.
    sources: dict[str, dict[str, str | None]] = field(default_factory=dict)
    parameters: dict[str, Tensor] = field(default_factory=dict)
    _averages: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, key: str, value: Any) -> None:
        if isinstance(value, EMA):
            self.state[key] = self._average(key, value)
        elif isinstance(value, Bundle):
            members = value._members.items()
            self.state[key] = {label: self._average(f"{key}.{label}", e) for label, e in members}
            self.state[key][RECORD] = value._record()
        elif isinstance(value, ModelState):
            scan = value._scan()
            own = scan.state_dict()
            self.state[key], self.sources[key] = detached(own), scan.sources(own)
            self.parameters |= {
                f"{key}.{e.name}": e.tensor for e in scan.entries if not e.is_buffer
            }
        else:
            self.state[key] = value.state_dict() if isinstance(value, Stateful) else value

    def _average(self, key: str, ema: EMA) -> dict[str, Any]:
        scan = ema._scan_to("save the average")
        shards = ema._shards(scan)
        for entry in ema._shadow.tracked(scan):
            if not entry.is_buffer:
                self.parameters[f"{key}.shadow.{entry.name}"] = shards[entry.name]
        self._averages[key] = stored.pack(shards, ema._clock, ema._shadow, scan)
        return self._averages[key]

    def agree(self) -> None:
        """Collective. Check what one rank will store for all, and join pipeline stages' names."""
        replicas.require_equal(self.parameters)
        metas = {key: average["meta"] for key, average in self._averages.items()}
        steps = {key: int(average["step"]) for key, average in self._averages.items()}
        found = [value for _, value in collective.distinct((metas, steps, self.sources))]
        self.sources = {}
        for _, steps, sources in found:
            stored.require_same_steps(found[0][1], steps)
            for key, names in sources.items():
                self.sources.setdefault(key, {}).update(names)
        for key, average in self._averages.items():
            average["meta"] = stored.merge_metas(each[key] for each, _, _ in found if key in each)


def _take(state: Any, root: Any, step: Any, keep: Any) -> tuple[Capture, Path, int, int | None]:
    values, root, step, keep = collective.together(
        lambda: (
            tree.top_level(state),
            arguments.path("root", root),
            arguments.integer("step", step),
            None if keep is None else arguments.integer("keep", keep, 1),
        ),
        "read the arguments",
    )
    collective.require_same(root=root, step=step, keep=keep)
    capture = Capture()

    def take() -> None:
        for key in sorted(values):  # a state_dict() may be collective
            capture.add(key, values[key])

    collective.together(take, "take the state to save")
    capture.agree()
    return capture, root, step, keep


def _store(
    capture: Capture, root: Path, step: int, keep: int | None, group: collective.Group = None
) -> Path:
    def fields() -> dict[str, Any]:
        return {"step": step, "order": catalog.next_order(root), "sources": capture.sources}

    path = root / f"step-{step}"
    try:
        writer.write(capture.state, path, fields, group)
    finally:
        capture.state.clear()  # a failed future's traceback would keep the host copy
    if keep:
        collective.on_rank_zero(partial(catalog.prune, root, keep), f"prune {root}", group)
    return path


def save(
    state: Mapping[str, Any], root: arguments.StrPath, *, step: int, keep: int | None = None
) -> Path:
    """Collective. Write `state` to `root/step-<step>`, whole or not at all, and return that path.

    The values of `state` are averages, `ModelState`, `OptimizerState`, other objects with a
    `state_dict()`, and plain data. Once the checkpoint is on the disk, `keep` deletes all but
    that many of those saved last.
    """
    background.wait()
    return _store(*_take(state, root, step, keep))


def async_save(
    state: Mapping[str, Any], root: arguments.StrPath, *, step: int, keep: int | None = None
) -> Future[Path]:
    """Collective. As `save`, but return once `state` is copied to host memory.

    A failed write is raised by the future's `result()`. Call that before the process group ends.
    """
    background.wait(leaving=background.MOST_PENDING - 1)
    capture, root, step, keep = _take(state, root, step, keep)
    copy = collective.together(lambda: tree.host_copy(capture.state, {}), "copy the state")
    return background.submit(partial(_store, Capture(copy, capture.sources), root, step, keep))
