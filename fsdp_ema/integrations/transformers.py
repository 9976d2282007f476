"""The average in the trainers of transformers and TRL."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from .. import checkpoint
from .._core.average.holder import average_of
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model.scan import unwrap
from .._process.random_state import same_random_state
from ..checkpoint._format.reader import Reader
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from . import _rehearsal, missing_extra
from ._run import Run
from ._trl_reference import make_reference_ema, prepare_reference

if not (find_spec("transformers") and find_spec("accelerate")):
    raise missing_extra("transformers")

from transformers import Trainer, TrainerCallback
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ._transformers_files import (
    FOLDER,
    LIVE,
    export_as_it_stands,
    is_checkpoint,
    live_weights,
    load_live_weights,
    mark_model_files,
    record_fingerprints,
    remove_stale_averages,
    saves_whole_weights,
    step_of,
)

__all__ = ["EMATrainer", "EMATrainerMixin"]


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

    When `train()` ends, the model holds the average.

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
        self._ema_run: Run | None = None
        self._ema_in_checkpoint = self._ema_train_has_left = False
        self._ema_health: dict[str, float] = {}
        super().__init__(*args, **kwargs)
        if self._ema_options is None and self._reference_options is None:
            return
        if self._trainer.is_deepspeed_enabled:
            raise EMAError("The average does not work under DeepSpeed. Use FSDP2 or DDP.")
        if self._reference_options is not None:
            prepare_reference(self._trainer, self._reference_options)
        hooks = _TrainingHooks(self._begin_averaging, self._step_averages, self._end_training)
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

    @property
    def _run_of_the_model(self) -> Run | None:
        """The run, unless the trainer has been given another model since, such as a merged one."""
        run = self._ema_run
        return run if run and run.is_for(self._trainer.model) else None

    @property
    def _stores_the_model_alone(self) -> bool:
        """Whether checkpoints have no `ema` folder. An average that is not the model needs one."""
        return bool(self._trainer.args.save_only_model and (not self.ema or self.ema.validation))

    def _on_any_rank(self, flag: bool) -> bool:
        count = torch.tensor(int(flag), device=self._trainer.args.device)
        return bool(self._trainer.accelerator.reduce(count, "sum"))

    def _expire_generation_weights(self) -> None:
        """Make TRL send the weights to vLLM again, which it otherwise does once for each step."""
        if hasattr(self, "_last_loaded_step"):
            self._last_loaded_step = -1

    # Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own. If it has trained before, it takes the live weights up again."""
        # Here, and not in a callback, since the trainer loads any checkpoint before it calls those.
        if run := self._run_of_the_model:
            run.prepare_to_train(self._on_any_rank)
        self._ema_train_has_left = False
        self._ema_resumes_from = None  # an earlier call may have failed in the middle of a resume
        try:
            return self._base.train(*args, **kwargs)
        finally:
            self._ema_train_has_left = True
            if self._ema_run:
                self._ema_run.stop()

    def restore_live_weights(self) -> None:
        """After `train()`, put the live weights back into the model, in place of the average.

        The trainer then evaluates and saves those. Call it on every rank.

        Raises:
            EMAError: Training is under way, or the live weights no longer fit the model, as after a
                merge of its adapter. Nothing has changed.
        """
        if self._ema_run is None:
            return
        if obstacle := self._obstacle_to_live_weights(self._ema_run):
            raise EMAError(f"Cannot put the live weights into the model: {obstacle}")
        self._ema_run.restore_live_weights()
        self._stop_averaging()
        self._expire_generation_weights()

    def _obstacle_to_live_weights(self, run: Run) -> str | None:
        if run is self._run_of_the_model:
            return run.obstacle_to_live_weights()
        return (
            "trainer.model is no longer the model that was trained. Use the live weights before "
            "you merge or replace it, or take them from a checkpoint."
        )

    def _begin_averaging(self) -> None:
        self._stop_averaging()  # the last train() may have ended in an exception
        model = unwrap(self._trainer.model)
        if not any(average_of(each).is_for(model) for each in self._emas.values()):
            self._make_averages(model)
        folder, self._ema_resumes_from = self._ema_resumes_from, None
        if folder:
            self._load_averages(folder, is_resume=True)
        self._rehearse()
        if self._ema_run:
            self._ema_run.commit_to_training()
        self._expire_generation_weights()
        self._ema_handles = [
            TrainerSteps(average_of(each), [self._trainer.optimizer])
            for each in self._emas.values()
        ]

    def _rehearse(self) -> None:
        """Collective. Try what the first checkpoint and the first evaluation will need."""
        args = self._trainer.args
        saves = args.save_strategy != "no" or getattr(args, "enable_jit_checkpoint", False)
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        if saves and not self._stores_the_model_alone:
            with _rehearsal.rehearsing("its checkpoints") as ranks:
                _rehearsal.try_capturing(ranks, self._state_to_save())
                _rehearsal.try_folder(ranks, args.output_dir)
        elif evaluates and self.ema:
            with _rehearsal.rehearsing("its evaluations") as ranks:
                _rehearsal.try_reading(ranks, self.ema)

    def _step_averages(self) -> None:
        for steps in self._ema_handles:
            steps.end_batch(lambda: not self._trainer.accelerator.optimizer_step_was_skipped)

    def _make_averages(self, model: nn.Module) -> None:
        if self._reference_options is not None:
            self.reference_ema = make_reference_ema(self._trainer, model, self._reference_options)
        if self._ema_run:  # `model_init` has made a new model, and the old one stays as it was
            self._ema_run.stop()
            self._ema_run.give_up_waiting_weights()
        self.ema = EMA.from_config(model, self._ema_options)
        self._ema_run = Run(self.ema) if self.ema else None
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

    def _end_training(self) -> None:
        self._stop_averaging()
        if self._ema_run:
            self._ema_run.end_training([self._trainer.optimizer])
            self._expire_generation_weights()

    # Checkpoints

    def _load_averages(self, folder: str, is_resume: bool) -> None:
        path = checkpoint.latest(Path(folder, FOLDER))
        saved = Reader(path).top_keys() if path else []
        state = {key: ema for key, ema in self._emas.items() if key in saved}
        if path and state:
            checkpoint.load(dict(state), path, missing_ema="reset")
        has_no_scheduler = not Path(folder, SCHEDULER_NAME).exists()
        # An overwritten checkpoint may still have the scheduler of the run before.
        is_the_model_alone = has_no_scheduler or self._stores_the_model_alone
        if is_resume or not is_the_model_alone:
            for key in self._emas.keys() - state.keys():
                warn(f"{folder} holds no average {key!r}, so it starts from the loaded weights.")
        if self._ema_run and "ema" not in state:
            if is_the_model_alone:
                self._ema_run.take_model_as_average(step_of(folder))
            else:
                self._ema_run.ema.reset(self._trainer.state.global_step)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._base._load_optimizer_and_scheduler(checkpoint)
        self._ema_resumes_from = checkpoint

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        self._base._load_from_checkpoint(folder, *args, **kwargs)
        # `is_in_train` stays set after an exception.
        if self._trainer.is_in_train and not self._ema_train_has_left:
            load_live_weights(self._trainer.model, folder)
        elif self._run_of_the_model and is_checkpoint(folder, self._trainer.args.output_dir):
            self._go_back_to(folder)  # users call this themselves, to evaluate a checkpoint

    def _load_best_model(self) -> None:
        self._base._load_best_model()
        if self._emas:
            self._go_back_to(self._trainer.state.best_model_checkpoint)

    def _go_back_to(self, folder: str) -> None:
        """Load the live weights and the averages. After training, end as if it had ended there."""
        run = self._run_of_the_model
        if run:
            run.give_up_waiting_weights()
        load_live_weights(self._trainer.model, folder)
        self._load_averages(folder, is_resume=False)
        if run and run.has_ended:
            run.write_final([self._trainer.optimizer])
        self._expire_generation_weights()

    def _state_to_save(self) -> dict[str, object]:
        live = {LIVE: live_weights(self.ema)} if self.ema else {}
        return self._emas | live

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        trainer, run = self._trainer, self._ema_run
        step = trainer.state.global_step
        folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        if trainer.args.should_save:
            mark_model_files(folder, are_the_average=bool(run and run.has_two_sets))
        has_averages = self._emas and not self._stores_the_model_alone
        if not has_averages or (run and not run.can_be_saved(self._on_any_rank)):
            if trainer.args.should_save:
                remove_stale_averages(folder, step)
            self._base._save_checkpoint(model, trial, *args, **kwargs)
        else:
            with self._showing(lambda run: run.showing_start_of_training(self._on_any_rank)):
                # First, so that a checkpoint which the trainer finishes always has its average.
                checkpoint.save(self._state_to_save(), folder / FOLDER, step=step)
                self._ema_in_checkpoint = True
                try:
                    self._base._save_checkpoint(model, trial, *args, **kwargs)
                finally:
                    self._ema_in_checkpoint = False
        # With `save_on_each_node`, another node may still be writing the same files.
        if trainer.args.should_save and not trainer.args.save_on_each_node:
            record_fingerprints(folder)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """As the trainer's own, with the weights that it evaluates."""
        trainer, run = self._trainer, self._ema_run
        with self._showing(Run.showing_final):
            if run and not self._ema_in_checkpoint:
                if run is self._run_of_the_model:
                    run.warn_if_final_is_mostly_the_start()
                if trainer.is_fsdp_enabled and not saves_whole_weights(trainer):
                    self._export(run.ema, output_dir or trainer.args.output_dir)
            self._base.save_model(output_dir, *args, **kwargs)

    def _export(self, ema: EMA, folder: str) -> None:
        """With sharded state dicts, the trainer's own `save_model` writes nothing at all."""
        trainer = self._trainer
        export_as_it_stands(trainer.model, folder, ema)
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if trainer.args.should_save and tokenizer:
            tokenizer.save_pretrained(folder)

    # Evaluation

    @contextmanager
    def _showing(self, which: Callable[[Run], AbstractContextManager[None]]) -> Iterator[None]:
        """Let the model hold the weights that `which`, a method of `Run`, shows."""
        run = self._ema_run
        may_change = run is not None and run.has_two_sets
        try:
            with which(run) if run else nullcontext():
                if may_change:
                    self._expire_generation_weights()
                yield
        finally:
            if may_change:
                self._expire_generation_weights()

    # A subclass may evaluate without the loop, or run the loop by itself.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average. During training it also logs `ema.health()`."""
        # Measured here, where all ranks are. A subclass may log on one only.
        run = self._ema_run
        if run:
            run.refuse_if_rebuilt_after_a_stop()
        self._ema_health = run.ema.health() if run and not run.has_ended else {}
        with self._showing(Run.showing_final):
            return self._base.evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average."""
        with self._showing(Run.showing_final):
            return self._base.predict(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own, on the average, and for `validation: both` on the live weights."""
        loop = partial(self._base.evaluation_loop, dataloader, description, *args, **kwargs)
        wants_both = self.ema and self.ema.validation == "both" and description == "Evaluation"
        live = self._live_metrics(loop) if wants_both else {}
        with self._showing(Run.showing_final):
            output = loop()
        if live:
            output.metrics.update(live)
        return output

    def _live_metrics(self, loop: Callable[[], Any]) -> dict[str, float]:
        assert self._ema_run
        obstacle = self._obstacle_to_live_weights(self._ema_run)
        if self._on_any_rank(obstacle is not None):
            reason = obstacle or "another rank has changed its model."
            warn(f"This evaluation has no figures for the live weights: {reason}")
            return {}
        with self._showing(Run.showing_live), same_random_state(self._trainer.args.device):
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
