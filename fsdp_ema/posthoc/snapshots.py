"""The folder of a post-hoc run: writing its snapshots, and finding those that belong together.

A snapshot is a checkpoint named `step-<step>-<token>`, with the averages and the rest of the model.
Frozen parameters are in a folder `frozen-<token>` that snapshots share. A run takes a new token
whenever it resumes or goes back. Each snapshot lists the *stretches* that led to it, as (token,
first step, last step, count), so those of an abandoned future stay but are never mixed in.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import Tensor

from .._average.engine import Engine
from .._base import sharding, storage, tensors
from .._base.collective import Ranks
from .._base.storage.interface import Location
from .._model.scan import is_extra_state
from ..checkpoint import manifest, roots, saving
from ..checkpoint.capture import Capture, Role, role_of
from ..checkpoint.dcp_files import Trust
from ..checkpoint.manifest import Manifest, SnapshotInfo
from ..checkpoint.reader import Reader
from ..errors import Damaged, EMAError, listing, warn

_LONGEST_VECTOR = 1 << 16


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
    def of(cls, engines: Mapping[str, Engine]) -> "Point":
        rules: dict[str, Any] = {label: engine.rule for label, engine in engines.items()}
        if len({(rule.step, rule.origin) for rule in rules.values()}) > 1:
            raise EMAError(
                "The averages of this PostHocEMA are out of step. Update it as a whole, and if "
                "you reset one of its averages, reset them all."
            )
        first, gammas = next(iter(rules.values())), {k: r.schedule.gamma for k, r in rules.items()}
        return cls(first.step, first.origin, first.update_every, gammas)

    @classmethod
    def stored(cls, folder: Location, data: bytes | None) -> "Point":
        record, info = _decode(folder, data)
        return cls(record.step, info.origin, info.update_every, info.gammas, folder)

    def end(self, step: int) -> int:
        """How many steps the averages have taken in by `step`."""
        return max(step - self.origin, 0) // self.update_every * self.update_every

    def profiles(self) -> list[Profile]:
        return [Profile(self.end(self.step), gamma) for gamma in self.gammas.values()]


def _decode(folder: Location, data: bytes | None) -> tuple[Manifest, SnapshotInfo]:
    record = None if data is None else manifest.decode(data, folder)
    if not record or not record.snapshot or record.step != _parts(folder.name)[0]:
        raise Damaged(
            f"The manifest of the snapshot {folder} is missing or damaged. Restore it, or "
            "delete that snapshot's folder, which only loosens the fit."
        )
    return record, record.snapshot


def _parts(name: str) -> tuple[int, str]:
    """A snapshot's step and token."""
    return roots.step_in(name), name.rpartition("-")[2]


class Snapshot:
    """One snapshot, open for reading."""

    def __init__(self, folder: Location, trust: Trust = Trust.STRANGER) -> None:
        self._trust = trust
        self.reader = Reader(folder, trust)

    @cached_property
    def _frozen(self) -> Reader | None:
        record = self.reader.manifest
        name = record.snapshot.frozen if record and record.snapshot else None
        if not name:
            return None
        if not re.fullmatch(roots.FROZEN, name):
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
        present = storage.children(directory)
        if not (names := _snapshots_among(present)):
            raise EMAError(f"{directory} holds no snapshots. Give the directory of a PostHocEMA.")
        found = {}
        for name, data in zip(names, _manifests(directory, names), strict=True):
            if data is not None or roots.UNFINISHED + name not in present:
                # Any of them may be the last, so none is passed over.
                found[name] = _decode(directory / name, data)
        if not found:
            raise EMAError(f"{directory} holds no finished snapshots.")
        last = max(found, key=lambda name: found[name][0].order)
        _, info = found[last]
        earlier = list(info.earlier)  # format 1 lists them all
        for token, first, end, count in info.stretches:
            own = [n for n in found if _parts(n)[1] == token and first <= _parts(n)[0] <= end]
            earlier += sorted(own, key=_parts)
            if len(own) < count:
                _warn_of_lost(f"{count - len(own)} snapshots of steps {first} to {end}", directory)
        return cls(directory, [*earlier, last])

    def forget_after(self, step: int) -> None:
        """The run has gone back to `step`, so later snapshots are of a future that it gave up."""
        self.names = [name for name in self.names if _parts(name)[0] <= step]
        self._token = None

    def continue_from(self, loaded: "History") -> None:
        vars(self).update(vars(loaded))

    def __post_init__(self) -> None:
        # A stored list may still have snapshots from before the run went back.
        given, self.names = self.names, []
        for name in given:
            while self.names and _parts(self.names[-1])[0] >= _parts(name)[0]:
                self.names.pop()
            self.names.append(name)

    def points(self) -> list[Point]:
        """The snapshots that are still there. Deleting some only loosens the fit."""
        present = storage.children(self.directory)
        if gone := [name for name in self.names if name not in present]:
            _warn_of_lost(f"The snapshots {listing(gone)}", self.directory)
        names = [name for name in self.names if name in present]
        found = zip(names, _manifests(self.directory, names), strict=True)
        return [Point.stored(self.directory / name, data) for name, data in found]

    def _stretches(self) -> list[tuple[str, int, int, int]]:
        found = []
        for token, own in groupby(map(_parts, self.names), lambda parts: parts[1]):
            steps = [step for step, _ in own]
            found.append((token, steps[0], steps[-1], len(steps)))
        return found

    def write(self, ranks: Ranks, engines: Mapping[str, Engine], dtype: torch.dtype) -> None:
        """Collective. Add a snapshot of `engines`, which average one model."""
        capture = Capture(ranks)
        frozen: dict[str, Tensor] = {}
        narrow = _as_float16 if dtype == torch.float16 else None

        def take() -> Point:
            for label, engine in engines.items():
                scan = capture.add_average((label,), engine, narrow)
            tracked = frozenset(engine.shadow.tensors)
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
            return Point.of(engines)

        point = ranks.together(take, "take a snapshot")
        capture.settle()
        fresh = ranks.broadcast(uuid4().hex[:8])
        self._store_frozen(ranks, frozen, f"frozen-{fresh}", point.step)
        token = self._token or fresh

        def make_manifest(finite: bool) -> Manifest:
            if self._order is None:
                self._order = roots.Catalog(self.directory, roots.SNAPSHOT).next_order - 1
            self._order += 1
            info = SnapshotInfo(
                point.origin, point.update_every, point.gammas, self._stretches(), self.frozen
            )
            return Manifest(point.step, self._order, snapshot=info)

        name = f"step-{point.step}-{token}"
        saving.write_checkpoint(ranks, capture, self.directory / name, make_manifest)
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
            saving.write_checkpoint(
                ranks, capture, self.directory / name, lambda _: Manifest(step, order=0)
            )
            self.frozen = name
        self._fingerprints = prints

    def _has_stored(self, frozen: Mapping[str, Tensor], prints: dict[str, int]) -> bool:
        if not frozen:
            return True
        if not self.frozen or not storage.is_file(self.directory / self.frozen / manifest.NAME):
            return False
        if self._fingerprints is not None:
            return prints.items() <= self._fingerprints.items()
        # After a resume the shards may be cut differently, so only the values can tell.
        reader = Reader(self.directory / self.frozen)
        return all(
            reader.spec(key := f"frozen.{name}") == (tuple(tensor.shape), tensor.dtype)
            and not sharding.is_encoded(tensor)
            and _fingerprint(reader.value(key, tensor))
            == _fingerprint(sharding.local(tensor).cpu())
            for name, tensor in frozen.items()
        )


def _as_float16(name: str, average: Tensor) -> Tensor:
    shard = sharding.local(average)
    # The gains of norm layers sit near 1, and move by less than float16 can tell there. Such
    # vectors take next to no room, so they stay in float32.
    is_vector = average.numel() == max(average.shape, default=1) <= _LONGEST_VECTOR
    if shard.is_complex() or is_vector:
        return average
    narrow = sharding.clone(average, torch.float16, "cpu")
    if tensors.flaw(sharding.local(narrow)) and not tensors.flaw(shard):
        raise EMAError(
            f"The average of {name} has values over 65,504, which a float16 snapshot cannot hold. "
            "Resume with snapshot_dtype=torch.float32; the earlier snapshots stay good."
        )
    return narrow


def _fingerprint(tensor: Tensor) -> int:
    return hash(tuple(map(tensors.fingerprint, sharding.memory_of(tensor))))


def _snapshots_among(present: Mapping[str, int | None]) -> list[str]:
    return sorted(name for name in present if re.fullmatch(roots.SNAPSHOT, name))


def _manifests(directory: Location, names: list[str]) -> list[bytes | None]:
    files = [directory / name / manifest.NAME for name in names]
    found = storage.read_each(files)
    for index, file in enumerate(files):
        if found[index] is None:
            with suppress(FileNotFoundError):
                found[index] = storage.read(file)  # a second look, which raises any other failure
    return found


def _warn_of_lost(which: str, directory: Location) -> None:
    warn(f"{which} are no longer in {directory}; the fit leaves them out.")
