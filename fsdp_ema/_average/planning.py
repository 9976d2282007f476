"""Planning the load of an average. A plan has passed every check, and has changed nothing yet."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .._base import arguments, sharding
from ..errors import EMAError, warn
from ..schedules import Schedule
from . import loading, other_libraries, stored_form
from .engine import Engine
from .loading import Match
from .step_rule import LASTING, Counters


class PlannedLoad:
    """A load from memory that has passed every check."""

    def __init__(
        self, engine: Engine, match: Match, shards: Mapping[str, Tensor], counters: Counters
    ) -> None:
        self._engine, self._match, self._shards, self._counters = engine, match, shards, counters
        self.is_from_elsewhere = False
        self.schedule: Schedule | None = None

    def run(self) -> None:
        for name, into in self._match.into.items():
            sharding.local(into).copy_(self._shards[name])
        self._match.finish()
        self._engine.finish_load(self._counters, self.schedule, self.is_from_elsewhere)


def plan_load(
    engine: Engine, saved: Collection[str], meta: stored_form.Meta | None, reset_missing: bool
) -> Match:
    """Match the `saved` names with the model. It changes nothing."""
    scan = engine.scan_to_load()
    match = Match(engine.shadow, scan, saved, reset_missing)
    if meta:
        loading.check_ties(meta, scan)
        current = stored_form.settings(engine.rule, engine.shadow)
        if engine.rule.default:
            current["schedule"] = repr(engine.rule.schedule_after(meta.settings["schedule"]))
        if meta.settings != current:
            warn(
                f"The average was saved with {meta.settings}, and continues with the "
                f"settings in the code: {current}."
            )
    return match


def plan_tensors(
    engine: Engine,
    given: Mapping[str, Any],
    counters: Counters,
    meta: stored_form.Meta | None = None,
    reset_missing: bool = False,
) -> PlannedLoad:
    """Plan to load tensors that are in memory, whole or sharded alike."""
    match = plan_load(engine, given, meta, reset_missing)
    # Plain dcp.load drops what it was not asked for, so only the meta has all saved names.
    names = {*given, *(meta.by_name() if meta else ())}
    if engine.shadow.is_pipeline:
        names &= engine.shadow.rescan().by_name.keys()
    loading.refuse_unused(names - match.used)
    for name in match.into:
        value = given[name]
        if not isinstance(value, Tensor) or value.is_meta or sharding.is_encoded(value):
            raise EMAError(f"The given {name} is not a tensor with plain values. Load it first.")
    cut = {name: sharding.shard_of(name, given[name], to) for name, to in match.into.items()}
    return PlannedLoad(engine, match, cut, counters)


def plan_state(
    engine: Engine, state: Mapping[str, Any], reset_missing: bool = False
) -> PlannedLoad:
    """Plan to load the stored form."""
    meta = stored_form.meta_of(state)
    step, updates = (arguments.integer(key, state[key]) for key in ("step", "num_updates"))
    given = state["shadow"]
    if not engine.shadow.is_pipeline:  # there, plain dcp.save keeps only one stage's meta
        # A partial dcp.load leaves the tensors that the checkpoint lacks as they were.
        saved = meta.by_name()
        given = {
            name: tensor
            for name, tensor in given.items()
            if name in saved or name not in engine.shadow.tensors
        }
    load = plan_tensors(engine, given, meta.counters(step, updates), meta, reset_missing)
    load.schedule = engine.rule.schedule_after(meta.settings["schedule"])
    return load


def plan_weights(engine: Engine, weights: object, step: int | None) -> PlannedLoad:
    """Plan to load another library's average. With no `step`, the counters stay."""
    rule = engine.rule
    schedule = LASTING if rule.default and step is None else rule.default
    if step is None:
        step, counters = rule.step, rule.counters
    else:
        counters = Counters(step, 0, (step - rule.start_step) // rule.update_every)
    if step < rule.start_step:
        raise ValueError(
            f"step={step} is before start_step={engine.rule.start_step}, where the loaded "
            "average would be replaced by the live weights. Lower start_step."
        )
    scan, shadow = engine.scan_to_load(), engine.shadow
    wanted = list(filter(shadow.wants, scan.entries))
    found = other_libraries.find_average(weights, scan, wanted, shadow.is_pipeline)
    # Few libraries average buffers, and `find_average` has refused any other gap.
    load = plan_tensors(engine, found, counters, reset_missing=True)
    load.is_from_elsewhere, load.schedule = True, schedule
    loading.warn_if_not_finite(found, scan)
    return load
