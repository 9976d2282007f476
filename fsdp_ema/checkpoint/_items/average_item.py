"""An average as an item of a checkpoint.

Under the item's key, a checkpoint has the average's stored form: `shadow`, `step`, `num_updates`,
`meta`, and sometimes `target`.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..._core.average import loading
from ..._core.average.average import Average
from ..._core.average.stored_form import Meta
from ...errors import EMAError
from .capture import Capture
from .item import Item
from .plan import LoadPlan

RESET_ADVICE = 'To start it from the loaded weights, pass missing_ema="reset".'


class AverageItem(Item):
    """Saves and loads one `Average`."""

    def __init__(self, average: Average) -> None:
        self._average = average

    def capture(self, key: str, capture: Capture) -> None:
        scan = capture.add_average((key,), self._average)
        capture.describe_model(key, scan, frozenset(self._average.tensors))

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Plan to load the average under `key`, or to reset it if the checkpoint has none."""
        self._average.begin_checkpoint_load()
        if f"{key}.meta" in plan.reader:
            self._plan_saved_average(key, plan)
        else:
            self._plan_missing_average(key, plan)

    def _plan_missing_average(self, key: str, plan: LoadPlan) -> None:
        """Plan to start the average from the loaded weights, or raise if that was not asked for."""
        reader = plan.reader
        if reader.has(key):
            raise EMAError(
                f"{key!r} in {reader.path} is not the state of an EMA. Check the key; for "
                "another library's average, use load_weights()."
            )
        if not plan.reset_missing:
            raise plan.missing_error(f"the average {key!r}", RESET_ADVICE)
        step = reader.step
        if step is None:  # another tool's checkpoint has no step
            step = self._average.counters.step
        plan.last_steps.append(partial(self._average.reset, step, from_loaded_teacher=True))

    def _plan_saved_average(self, key: str, plan: LoadPlan) -> None:
        """Check the saved average against the model, and plan to read it into the shadow."""
        reader = plan.reader
        meta = Meta.from_json(plan.read(f"{key}.meta"))
        step = int(plan.read(f"{key}.step"))
        num_updates = int(plan.read(f"{key}.num_updates"))
        shadow_keys = reader.under(f"{key}.shadow")  # the flat key of each tensor, by its name
        load = loading.AverageLoad(
            self._average, shadow_keys, meta.counters(step, num_updates), meta, plan.reset_missing
        )
        buffer_names = {name for name, info in meta.by_name().items() if info.buffer}
        for name, tensor in load.destinations.items():
            plan.read_later(shadow_keys[name], tensor, is_buffer=name in buffer_names)

        # `target` has those of the teacher's tensors that are not averaged, and lag the model.
        target_keys = reader.under(f"{key}.target")

        def read_teacher_tensor(name: str, like: Tensor) -> Tensor:
            return reader.value(target_keys[name], like)

        load.read_lagging(target_keys, read_teacher_tensor)

        plan.mark_used(shadow_keys[name] for name in load.used if name in shadow_keys)
        plan.report_unused_keys(f"{key}.shadow", refuse=loading.refuse_unused)
        # The average is read last, so that it wins over a teacher that is loaded too.
        fill = plan.fill_separately(shadow_keys[name] for name in load.destinations)
        plan.last_steps.append(partial(self._run_load, key, load, fill, plan))

    def _run_load(
        self, key: str, load: loading.AverageLoad, fill: Callable[[], None], plan: LoadPlan
    ) -> None:
        """Load the average, and note it if that changes a teacher which was just loaded."""
        teacher_differed = load.run_over_loaded_teacher(fill)
        if teacher_differed:
            plan.differences.append(
                f"The loaded target differed from the loaded average {key!r}, which replaces it."
            )
