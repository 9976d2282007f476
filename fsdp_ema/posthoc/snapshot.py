"""Reading one snapshot: its step, its profiles and its tensors.

A snapshot is a checkpoint named `step-<step>-<token>`, with the averages and the rest of the model.
Frozen parameters are in a folder `frozen-<token>` that snapshots share.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from .._base.locations import Location
from .._core.average.average import Average
from ..checkpoint._format import manifest
from ..checkpoint._format.archives import Trust
from ..checkpoint._format.manifest import Manifest, SnapshotInfo
from ..checkpoint._format.reader import Reader
from ..checkpoint._root import folder_names
from ..errors import Damaged, EMAError


class Profile(NamedTuple):
    """Proportional to `t ** gamma` for `t` from 0 to `end`."""

    end: int
    gamma: float


class Point(NamedTuple):
    """The averages of a run at one step: a snapshot, or with no `folder` those in memory."""

    step: int
    origin: int
    update_every: int
    gammas: dict[str, float]  # by label
    folder: Location | None = None

    @classmethod
    def of(cls, averages: Mapping[str, Average]) -> "Point":
        if len({(each.counters.step, each.origin) for each in averages.values()}) > 1:
            raise EMAError(
                "The averages of this PostHocEMA are out of step. Update it as a whole, and if "
                "you reset one of its averages, reset them all."
            )
        schedules: dict[str, Any] = {label: each.schedule for label, each in averages.items()}
        gammas = {label: power.gamma for label, power in schedules.items()}
        first = next(iter(averages.values()))
        return cls(first.counters.step, first.origin, first.settings["update_every"], gammas)

    @classmethod
    def stored(cls, folder: Location, data: bytes | None) -> "Point":
        record, info = decode_manifest(folder, data)
        return cls(record.step, info.origin, info.update_every, info.gammas, folder)

    def end(self, step: int) -> int:
        """How many steps the averages have taken in by `step`."""
        return max(step - self.origin, 0) // self.update_every * self.update_every

    def profiles(self) -> list[Profile]:
        return [Profile(self.end(self.step), gamma) for gamma in self.gammas.values()]


def decode_manifest(folder: Location, data: bytes | None) -> tuple[Manifest, SnapshotInfo]:
    record = None if data is None else manifest.decode(data, folder)
    if not record or not record.snapshot or record.step != step_and_token(folder.name)[0]:
        raise Damaged(
            f"The manifest of the snapshot {folder} is missing or damaged. Restore it, or "
            "delete that snapshot's folder, which only loosens the fit."
        )
    return record, record.snapshot


def step_and_token(name: str) -> tuple[int, str]:
    """A snapshot's step and token."""
    return folder_names.step_in(name), name.rpartition("-")[2]


class Snapshot:
    """One snapshot, open for reading."""

    def __init__(self, folder: Location, trust: Trust = Trust.UNTRUSTED) -> None:
        self._trust = trust
        self.reader = Reader(folder, trust)

    @cached_property
    def _frozen(self) -> Reader | None:
        record = self.reader.manifest
        name = record.snapshot.frozen if record and record.snapshot else None
        if not name:
            return None
        if not re.fullmatch(folder_names.FROZEN, name):
            raise Damaged(
                f"The snapshot {self.reader.path} says that its frozen parameters are in {name!r}, "
                "which is no folder that PostHocEMA writes. Delete that snapshot."
            )
        return Reader(self.reader.path.parent / name, self._trust)

    def find(self, name: str, label: str) -> tuple[Reader, str]:
        """Where a tensor is. One that was frozen at the time was its own average."""
        for key in (f"{label}.shadow.{name}", f"untracked.{name}"):
            if key in self.reader:
                return self.reader, key
        if self._frozen and f"frozen.{name}" in self._frozen:
            return self._frozen, f"frozen.{name}"
        raise EMAError(f"The snapshot {self.reader.path} lacks {name}. It is of another model.")

    def value(self, name: str, label: str, like: Tensor | None = None) -> Any:
        reader, key = self.find(name, label)
        if reader.spec(key) is None:
            raise Damaged(f"{key} in {reader.path} is no tensor. Delete that snapshot.")
        return reader.value(key, like)
