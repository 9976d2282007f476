"""`PostHocEMA`: the class that keeps power averages and takes their snapshots.

See [Note: post-hoc averages].
"""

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
from .._base.locations import Location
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
from .search import COARSE_WIDTHS, Search, Trials, checked_search_arguments, well_fitted
from .snapshot import Point, Snapshot

# A `PostHocEMA` is stored as {label: an EMA's state, ..., "record": JSON that lists the snapshots}.
RECORD = "record"
_RECORD_FORMAT = 1

DEFAULT_SIGMA_RELS = (0.05, 0.10)


def _check_sigma_rels(sigma_rels: object) -> None:
    """Raise unless `sigma_rels` is a sequence with at least one width, and no width twice."""
    if not isinstance(sigma_rels, Sequence) or not 0 < len(set(sigma_rels)) == len(sigma_rels):
        raise ValueError(
            f"sigma_rels must be different numbers, such as (0.05, 0.10), not {sigma_rels!r}."
        )
    for width in sigma_rels:
        Power(width)  # raises if the width is out of range


def _check_ema_options(options: Mapping[str, object]) -> None:
    """Raise for the keywords of `EMA` that do not go with post-hoc averages."""
    for name in ("decay", "target"):
        if options.get(name) is not None:
            raise ValueError(
                f"PostHocEMA keeps several averages, set by sigma_rels, and takes no {name}. "
                "Use a separate EMA beside it."
            )
    dtype = arguments.float_dtype(options.get("dtype"))
    if dtype is not None and dtype.itemsize < 4:
        raise ValueError(
            "16-bit averages are too coarse to combine. Leave dtype out; for smaller "
            "snapshots, pass snapshot_dtype=torch.float16."
        )


def _checked_snapshot_dtype(value: object) -> torch.dtype:
    dtype = arguments.float_dtype(value)
    return arguments.choice("snapshot_dtype", dtype, torch.float32, torch.float16)


def check_keywords(keywords: Mapping[str, object]) -> None:
    """Check the snapshots' interval, widths and dtype, and refuse unsuitable keywords of `EMA`."""
    arguments.integer("snapshot_every", keywords.get("snapshot_every", 1), 1)
    _check_sigma_rels(keywords.get("sigma_rels", DEFAULT_SIGMA_RELS))
    _checked_snapshot_dtype(keywords.get("snapshot_dtype", torch.float32))
    _check_ema_options(keywords)


class PostHocEMA(Item, Stateful):
    """Keeps a few `Power` averages and snapshots of them, to make one of any width afterwards.

    Args:
        model: The model, after `fully_shard`; or a list of this rank's pipeline parts.
        directory: The place for the snapshots: a folder that all ranks share, or a URL.
        snapshot_every: Steps between snapshots. Aim for 32 or more over the run.
        sigma_rels: The widths of the averages that are kept, each as a share of the run.
        snapshot_dtype: float32, or float16 for snapshots of half the size.
        process_group: The ranks that write snapshots and synthesize. None means all.
        **ema_options: Keywords of `EMA`, for each of those averages.

    Attributes:
        emas: The averages that are kept, by their `sigma_rel`.

    Raises:
        ValueError: An argument is bad, or is `decay`, `target` or a 16-bit `dtype`.
        EMAError: `EMA` has refused the model.
    """

    def __init__(
        self,
        model: Model,
        directory: StrPath,
        *,
        snapshot_every: int,
        sigma_rels: Sequence[float] = DEFAULT_SIGMA_RELS,
        snapshot_dtype: torch.dtype = torch.float32,
        process_group: Group = None,
        **ema_options: Any,
    ) -> None:
        self._history = History(arguments.path("directory", directory).absolute())
        self._snapshot_every = arguments.integer("snapshot_every", snapshot_every, 1)
        _check_sigma_rels(sigma_rels)
        _check_ema_options(ema_options)
        self._snapshot_dtype = _checked_snapshot_dtype(snapshot_dtype)
        self._model = model
        self._options = ema_options
        self._group = process_group

        self.emas: Mapping[float, EMA] = MappingProxyType(
            {width: EMA(model, Power(width), **ema_options) for width in sigma_rels}
        )
        self._by_label = {f"sigma_rel_{float(width)}": ema for width, ema in self.emas.items()}
        self._averages = {label: average_of(ema) for label, ema in self._by_label.items()}
        # All the averages have the same counters and tensor names, so the first stands for all.
        self._first = next(iter(self._averages.values()))
        self._first.set_step_listener(self._history.forget_after)

    @property
    def step(self) -> int:
        """The number of optimizer steps that the averages have counted."""
        return self._first.counters.step

    @property
    def directory(self) -> Location:
        """The folder that holds the snapshots, as an absolute path or a URL."""
        return self._history.directory

    def __repr__(self) -> str:
        return (
            f"PostHocEMA(sigma_rels={tuple(self.emas)}, step={self.step}, "
            f"{len(self._history.names)} snapshots in {self.directory})"
        )

    def update(
        self, model: Model | None = None, step: int | None = None, decay: float | None = None
    ) -> None:
        """Update the averages after one optimizer step. Collective if it writes a snapshot.

        Args:
            model: If given, it must be the model of these averages.
            step: The caller's own count of optimizer steps. None means one more than the last.
            decay: This must be None, since the averages have to follow their schedules.

        Raises:
            ValueError: `step` goes back, `model` is another, or `decay` is given.
            EMAError: An average is attached or applied, the model's sharding or tensors have
                changed, a CUDA graph is being captured, or a snapshot failed.
        """
        if decay is not None:
            raise ValueError("A post-hoc average must follow its Power schedule. Leave decay out.")
        # Check every average before any moves, so that a refusal leaves them at one step.
        for average in self._averages.values():
            average.require_manual_update(model)
            average.next_step(step)  # raises if `step` goes back
        first = self._first
        step_before = self.step
        # These are the ends of the averages' profiles, before and after this call.
        old_end = first.averaged_steps(step_before)
        new_end = first.averaged_steps(first.next_step(step))
        skips_updates = new_end - old_end > first.settings["update_every"]
        for width, average in zip(self.emas, self._averages.values(), strict=True):
            # If `step` jumps over updates, use the product of all the decays in the jump. Only that
            # keeps the profile that the fit assumes. None means the schedule's own decay.
            jump_decay = None
            if skips_updates:
                jump_decay = (old_end / new_end) ** Power(width).exponent
            average.advance(step, jump_decay)
        self._snapshot_if_due(step_before)

    def attach(self, *optimizers: Optimizer | Sequence[Optimizer], overlap: bool = False) -> Handle:
        """Update the averages automatically, after each step of the last of `optimizers`.

        The arguments are those of `EMA.attach`.

        Returns:
            A handle whose `remove()` detaches.

        Raises:
            ValueError: There is no optimizer, one is listed twice, or none holds an averaged
                parameter.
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
            step: The step count to go on from. None keeps the present count. Snapshots of later
                steps are no longer part of the run.

        Raises:
            ValueError: `step` is not an integer of at least 0.
            EMAError: An average is applied to the model.
        """
        for ema in self.emas.values():
            ema.reset(step)

    def _snapshot_if_due(self, step_before: int) -> None:
        """Write a snapshot if the steps since `step_before` reached a multiple of the interval."""
        is_due = self.step // self._snapshot_every > step_before // self._snapshot_every
        if is_due:
            self._write_snapshot()

    def _write_snapshot(self) -> None:
        """Collective. Write a snapshot of the present step, unless nothing has been averaged."""
        if not self._first.averaged_steps(self.step):
            return
        background.wait_for_background()  # a background save may be writing into the same folder
        with collective.call("PostHocEMA.update", self._group) as ranks:
            ranks.agree_on(
                lambda: {"directory": self.directory, "snapshot_dtype": self._snapshot_dtype}
            )
            self._history.write(ranks, self._averages, self._snapshot_dtype)

    def synthesize(
        self, sigma_rel: float, step: int | None = None, *, process_group: Group = None
    ) -> EMA:
        """Collective. Make the `Power(sigma_rel)` average. It warns if the fit is poor.

        Args:
            sigma_rel: The width of the wanted average.
            step: The training step that the average should be of. None means the present step.
            process_group: The ranks that make the call. None means those of the constructor.

        Returns:
            A new `EMA` of the model, to swap in or export.

        Raises:
            ValueError: `sigma_rel` is out of range, `step` is past the present step, or nothing was
                averaged by `step`.
            EMAError: A snapshot is damaged, or an average is applied to the model.
        """
        self._refuse_if_not_ready_to_mix()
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
            sigma_rels: The widths to try. None means a coarse range of those that the snapshots fit
                well, and then some more around the best.
            at_once: How many candidates to mix in one pass over the snapshots. They wait in CPU
                memory, so a higher number takes more memory and less reading.
            process_group: The ranks that make the call. None means those of the constructor.

        Returns:
            The best average, its width, and each width's loss. If `loss` has changed tensors of the
            model, such as batch norm statistics, the best average keeps those changes.

        Raises:
            ValueError: An argument is bad, nothing was averaged yet, or `loss` raised a ValueError.
            EMAError: A snapshot is damaged, an average is applied to the model, or `loss` raised
                another error or was never finite.
        """
        self._refuse_if_not_ready_to_mix()
        group = process_group or self._group
        with collective.call("PostHocEMA.search", group) as ranks:
            given_widths, at_once = ranks.agree_on(
                lambda: checked_search_arguments(loss, sigma_rels, at_once)
            )
        trials = Trials(loss, self._first.model_parts, group)

        def try_each(mixtures: Sequence[Mixture]) -> None:
            """Mix and measure each average, with `at_once` of them in memory at a time."""
            for start in range(0, len(mixtures), at_once):
                batch = mixtures[start : start + at_once]
                for mixture, mixed in zip(batch, self._mix(batch, group), strict=True):
                    trials.measure(mixture, mixed, self._as_ema(mixture, mixed))

        if given_widths:
            mixtures = self._fit(given_widths, None, group)
            try_each(mixtures)
            for mixture in mixtures:
                mixture.warn_if_poor()
        else:
            coarse = self._fit(sorted({*COARSE_WIDTHS, *self.emas}), None, group)
            try_each(well_fitted(coarse, kept=self.emas))
            fine = self._fit(trials.widths_around_best(), None, group)
            try_each(well_fitted(fine))

        best = trials.best()
        best_ema = self._as_ema(best.mixture, best.shards)
        average_of(best_ema).refit(best.refitted)
        return Search(best_ema, best.mixture.sigma_rel, dict(sorted(trials.losses.items())))

    def _refuse_if_not_ready_to_mix(self) -> None:
        """Do nothing. A trainer's subclass raises here, before any rank waits for another."""

    def _fit(self, sigma_rels: Sequence[float], step: int | None, group: Group) -> list[Mixture]:
        """Collective. Return the mixture for each width at `step`. None means the present step."""

        def check_arguments() -> dict[str, object]:
            checked_step = self.step if step is None else arguments.integer("step", step)
            return {"sigma_rel": sigma_rels, "step": checked_step, "snapshots": self._history.names}

        def fit() -> list[Mixture]:
            # For the present step, the averages in memory take the place of any snapshot.
            points = [point for point in self._history.points() if point.step < self.step]
            points.append(Point.in_memory(self._averages))
            return [Mixture.fit(points, sigma_rel, wanted_step) for sigma_rel in sigma_rels]

        with collective.call("PostHocEMA.synthesize", group) as ranks:
            _, wanted_step, _ = ranks.agree_on(check_arguments)
            for average in self._averages.values():
                agreement.scan_together(ranks, average, "synthesize an average", live=True)
            # Only rank 0 solves the fit, so that every shard is mixed with bit-equal shares.
            return ranks.on_rank_zero(fit, "fit the snapshots")

    def _mix(self, mixtures: Sequence[Mixture], group: Group) -> list[dict[str, Tensor]]:
        """Collective. Return this rank's shards of each wanted average, in CPU memory."""
        # A tied tensor is mixed once, under its first name.
        first_names: dict[int, str] = {}
        for name, tensor in self._first.tensors.items():
            first_names.setdefault(id(tensor), name)
        names = list(first_names.values())
        with collective.call("PostHocEMA.synthesize", group) as ranks:
            return ranks.together(
                lambda: mixing.mix(mixtures, names, self._shard_opener()), "read the snapshots"
            )

    def _as_ema(self, mixture: Mixture, mixed: Mapping[str, Tensor]) -> EMA:
        """Return a new `EMA` of the model that holds the shards `mixed`, with counters to match."""
        options = dict(self._options)
        if options.get("include") is None:
            # Include every tensor that was averaged, also if it has been frozen since.
            averaged = set(mixed)
            options["include"] = lambda name, tensor: name in averaged or tensor.requires_grad
        result = EMA(self._model, Power(mixture.sigma_rel), **options)
        average = average_of(result)

        # Set the counters that a `Power` average of this width would have by now.
        last = mixture.points[-1]
        was_reset = last.origin > average.settings["start_step"]
        reset_step = last.origin if was_reset else 0
        num_updates = mixture.wanted.end // last.update_every
        counters = Counters(mixture.step, reset_step, num_updates)

        kept_tensors = self._first.tensors
        shards = {name: dtensor.wrap(shard, kept_tensors[name]) for name, shard in mixed.items()}
        load = loading.plan_tensors(average, shards, counters, reset_missing=True)
        load()
        return result

    def _shard_opener(self) -> mixing.Opener:
        """Return an opener that reads this rank's shards, with one snapshot open at a time."""
        open_snapshot = lru_cache(1)(partial(Snapshot, trust=Trust.WEIGHTS_ONLY))

        def open_average(point: Point, label: str) -> mixing.TensorReader:
            if point.folder is None:  # the averages in memory
                return lambda name: dtensor.local(self._averages[label].tensors[name]).cpu()
            snapshot = open_snapshot(point.folder)
            kept_tensors = self._first.tensors
            return lambda name: dtensor.local(snapshot.read(name, label, like=kept_tensors[name]))

        return open_average

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return the state, for plain DCP or `torch.save`.

        Returns:
            The state of each average, and the list of the snapshots that led to them.

        Raises:
            EMAError: An average is applied to the model, the model's sharding has changed, or the
                ranks do not hold one average.
        """
        states = {}
        for label, ema in self._by_label.items():
            states[label] = ema.state_dict(process_group=self._group)
        return {**states, RECORD: self._record()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the averages, and go on from their snapshots.

        Args:
            state: What `state_dict()` gave.

        Raises:
            EMAError: `state` does not fit, or an average is applied. Nothing has changed.
        """
        load = self._plan_state(state, reset_missing=False)
        load()

    def _plan_state(self, state: Mapping[str, Any], reset_missing: bool) -> Callable[[], None]:
        """Check a state, and return the call that loads it. `reset_missing` is `AverageLoad`'s."""
        # The record comes first, since its error is the better one for a state of other widths.
        history = self._parse_record(state[RECORD]) if RECORD in state else None
        missing = [key for key in (*self._averages, RECORD) if key not in state]
        if missing or history is None:
            raise EMAError(
                f"This is not the state of this PostHocEMA: it lacks {listing(missing)}."
            )
        # Check every average before any is loaded, so that a refusal changes nothing.
        loads = []
        for label, average in self._averages.items():
            loads.append(loading.plan_state(average, state[label], reset_missing))

        def load_all() -> None:
            for load in loads:
                load()
            self._history.continue_from(history)

        return load_all

    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's shards and the record to `capture`. `checkpoint.save` calls this."""
        for label, average in self._averages.items():
            capture.add_average((key, label), average)
        capture.add((key, RECORD), self._record(), Role.UNCHECKED)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check the stored averages, and add their reads to `plan`. `checkpoint.load` calls it."""
        history = History(self._history.directory)
        if f"{key}.{RECORD}" in plan.reader:
            history = self._parse_record(plan.read(f"{key}.{RECORD}"))
        elif plan.reader.has(key):
            raise EMAError(
                f"{key!r} in {plan.reader.path} is not the state of a PostHocEMA. Give that a key "
                f"of its own. {RESET_ADVICE}"
            )
        for label, average in self._averages.items():
            AverageItem(average).plan_load(f"{key}.{label}", plan)
        plan.last_steps.append(lambda: self._history.continue_from(history))

    def _record(self) -> str:
        """Return the JSON text that is stored beside the averages, to find their snapshots."""
        return json.dumps(
            {
                "format": _RECORD_FORMAT,
                "averages": list(self._averages),
                "snapshots": self._history.names,
                "frozen": self._history.frozen_folder,
            }
        )

    def _parse_record(self, text: str) -> History:
        """Return the history that a stored record lists. Refuse a record of other widths."""
        keys = "averages", "snapshots", "frozen"
        record = versioned_json.parse_json(text, "The saved PostHocEMA", _RECORD_FORMAT, keys)
        if set(record["averages"]) != self._averages.keys():
            raise EMAError(
                f"The saved PostHocEMA keeps {listing(record['averages'])}, but this one keeps "
                f"{listing(self._averages)}. Use the sigma_rels of the saved run."
            )
        return History(self._history.directory, record["snapshots"], record["frozen"])
