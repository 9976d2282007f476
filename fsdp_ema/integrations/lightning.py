"""The average as a callback for Lightning, under either of its two package names."""

import inspect
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from .._average import across_ranks, planning, stored_form
from .._average.engine import Engine, engine_of
from .._average.optimizer_hooks import Handle, holding_averaged
from .._average.step_rule import StepRule
from .._base import arguments, collective, replicas, sharding, storage
from .._base.collective import Ranks
from .._base.internals import without_wrappers
from .._model.scan import Scan, unwrap
from ..checkpoint import ModelState
from ..checkpoint._format import manifest
from ..checkpoint._items.average import AverageItem
from ..checkpoint._read.plan import Plan
from ..checkpoint._read.reader import Reader
from ..ema import EMA
from ..errors import EMAError, listing, nearest, warn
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

    Its methods are Lightning's hooks, for the trainer to call.

    Args:
        decay: A number, or a schedule.
        validate: Whether validation, test and predict see the average.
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
        self, decay: float | Schedule = 0.9999, *, validate: bool = True, **ema_options: Any
    ) -> None:
        super().__init__()
        self._options = {"decay": decay, **ema_options}
        inspect.signature(EMA).bind(None, **self._options)
        StepRule.checked(
            decay, ema_options.get("start_step", 0), ema_options.get("update_every", 1)
        )
        self.validate = arguments.choice("validate", validate, True, False)
        self.ema: EMA | None = None
        self._handle: Handle | None = None
        self._suffix = ""
        self._restored = self._swapped = False
        self._shadowed_save: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        siblings = [each for each in trainer.callbacks if isinstance(each, EMACallback)]
        if sum(each.validate for each in siblings) > 1:
            raise ValueError(
                "Validation can see one average only. Pass validate=False to the other "
                "EMACallbacks."
            )
        self._suffix = f"_{index}" if (index := siblings.index(self)) else ""
        self._restored = False
        if any(getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks):
            warn(
                "With save_weights_only=True, Lightning leaves the average out of checkpoints. "
                "Turn it off, or call export() on the callback's ema."
            )

    def _average(self, pl_module: Any) -> EMA:
        """Made on first use, which is after `configure_model` has sharded the module."""
        if self.ema is None or not engine_of(self.ema).is_for(pl_module):
            self.ema = EMA(pl_module, **self._options | _target_options(pl_module, self._options))
            self.ema.validation = self.validate
        return self.ema

    def _ready(self, trainer: Any, pl_module: Any) -> EMA:
        ema = self._average(pl_module)
        if trainer.ckpt_path and not self._restored:
            warn(f"{trainer.ckpt_path} holds no average, so it starts from the loaded weights.")
            ema.reset(trainer.global_step)
            self._restored = True
        return ema

    # Training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._average(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ema = self._ready(trainer, pl_module)
        # A discriminator's steps are not those of the generator's average.
        proxies = pl_module.optimizers()  # as the module's own hooks get them
        optimizers = proxies if isinstance(proxies, list) else [proxies]
        self._handle = ema.attach(holding_averaged(engine_of(ema), optimizers) or optimizers)

    def _named(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name.replace("/", f"{self._suffix}/"): value for name, value in metrics.items()}

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        metrics = self._named(self._average(pl_module).metrics())
        # Of a float, Lightning would make a tensor on the device, and the host would wait for it.
        pl_module.log_dict({k: torch.tensor(value, device="cpu") for k, value in metrics.items()})

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            pl_module.log_dict(self._named(self._average(pl_module).health()), sync_dist=True)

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
        if not ema.validation:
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
        engine, sharded = engine_of(self._average(pl_module)), _saves_shards(trainer.strategy)
        with collective.call("Trainer.save_checkpoint", None) as ranks:
            scan = across_ranks.scan_together(ranks, engine, "save the average", live=True)
            shards = engine.shards(scan)
            claims = {
                name: replicas.claims(ranks, shard, sharding.chunks(name, shard), compare=True)
                for name, shard in shards.items()
                if not scan.by_name[name].is_buffer and sharding.mesh_size(shard) < ranks.size
            }
            replicas.refuse_differing(replicas.assign(ranks, claims).differing)
            state = engine.state(scan, shards if sharded else engine.whole(scan, ranks.rank == 0))
            metas = (meta for _, meta in ranks.distinct(state["meta"]))
            state["meta"] = stored_form.merge_metas(metas)
        # Only the state dict goes through DCP. The rest is pickled by rank 0.
        (checkpoint["state_dict"] if sharded else checkpoint)[self._key] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        engine, step = engine_of(self._average(pl_module)), checkpoint.get("global_step", 0)
        doing = "load the average from ckpt_path"
        places = [checkpoint, *checkpoint.get("callbacks", {}).values()]
        theirs = [p[_OLDER_KEY] for p in places if isinstance(p, Mapping) and p.get(_OLDER_KEY)]
        # Lightning's WeightAveraging stores the average as the model, which is loaded by now.
        live = checkpoint.get("current_model_state")
        theirs += [] if live is None else [ModelState(pl_module).state_dict()]
        with collective.call("Trainer.fit(ckpt_path=...)", None) as ranks:
            if self._key in checkpoint:
                state = checkpoint[self._key]
                ranks.together(
                    lambda: planning.plan_state(engine, state, reset_missing=True), doing
                ).run()
            elif theirs:
                started = step >= engine.rule.start_step
                load = ranks.together(
                    lambda: started and planning.plan_weights(engine, theirs[0], step), doing
                )
                if load:
                    load.run()
                if live is not None:
                    ranks.together(lambda: ModelState(pl_module).load_state_dict(live), doing)
                if not load:
                    engine.reset(step)
            elif not self._load_shards(ranks, engine, trainer, doing):
                return
        self._restored = True

    def _load_shards(self, ranks: Ranks, engine: Engine, trainer: Any, doing: str) -> bool:
        if not _is_model_parallel(trainer.strategy):
            return False
        path = arguments.path("ckpt_path", trainer.ckpt_path)
        if not ranks.on_rank_zero(lambda: manifest.is_checkpoint(storage.children(path)), doing):
            return False
        reader, key = ranks.together(lambda: Reader(path), doing), f"state_dict.{self._key}"
        if not reader.has(key):
            return False
        plan = Plan(ranks, reader, reset_missing=True)
        ranks.together(lambda: AverageItem(engine).plan_load(key, plan), doing)
        plan.run()
        return True


def _target_options(pl_module: nn.Module, options: Mapping[str, Any]) -> dict[str, Any]:
    """For a teacher inside the module: the teacher itself, and which submodule it follows."""
    target = options.get("target")
    submodules = {without_wrappers(name): each for name, each in pl_module.named_modules()}
    if isinstance(target, str):
        if target not in submodules:
            raise ValueError(f"target={target!r} is no submodule. {nearest(target, submodules)}")
        target = submodules[target]
    is_inside = isinstance(target, nn.Module) and unwrap(target) in submodules.values()
    if not is_inside or options.get("target_names") is not None or target is pl_module:
        return {"target": target}
    assert target is not None
    prefix = _student_prefix(Scan(pl_module), Scan(target))
    return {"target": target, "target_names": partial(_without_prefix, prefix)}


def _without_prefix(prefix: str, name: str) -> str | None:
    return name.removeprefix(prefix) if name.startswith(prefix) else None


def _student_prefix(whole: Scan, teacher: Scan) -> str:
    """The start of the names of the one trained submodule that has all the teacher's parameters."""
    in_teacher = {place for entry in teacher.entries for place in entry.places}
    wanted = {name: e for name, e in teacher.by_name.items() if not e.is_buffer}
    first = next(iter(wanted), "")
    prefixes = []
    for prefix in (n.removesuffix(first) for n in whole.by_name if f".{n}".endswith(f".{first}")):
        found = [whole.by_name.get(prefix + name) for name in wanted]
        fitting = [
            entry
            for entry, own in zip(found, wanted.values(), strict=True)
            if entry and entry.tensor.shape == own.tensor.shape
        ]
        trained = [e for e in fitting if e.requires_grad and e.place not in in_teacher]
        if len(fitting) == len(wanted) and trained:
            prefixes.append(prefix)
    if len(prefixes) != 1:
        raise ValueError(
            f"The target could be the average of {listing(map(repr, prefixes))} of the module's "
            'parts. Say which it follows, as in target_names={"student.": ""}.'
        )
    return prefixes[0]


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
