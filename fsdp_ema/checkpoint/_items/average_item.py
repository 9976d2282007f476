"""An average as an item of a checkpoint."""

from collections.abc import Callable
from functools import partial

from ..._core.average import loading
from ..._core.average.average import Engine
from ..._core.average.stored_form import Meta
from ...errors import EMAError
from .capture import Capture
from .item import Item
from .plan import Plan

RESET_ADVICE = 'To start it from the loaded weights, pass missing_ema="reset".'


class AverageItem(Item):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def capture(self, key: str, capture: Capture) -> None:
        scan = capture.add_average((key,), self._engine)
        capture.describe_model(key, scan, frozenset(self._engine.shadow.tensors))

    def plan_load(self, key: str, plan: Plan) -> None:
        reader, engine = plan.reader, self._engine
        engine.scan_to_load()
        if engine.target:
            engine.target.just_loaded.clear()
        if f"{key}.meta" not in reader:
            if reader.has(key):
                raise EMAError(
                    f"{key!r} in {reader.path} is not the state of an EMA. Check the key; for "
                    "another library's average, use load_weights()."
                )
            if not plan.reset_missing:
                raise plan.lacks(f"the average {key!r}", RESET_ADVICE)
            step = engine.rule.step if reader.step is None else reader.step
            plan.last_steps.append(partial(engine.reset, step, from_loaded_target=True))
            return
        meta = Meta.from_json(plan.read(f"{key}.meta"))
        step, updates = (int(plan.read(f"{key}.{name}")) for name in ("step", "num_updates"))
        saved = reader.under(f"{key}.shadow")
        load = loading.Load(engine, saved, meta.counters(step, updates), meta, plan.reset_missing)
        buffers = {name for name, info in meta.by_name().items() if info.buffer}
        for name, tensor in load.into.items():
            plan.read_later(saved[name], tensor, is_buffer=name in buffers)
        for name, flat in reader.under(f"{key}.target").items():
            if engine.target and (entry := load.scan.by_name.get(name)):
                load.lagging[name] = reader.value(flat, entry.tensor)
        plan.claim(saved[name] for name in load.used if name in saved)
        plan.watch(f"{key}.shadow", loading.refuse_unused)
        # The average is read last, so that it wins over a target that is loaded too.
        fill = plan.read_apart(saved[name] for name in load.into)
        plan.last_steps.append(partial(self._run, key, load, fill, plan))

    def _run(self, key: str, load: loading.Load, fill: Callable[[], None], plan: Plan) -> None:
        target = self._engine.target
        if target:
            target.notice_loads()
        before = target.hashes(target.just_loaded) if target else {}
        load.run(fill)
        if target and target.hashes(before) != before:
            plan.differences.append(
                f"The loaded target differed from the loaded average {key!r}, which replaces it."
            )
