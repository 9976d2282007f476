"""The average as a callback for Lightning, under either of its two package names."""

import inspect
import warnings
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import arguments, collective, sharding
from ..attachment import Handle
from ..checkpoint.loading import Plan
from ..checkpoint.reader import Reader
from ..checkpoint.saving import Capture
from ..clock import Clock
from ..ema import EMA
from ..schedules import Schedule
from . import missing_extra

__all__ = ["EMACallback"]

# Each package takes only subclasses of its own Callback.
_BASES = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise missing_extra("lightning")

_OLDER_KEY = "ema_shadow_params"


class EMACallback(*_BASES):  # type: ignore[misc]
    """Keeps an `EMA` of the module, and stores it in the trainer's checkpoints.

    Args:
        decay: A number, or a schedule.
        validate: Whether validation, test and predict see the average.
        **ema_options: Keywords of `EMA`.

    Attributes:
        ema: The average. It is None until the trainer has set up the module.
    """

    def __init__(
        self, decay: float | Schedule = 0.9999, *, validate: bool = True, **ema_options: Any
    ) -> None:
        super().__init__()
        self._options = {"decay": decay, **ema_options}
        inspect.signature(EMA).bind(None, **self._options)
        Clock.checked(decay, ema_options.get("start_step", 0), ema_options.get("update_every", 1))
        self._validate = arguments.choice("validate", validate, True, False)
        self.ema: EMA | None = None
        self._handle: Handle | None = None
        self._suffix = ""
        self._restored = self._swapped = False
        self._shadowed_save: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        siblings = [each for each in trainer.callbacks if isinstance(each, EMACallback)]
        if sum(each._validate for each in siblings) > 1:
            raise ValueError(
                "Validation can see one average only. Pass validate=False to the other "
                "EMACallbacks."
            )
        self._suffix = f"_{index}" if (index := siblings.index(self)) else ""
        self._restored = False
        if any(getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks):
            warnings.warn(
                "With save_weights_only=True, Lightning leaves the average out of checkpoints. "
                "Turn it off, or call export() on the callback's ema.",
                stacklevel=2,
            )

    def _average(self, pl_module: Any) -> EMA:
        """Made on first use, which is after `configure_model` has sharded the module."""
        if self.ema is None or self.ema._model is not pl_module:
            self.ema = EMA(pl_module, **self._options)
        return self.ema

    def _ready(self, trainer: Any, pl_module: Any) -> EMA:
        ema = self._average(pl_module)
        if trainer.ckpt_path and not self._restored:
            warnings.warn(
                f"{trainer.ckpt_path} holds no average, so it starts from the loaded weights.",
                stacklevel=2,
            )
            ema.reset(trainer.global_step)
            self._restored = True
        return ema

    # Training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._average(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ema = self._ready(trainer, pl_module)
        shadow = ema._shadow
        averaged = {id(e.tensor) for e in shadow.scan().entries if shadow.selection.allows(e)}
        # A discriminator's steps are not those of the generator's average.
        relevant = [
            optimizer
            for optimizer in trainer.optimizers
            if any(id(p) in averaged for group in optimizer.param_groups for p in group["params"])
        ]
        self._handle = ema.attach(*(relevant or trainer.optimizers))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        metrics = self._average(pl_module).metrics()
        pl_module.log_dict({k.replace("/", f"{self._suffix}/"): v for k, v in metrics.items()})

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._swap_out(trainer, pl_module)
        self.on_train_end(trainer, pl_module)

    # Evaluation

    def _swap_in(self, trainer: Any, pl_module: Any) -> None:
        ema = self._ready(trainer, pl_module)
        if not self._validate:
            return
        ema.apply_shadow()
        save = trainer.save_checkpoint

        def save_the_live_weights(*args: Any, **kwargs: Any) -> None:
            ema.restore()
            try:
                save(*args, **kwargs)
            finally:
                ema.apply_shadow()

        # Lightning reads the weights and the optimizers before it calls any hook.
        self._swapped, self._shadowed_save = True, vars(trainer).get("save_checkpoint")
        trainer.save_checkpoint = save_the_live_weights

    def _swap_out(self, trainer: Any, pl_module: Any) -> None:
        if self._swapped and self.ema:
            del trainer.save_checkpoint
            if self._shadowed_save:
                trainer.save_checkpoint = self._shadowed_save
            self._swapped, self._shadowed_save = False, None
            self.ema.restore()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._swap_in(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._swap_out(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Checkpoints

    @property
    def _key(self) -> str:
        return f"fsdp_ema{self._suffix}"

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        capture = Capture()
        collective.together(
            lambda: capture.add(self._key, self._average(pl_module)), "save the average"
        )
        capture.agree()
        state = capture.state[self._key]
        if getattr(trainer.strategy, "_save_distributed_checkpoint", False):
            # Only this part goes through DCP. The rest is pickled by rank 0.
            checkpoint["state_dict"][self._key] = state
            return
        whole = {}
        for identity, shard in {id(shard): shard for shard in state["shadow"].values()}.items():
            gathered = sharding.gather(shard)
            whole[identity] = gathered.to("cpu", copy=True) if trainer.is_global_zero else None
        shadow = {name: whole[id(shard)] for name, shard in state["shadow"].items()}
        checkpoint[self._key] = {**state, "shadow": shadow}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        ema, doing = self._average(pl_module), f"load the average from {trainer.ckpt_path}"
        places = [checkpoint, *checkpoint.get("callbacks", {}).values()]
        older = [p[_OLDER_KEY] for p in places if isinstance(p, Mapping) and p.get(_OLDER_KEY)]
        if self._key in checkpoint:
            collective.together(lambda: ema._load_state(checkpoint[self._key], lenient=True), doing)
        elif older:
            step = checkpoint["global_step"]
            if step < ema._clock.start_step:
                ema.reset(step)
            else:
                collective.together(lambda: ema.load_weights(older[0], step=step), doing)
        elif not self._load_shards(ema, Path(trainer.ckpt_path), doing):
            return
        self._restored = True

    def _load_shards(self, ema: EMA, path: Path, doing: str) -> bool:
        if not path.is_dir():
            return False
        reader, key = collective.together(lambda: Reader(path), doing), f"state_dict.{self._key}"
        if not reader.under(key):
            return False
        plan = Plan(reader, reset_missing=True)
        collective.together(lambda: plan.add_average(key, ema), doing)
        plan.run()
        return True
