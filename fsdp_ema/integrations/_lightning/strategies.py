"""What the callback needs from a trainer's strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._comm import collective
from ..._comm.ranks import Ranks
from ..._core.model.optimizer_modes import has_modes
from ...errors import EMAError


def is_model_parallel(strategy: Any) -> bool:
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)


def saves_shards(strategy: Any) -> bool:
    """Whether the strategy writes checkpoints with DCP. Only a private flag tells."""
    if not is_model_parallel(strategy):
        return False
    if (flag := getattr(strategy, "_save_distributed_checkpoint", None)) is None:
        raise EMAError(
            "This version of Lightning does not tell whether it saves shards or one file, so the "
            "average could be stored wrongly. Use a version that the manual names, or upgrade "
            "fsdp_ema."
        )
    return flag


def on_any_rank(trainer: Any, flag: bool) -> bool:
    """Collective, on the trainer's own process group. Tell whether any rank has set `flag`."""
    return bool(trainer.strategy.reduce_boolean_decision(flag, all=False))


@contextmanager
def ranks_of(trainer: Any, call: str) -> Iterator[Ranks]:
    """Enter a collective call. A trainer with one device is alone, also in a job with more."""
    if trainer.world_size == 1:
        yield Ranks()
        return
    with collective.call(call, None) as ranks:
        yield ranks


def optimizers_of(pl_module: Any) -> list[Any]:
    """Return the optimizers as the module's own hooks get them."""
    proxies = pl_module.optimizers()
    return proxies if isinstance(proxies, list) else [proxies]


def keep_optimizer_proxies(trainer: Any, pl_module: Any) -> None:
    """Keep an evaluation from making new proxies of optimizers that have `eval()` and `train()`.

    After training those calls are held back on the present proxies, and a new one would get past.
    """
    if any(map(has_modes, trainer.optimizers)):
        trainer.optimizers = optimizers_of(pl_module)
