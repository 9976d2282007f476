"""A Lightning callback that keeps an average, for `lightning.pytorch` and `pytorch_lightning`.

`Run` decides which weights the module holds at each moment. See [Note: when training ends]. This
module calls the run from Lightning's hooks. `_lightning/` has the saving and loading of
checkpoints, and the search for a teacher inside the module.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from .._base.messages import stable_repr
from .._core.average.holder import average_of
from .._core.hooks.optimizers import optimizers_of_averaged_parameters
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model import swap
from .._core.model.filters import Filter, Selection
from .._core.model.scan import Scan
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from ..posthoc import PostHocEMA
from ..schedules import Schedule
from . import _rehearsal, missing_extra
from ._lightning import connector, loading, saving
from ._lightning.annotations import LightningModule, Trainer
from ._lightning.connector import Checkpoint
from ._lightning.keys import AVERAGE_KEY
from ._lightning.strategies import (
    folder_of_the_run,
    group_of,
    keep_optimizer_proxies,
    on_any_rank,
    optimizers_of,
    planned_steps,
    saves_shards,
)
from ._lightning.teacher import is_inside, teacher_options
from ._posthoc import SNAPSHOTS_FOLDER, TrainerPostHoc, checked_options
from ._run import Run, RunStatus

__all__ = ["EMACallback"]


def _installed_callback_classes() -> list[type]:
    """Return the `Callback` class of each of Lightning's two packages that is installed."""
    classes = []
    for module_name in ("lightning.pytorch", "pytorch_lightning"):
        package_name = module_name.partition(".")[0]
        if find_spec(package_name):
            classes.append(import_module(module_name).Callback)
    return classes


# Each package accepts only subclasses of its own `Callback`, so our callback inherits from both.
_BASES = _installed_callback_classes()
if not _BASES:
    raise missing_extra("lightning")

# The name of an attribute that `setup` adds to a trainer. It holds the callbacks that the trainer
# has last set up, by their keys in a checkpoint. A trainer that has not run yet lacks it.
_CALLBACKS_ATTRIBUTE = "_fsdp_ema_callbacks"


class EMACallback(*_BASES):  # type: ignore[misc]
    """A callback that keeps an `EMA` of the module, and stores it in the trainer's checkpoints.

    During `fit` the module holds the live weights. When `fit` ends, the module holds the average.
    Apart from `restore_live_weights`, the methods are Lightning's hooks, for the trainer to call.

    Each keyword is read as the key of that name in a config for `EMA.from_config`. So a value may
    be text, None stands for the default, and `EMACallback(**config)` works. The keywords that are
    not explained here are those of `EMA`.

    Args:
        decay: A number, a schedule, or a mapping such as `{"type": "power", "sigma_rel": 0.1}`.
            None is the default of `EMA`.
        validate: Whether validation sees the average, which it does by default. The average is then
            also the `state_dict` of each checkpoint, and what the module holds after `fit`. With
            False, all three are the live weights. Only one callback of a trainer may validate.
        validation: The name that `validate` has in a config. "both" is refused.
        enabled: With False, the callback keeps no averages at all. It still takes the live weights
            from a checkpoint whose `state_dict` is the average.
        posthoc: The arguments of `PostHocEMA` as a mapping, or True for the defaults, to choose the
            length of an average after training. By default `directory` is `snapshots` in the
            logger's folder for the run, and `snapshot_every` is 1/32 of the run.
        target: The keyword of `EMA`. It may be a submodule of the LightningModule, or the name of
            that submodule.

    Attributes:
        validate: Whether validation sees the average.
        ema: The average. It is None until `fit` begins or a checkpoint is loaded.

    Raises:
        ValueError: A keyword is unknown, or a value is bad.
    """

    # LightningCLI accepts only the keywords that are listed here, and checks each value against
    # its annotation before we can read it. So all are listed, and most are `Any`. The others need
    # their types for an override such as `--decay.sigma_rel=0.1`, or for a decay's import path.
    def __init__(
        self,
        decay: float | dict[str, Any] | Schedule | str | None = None,
        *,
        validate: Any = None,
        validation: Any = None,
        enabled: Any = None,
        posthoc: bool | dict[str, Any] | str | None = None,
        start_step: Any = None,
        update_after_step: Any = None,
        update_every: Any = None,
        device: Any = None,
        backup_device: Any = None,
        dtype: Any = None,
        mode: Any = None,
        fused: Any = None,
        include: list[str] | Filter | None = None,
        exclude: list[str] | Filter | None = None,
        buffers: list[str] | Filter | None = None,
        target: Any = None,
        target_names: Any = None,
        target_buffers: Any = None,
        store_in_target: Any = None,
        start_from: Any = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if isinstance(decay, dict) and "class_path" in decay:
            decay = _build_named_object(decay)
        config = {
            "decay": decay,
            "validation": validation,
            "enabled": enabled,
            "start_step": start_step,
            "update_after_step": update_after_step,
            "update_every": update_every,
            "device": device,
            "backup_device": backup_device,
            "dtype": dtype,
            "mode": mode,
            "fused": fused,
            "include": include,
            "exclude": exclude,
            "buffers": buffers,
            "target": target,
            "target_names": target_names,
            "target_buffers": target_buffers,
            "store_in_target": store_in_target,
            "start_from": start_from,
        }
        # The averages are made only once the module is sharded. This checks what needs no module.
        options = parse(config | unknown)
        self._is_enabled = options is not None
        self._options = options or {}  # the keywords of `EMA` that were given
        self._posthoc_options = checked_options(posthoc)
        validation = self._options.pop("validation", None)
        self.validate = self._is_enabled and _should_validate(validate, validation)
        self.ema: EMA | None = None
        self._run: Run | None = None
        # What each batch advances, from the start of a training to its end.
        self._steps: list[TrainerSteps | TrainerPostHoc] = []
        self._global_step = 0  # the trainer's step at the end of the last batch
        # "" for a trainer's first EMACallback, then "_1" and so on. It keeps their checkpoint keys
        # and their logged names apart.
        self._suffix = ""
        # The trainer's validating EMACallback, if that is another callback than this one.
        self._validating: EMACallback | None = None
        # Holds the block of `Run.showing_final` open from the start of an evaluation to its end.
        self._evaluation = ExitStack()

    @property
    def posthoc(self) -> PostHocEMA | None:
        """The result of `posthoc=`. It is None until `fit` begins or a checkpoint is loaded."""
        return self._run.posthoc if self._run else None

    def restore_live_weights(self) -> None:
        """Put the live weights back into the module after `fit`, in place of the average.

        The trainer then evaluates and saves the live weights. Call this on every rank.

        Raises:
            EMAError: Training is under way or ran in other processes, or the live weights no longer
                fit the module, as after a merge of its adapter. Nothing has changed.
        """
        if self._validating:
            # Only the validating callback has taken the live weights out of the module.
            self._validating.restore_live_weights()
        elif self._run:
            self._run.restore_live_weights()
        elif self.validate:
            raise EMAError(
                "This callback has not trained a module in this process, so it has no live "
                "weights. Under ddp_spawn they stay in the workers: call this from on_fit_end "
                'there, or load "current_model_state" of a checkpoint.'
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Connect the callback to the trainer, at the start of `fit` or of an evaluation."""
        self._find_place_among_callbacks(trainer)
        self._adopt_earlier_run(trainer, pl_module)
        connector.replace_dump_and_restore(trainer, _dump_checkpoint, _load_checkpoint)
        connector.call_after_the_loop(trainer, _end_training)
        if stage == "fit":
            # Put the live weights back now, before the trainer loads, casts or shards the module.
            run = self._find_run(pl_module)
            if run:
                run.prepare_to_train(partial(on_any_rank, trainer))
        else:
            keep_optimizer_proxies(trainer, pl_module)

    def _find_place_among_callbacks(self, trainer: Trainer) -> None:
        """Set `_suffix` and `_validating`. Raise if more than one EMACallback validates."""
        # Count the disabled callbacks too, so that turning one off changes no other's keys.
        callbacks = [each for each in trainer.callbacks if isinstance(each, EMACallback)]
        validating = [callback for callback in callbacks if callback.validate]
        if len(validating) > 1:
            raise ValueError(
                "Validation can see one average only. Pass validate=False to the other "
                "EMACallbacks."
            )
        keeps_posthoc = self._is_enabled and self._posthoc_options is not None
        if keeps_posthoc and validating and not self.validate:
            # That callback decides what the trainer saves, and keeps the live weights.
            raise ValueError("Give posthoc= to the EMACallback that validates, and to no other.")
        index = callbacks.index(self)
        self._suffix = f"_{index}" if index else ""
        if validating and validating[0] is not self:
            self._validating = validating[0]
        else:
            self._validating = None

    def _adopt_earlier_run(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take over the module's run, if this callback has replaced another one in the trainer.

        A module's `configure_callbacks` makes a new callback for each `fit`, `validate` and `test`.
        """
        callbacks_by_key = vars(trainer).setdefault(_CALLBACKS_ATTRIBUTE, {})
        earlier = callbacks_by_key.get(self._key)
        callbacks_by_key[self._key] = self
        if not earlier:
            return
        run = earlier._find_run(pl_module)
        if not run or self._find_run(pl_module):
            return
        if earlier._comparable_settings(pl_module) != self._comparable_settings(pl_module):
            warn(
                "This EMACallback has replaced one with other settings, so it starts from the "
                "module as it stands. To train on from the live weights, first call "
                "restore_live_weights() on the earlier callback."
            )
            return
        self.ema = run.ema
        self._run = run
        if "decay" in self._options:
            run.ema.decay = self._options["decay"]

    def _comparable_settings(self, pl_module: LightningModule) -> dict[str, object]:
        """Return the settings that must be equal for one callback to adopt another's run."""
        settings: dict[str, Any] = self._options | {"validate": self.validate}
        settings["enabled"] = self._is_enabled
        settings["posthoc"] = stable_repr(self._posthoc_options)
        # The new callback may bring another decay. Compare only whether a decay was given.
        settings["decay"] = "decay" in settings

        # A function may be defined anew for each callback, and two functions are never equal. So
        # compare the filters by the tensors that they pick, and `target_names` by its code.
        include = settings.pop("include", None)
        exclude = settings.pop("exclude", None)
        buffers = settings.pop("buffers", None)
        has_teacher = settings.get("target") is not None
        selection = Selection(include, exclude, buffers, has_teacher)
        entries = Scan(pl_module).entries
        settings["picked"] = [(selection.allows(each), selection.picks(each)) for each in entries]
        rename = settings.get("target_names")
        if callable(rename):
            settings["target_names"] = (stable_repr(rename), getattr(rename, "__code__", None))
        return settings

    @property
    def _key(self) -> str:
        """Return the key of this callback's average in a checkpoint."""
        return f"{AVERAGE_KEY}{self._suffix}"

    def _find_run(self, pl_module: LightningModule) -> Run | None:
        """Return this callback's run, or None if it has none or its run is of another module."""
        if self._run and self._run.is_for(pl_module):
            return self._run
        return None

    def _find_or_make_run(self, pl_module: LightningModule, is_loaded: bool = False) -> Run:
        """Return the module's run, or make a new average and its run.

        Call this only after `configure_model` has sharded the module. A new run replaces the run
        of any other module.

        Args:
            pl_module: The module to average.
            is_loaded: Whether a checkpoint's weights have just been loaded into the module.
        """
        run = self._find_run(pl_module)
        if run:
            return run
        options = self._options | teacher_options(pl_module, self._options)
        if is_loaded and is_inside(options["target"], pl_module):
            # The checkpoint has filled the teacher too, so the new average must not overwrite it.
            options["start_from"] = "target"
        ema = EMA(pl_module, **options)
        ema.validation = self.validate
        if self._run:
            self._run.give_up_waiting_weights()
        status = RunStatus.TRAINING if _is_fitting(pl_module.trainer) else RunStatus.ENDED
        run = Run(ema, status)
        if self._posthoc_options is not None:
            run.set_posthoc(self._make_posthoc(pl_module, self._posthoc_options))
        self.ema = ema
        self._run = run
        return run

    def _make_posthoc(
        self, pl_module: LightningModule, options: Mapping[str, object]
    ) -> TrainerPostHoc:
        """Collective. Return new post-hoc averages of the module."""
        trainer = pl_module.trainer
        directory = folder_of_the_run(trainer) / f"{SNAPSHOTS_FOLDER}{self._suffix}"
        return TrainerPostHoc(pl_module, {"process_group": group_of(trainer), **options}, directory)

    # Training

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the average, unless an earlier `fit` or a checkpoint's load has made it."""
        if self._is_enabled:
            self._find_or_make_run(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check that saves and validations can work, and attach the average to the optimizers."""
        if not self._is_enabled:
            return
        run = self._find_or_make_run(pl_module)
        _rehearse(trainer, run.ema)
        optimizers = optimizers_of(pl_module)
        if run.posthoc:
            for callback in _callbacks_of(trainer):
                run.posthoc.ignore_teacher_of(callback._find_or_make_run(pl_module).ema)
            run.posthoc.begin_training(optimizers, planned_steps(trainer), trainer.global_step)
        run.commit_to_training()
        self._steps = [TrainerSteps(average_of(run.ema), optimizers)]
        if run.posthoc:
            self._steps.append(run.posthoc)
        self._global_step = trainer.global_step

    def _end_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Step the average once if an optimizer has stepped tracked weights in this batch.

        Steps of other weights, such as those of a GAN's untracked critic, do not count. A second
        call for the same batch does nothing.
        """

        def has_stepped_master_copies() -> bool:
            """Return whether the trainer has stepped, though no optimizer holds a tracked weight.

            The optimizers are then taken to step master copies of the weights. This is asked only
            if no optimizer was seen to step tracked weights.
            """
            if trainer.global_step == self._global_step:
                return False
            average = average_of(self._find_or_make_run(pl_module).ema)
            return not optimizers_of_averaged_parameters(average, trainer.optimizers)

        for steps in self._steps:
            steps.end_batch(has_stepped_master_copies)
        self._global_step = trainer.global_step

    def _with_suffix(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return `metrics` under this callback's names, such as "ema_1/decay" for "ema/decay"."""
        return {name.replace("/", f"{self._suffix}/"): value for name, value in metrics.items()}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        """Step the average, and log `ema.metrics()`."""
        if not self._is_enabled:
            return
        self._end_batch(trainer, pl_module)
        ema = self._find_or_make_run(pl_module).ema
        metrics = self._with_suffix(ema.metrics())
        # Log CPU tensors. Lightning would copy a float to the device, and the host would then wait
        # for the device in each batch.
        tensors = {name: torch.tensor(value, device="cpu") for name, value in metrics.items()}
        pl_module.log_dict(tensors)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Detach the average. The module keeps the live weights until `_end_training`."""
        while self._steps:
            self._steps.pop().remove()
        if self._run:
            self._run.stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """End any evaluation's swap, and stop any training."""
        self._evaluation.close()
        if _is_fitting(trainer):
            self.on_train_end(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Return to the earlier ending, if this `fit` has left before it began to train."""
        if self._run and stage == "fit":
            # Lightning's Tuner loads back the checkpoint that it saved before its search, and then
            # leaves with no `on_fit_end`. So a load is no reason to skip the undo here.
            self._run.undo_preparation(also_after_a_load=True)
            self._run.stop()

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Put the final weights into the module, for a validation, a test or a prediction."""
        for steps in self._steps:
            # The swap holds back the optimizers' `eval()` and `train()`, so it must know the
            # present optimizers. The trainer may have replaced them since training started.
            steps.set_optimizers(optimizers_of(pl_module))
        run = self._find_run(pl_module)
        if run:
            self._evaluation.enter_context(run.showing_final())

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log `ema.health()`, unless the run has ended or this is the sanity check."""
        run = self._find_run(pl_module)
        if run and not run.has_ended and not trainer.sanity_checking:
            pl_module.log_dict(self._with_suffix(run.ema.health()), sync_dist=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give the module back the weights that it held before the evaluation."""
        self._evaluation.close()

    on_test_start = on_validation_start
    on_test_end = on_validation_end
    on_predict_start = on_validation_start
    on_predict_end = on_validation_end

    # Checkpoints

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        """Refuse a save by a trainer that has never called `setup`.

        This hook stores nothing. `_dump_checkpoint` does that, once `setup` has installed it.
        """
        if self._find_run(pl_module) and _CALLBACKS_ATTRIBUTE not in vars(trainer):
            raise EMAError(
                "This Trainer has not run yet, so its checkpoint would lack the average and the "
                "live weights. Save with the Trainer that has trained the module."
            )

    def _catch_up_for_a_save(self, trainer: Trainer) -> None:
        """Make the average and count the last batch, if our own hooks have yet to do so.

        A callback that is earlier in the trainer's list may save before our hook of the same name.
        """
        pl_module = trainer.lightning_module
        if _is_fitting(trainer) and trainer.state.status == "running":
            self._find_or_make_run(pl_module)
        batch_counts = trainer.fit_loop.epoch_loop.batch_progress.current
        last_batch_is_processed = batch_counts.processed == batch_counts.ready
        if last_batch_is_processed:
            self._end_batch(trainer, pl_module)


def _callbacks_of(trainer: Trainer) -> list[EMACallback]:
    """Return the trainer's EMACallbacks, apart from those that are turned off."""
    return [
        each for each in trainer.callbacks if isinstance(each, EMACallback) and each._is_enabled
    ]


def _build_named_object(entry: Mapping[str, Any]) -> Any:
    """Build the object that LightningCLI's `{class_path: ..., init_args: ...}` stands for.

    LightningCLI leaves that to us where an annotation allows a dict. It adds each override from the
    command line as a further key, such as "sigma_rel" or "init_args.sigma_rel".
    """
    overrides = dict(entry)
    make = resolve_name(overrides.pop("class_path"))
    keywords: dict[str, object] = {}
    for key in ("init_args", "dict_kwargs"):
        keywords.update(overrides.pop(key, None) or {})
    for key, value in overrides.items():
        keywords[key.removeprefix("init_args.")] = value
    return make(**keywords)


def _should_validate(validate: object, validation: bool | str | None) -> bool:
    """Return whether a callback validates its average, given the two names of that setting.

    Args:
        validate: The keyword `validate`, as it was written.
        validation: The keyword `validation`, as `parse` has read it.
    """
    try:
        read = parse({"validation": validate}) or {}
    except ValueError:
        raise ValueError(f"validate must be true or false, not {validate!r}.") from None
    given = {read.get("validation"), validation} - {None}
    if "both" in given:
        raise ValueError(
            'validation="both" is only for the transformers trainer. Lightning validates one set '
            "of weights: give true for the average, or false for the live weights."
        )
    if len(given) > 1:
        raise ValueError("validation stands for validate, and they differ. Give one.")
    return bool(given.pop()) if given else True


def _is_fitting(trainer: Trainer) -> bool:
    return bool(trainer.state.fn == "fit")


def _end_training(trainer: Trainer) -> None:
    """Write the average into the module, if the loop that has just ended was that of `fit`.

    No hook of a callback runs at the right time for this. Our `on_train_end` comes before the
    module's, which expects the live weights. Our `on_fit_end` comes after that of an earlier
    callback, which expects the average.
    """
    if not _is_fitting(trainer):
        return
    pl_module = trainer.lightning_module
    for callback in _callbacks_of(trainer):
        run = callback._find_or_make_run(pl_module)
        if run.posthoc:
            run.posthoc.end_training()
        run.end_training(optimizers_of(pl_module))


def _dump_checkpoint(trainer: Trainer, weights_only: bool | None = None) -> Checkpoint:
    """Collective. Return a checkpoint, in place of the connector's `dump_checkpoint`.

    One call serves all EMACallbacks of the trainer.
    """
    runs = {}
    validating_state_key = None
    for callback in _callbacks_of(trainer):
        callback._catch_up_for_a_save(trainer)
        run = callback._find_run(trainer.lightning_module)
        if not run:
            continue
        if not weights_only and not run.can_be_saved(partial(on_any_rank, trainer)):
            continue
        runs[callback._key] = run
        if run.decides_final_weights:
            validating_state_key = callback.state_key
    if weights_only:
        return saving.dump_weights_only(trainer, runs)
    return saving.dump_full(trainer, runs, validating_state_key)


def _load_checkpoint(trainer: Trainer) -> None:
    """Collective. Load the weights and the averages, in place of the connector's `restore_model`.

    One call serves all EMACallbacks of the trainer.
    """
    checkpoint = connector.checkpoint_being_loaded(trainer)
    if not checkpoint:
        return
    callbacks = _callbacks_of(trainer)
    pl_module = trainer.lightning_module
    if swap.open_swaps_on(pl_module.modules()):
        raise EMAError(
            f"Cannot load {trainer.ckpt_path} while averaged weights are applied to the module, as "
            "they are in a post-hoc search. Call validate(module, ...) with no ckpt_path. With no "
            "module, Lightning loads its best checkpoint."
        )

    has_only_weights = "lr_schedulers" not in checkpoint
    has_a_trained_average = any(callback.ema and callback.ema.step for callback in callbacks)
    if _is_fitting(trainer) and has_only_weights and has_a_trained_average:
        # Lightning refuses this too, but only after the load has replaced weights and averages.
        raise EMAError(
            f"{trainer.ckpt_path} has only the weights, so fit() cannot resume from it. Give it a "
            "full checkpoint, or load the weights into the module and call fit() with no ckpt_path."
        )

    def get_runs() -> dict[str, Run]:
        return {
            callback._key: callback._find_or_make_run(pl_module, is_loaded=True)
            for callback in callbacks
        }

    validates = any(_validates(callback) for callback in callbacks)
    loading.load_checkpoint(trainer, get_runs, validates)


def _validates(callback: EMACallback) -> bool:
    """Return whether the trainer evaluates the callback's average, which may not exist yet."""
    if callback.ema:
        return bool(callback.ema.validation)
    return bool(callback.validate)


def _rehearse(trainer: Trainer, ema: EMA) -> None:
    """Collective. Try what the first validation and the first full checkpoint will need."""
    saves = any(_saves_full_checkpoints(callback) for callback in trainer.checkpoint_callbacks)
    if saves:
        # Called only for its error, if this version of Lightning lacks the flag that a save needs.
        saves_shards(trainer.strategy)
    if trainer.world_size > 1 and (saves or trainer.enable_validation):
        needed_for = "its checkpoints" if saves else "its validations"
        with _rehearsal.rehearsing(needed_for) as ranks:
            _rehearsal.try_reading(ranks, ema)


def _saves_full_checkpoints(callback: Any) -> bool:
    """Return whether one of Lightning's checkpoint callbacks will store the average.

    A callback without the attributes of `ModelCheckpoint` is assumed to do so.
    """
    if getattr(callback, "save_weights_only", False):
        return False
    if getattr(callback, "save_top_k", 1) != 0:
        return True
    return bool(callback.save_last)
