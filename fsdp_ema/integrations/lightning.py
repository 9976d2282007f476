"""The average as a callback for Lightning, under either of its two package names."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .._base import arguments
from .._comm import agreement, collective, mesh_collectives, replicas
from .._comm.ranks import Ranks
from .._comm.replicas import Held
from .._core.average import loading, stored_form
from .._core.average.average import Average, Use
from .._core.average.holder import average_of
from .._core.average.step_rule import StepRule
from .._core.hooks.optimizers import holding_averaged
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.torch import aliasing, chunking, dtensor, layouts
from .._core.torch.module_internals import without_wrappers
from .._storage import filesystem
from .._weights import load_weights, other_libraries
from .._weights.checkpoint_keys import MODEL_IS_AVERAGE
from ..checkpoint import ModelState
from ..checkpoint._format import manifest
from ..checkpoint._format.reader import Reader
from ..checkpoint._items.average_item import AverageItem
from ..checkpoint._items.plan import LoadPlan
from ..ema import EMA
from ..errors import EMAError, warn
from ..schedules import Schedule
from . import missing_extra
from ._lightning.teacher import is_inside, teacher_options

__all__ = ["EMACallback"]

# Each package takes only subclasses of its own Callback.
_BASES = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _BASES:
    raise missing_extra("lightning")

_LOADING = "load the average from ckpt_path"
# Where the live weights go, as with Lightning's own WeightAveraging, when the average is the model.
_LIVE_KEY = "current_model_state"


class EMACallback(*_BASES):  # type: ignore[misc]
    """Keeps an `EMA` of the module, and stores it in the trainer's checkpoints.

    Its methods are Lightning's hooks, for the trainer to call.

    Args:
        decay: A number or a schedule. None is the default of `EMA`.
        validate: Whether validation, test and predict see the average. It is then also the
            `state_dict` of each checkpoint.
        **ema_options: Keywords of `EMA`. `target` may be a submodule of the LightningModule, or
            its name there.

    Attributes:
        validate: As given.
        ema: The average. It is None until the trainer has set up the module.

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
        self._steps: TrainerSteps | None = None
        self._global_step = 0  # at the end of the last batch
        self._suffix = ""
        self._restored = self._swapped = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        siblings = [each for each in trainer.callbacks if isinstance(each, EMACallback)]
        if sum(each.validate for each in siblings) > 1:
            raise ValueError(
                "Validation can see one average only. Pass validate=False to the other "
                "EMACallbacks."
            )
        self._suffix = f"_{index}" if (index := siblings.index(self)) else ""
        self._restored = False
        # Lightning reads the weights before it calls any hook, and for save_weights_only it calls
        # none. So the one method that makes every checkpoint gets a wrapper.
        connector = trainer._checkpoint_connector
        if self.validate:
            dump = partial(type(connector).dump_checkpoint, connector)
            connector.dump_checkpoint = partial(self._dump_checkpoint, trainer, dump)

    def _ema_for(self, pl_module: Any) -> EMA:
        """Made on first use, which is after `configure_model` has sharded the module."""
        if self.ema is None or not average_of(self.ema).is_for(pl_module):
            options = self._options | teacher_options(pl_module, self._options)
            # A teacher inside the module may have been loaded from ckpt_path by now.
            is_loaded = (
                pl_module._trainer
                and pl_module.trainer.ckpt_path
                and is_inside(options["target"], pl_module)
            )
            if is_loaded:
                options["start_from"] = "target"
            self.ema = EMA(pl_module, **options)
            self.ema.validation = self.validate
        return self.ema

    def _ready(self, trainer: Any, pl_module: Any) -> EMA:
        ema = self._ema_for(pl_module)
        if trainer.ckpt_path and not self._restored:
            if trainer.state.fn == "fit":
                warn(f"{trainer.ckpt_path} holds no average, so it starts from the loaded weights.")
            average_of(ema).reset(trainer.global_step, from_loaded_teacher=True)
            self._restored = True
        return ema

    # Training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._ema_for(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ema = self._ready(trainer, pl_module)
        self._steps = TrainerSteps(average_of(ema), _optimizers(pl_module))
        self._global_step = trainer.global_step

    def _end_batch(self, trainer: Any, pl_module: Any) -> None:
        """One step for a batch in which tracked weights were stepped. A critic's steps are not."""

        def has_stepped_master_copies() -> bool:
            if trainer.global_step == self._global_step:
                return False
            return not holding_averaged(average_of(self._ema_for(pl_module)), trainer.optimizers)

        if self._steps:
            self._steps.end_batch(has_stepped_master_copies)
            self._global_step = trainer.global_step

    def _named(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name.replace("/", f"{self._suffix}/"): value for name, value in metrics.items()}

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._end_batch(trainer, pl_module)
        metrics = self._named(self._ema_for(pl_module).metrics())
        # Of a float, Lightning would make a tensor on the device, and the host would wait for it.
        pl_module.log_dict({k: torch.tensor(value, device="cpu") for k, value in metrics.items()})

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            pl_module.log_dict(self._named(self._ema_for(pl_module).health()), sync_dist=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._steps.remove()
        self._steps = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._swap_out(trainer, pl_module)
        self.on_train_end(trainer, pl_module)

    # Evaluation

    def _swap_in(self, trainer: Any, pl_module: Any) -> None:
        ema = self._ready(trainer, pl_module)
        if self._steps:
            self._steps.follow(_optimizers(pl_module))
        if ema.validation:
            ema.apply_shadow()
            self._swapped = True

    def _swap_out(self, trainer: Any, pl_module: Any) -> None:
        if self._swapped and self.ema:
            self._swapped = False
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

    def _dump_checkpoint(
        self,
        trainer: Any,
        dump: Callable[[bool | None], dict[str, Any]],
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        ema = self.ema
        if ema is None or not ema.validation or self not in trainer.callbacks:
            return dump(weights_only)
        ema.restore()
        try:
            if not weights_only:
                return dump(weights_only)
            with ema.apply_to_model():
                checkpoint = dump(weights_only)
                checkpoint["state_dict"] = _outlasting_the_swap(checkpoint["state_dict"], ema)
            return checkpoint | {MODEL_IS_AVERAGE: True}
        finally:
            if self._swapped:
                ema.apply_shadow()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        ema, sharded = self._ema_for(pl_module), _saves_shards(trainer.strategy)
        average, batches = average_of(ema), trainer.fit_loop.epoch_loop.batch_progress.current
        if batches.processed == batches.ready:  # an earlier callback saves at the end of a batch
            self._end_batch(trainer, pl_module)
        with collective.call("Trainer.save_checkpoint", None) as ranks:
            scan = agreement.scan_together(ranks, average, "save the average", live=True)
            state = average.state(scan, Use.KEEP)
            held = {
                name: Held(shard, dict(chunking.chunks(name, shard)), compare=True)
                for name, shard in state["shadow"].items()
                if not scan.by_name[name].is_buffer and layouts.mesh_size(shard) < ranks.size
            }
            replicas.refuse_differing(
                replicas.assign(ranks, replicas.claims(ranks, held)).differing
            )
            if not sharded:
                state = mesh_collectives.whole_state(state, keep=ranks.rank == 0)
            metas = (meta for _, meta in ranks.distinct(state["meta"]))
            state["meta"] = stored_form.merge_metas(metas)
        # Only the state dict goes through DCP. The rest is pickled by rank 0.
        holder = checkpoint["state_dict"] if sharded else checkpoint
        if ema.validation:
            with ema.apply_to_model():
                averaged = _outlasting_the_swap(trainer.strategy.lightning_module_state_dict(), ema)
            live = {
                key: checkpoint["state_dict"][key]
                for key in averaged
                if key in checkpoint["state_dict"]
            }
            if self._swapped:  # the swap goes on while Lightning writes the checkpoint
                live = _outlasting_the_swap(live, ema)
            checkpoint["state_dict"].update({key: averaged[key] for key in live})
            holder[_LIVE_KEY] = live
            # With an entry here, Lightning warns whoever resumes without this callback.
            checkpoint["callbacks"][self.state_key] = {MODEL_IS_AVERAGE: True}
        holder[self._key] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        average, step = average_of(self._ema_for(pl_module)), checkpoint.get("global_step", 0)
        with collective.call("Trainer.fit(ckpt_path=...)", None) as ranks:
            if reader := _open_shards(ranks, trainer):
                self._restored = self._load_shards(ranks, reader, average, pl_module)
            theirs = None if self._restored else _average_of_another_callback(checkpoint, pl_module)
            if self._key not in checkpoint and theirs:
                ranks.together(lambda: load_weights.plan_load(average, theirs, step), _LOADING)()
                self._restored = True
            if _LIVE_KEY in checkpoint and not self._suffix:
                live = checkpoint[_LIVE_KEY]
                ranks.together(lambda: _load_live(trainer, pl_module, live), _LOADING)
            if self._key in checkpoint:
                state = checkpoint[self._key]
                ranks.together(
                    lambda: loading.plan_state(average, state, reset_missing=True), _LOADING
                )()
                self._restored = True

    def _load_shards(self, ranks: Ranks, reader: Reader, average: Average, pl_module: Any) -> bool:
        """Returns whether the checkpoint has this callback's average."""
        plan = LoadPlan(ranks, reader, reset_missing=True)
        average_key, live_key = f"state_dict.{self._key}", f"state_dict.{_LIVE_KEY}"

        def make_plan() -> None:
            if reader.has(live_key) and not self._suffix:
                ModelState(pl_module).plan_load(live_key, plan)
            if reader.has(average_key):
                AverageItem(average).plan_load(average_key, plan)

        ranks.together(make_plan, _LOADING)
        plan.run()
        return reader.has(average_key)


def _outlasting_the_swap(state: dict[str, Any], ema: EMA) -> dict[str, Any]:
    """`state`, with copies in place of the model's memory that either end of a swap overwrites."""
    average = average_of(ema)
    changing = [e for e in average.scan().entries if e.is_buffer or e.name in average.tensors]
    to_copy = {aliasing.key_of(entry.tensor) for entry in changing}
    copies: dict[object, Tensor] = {}  # by the memory, which keeps the ties
    outlasting = copy(state)
    for key, value in state.items():
        if (tie := aliasing.key_of(value)) in to_copy:
            if tie not in copies:
                copies[tie] = dtensor.clone(value, device="cpu")
            outlasting[key] = copies[tie]
    return outlasting


def _open_shards(ranks: Ranks, trainer: Any) -> Reader | None:
    """Collective. None unless the checkpoint that is being loaded is a DCP folder."""
    if not _is_model_parallel(trainer.strategy):
        return None
    path = arguments.path("ckpt_path", trainer.ckpt_path)
    if not ranks.on_rank_zero(lambda: manifest.is_checkpoint(filesystem.children(path)), _LOADING):
        return None
    return ranks.together(lambda: Reader(path), _LOADING)


def _average_of_another_callback(checkpoint: Mapping[str, Any], pl_module: Any) -> object:
    if _LIVE_KEY in checkpoint and "fsdp_ema" not in checkpoint:
        # Lightning's WeightAveraging stores the average as the model, which is loaded by now.
        return ModelState(pl_module).state_dict()
    return other_libraries.of_a_lightning_callback(checkpoint)


def _load_live(trainer: Any, pl_module: Any, live: Mapping[str, Any]) -> None:
    if _is_model_parallel(trainer.strategy):
        ModelState(pl_module).load_state_dict({without_wrappers(k): v for k, v in live.items()})
    else:
        pl_module.load_state_dict(live, strict=pl_module.strict_loading)


def _optimizers(pl_module: Any) -> list[Any]:
    """As the module's own hooks get them."""
    proxies = pl_module.optimizers()
    return proxies if isinstance(proxies, list) else [proxies]


def _is_model_parallel(strategy: Any) -> bool:
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)


def _saves_shards(strategy: Any) -> bool:
    """Whether the strategy writes checkpoints with DCP. Only a private flag tells."""
    if not _is_model_parallel(strategy):
        return False
    if (flag := getattr(strategy, "_save_distributed_checkpoint", None)) is None:
        raise EMAError(
            "This version of Lightning does not tell whether it saves shards or one file, so the "
            "average could be stored wrongly. Use a version that the manual names, or upgrade "
            "fsdp_ema."
        )
    return flag
