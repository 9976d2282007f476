"""The average in the trainers of transformers and TRL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from .. import checkpoint
from .._core.average.holder import average_of
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model.scan import Scan, unwrap
from .._export.huggingface import adapters, model_info
from .._export.source import specs_of
from .._process.random_state import same_random_state
from ..checkpoint._format.reader import Reader
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from . import missing_extra
from ._trl_reference import make_reference_ema, prepare_reference

if not (find_spec("transformers") and find_spec("accelerate")):
    raise missing_extra("transformers")

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

__all__ = ["EMATrainer", "EMATrainerMixin"]

_FOLDER = "ema"
# The key of the live weights in that folder. The trainer's own files may hold the average.
_LIVE = "model"


def _live_weights(ema: EMA) -> object:
    """The model; or of a model with an adapter, all but the frozen base."""
    average = average_of(ema)
    scan = average.scan()
    if not model_info.has_adapter(scan.parts[0]):
        return scan.parts[0]
    state = scan.state_dict()
    in_adapter = adapters.adapter_keys(scan.parts[0], specs_of(state), average.tensors)
    return {
        key: value for key, value in state.items() if key in in_adapter or key in average.tensors
    }


def _load_live_weights(model: nn.Module, folder: str) -> None:
    path = checkpoint.latest(Path(folder, _FOLDER))
    if path is None or not (reader := Reader(path)).has(_LIVE):
        return  # the trainer's own files are the live weights
    live: object = unwrap(model)
    if _LIVE not in reader.models.sources:
        saved = reader.under(_LIVE)
        live = {key: value for key, value in Scan(model).state_dict().items() if key in saved}
    checkpoint.load({_LIVE: live}, path)


def _saves_whole_weights(trainer: Any) -> bool:
    return "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


class _TrainingHooks(TrainerCallback):
    """`on_train_begin` is the first moment at which the model is both sharded and loaded."""

    def __init__(
        self, begin: Callable[[], None], step: Callable[[], None], end: Callable[[], None]
    ) -> None:
        self._begin, self._step, self._end = begin, step, end

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._step()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end()


class EMATrainerMixin:
    """Goes before any `Trainer` subclass. The average is what it evaluates and saves as the model.

    Args:
        ema: Settings as `EMA.from_config` takes them. None or False turns the average off. With
            `validation: false`, the live weights are evaluated and saved. With `validation: both`,
            they are evaluated too, as `eval_live_*`.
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
        self._ema_handles: list[TrainerSteps] = []
        self._ema_resumes_from: str | None = None
        self._ema_applied = self._ema_in_checkpoint = False
        self._ema_health: dict[str, float] = {}
        super().__init__(*args, **kwargs)
        if self._ema_options is None and self._reference_options is None:
            return
        if self._trainer.is_deepspeed_enabled:
            raise EMAError("The average does not work under DeepSpeed. Use FSDP2 or DDP.")
        if self._reference_options is not None:
            prepare_reference(self._trainer, self._reference_options)
        hooks = _TrainingHooks(self._begin_averaging, self._step_averages, self._stop_averaging)
        self._trainer.callback_handler.callbacks.insert(0, hooks)

    @property
    def _trainer(self) -> Any:
        return self

    @property
    def _base(self) -> Any:
        return super()

    @property
    def _emas(self) -> dict[str, EMA]:
        """Those that exist, by their keys in a checkpoint."""
        both = {"ema": self.ema, "reference_ema": self.reference_ema}
        return {key: ema for key, ema in both.items() if ema}

    def _begin_averaging(self) -> None:
        self._stop_averaging()  # the last train() may have ended in an exception
        model = unwrap(self._trainer.model)
        if not any(average_of(each).is_for(model) for each in self._emas.values()):
            self._make_averages(model)
        folder, self._ema_resumes_from = self._ema_resumes_from, None
        if folder:
            self._load_averages(folder)
        self._ema_handles = [
            TrainerSteps(average_of(each), [self._trainer.optimizer])
            for each in self._emas.values()
        ]

    def _step_averages(self) -> None:
        for steps in self._ema_handles:
            steps.end_batch(lambda: not self._trainer.accelerator.optimizer_step_was_skipped)

    def _make_averages(self, model: nn.Module) -> None:
        if self._reference_options is not None:
            self.reference_ema = make_reference_ema(self._trainer, model, self._reference_options)
        self.ema = EMA.from_config(model, self._ema_options)
        if self.ema is None or self._ema_options is None:
            return
        if self.reference_ema:  # peft unfreezes the reference adapter while it is active
            average_of(self.ema).ignore_teacher_of(average_of(self.reference_ema))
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
        state = {key: ema for key, ema in self._emas.items() if key in saved}
        if path and state:
            checkpoint.load(dict(state), path, missing_ema="reset")
        for key in self._emas.keys() - state.keys():
            warn(f"{folder} holds no average {key!r}, so it starts from the loaded weights.")
        if self.ema and "ema" not in state:
            self.ema.reset(self._trainer.state.global_step)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._base._load_optimizer_and_scheduler(checkpoint)
        self._ema_resumes_from = checkpoint

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        self._base._load_from_checkpoint(folder, *args, **kwargs)
        _load_live_weights(self._trainer.model, folder)

    def _load_best_model(self) -> None:
        self._base._load_best_model()
        if self._emas:
            _load_live_weights(self._trainer.model, self._trainer.state.best_model_checkpoint)
            self._load_averages(self._trainer.state.best_model_checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        with self._showing_average(False):
            if self._emas:
                # First, so that a checkpoint which the trainer finishes always has its average.
                step = self._trainer.state.global_step
                folder = Path(
                    self._trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"
                )
                live = {_LIVE: _live_weights(self.ema)} if self.ema else {}
                checkpoint.save(self._emas | live, folder / _FOLDER, step=step)
            self._ema_in_checkpoint = True
            try:
                self._base._save_checkpoint(model, trial, *args, **kwargs)
            finally:
                self._ema_in_checkpoint = False

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As the trainer's own, with the weights that it evaluates."""
        trainer = self._trainer
        if self.ema and self.ema.validation and not self._ema_in_checkpoint:
            if trainer.is_fsdp_enabled and not _saves_whole_weights(trainer):
                self._export(self.ema, output_dir or trainer.args.output_dir)
            else:
                average_of(self.ema).warn_if_mostly_the_start()
        with self._showing_average(True):
            self._base.save_model(output_dir, *args, **kwargs)

    def _export(self, ema: EMA, folder: str) -> None:
        """With sharded state dicts, the trainer's own `save_model` writes nothing at all."""
        trainer = self._trainer
        ema.export(folder)
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if trainer.args.should_save and tokenizer:
            tokenizer.save_pretrained(folder)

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

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average, and for `validation: both` on the live weights."""
        loop = partial(self._base.evaluation_loop, dataloader, description, *args, **kwargs)
        wants_both = self.ema and self.ema.validation == "both" and description == "Evaluation"
        live = self._live_metrics(loop) if wants_both else {}
        with self._showing_average(True):
            output = loop()
        if live:
            output.metrics.update(live)
        return output

    def _live_metrics(self, loop: Callable[[], Any]) -> dict[str, float]:
        with self._showing_average(False), same_random_state(self._trainer.args.device):
            metrics = dict(loop().metrics)
        # TRL collects figures of its own, and would log their mean over both evaluations.
        collected = getattr(self, "_metrics", {}).get("eval", {})
        metrics |= {f"eval_{name}": fmean(values) for name, values in collected.items() if values}
        collected.clear()
        return {name.replace("_", "_live_", 1): value for name, value in metrics.items()}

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
