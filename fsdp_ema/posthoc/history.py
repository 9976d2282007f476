"""The snapshots that belong to one run: adding the next, and finding them again.

A run takes a new token whenever it resumes or goes back. Each snapshot lists the *stretches* that
led to it, as (token, first step, last step, count), so the snapshots of an abandoned future stay
but are never mixed in.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from uuid import uuid4

import torch
from torch import Tensor

from .._base.locations import Location
from .._base.messages import listing
from .._comm.ranks import Ranks
from .._core.average.average import Average
from .._core.model.scan import is_extra_state
from .._core.torch import comparing, dtensor, finiteness
from .._storage import filesystem
from ..checkpoint._format import manifest
from ..checkpoint._format.manifest import Manifest, SnapshotInfo
from ..checkpoint._format.reader import Reader
from ..checkpoint._items.capture import Capture
from ..checkpoint._items.roles import Role, role_of
from ..checkpoint._root import folder_names
from ..checkpoint._root.catalog import Catalog
from ..checkpoint._write import writer
from ..errors import EMAError, warn
from .snapshot import Point, decode_manifest, step_and_token

_LONGEST_VECTOR = 1 << 16


@dataclass
class History:
    """The snapshots that led to the present state of a run."""

    directory: Location
    names: list[str] = field(default_factory=list)
    frozen: str | None = None
    _token: str | None = None
    _order: int | None = None
    _fingerprints: dict[str, int] | None = None

    @classmethod
    def last_saved(cls, directory: Location) -> "History":
        """That of the run which wrote last."""
        present = filesystem.children(directory)
        if not (names := _snapshots_among(present)):
            raise EMAError(f"{directory} holds no snapshots. Give the directory of a PostHocEMA.")
        found = {}
        for name, data in zip(names, _manifests(directory, names), strict=True):
            if data is not None or folder_names.UNFINISHED + name not in present:
                # Any of them may be the last, so none is passed over.
                found[name] = decode_manifest(directory / name, data)
        if not found:
            raise EMAError(f"{directory} holds no finished snapshots.")
        last = max(found, key=lambda name: found[name][0].order)
        _, info = found[last]
        earlier = list(info.earlier)  # format 1 lists them all
        for token, first, end, count in info.stretches:
            own = [
                n
                for n in found
                if step_and_token(n)[1] == token and first <= step_and_token(n)[0] <= end
            ]
            earlier += sorted(own, key=step_and_token)
            if len(own) < count:
                _warn_of_lost(f"{count - len(own)} snapshots of steps {first} to {end}", directory)
        return cls(directory, [*earlier, last])

    def forget_after(self, step: int) -> None:
        """The run has gone back to `step`, so later snapshots are of a future that it gave up."""
        self.names = [name for name in self.names if step_and_token(name)[0] <= step]
        self._token = None

    def continue_from(self, loaded: "History") -> None:
        vars(self).update(vars(loaded))

    def __post_init__(self) -> None:
        # A stored list may still have snapshots from before the run went back.
        given, self.names = self.names, []
        for name in given:
            while self.names and step_and_token(self.names[-1])[0] >= step_and_token(name)[0]:
                self.names.pop()
            self.names.append(name)

    def points(self) -> list[Point]:
        """The snapshots that are still there. Deleting some only loosens the fit."""
        present = filesystem.children(self.directory)
        if gone := [name for name in self.names if name not in present]:
            _warn_of_lost(f"The snapshots {listing(gone)}", self.directory)
        names = [name for name in self.names if name in present]
        found = zip(names, _manifests(self.directory, names), strict=True)
        return [Point.stored(self.directory / name, data) for name, data in found]

    def _stretches(self) -> list[tuple[str, int, int, int]]:
        found = []
        for token, own in groupby(map(step_and_token, self.names), lambda parts: parts[1]):
            steps = [step for step, _ in own]
            found.append((token, steps[0], steps[-1], len(steps)))
        return found

    def write(self, ranks: Ranks, averages: Mapping[str, Average], dtype: torch.dtype) -> None:
        """Collective. Add a snapshot of `averages`, which average one model."""
        capture = Capture(ranks)
        frozen: dict[str, Tensor] = {}
        narrow = _as_float16 if dtype == torch.float16 else None

        def take() -> Point:
            for label, average in averages.items():
                scan = capture.add_average((label,), average, narrow)
            tracked = frozenset(average.tensors)
            for key, value in capture.describe_model("model", scan, tracked).items():
                if is_extra_state(key):
                    capture.add_nested(("extra", key), value, Role.UNCHECKED)
            for entry in scan.entries:
                if not entry.persistent or entry.name in tracked:
                    continue
                if entry.is_buffer or entry.requires_grad:
                    capture.add(("untracked", entry.name), entry.tensor, role_of(entry))
                else:
                    frozen[entry.name] = entry.tensor
            return Point.of(averages)

        point = ranks.together(take, "take a snapshot")
        capture.settle()
        fresh = ranks.broadcast(uuid4().hex[:8])
        self._store_frozen(ranks, frozen, f"frozen-{fresh}", point.step)
        token = self._token or fresh

        def make_manifest(finite: bool) -> Manifest:
            if self._order is None:
                self._order = Catalog(self.directory, folder_names.SNAPSHOT).next_order - 1
            self._order += 1
            info = SnapshotInfo(
                point.origin, point.update_every, point.gammas, self._stretches(), self.frozen
            )
            return Manifest(point.step, self._order, snapshot=info)

        name = f"step-{point.step}-{token}"
        writer.write_checkpoint(ranks, capture, self.directory / name, make_manifest)
        self.names.append(name)
        self._token = token

    def _store_frozen(self, ranks: Ranks, frozen: dict[str, Tensor], name: str, step: int) -> None:
        doing, capture = "store the frozen parameters", Capture(ranks)

        def take() -> None:
            for key, tensor in frozen.items():
                capture.add(("frozen", key), tensor, Role.WEIGHT)

        prints = ranks.together(lambda: {k: _fingerprint(t) for k, t in frozen.items()}, doing)
        if ranks.any(not ranks.together(lambda: self._has_stored(frozen, prints), doing)):
            ranks.together(take, doing)
            capture.settle()
            writer.write_checkpoint(
                ranks, capture, self.directory / name, lambda _: Manifest(step, order=0)
            )
            self.frozen = name
        self._fingerprints = prints

    def _has_stored(self, frozen: Mapping[str, Tensor], prints: dict[str, int]) -> bool:
        if not frozen:
            return True
        if not self.frozen or not filesystem.is_file(self.directory / self.frozen / manifest.NAME):
            return False
        if self._fingerprints is not None:
            return prints.items() <= self._fingerprints.items()
        # After a resume the shards may be cut differently, so only the values can tell.
        reader = Reader(self.directory / self.frozen)
        return all(
            reader.spec(key := f"frozen.{name}") == (tuple(tensor.shape), tensor.dtype)
            and not dtensor.is_quantized(tensor)
            and _fingerprint(reader.value(key, tensor)) == _fingerprint(dtensor.local(tensor).cpu())
            for name, tensor in frozen.items()
        )


def _as_float16(name: str, average: Tensor) -> Tensor:
    shard = dtensor.local(average)
    # The gains of norm layers sit near 1, and move by less than float16 can tell there. Such
    # vectors take next to no room, so they stay in float32.
    is_vector = average.numel() == max(average.shape, default=1) <= _LONGEST_VECTOR
    if shard.is_complex() or is_vector:
        return average
    narrow = dtensor.clone(average, torch.float16, "cpu")
    if finiteness.find_nonfinite(dtensor.local(narrow)) and not finiteness.find_nonfinite(shard):
        raise EMAError(
            f"The average of {name} has values over 65,504, which a float16 snapshot cannot hold. "
            "Resume with snapshot_dtype=torch.float32; the earlier snapshots stay good."
        )
    return narrow


def _fingerprint(tensor: Tensor) -> int:
    return hash(tuple(map(comparing.fingerprint, dtensor.memory_of(tensor))))


def _snapshots_among(present: Mapping[str, int | None]) -> list[str]:
    return sorted(name for name in present if re.fullmatch(folder_names.SNAPSHOT, name))


def _manifests(directory: Location, names: list[str]) -> list[bytes | None]:
    files = [directory / name / manifest.NAME for name in names]
    found = filesystem.read_each(files)
    for index, file in enumerate(files):
        if found[index] is None:
            with suppress(FileNotFoundError):
                # A second read, which raises any other failure.
                found[index] = filesystem.read(file)
    return found


def _warn_of_lost(which: str, directory: Location) -> None:
    warn(f"{which} are no longer in {directory}; the fit leaves them out.")
