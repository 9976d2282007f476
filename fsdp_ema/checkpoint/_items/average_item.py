"""An average as an item of a checkpoint."""

from collections.abc import Callable
from functools import partial

from ..._core.average import loading
from ..._core.average.average import Average
from ..._core.average.stored_form import Meta
from ...errors import EMAError
from .capture import Capture
from .item import Item
from .plan import LoadPlan

RESET_ADVICE = 'To start it from the loaded weights, pass missing_ema="reset".'


class AverageItem(Item):
    def __init__(self, average: Average) -> None:
        self._average = average

    def capture(self, key: str, capture: Capture) -> None:
        scan = capture.add_average((key,), self._average)
        capture.describe_model(key, scan, frozenset(self._average.tensors))

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        reader, average = plan.reader, self._average
        average.begin_checkpoint_load()
        if f"{key}.meta" not in reader:
            if reader.has(key):
                raise EMAError(
                    f"{key!r} in {reader.path} is not the state of an EMA. Check the key; for "
                    "another library's average, use load_weights()."
                )
            if not plan.reset_missing:
                raise plan.lacks(f"the average {key!r}", RESET_ADVICE)
            step = average.counters.step if reader.step is None else reader.step
            plan.last_steps.append(partial(average.reset, step, from_loaded_teacher=True))
            return
        meta = Meta.from_json(plan.read(f"{key}.meta"))
        step, updates = (int(plan.read(f"{key}.{name}")) for name in ("step", "num_updates"))
        saved = reader.under(f"{key}.shadow")
        load = loading.AverageLoad(
            average, saved, meta.counters(step, updates), meta, plan.reset_missing
        )
        buffers = {name for name, info in meta.by_name().items() if info.buffer}
        for name, tensor in load.into.items():
            plan.read_later(saved[name], tensor, is_buffer=name in buffers)
        lagging = reader.under(f"{key}.target")
        load.read_lagging(lagging, lambda name, like: reader.value(lagging[name], like))
        plan.claim(saved[name] for name in load.used if name in saved)
        plan.watch(f"{key}.shadow", loading.refuse_unused)
        # The average is read last, so that it wins over a teacher that is loaded too.
        fill = plan.read_apart(saved[name] for name in load.into)
        plan.last_steps.append(partial(self._run, key, load, fill, plan))

    def _run(
        self, key: str, load: loading.AverageLoad, fill: Callable[[], None], plan: LoadPlan
    ) -> None:
        if load.run_over_loaded_teacher(fill):
            plan.differences.append(
                f"The loaded target differed from the loaded average {key!r}, which replaces it."
            )
