"""One average: what `EMA`, `PostHocEMA`, the hooks, checkpoints and trainers work with."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._base import arguments, internals, sharding
from .._model import filters, swap
from .._model.copying import sharded_alike
from .._model.load_hooks import LoadHooks
from .._model.scan import Entry, Model, Scan, parts_of
from ..errors import EMAError
from . import loading, other_libraries, stored_form
from .loading import Counters, Match
from .shadow import Shadow
from .step_rule import StepRule
from .target import Target

# Below this share, a float32 average stops moving while it is still 0.15% off the weights.
SMALLEST_MOVE = 2e-5


class Engine:
    """A shadow, its step rule and its target. Nothing here communicates."""

    def __init__(
        self, rule: StepRule, shadow: Shadow, target: nn.Module | None, follow_buffers: bool
    ) -> None:
        self.rule, self.shadow = rule, shadow
        self.is_attached = self._warned_of_stall = self._is_lent = self._missed_a_load = False
        scan = self.scan_live("create an EMA")
        if not shadow.is_pipeline:
            tracks_any = any(map(shadow.selection.picks, scan.entries))
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        shadow.join(scan)
        self._target = None if target is None else Target(target, shadow, follow_buffers)
        self._refresh_target()
        self._load_hooks = LoadHooks(shadow.tracked(scan), self._start_from_loaded)
        if any(map(internals.has_spectral_norm, scan.modules)):
            warnings.warn(
                "The model uses spectral norm, whose vectors do not fit averaged weights. To "
                "recalibrate them, run some batches in train mode inside apply_to_model(), and "
                "evaluate or export there.",
                stacklevel=3,
            )

    def scan_live(self, action: str) -> Scan:
        """Reshard and scan the model, for an `action` that needs its training weights in place."""
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.shadow.rescan()

    def _start_from_loaded(self, module: nn.Module, entries: list[Entry]) -> None:
        """Weights that are loaded before the first step are what the average starts from."""
        if self.rule.begun or swap.over([module]):
            return
        self._missed_a_load |= self._is_lent
        for entry in [] if self._is_lent else entries:
            held, live = self.shadow.tensors.get(entry.name), entry.present
            if held is not None and live is not None and sharded_alike(held, live):
                sharding.local(held).copy_(sharding.local(live).detach())

    def _stop_following_loads(self) -> None:
        self._load_hooks.remove()
        if self._target:
            self._target.load_hooks.remove()

    def lend(self) -> None:
        """A load may now fill the shadow in place, before it loads the model and then us."""
        self._is_lent = True

    def start_from_live(self) -> None:
        self.shadow.restart()
        self._missed_a_load = False

    def is_for(self, model: Model) -> bool:
        return list(map(id, parts_of(model))) == list(map(id, self.shadow.parts))

    def require_own(self, model: Model | None) -> None:
        if model is not None and not self.is_for(model):
            raise ValueError(
                f"This {type(model).__name__} is not the model that the EMA was made for. Leave "
                "the argument out; to fill another module, use copy_to()."
            )

    # Moving

    def require_manual_update(self, model: Model | None) -> None:
        self.require_own(model)
        if self.is_attached:
            raise EMAError(
                "This EMA is attached to an optimizer, so update() would count the step twice. "
                "Drop the call, or detach with remove() on the handle that attach() returned."
            )

    def require_ready(self, action: str) -> None:
        """Refuse to count a step now, for a reason that any caller can know beforehand."""
        swap.refuse_if_applied(self.shadow.parts, action)
        for kind in self.shadow.accelerators:
            if getattr(torch.get_device_module(kind), "is_current_stream_capturing", bool)():
                raise EMAError(
                    f"Cannot {action} while a CUDA graph is being captured: a replay would repeat "
                    "this step's decay, and count no step. Leave the EMA unattached, and call "
                    "update() after each replay."
                )

    def advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        """Take in the next step, or the caller's `step`."""
        self.require_ready("update the average")
        step = self.rule.next_step(step)
        if step == self.rule.step:
            return
        decay = self.rule.decay_for(step, decay)
        if decay is not None and 0 < 1 - decay < SMALLEST_MOVE and not self._warned_of_stall:
            self._warn_of_stall(decay)
        busy = decay is not None or self._target
        with torch.profiler.record_function("fsdp_ema.update") if busy else nullcontext():
            if self._target:
                self._target.reshard_and_check()
            if self._missed_a_load and not self.rule.begun:
                self.start_from_live()  # a step late, but with no trace of the earlier weights
            if decay is not None:
                self.shadow.average(decay, step, overlap)
            moved = decay is not None or self.rule.follows_live
            self.rule.move(step, decay)
            self._stop_following_loads()
            self._refresh_target(moved)

    def _warn_of_stall(self, decay: float) -> None:
        self._warned_of_stall = True
        if any(held.dtype == torch.float32 for held in self.shadow.tensors.values()):
            warnings.warn(
                f"At a decay of {decay:.8g}, a float32 average stops moving within about "
                f"{2**-25 / (1 - decay):.2%} of the weights, since a smaller move is rounded away. "
                "Raise update_every, which makes each move larger, or pass dtype=torch.float64.",
                stacklevel=4,
            )

    def reset(self, step: int) -> None:
        self.scan_live("reset the average")
        self.shadow.restart()
        self.set_counters(Counters(step, reset_step=step))

    def set_counters(self, counters: Counters) -> None:
        self.rule.set(*counters)
        self._stop_following_loads()
        self._refresh_target()

    def _refresh_target(self, shadow_moved: bool = True) -> None:
        if self._target:
            self._target.refresh(self.rule.follows_live, shadow_moved)

    # Reading

    def model_values(self, scan: Scan) -> dict[str, Tensor]:
        """Every tensor of the averaged model, under its first name."""
        values = swap.unswapped(scan, self)
        if not self.rule.follows_live:
            applied = swap.applied_by(scan) is self
            for entry in self.shadow.tracked(scan):
                if not (applied and entry.is_buffer):
                    values[entry.name] = self.shadow.tensors[entry.name]
        return values

    def swap_in(self) -> swap.Swap:
        scan = self.shadow.rescan()
        values = self.model_values(scan)
        return swap.Swap(self, scan, values, self.shadow.tensors, self.shadow.device)

    def finish_interrupted_swaps(self) -> None:
        for each in reversed(swap.over(m for part in self.shadow.parts for m in part.modules())):
            if each.is_ending:
                each.restore()

    def shards(self, scan: Scan) -> dict[str, Tensor]:
        """The average of each tracked tensor, under all its names."""
        shards = dict(self.shadow.tensors)
        if not self.rule.follows_live:
            return shards
        values = swap.unswapped(scan, None)
        for entry in self.shadow.tracked(scan):
            held = sharding.local(shards[entry.name])
            live = sharding.local(values[entry.name]).detach()
            if self.rule.waiting:
                held.copy_(live)
            elif not torch.equal(held, live := live.to(held)):
                # The first update starts from the copy made at construction. Reading must not
                # change that, or an evaluation would change the run.
                fresh = sharding.clone(values[entry.name], held.dtype, held.device)
                shards.update(dict.fromkeys(entry.names, fresh))
        return shards

    def whole(self, scan: Scan, keep: bool = True) -> dict[str, Any]:
        """Collective on the meshes. `shards` as whole host tensors, or as None without `keep`."""
        shards, found = self.shards(scan), dict[str, Any]()
        for entry in self.shadow.tracked(scan):
            tensor = sharding.gather(shards[entry.name])
            found.update(dict.fromkeys(entry.names, tensor.to("cpu", copy=True) if keep else None))
        return found

    def state(self, scan: Scan, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The stored form, around the result of `shards` or `whole`."""
        return stored_form.pack(tensors, self.rule, self.shadow, scan)

    # Loading

    def scan_to_load(self) -> Scan:
        scan = self.scan_live("load an average")
        if self._target:
            self._target.reshard_and_check()
        return scan

    def plan_load(
        self, saved: Collection[str], meta: Mapping[str, Any] | None, reset_missing: bool
    ) -> Match:
        """Match the `saved` names with the model. It changes nothing."""
        scan = self.scan_to_load()
        match = Match(self.shadow, scan, saved, reset_missing)
        if meta:
            loading.check_ties(meta, scan)
            if meta["settings"] != (current := stored_form.settings(self.rule, self.shadow)):
                warnings.warn(
                    f"The average was saved with {meta['settings']}, and continues with the "
                    f"settings in the code: {current}.",
                    stacklevel=3,
                )
        return match

    def plan_tensors(
        self,
        given: Mapping[str, Any],
        counters: Counters,
        meta: Mapping[str, Any] | None = None,
        reset_missing: bool = False,
    ) -> "PlannedLoad":
        """Plan to load tensors that are in memory, whole or sharded alike."""
        match = self.plan_load(given, meta, reset_missing)
        # Plain dcp.load drops what it was not asked for, so only the meta has all saved names.
        names = {*given, *(n for item in (meta["tensors"] if meta else ()) for n in item["names"])}
        if self.shadow.is_pipeline:
            names &= self.shadow.rescan().by_name.keys()
        loading.refuse_unused(names - match.used)
        for name in match.into:
            value = given[name]
            if not isinstance(value, Tensor) or value.is_meta or sharding.is_encoded(value):
                raise EMAError(
                    f"The given {name} is not a tensor with plain values. Load it first."
                )
        cut = {name: sharding.shard_of(name, given[name], to) for name, to in match.into.items()}
        return PlannedLoad(self, match, cut, counters)

    def plan_state(self, state: Mapping[str, Any], reset_missing: bool = False) -> "PlannedLoad":
        """Plan to load the stored form."""
        meta = stored_form.meta_of(state)
        step, updates = (arguments.integer(key, state[key]) for key in ("step", "num_updates"))
        counters = Counters(step, meta["reset_step"], updates, meta["last_decay"])
        return self.plan_tensors(state["shadow"], counters, meta, reset_missing)

    def plan_weights(self, weights: Any, step: int) -> "PlannedLoad":
        """Plan to load another library's average."""
        if step < self.rule.start_step:
            raise ValueError(
                f"step={step} is before start_step={self.rule.start_step}, where the loaded "
                "average would be replaced by the live weights. Lower start_step."
            )
        scan, shadow = self.scan_to_load(), self.shadow
        wanted = [e for e in scan.entries if e.name in shadow.tensors or shadow.selection.picks(e)]
        found = other_libraries.find_average(weights, scan, wanted, shadow.is_pipeline)
        updates = (step - self.rule.start_step) // self.rule.update_every
        # Few libraries average buffers, and `find_average` has refused any other gap.
        return self.plan_tensors(found, Counters(step, 0, updates), reset_missing=True)


class PlannedLoad:
    """A load from memory that has passed every check."""

    def __init__(
        self, engine: Engine, match: Match, shards: Mapping[str, Tensor], counters: Counters
    ) -> None:
        self._engine, self._match, self._shards, self._counters = engine, match, shards, counters

    def run(self) -> None:
        for name, into in self._match.into.items():
            sharding.local(into).copy_(self._shards[name])
        self._match.finish()
        self._engine.set_counters(self._counters)


class TopLevelOnly:
    """Refuses pickling, which is what DCP does to a `Stateful` that is not at the top level."""

    def __reduce__(self) -> NoReturn:
        raise EMAError(
            f"{type(self).__name__} cannot be pickled or copied: only one rank's shards would be "
            'kept. Make it a top-level value of the state, as in {"ema": ema}, or save its '
            "state_dict()."
        )


class HasEngine(TopLevelOnly):
    """The base of `EMA`, by which the layers below it know one."""

    _engine: Engine


def engine_of(ema: HasEngine) -> Engine:
    """The one way from the class that users see to what does the work."""
    return ema._engine  # noqa: SLF001
