"""Loading an average, from its stored form or from another library's weights.

A load has two stages. *Planning* makes an `AverageLoad` and does every check, but loads nothing.
*Running* it writes the shadow and sets the counters. So a load that is refused leaves the average
as it was.

`checkpoint.load` makes an `AverageLoad` itself. `load_state_dict`, `load_weights` and the trainers
have the tensors in memory. They use the `plan_*` functions, which return a call that runs the load.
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
    """The weights that a `FindWeights` function has found.

    Attributes:
        tensors: The weights, by the model's names.
        position: How far their average had come. With None, the present counters stay.
    """

    tensors: dict[str, Tensor]
    position: Position | None


# A function `find(scan, wanted, is_pipeline)`, which returns the weights for the `wanted` entries
# of `scan`. With `is_pipeline`, the model is only a part of a pipeline, so the stored weights may
# have more names than the scan.
FindWeights = Callable[[Scan, Sequence[Entry], bool], FoundWeights]


def refuse_unused(names: Collection[str]) -> None:
    """Raise if there are any `names`, which are those of saved averages that a load would lose."""
    if names:
        raise EMAError(
            f"The saved average has {listing(sorted(names))}, which this EMA does not track. Use "
            "the model and filters of the saved run."
        )


class AverageLoad:
    """A checked plan of one load, which says where each saved tensor goes.

    - A tensor is found under any of its tied names.
    - A saved tensor that is frozen now is loaded and tracked, unless the filters leave it out.
    - A tracked tensor that was not saved is refused. With `reset_missing`, or if the tensor is a
      running statistic that is tracked by default, it follows the model until the next step.

    Args:
        average: The average to load into.
        saved: The names of the saved averages.
        counters: The counters that the average has after the load.
        meta: The "meta" of the stored form. None for a load of bare weights.
        reset_missing: Whether a tracked tensor that was not saved may start from the model.
        schedule: The schedule to go on with. None keeps the present schedule. If the user has
            chosen no decay, the schedule in `meta` decides in its place.

    Attributes:
        scan: The model as it was when the load was planned.
        destinations: The shadow tensor to fill, by the saved name that is to be read into it.
        used: The names that this load accounts for. The other saved names would be lost. The caller
            must refuse those, since only the caller knows what the other pipeline stages use.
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
        self._average = average
        self._counters = counters
        self._meta = meta
        self._schedule = average.schedule if schedule is None else schedule
        self._lagging: dict[str, Tensor] = {}
        self.scan = average.scan_to_load()
        shadow = average.shadow

        # The saved run had yet to track the names in `Meta.joining`. Their saved values are live
        # values and no averages, so they are not read.
        self._joining = set(meta.joining if meta else ())
        self.used = set(self._joining)
        entry_by_saved_name = self._match_saved_names(saved)  # this adds to `used`
        self._lacking = shadow.tensors.keys() - self.used
        self._check_lacking(reset_missing)

        # Sentences on how this run differs from the saved run, for one warning after the load.
        self._differences: list[str] = []
        if meta:
            self._differences += _check_ties(meta, self.scan)
            self._compare_settings(meta.settings)

        # The new shadow tensors are made now, but the shadow gets them only when the load runs.
        entries = entry_by_saved_name.values()
        untracked = [entry for entry in entries if entry.name not in shadow.tensors]
        self._newly_tracked = dict(zip(untracked, shadow.new_tensors(untracked), strict=True))

        self.destinations: dict[str, Tensor] = {}
        # The names in `destinations` whose shadow tensor is one of the teacher's own tensors.
        self._stored_in_teacher: set[str] = set()
        for saved_name, entry in entry_by_saved_name.items():
            if entry in self._newly_tracked:
                self.destinations[saved_name] = self._newly_tracked[entry]
            else:
                self.destinations[saved_name] = shadow.tensors[entry.name]
            if shadow.is_stored_in_teacher(entry):
                self._stored_in_teacher.add(saved_name)

    def _match_saved_names(self, saved: Collection[str]) -> dict[str, Entry]:
        """Return each entry to load, by the first of its names that was saved, and fill `used`."""
        shadow = self._average.shadow
        entry_by_saved_name = {}
        for entry in self.scan.entries:
            names = [name for name in entry.names if name in saved and name not in self._joining]
            if is_spectral_vector(entry):
                # Such a vector is never averaged, but release 0.1 may have saved an average of it.
                self.used.update(names)
            if not names:
                continue
            if entry.name in shadow.tensors or shadow.selection.allows(entry):
                entry_by_saved_name[names[0]] = entry
                self.used.update(entry.names)
        return entry_by_saved_name

    def _check_lacking(self, reset_missing: bool) -> None:
        """Raise if a tracked tensor was not saved, and may not start from the model."""
        selection = self._average.shadow.selection
        refused = []
        for name in self._lacking:
            if not selection.is_default_statistic(self.scan.by_name[name]):
                refused.append(name)
        if refused and not reset_missing:
            raise EMAError(
                f"The saved average lacks {listing(sorted(refused))}, which this EMA tracks. "
                'If they were unfrozen or added since, checkpoint.load(..., missing_ema="reset") '
                "starts them from the loaded weights. Otherwise this is another model's average."
            )

    def _compare_settings(self, saved: Settings) -> None:
        """Note a difference between the saved settings and those in the code.

        If the user has chosen no decay, first pick the default schedule that the saved run had.
        """
        rule = self._average.rule
        current = stored_form.settings(rule, self._average.shadow)
        if rule.default_schedule is not None:
            self._schedule = rule.schedule_after_load(saved["schedule"])
            current["schedule"] = repr(self._schedule)
        if saved != current:
            self._differences.append(
                f"The average was saved with {saved}, and continues with the settings in the "
                f"code: {current}."
            )

    def read_lagging(self, saved: Collection[str], read: Callable[[str, Tensor], Tensor]) -> None:
        """Read the saved values of the teacher's lagging tensors, if the average has a teacher.

        See `Teacher.lagging`.

        Args:
            saved: The names of the saved lagging tensors. A name that the model lacks is ignored.
            read: `read(name, like)` returns the saved tensor of that name, sharded as `like` is.
        """
        if not self._average.has_teacher:
            return
        for name in saved:
            entry = self.scan.by_name.get(name)
            if entry is not None:
                self._lagging[name] = read(name, entry.tensor)

    def run(self, fill: Callable[[], object], kept_in_teacher: Collection[str] = ()) -> None:
        """Load the average, and then warn of any differences from the saved run.

        Args:
            fill: Writes the saved values into the tensors of `destinations`.
            kept_in_teacher: The names for which the weights that were just loaded into the teacher
                win over the saved average.
        """
        # A copy of the rule shows where the average will be in its schedule after the load.
        rule_after_load = replace(self._average.rule)
        rule_after_load.load(self._counters, self._schedule)
        is_before_averaging = self._is_before_averaging(rule_after_load)
        # The teacher lags behind the model only if averaging has begun, and steps are skipped.
        teacher_lags = rule_after_load.skips_steps and not is_before_averaging
        loaded = LoadedTensors(
            newly_tracked=self._newly_tracked,
            joining=self._joining,
            lacking=self._lacking,
            is_whole_state=self._meta is not None,
            is_before_averaging=is_before_averaging,
            lagging=self._lagging if teacher_lags else {},
            kept_in_teacher=kept_in_teacher,
        )
        self._average.load(loaded, fill, self._counters, self._schedule)
        if self._differences:
            warn(" ".join(self._differences))

    def _is_before_averaging(self, rule_after_load: StepRule) -> bool:
        """Return whether the average is the live model after this load, and not the saved values.

        That is so if the saved run had not begun to average. It is also so if the saved run had
        counted steps, but the settings in the code still wait for the first copy at its step.
        """
        if self._meta is not None and self._meta.follows_live:
            return True
        return rule_after_load.is_waiting and not rule_after_load.was_never_stepped

    def run_from_shards(
        self, shards: Mapping[str, Tensor], kept_in_teacher: Collection[str]
    ) -> None:
        """Call `run` with `shards`, which has this rank's shard for each name of `destinations`."""

        def fill() -> None:
            for name, shadow_tensor in self.destinations.items():
                # Writing this shadow tensor would overwrite the teacher's values that are to stay.
                if name in kept_in_teacher and name in self._stored_in_teacher:
                    continue
                tensors.bounded_copy(dtensor.local(shadow_tensor), shards[name])

        self.run(fill, kept_in_teacher)

    def run_over_loaded_teacher(self, fill: Callable[[], object]) -> bool:
        """Call `run`, after the same checkpoint may have loaded the teacher.

        The saved average wins, and the teacher keeps only the loaded tensors that are not averaged.

        Returns:
            Whether the teacher was loaded with other values than the saved average has.
        """
        average = self._average
        loaded_into_teacher = average.recently_loaded_into_teacher()
        averaged = {*average.tensors, *self.destinations} - self._joining
        fingerprints_before = average.teacher_fingerprints(loaded_into_teacher)
        self.run(fill, kept_in_teacher=loaded_into_teacher - averaged)
        return average.teacher_fingerprints(loaded_into_teacher) != fingerprints_before


def _check_ties(meta: Meta, scan: Scan) -> list[str]:
    """Return a sentence for each tie that only the saved average or only the model has.

    Raises:
        EMAError: One tensor object of the model has several saved averages.
    """
    differences = []

    # Names that are tied in the model, but were saved separately.
    saved = meta.by_name()
    for entry in scan.entries:
        saved_first_names = {saved[name].names[0] for name in entry.names if name in saved}
        if len(saved_first_names) <= 1:
            continue
        problem = f"{listing(entry.names)} are one tensor in the model, but have separate averages"
        is_one_object = len({id(tensor) for tensor in entry.tensors}) == 1
        if is_one_object:
            raise EMAError(f"{problem}, so one would be lost. Untie them, as in the saved run.")
        # Parameters that only share their memory may have been saved one by one, with equal values.
        differences.append(f"{problem}. All go on from that of the first.")

    # Names that were saved as one tensor, but are separate in the model.
    for info in meta.tensors:
        entries = {scan.by_name[name] for name in info.names if name in scan.by_name}
        if len(entries) > 1:
            differences.append(
                f"{listing(info.names)} had one saved average, but are separate tensors in the "
                "model. Each goes on from a copy of it."
            )
    return differences


def _plan_from_memory(
    load: AverageLoad,
    average: Average,
    given: Mapping[str, Tensor],
    other_saved_names: Collection[str] = (),
    kept_in_teacher: Collection[str] = (),
) -> Callable[[], None]:
    """Check the tensors of a load that are in memory. Return the call that runs `load`.

    Args:
        load: The plan, which was made for the names of `given`.
        average: The average that `load` is for.
        given: The saved averages by name, each whole or sharded as the model's tensor is.
        other_saved_names: Names that were saved too, even if `given` lacks them. Like the names of
            `given`, they are refused if the load does not use them.
        kept_in_teacher: Passed on to `AverageLoad.run`.
    """
    saved_names = {*given, *other_saved_names}
    if average.shadow.is_pipeline:
        # A name that this stage lacks may belong to another stage.
        saved_names &= load.scan.by_name.keys()
    refuse_unused(saved_names - load.used)

    for name in load.destinations:
        value = given[name]
        if not isinstance(value, Tensor) or value.is_meta or dtensor.is_quantized(value):
            raise EMAError(f"The given {name} is not a tensor with plain values. Load it first.")

    shards = {}
    for name, shadow_tensor in load.destinations.items():
        shards[name] = chunking.shard_of(name, given[name], shadow_tensor)
    return partial(load.run_from_shards, shards, kept_in_teacher)


def plan_tensors(
    average: Average, given: Mapping[str, Tensor], counters: Counters, reset_missing: bool = False
) -> Callable[[], None]:
    """Check bare averaged tensors, by name. Return the call that loads them with `counters`."""
    load = AverageLoad(average, given, counters, meta=None, reset_missing=reset_missing)
    return _plan_from_memory(load, average, given)


def plan_state(
    average: Average, state: Mapping[str, Any], reset_missing: bool = False
) -> Callable[[], None]:
    """Check the stored form of an average. Return the call that loads it."""
    meta = stored_form.meta_of(state)
    step = arguments.integer("step", state["step"])
    num_updates = arguments.integer("num_updates", state["num_updates"])
    given = state["shadow"]
    saved_names = meta.by_name().keys()

    # A partial `dcp.load` leaves the tensors that the checkpoint lacks in `state`, as they were.
    # The meta shows which tensors were really saved. That does not hold in a pipeline, where a
    # plain `dcp.save` keeps the meta of only one stage.
    if not average.shadow.is_pipeline:
        unfilled = average.shadow.tensors.keys() - saved_names
        given = {name: tensor for name, tensor in given.items() if name not in unfilled}
    load = AverageLoad(average, given, meta.counters(step, num_updates), meta, reset_missing)

    lagging = state.get("target", {})

    def read_lagging(name: str, like: Tensor) -> Tensor:
        shard = chunking.shard_of(name, lagging[name], like)
        return dtensor.wrap(shard, like)

    load.read_lagging(lagging.keys() & meta.lagging, read_lagging)

    kept_in_teacher = average.loaded_into_teacher_along_with(state)
    # A plain `dcp.load` drops what it was not asked for, so only the meta has all saved names.
    return _plan_from_memory(load, average, given, saved_names, kept_in_teacher)


def plan_weights(average: Average, find: FindWeights) -> Callable[[], None]:
    """Check the weights of another library's average. Return the call that loads them."""
    rule = average.rule
    shadow = average.shadow
    scan = average.scan_to_load()
    wanted = [entry for entry in scan.entries if shadow.wants(entry)]
    weights, position = find(scan, wanted, shadow.is_pipeline)

    if position is not None and position.step < rule.start_step:
        # The saved run had not begun to average either, so only its step is taken.
        return partial(average.reset, position.step)
    counters = rule.counters if position is None else rule.counters_at(position)
    _require_weights_would_last(rule, counters, has_step=position is not None)

    # If the user has chosen no decay, weights with no step get the default schedule that keeps
    # them. A chosen decay leaves `schedule` at None, which keeps the user's schedule.
    schedule = rule.default_schedule
    if schedule is not None and position is None:
        schedule = LASTING

    # Missing tensors may start from the model: few libraries average buffers, and `find` has
    # refused any other gap.
    load = AverageLoad(average, weights, counters, reset_missing=True, schedule=schedule)
    run = _plan_from_memory(load, average, weights)
    _require_finite(weights, scan)
    return run


def _require_weights_would_last(rule: StepRule, counters: Counters, has_step: bool) -> None:
    """Raise if the schedule would replace the loaded weights with the live ones before any use.

    Args:
        rule: The average's rule, as it is before the load.
        counters: The counters that the average would have after the load.
        has_step: Whether the weights came with a step, from the user or from their files.
    """
    pass_step = "pass the step= that they have reached"
    if not has_step:
        pass_step += ', or step="saved" for an export of fsdp_ema'

    first_copy_step = replace(rule, reset_step=counters.reset_step).first_copy_step
    if counters.step < first_copy_step:
        if isinstance(rule.schedule, Window):
            raise ValueError(
                f"The first window begins at step {first_copy_step}, so weights that are loaded at "
                f"step {counters.step} would never be used. If the run is at that step, it has no "
                f"average yet: call reset(step={counters.step}) in place of this. Otherwise "
                f"{pass_step}."
            )
        raise ValueError(
            f"The average is the live model until step {first_copy_step}, so weights that are "
            f"loaded at step {counters.step} would never be used. Lower start_step, or {pass_step}."
        )

    # The last check is for weights with no step, under a decay that the user has chosen. With no
    # chosen decay, `plan_weights` itself picks a schedule that keeps the weights.
    if has_step or rule.default_schedule is not None:
        return
    if rule.erases_average(rule.next_decay()):
        rule.forget_next_decay()
        raise ValueError(
            f"At step {counters.step}, the next update under {rule.schedule!r} would erase the "
            f"loaded weights, since its decay is about 0. To go on with a run, {pass_step}"
            ". To start a new run from them, load them into the model, or use a constant decay."
        )


def _require_finite(weights: Mapping[str, Tensor], scan: Scan) -> None:
    """Raise if any of the `weights` has a NaN, or a parameter has an infinity."""
    for name, tensor in weights.items():
        nonfinite = finiteness.find_nonfinite(dtensor.local(tensor))
        if finiteness.shows_divergence(nonfinite, scan.by_name[name].is_buffer):
            raise EMAError(
                f"The given average of {name} is not finite, and no update could repair it. Load "
                "an earlier one."
            )
