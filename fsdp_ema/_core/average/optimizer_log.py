"""Which optimizers write an average's tracked weights, and how often each has done so."""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from ..shadow.record import ShadowRecord
from ..shadow.shadow import Shadow
from ..torch import aliasing


class OptimizerKey(NamedTuple):
    """What an optimizer is to an average. One that is made anew for each step keeps its key."""

    kind: type
    first_tracked_name: str


class _KnownOptimizer(NamedTuple):
    size: tuple[int, int]  # it changes when the optimizer gains parameters
    key: OptimizerKey | None


class OptimizerLog:
    """Counts the steps of each optimizer since the average's own last step.

    Every optimizer step of the process comes here. So an optimizer's parameters are looked at only
    once, and again when it has gained parameters or a tracked tensor has changed.
    """

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._steps: Counter[OptimizerKey] = Counter()
        # The two tables below are for these records of the shadow, and their live tensors.
        self._records: list[ShadowRecord] = []
        self._live_tensors: list[tuple[int, int]] = []
        self._known: WeakKeyDictionary[Optimizer, _KnownOptimizer] = WeakKeyDictionary()
        self._record_by_tensor_id: dict[int, ShadowRecord] = {}

    def key_of(self, optimizer: Optimizer) -> OptimizerKey | None:
        """Return the optimizer's key, or None if it holds no tracked tensor."""
        if self._records is not self._shadow.records:
            self._follow_new_scan()
        groups = optimizer.param_groups
        size = len(groups), len(groups[-1]["params"]) if groups else 0
        known = self._known.get(optimizer)
        if known is None or known.size != size:
            known = self._known[optimizer] = _KnownOptimizer(size, self._find_key(optimizer))
        return known.key

    def _follow_new_scan(self) -> None:
        """Forget what is known of the optimizers, if a tracked tensor was added or replaced."""
        self._records, self._record_by_tensor_id = self._shadow.records, {}
        live_tensors = [(record.live_id, id(record.slots[0][0])) for record in self._records]
        if live_tensors != self._live_tensors:
            self._live_tensors = live_tensors
            self._known.clear()

    def _find_key(self, optimizer: Optimizer) -> OptimizerKey | None:
        record = self._first_tracked(optimizer)
        if record is None:  # perhaps the model has got new tensors since they were listed
            self._list_tensors()
            record = self._first_tracked(optimizer)
        return OptimizerKey(type(optimizer), record.names[0]) if record else None

    def _list_tensors(self) -> None:
        """Note the tensors of the last scan, and those that the modules hold now."""
        by_id = {}
        for record in self._shadow.records:
            by_id[record.live_id] = record
            for table, key in record.slots:
                by_id[id(table.get(key))] = record
        self._record_by_tensor_id = by_id

    def _first_tracked(self, optimizer: Optimizer) -> ShadowRecord | None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                record = self._record_by_tensor_id.get(id(parameter))
                if record and _is_live_tensor(parameter, record):
                    return record
        return None

    def steps_of(self, key: OptimizerKey) -> int:
        return self._steps.get(key, 0)

    def total_steps(self) -> int | None:
        """Return the number of real steps, or None if no optimizer has even tried one."""
        return self._steps.total() if self._steps else None

    def count_step(self, key: OptimizerKey) -> None:
        self._steps[key] = self.steps_of(key) + 1

    def take_step_back(self, key: OptimizerKey) -> None:
        self._steps[key] -= 1

    def forget_steps(self) -> None:
        self._steps.clear()


def _is_live_tensor(parameter: Tensor, record: ShadowRecord) -> bool:
    """Rule out an unrelated tensor that has got the `id` of a dead one."""
    is_in_the_model = any(table.get(key) is parameter for table, key in record.slots)
    # While FSDP2 has a module unsharded, the module holds other tensors than the optimizer does.
    return is_in_the_model or aliasing.view_of(parameter) == record.view
