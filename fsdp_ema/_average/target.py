"""`target=`: a module that is kept equal to the averaged model, with no communication.

Each of its tensors gets its values in one of four ways:

- With `store_in_target`, its shard is the average itself, and there is nothing to copy.
- Otherwise the average is copied from the shadow, whenever that moves.
- Buffers, and parameters that are trained but not averaged, are copied from the model then too.
- Frozen parameters are copied only when they may have changed.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import internals, memory, sharding, tensors
from .._model import swap
from .._model.copying import Pair, sharded_alike
from .._model.load_hooks import Load, LoadHooks
from .._model.scan import Entry, Place, Scan
from ..errors import EMAError, listing, warn
from .life_cycle import LifeCycle, Phase
from .pairing import Paired, Pairing
from .shadow import Shadow
from .target_plan import TargetPlan

_AVERAGE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TargetSettings(NamedTuple):
    pairing: Pairing
    stores_average: bool
    keeps_its_weights: bool  # the average starts from them, and not from the model's


class Target:
    """Making one checks the target. `start` then writes it for the first time."""

    def __init__(self, pairing: Pairing, shadow: Shadow, life: LifeCycle, model: Scan) -> None:
        self._pairing, self._shadow, self._life = pairing, shadow, life
        self.stores_average = life.is_stored_in_target
        if not shadow.is_pipeline:
            pairing.require_matches(model)
        self._first = self._pair(model)
        for copy, origin in self._first.pairs:
            if copy.tensor.shape != origin.tensor.shape:
                raise EMAError(
                    f"The target has {copy.name} with shape {tuple(copy.tensor.shape)}, but the "
                    f"model's has {tuple(origin.tensor.shape)}. Give both the same sizes."
                )
        if self.stores_average:
            shadow.find_homes = self._homes
            self._homes(model)
        self._hooked: set[int] = set()
        self._hooks: list[LoadHooks] = []
        # For each frozen tensor of the target: what it and its origin were when it was written.
        self._frozen_written: dict[Place, object] = {}
        self._frozen_are_due = True
        self.awaits_first_step = True  # since the average was made, reset or loaded
        self._forget_loads()

    def start(self, keeps_its_weights: bool) -> None:
        for pair in self._first.pairs:
            for tensor in pair.copy.tensors:
                tensor.requires_grad_(False)
        del self._first
        self._replan()
        if keeps_its_weights:
            self._start_from_target()
        else:
            self.refresh(from_live=True)

    def _start_from_target(self) -> None:
        copies = self._plan.from_shadow
        internals.foreach_copy(copies.sources, copies.destinations)
        self._note_differences(self._plan.frozen)

    # Planning

    def _pair(self, model: Scan) -> Paired:
        paired = self._pairing.find(model, self._shadow.wants)
        self._shadow.selection.reserved |= paired.reserved
        return paired

    def _homes(self, model: Scan) -> dict[Entry, Tensor]:
        """For `store_in_target`: the target's tensor for each of the model's that it can hold."""
        paired = self._pair(model)
        _refuse_if_swapped(paired.pairs)
        homes: dict[Entry, Tensor] = {}
        for copy, origin in paired.pairs:
            if origin.name in self._shadow.tensors or self._shadow.selection.allows(origin):
                if self._shadow.wants(origin):
                    self._require_fit_to_store(copy)
                if sharded_alike(copy.tensor, origin.tensor):
                    homes.setdefault(origin, copy.tensor)
        return homes

    def _require_fit_to_store(self, copy: Entry) -> None:
        shard = sharding.local(copy.tensor)
        if not (shard.dtype in _AVERAGE_DTYPES or shard.is_complex()):
            raise EMAError(
                f"The target's {copy.name} is {shard.dtype}, which cannot hold an average. Leave "
                "store_in_target out."
            )
        for argument in ("device", "dtype"):
            asked, found = getattr(self._shadow, argument), getattr(shard, argument)
            if asked is not None and asked != found:
                raise ValueError(
                    f"{argument}={asked} does not go with store_in_target=True: the average is the "
                    f"target, whose {copy.name} has {found}. Leave {argument} out."
                )

    def _replan(self) -> None:
        model = self._shadow.rescan()
        paired = self._pair(model)
        for pair in paired.pairs:
            _follow_resized_buffer(pair)
        if self.stores_average:
            self._shadow.rescan()  # a buffer that was resized just now is a new home
        self._plan = TargetPlan(model, paired, self._shadow.tensors)
        self._frozen_are_due = True
        self._by_copy = {place: pair for pair in paired.pairs for place in pair.copy.places}
        self._by_origin: dict[Place, list[Pair]] = {}
        for pair in paired.pairs:
            for place in pair.origin.places:
                self._by_origin.setdefault(place, []).append(pair)
        self._hook(paired.pairs)

    def _hook(self, pairs: list[Pair]) -> None:
        in_model = [module for pair in pairs for module in pair.origin.owners]
        in_target = [module for pair in pairs for module in pair.copy.owners]
        hooked = set(map(id, in_model + in_target))
        if hooked != self._hooked:
            for hooks in self._hooks:
                hooks.remove()
            self._hooked = hooked
            self._hooks = [
                LoadHooks(in_model, self._on_model_loaded, self._on_model_state_dict),
                LoadHooks(in_target, self._on_target_loaded, self._on_target_state_dict),
            ]

    def prepare(self) -> None:
        """Call this before the shadow is written. It refuses a target that no longer fits."""
        plan = self._plan
        _refuse_if_swapped(plan.pairs)
        plan.scan.fsdp.reshard()
        plan.model.fsdp.reshard()
        if plan.averages is not self._shadow.tensors or not plan.still_holds():
            self._replan()
        if self.stores_average:
            self._plan.prepare_to_write()

    # Writing

    def refresh(self, from_live: bool, untracked_too: bool = True) -> None:
        """Make the target the averaged model, or with `from_live` the live one."""
        self._shadow.finish()
        if self._plan.averages is not self._shadow.tensors:
            self._replan()
        plan = self._plan
        plan.prepare_to_write()
        (plan.tracked_from_live if from_live else plan.from_shadow).run()
        if untracked_too:
            plan.from_live.run()
            if self._frozen_are_due:
                self._write_changed_frozen()

    def _write_changed_frozen(self) -> None:
        self._frozen_are_due = False
        for copy, origin in self._plan.frozen:
            if copy.place in self._loaded:
                self._frozen_are_due = True  # the model's own load may be yet to come
                continue
            versions = internals.versions([origin.tensor, sharding.local(origin.tensor)])
            state = memory.key_of(copy.tensor), memory.key_of(origin.tensor), versions
            if self._frozen_written.get(copy.place) != state:
                tensors.overwrite(sharding.local(copy.tensor), sharding.local(origin.tensor))
                self._frozen_written[copy.place] = state

    def _distrust_frozen(self) -> None:
        self._frozen_written = {}
        self._frozen_are_due = True

    # Loads
    #
    # A resume loads the model, the target and the average in any order, so no single load can tell
    # whether the target's loaded weights are about to be lost. Each load only notes what differs.
    # The next update, or load of the average, warns if something still does.

    def _forget_loads(self) -> None:
        # The target's `state_dict()` was taken, so `dcp.load` may have filled it without a word.
        self._is_lent = False
        self._loaded: set[Place] = set()
        self._differing: dict[Place, Pair] = {}  # loaded, with other values than it is to have
        self._deferred: dict[Place, Pair] = {}  # the model's loaded values have not reached it

    @property
    def warm_started(self) -> set[str]:
        """The names in the model whose average was loaded into the target."""
        pairs = (self._by_copy.get(place) for place in self._loaded)
        return {pair.origin.name for pair in pairs if pair in self._plan.stored and pair}

    def _on_model_state_dict(self, keep_vars: bool) -> None:
        if not keep_vars:  # a write into detached shards would bump no version that we see
            self._distrust_frozen()

    def _on_target_state_dict(self, keep_vars: bool) -> None:
        self._is_lent = True

    def _on_target_loaded(self, load: Load) -> None:
        pairs = [self._by_copy[place] for place in load.places if place in self._by_copy]
        for pair in pairs:
            self._loaded.add(pair.copy.place)
            self._deferred.pop(pair.copy.place, None)
            if self._frozen_written.pop(pair.copy.place, None):
                self._frozen_are_due = True
        self._note_differences(pairs)

    def _on_model_loaded(self, load: Load) -> None:
        """Between a start or a resume and the next step, the model's new weights have to be in the
        target for its first forward pass. Otherwise they come with the next update."""
        self._distrust_frozen()
        if not self.awaits_first_step or swap.over([load.module]):
            return
        self._plan.scan.fsdp.reshard()
        tracked_follow_live = self._life.phase is not Phase.RUNNING
        may_hold_a_load = self._is_lent and load.was_in_place
        for pair in (each for place in load.places for each in self._by_origin.get(place, ())):
            if pair.origin.name in self._shadow.tensors and not tracked_follow_live:
                continue
            is_lent_average = pair in self._plan.stored and self._life.is_lent
            if pair.copy.place in self._loaded:
                self._note_differences([pair], from_live=self._life.phase is Phase.FRESH)
            elif may_hold_a_load or is_lent_average:
                self._deferred[pair.copy.place] = pair
            else:
                self._write_one(pair)

    def _write_one(self, pair: Pair) -> None:
        copy, origin = pair.copy.present, pair.origin.present
        if copy is not None and origin is not None and sharded_alike(copy, origin):
            swap.write(self._plan.scan, [(copy, origin)])

    def _note_differences(self, pairs: Iterable[Pair], from_live: bool = False) -> None:
        """Compare loaded tensors of the target with what the next write would put there."""
        self._shadow.finish()
        self._plan.model.fsdp.reshard()
        for pair in list(pairs):
            copy, wanted = pair.copy.present, pair.origin.present
            average = self._shadow.tensors.get(pair.origin.name)
            follows_each_step = average is None and (
                pair.copy.is_buffer or pair.origin.requires_grad
            )
            if average is not None and not from_live:
                wanted = average
            self._differing.pop(pair.copy.place, None)
            if copy is None or wanted is None or pair in self._plan.stored or follows_each_step:
                continue
            if sharding.is_encoded(copy) or not sharded_alike(copy, wanted):
                continue
            if not tensors.has_values(sharding.local(copy), sharding.local(wanted)):
                self._differing[pair.copy.place] = pair

    def check_if_lent(self) -> None:
        """Before the first step, find what `dcp.load(target.state_dict())` has filled in."""
        if self._is_lent and self._life.phase in (Phase.FRESH, Phase.LENT):
            self._plan.scan.fsdp.reshard()
            known = self._loaded | self._deferred.keys()
            self._note_differences(p for p in self._plan.pairs if p.copy.place not in known)
            self._is_lent = False

    def before_step(self) -> None:
        """Say what has become of the loads since the last step, and forget them."""
        self.check_if_lent()
        self._warn_of_dropped_weights()
        if late := [pair for pair in self._deferred.values() if not pair.copy.is_buffer]:
            warn(
                f"The model was loaded while a state_dict() of the target or the EMA was out, and "
                f"neither was loaded then. So the target's {listing(p.copy.name for p in late)} "
                "had the earlier weights for one step. Call reset() after such a load."
            )
            for pair in late:
                self._write_one(pair)
        self._forget_loads()

    def after_average_loaded(self, from_live: bool, buffers_lag: bool) -> None:
        """With `buffers_lag`, `dcp.load` may have filled the target's buffers with values that are
        older than the model's by right, since they move only with the average."""
        self.prepare()
        tracked = self._plan.tracked_from_live.pairs
        places = {pair.copy.place for pair in tracked}
        self._note_differences(pair for at, pair in self._differing.items() if at in places)
        self._warn_of_dropped_weights(places)
        self._loaded -= places
        self._deferred = {}
        self._distrust_frozen()
        has_own_buffers = bool(self._loaded) or (buffers_lag and self._is_lent)
        self.refresh(from_live, untracked_too=not has_own_buffers)
        self._write_changed_frozen()
        self.awaits_first_step = True

    def after_reset(self) -> None:
        self._distrust_frozen()
        self._warn_of_dropped_weights()
        self._forget_loads()
        self.refresh(from_live=True)
        self.awaits_first_step = True

    def _warn_of_dropped_weights(self, only: Container[Place] | None = None) -> None:
        places = [place for place in self._differing if only is None or place in only]
        names = [self._differing.pop(place).copy.name for place in places]
        if names:
            warn(
                f"The weights that were loaded into the target's {listing(names)} are being "
                "overwritten. To make them the average, call load_weights(target.state_dict()) "
                "after that load, or pass store_in_target=True. A frozen tensor has an average "
                'only with include="*".'
            )


def _refuse_if_swapped(pairs: list[Pair]) -> None:
    if swap.holds_any(pair.copy for pair in pairs if not pair.copy.is_buffer):
        raise EMAError(
            "Cannot use the target while another average is applied to it. Leave that "
            "apply_to_model(), or call restore(), first."
        )


def _follow_resized_buffer(pair: Pair) -> None:
    if pair.copy.is_buffer and pair.copy.tensor.shape != pair.origin.tensor.shape:
        old = pair.copy.tensor
        resized = sharding.clone(pair.origin.tensor, old.dtype, old.device)
        for table, key in pair.copy.slots:
            table[key] = resized
