"""One average: what `EMA`, `PostHocEMA`, the hooks, checkpoints and trainers work with."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base import internals, sharding, tensors
from .._model import filters, swap
from .._model.copying import sharded_alike
from .._model.load_hooks import Load, LoadHooks
from .._model.scan import Model, Scan, parts_of
from ..errors import EMAError, listing
from . import optimizer_modes, stored_form
from .life_cycle import LifeCycle, Phase
from .loading import Counters
from .shadow import Shadow
from .step_rule import StepRule
from .target import Target, TargetSettings

NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing. Call "
    "attach(optimizer) before training, or update() after each optimizer step."
)


class Engine:
    """A shadow, its step rule and its target. Nothing here communicates."""

    def __init__(self, rule: StepRule, shadow: Shadow, target: TargetSettings | None) -> None:
        self.rule = rule
        self.shadow = shadow
        self.life = LifeCycle(is_stored_in_target=bool(target and target.stores_average))
        self.optimizers: list[object] = []  # those that it is attached to, and their proxies
        # Told the step at which a reset or a load has put the average, which may be an earlier one.
        self.on_step_set: Callable[[int], None] | None = None
        self._warned_of_stall = self._warned_of_no_update = False
        # The shadow holds weights from elsewhere, which no update has averaged yet.
        self._holds_given_weights = False
        scan = self.scan_live("create an EMA")
        self._target = Target(target.pairing, shadow, self.life, scan) if target else None
        if not shadow.is_pipeline:
            tracks_any = any(map(shadow.selection.picks, scan.entries))
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        if target and self._target:
            scan = shadow.rescan()  # now with the target's tensors for homes
            shadow.join(scan, copy_into_target=False)
            self._target.start(target.keeps_its_weights)
        else:
            shadow.join(scan)
        self._follow_loads(scan)
        if target and target.keeps_its_weights:
            self._note_step_or_load()
        if any(map(internals.has_spectral_norm, scan.modules)):
            warnings.warn(
                "The model uses spectral norm, whose vectors do not fit averaged weights. To "
                "recalibrate them, run some batches in train mode inside apply_to_model(), and "
                "evaluate or export there.",
                stacklevel=3,
            )

    @property
    def is_attached(self) -> bool:
        return bool(self.optimizers)

    def scan_live(self, action: str, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, for an `action` that needs its training weights in place."""
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.shadow.rescan(allow_lost)

    def _follow_loads(self, scan: Scan) -> None:
        tracked = self.shadow.tracked(scan)
        self._tracked_at = {place: entry for entry in tracked for place in entry.places}
        modules = (module for entry in tracked for module in entry.owners)
        self._load_hooks = LoadHooks(modules, self._start_from_loaded)

    def _start_from_loaded(self, load: Load) -> None:
        """Weights that are loaded before the first step are what the average starts from."""
        if swap.over([load.module]):
            return
        self.life.on_model_loaded()
        if self.life.phase is not Phase.FRESH:
            return
        for entry in filter(None, map(self._tracked_at.get, load.places)):
            average, live = self.shadow.tensors.get(entry.name), entry.present
            if average is None or live is None or self.shadow.is_in_target(entry):
                continue
            if sharded_alike(average, live):
                sharding.local(average).copy_(sharding.local(live).detach())

    def _note_step_or_load(self) -> None:
        self._load_hooks.remove()
        self.life.on_step_or_load(self.rule.waiting)

    def _restart(self) -> None:
        """Copy the live weights, but not over those that were loaded into the target."""
        if self._target:
            self._target.prepare()
            self._target.check_if_lent()
        self.shadow.restart(but_for=self._target.warm_started if self._target else ())

    def take_starting_point(self) -> None:
        """Copy the live weights, which the first optimizer step is about to change."""
        self._restart()
        self.life.on_starting_point_taken()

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
        if decay is not None and not self._warned_of_stall and self.rule.may_stall(decay):
            self._warn_of_stall(decay)
        # Between the steps that `update_every` picks, the target stands still with its average.
        average_moves = decay is not None or self.rule.waiting
        target = self._target if average_moves or not self.life.has_started else None
        is_busy = decay is not None or target
        with torch.profiler.record_function("fsdp_ema.update") if is_busy else nullcontext():
            if target:
                target.prepare()
            if self.life.phase is Phase.OUTDATED:
                self._restart()  # a step late, but with no trace of the earlier weights
            if target:
                self._holds_given_weights |= not self.life.has_started and bool(target.warm_started)
                target.before_step()
            if self._holds_given_weights and average_moves:
                self._warn_if_given_weights_are_replaced(decay)
            if decay is not None:
                self.shadow.average(decay, step, overlap)
            self.rule.move(step, decay)
            self._note_step_or_load()
            if target:
                target.refresh(self.life.follows_live, untracked_too=average_moves)
        if self._target:
            self._target.awaits_first_step = False

    def _warn_if_given_weights_are_replaced(self, decay: float | None) -> None:
        self._holds_given_weights = False
        if not decay:
            warnings.warn(
                "The weights that the average was given are being replaced by the live ones, since "
                "its first update is a copy. To keep them, use no start_step and a schedule that "
                "does not begin at 0, or tell load_weights() how many steps they have seen.",
                stacklevel=4,
            )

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
        """Become a new average of the live weights, whose count is `step`."""
        self.scan_live("reset the average", allow_lost=True)
        self.shadow.drop_lost()
        if self._target:
            self._target.prepare()
        self.shadow.restart()
        self.rule.set(step, reset_step=step)
        self.life.on_reset()
        self._holds_given_weights = False
        self._load_hooks.remove()
        self._follow_loads(self.shadow.rescan())
        if self._target:
            self._target.after_reset()
        if self.on_step_set:
            self.on_step_set(step)

    def reset_changed(self) -> list[str]:
        self.scan_live("reset averages", allow_lost=True)
        dropped = self.shadow.drop_lost()
        self.shadow.join(self.shadow.rescan())
        return dropped

    def finish_load(
        self, counters: Counters, is_from_elsewhere: bool = False, comes_last: bool = False
    ) -> None:
        """Call this once the shadow holds the loaded average. With `comes_last`, it is known that
        no load of the target follows."""
        self.rule.set(*counters)
        self._note_step_or_load()
        self._holds_given_weights = is_from_elsewhere
        if self._target:
            buffers_lag = self.rule.update_every > 1 and not self.rule.waiting
            self._target.after_average_loaded(
                self.life.follows_live, buffers_lag and not comes_last
            )
        if self.on_step_set:
            self.on_step_set(self.rule.step)

    # Reading

    def model_values(self, scan: Scan) -> dict[str, Tensor]:
        """Every tensor of the averaged model, under its first name."""
        values = swap.unswapped(scan, self)
        if not self.life.follows_live:
            applied = swap.applied_by(scan) is self
            for entry in self.shadow.tracked(scan):
                if not (applied and entry.is_buffer):
                    values[entry.name] = self.shadow.tensors[entry.name]
        return values

    def warn_if_not_begun(self) -> None:
        """For an export, which is meant to be the end of a run."""
        if self.rule.was_never_updated:
            warnings.warn(NEVER_UPDATED, stacklevel=4)
        elif self.rule.waiting:
            warnings.warn(
                f"The average is at step {self.rule.step} and begins at step "
                f"{self.rule.first_copy}, so this is a copy of the live weights.",
                stacklevel=4,
            )

    def warn_if_left_behind(self, scan: Scan) -> None:
        """For any other reader, which may well come before the first step: warn once if the
        weights have moved, and nothing has updated the average or is going to."""
        if self.is_attached or self._warned_of_no_update or not self.rule.was_never_updated:
            return
        is_fresh = self.life.phase in (Phase.FRESH, Phase.LENT)
        if not is_fresh or self.life.is_stored_in_target or swap.over(scan.modules):
            return
        for entry in self.shadow.tracked(scan):
            start = sharding.local(self.shadow.tensors[entry.name])
            if not entry.is_buffer and not tensors.has_values(start, sharding.local(entry.tensor)):
                self._warned_of_no_update = True
                warnings.warn(f"{entry.name} has changed. {NEVER_UPDATED}", stacklevel=4)
                return

    def swap_in(self, backup_device: torch.device | None) -> swap.Swap:
        scan = self.shadow.rescan()
        self.warn_if_left_behind(scan)
        values = self.model_values(scan)
        applied = swap.Swap(self, scan, values, self.shadow.tensors, backup_device)
        if self.optimizers:
            applied.afterwards.append(optimizer_modes.put_off(self.optimizers))
        return applied

    def finish_interrupted_swaps(self) -> None:
        for each in reversed(swap.over(m for part in self.shadow.parts for m in part.modules())):
            if each.is_ending:
                each.restore()

    def shards(self, scan: Scan) -> dict[str, Tensor]:
        """The average of each tracked tensor, under all its names."""
        shards = {name: each.average for each in self.shadow.lost for name in each.names}
        shards |= self.shadow.tensors
        if not self.life.follows_live:
            return shards
        self.warn_if_left_behind(scan)
        values = swap.unswapped(scan, None)
        for entry in self.shadow.tracked(scan):
            held = sharding.local(shards[entry.name])
            live = sharding.local(values[entry.name]).detach()
            if self.life.phase is Phase.WAITING:
                held.copy_(live)
            elif not tensors.has_values(held, live):
                # The first update starts from the copy made at construction. Reading must not
                # change that, or an evaluation would change the run.
                fresh = sharding.clone(values[entry.name], held.dtype, held.device)
                shards.update(dict.fromkeys(entry.names, fresh))
        return shards

    def whole(self, scan: Scan, keep: bool = True) -> dict[str, Any]:
        """Collective on the meshes. `shards` as whole host tensors, or as None without `keep`."""
        shards, found = self.shards(scan), dict[str, Any]()
        for record in (*self.shadow.records, *self.shadow.lost):
            tensor = sharding.gather(record.names[0], shards[record.names[0]])
            found.update(dict.fromkeys(record.names, tensor.to("cpu", copy=True) if keep else None))
        return found

    def state(self, scan: Scan, averages: Mapping[str, Tensor]) -> dict[str, Any]:
        """The stored form, around the result of `shards` or `whole`."""
        if self.shadow.lost:
            warnings.warn(
                f"{listing(self.shadow.lost.values(), 3)}, so this state will not load into the "
                "model as it is now. To give up those averages, call reset_changed().",
                stacklevel=3,
            )
        return stored_form.pack(averages, self.rule, self.shadow, scan, self.life.follows_live)

    # Loading

    def scan_to_load(self) -> Scan:
        scan = self.scan_live("load an average")
        if self._target:
            self._target.prepare()
        return scan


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
