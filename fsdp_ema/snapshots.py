"""The folder of a post-hoc run: writing its snapshots, and finding those that belong together.

A snapshot is a DCP folder `step-<step>-<token>` with the averages and the rest of the model.
Frozen parameters are in a folder `frozen-<token>` that snapshots share. Each snapshot lists those
before it, so the ones of an abandoned future stay on the disk but are never mixed in.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import Tensor

from . import collective, kernels, sharding
from .checkpoint import background, catalog, manifest, writer
from .checkpoint.model import detached
from .checkpoint.reader import Reader
from .checkpoint.saving import Capture
from .ema import EMA
from .errors import EMAError, listing
from .profiles import Profile
from .schedules import Power
from .tracking import is_extra_state

_SNAPSHOT = r"step-(\d+)-[0-9a-f]{8}"


class Moment(NamedTuple):
    """The averages of a run at one step. With no `folder`, they are still in memory."""

    step: int
    origin: int
    update_every: int
    gammas: dict[str, float]  # by label
    folder: Path | None = None

    @classmethod
    def of(cls, emas: Mapping[str, EMA]) -> "Moment":
        clocks = [ema._clock for ema in emas.values()]
        if len({(clock.step, clock.origin) for clock in clocks}) > 1:
            raise EMAError(
                "The averages of this PostHocEMA are out of step. Update it as a whole, and if "
                "you reset one of its averages, reset them all."
            )
        schedules: dict[str, Any] = {label: ema._clock.schedule for label, ema in emas.items()}
        gammas = {label: schedule.gamma for label, schedule in schedules.items()}
        return cls(clocks[0].step, clocks[0].origin, clocks[0].update_every, gammas)

    def end(self, step: int) -> int:
        """How many steps the averages have taken in by `step`."""
        return max(step - self.origin, 0) // self.update_every * self.update_every

    def profiles(self) -> list[Profile]:
        return [Profile(self.end(self.step), gamma) for gamma in self.gammas.values()]


class Snapshot:
    """One snapshot, open for reading."""

    def __init__(self, folder: Path) -> None:
        self.reader = Reader(folder)

    @cached_property
    def _frozen(self) -> Reader | None:
        name = self.reader.record["frozen"]
        return Reader(self.reader.path.parent / name) if name else None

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
        return reader.value(key, like)


@dataclass
class History:
    """The snapshots that led to the present state of a run."""

    directory: Path
    names: list[str] = field(default_factory=list)
    frozen: str | None = None
    _fingerprints: dict[str, int] | None = None

    @classmethod
    def last_saved(cls, directory: Path) -> "History":
        if not directory.is_dir():
            raise EMAError(f"{directory} is not a folder. Give the directory of a PostHocEMA.")
        if not (found := catalog.saved(directory, _SNAPSHOT)):
            raise EMAError(f"{directory} holds no snapshots. Give the directory of a PostHocEMA.")
        return cls(directory, [*found[-1].record["earlier"], found[-1].path.name])

    def moments(self) -> list[Moment]:
        """Those of the snapshots that are still there. Deleting some only loosens the fit."""
        folders = [self.directory / name for name in self.names]
        if gone := [folder.name for folder in folders if not folder.exists()]:
            warnings.warn(
                f"The snapshots {listing(gone)} are no longer in {self.directory}; "
                "the fit goes without them.",
                stacklevel=2,
            )
        records = {folder: manifest.read(folder) for folder in folders if folder.exists()}
        return [
            Moment(record["step"], record["origin"], record["update_every"], record["gammas"], path)
            for path, record in records.items()
        ]

    def write(self, emas: Mapping[str, EMA]) -> None:
        """Collective. Add a snapshot of `emas`, which average one model."""
        background.wait()  # it may be writing into the same folder
        capture = Capture()
        frozen: dict[str, Tensor] = {}

        def take() -> Moment:
            for label, ema in emas.items():
                capture.add(label, ema)
            scan = ema._shadow.scan()
            state = scan.state_dict()
            untracked: dict[str, Tensor] = {}
            for entry in scan.entries:
                if entry.persistent and entry.name not in ema._shadow.tensors:
                    changes = entry.is_buffer or entry.tensor.requires_grad
                    (untracked if changes else frozen)[entry.name] = entry.tensor
                    if not entry.is_buffer:
                        capture.parameters[entry.name] = entry.tensor
            capture.sources["model"] = scan.sources(state)
            capture.add("untracked", detached(untracked))
            capture.add("extra", {k: v for k, v in state.items() if is_extra_state(k)})
            return Moment.of(emas)

        moment = collective.together(take, "take a snapshot")
        collective.require_same(directory=self.directory)
        capture.agree()
        token = collective.on_rank_zero(lambda: uuid4().hex[:8], "name a snapshot")
        self._store_frozen(detached(frozen), f"frozen-{token}", moment.step)

        def fields() -> dict[str, Any]:
            return {
                **{key: value for key, value in moment._asdict().items() if key != "folder"},
                "order": catalog.next_order(self.directory, _SNAPSHOT),
                "sources": capture.sources,
                "earlier": self.names,
                "frozen": self.frozen,
            }

        name = f"step-{moment.step}-{token}"
        writer.write(capture.state, self.directory / name, fields)
        self.names.append(name)

    def _store_frozen(self, tensors: dict[str, Tensor], name: str, step: int) -> None:
        shards = {key: sharding.local(tensor) for key, tensor in tensors.items()}
        prints = collective.together(
            lambda: {key: kernels.fingerprint(shard) for key, shard in shards.items()},
            "read the frozen parameters",
        )
        stored = partial(self._has_stored, tensors, prints)
        if not all(collective.exchange(stored, "compare the frozen parameters")):
            fields = {"step": step, "order": 0, "sources": {}}
            writer.write({"frozen": tensors}, self.directory / name, lambda: fields)
            self.frozen = name
        self._fingerprints = prints

    def _has_stored(self, tensors: Mapping[str, Tensor], prints: dict[str, int]) -> bool:
        if not tensors:
            return True
        if not self.frozen or not (self.directory / self.frozen).exists():
            return False
        if self._fingerprints is not None:
            return prints.items() <= self._fingerprints.items()
        # After a resume the shards may be cut differently, so only the values can tell.
        reader = Reader(self.directory / self.frozen)
        return all(
            (key := f"frozen.{name}") in reader
            and reader.spec(key) == (tuple(tensor.shape), tensor.dtype)
            and torch.equal(sharding.local(reader.value(key, tensor)), sharding.local(tensor).cpu())
            for name, tensor in tensors.items()
        )


def choose(moments: Sequence[Moment], sigma_rel: float, step: int) -> tuple[list[Moment], Profile]:
    """The moments from which to make the average at `step`, and that average's profile."""
    last = next((index for index, each in enumerate(moments) if each.step >= step), None)
    if last is None:
        raise ValueError(
            f"step={step} is past the run's last known step, {moments[-1].step}. "
            "Ask for that one or an earlier one."
        )
    if not moments[last].end(step):
        raise ValueError(
            f"Nothing was averaged by step {step}: averaging starts after step "
            f"{moments[last].origin}. Ask for a later step."
        )
    # Before a reset, time was counted from another origin.
    alike = (m for m in moments[: last + 1] if m.origin == moments[last].origin and m.end(m.step))
    chosen = list({moment.end(moment.step): moment for moment in alike}.values())
    return chosen, Profile(moments[last].end(step), Power(sigma_rel).exponent - 1)
