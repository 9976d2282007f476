"""An average as a value of a checkpoint."""

from functools import partial

from ..._average import loading, planning, stored_form
from ..._average.engine import Engine
from ...errors import EMAError
from .._read.plan import Plan
from .._write.capture import Capture
from .item import Item

RESET_ADVICE = 'To start it from the loaded weights, pass missing_ema="reset".'


class AverageItem(Item):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def capture(self, key: str, capture: Capture) -> None:
        scan = capture.add_average((key,), self._engine)
        capture.describe_model(key, scan, frozenset(self._engine.shadow.tensors))

    def plan_load(self, key: str, plan: Plan) -> None:
        reader, engine = plan.reader, self._engine
        if f"{key}.meta" not in reader:
            engine.scan_to_load()
            if reader.has(key):
                raise EMAError(
                    f"{key!r} in {reader.path} is not the state of an EMA. Check the key; for "
                    "another library's average, use load_weights()."
                )
            if not plan.reset_missing:
                raise plan.lacks(f"the average {key!r}", RESET_ADVICE)
            step = engine.rule.step if reader.step is None else reader.step
            plan.last_steps.append(partial(engine.reset, step))
            return
        meta = stored_form.Meta.from_json(plan.read(f"{key}.meta"))
        step, updates = (int(plan.read(f"{key}.{name}")) for name in ("step", "num_updates"))
        saved = reader.under(f"{key}.shadow")
        match = planning.plan_load(engine, saved, meta, plan.reset_missing)
        buffers = {name for name, info in meta.by_name().items() if info.buffer}
        for name, tensor in match.into.items():
            plan.read_later(saved[name], tensor, is_buffer=name in buffers)
        plan.claim(saved[name] for name in match.used if name in saved)
        plan.watch(f"{key}.shadow", loading.refuse_unused)
        counters = meta.counters(step, updates)
        schedule = engine.rule.schedule_after(meta.settings["schedule"])
        plan.steps.insert(0, engine.life.on_state_dict_taken)
        plan.last_steps += (
            match.finish,
            partial(engine.finish_load, counters, schedule, comes_last=True),
        )
