"""Access to a trainer's strategy: its way of saving, its ranks and its optimizers."""

import math
from contextlib import AbstractContextManager

from ..._base import arguments
from ..._base.arguments import Group
from ..._base.locations import Location
from ..._comm import collective
from ..._comm.ranks import Ranks
from ..._core.model.optimizer_modes import has_modes
from ...errors import EMAError
from .annotations import LightningModule, Trainer


def is_model_parallel(strategy: object) -> bool:
    """Return whether `strategy` is a `ModelParallelStrategy` of either Lightning package."""
    return any(base.__name__ == "ModelParallelStrategy" for base in type(strategy).__mro__)


def saves_shards(strategy: object) -> bool:
    """Return whether the strategy writes its checkpoints with DCP, and not as one file.

    Only a private flag of the strategy tells this. Raise if the flag is missing.
    """
    if not is_model_parallel(strategy):
        return False
    flag = getattr(strategy, "_save_distributed_checkpoint", None)
    if flag is None:
        raise EMAError(
            "This version of Lightning does not tell whether it saves shards or one file, so the "
            "average could be stored wrongly. Use a version that the manual names, or upgrade "
            "fsdp_ema."
        )
    return flag


def on_any_rank(trainer: Trainer, flag: bool) -> bool:
    """Collective. Return whether any rank of the trainer's process group has set `flag`."""
    return bool(trainer.strategy.reduce_boolean_decision(flag, all=False))


def group_of(trainer: Trainer) -> Group:
    """Return the `process_group=` for a collective call of the trainer's ranks."""
    # A trainer with one device works alone, even inside a job that has more ranks.
    return collective.THIS_RANK_ALONE if trainer.world_size == 1 else None


def ranks_of(trainer: Trainer, call: str) -> AbstractContextManager[Ranks]:
    """Enter a collective call of the trainer's ranks. `call` is its name in error messages."""
    return collective.call(call, group_of(trainer))


def folder_of_the_run(trainer: Trainer) -> Location:
    """Collective. Return the folder in which Lightning makes `checkpoints` by default.

    `trainer.log_dir` is that folder only for some loggers. For the others, all runs share it.
    """
    folder = arguments.path("default_root_dir", trainer.default_root_dir)
    logger = trainer.logger
    if logger is not None:
        if logger.save_dir:
            folder = arguments.path("the logger's save_dir", logger.save_dir)
        version = logger.version
        version_name = version if isinstance(version, str) else f"version_{version}"
        for name in filter(None, [str(logger.name), version_name]):
            folder = folder / name
    return trainer.strategy.broadcast(folder)  # only rank 0's logger knows its version


def planned_steps(trainer: Trainer) -> int | None:
    """Return the number of steps that the whole `fit` is set to take, or None if it is unknown."""
    steps = trainer.estimated_stepping_batches  # -1 or infinity if there is no limit
    return int(steps) if 0 <= steps < math.inf else None


def optimizers_of(pl_module: LightningModule) -> list[object]:
    """Return Lightning's proxies of the optimizers, which the module's own hooks get too."""
    proxies = pl_module.optimizers()
    return proxies if isinstance(proxies, list) else [proxies]


def keep_optimizer_proxies(trainer: Trainer, pl_module: LightningModule) -> None:
    """Keep an evaluation from making new proxies of optimizers that have `eval()` and `train()`.

    After training, `WaitingWeights` holds those calls back on the present proxies. A call through a
    new proxy would not be held back.
    """
    if any(has_modes(optimizer) for optimizer in trainer.optimizers):
        # Lightning makes a new proxy for each bare optimizer in this list, but reuses a proxy.
        trainer.optimizers = optimizers_of(pl_module)
