"""The snapshots that belong to one run: adding the next, and finding them again.

[Note: a run's snapshots]

    token     A random word that ends a snapshot's name. A run takes a new token after each load or
              reset, since those can take it back to an earlier step.
    stretch   A series of snapshots with one token, stored as (token, first step, last step, count).

A run that goes back to an earlier checkpoint leaves snapshots of later steps in the directory. They
are not deleted, but they must never be mixed in, since the run's weights took another way. So a
`History` lists the snapshots that led to the present state, and is saved with the run. For the
command, which has no checkpoint, each snapshot's manifest also lists the stretches before it.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch
from torch import Tensor

from .._base.locations import Location
from .._base.messages import listing
from .._comm.ranks import Ranks
from .._core.average.average import Average
from .._core.model.scan import Entry, Scan, is_extra_state
from .._core.torch import comparing, dtensor, finiteness
from .._storage import disk, filesystem
from ..checkpoint._format import manifest
from ..checkpoint._format.manifest import Manifest, SnapshotInfo
from ..checkpoint._format.reader import Reader
from ..checkpoint._items.capture import Capture
from ..checkpoint._items.roles import Role, role_of
from ..checkpoint._root import folder_names
from ..checkpoint._root.catalog import Catalog
from ..checkpoint._write import writer
from ..errors import EMAError, warn
from .snapshot import Point, SnapshotManifest, decode_manifest, step_of, token_of

# A float16 snapshot keeps vectors of up to this many values in the average's own dtype.
_LONGEST_VECTOR = 1 << 16


@dataclass
class History:
    """The snapshots that led to the present state of a run. See [Note: a run's snapshots].

    Attributes:
        directory: The folder that holds the snapshots.
        names: The snapshots' folder names, in the order of their steps.
        frozen_folder: The name of the folder with the frozen parameters, once one was written.
    """

    directory: Location
    names: list[str] = field(default_factory=list)
    frozen_folder: str | None = None
    _token: str | None = None  # None until the first snapshot of a stretch is written
    _order: int | None = None  # the last snapshot's place in the directory's order of saving
    _fingerprints: dict[str, int] | None = None  # of this rank's frozen shards, when last checked

    def __post_init__(self) -> None:
        # A stored list may still have snapshots from before the run went back. So each name drops
        # the names before it whose steps are not lower.
        given = self.names
        self.names = []
        for name in given:
            while self.names and step_of(self.names[-1]) >= step_of(name):
                self.names.pop()
            self.names.append(name)

    @classmethod
    def last_saved(cls, directory: Location) -> "History":
        """Return the history that ends with the snapshot which was written last in `directory`."""
        found = _finished_snapshots(directory)
        last = max(found, key=lambda name: found[name].record.order)
        info = found[last].info
        earlier = list(info.earlier)  # format 1 lists the names, and has no stretches
        for token, first_step, last_step, count in info.stretches:
            names = [name for name in found if token_of(name) == token]
            in_stretch = [name for name in names if first_step <= step_of(name) <= last_step]
            earlier += sorted(in_stretch, key=step_of)
            lost = count - len(in_stretch)
            if lost > 0:
                _warn_of_lost(f"{lost} snapshots of steps {first_step} to {last_step}", directory)
        return cls(directory, [*earlier, last])

    def forget_after(self, step: int) -> None:
        """Drop the snapshots after `step`, to which the run has gone back, and end the stretch."""
        self.names = [name for name in self.names if step_of(name) <= step]
        self._token = None

    def has_just_written(self, step: int) -> bool:
        """Return whether the last snapshot is of `step`, with no load or reset since."""
        return self._token is not None and step_of(self.names[-1]) == step

    def link_into(self, directory: Path) -> None:
        """Give the local folder `directory` hard links to these snapshots, or raise `OSError`.

        The links take no room. A snapshot's files never change, so two folders can share them.
        """
        assert isinstance(self.directory, Path)
        present = filesystem.children(self.directory)
        # The frozen parameters come first, so that no snapshot is ever there without them.
        names = [name for name in present if re.fullmatch(folder_names.FROZEN, name)]
        names += [name for name in self.names if name in present]
        for name in names:
            if (directory / name).exists():
                continue
            # After a kill, the next snapshot's commit deletes a folder of this name.
            staging = directory / f".saving-{uuid4().hex}"
            try:
                shutil.copytree(self.directory / name, staging, copy_function=os.link)
                disk.publish(staging, directory / name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def continue_from(self, loaded: "History") -> None:
        """Take over all the fields of `loaded`.

        This object cannot be replaced by `loaded`, since an average holds its `forget_after`.
        """
        vars(self).update(vars(loaded))

    def points(self) -> list[Point]:
        """Return the points of the snapshots that are still there, and warn of the others."""
        present = filesystem.children(self.directory)
        gone = [name for name in self.names if name not in present]
        if gone:
            _warn_of_lost(f"The snapshots {listing(gone)}", self.directory)
        names = [name for name in self.names if name in present]
        manifests = _read_manifests(self.directory, names)
        return [
            Point.of_snapshot(self.directory / name, manifest_bytes)
            for name, manifest_bytes in zip(names, manifests, strict=True)
        ]

    def _stretches(self) -> list[tuple[str, int, int, int]]:
        """Return `names` as a manifest stores them: (token, first step, last step, count)."""
        stretches = []
        for token, names in groupby(self.names, token_of):
            steps = [step_of(name) for name in names]
            stretches.append((token, steps[0], steps[-1], len(steps)))
        return stretches

    def write(self, ranks: Ranks, averages: Mapping[str, Average], dtype: torch.dtype) -> None:
        """Collective. Add a snapshot of `averages`, which are of one model, by their labels."""
        capture = Capture(ranks)
        frozen: dict[str, Tensor] = {}

        def capture_averages() -> Point:
            frozen.update(_capture_snapshot(capture, averages, dtype))
            return Point.in_memory(averages)

        point = ranks.together(capture_averages, "take a snapshot")
        capture.settle()
        # A new token names any new folder of frozen parameters, and any new stretch.
        new_token = ranks.broadcast(uuid4().hex[:8])
        self._store_frozen(ranks, frozen, f"frozen-{new_token}", point.step)
        token = self._token or new_token

        def make_manifest(finite: bool) -> Manifest:
            # List the directory only for the first snapshot, and count on from there.
            if self._order is None:
                self._order = Catalog(self.directory, folder_names.SNAPSHOT).next_order - 1
            self._order += 1
            info = SnapshotInfo(
                point.origin,
                point.update_every,
                point.gammas,
                self._stretches(),
                self.frozen_folder,
            )
            return Manifest(point.step, self._order, snapshot=info)

        name = f"step-{point.step}-{token}"
        writer.write_checkpoint(ranks, capture, self.directory / name, make_manifest)
        self.names.append(name)
        self._token = token

    def _store_frozen(
        self, ranks: Ranks, frozen: dict[str, Tensor], folder_name: str, step: int
    ) -> None:
        """Collective. Write the frozen parameters to a new folder, unless the last one has them."""
        doing = "store the frozen parameters"
        capture = Capture(ranks)

        def take_fingerprints() -> dict[str, int]:
            return {name: _fingerprint(tensor) for name, tensor in frozen.items()}

        def capture_frozen() -> None:
            for name, tensor in frozen.items():
                capture.add(("frozen", name), tensor, Role.WEIGHT)

        fingerprints = ranks.together(take_fingerprints, doing)
        is_stored = ranks.together(lambda: self._has_stored(frozen, fingerprints), doing)
        if ranks.any(not is_stored):
            ranks.together(capture_frozen, doing)
            capture.settle()
            writer.write_checkpoint(
                ranks, capture, self.directory / folder_name, lambda _: Manifest(step, order=0)
            )
            self.frozen_folder = folder_name
        self._fingerprints = fingerprints

    def _has_stored(self, frozen: Mapping[str, Tensor], fingerprints: dict[str, int]) -> bool:
        """Return whether `frozen_folder` has this rank's present `frozen` shards."""
        if not frozen:
            return True
        if not self.frozen_folder:
            return False
        folder = self.directory / self.frozen_folder
        if not filesystem.is_file(folder / manifest.NAME):
            return False
        if self._fingerprints is not None:
            return fingerprints.items() <= self._fingerprints.items()

        # After a resume there are no fingerprints, since the shards may be cut differently now.
        # Read the stored values, and compare those.
        reader = Reader(folder)
        for name, tensor in frozen.items():
            key = f"frozen.{name}"
            fits = reader.spec(key) == (tuple(tensor.shape), tensor.dtype)
            if not fits or dtensor.is_quantized(tensor):
                return False
            if _fingerprint(reader.value(key, tensor)) != _fingerprint(dtensor.local(tensor).cpu()):
                return False
        return True


def _capture_snapshot(
    capture: Capture, averages: Mapping[str, Average], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Add the averages and the rest of the model to `capture`, but for the frozen parameters.

    Return the frozen parameters, which are stored apart, once for many snapshots.
    """
    narrow = _as_float16 if dtype == torch.float16 else None
    for label, average in averages.items():
        scan = capture.add_average((label,), average, narrow)
    # The averages are of one model and track the same tensors, so the last stands for all.
    tracked = frozenset(average.tensors)
    for key, value in capture.describe_model("model", scan, tracked).items():
        if is_extra_state(key):
            capture.add_nested(("extra", key), value, Role.UNCHECKED)

    rest = _rest_of_the_model(average, scan)
    for entry in rest.changing:
        capture.add(("untracked", entry.name), entry.tensor, role_of(entry))
    return {entry.name: entry.tensor for entry in rest.frozen}


class _RestOfTheModel(NamedTuple):
    """The tensors of a model's state that are not averaged."""

    changing: list[Entry]  # stored in each snapshot
    frozen: list[Entry]  # stored apart, and all of them again whenever one has changed


def _rest_of_the_model(average: Average, scan: Scan) -> _RestOfTheModel:
    """Sort the stored tensors that `average` does not track by whether they may change."""
    rest = _RestOfTheModel([], [])
    for entry in scan.entries:
        if not entry.persistent or entry.name in average.tensors:
            continue
        # A teacher's parameters require no grad, but they change with every step.
        if entry.is_buffer or entry.requires_grad or average.is_written_by_a_teacher(entry.name):
            rest.changing.append(entry)
        else:
            rest.frozen.append(entry)
    return rest


class SnapshotSize(NamedTuple):
    """The bytes of the tensors that snapshots store, summed over all ranks."""

    each: int
    frozen: int  # these are stored once


def snapshot_size(averages: Collection[Average], dtype: torch.dtype) -> SnapshotSize:
    """Return the size that snapshots of these averages of one model will have."""
    each = 0
    for average in averages:
        scan = average.scan()
        for name, tensor in average.tensors.items():
            is_weight = role_of(scan.by_name[name]) is Role.WEIGHT
            is_narrowed = dtype == torch.float16 and is_weight and _is_worth_narrowing(tensor)
            each += tensor.numel() * (dtype.itemsize if is_narrowed else tensor.itemsize)
    rest = _rest_of_the_model(average, scan)
    each += _whole_bytes(rest.changing)
    return SnapshotSize(each, _whole_bytes(rest.frozen))


def _whole_bytes(entries: list[Entry]) -> int:
    return sum(entry.tensor.numel() * entry.tensor.itemsize for entry in entries)


def _is_worth_narrowing(average: Tensor) -> bool:
    """Return whether a float16 snapshot stores this average of a parameter in float16."""
    # Short vectors stay as they are, and take next to no room. Among them are the gains of norm
    # layers, which sit near 1 and move by less than float16 can tell there.
    longest_side = max(average.shape, default=1)
    is_short_vector = average.numel() == longest_side and longest_side <= _LONGEST_VECTOR
    return not average.is_complex() and not is_short_vector


def _as_float16(name: str, average: Tensor) -> Tensor:
    """Return the tensor that a float16 snapshot stores for an average. Refuse an overflow."""
    if not _is_worth_narrowing(average):
        return average
    shard = dtensor.local(average)
    narrow = dtensor.clone(average, torch.float16, "cpu")
    if finiteness.find_nonfinite(dtensor.local(narrow)) and not finiteness.find_nonfinite(shard):
        raise EMAError(
            f"The average of {name} has values over 65,504, which a float16 snapshot cannot hold. "
            "Resume with snapshot_dtype=torch.float32; the earlier snapshots stay good."
        )
    return narrow


def _fingerprint(tensor: Tensor) -> int:
    """Hash this rank's values of `tensor`. A tensor subclass may hold them in several parts."""
    return hash(tuple(map(comparing.fingerprint, dtensor.memory_of(tensor))))


def _finished_snapshots(directory: Location) -> dict[str, SnapshotManifest]:
    """Return the manifest of each finished snapshot in `directory`, by the snapshot's name.

    A damaged manifest raises. That snapshot could be the last, so it cannot be passed over.
    """
    present = filesystem.children(directory)
    names = sorted(name for name in present if re.fullmatch(folder_names.SNAPSHOT, name))
    if not names:
        raise EMAError(
            f"{directory} holds no snapshots. Give the directory of a PostHocEMA, which under a "
            "trainer is by default the subfolder `snapshots` of the run's folder."
        )
    finished = {}
    for name, manifest_bytes in zip(names, _read_manifests(directory, names), strict=True):
        is_unfinished = manifest_bytes is None and folder_names.UNFINISHED + name in present
        if not is_unfinished:
            finished[name] = decode_manifest(directory / name, manifest_bytes)
    if not finished:
        raise EMAError(f"{directory} holds no finished snapshots.")
    return finished


def _read_manifests(directory: Location, names: list[str]) -> list[bytes | None]:
    """Return the bytes of each snapshot's manifest, or None where that file is missing."""
    files = [directory / name / manifest.NAME for name in names]
    found = filesystem.read_each(files)
    for index, file in enumerate(files):
        # `read_each` gives None for any failure. Read again, so that all but absence is raised.
        if found[index] is None:
            with suppress(FileNotFoundError):
                found[index] = filesystem.read(file)
    return found


def _warn_of_lost(which: str, directory: Location) -> None:
    warn(f"{which} are no longer in {directory}; the fit leaves them out.")
