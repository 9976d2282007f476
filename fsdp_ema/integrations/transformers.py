"""A mixin that adds an average to the trainers of transformers and TRL.

`Run` decides which weights the model holds at each moment. See [Note: when training ends]. This
module calls the run from the trainer's methods. `_transformers_files.py` has the files that we add
to a checkpoint, `_trl_reference.py` has `reference_ema=`, and `_posthoc.py` has `posthoc=`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from .. import checkpoint
from .._base.locations import Location
from .._core.average.holder import average_of
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model.scan import unwrap
from .._process.random_state import same_random_state
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from . import _rehearsal, missing_extra, require_version
from ._posthoc import SNAPSHOTS_FOLDER, TrainerPostHoc, checked_options, warn_of_dropped_posthoc
from ._run import Run
from ._trl_reference import make_reference_ema, prepare_reference

if find_spec("transformers") and find_spec("accelerate"):
    require_version("transformers", "5.20")
    require_version("accelerate", "1.16")
else:
    raise missing_extra("transformers")

from transformers import Trainer, TrainerCallback
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import (
    PREFIX_CHECKPOINT_DIR,
    EvalLoopOutput,
    PredictionOutput,
    TrainOutput,
)

from ._hub_upload import uploading_without_snapshots
from ._transformers_files import (
    EMA_FOLDER,
    LIVE_KEY,
    export_as_it_stands,
    find_saved_state,
    is_checkpoint,
    live_weights_to_save,
    load_live_weights,
    mark_model_files,
    record_fingerprints,
    remove_stale_averages,
    saves_whole_weights,
    step_of,
)

__all__ = ["EMATrainer", "EMATrainerMixin"]

# What becomes of each average when a checkpoint lacks it, in the words of the warning.
_IF_NOT_SAVED = {
    "ema": "it starts from the loaded weights",
    "reference_ema": "the reference keeps its present weights",
}
# The key of the post-hoc averages in the checkpoint under `EMA_FOLDER`.
_POSTHOC_KEY = "posthoc"


def _warn_if_reference_is_dropped(folder: str) -> None:
    """Warn if the checkpoint `folder` has a `reference_ema`. This is for a resume without one."""
    _, saved_keys = find_saved_state(folder)
    if "reference_ema" in saved_keys:
        warn(
            f"{folder} has a reference that followed the policy, but this run has no "
            "reference_ema=, so that reference is not loaded. To go on with the same objective, "
            "resume with reference_ema= as before."
        )


class _TrainingHooks(TrainerCallback):
    """A callback that forwards three events of the training loop to the mixin.

    The mixin needs a callback because `on_train_begin` is the first moment at which the model is
    both sharded and loaded.
    """

    def __init__(
        self, begin: Callable[[], None], step: Callable[[], None], end: Callable[[], None]
    ) -> None:
        self._begin = begin
        self._step = step
        self._end = end

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._begin()

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._step()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._end()


class EMATrainerMixin:
    """A mixin that makes a `Trainer` keep an average, and evaluate and save it as the model.

    Put the mixin first among the bases: `class Mine(EMATrainerMixin, Seq2SeqTrainer)`. During
    training the model holds the live weights. When `train()` ends, the model holds the average.

    Args:
        *args: Positional arguments of the trainer class, passed on unchanged.
        ema: The average's settings, as `EMA.from_config` takes them, such as `{"decay": 0.999}`.
            True gives the default settings, and None or False turns the average off. With
            `validation: false`, the trainer evaluates and saves the live weights instead. With
            `validation: both`, it also evaluates the live weights, and logs them as `eval_live_*`.
        reference_ema: Settings for a second average, for a trainer of TRL. The trainer's reference
            model, or under LoRA its reference adapter, then becomes an average of the policy. The
            keys are those of `ema`, except `target`, `target_names` and `validation`. None leaves
            the reference alone.
        posthoc: The arguments of `PostHocEMA` as a mapping, or True for the defaults, to choose the
            length of an average after training. By default `directory` is `snapshots` in
            `args.output_dir`, and `snapshot_every` is 1/32 of the run. None or False keeps no
            post-hoc averages.
        **kwargs: Keyword arguments of the trainer class, passed on unchanged.

    Attributes:
        ema: The average. It is None until training begins.
        reference_ema: The average that moves the reference. It is None until training begins.
        posthoc: The `PostHocEMA`, to search after training. It is None until training begins.

    Raises:
        ValueError: A config has an unknown key or a bad value, or the trainer has no reference
            that `reference_ema` could move.
        EMAError: The trainer uses DeepSpeed.
    """

    def __init__(
        self,
        *args: Any,
        ema: object = True,
        reference_ema: object = None,
        posthoc: object = None,
        **kwargs: Any,
    ) -> None:
        # The parsed settings of each average, or None if that average is off.
        self._ema_options = parse(ema)
        self._reference_options = parse(reference_ema)
        self._posthoc_options = checked_options(posthoc)
        self.ema: EMA | None = None
        self.reference_ema: EMA | None = None
        self.posthoc: TrainerPostHoc | None = None
        # One for each of `_emas`, from the beginning of a training to its end.
        self._ema_trainer_steps: list[TrainerSteps] = []
        # The checkpoint of a resume, until `_begin_averaging` loads the averages from it.
        self._ema_resumes_from: str | None = None
        # The run of `self.ema`. The reference's average has no run.
        self._ema_run: Run | None = None
        # Set while the base class writes a checkpoint in which we have stored the averages.
        self._ema_in_checkpoint = False
        # Set once `train()` has returned or raised.
        self._ema_train_has_exited = False
        # The result of `ema.health()`, from `evaluate` until `log` adds it to that evaluation.
        self._ema_health: dict[str, float] = {}
        super().__init__(*args, **kwargs)

        all_options = (self._ema_options, self._reference_options, self._posthoc_options)
        if all(options is None for options in all_options):
            return
        if self._trainer.is_deepspeed_enabled:
            raise EMAError("The average does not work under DeepSpeed. Use FSDP2 or DDP.")
        if self._reference_options is not None:
            prepare_reference(self._trainer, self._reference_options)
        hooks = _TrainingHooks(self._begin_averaging, self._step_averages, self._end_training)
        # Our hooks run first, so that another callback's `on_train_end` finds the average in the
        # model.
        self._trainer.callback_handler.callbacks.insert(0, hooks)

    @property
    def _trainer(self) -> Trainer:
        """Return `self` with the type `Trainer`, from which the mixin does not inherit."""
        return cast(Trainer, self)

    @property
    def _base(self) -> Trainer:
        """Return `super()` with the type `Trainer`, for calling the trainer class's own methods."""
        return cast(Trainer, super())

    @property
    def _emas(self) -> dict[str, EMA]:
        """Return the averages that exist, by their keys in a checkpoint."""
        both = {"ema": self.ema, "reference_ema": self.reference_ema}
        return {key: ema for key, ema in both.items() if ema}

    @property
    def _posthoc_of_the_model(self) -> TrainerPostHoc | None:
        """Return the post-hoc averages, or None if they are not of the present `trainer.model`."""
        if self.posthoc and self.posthoc.is_for(self._trainer.model):
            return self.posthoc
        return None

    @property
    def _run_of_the_model(self) -> Run | None:
        """Return the run, or None if `trainer.model` was replaced since, as by a merged model."""
        run = self._ema_run
        if run and run.is_for(self._trainer.model):
            return run
        return None

    @property
    def _stores_the_model_alone(self) -> bool:
        """Return whether this trainer's checkpoints leave out our `ema` folder."""
        if not self._trainer.args.save_only_model:
            return False
        # With `validation: false` the model files are not the average, which then needs the folder.
        return not self.ema or bool(self.ema.validation)

    def _on_any_rank(self, flag: bool) -> bool:
        """Collective. Return whether any rank of the trainer's process group has set `flag`."""
        count = torch.tensor(int(flag), device=self._trainer.args.device)
        return bool(self._trainer.accelerator.reduce(count, "sum"))

    def _expire_generation_weights(self) -> None:
        """Make TRL send the model's weights to vLLM again before it next generates.

        TRL otherwise sends them once for each step, and would miss a change within a step.
        """
        if hasattr(self, "_last_loaded_step"):
            self._last_loaded_step = -1

    # Training

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train the model, and then write the average into it.

        A later call goes on from the live weights, unless you have changed the model since. The
        arguments and the result are those of `Trainer.train`.
        """
        # A callback would be too late for this: the trainer loads any checkpoint before it calls
        # its callbacks.
        run = self._run_of_the_model
        if run:
            run.prepare_to_train(self._on_any_rank)
        self._ema_train_has_exited = False
        self._ema_resumes_from = None  # an earlier call may have failed in the middle of a resume
        try:
            return self._base.train(*args, **kwargs)
        finally:
            self._ema_train_has_exited = True
            if self._ema_run:
                self._ema_run.stop()

    def restore_live_weights(self) -> None:
        """Put the live weights back into the model after `train()`, in place of the average.

        The trainer then evaluates and saves the live weights. Call this on every rank.

        Raises:
            EMAError: Training is under way, or the live weights no longer fit the model, as after a
                merge of its adapter. Nothing has changed.
        """
        if self._ema_run is None:
            return
        obstacle = self._obstacle_to_live_weights(self._ema_run)
        if obstacle:
            raise EMAError(f"Cannot put the live weights into the model: {obstacle}")
        self._ema_run.restore_live_weights()
        self._stop_averaging()
        self._expire_generation_weights()

    def _obstacle_to_live_weights(self, run: Run) -> str | None:
        """Return the reason why `trainer.model` cannot take the live weights of `run`, or None."""
        if run is self._run_of_the_model:
            return run.obstacle_to_live_weights()
        return (
            "trainer.model is no longer the model that was trained. Use the live weights before "
            "you merge or replace it, or take them from a checkpoint."
        )

    def _begin_averaging(self) -> None:
        """Collective. Make, load and attach the averages, at `on_train_begin`."""
        self._stop_averaging()  # the last train() may have ended in an exception
        model = unwrap(self._trainer.model)
        has_averages = any(average_of(ema).is_for(model) for ema in self._emas.values())
        if not has_averages:
            self._make_averages(model)
        # Ask separately: an earlier attempt may have run out of memory between the two.
        if not self._posthoc_of_the_model:
            self._make_posthoc(model)

        resume_folder = self._ema_resumes_from
        self._ema_resumes_from = None
        if resume_folder:
            self._load_averages(resume_folder, is_resume=True)

        optimizers = [self._trainer.optimizer]
        if self.posthoc:
            # This comes before the rehearsal, which would refuse averages of resized layers.
            state = self._trainer.state
            self.posthoc.begin_training(optimizers, state.max_steps, state.global_step)
        self._rehearse()
        if self._ema_run:
            self._ema_run.commit_to_training()
        self._expire_generation_weights()
        for ema in self._emas.values():
            self._ema_trainer_steps.append(TrainerSteps(average_of(ema), optimizers))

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
        """Step each average at `on_optimizer_step`, unless the optimizer's step was skipped."""

        def accelerate_has_stepped() -> bool:
            return not self._trainer.accelerator.optimizer_step_was_skipped

        for steps in self._ema_trainer_steps:
            steps.end_batch(accelerate_has_stepped)
        if self.posthoc:
            self.posthoc.end_batch(accelerate_has_stepped)

    def _make_averages(self, model: nn.Module) -> None:
        """Make the averages and the run for a model that has none."""
        if self._reference_options is not None:
            self.reference_ema = make_reference_ema(self._trainer, model, self._reference_options)
        if self._ema_run:
            # The run belongs to an earlier model, as when `model_init` has made a new one. Leave
            # the earlier model as it was before this call of `train()`.
            self._ema_run.stop()
            self._ema_run.give_up_waiting_weights()
        self.ema = EMA.from_config(model, self._ema_options)
        self._ema_run = Run(self.ema) if self.ema else None
        if self.ema is None or self._ema_options is None:
            return
        if self.reference_ema:
            # peft unfreezes the reference adapter while it is active. Without this call, `self.ema`
            # would then begin to track that adapter.
            average_of(self.ema).ignore_teacher_of(average_of(self.reference_ema))
        teacher = self._ema_options.get("target")
        _avoid_evaluating_the_reference(self.ema, teacher, getattr(self, "ref_model", None))

    def _make_posthoc(self, model: nn.Module) -> None:
        """Make the post-hoc averages, if they are wanted. Call this after `_make_averages`."""
        if self._posthoc_options is None:
            return
        # Each trial of a hyperparameter search has a folder of its own.
        folder = self._trainer._get_output_dir(getattr(self, "_trial", None))
        directory = Path(folder, SNAPSHOTS_FOLDER)
        self.posthoc = TrainerPostHoc(model, self._posthoc_options, directory)
        if self._ema_run:
            self._ema_run.set_posthoc(self.posthoc)
        if self.reference_ema:
            self.posthoc.ignore_teacher_of(self.reference_ema)

    def _stop_averaging(self) -> None:
        """Detach the averages from the optimizer."""
        while self._ema_trainer_steps:
            self._ema_trainer_steps.pop().remove()
        if self.posthoc:
            self.posthoc.remove()

    def _end_training(self) -> None:
        """Write the average into the model, at `on_train_end`."""
        self._stop_averaging()
        if self.posthoc:
            self.posthoc.end_training()
        if self._ema_run:
            self._ema_run.end_training([self._trainer.optimizer])
            self._expire_generation_weights()

    # Checkpoints

    def _load_averages(self, folder: str, is_resume: bool) -> None:
        """Collective. Load the averages from the checkpoint `folder`, after its model.

        If the checkpoint lacks `self.ema`, that average starts from the loaded model. If it lacks
        `self.reference_ema`, that average keeps the values and the counters that it has.

        Args:
            folder: A checkpoint of the trainer.
            is_resume: Whether training goes on from the checkpoint. If not, a checkpoint of
                `save_only_model` gets no warning for the averages that it lacks.
        """
        path, saved_keys = find_saved_state(folder)
        saved_emas = {key: ema for key, ema in self._emas.items() if key in saved_keys}
        if path and saved_emas:
            checkpoint.load(dict(saved_emas), path, missing_ema="reset")
        self._load_posthoc(folder, path if _POSTHOC_KEY in saved_keys else None, is_resume)

        # `save_only_model` saves no scheduler. But an overwritten checkpoint may still have the
        # scheduler of the run before, so this trainer's own setting counts too.
        has_scheduler = Path(folder, SCHEDULER_NAME).exists()
        has_only_the_model = not has_scheduler or self._stores_the_model_alone
        if is_resume or not has_only_the_model:
            for key in self._emas.keys() - saved_emas.keys():
                warn(f"{folder} holds no average {key!r}, so {_IF_NOT_SAVED[key]}.")
        if self._ema_run and "ema" not in saved_emas:
            if has_only_the_model:
                # The model files of such a checkpoint count as the average.
                self._ema_run.take_model_as_average(step_of(folder))
            else:
                # Outside a resume, `global_step` is still that of the last training.
                step = self._trainer.state.global_step if is_resume else step_of(folder)
                self._ema_run.ema.reset(step)

    def _load_posthoc(self, folder: str, path: Location | None, is_resume: bool) -> None:
        """Collective. Load the post-hoc averages from `path`, our checkpoint inside `folder`.

        `path` is None if `folder` has no post-hoc averages. They then start again on a resume, and
        are otherwise left alone.
        """
        posthoc = self._posthoc_of_the_model
        if posthoc and path:
            posthoc.checkpoint_path = folder
            checkpoint.load({_POSTHOC_KEY: posthoc}, path, missing_ema="reset")
        elif posthoc and is_resume:
            reason = f"{folder} holds no post-hoc averages"
            posthoc.start_again(reason, self._trainer.state.global_step)
        elif path and is_resume:
            warn_of_dropped_posthoc(folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Extend the trainer's method, to note the checkpoint of a resume.

        The averages may not exist yet, so `_begin_averaging` loads them later.
        """
        self._base._load_optimizer_and_scheduler(checkpoint)
        self._ema_resumes_from = checkpoint

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Extend the trainer's method, which loads only the model files of a checkpoint."""
        folder = resume_from_checkpoint  # the trainer's name for it, which callers may use
        self._base._load_from_checkpoint(folder, *args, **kwargs)
        # `is_in_train` is not enough, because it stays set after an exception.
        is_resume = self._trainer.is_in_train and not self._ema_train_has_exited
        has_averages = self._run_of_the_model or self._posthoc_of_the_model
        if is_resume:
            load_live_weights(self._trainer.model, folder)
            if self._reference_options is None:
                _warn_if_reference_is_dropped(folder)
        elif has_averages and is_checkpoint(folder, self._trainer.args.output_dir):
            # Users call this method themselves, to evaluate a checkpoint.
            self._ema_rewind_to(folder)

    def _load_best_model(self) -> None:
        """Extend the trainer's method, so that the run ends at the best checkpoint."""
        self._base._load_best_model()
        if self._emas or self.posthoc:
            self._ema_rewind_to(self._trainer.state.best_model_checkpoint)

    def _ema_rewind_to(self, folder: str) -> None:
        """Collective. Load the live weights and the averages, after the trainer's model files.

        A run that has ended is ended again, as if training had ended at that checkpoint.
        """
        run = self._run_of_the_model
        if run:
            run.give_up_waiting_weights()
        load_live_weights(self._trainer.model, folder)
        self._load_averages(folder, is_resume=False)
        if run and run.has_ended:
            run.write_final([self._trainer.optimizer])
        self._expire_generation_weights()

    def _state_to_save(self) -> dict[str, object]:
        """Return the state for our `ema` folder: the averages and the live weights."""
        state: dict[str, object] = dict(self._emas)
        if self.posthoc:
            state[_POSTHOC_KEY] = self.posthoc
        if self.ema:
            state[LIVE_KEY] = live_weights_to_save(self.ema)
        return state

    def _ema_folder_is_wanted(self) -> bool:
        """Collective. Return whether the coming checkpoint is to have our `ema` folder."""
        has_averages = bool(self._emas or self.posthoc)
        if not has_averages or self._stores_the_model_alone:
            return False
        if self._ema_run:
            return self._ema_run.can_be_saved(self._on_any_rank)
        return True

    def _save_checkpoint(self, model: nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Extend the trainer's method, to add our files to the checkpoint.

        The trainer's method calls `save_model`, so the model files get the final weights.
        """
        trainer = self._trainer
        run = self._ema_run
        step = trainer.state.global_step
        folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        if trainer.args.should_save:
            model_is_the_average = run is not None and run.has_separate_live_weights
            mark_model_files(folder, are_the_average=model_is_the_average)

        if self._ema_folder_is_wanted():
            with self._showing(lambda run: run.showing_weights_to_resume_from(self._on_any_rank)):
                # Save our files first, so that every checkpoint which the trainer finishes has its
                # average.
                checkpoint.save(self._state_to_save(), folder / EMA_FOLDER, step=step)
                self._ema_in_checkpoint = True
                try:
                    self._base._save_checkpoint(model, trial, *args, **kwargs)
                finally:
                    self._ema_in_checkpoint = False
        else:
            if trainer.args.should_save:
                remove_stale_averages(folder, step)
            self._base._save_checkpoint(model, trial, *args, **kwargs)

        # With `save_on_each_node`, record nothing: another node may still be writing these files.
        if trainer.args.should_save and not trainer.args.save_on_each_node:
            record_fingerprints(folder)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the weights that the trainer evaluates, which are by default the average.

        Args:
            output_dir: The folder to write. None is the trainer's `args.output_dir`.
            *args: Further arguments of `Trainer.save_model`.
            **kwargs: Further keyword arguments of `Trainer.save_model`.
        """
        trainer = self._trainer
        run = self._ema_run
        # With `ema=None`, a chosen post-hoc average must be saved all the same.
        ema = self.ema
        if ema is None and self.posthoc:
            ema = next(iter(self.posthoc.emas.values()))
        with self._showing(Run.showing_final):
            if ema and not self._ema_in_checkpoint:
                if run and run is self._run_of_the_model:
                    run.warn_if_final_is_mostly_the_start()
                if trainer.is_fsdp_enabled and not saves_whole_weights(trainer):
                    self._ema_export_model(ema, output_dir or trainer.args.output_dir)
            self._base.save_model(output_dir, *args, **kwargs)

    def _ema_export_model(self, ema: EMA, folder: str) -> None:
        """Collective. Write the model as it stands, and its tokenizer, for `from_pretrained`.

        With sharded state dicts, the trainer's own `save_model` writes nothing at all.
        """
        trainer = self._trainer
        export_as_it_stands(trainer.model, folder, ema)
        tokenizer = trainer.processing_class
        if not tokenizer:
            tokenizer = getattr(trainer.data_collator, "tokenizer", None)
        if trainer.args.should_save and tokenizer:
            tokenizer.save_pretrained(folder)

    # The Hub

    def push_to_hub(self, *args: Any, **kwargs: Any) -> object:
        """Upload as `Trainer.push_to_hub` does, but leave out the post-hoc snapshots."""
        with uploading_without_snapshots():
            return self._base.push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Extend the trainer's upload at each checkpoint, to leave out the post-hoc snapshots."""
        with uploading_without_snapshots():
            self._base._push_from_checkpoint(*args, **kwargs)

    # Evaluation
    #
    # `evaluate`, `predict` and `evaluation_loop` each put the final weights into the model, because
    # a subclass may evaluate without the loop, or run the loop by itself.

    @contextmanager
    def _showing(self, show: Callable[[Run], AbstractContextManager[None]]) -> Iterator[None]:
        """Let the model hold one set of weights inside the block, and keep vLLM up to date.

        Args:
            show: One of the `Run.showing_*` methods. It is not called if there is no run.
        """
        run = self._ema_run
        if run is None:
            yield
            return
        weights_may_change = run.has_separate_live_weights
        try:
            with show(run):
                if weights_may_change:
                    self._expire_generation_weights()
                yield
        finally:
            if weights_may_change:
                self._expire_generation_weights()

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate the average. During training, also log `ema.health()`.

        The arguments and the result are those of `Trainer.evaluate`.
        """
        run = self._ema_run
        if run:
            run.refuse_if_rebuilt_after_a_stop()
        # `health()` is collective, so call it here, where all ranks are. A subclass may call `log`
        # on one rank only.
        if run and not run.has_ended:
            self._ema_health = run.ema.health()
        else:
            self._ema_health = {}
        with self._showing(Run.showing_final):
            return self._base.evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """Predict with the average. The arguments and the result are those of `Trainer.predict`."""
        with self._showing(Run.showing_final):
            return self._base.predict(*args, **kwargs)

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, *args: Any, **kwargs: Any
    ) -> EvalLoopOutput:
        """Run the trainer's loop on the average, and for `validation: both` on the live weights.

        Args:
            dataloader: The batches to evaluate.
            description: The trainer's name for this loop. Only "Evaluation", which `evaluate`
                passes, runs on the live weights too.
            *args: Further arguments of `Trainer.evaluation_loop`.
            **kwargs: Further keyword arguments of `Trainer.evaluation_loop`.

        Returns:
            The loop's output for the average, with any `eval_live_*` added to its metrics.
        """
        loop = partial(self._base.evaluation_loop, dataloader, description, *args, **kwargs)
        live_metrics: dict[str, float] = {}
        if self.ema and self.ema.validation == "both" and description == "Evaluation":
            live_metrics = self._live_metrics(loop)
        with self._showing(Run.showing_final):
            output = loop()
        if live_metrics:
            output.metrics.update(live_metrics)
        return output

    def _live_metrics(self, loop: Callable[[], EvalLoopOutput]) -> dict[str, float]:
        """Collective. Run `loop` on the live weights, and return its metrics as `eval_live_*`.

        If any rank's model cannot take the live weights, warn and return no metrics.
        """
        assert self._ema_run
        if self._ema_run.another_average_is_applied:
            return {}  # this evaluation is about that average, as in a post-hoc search
        obstacle = self._obstacle_to_live_weights(self._ema_run)
        if self._on_any_rank(obstacle is not None):
            reason = obstacle or "another rank has changed its model."
            warn(f"This evaluation has no figures for the live weights: {reason}")
            return {}
        # Restore the random generators afterwards, so that the average's evaluation gets the same
        # random numbers.
        with self._showing(Run.showing_live), same_random_state(self._trainer.args.device):
            metrics = dict(loop().metrics)
        # TRL collects more metrics in `_metrics`. Take them out, or TRL would log their mean over
        # both evaluations.
        trl_metrics = getattr(self, "_metrics", {}).get("eval", {})
        for name, values in trl_metrics.items():
            if values:
                metrics[f"eval_{name}"] = fmean(values)
        trl_metrics.clear()
        # "eval_loss" becomes "eval_live_loss".
        return {name.replace("_", "_live_", 1): value for name, value in metrics.items()}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Add the average's figures to `logs`, and log them as the trainer does.

        Args:
            logs: The values to log, which are changed in place. A training log gets
                `ema.metrics()`, and the log of an evaluation during training gets `ema.health()`.
            *args: Further arguments of `Trainer.log`.
            **kwargs: Further keyword arguments of `Trainer.log`.
        """
        if self.ema and "loss" in logs:
            logs.update(self.ema.metrics())
        # The log of an evaluation has a key such as "eval_runtime".
        if self._ema_health and any(key.endswith("_runtime") for key in logs):
            logs.update(self._ema_health)
            self._ema_health = {}
        self._base.log(logs, *args, **kwargs)


class EMATrainer(EMATrainerMixin, Trainer):
    """A `Trainer` that keeps an average of the weights, and evaluates and saves it as the model.

    The arguments are those of `EMATrainerMixin`: `ema`, `reference_ema`, `posthoc`, and those of
    `Trainer`.
    """


def _avoid_evaluating_the_reference(
    ema: EMA, teacher: nn.Module | None, reference: nn.Module | None
) -> None:
    """Turn `ema.validation` off, with a warning, if the teacher of `ema` is TRL's reference model.

    Args:
        ema: The trainer's average.
        teacher: The `target` of `ema`, or None if it has none.
        reference: The trainer's `ref_model`, or None if it has none.
    """
    if not ema.validation or not teacher or not reference:
        return
    if unwrap(teacher) is unwrap(reference):
        ema.validation = False
        warn(
            "The average's target is the reference model, so evaluating the average would "
            "compare the reference with itself. Evaluation uses the live policy instead. For a "
            "reference that follows the policy, pass reference_ema= in place of ema=."
        )
