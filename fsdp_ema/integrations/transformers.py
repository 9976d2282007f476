"""The average inside the `Trainer` of transformers."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import checkpoint
from .._average.engine import engine_of
from .._average.optimizer_hooks import Handle
from .._model.scan import unwrap
from ..config import parse
from ..ema import EMA
from ..errors import EMAError
from . import missing_extra

if not (find_spec("transformers") and find_spec("accelerate")):
    raise missing_extra("transformers")

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

__all__ = ["EMATrainer", "EMATrainerMixin"]

_FOLDER = "ema"


class _TrainingHooks(TrainerCallback):
    """`on_train_begin` is the first moment at which the model is both sharded and loaded."""

    def __init__(self, begin: Callable[[], None], end: Callable[[], None]) -> None:
        self._begin, self._end = begin, end

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end()


class EMATrainerMixin:
    """Goes before any `Trainer` subclass. Evaluation uses the average, and checkpoints carry it.

    Args:
        ema: Settings as `EMA.from_config` takes them. None or False turns the average off. With
            `validation: false`, evaluation uses the live weights.
        *args: The trainer's own.
        **kwargs: The trainer's own.

    Attributes:
        ema: The average. It is None until training begins.

    Raises:
        ValueError: `ema` has an unknown key or a bad value.
        EMAError: The trainer uses DeepSpeed.
    """

    def __init__(self, *args: Any, ema: Any = True, **kwargs: Any):
        self._ema_options = parse(ema)
        self.ema: EMA | None = None
        self._ema_handle: Handle | None = None
        self._ema_resumes_from: str | None = None
        self._ema_applied = False
        self._ema_health: dict[str, float] = {}
        super().__init__(*args, **kwargs)
        if self._ema_options is None:
            return
        if self._trainer.is_deepspeed_enabled:
            raise EMAError("The average does not work under DeepSpeed. Use FSDP2 or DDP.")
        hooks = _TrainingHooks(self._begin_averaging, self._stop_averaging)
        self._trainer.callback_handler.callbacks.insert(0, hooks)

    @property
    def _trainer(self) -> Any:
        return self

    @property
    def _base(self) -> Any:
        return super()

    def _begin_averaging(self) -> None:
        self._stop_averaging()  # the last train() may have ended in an exception
        model = unwrap(self._trainer.model)
        if self.ema is None or not engine_of(self.ema).is_for(model):
            self.ema = EMA.from_config(model, self._ema_options)
        assert self.ema
        folder, self._ema_resumes_from = self._ema_resumes_from, None
        if folder:
            self._load_average(self.ema, folder)
        self._ema_handle = self.ema.attach(self._trainer.optimizer)

    def _stop_averaging(self) -> None:
        if self._ema_handle:
            self._ema_handle.remove()
        self._ema_handle = None

    def _load_average(self, ema: EMA, folder: str) -> None:
        if path := checkpoint.latest(Path(folder, _FOLDER)):
            checkpoint.load({"ema": ema}, path, missing_ema="reset")
        else:
            warnings.warn(
                f"{folder} holds no average, so it starts from the loaded weights.", stacklevel=2
            )
            ema.reset(self._trainer.state.global_step)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._base._load_optimizer_and_scheduler(checkpoint)
        self._ema_resumes_from = checkpoint

    def _load_best_model(self) -> None:
        self._base._load_best_model()
        if self.ema:
            self._load_average(self.ema, self._trainer.state.best_model_checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        with self._showing_average(False):
            if self.ema:
                # First, so that a checkpoint which the trainer finishes always has its average.
                step = self._trainer.state.global_step
                folder = Path(
                    self._trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"
                )
                checkpoint.save({"ema": self.ema}, folder / _FOLDER, step=step)
            self._base._save_checkpoint(model, trial, *args, **kwargs)

    @contextmanager
    def _showing_average(self, wanted: bool) -> Iterator[None]:
        ema = self.ema
        if ema is None or self._ema_applied == wanted or (wanted and not ema.validation):
            yield
            return
        enter, leave = (
            (ema.apply_shadow, ema.restore) if wanted else (ema.restore, ema.apply_shadow)
        )
        enter()
        self._ema_applied = wanted
        try:
            yield
        finally:
            leave()
            self._ema_applied = not wanted

    # A subclass may evaluate without the loop, or run the loop by itself.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average. It also logs `ema.health()`."""
        # Measured here, where all ranks are. A subclass may log on one only.
        self._ema_health = self.ema.health() if self.ema else {}
        with self._showing_average(True):
            return self._base.evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average."""
        with self._showing_average(True):
            return self._base.predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average."""
        with self._showing_average(True):
            return self._base.evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """As the trainer's own, with the average's figures added."""
        if self.ema and "loss" in logs:
            logs.update(self.ema.metrics())
        if self._ema_health and any(key.endswith("_runtime") for key in logs):
            logs.update(self._ema_health)
            self._ema_health = {}
        self._base.log(logs, *args, **kwargs)


class EMATrainer(EMATrainerMixin, Trainer):
    """A `Trainer` that keeps an average of the weights. See `EMATrainerMixin`."""
