"""The average as a callback for Lightning, under either of its two package names."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .._base import arguments
from .._base.messages import stable_repr
from .._core.average.holder import average_of
from .._core.average.step_rule import StepRule
from .._core.hooks.optimizers import holding_averaged
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model.filters import Selection
from .._core.model.scan import Scan
from ..ema import EMA
from ..errors import EMAError, warn
from ..schedules import Schedule
from . import _rehearsal, missing_extra
from ._lightning import connector, loading, saving
from ._lightning.keys import AVERAGE_KEY
from ._lightning.strategies import (
    keep_optimizer_proxies,
    on_any_rank,
    optimizers_of,
    saves_shards,
)
from ._lightning.teacher import is_inside, teacher_options
from ._run import Run, Stage

__all__ = ["EMACallback"]

# Each package takes only subclasses of its own Callback.
_BASES = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise missing_extra("lightning")

# On a trainer: the callbacks that it has last set up, by their keys in a checkpoint. A trainer
# that has not run yet lacks this attribute.
_CALLBACKS = "_fsdp_ema_callbacks"
_FILTERS = ("include", "exclude", "buffers")


class EMACallback(*_BASES):  # type: ignore[misc]
    """Keeps an `EMA` of the module, and stores it in the trainer's checkpoints.

    When `fit` ends, the module holds the average. Apart from `restore_live_weights`, the methods
    are Lightning's hooks, for the trainer to call.

    Args:
        decay: A number or a schedule. None is the default of `EMA`.
        validate: Whether validation sees the average. It is then also the `state_dict` of each
            checkpoint, and what the module holds after `fit`.
        **ema_options: Keywords of `EMA`. `target` may be a submodule of the LightningModule, or
            its name there.

    Attributes:
        validate: As given.
        ema: The average. It is None until `fit` begins or a checkpoint is loaded.

    Raises:
        ValueError: `decay` or `validate` is bad.
        TypeError: A keyword is none of `EMA`'s.
    """

    def __init__(
        self, decay: float | Schedule | None = None, *, validate: bool = True, **ema_options: Any
    ) -> None:
        super().__init__()
        self._options = {"decay": decay, **ema_options}
        inspect.signature(EMA).bind(None, **self._options)
        StepRule.checked(
            decay, ema_options.get("start_step", 0), ema_options.get("update_every", 1)
        )
        self.validate = arguments.choice("validate", validate, True, False)
        self.ema: EMA | None = None
        self._run: Run | None = None
        self._steps: TrainerSteps | None = None
        self._global_step = 0  # at the end of the last batch
        self._suffix = ""
        self._validating: EMACallback | None = None  # another callback, if that one validates
        self._evaluation = ExitStack()  # open from the start of an evaluation to its end

    def restore_live_weights(self) -> None:
        """After `fit`, put the live weights back into the module, in place of the average.

        The trainer then evaluates and saves those. Call it on every rank.

        Raises:
            EMAError: Training is under way or ran in other processes, or the live weights no longer
                fit the module, as after a merge of its adapter. Nothing has changed.
        """
        if self._validating:
            self._validating.restore_live_weights()
        elif self._run:
            self._run.restore_live_weights()
        elif self.validate:
            raise EMAError(
                "This callback has not trained a module in this process, so it has no live "
                "weights. Under ddp_spawn they stay in the workers: call this from on_fit_end "
                'there, or load "current_model_state" of a checkpoint.'
            )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        siblings = _callbacks_of(trainer)
        if sum(each.validate for each in siblings) > 1:
            raise ValueError(
                "Validation can see one average only. Pass validate=False to the other "
                "EMACallbacks."
            )
        self._suffix = f"_{index}" if (index := siblings.index(self)) else ""
        self._validating = next((c for c in siblings if c.validate and c is not self), None)
        self._succeed_earlier_callback(trainer, pl_module)
        connector.take_over(trainer, _dump_checkpoint, _load_checkpoint)
        connector.call_after_the_loop(trainer, _end_training)
        # Now, before the trainer loads, casts or shards the module.
        if stage == "fit" and (run := self._find_run(pl_module)):
            run.prepare_to_train(partial(on_any_rank, trainer))
        if stage != "fit":
            keep_optimizer_proxies(trainer, pl_module)

    def _succeed_earlier_callback(self, trainer: Any, pl_module: Any) -> None:
        """Go on with the module's run, if this callback has replaced another in the trainer.

        A module's `configure_callbacks` makes a new one for each `fit`, `validate` and `test`.
        """
        by_key = vars(trainer).setdefault(_CALLBACKS, {})
        earlier, by_key[self._key] = by_key.get(self._key), self
        run = earlier and earlier._find_run(pl_module)
        if not run or self._find_run(pl_module):
            return
        if earlier._settings(pl_module) != self._settings(pl_module):
            warn(
                "This EMACallback has replaced one with other settings, so it starts from the "
                "module as it stands. To train on from the live weights, first call "
                "restore_live_weights() on the earlier callback."
            )
            return
        self.ema, self._run = run.ema, run
        if self._options["decay"] is not None:
            run.ema.decay = self._options["decay"]

    def _settings(self, pl_module: Any) -> dict[str, object]:
        """Return what must be equal for another callback to go on with this one's average."""
        settings = self._options | {"validate": self.validate}
        settings["decay"] = settings["decay"] is None
        # A function may be defined anew for each callback, so filters count by what they pick.
        include, exclude, buffers = (settings.pop(name, None) for name in _FILTERS)
        selection = Selection(include, exclude, buffers, settings.get("target") is not None)
        entries = Scan(pl_module).entries
        settings["picked"] = [(selection.allows(each), selection.picks(each)) for each in entries]
        if callable(rename := settings.get("target_names")):
            settings["target_names"] = stable_repr(rename), getattr(rename, "__code__", None)
        return settings

    @property
    def _key(self) -> str:
        return f"{AVERAGE_KEY}{self._suffix}"

    def _find_run(self, pl_module: Any) -> Run | None:
        return self._run if self._run and self._run.is_for(pl_module) else None

    def _find_or_make_run(self, pl_module: Any, is_loaded: bool = False) -> Run:
        """Return the module's run, or make one. Call it after `configure_model` has sharded."""
        if run := self._find_run(pl_module):
            return run
        options = self._options | teacher_options(pl_module, self._options)
        if is_loaded and is_inside(options["target"], pl_module):
            options["start_from"] = "target"  # the checkpoint has filled the teacher too
        ema = EMA(pl_module, **options)
        ema.validation = self.validate
        if self._run:
            self._run.give_up_waiting_weights()
        stage = Stage.TRAINING if _is_fitting(pl_module.trainer) else Stage.ENDED
        self.ema, self._run = ema, Run(ema, stage)
        return self._run

    # Training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._find_or_make_run(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run = self._find_or_make_run(pl_module)
        _rehearse(trainer, run.ema)
        run.commit_to_training()
        self._steps = TrainerSteps(average_of(run.ema), optimizers_of(pl_module))
        self._global_step = trainer.global_step

    def _end_batch(self, trainer: Any, pl_module: Any) -> None:
        """One step for a batch in which tracked weights were stepped. A critic's steps are not."""

        def has_stepped_master_copies() -> bool:
            if trainer.global_step == self._global_step:
                return False
            average = average_of(self._find_or_make_run(pl_module).ema)
            return not holding_averaged(average, trainer.optimizers)

        if self._steps:
            self._steps.end_batch(has_stepped_master_copies)
            self._global_step = trainer.global_step

    def _named(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name.replace("/", f"{self._suffix}/"): value for name, value in metrics.items()}

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._end_batch(trainer, pl_module)
        metrics = self._named(self._find_or_make_run(pl_module).ema.metrics())
        # Of a float, Lightning would make a tensor on the device, and the host would wait for it.
        pl_module.log_dict({k: torch.tensor(value, device="cpu") for k, value in metrics.items()})

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._steps.remove()
        self._steps = None
        if self._run:
            self._run.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._evaluation.close()
        if _is_fitting(trainer):
            self.on_train_end(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Lightning's Tuner loads back what it has saved, and then leaves with no `on_fit_end`.
        if self._run and stage == "fit":
            self._run.undo_preparation(also_after_a_load=True)
            self._run.stop()

    # Evaluation

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._steps.follow(optimizers_of(pl_module))
        if run := self._find_run(pl_module):
            self._evaluation.enter_context(run.showing_final())

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        run = self._find_run(pl_module)
        if run and not run.has_ended and not trainer.sanity_checking:
            pl_module.log_dict(self._named(run.ema.health()), sync_dist=True)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._evaluation.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Checkpoints

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._find_run(pl_module) and _CALLBACKS not in vars(trainer):
            raise EMAError(
                "This Trainer has not run yet, so its checkpoint would lack the average and the "
                "live weights. Save with the Trainer that has trained the module."
            )

    def _catch_up_for_a_save(self, trainer: Any) -> None:
        """Make the average and count the last batch, if an earlier callback saves before we do."""
        pl_module = trainer.lightning_module
        if _is_fitting(trainer) and trainer.state.status == "running":
            self._find_or_make_run(pl_module)
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        if batches.processed == batches.ready:
            self._end_batch(trainer, pl_module)


def _callbacks_of(trainer: Any) -> list[EMACallback]:
    return [each for each in trainer.callbacks if isinstance(each, EMACallback)]


def _is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit")


def _end_training(trainer: Any) -> None:
    """Write the average into the module, if the loop that has ended was that of `fit`.

    No hook of ours would do. The module's `on_train_end` comes after ours, and expects the live
    weights. An earlier callback's `on_fit_end` comes before ours, and expects the average.
    """
    if _is_fitting(trainer):
        pl_module = trainer.lightning_module
        for callback in _callbacks_of(trainer):
            callback._find_or_make_run(pl_module).end_training(optimizers_of(pl_module))


def _dump_checkpoint(trainer: Any, weights_only: bool | None = None) -> dict[str, Any]:
    """Stand in for the connector's `dump_checkpoint`, for all callbacks of the trainer."""
    runs, state_key = {}, None
    for callback in _callbacks_of(trainer):
        callback._catch_up_for_a_save(trainer)
        run = callback._find_run(trainer.lightning_module)
        if run and (weights_only or run.can_be_saved(partial(on_any_rank, trainer))):
            runs[callback._key] = run
            state_key = callback.state_key if run.decides_final_weights else state_key
    if weights_only:
        return saving.dump_weights_only(trainer, runs)
    return saving.dump_full(trainer, runs, state_key)


def _load_checkpoint(trainer: Any) -> None:
    """Stand in for the connector's `restore_model`, for all callbacks of the trainer."""
    checkpoint = connector.checkpoint_being_loaded(trainer)
    if not checkpoint:
        return
    callbacks, pl_module = _callbacks_of(trainer), trainer.lightning_module
    has_only_weights = "lr_schedulers" not in checkpoint
    has_an_average = any(each.ema and each.ema.step for each in callbacks)
    if _is_fitting(trainer) and has_only_weights and has_an_average:
        # Lightning refuses this too, but only after the load has replaced weights and averages.
        raise EMAError(
            f"{trainer.ckpt_path} has only the weights, so fit() cannot resume from it. Give it a "
            "full checkpoint, or load the weights into the module and call fit() with no ckpt_path."
        )

    def get_runs() -> dict[str, Run]:
        return {each._key: each._find_or_make_run(pl_module, is_loaded=True) for each in callbacks}

    validates = any(each.ema.validation if each.ema else each.validate for each in callbacks)
    loading.load_checkpoint(trainer, get_runs, validates)


def _rehearse(trainer: Any, ema: EMA) -> None:
    """Collective. Try what the first validation and the first full checkpoint will need."""
    saves = any(map(_saves_full_checkpoints, trainer.checkpoint_callbacks))
    if saves:
        saves_shards(trainer.strategy)  # only for its refusal of an unknown Lightning
    if trainer.world_size > 1 and (saves or trainer.enable_validation):
        with _rehearsal.rehearsing("its checkpoints" if saves else "its validations") as ranks:
            _rehearsal.try_reading(ranks, ema)


def _saves_full_checkpoints(callback: Any) -> bool:
    """Tell whether a checkpoint callback will store the average. An unknown kind may."""
    if getattr(callback, "save_weights_only", False):
        return False
    return getattr(callback, "save_top_k", 1) != 0 or bool(callback.save_last)
