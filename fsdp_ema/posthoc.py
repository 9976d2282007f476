"""Choosing the length of the average after training (post-hoc EMA, Karras et al. 2024)."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from . import arguments, collective, profiles, sharding, snapshots
from . import state as stored
from .attachment import Handle
from .blend import Blend
from .checkpoint.bundle import RECORD, Bundle
from .ema import EMA
from .errors import EMAError, listing
from .schedules import Power
from .snapshots import History, Moment, Snapshot
from .tracking import Model

__all__ = ["PostHocEMA"]

_RECORD_FORMAT = 1


class PostHocEMA(Bundle, Stateful):
    """Keeps `Power` averages and snapshots of them, from which any other one can be made.

    Args:
        model: As for `EMA`.
        directory: Where snapshots go. All ranks must share it.
        snapshot_every: Steps between snapshots. Aim for 32 or more over the run.
        sigma_rels: The widths of the averages that are kept.
        **ema_options: Keywords of `EMA`, for each of those averages.
    """

    def __init__(
        self,
        model: Model,
        directory: arguments.StrPath,
        *,
        snapshot_every: int,
        sigma_rels: Sequence[float] = (0.05, 0.10),
        **ema_options: Any,
    ) -> None:
        self._history = History(arguments.path("directory", directory))
        self._snapshot_every = arguments.integer("snapshot_every", snapshot_every, 1)
        if not isinstance(sigma_rels, Sequence) or not 0 < len(set(sigma_rels)) == len(sigma_rels):
            raise ValueError(
                f"sigma_rels must be different numbers, such as (0.05, 0.10), not {sigma_rels!r}."
            )
        for name in ("decay", "target"):
            if ema_options.get(name) is not None:
                raise ValueError(
                    f"PostHocEMA keeps several averages, set by sigma_rels, and takes no {name}. "
                    "Use a separate EMA beside it."
                )
        if (arguments.float_dtype(ema_options.get("dtype")) or torch.float32).itemsize < 4:
            raise ValueError("16-bit snapshots are too coarse to combine. Leave dtype out.")
        self._model, self._options = model, ema_options
        self.emas: Mapping[float, EMA] = MappingProxyType(
            {width: EMA(model, Power(width), **ema_options) for width in sigma_rels}
        )
        self._members = {f"sigma_rel_{float(width)}": ema for width, ema in self.emas.items()}
        self._first = next(iter(self.emas.values()))

    @property
    def step(self) -> int:
        """Optimizer steps seen."""
        return self._first.step

    def __repr__(self) -> str:
        return (
            f"PostHocEMA(sigma_rels={tuple(self.emas)}, step={self.step}, "
            f"{len(self._history.names)} snapshots in {self._history.directory})"
        )

    def update(
        self, model: Model | None = None, step: int | None = None, decay: float | None = None
    ) -> None:
        """Take in one optimizer step. Collective at a step that writes a snapshot."""
        if decay is not None:
            raise ValueError("A post-hoc average must follow its Power schedule. Leave decay out.")
        clock, before = self._first._clock, self.step
        old, new = clock.averaged_steps(before), clock.averaged_steps(clock.next_step(step))
        for width, ema in self.emas.items():
            # Over a jump, only the product of all the decays in it keeps the profile.
            jumped = new - old > clock.update_every
            ema.update(model, step, (old / new) ** Power(width).exponent if jumped else None)
        self._snapshot_if_due(before)

    def attach(self, *optimizers: Optimizer, overlap: bool = False) -> Handle:
        """Update after each real step of the last of `optimizers`, as `EMA.attach` does."""
        emas = list(self.emas.values())
        return Handle(emas, optimizers, overlap, lambda: self._snapshot_if_due(self.step - 1))

    def _snapshot_if_due(self, before: int) -> None:
        due = self.step // self._snapshot_every > before // self._snapshot_every
        if due and self._first._clock.averaged_steps(self.step):
            self._history.write(self._members)

    def synthesize(self, sigma_rel: float, step: int | None = None) -> EMA:
        """Collective. The `Power(sigma_rel)` average at `step`, or now, as a new `EMA`.

        It warns if the snapshots cannot match that average's profile well.
        """

        def plan() -> tuple[int, list[Moment], profiles.Profile]:
            at = self.step if step is None else arguments.integer("step", step)
            self._first._scan_to("synthesize an average")
            moments = [each for each in self._history.moments() if each.step < self.step]
            return at, *snapshots.choose([*moments, Moment.of(self._members)], sigma_rel, at)

        at, moments, wanted = collective.together(plan, "find the snapshots")
        collective.require_same(sigma_rel=sigma_rel, step=at, snapshots=[m.step for m in moments])
        known = [profile for moment in moments for profile in moment.profiles()]
        # Solved once, so that every shard is mixed with the same bits.
        weights, error = collective.on_rank_zero(lambda: profiles.fit(known, wanted), "fit")
        mixed = collective.together(lambda: self._mix(moments, weights), "read the snapshots")
        profiles.warn_if_poor(known, wanted, error)
        result = EMA(self._model, Power(sigma_rel), **self._options)
        result._store(result._shadow.scan(), mixed)
        origin, updates = moments[-1].origin, wanted.end // moments[-1].update_every
        result._clock.set(at, origin if origin > result._clock.start_step else 0, updates)
        return result

    def _mix(self, moments: Sequence[Moment], weights: Sequence[float]) -> dict[str, Tensor]:
        """This rank's shards of the weighted sum, from the last snapshot to the first."""
        shadow = self._first._shadow
        names = [entry.name for entry in shadow.tracked(shadow.scan())]
        blends: dict[str, Blend] = {}
        remaining = list(weights)
        for moment in reversed(moments):
            snapshot = Snapshot(moment.folder) if moment.folder else None
            for label in reversed(moment.gammas):
                weight = remaining.pop()
                if not snapshot:
                    self._members[label]._shadow.finish()
                for name in names:
                    if snapshot:
                        value = snapshot.value(name, label, like=shadow.tensors[name])
                    else:
                        value = self._members[label]._shadow.tensors[name]
                    if name in blends:
                        blends[name].add(sharding.local(value).cpu(), weight)
                    else:
                        blends[name] = Blend(sharding.local(value).cpu())
        return {name: blend.result() for name, blend in blends.items()}

    def state_dict(self) -> dict[str, Any]:
        """The averages, and the list of the snapshots that led to them."""
        state: dict[str, Any] = {label: ema.state_dict() for label, ema in self._members.items()}
        return state | {RECORD: self._record()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := [key for key in (*self._members, RECORD) if key not in state]:
            raise EMAError(
                f"This is not the state of this PostHocEMA: it lacks {listing(missing)}."
            )
        record = self._parse_record(state[RECORD])
        for label, ema in self._members.items():
            ema.load_state_dict(state[label])
        self._take_record(record)

    def _record(self) -> str:
        history = self._history
        return json.dumps(
            {
                "format": _RECORD_FORMAT,
                "averages": list(self._members),
                "snapshots": history.names,
                "frozen": history.frozen,
            }
        )

    def _parse_record(self, text: str) -> dict[str, Any]:
        keys = "averages", "snapshots", "frozen"
        record = stored.parse_json(text, "The saved PostHocEMA", _RECORD_FORMAT, keys)
        if set(record["averages"]) != self._members.keys():
            raise EMAError(
                f"The saved PostHocEMA keeps {listing(record['averages'])}, but this one keeps "
                f"{listing(self._members)}. Use the sigma_rels of the saved run."
            )
        return record

    def _take_record(self, parsed: dict[str, Any] | None) -> None:
        known = (parsed["snapshots"], parsed["frozen"]) if parsed else ()
        self._history = History(self._history.directory, *known)
