"""The average inside the `Trainer` of transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from .. import checkpoint
from .._average.engine import engine_of
from .._average.optimizer_hooks import Handle
from .._model.scan import unwrap
from ..checkpoint._read.reader import Reader
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from . import _reference, missing_extra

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
        reference_ema: Settings of the same kind, for a trainer of TRL. Its reference model, or
            under LoRA its reference adapter, is then an average of the policy.
        *args: The trainer's own.
        **kwargs: The trainer's own.

    Attributes:
        ema: The average. It is None until training begins.
        reference_ema: The reference's average. It too is None until then.

    Raises:
        ValueError: A config has an unknown key or a bad value, or the trainer has no reference
            that `reference_ema` could move.
        EMAError: The trainer uses DeepSpeed.
    """

    def __init__(self, *args: Any, ema: Any = True, reference_ema: Any = None, **kwargs: Any):
        self._ema_options = parse(ema)
        self._reference_options = parse(reference_ema)
        self.ema: EMA | None = None
        self.reference_ema: EMA | None = None
        self._ema_handles: list[Handle] = []
        self._ema_resumes_from: str | None = None
        self._ema_applied = False
        self._ema_health: dict[str, float] = {}
        super().__init__(*args, **kwargs)
        if self._ema_options is None and self._reference_options is None:
            return
        if self._trainer.is_deepspeed_enabled:
            raise EMAError("The average does not work under DeepSpeed. Use FSDP2 or DDP.")
        if self._reference_options is not None:
            _reference.prepare(self._trainer, self._reference_options)
        hooks = _TrainingHooks(self._begin_averaging, self._stop_averaging)
        self._trainer.callback_handler.callbacks.insert(0, hooks)

    @property
    def _trainer(self) -> Any:
        return self

    @property
    def _base(self) -> Any:
        return super()

    @property
    def _averages(self) -> dict[str, EMA]:
        """Those that exist, by their keys in a checkpoint."""
        both = {"ema": self.ema, "reference_ema": self.reference_ema}
        return {key: average for key, average in both.items() if average}

    def _begin_averaging(self) -> None:
        self._stop_averaging()  # the last train() may have ended in an exception
        model = unwrap(self._trainer.model)
        if not any(engine_of(each).is_for(model) for each in self._averages.values()):
            self._make_averages(model)
        folder, self._ema_resumes_from = self._ema_resumes_from, None
        if folder:
            self._load_averages(folder)
        self._ema_handles = [
            each.attach(self._trainer.optimizer) for each in self._averages.values()
        ]

    def _make_averages(self, model: nn.Module) -> None:
        if self._reference_options is not None:
            self.reference_ema = _reference.average(self._trainer, model, self._reference_options)
        self.ema = EMA.from_config(model, self._ema_options)
        if self.ema is None or self._ema_options is None:
            return
        if self.reference_ema:  # peft unfreezes the reference adapter while it is active
            reserved = engine_of(self.reference_ema).shadow.selection.reserved
            engine_of(self.ema).shadow.selection.reserved |= reserved
        target, reference = self._ema_options.get("target"), getattr(self, "ref_model", None)
        if self.ema.validation and target and reference and unwrap(target) is unwrap(reference):
            self.ema.validation = False
            warn(
                "The average's target is the reference model, so evaluating the average would "
                "compare the reference with itself. Evaluation uses the live policy instead. For a "
                "reference that follows the policy, pass reference_ema= in place of ema=."
            )

    def _stop_averaging(self) -> None:
        while self._ema_handles:
            self._ema_handles.pop().remove()

    def _load_averages(self, folder: str) -> None:
        path = checkpoint.latest(Path(folder, _FOLDER))
        saved = Reader(path).top_keys() if path else []
        state = {key: average for key, average in self._averages.items() if key in saved}
        if path and state:
            checkpoint.load(dict(state), path, missing_ema="reset")
        if self.ema and "ema" not in state:
            warn(f"{folder} holds no average, so it starts from the loaded weights.")
            self.ema.reset(self._trainer.state.global_step)
        if self.reference_ema and "reference_ema" not in state:
            warn(f"{folder} holds no reference_ema, so it starts from the trainer's reference.")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._base._load_optimizer_and_scheduler(checkpoint)
        self._ema_resumes_from = checkpoint

    def _load_best_model(self) -> None:
        self._base._load_best_model()
        if self._averages:
            self._load_averages(self._trainer.state.best_model_checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        with self._showing_average(False):
            if self._averages:
                # First, so that a checkpoint which the trainer finishes always has its average.
                step = self._trainer.state.global_step
                folder = Path(
                    self._trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"
                )
                checkpoint.save(self._averages, folder / _FOLDER, step=step)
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
