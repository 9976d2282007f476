"""`target=`: keeping a second module equal to the average.

If weights are loaded into that module, the average takes them over. See [Note: the teacher].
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
from ..model.scan import Entry, Scan, SlotId
from ..shadow.shadow import Shadow
from ..torch import aliasing, dtensor, overwriting, tensors, version_counters
from ..torch.layouts import sharded_alike
from .copy_plan import CopyPlan
from .load_detection import LoadDetector, fingerprint_parameters
from .pairing import Paired, Pairing
from .store_in_target import can_store


class TeacherSettings(NamedTuple):
    pairing: Pairing
    stores_average: bool | None  # None is wherever that loses no precision
    is_loaded: bool  # the average starts from its weights, and not from the model's


class Teacher:
    """Keeps the module that was given as `target=` equal to the averaged model.

    The constructor checks the module and changes nothing. `start` then takes it over.
    """

    def __init__(self, settings: TeacherSettings, shadow: Shadow, model: Scan) -> None:
        self._pairing, self._stores_average, _ = settings
        self._shadow = shadow
        if not shadow.is_pipeline:
            self._pairing.require_matches(model)
        for copy, original in self._pair(model).pairs:
            if copy.tensor.shape != original.tensor.shape:
                raise EMAError(
                    f"The target has {copy.name} with shape {tuple(copy.tensor.shape)}, but the "
                    f"model's has {tuple(original.tensor.shape)}. Give both the same sizes."
                )
        if self._stores_average is not False:
            shadow.teacher_storage = self._find_storage
            self._find_storage(model)
        self._plan: CopyPlan
        self._hooks: LoadHooks | None = None
        self._pairs: dict[SlotId, Pair] = {}  # by each slot in the teacher
        self._loaded: set[SlotId] = set()  # since the last update
        self.just_loaded: set[SlotId] = set()  # since a load of the average began
        self._detector = LoadDetector()
        self._checked: set[SlotId] = set()
        self._frozen_written: dict[SlotId, object] = {}  # what the model's tensor was then
        self._taken_by_newer: str | None = None

    def start(self, is_loaded: bool, others: Iterable["Teacher"]) -> None:
        self._replan()
        for other in others:
            other.give_up(self._pairs)
        for pair in self._plan.pairs:
            for tensor in pair.copy.tensors:
                tensor.requires_grad_(False)
        if is_loaded:
            self._take(self._plan.pairs)
        self.write_all()

    def give_up(self, slot_ids: Collection[SlotId]) -> None:
        """If a newer average is going to write any of our tensors, keep ours in a shadow."""
        taken = [pair for slot_id, pair in self._pairs.items() if slot_id in slot_ids]
        if taken:
            self.notice_loads()
            self._taken_by_newer, self._pairs = taken[0].copy.name, {}
            self._shadow.move_out_of_teacher()

    # Planning

    def _pair(self, model: Scan) -> Paired:
        paired = self._pairing.find(model, self._shadow.wants)
        self._shadow.selection.reserved |= paired.reserved
        return paired

    def _find_storage(self, model: Scan) -> dict[Entry, Tensor]:
        """For each of the model's parameters, the tensor of the teacher that stores its average."""
        paired = self._pair(model)
        storage: dict[Entry, Tensor] = {}
        for pair in paired.pairs:
            copy, original = pair
            may_be_tracked = self._shadow.wants(original) or self._shadow.selection.allows(original)
            if not may_be_tracked or copy.is_buffer:
                continue
            if can_store(pair, paired.scan, self._shadow, self._stores_average):
                _refuse_if_swapped([copy])
                storage.setdefault(original, copy.tensor)
        return storage

    def _replan(self) -> None:
        model = self._shadow.rescan()
        paired = self._pair(model)
        for pair in paired.pairs:
            _follow_resized_buffer(pair)
        views = self._plan.views if self._pairs else {}
        self._plan = plan = CopyPlan(model, paired, self._shadow.tensors)
        self._pairs = {slot_id: pair for pair in plan.pairs for slot_id in pair.copy.slot_ids}
        for pair in plan.from_shadow.pairs:
            slot_id = pair.copy.slot_id
            if (
                not pair.copy.is_buffer
                and slot_id in views
                and views[slot_id] != plan.views[slot_id]
            ):
                self._adopt(pair)  # the tensor was replaced, perhaps by one with other values
        self._shadow.set_teacher_copies(plan.teacher_copies())
        if self._hooks:
            self._hooks.remove()
        watched = [pair.copy for pair in plan.pairs] + [pair.original for pair in plan.frozen]
        self._hooks = LoadHooks((each for entry in watched for each in entry.owners), self._on_load)

    def prepare(self) -> None:
        """Call this before the shadow is written. It refuses a teacher that no longer fits."""
        if self._taken_by_newer:
            raise EMAError(
                f"A newer EMA has taken over {self._taken_by_newer} of this EMA's target, and one "
                "tensor holds one average. Give each its own target; or drop this EMA, after "
                "remove() on the handle that attach() returned."
            )
        _refuse_if_swapped(pair.copy for pair in self._plan.pairs)
        self._plan.model.fsdp.reshard()
        self.notice_loads(by_fingerprint=False)
        if self._plan.shadow_tensors is not self._shadow.tensors or not self._plan.still_holds():
            self._replan()

    # Loads into the teacher

    def _on_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        if not swap.over([module]):  # or else the end of the swap will undo this load
            self._take([self._pairs[slot_id] for slot_id in slot_ids if slot_id in self._pairs])

    def notice_loads(
        self, by_fingerprint: bool = True, among: Iterable[Pair] | None = None
    ) -> None:
        """Make whatever was filled into the teacher in place the average."""
        plan = self._plan
        if self._taken_by_newer or swap.holds_any(pair.copy for pair in plan.parameters):
            return
        plan.scan.fsdp.reshard()
        if loaded := self._detector.find_loaded(plan, by_fingerprint, among):
            self._take(loaded)

    def _take(self, pairs: Collection[Pair]) -> None:
        """Make what was loaded into these tensors the average."""
        self._shadow.finish()
        self._plan.note_versions(pairs)
        for pair in pairs:
            self._loaded.add(pair.copy.slot_id)
            self.just_loaded.add(pair.copy.slot_id)
            self._detector.forget(pair.copy)
            if record := self._shadow.by_name.get(pair.original.name):
                self._adopt(pair, exactly=record.follows_live)
                record.follows_live = False

    def _adopt(self, pair: Pair, exactly: bool = False) -> None:
        """Unless `exactly`, a value of the shadow that rounds to the teacher's keeps its precision.

        A resume depends on that, since it may load the teacher after the average.
        """
        shadow_tensor, copy = self._shadow.tensors[pair.original.name], pair.copy.present
        if (
            copy is None
            or aliasing.is_same(shadow_tensor, copy)
            or not sharded_alike(shadow_tensor, copy)
        ):
            return
        for ours, theirs in tensors.zip_segments(
            dtensor.local(shadow_tensor), dtensor.local(copy).detach()
        ):
            theirs = theirs.to(ours.device)
            ours.copy_(theirs if exactly else torch.where(ours.to(theirs) == theirs, ours, theirs))

    @property
    def holds_loaded_average(self) -> bool:
        return any(pair.copy.slot_id in self._loaded for pair in self._plan.tracked_from_live.pairs)

    def names_just_loaded(self) -> set[str]:
        """Return the model's names of the teacher tensors that the current load wrote."""
        return {self._pairs[at].original.name for at in self.just_loaded if at in self._pairs}

    def fingerprints(self, slot_ids: Collection[SlotId]) -> Mapping[SlotId, object]:
        """Of the averaged parameters among these, for telling whether a write changes them."""
        copies = (pair.copy for pair in self._plan.tracked_from_live.pairs)
        return fingerprint_parameters(copy for copy in copies if copy.slot_id in slot_ids)

    # Writing it between steps

    def rewriting(self) -> AbstractContextManager[None]:
        """Around any write to the teacher."""
        self._plan.scan.fsdp.reshard()
        return self._plan.scan.rewriting(self._plan.needing_care)

    def follow(self, originals: Iterable[Entry]) -> None:
        """The model's `originals` have new values. They go where nobody has loaded others."""
        pairs = [
            pair for entry in originals for pair in self._plan.by_original.get(entry.slot_id, ())
        ]
        pairs = [pair for pair in pairs if self._follows_live(pair)]
        if not pairs or self._taken_by_newer or swap.holds_any(pair.copy for pair in pairs):
            return
        # A load comes module by module. All of the teacher is looked at for its first module only.
        slot_ids = {pair.copy.slot_id for pair in pairs}
        were_checked = slot_ids <= self._checked
        self.notice_loads(among=pairs if were_checked else None)
        if not were_checked:
            self._checked = set(self._pairs)
        self._checked -= slot_ids
        self._write(filter(self._follows_live, pairs))

    def _follows_live(self, pair: Pair) -> bool:
        record = self._shadow.by_name.get(pair.original.name)
        return record.follows_live if record else pair.copy.slot_id not in self._loaded

    def write_all(self) -> None:
        """After the average was made, reset or loaded."""
        if self._plan.shadow_tensors is not self._shadow.tensors:
            self._replan()
        self._detector.forget_all()
        self._checked = set()
        tracked = self._shadow.tensors
        self._write(
            p for p in self._plan.pairs if p.original.name in tracked or self._follows_live(p)
        )

    def _write(self, pairs: Iterable[Pair], values: Mapping[str, Tensor] | None = None) -> None:
        """Each tensor is looked up anew, since the model may be in the middle of a load."""
        pairs, copies = list(pairs), []
        with self.rewriting():
            for pair in pairs:
                copy, original = pair
                follows = self._follows_live(pair)
                source = (
                    original.present if follows else (values or self._shadow.tensors)[original.name]
                )
                into = copy.present
                if source is not None and into is not None and sharded_alike(into, source):
                    copies.append((dtensor.local(into), dtensor.local(source)))
                    self._frozen_written[copy.slot_id] = _state_of(pair)
            overwriting.overwrite_all(copies)
        self._detector.remember(p.copy for p in pairs if self._follows_live(p))

    def after_reset(self, keeps_just_loaded: bool) -> None:
        self._loaded &= self.just_loaded if keeps_just_loaded else set()

    def after_average_loaded(self, lagging: Mapping[str, Tensor] | None, kept: set[str]) -> None:
        """`kept` are the names that the teacher wins. For `lagging`, see `lagging()`."""
        if self._plan.shadow_tensors is not self._shadow.tensors:
            self._replan()
        self._take([pair for pair in self._plan.pairs if pair.original.name in kept])
        self._loaded -= {pair.copy.slot_id for pair in self._plan.tracked_from_live.pairs}
        untracked = [pair for pair in self._plan.from_live.pairs if pair.original.name not in kept]
        if lagging is None:
            self._loaded -= {pair.copy.slot_id for pair in untracked}
        else:
            saved = [pair for pair in untracked if pair.original.name in lagging]
            self._loaded |= {pair.copy.slot_id for pair in saved}
            self._write(saved, lagging)

    def lagging(self) -> dict[str, Tensor]:
        """The tensors that are copied from the model at updates, by the model's names.

        If not every step is an update, they lag behind the model, and a resume needs them.
        """
        return {
            original.name: copy.tensor
            for copy, original in self._pairs.values()
            if original.name not in self._shadow.tensors and copy.persistent
            if original.present is not None and (original.is_buffer or original.requires_grad)
        }

    # Writing it at a step

    def end_of_start(self) -> None:
        """At the first step, which must not make the host wait."""
        for pair in self._plan.from_shadow.pairs:
            if self._detector.remembers(pair.copy):
                self._adopt(pair)  # a write through .data
        self._detector.forget_all()

    def update(self, update_shadow: Callable[[], Collection[str]] | None) -> None:
        """Run `update_shadow`, and copy its result into the teacher.

        `update_shadow` returns the names that it has copied into the teacher by itself. It is None
        before `start_step`, when the average is the live model.
        """
        with self._plan.scan.rewriting(self._plan.needing_care):  # `prepare` has resharded it
            copied = update_shadow() if update_shadow else ()
            if self._plan.shadow_tensors is not self._shadow.tensors:
                self._replan()
            plan = self._plan
            self._shadow.finish()
            if update_shadow:
                plan.from_shadow.run(but_for=copied)
            else:
                plan.tracked_from_live.run()
            plan.from_live.run()
            if plan.is_new or self._loaded:
                self._write_changed_frozen()
        plan.note_update()
        self._loaded = set()

    def _write_changed_frozen(self) -> None:
        """One that was loaded into the teacher stays, until the model's changes at a later step."""
        for pair in self._plan.frozen:
            copy, original = pair
            has_changed = self._frozen_written.get(copy.slot_id) != _state_of(pair)
            if has_changed and copy.slot_id not in self._loaded:
                overwriting.overwrite(dtensor.local(copy.tensor), dtensor.local(original.tensor))
            self._frozen_written[copy.slot_id] = _state_of(pair)


def _state_of(pair: Pair) -> object:
    """It changes when the model's tensor is replaced or written."""
    tensor = pair.original.tensor
    return aliasing.key_of(tensor), version_counters.versions(
        version_counters.with_versions(tensor)
    )


def _refuse_if_swapped(copies: Iterable[Entry]) -> None:
    if swap.holds_any(copy for copy in copies if not copy.is_buffer):
        raise EMAError(
            "Cannot use the target while another average is applied to it. Leave that "
            "apply_to_model(), or call restore(), first."
        )


def _follow_resized_buffer(pair: Pair) -> None:
    if pair.copy.is_buffer and pair.copy.tensor.shape != pair.original.tensor.shape:
        old = pair.copy.tensor
        resized = dtensor.clone(pair.original.tensor, old.dtype, old.device)
        for table, key in pair.copy.slots:
            table[key] = resized
