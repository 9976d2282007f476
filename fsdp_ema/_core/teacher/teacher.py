"""`target=`: a module that is kept equal to the averaged model, with no communication.

[Note: the target]
A target's parameters hold the average; a shadow beside them only adds precision. So weights that
anyone loads into the target become the average. We learn of a load in three ways:

- `load_state_dict` has a hook, which names the tensors.
- A fill in place, as by `dcp.load`, raises a parameter's version counter. That does not depend on
  the values, so all ranks come to the same verdict.
- A write through `.data` raises no counter. It is looked for only until the first step, when we
  would otherwise overwrite it with the model's weights, by a hash of what we last wrote.

A forward pass writes buffers, and is no load. So buffers are never stored in the target, and a
fill of them counts only together with a fill of parameters.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import EMAError
from ..model import swap
from ..model.load_hooks import LoadHooks
from ..model.pairs import Pair
from ..model.scan import Entry, Place, Scan
from ..shadow.shadow import Shadow
from ..torch import aliasing, comparing, dtensor, overwriting, tensors, version_counters
from ..torch.layouts import sharded_alike
from .copy_plan import TargetPlan
from .pairing import Paired, Pairing

_AVERAGE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TargetSettings(NamedTuple):
    pairing: Pairing
    stores_average: bool | None  # None is wherever that loses no precision
    is_loaded: bool  # the average starts from its weights, and not from the model's


class Target:
    """Making one checks the target, and changes nothing. `start` then takes it over."""

    def __init__(self, settings: TargetSettings, shadow: Shadow, model: Scan) -> None:
        self._pairing, self._stores_average, _ = settings
        self._shadow = shadow
        if not shadow.is_pipeline:
            self._pairing.require_matches(model)
        for copy, origin in self._pair(model).pairs:
            if copy.tensor.shape != origin.tensor.shape:
                raise EMAError(
                    f"The target has {copy.name} with shape {tuple(copy.tensor.shape)}, but the "
                    f"model's has {tuple(origin.tensor.shape)}. Give both the same sizes."
                )
        if self._stores_average is not False:
            shadow.find_homes = self._homes
            self._homes(model)
        self._plan: TargetPlan
        self._hooks: LoadHooks | None = None
        self._pairs: dict[Place, Pair] = {}  # by each place in the target
        self._loaded: set[Place] = set()  # since the last update
        self.just_loaded: set[Place] = set()  # the engine clears it where a load of its own begins
        self._hashes: dict[Place, _Hash] = {}  # of what we wrote, until the first step
        self._checked: set[Place] = set()
        self._frozen_written: dict[Place, object] = {}  # what the model's tensor was then
        self._lost_to_newer: str | None = None

    def start(self, is_loaded: bool, others: Iterable["Target"]) -> None:
        self._replan()
        for other in others:
            other.give_up(self._pairs)
        for pair in self._plan.pairs:
            for tensor in pair.copy.tensors:
                tensor.requires_grad_(False)
        if is_loaded:
            self._take(self._plan.pairs)
        self.write_all()

    def give_up(self, places: Collection[Place]) -> None:
        """If a newer average is going to write any of our tensors, keep ours in a shadow."""
        taken = [pair for place, pair in self._pairs.items() if place in places]
        if taken:
            self.notice_loads()
            self._lost_to_newer, self._pairs = taken[0].copy.name, {}
            self._shadow.leave_homes()

    # Planning

    def _pair(self, model: Scan) -> Paired:
        paired = self._pairing.find(model, self._shadow.wants)
        self._shadow.selection.reserved |= paired.reserved
        return paired

    def _homes(self, model: Scan) -> dict[Entry, Tensor]:
        """For each of the model's parameters, the tensor of the target that stores its average."""
        paired = self._pair(model)
        homes: dict[Entry, Tensor] = {}
        for copy, origin in paired.pairs:
            may_be_tracked = self._shadow.wants(origin) or self._shadow.selection.allows(origin)
            if may_be_tracked and not copy.is_buffer and self._can_store(copy, origin, paired.scan):
                _refuse_if_swapped([copy])
                homes.setdefault(origin, copy.tensor)
        return homes

    def _can_store(self, copy: Entry, origin: Entry, target: Scan) -> bool:
        shard = dtensor.local(copy.tensor)
        if self._stores_average is None:
            is_plain = not dtensor.is_encoded(shard) and not target.modes.may_rewrite(copy.owners)
            return is_plain and self._shadow.would_make(copy.tensor, origin)
        if not self._shadow.wants(origin):
            return True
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
        return True

    def _replan(self) -> None:
        model = self._shadow.rescan()
        paired = self._pair(model)
        for pair in paired.pairs:
            _follow_resized_buffer(pair)
        views = self._plan.views if self._pairs else {}
        self._plan = plan = TargetPlan(model, paired, self._shadow.tensors)
        self._pairs = {place: pair for pair in plan.pairs for place in pair.copy.places}
        for pair in plan.from_shadow.pairs:
            place = pair.copy.place
            if not pair.copy.is_buffer and place in views and views[place] != plan.views[place]:
                self._adopt(pair)  # the tensor was replaced, perhaps by one with other values
        self._shadow.set_mirrors(plan.mirrors())
        if self._hooks:
            self._hooks.remove()
        watched = [pair.copy for pair in plan.pairs] + [pair.origin for pair in plan.frozen]
        self._hooks = LoadHooks((each for entry in watched for each in entry.owners), self._on_load)

    def prepare(self) -> None:
        """Call this before the shadow is written. It refuses a target that no longer fits."""
        if self._lost_to_newer:
            raise EMAError(
                f"A newer EMA has taken over {self._lost_to_newer} of this EMA's target, and one "
                "tensor holds one average. Give each its own target; or drop this EMA, after "
                "remove() on the handle that attach() returned."
            )
        _refuse_if_swapped(pair.copy for pair in self._plan.pairs)
        self._plan.model.fsdp.reshard()
        self.notice_loads(by_hash=False)
        if self._plan.averages is not self._shadow.tensors or not self._plan.still_holds():
            self._replan()

    # Loads into the target

    def _on_load(self, module: nn.Module, places: list[Place]) -> None:
        if not swap.over([module]):  # or else the end of the swap will undo this load
            self._take([self._pairs[place] for place in places if place in self._pairs])

    def notice_loads(self, by_hash: bool = True, among: Iterable[Pair] | None = None) -> None:
        """Find the fills in place. Only the search `by_hash` makes the host wait."""
        plan = self._plan
        if self._lost_to_newer or swap.holds_any(pair.copy for pair in plan.parameters):
            return
        plan.scan.fsdp.reshard()
        filled = plan.filled(among)
        if by_hash:
            others = set(plan.parameters if among is None else among).difference(filled)
            # A zero bias may be the same in both sets of weights, so one change stands for all.
            filled = plan.parameters if self._any_has_another_hash(others) else filled
        if filled:
            self._take([*filled, *(pair for pair in plan.pairs if pair.copy.is_buffer)])

    def _any_has_another_hash(self, pairs: Iterable[Pair]) -> bool:
        for place, now in _hashes(p.copy for p in pairs if p.copy.place in self._hashes).items():
            if now.kind == self._hashes[place].kind and now != self._hashes[place]:
                return True
        return False

    def _take(self, pairs: Collection[Pair]) -> None:
        """Make what was loaded into these tensors the average."""
        self._shadow.finish()
        self._plan.note_versions(pairs)
        for pair in pairs:
            self._loaded.add(pair.copy.place)
            self.just_loaded.add(pair.copy.place)
            self._hashes.pop(pair.copy.place, None)
            if record := self._shadow.by_name.get(pair.origin.name):
                self._adopt(pair, exactly=record.follows_live)
                record.follows_live = False

    def _adopt(self, pair: Pair, exactly: bool = False) -> None:
        """Unless `exactly`, a value of the shadow that rounds to the target's keeps its precision.

        A resume depends on that, since it may load the target after the average.
        """
        average, copy = self._shadow.tensors[pair.origin.name], pair.copy.present
        if copy is None or aliasing.is_same(average, copy) or not sharded_alike(average, copy):
            return
        for ours, theirs in tensors.in_step(dtensor.local(average), dtensor.local(copy).detach()):
            theirs = theirs.to(ours.device)
            ours.copy_(theirs if exactly else torch.where(ours.to(theirs) == theirs, ours, theirs))

    @property
    def holds_loaded_average(self) -> bool:
        return any(pair.copy.place in self._loaded for pair in self._plan.tracked_from_live.pairs)

    def names_just_loaded(self) -> set[str]:
        """The model's names for them."""
        return {self._pairs[at].origin.name for at in self.just_loaded if at in self._pairs}

    def hashes(self, places: Collection[Place]) -> Mapping[Place, object]:
        """Of the averaged parameters among these, for telling whether a write changes them."""
        copies = (pair.copy for pair in self._plan.tracked_from_live.pairs)
        return _hashes(copy for copy in copies if copy.place in places)

    # Writing it between steps

    def rewriting(self) -> AbstractContextManager[None]:
        """Around any write to the target."""
        self._plan.scan.fsdp.reshard()
        return self._plan.scan.rewriting(self._plan.needing_care)

    def follow(self, origins: Iterable[Entry]) -> None:
        """The model's `origins` have new values. They go where nobody has loaded others."""
        pairs = [pair for entry in origins for pair in self._plan.by_origin.get(entry.place, ())]
        pairs = [pair for pair in pairs if self._follows_live(pair)]
        if not pairs or self._lost_to_newer or swap.holds_any(pair.copy for pair in pairs):
            return
        # A load comes module by module. All of the target is looked at for its first module only.
        places = {pair.copy.place for pair in pairs}
        self.notice_loads(among=pairs if places <= self._checked else None)
        self._checked = (self._checked if places <= self._checked else set(self._pairs)) - places
        self._write(filter(self._follows_live, pairs))

    def _follows_live(self, pair: Pair) -> bool:
        record = self._shadow.by_name.get(pair.origin.name)
        return record.follows_live if record else pair.copy.place not in self._loaded

    def write_all(self) -> None:
        """After the average was made, reset or loaded."""
        if self._plan.averages is not self._shadow.tensors:
            self._replan()
        self._hashes, self._checked = {}, set()
        tracked = self._shadow.tensors
        self._write(
            p for p in self._plan.pairs if p.origin.name in tracked or self._follows_live(p)
        )

    def _write(self, pairs: Iterable[Pair], values: Mapping[str, Tensor] | None = None) -> None:
        """Each tensor is looked up anew, since the model may be in the middle of a load."""
        pairs, copies = list(pairs), []
        with self.rewriting():
            for pair in pairs:
                copy, origin = pair
                follows = self._follows_live(pair)
                source = (
                    origin.present if follows else (values or self._shadow.tensors)[origin.name]
                )
                into = copy.present
                if source is not None and into is not None and sharded_alike(into, source):
                    copies.append((dtensor.local(into), dtensor.local(source)))
                    self._frozen_written[copy.place] = _state_of(pair)
            overwriting.overwrite_all(copies)
        self._hashes |= _hashes(p.copy for p in pairs if self._follows_live(p))

    def after_reset(self, keeps_just_loaded: bool) -> None:
        self._loaded &= self.just_loaded if keeps_just_loaded else set()

    def after_average_loaded(self, lagging: Mapping[str, Tensor] | None, kept: set[str]) -> None:
        """`kept` are the names that the target wins. For `lagging`, see `lagging()`."""
        if self._plan.averages is not self._shadow.tensors:
            self._replan()
        self._take([pair for pair in self._plan.pairs if pair.origin.name in kept])
        self._loaded -= {pair.copy.place for pair in self._plan.tracked_from_live.pairs}
        untracked = [pair for pair in self._plan.from_live.pairs if pair.origin.name not in kept]
        if lagging is None:
            self._loaded -= {pair.copy.place for pair in untracked}
        else:
            saved = [pair for pair in untracked if pair.origin.name in lagging]
            self._loaded |= {pair.copy.place for pair in saved}
            self._write(saved, lagging)

    def lagging(self) -> dict[str, Tensor]:
        """The tensors that are copied from the model at updates, by the model's names.

        If not every step is an update, they lag behind the model, and a resume needs them.
        """
        return {
            origin.name: copy.tensor
            for copy, origin in self._pairs.values()
            if origin.name not in self._shadow.tensors and copy.persistent
            if origin.present is not None and (origin.is_buffer or origin.requires_grad)
        }

    # Writing it at a step

    def end_of_start(self) -> None:
        """At the first step, which must not make the host wait."""
        for pair in self._plan.from_shadow.pairs:
            if pair.copy.place in self._hashes:
                self._adopt(pair)  # a write through .data
        self._hashes = {}

    def update(self, average: Callable[[], Collection[str]] | None) -> None:
        """`average` updates the shadow, which is the target's memory where it stores that. It
        returns the names that it has copied into the target. With None, the average is live."""
        with self._plan.scan.rewriting(self._plan.needing_care):  # `prepare` has resharded it
            copied = average() if average else ()
            if self._plan.averages is not self._shadow.tensors:
                self._replan()
            plan = self._plan
            self._shadow.finish()
            plan.from_shadow.run(but_for=copied) if average else plan.tracked_from_live.run()
            plan.from_live.run()
            if plan.is_new or self._loaded:
                self._write_changed_frozen()
        plan.note_update()
        self._loaded = set()

    def _write_changed_frozen(self) -> None:
        """One that was loaded into the target stays, until the model's changes at a later step."""
        for pair in self._plan.frozen:
            copy, origin = pair
            has_changed = self._frozen_written.get(copy.place) != _state_of(pair)
            if has_changed and copy.place not in self._loaded:
                overwriting.overwrite(dtensor.local(copy.tensor), dtensor.local(origin.tensor))
            self._frozen_written[copy.place] = _state_of(pair)


def _state_of(pair: Pair) -> object:
    """It changes when the model's tensor is replaced or written."""
    tensor = pair.origin.tensor
    return aliasing.key_of(tensor), version_counters.versions(
        version_counters.with_versions(tensor)
    )


class _Hash(NamedTuple):
    kind: object  # hashes of different kinds say nothing of each other
    digest: int


def _hashes(entries: Iterable[Entry]) -> dict[Place, _Hash]:
    """Of the plain parameters among `entries`."""
    present = ((entry.place, entry.present) for entry in entries if not entry.is_buffer)
    shards = {
        at: dtensor.local(t) for at, t in present if t is not None and not dtensor.is_encoded(t)
    }
    digests = comparing.fingerprints(list(shards.values()))
    return {
        place: _Hash((shard.dtype, shard.device, shard.shape), digest)
        for (place, shard), digest in zip(shards.items(), digests, strict=True)
    }


def _refuse_if_swapped(copies: Iterable[Entry]) -> None:
    if swap.holds_any(copy for copy in copies if not copy.is_buffer):
        raise EMAError(
            "Cannot use the target while another average is applied to it. Leave that "
            "apply_to_model(), or call restore(), first."
        )


def _follow_resized_buffer(pair: Pair) -> None:
    if pair.copy.is_buffer and pair.copy.tensor.shape != pair.origin.tensor.shape:
        old = pair.copy.tensor
        resized = dtensor.clone(pair.origin.tensor, old.dtype, old.device)
        for table, key in pair.copy.slots:
            table[key] = resized
