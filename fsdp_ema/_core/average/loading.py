"""Loading an average, from its stored form or from another library's weights.

`checkpoint.load`, `load_state_dict`, `load_weights` and the trainers all make an `AverageLoad`,
which has passed every check and has changed nothing until it is run.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._base import arguments
from ..._base.messages import listing
from ...errors import EMAError, warn
from ...schedules import Schedule, Window
from ..model.filters import is_spectral_vector
from ..model.scan import Entry, Scan
from ..torch import chunking, dtensor, finiteness, tensors
from . import stored_form
from .average import Average
from .step_rule import LASTING, Counters, Position, StepRule
from .stored_form import Meta, Settings
from .tracker import LoadedTensors


class FoundWeights(NamedTuple):
    tensors: dict[str, Tensor]
    position: Position | None  # with None, the counters stay


# Gives the weights for the wanted entries of a scan. The flag says that the model is one part of a
# pipeline, so that the weights may have more names.
FindWeights = Callable[[Scan, Sequence[Entry], bool], FoundWeights]


def refuse_unused(names: Collection[str]) -> None:
    if names:
        raise EMAError(
            f"The saved average has {listing(sorted(names))}, which this EMA does not track. Use "
            "the model and filters of the saved run."
        )


class AverageLoad:
    """Where each saved tensor goes.

    - A tensor is found under any of its tied names.
    - One that is frozen now is taken on, unless the filters leave it out.
    - One that is tracked but was not saved is refused. With `reset_missing`, or if it is a
      statistic that is tracked by default, it follows the model until the next step.
    - Saved names that are not in `used` would be lost. The caller refuses them, since only it
      knows what the other pipeline stages use.
    """

    def __init__(
        self,
        average: Average,
        saved: Collection[str],
        counters: Counters,
        meta: Meta | None = None,
        reset_missing: bool = False,
        schedule: Schedule | None = None,
    ) -> None:
        self._average, self._counters, self._meta = average, counters, meta
        self._schedule = schedule or average.schedule
        self._lagging: dict[str, Tensor] = {}
        shadow = average.shadow
        self.scan = scan = average.scan_to_load()
        self._joining = set(meta.joining if meta else ())
        self.used = set(self._joining)
        found = {}
        for entry in scan.entries:
            names = [name for name in entry.names if name in saved and name not in self._joining]
            if is_spectral_vector(entry):
                self.used.update(names)  # release 0.1 may have averaged it
            if names and (entry.name in shadow.tensors or shadow.selection.allows(entry)):
                found[names[0]] = entry
                self.used.update(entry.names)
        self._lacking = shadow.tensors.keys() - self.used
        is_statistic = shadow.selection.is_default_statistic
        refused = sorted(name for name in self._lacking if not is_statistic(scan.by_name[name]))
        if refused and not reset_missing:
            raise EMAError(
                f"The saved average lacks {listing(refused)}, which this EMA tracks. "
                'If they were unfrozen or added since, checkpoint.load(..., missing_ema="reset") '
                "starts them from the loaded weights. Otherwise this is another model's average."
            )
        self._differences = _changed_ties(meta, scan) if meta else []
        if meta:
            self._take_settings(meta.settings)
        untracked = [entry for entry in found.values() if entry.name not in shadow.tensors]
        self._new = dict(zip(untracked, shadow.new_tensors(untracked), strict=True))
        held = shadow.tensors | {entry.name: tensor for entry, tensor in self._new.items()}
        self.into: dict[str, Tensor] = {name: held[entry.name] for name, entry in found.items()}
        self._stored_in_teacher = {
            name for name, entry in found.items() if shadow.is_stored_in_teacher(entry)
        }

    def _take_settings(self, saved: Settings) -> None:
        rule = self._average.rule
        current = stored_form.settings(rule, self._average.shadow)
        if rule.default:
            self._schedule = rule.schedule_after(saved["schedule"])
            current["schedule"] = repr(self._schedule)
        if saved != current:
            self._differences.append(
                f"The average was saved with {saved}, and continues with the settings in the "
                f"code: {current}."
            )

    def read_lagging(self, saved: Collection[str], read: Callable[[str, Tensor], Tensor]) -> None:
        """Take the `saved` tensors of the teacher, if there is one. See `Teacher.lagging`.

        `read` gives the tensor of a name, sharded as its second argument is.
        """
        for name in saved:
            if self._average.has_teacher and (entry := self.scan.by_name.get(name)):
                self._lagging[name] = read(name, entry.tensor)

    def run(self, fill: Callable[[], object], kept_in_teacher: Collection[str] = ()) -> None:
        """Hand the load to the average. `fill` writes the tensors of `into`.

        For the names in `kept_in_teacher`, what was loaded into the teacher wins.
        """
        rule = replace(self._average.rule)
        rule.load(self._counters, self._schedule)
        was_live = self._meta is not None and self._meta.follows_live
        is_live = was_live or (rule.waiting and not rule.was_never_updated)
        loaded = LoadedTensors(
            new=self._new,
            dropped=self._joining,
            lacking=self._lacking,
            is_whole_state=self._meta is not None,
            is_live=is_live,
            lagging=self._lagging if rule.skips_steps and not is_live else {},
            kept_in_teacher=kept_in_teacher,
        )
        self._average.load(loaded, fill, self._counters, self._schedule)
        if self._differences:
            warn(" ".join(self._differences))

    def run_from(self, shards: Mapping[str, Tensor], kept_in_teacher: Collection[str]) -> None:
        """As `run`, with this rank's shard for each name of `into` in memory."""

        def fill() -> None:
            for name, into in self.into.items():
                if not (name in kept_in_teacher and name in self._stored_in_teacher):
                    tensors.bounded_copy(dtensor.local(into), shards[name])

        self.run(fill, kept_in_teacher)

    def run_over_loaded_teacher(self, fill: Callable[[], object]) -> bool:
        """As `run`, after the same checkpoint may have loaded the teacher.

        The average wins, and the teacher keeps only the tensors that are not averaged. Returns
        whether the teacher was loaded with other values than the average has.
        """
        average = self._average
        in_teacher = average.recently_loaded_into_teacher()
        averaged = {*average.tensors, *self.into} - self._joining
        before = average.teacher_fingerprints(in_teacher)
        self.run(fill, kept_in_teacher=in_teacher - averaged)
        return average.teacher_fingerprints(in_teacher) != before


def _changed_ties(meta: Meta, scan: Scan) -> list[str]:
    """Refuse or describe tensors that are tied in only one of the saved average and the model."""
    saved, changes = meta.by_name(), []
    for entry in scan.entries:
        saved_as = {saved[name].names[0] for name in entry.names if name in saved}
        if len(saved_as) <= 1:
            continue
        problem = f"{listing(entry.names)} are one tensor in the model, but have separate averages"
        if len(set(map(id, entry.tensors))) == 1:
            raise EMAError(f"{problem}, so one would be lost. Untie them, as in the saved run.")
        # Parameters that only share their memory may have been saved one by one, with equal values.
        changes.append(f"{problem}. All go on from that of the first.")
    for tensor in meta.tensors:
        entries = {scan.by_name[name] for name in tensor.names if name in scan.by_name}
        if len(entries) > 1:
            changes.append(
                f"{listing(tensor.names)} had one saved average, but are separate tensors in the "
                "model. Each goes on from a copy of it."
            )
    return changes


def _require_finite(weights: Mapping[str, Tensor], scan: Scan) -> None:
    for name, tensor in weights.items():
        nonfinite = finiteness.find_nonfinite(dtensor.local(tensor))
        if finiteness.shows_divergence(nonfinite, scan.by_name[name].is_buffer):
            raise EMAError(
                f"The given average of {name} is not finite, and no update could repair it. Load "
                "an earlier one."
            )


def _from_memory(
    load: AverageLoad,
    average: Average,
    given: Mapping[str, Any],
    saved: Collection[str] = (),
    kept_in_teacher: Collection[str] = (),
) -> Callable[[], None]:
    """Check tensors that are whole or sharded alike. Returns the call that loads them."""
    names = {*given, *saved}
    if average.shadow.is_pipeline:
        names &= load.scan.by_name.keys()
    refuse_unused(names - load.used)
    for name in load.into:
        value = given[name]
        if not isinstance(value, Tensor) or value.is_meta or dtensor.is_quantized(value):
            raise EMAError(f"The given {name} is not a tensor with plain values. Load it first.")
    shards = {name: chunking.shard_of(name, given[name], to) for name, to in load.into.items()}
    return partial(load.run_from, shards, kept_in_teacher)


def plan_tensors(
    average: Average, given: Mapping[str, Any], counters: Counters, reset_missing: bool = False
) -> Callable[[], None]:
    return _from_memory(AverageLoad(average, given, counters, None, reset_missing), average, given)


def plan_state(
    average: Average, state: Mapping[str, Any], reset_missing: bool = False
) -> Callable[[], None]:
    """Check the stored form. Returns the call that loads it."""
    meta = stored_form.meta_of(state)
    step, updates = (arguments.integer(key, state[key]) for key in ("step", "num_updates"))
    given, saved = state["shadow"], meta.by_name()
    if not average.shadow.is_pipeline:  # there, plain dcp.save keeps only one stage's meta
        # A partial dcp.load leaves the tensors that the checkpoint lacks as they were.
        unfilled = average.shadow.tensors.keys() - saved.keys()
        given = {name: tensor for name, tensor in given.items() if name not in unfilled}
    load = AverageLoad(average, given, meta.counters(step, updates), meta, reset_missing)
    lagging = state.get("target", {})

    def read_lagging(name: str, like: Tensor) -> Tensor:
        return dtensor.wrap(chunking.shard_of(name, lagging[name], like), like)

    load.read_lagging(lagging.keys() & meta.lagging, read_lagging)
    # Plain dcp.load drops what it was not asked for, so only the meta has all saved names.
    return _from_memory(load, average, given, saved, average.loaded_along_with(state))


def _require_weights_would_last(rule: StepRule, counters: Counters, has_step: bool) -> None:
    """Refuse a load whose weights the schedule would replace with the live ones, unused."""
    pass_step = "pass the step= that they have reached"
    if not has_step:
        pass_step += ', or step="saved" for an export of fsdp_ema'
    first_copy = replace(rule, reset_step=counters.reset_step).first_copy
    if counters.step < first_copy and isinstance(rule.schedule, Window):
        raise ValueError(
            f"The first window begins at step {first_copy}, so weights that are loaded at step "
            f"{counters.step} would never be used. If the run is at that step, it has no average "
            f"yet: call reset(step={counters.step}) in place of this. Otherwise {pass_step}."
        )
    if counters.step < first_copy:
        raise ValueError(
            f"The average is the live model until step {first_copy}, so weights that are loaded "
            f"at step {counters.step} would never be used. Lower start_step, or {pass_step}."
        )
    # With no step and no chosen decay, the load itself picks a decay that keeps the weights.
    if not has_step and not rule.default and rule.erases(rule.next_decay()):
        rule.forget_next_decay()
        raise ValueError(
            f"At step {counters.step}, the next update under {rule.schedule!r} would erase the "
            f"loaded weights, since its decay is about 0. To go on with a run, {pass_step}"
            ". To start a new run from them, load them into the model, or use a constant decay."
        )


def plan_weights(average: Average, find: FindWeights) -> Callable[[], None]:
    """Check another library's average. Returns the call that loads it."""
    rule, shadow, scan = average.rule, average.shadow, average.scan_to_load()
    found, position = find(scan, list(filter(shadow.wants, scan.entries)), shadow.is_pipeline)
    if position and position.step < rule.start_step:  # that run had not begun to average either
        return partial(average.reset, position.step)
    counters = rule.counters_at(position) if position else rule.counters
    _require_weights_would_last(rule, counters, has_step=position is not None)
    schedule = LASTING if rule.default and position is None else rule.default
    # Few libraries average buffers, and `find` has refused any other gap.
    load = AverageLoad(average, found, counters, reset_missing=True, schedule=schedule)
    run = _from_memory(load, average, found)
    _require_finite(found, scan)
    return run
