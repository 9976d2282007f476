"""One average: what `EMA`, `PostHocEMA`, the hooks, checkpoints and trainers work with.

The engine holds four parts together. The `StepRule` counts steps and turns each into a decay. The
`Shadow` holds the averaged tensors. The `LifeCycle` says whether those are the average yet, or the
live model still is. The optional `Target` is a second module that is kept equal to the average.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from .._base import sharding, tensors
from .._model import filters, swap
from .._model.copying import sharded_alike
from .._model.load_hooks import Load, LoadHooks
from .._model.scan import Entry, Model, Place, Scan, parts_of
from ..errors import EMAError, listing, warn
from ..schedules import Schedule
from . import notices, optimizer_modes, stored_form
from .life_cycle import LifeCycle, Phase
from .notices import Notices
from .shadow import Shadow
from .step_rule import Counters, StepRule
from .target import Target, TargetSettings


class Engine:
    """Nothing here communicates, except `whole`."""

    def __init__(self, rule: StepRule, shadow: Shadow, target: TargetSettings | None) -> None:
        self.rule = rule
        self.shadow = shadow
        self.life = LifeCycle(is_stored_in_target=bool(target and target.stores_average))
        self.optimizers: list[object] = []  # those that it is attached to, and their proxies
        # Told the step at which a reset or a load has put the average, which may be an earlier one.
        self.on_step_set: Callable[[int], None] | None = None
        self._notices = Notices()
        # Untracked tensors that a search has fitted to this average. They last until it moves.
        self.refitted: dict[str, Tensor] = {}

        scan = self.scan_live("create an EMA")
        self._target = Target(target.pairing, shadow, self.life, scan) if target else None
        # A pipeline stage may lack what a glob is for. The first collective call checks those.
        if not shadow.is_pipeline:
            tracks_any = any(map(shadow.selection.picks, scan.entries))
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        if target and self._target:
            scan = shadow.rescan()  # now the shadow knows which tensors the target stores
            shadow.join(scan, copy_into_target=False)
            self._target.start(target.keeps_its_weights)
        else:
            shadow.join(scan)
        self._follow_loads(scan)
        if target and target.keeps_its_weights:
            self._note_step_or_load()

    @property
    def is_attached(self) -> bool:
        return bool(self.optimizers)

    def scan_live(self, action: str, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, for an `action` that needs its training weights in place."""
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.shadow.rescan(allow_lost)

    # The starting point
    #
    # People make the EMA first, and load pretrained weights afterwards. An average that kept its
    # copy from construction would then mix in the random initialisation for thousands of steps. So
    # until the first step, a hook copies each load of the model into the shadow.

    def _follow_loads(self, scan: Scan) -> None:
        tracked = self.shadow.tracked(scan)
        self._tracked_at: dict[Place, Entry] = {}
        modules: list[nn.Module] = []
        for entry in tracked:
            self._tracked_at.update(dict.fromkeys(entry.places, entry))
            modules += entry.owners
        self._load_hooks = LoadHooks(modules, self._start_from_loaded)

    def _start_from_loaded(self, load: Load) -> None:
        if swap.over([load.module]):
            return  # the swap's end will undo this load
        self.life.on_model_loaded()
        if self.life.phase is not Phase.FRESH:
            return
        for place in load.places:
            entry = self._tracked_at.get(place)
            if entry is None or self.shadow.is_in_target(entry):
                continue
            average = self.shadow.tensors.get(entry.name)
            live = entry.present
            if average is not None and live is not None and sharded_alike(average, live):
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

    def take_starting_buffers(self) -> None:
        for entry in self._tracked_at.values():
            if entry.is_buffer and entry.name in self.shadow.tensors:
                sharding.local(self.shadow.tensors[entry.name]).copy_(sharding.local(entry.tensor))

    def take_starting_point(self, joining: bool = True) -> None:
        """Copy the live weights, which the first optimizer step is about to change."""
        if joining:
            self._restart()
        elif not self._target:
            self.shadow.copy_live(self.shadow.rescan())
        self.life.on_starting_point_taken()

    # Refusals

    def is_for(self, model: Model) -> bool:
        return list(map(id, parts_of(model))) == list(map(id, self.shadow.parts))

    def require_own(self, model: Model | None) -> None:
        if model is not None and not self.is_for(model):
            raise ValueError(
                f"This {type(model).__name__} is not the model that the EMA was made for. Leave "
                "the argument out; to fill another module, use copy_to()."
            )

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
            is_capturing = getattr(
                torch.get_device_module(kind), "is_current_stream_capturing", None
            )
            if is_capturing and is_capturing():
                raise EMAError(
                    f"Cannot {action} while a CUDA graph is being captured: a replay would repeat "
                    "this step's decay, and count no step. Leave the EMA unattached, and call "
                    "update() after each replay."
                )

    # Moving

    def advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        """Take in the next step, or the caller's `step`."""
        self.require_ready("update the average")
        step = self.rule.next_step(step)
        if step == self.rule.step:
            return
        # This is None if the step leaves the shadow alone: before `start_step`, between the steps
        # that `update_every` picks, and between windows.
        decay = self.rule.decay_for(step, decay)

        # Before `start_step` the average is the live model, and so moves with every step.
        average_moves = decay is not None or self.rule.waiting
        # The target stands still when its average does. The first step writes it in any case.
        target = self._target if average_moves or not self.life.has_started else None
        touches_tensors = decay is not None or target is not None
        with record_function("fsdp_ema.update") if touches_tensors else nullcontext():
            # All that can refuse the step comes before anything is written or counted.
            if target:
                target.prepare()
            if self.life.phase is Phase.OUTDATED:
                self._restart()  # a step late, but with no trace of the earlier weights
            if target:
                if not self.life.has_started and target.warm_started:
                    self._notices.holds_given_weights = True
                target.before_step()
            if average_moves:
                self._notices.warn_if_given_weights_are_replaced(decay)

            if decay is not None:
                self.shadow.average(decay, step, step // self.rule.update_every, overlap)
                self.refitted = {}
            self.rule.move(step, decay)
            self._note_step_or_load()
            if target:
                target.refresh(self.life.follows_live, untracked_too=average_moves)
        if self._target:
            self._target.awaits_first_step = False

    def reset(self, step: int) -> None:
        """Become a new average of the live weights, whose count is `step`."""
        self.scan_live("reset the average", allow_lost=True)
        self.shadow.drop_lost()
        if self._target:
            self._target.prepare()
        self.shadow.restart()
        self.rule.set(Counters(step, reset_step=step, start_share=1.0))
        self.rule.schedule = self.rule.default or self.rule.schedule
        self.refitted = {}
        self.life.on_reset()
        self._notices.holds_given_weights = False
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
        self,
        counters: Counters,
        schedule: Schedule | None = None,
        is_from_elsewhere: bool = False,
        comes_last: bool = False,
    ) -> None:
        """Call this once the shadow holds the loaded average.

        Args:
            counters: Those of the loaded average.
            schedule: The one to go on with. None keeps the present one.
            is_from_elsewhere: The weights are another library's, or a user's.
            comes_last: It is known that no load of the target follows.
        """
        self.rule.set(counters)
        self.rule.schedule = schedule or self.rule.schedule
        self.refitted = {}
        self._note_step_or_load()
        self._notices.holds_given_weights = is_from_elsewhere
        if self._target:
            buffers_lag = self.rule.update_every > 1 and not self.rule.waiting
            self._target.after_average_loaded(
                self.life.follows_live, buffers_lag and not comes_last
            )
        if self.on_step_set:
            self.on_step_set(self.rule.step)

    def refit(self, values: Mapping[str, Tensor]) -> None:
        """Make `values`, which were fitted to the average inside a swap, a part of it."""
        self.shadow.finish()
        for name, value in values.items():
            if name in self.shadow.tensors:
                sharding.local(self.shadow.tensors[name]).copy_(sharding.local(value))
            else:
                self.refitted[name] = value

    # Reading

    def model_values(self, scan: Scan) -> dict[str, Tensor]:
        """Every tensor of the averaged model, under its first name."""
        if swap.applied_by(scan) is self:
            # Inside our own swap, the user may have refitted a tensor, such as a statistic.
            return {entry.name: entry.tensor for entry in scan.entries}
        values = swap.unswapped(scan)
        if not self.life.follows_live:
            for entry in self.shadow.tracked(scan):
                values[entry.name] = self.shadow.tensors[entry.name]
        return values | {name: value for name, value in self.refitted.items() if name in values}

    def warn_if_mostly_the_start(self) -> None:
        notices.warn_if_mostly_the_start(self.rule)

    def warn_if_left_behind(self, scan: Scan) -> None:
        """Warn if the weights have moved, and nothing has updated the average or is going to."""
        if self.is_attached or not self.rule.was_never_updated:
            return
        is_fresh = self.life.phase in (Phase.FRESH, Phase.LENT, Phase.FIRST_STEP)
        if is_fresh and not self.life.is_stored_in_target and not swap.over(scan.modules):
            self._notices.warn_if_weights_moved(self.shadow, scan)

    def swap_in(self, backup_device: torch.device | None) -> swap.Swap:
        scan = self.shadow.rescan()
        self.warn_if_left_behind(scan)
        values = self.model_values(scan)
        applied = swap.Swap(self, scan, values, self.shadow.tensors, backup_device)
        if self.optimizers:
            applied.afterwards.append(optimizer_modes.put_off(self.optimizers))
        return applied

    def finish_interrupted_swaps(self) -> None:
        modules = [module for part in self.shadow.parts for module in part.modules()]
        for each in reversed(swap.over(modules)):
            if each.is_ending:
                each.restore()

    def shards(self, scan: Scan) -> dict[str, Tensor]:
        """The average of each tracked tensor, under all its names."""
        shards = {}
        for lost in self.shadow.lost:  # the model no longer has these, but they stay readable
            shards.update(dict.fromkeys(lost.names, lost.average))
        shards |= self.shadow.tensors
        if not self.life.follows_live:
            return shards

        # The average is the live model for now, and the shadow may not hold those values.
        self.warn_if_left_behind(scan)
        live_values = swap.unswapped(scan)
        for entry in self.shadow.tracked(scan):
            held = sharding.local(shards[entry.name])
            live = sharding.local(live_values[entry.name]).detach()
            if self.life.phase is Phase.WAITING:
                held.copy_(live)  # harmless, since `start_step` will overwrite it
            elif not tensors.has_values(held, live):
                # The first update starts from the copy made at construction. Reading must not
                # change that, or an evaluation would change the run.
                copy = sharding.clone(live_values[entry.name], held.dtype, held.device)
                shards.update(dict.fromkeys(entry.names, copy))
        return shards

    def whole(self, scan: Scan, keep: bool = True) -> dict[str, Any]:
        """Collective on the meshes. `shards` as whole CPU tensors, or as None without `keep`."""
        shards = self.shards(scan)
        gathered: dict[str, Tensor | None] = {}
        for record in (*self.shadow.records, *self.shadow.lost):
            name = record.names[0]
            tensor = sharding.gather(name, shards[name])
            on_cpu = tensor.to("cpu", copy=True) if keep else None
            gathered.update(dict.fromkeys(record.names, on_cpu))
        return gathered

    def state(self, scan: Scan, averages: Mapping[str, Tensor]) -> dict[str, Any]:
        """The stored form, around the result of `shards` or `whole`."""
        if self.shadow.lost:
            warn(
                f"{listing(self.shadow.lost.values(), 3)}, so this state will not load into the "
                "model as it is now. To give up those averages, call reset_changed()."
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
