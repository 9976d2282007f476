"""Reading one snapshot: its step, its profiles and its tensors.

A snapshot is a checkpoint named `step-<step>-<token>`, with the averages and the rest of the model.
Frozen parameters are in a folder `frozen-<token>` that snapshots share. For the words, see
[Note: post-hoc averages] and [Note: a run's snapshots].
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
    """The shares of the steps in a `Power` average: `t ** gamma` for `t` up to `end`, rescaled.

    `t` and `end` count from the step after which averaging began, and not from step 0.
    """

    end: int
    gamma: float


class Point(NamedTuple):
    """A description of the averages that a run keeps, at one step.

    Attributes:
        step: The number of optimizer steps so far.
        origin: The step after which averaging began: `start_step`, or that of a later reset.
        update_every: The number of steps between two updates.
        gammas: The `gamma` of each average's profile, by its label.
        folder: The snapshot that holds the averages, or None for the averages in memory.
    """

    step: int
    origin: int
    update_every: int
    gammas: dict[str, float]
    folder: Location | None = None

    @classmethod
    def in_memory(cls, averages: Mapping[str, Average]) -> "Point":
        """Describe the present `averages`, which are given by their labels."""
        positions = {(average.counters.step, average.origin) for average in averages.values()}
        if len(positions) > 1:
            raise EMAError(
                "The averages of this PostHocEMA are out of step. Update it as a whole, and if "
                "you reset one of its averages, reset them all."
            )
        gammas = {}
        for label, average in averages.items():
            schedule: Any = average.schedule  # a `Power`, unless the user has assigned another
            gammas[label] = schedule.gamma
        first = next(iter(averages.values()))
        return cls(first.counters.step, first.origin, first.settings["update_every"], gammas)

    @classmethod
    def of_snapshot(cls, folder: Location, manifest_bytes: bytes | None) -> "Point":
        """Describe the snapshot in `folder`, from its manifest."""
        record, info = decode_manifest(folder, manifest_bytes)
        return cls(record.step, info.origin, info.update_every, info.gammas, folder)

    def averaged_steps(self, step: int) -> int:
        """Return the number of steps from the `origin` to the last update at or before `step`."""
        since_origin = max(step - self.origin, 0)
        return since_origin // self.update_every * self.update_every

    def profiles(self) -> list[Profile]:
        end = self.averaged_steps(self.step)
        return [Profile(end, gamma) for gamma in self.gammas.values()]


class SnapshotManifest(NamedTuple):
    """A manifest that is known to be a snapshot's, and the part that only snapshots have."""

    record: Manifest
    info: SnapshotInfo


def decode_manifest(folder: Location, manifest_bytes: bytes | None) -> SnapshotManifest:
    """Decode the manifest of the snapshot in `folder`. None stands for a missing file."""
    record = None if manifest_bytes is None else manifest.decode(manifest_bytes, folder)
    if not record or not record.snapshot or record.step != step_of(folder.name):
        raise Damaged(
            f"The manifest of the snapshot {folder} is missing or damaged. Restore it, or "
            "delete that snapshot's folder, which only loosens the fit."
        )
    return SnapshotManifest(record, record.snapshot)


def step_of(snapshot_name: str) -> int:
    return folder_names.step_in(snapshot_name)


def token_of(snapshot_name: str) -> str:
    return snapshot_name.rpartition("-")[2]


class StoredTensor(NamedTuple):
    """The place of a stored tensor: the reader of a folder, and the flat key in it."""

    reader: Reader
    key: str


class Snapshot:
    """One snapshot, open for reading."""

    def __init__(self, folder: Location, trust: Trust = Trust.UNTRUSTED) -> None:
        self._trust = trust
        self.reader = Reader(folder, trust)

    @cached_property
    def _frozen_reader(self) -> Reader | None:
        """The reader of the folder with the frozen parameters, or None if there are none."""
        record = self.reader.manifest
        name = record.snapshot.frozen if record and record.snapshot else None
        if not name:
            return None
        # The name comes from a file, so it must not be able to lead out of the directory.
        if not re.fullmatch(folder_names.FROZEN, name):
            raise Damaged(
                f"The snapshot {self.reader.path} says that its frozen parameters are in {name!r}, "
                "which is no folder that PostHocEMA writes. Delete that snapshot."
            )
        return Reader(self.reader.path.parent / name, self._trust)

    def find(self, name: str, label: str) -> StoredTensor:
        """Find the tensor `name` of the average `label`.

        If the tensor was untracked or frozen at the time, its live value stands for its average.
        """
        for key in (f"{label}.shadow.{name}", f"untracked.{name}"):
            if key in self.reader:
                return StoredTensor(self.reader, key)
        if self._frozen_reader and f"frozen.{name}" in self._frozen_reader:
            return StoredTensor(self._frozen_reader, f"frozen.{name}")
        raise EMAError(f"The snapshot {self.reader.path} lacks {name}. It is of another model.")

    def read(self, name: str, label: str, like: Tensor | None = None) -> Tensor:
        """Read the tensor `name` of the average `label`: whole, or the shard that `like` has."""
        reader, key = self.find(name, label)
        if reader.spec(key) is None:
            raise Damaged(f"{key} in {reader.path} is no tensor. Delete that snapshot.")
        return reader.value(key, like)
