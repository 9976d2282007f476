"""`OptimizerLog`: which optimizers write an average's tracked weights, and how often they have."""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from ..shadow.record import ShadowRecord
from ..shadow.shadow import Shadow
from ..torch import aliasing


class OptimizerKey(NamedTuple):
    """An optimizer's identity in the log: its class, and the first tracked tensor that it holds.

    The key does not depend on the object, so an optimizer that is made anew for each step keeps it.
    """

    optimizer_class: type
    first_tracked_name: str


class _CachedKey(NamedTuple):
    """The result of the last search of an optimizer's parameters.

    Attributes:
        size: The number of parameter groups, and the number of parameters in the last group. It
            changes when the optimizer gains parameters.
        key: The optimizer's key, or None if it held no tracked tensor.
    """

    size: tuple[int, int]
    key: OptimizerKey | None


class OptimizerLog:
    """Counts the steps of each optimizer since the average's last step.

    See [Note: the global hook] for who counts, and why.

    Every optimizer step of the process may call `key_of`, so the keys are cached. An optimizer's
    parameters are searched once, and again only when it has gained parameters or a tracked tensor
    has changed.
    """

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._steps: Counter[OptimizerKey] = Counter()
        # The records of the shadow that the two caches below were made for.
        self._records: list[ShadowRecord] = []
        # For each of those records: the id of its live tensor, and of the table that holds it.
        self._live_ids: list[tuple[int, int]] = []
        self._cached_keys: WeakKeyDictionary[Optimizer, _CachedKey] = WeakKeyDictionary()
        self._record_by_tensor_id: dict[int, ShadowRecord] = {}

    # Finding an optimizer's key

    def key_of(self, optimizer: Optimizer) -> OptimizerKey | None:
        """Return the optimizer's key, or None if the optimizer holds no tracked tensor."""
        if self._records is not self._shadow.records:
            self._follow_new_records()

        groups = optimizer.param_groups
        last_group_size = len(groups[-1]["params"]) if groups else 0
        size = (len(groups), last_group_size)
        cached = self._cached_keys.get(optimizer)
        if cached is None or cached.size != size:
            cached = _CachedKey(size, self._find_key(optimizer))
            self._cached_keys[optimizer] = cached
        return cached.key

    def _follow_new_records(self) -> None:
        """Take the records of a new scan. Drop the cached keys if the tracked tensors differ."""
        self._records = self._shadow.records
        self._record_by_tensor_id = {}
        live_ids = []
        for record in self._records:
            table, _ = record.slots[0]
            live_ids.append((record.live_id, id(table)))
        if live_ids != self._live_ids:
            self._live_ids = live_ids
            self._cached_keys.clear()

    def _find_key(self, optimizer: Optimizer) -> OptimizerKey | None:
        """Search the optimizer's parameters for a tracked tensor, and return the key or None."""
        record = self._first_tracked_record(optimizer)
        if record is None:
            # The index may be empty, or the model may have got new tensors since it was made.
            self._index_live_tensors()
            record = self._first_tracked_record(optimizer)
        if record is None:
            return None
        return OptimizerKey(type(optimizer), record.names[0])

    def _index_live_tensors(self) -> None:
        """Index the records by the tensors of the last scan, and by those in the modules now."""
        record_by_tensor_id = {}
        for record in self._shadow.records:
            record_by_tensor_id[record.live_id] = record
            for table, key in record.slots:
                record_by_tensor_id[id(table.get(key))] = record
        self._record_by_tensor_id = record_by_tensor_id

    def _first_tracked_record(self, optimizer: Optimizer) -> ShadowRecord | None:
        """Return the record of the optimizer's first parameter that is in the index, or None."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                record = self._record_by_tensor_id.get(id(parameter))
                if record and _is_live_tensor_of(parameter, record):
                    return record
        return None

    # Counting

    def steps_of(self, key: OptimizerKey) -> int:
        return self._steps.get(key, 0)

    def total_steps(self) -> int | None:
        """Return the number of steps of all optimizers, or None if none has even tried a step.

        The result is 0 if every step was taken back.
        """
        return self._steps.total() if self._steps else None

    def count_step(self, key: OptimizerKey) -> None:
        self._steps[key] = self.steps_of(key) + 1

    def take_step_back(self, key: OptimizerKey) -> None:
        """Undo `count_step`, for a step that `GradScaler` has skipped."""
        self._steps[key] -= 1

    def forget_steps(self) -> None:
        self._steps.clear()


def _is_live_tensor_of(parameter: Tensor, record: ShadowRecord) -> bool:
    """Return whether `parameter` really is the live tensor of `record`.

    An equal `id` is not enough, since an unrelated tensor may get the `id` of a tensor that was
    freed.
    """
    if any(table.get(key) is parameter for table, key in record.slots):
        return True
    # While FSDP2 has a module unsharded, the module holds other tensors than the optimizer does.
    # The optimizer's tensor is then recognized by its memory.
    return aliasing.view_of(parameter) == record.view
