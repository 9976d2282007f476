"""`PostHocEMA`: the class that keeps power averages and takes their snapshots."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from .._base import arguments, versioned_json
from .._base.arguments import Group, StrPath
from .._base.messages import listing
from .._comm import agreement, background, collective
from .._core.average import loading
from .._core.average.holder import average_of
from .._core.average.step_rule import Counters
from .._core.hooks.attach import Handle
from .._core.model.scan import Model
from .._core.torch import dtensor
from ..checkpoint._format.archives import Trust
from ..checkpoint._items.average_item import RESET_ADVICE, AverageItem
from ..checkpoint._items.capture import Capture
from ..checkpoint._items.item import Item
from ..checkpoint._items.plan import LoadPlan
from ..checkpoint._items.roles import Role
from ..ema import EMA
from ..errors import EMAError
from ..schedules import Power
from . import mixing
from .fitting import Mixture
from .history import History
from .search import COARSE, Search, Trials, checked_search_arguments, well_fitted
from .snapshot import Point, Snapshot

# It is stored as {label: an EMA's state, ..., "record": JSON that lists the snapshots}.
_RECORD = "record"
_RECORD_FORMAT = 1


class PostHocEMA(Item, Stateful):
    """Keeps `Power` averages and snapshots of them, from which any other one can be made.

    Args:
        model: As for `EMA`.
        directory: Where snapshots go: a folder that all ranks share, or a URL.
        snapshot_every: Steps between snapshots. Aim for 32 or more over the run.
        sigma_rels: The widths of the averages that are kept.
        snapshot_dtype: float32, or float16 for snapshots of half the size.
        process_group: The ranks that write snapshots and synthesize. None is all.
        **ema_options: Keywords of `EMA`, for each of those averages.

    Attributes:
        emas: The averages that are kept, by their `sigma_rel`.

    Raises:
        ValueError: An argument is bad, or is `decay`, `target` or a 16-bit `dtype`.
        EMAError: As for `EMA`.
    """

    def __init__(
        self,
        model: Model,
        directory: StrPath,
        *,
        snapshot_every: int,
        sigma_rels: Sequence[float] = (0.05, 0.10),
        snapshot_dtype: torch.dtype = torch.float32,
        process_group: Group = None,
        **ema_options: Any,
    ) -> None:
        self._directory = arguments.path("directory", directory)
        self._history = History(self._directory.absolute())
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
            raise ValueError(
                "16-bit averages are too coarse to combine. Leave dtype out; for smaller "
                "snapshots, pass snapshot_dtype=torch.float16."
            )
        self._snapshot_dtype: torch.dtype = arguments.choice(
            "snapshot_dtype", arguments.float_dtype(snapshot_dtype), torch.float32, torch.float16
        )
        self._model, self._options, self._group = model, ema_options, process_group
        self.emas: Mapping[float, EMA] = MappingProxyType(
            {width: EMA(model, Power(width), **ema_options) for width in sigma_rels}
        )
        self._by_label = {f"sigma_rel_{float(width)}": ema for width, ema in self.emas.items()}
        self._averages = {label: average_of(ema) for label, ema in self._by_label.items()}
        self._first = next(iter(self._averages.values()))
        self._first.on_step_set(self._history.forget_after)

    @property
    def step(self) -> int:
        """Optimizer steps seen."""
        return self._first.counters.step

    def __repr__(self) -> str:
        return (
            f"PostHocEMA(sigma_rels={tuple(self.emas)}, step={self.step}, "
            f"{len(self._history.names)} snapshots in {self._directory})"
        )

    def update(
        self, model: Model | None = None, step: int | None = None, decay: float | None = None
    ) -> None:
        """Take in one optimizer step. Collective at a step that writes a snapshot.

        Args:
            model: As for `EMA.update`.
            step: As for `EMA.update`.
            decay: It must be None, since the averages have to follow their schedules.

        Raises:
            ValueError: As for `EMA.update`.
            EMAError: As for `EMA.update`, for any of the averages; or a snapshot failed.
        """
        if decay is not None:
            raise ValueError("A post-hoc average must follow its Power schedule. Leave decay out.")
        for average in self._averages.values():
            average.require_manual_update(model)
            average.next_step(step)
        first, before = self._first, self.step
        old, new = first.averaged_steps(before), first.averaged_steps(first.next_step(step))
        # Over a jump, only the product of all the decays in it keeps the profile.
        jumped = new - old > first.settings["update_every"]
        for width, average in zip(self.emas, self._averages.values(), strict=True):
            average.advance(step, (old / new) ** Power(width).exponent if jumped else None)
        self._snapshot_if_due(before)

    def attach(self, *optimizers: Optimizer | Sequence[Optimizer], overlap: bool = False) -> Handle:
        """Update after each real step of the last of `optimizers`.

        Args:
            *optimizers: As for `EMA.attach`.
            overlap: As for `EMA.attach`.

        Returns:
            A handle whose `remove()` detaches.

        Raises:
            ValueError: As for `EMA.attach`.
            EMAError: One of the averages is attached already.
        """
        averages = list(self._averages.values())
        return Handle(averages, optimizers, overlap, lambda: self._snapshot_if_due(self.step - 1))

    def detach(self) -> None:
        """Undo `attach()`. If the averages are not attached, do nothing."""
        for ema in self.emas.values():
            ema.detach()

    def reset(self, step: int | None = None) -> None:
        """Start all the averages again from the live weights.

        Args:
            step: As for `EMA.reset`. Snapshots of later steps are no longer part of the run.

        Raises:
            ValueError: As for `EMA.reset`.
            EMAError: As for `EMA.reset`.
        """
        for ema in self.emas.values():
            ema.reset(step)

    def _snapshot_if_due(self, before: int) -> None:
        due = self.step // self._snapshot_every > before // self._snapshot_every
        if due and self._first.averaged_steps(self.step):
            background.wait_for_background()  # it may be writing into the same folder
            with collective.call("PostHocEMA.update", self._group) as ranks:
                ranks.agree_on(
                    lambda: {"directory": self._directory, "snapshot_dtype": self._snapshot_dtype}
                )
                self._history.write(ranks, self._averages, self._snapshot_dtype)

    def synthesize(
        self, sigma_rel: float, step: int | None = None, *, process_group: Group = None
    ) -> EMA:
        """Collective. Make the `Power(sigma_rel)` average. It warns if the fit is poor.

        Args:
            sigma_rel: The width of the wanted average.
            step: The moment of it. None is now.
            process_group: The ranks that make the call. None is those of the constructor.

        Returns:
            A new `EMA` of the model, to swap in or export.

        Raises:
            ValueError: `sigma_rel` is out of range, or nothing was averaged by `step`.
            EMAError: A snapshot is damaged, or an average is applied to the model.
        """
        group = process_group or self._group
        mixtures = self._fit([sigma_rel], step, group)
        (mixed,) = self._mix(mixtures, group)
        mixtures[0].warn_if_poor()
        return self._as_ema(mixtures[0], mixed)

    def search(
        self,
        loss: Callable[[], float],
        sigma_rels: Sequence[float] | None = None,
        *,
        at_once: int = 4,
        process_group: Group = None,
    ) -> Search:
        """Collective. Find the width whose average has the lowest loss. Training is not changed.

        Args:
            loss: Called on every rank, without gradients, with each candidate applied to the model.
                Its mean over the ranks counts. Each call starts from the same random state.
            sigma_rels: The widths to try. None is a coarse range that the snapshots fit well, and
                then some more around the best.
            at_once: The snapshots are read once for so many candidates, which wait in CPU memory.
            process_group: As for `synthesize`.

        Returns:
            The best average, with what `loss` refitted for it; its width; and each width's loss.

        Raises:
            ValueError: An argument is bad, or nothing was averaged yet.
            EMAError: As for `synthesize`; or `loss` failed, or was never finite.
        """
        group = process_group or self._group
        with collective.call("PostHocEMA.search", group) as ranks:
            given, at_once = ranks.agree_on(
                lambda: checked_search_arguments(loss, sigma_rels, at_once)
            )
        trials = Trials(loss, self._first.model_parts, group)

        def try_each(mixtures: Sequence[Mixture]) -> None:
            for start in range(0, len(mixtures), at_once):
                some = mixtures[start : start + at_once]
                for mixture, mixed in zip(some, self._mix(some, group), strict=True):
                    trials.measure(mixture, mixed, self._as_ema(mixture, mixed))

        if given:
            try_each(mixtures := self._fit(given, None, group))
            for mixture in mixtures:
                mixture.warn_if_poor()
        else:
            coarse = sorted({*COARSE, *self.emas})
            try_each(well_fitted(self._fit(coarse, None, group), kept=self.emas))
            try_each(well_fitted(self._fit(trials.around_best(), None, group)))
        mixture, mixed, refitted = trials.best()
        best = self._as_ema(mixture, mixed)
        average_of(best).refit(refitted)
        return Search(best, mixture.sigma_rel, dict(sorted(trials.losses.items())))

    def _fit(self, sigma_rels: Sequence[float], step: int | None, group: Group) -> list[Mixture]:
        """Collective. Rank 0 solves them, so that every shard is mixed with the same bits."""

        def read_arguments() -> dict[str, object]:
            at = self.step if step is None else arguments.integer("step", step)
            return {"sigma_rel": sigma_rels, "step": at, "snapshots": self._history.names}

        def fit() -> list[Mixture]:
            points = [each for each in self._history.points() if each.step < self.step]
            points.append(Point.of(self._averages))
            return [Mixture.fit(points, sigma_rel, at) for sigma_rel in sigma_rels]

        with collective.call("PostHocEMA.synthesize", group) as ranks:
            _, at, _ = ranks.agree_on(read_arguments)
            for average in self._averages.values():
                agreement.scan_together(ranks, average, "synthesize an average", live=True)
            return ranks.on_rank_zero(fit, "fit the snapshots")

    def _mix(self, mixtures: Sequence[Mixture], group: Group) -> list[dict[str, Tensor]]:
        """Collective. This rank's shards of each wanted average, in CPU memory."""
        first_names: dict[int, str] = {}  # a tied tensor is mixed once
        for name, tensor in self._first.tensors.items():
            first_names.setdefault(id(tensor), name)
        names = list(first_names.values())
        with collective.call("PostHocEMA.synthesize", group) as ranks:
            return ranks.together(
                lambda: mixing.mix(mixtures, names, self._opener()), "read the snapshots"
            )

    def _as_ema(self, mixture: Mixture, mixed: Mapping[str, Tensor]) -> EMA:
        options = dict(self._options)
        if options.get("include") is None:
            # What was averaged stays so, though it may be frozen by now.
            averaged = set(mixed)
            options["include"] = lambda name, tensor: name in averaged or tensor.requires_grad
        result = EMA(self._model, Power(mixture.sigma_rel), **options)
        average, last = average_of(result), mixture.points[-1]
        reset_step = last.origin if last.origin > average.settings["start_step"] else 0
        counters = Counters(mixture.step, reset_step, mixture.wanted.end // last.update_every)
        like = self._first.tensors
        shards = {name: dtensor.wrap(shard, like[name]) for name, shard in mixed.items()}
        loading.plan_tensors(average, shards, counters, reset_missing=True)()
        return result

    def _opener(self) -> Callable[[Point, str], Callable[[str], Tensor]]:
        """Reads this rank's shards, with one snapshot open at a time."""
        opened = lru_cache(1)(partial(Snapshot, trust=Trust.WEIGHTS_ONLY))

        def open_average(point: Point, label: str) -> Callable[[str], Tensor]:
            if point.folder is None:
                return lambda name: dtensor.local(self._averages[label].tensors[name]).cpu()
            snapshot, like = opened(point.folder), self._first.tensors
            return lambda name: dtensor.local(snapshot.value(name, label, like[name]))

        return open_average

    # State

    def state_dict(self) -> dict[str, Any]:
        """Give the state, for plain DCP or `torch.save`.

        Returns:
            The state of each average, and the list of the snapshots that led to them.

        Raises:
            EMAError: As for `EMA.state_dict`.
        """
        states = {k: ema.state_dict(process_group=self._group) for k, ema in self._by_label.items()}
        return {**states, _RECORD: self._record()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the averages, and go on from their snapshots.

        Args:
            state: What `state_dict()` gave.

        Raises:
            EMAError: `state` does not fit. Nothing has changed.
        """
        if missing := [key for key in (*self._averages, _RECORD) if key not in state]:
            raise EMAError(
                f"This is not the state of this PostHocEMA: it lacks {listing(missing)}."
            )
        history = self._parse_record(state[_RECORD])
        for load in [
            loading.plan_state(average, state[label]) for label, average in self._averages.items()
        ]:
            load()
        self._history.continue_from(history)

    def capture(self, key: str, capture: Capture) -> None:
        """Store this rank's shards. For `checkpoint.save` to call."""
        for label, average in self._averages.items():
            capture.add_average((key, label), average)
        capture.add((key, _RECORD), self._record(), Role.UNCHECKED)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check the stored averages. For `checkpoint.load` to call."""
        history = History(self._history.directory)
        if f"{key}.{_RECORD}" in plan.reader:
            history = self._parse_record(plan.read(f"{key}.{_RECORD}"))
        elif plan.reader.has(key):
            raise EMAError(
                f"{key!r} in {plan.reader.path} is not the state of a PostHocEMA. Give that a key "
                f"of its own. {RESET_ADVICE}"
            )
        for label, average in self._averages.items():
            AverageItem(average).plan_load(f"{key}.{label}", plan)
        plan.last_steps.append(lambda: self._history.continue_from(history))

    def _record(self) -> str:
        return json.dumps(
            {
                "format": _RECORD_FORMAT,
                "averages": list(self._averages),
                "snapshots": self._history.names,
                "frozen": self._history.frozen,
            }
        )

    def _parse_record(self, text: str) -> History:
        keys = "averages", "snapshots", "frozen"
        record = versioned_json.parse_json(text, "The saved PostHocEMA", _RECORD_FORMAT, keys)
        if set(record["averages"]) != self._averages.keys():
            raise EMAError(
                f"The saved PostHocEMA keeps {listing(record['averages'])}, but this one keeps "
                f"{listing(self._averages)}. Use the sigma_rels of the saved run."
            )
        return History(self._history.directory, record["snapshots"], record["frozen"])
