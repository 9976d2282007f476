"""Each way to keep an average, at its fastest settings, and a race that checks their results."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import swa_utils

from fsdp_ema import EMA

from .measure import interleave
from .shapes import count, local

DECAY = 0.99


class Contender(NamedTuple):
    update: Callable[[], object]
    shards: Callable[[], Iterable[Tensor]] | None  # its average of this rank's shards
    collective: bool = False
    tolerance: float = 1e-4  # of how far the average should have moved


def flat(model: nn.Module) -> Contender:
    """The limit: one `lerp_` over as many float32 values."""
    shadow, live = torch.rand(2, count(model), device=next(model.parameters()).device)
    return Contender(partial(shadow.lerp_, live, 1 - DECAY), None)


def bare_foreach(model: nn.Module) -> Contender:
    live = local(model.parameters())
    shadow = [shard.clone() for shard in live]
    return Contender(partial(torch._foreach_lerp_, shadow, live, 1 - DECAY), lambda: shadow)


def ours(model: nn.Module, tolerance: float = 1e-4, **options) -> Contender:
    ema = EMA(model, DECAY, **options)
    return Contender(ema.update, lambda: ema.weights().values(), tolerance=tolerance)


def _plain(model: nn.Module) -> nn.Module:
    """This rank's shards as a model, for peers that need `deepcopy`, which FSDP2 refuses."""
    return nn.ParameterList(local(model.parameters()))


def swa(model: nn.Module) -> Contender:
    plain = _plain(model)
    peer = swa_utils.AveragedModel(plain, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY))
    return Contender(partial(peer.update_parameters, plain), peer.module.parameters)


def ema_pytorch(model: nn.Module) -> Contender:
    from ema_pytorch import EMA as Peer

    options = {"update_after_step": 0, "update_every": 1, "use_foreach": True}
    peer = Peer(_plain(model), beta=DECAY, min_value=DECAY, **options)
    return Contender(peer.update, peer.ema_model.parameters)


def diffusers(model: nn.Module, foreach: bool) -> Contender:
    from diffusers.training_utils import EMAModel

    live = list(model.parameters())
    peer = EMAModel(live, decay=DECAY, min_decay=DECAY, foreach=foreach)
    return Contender(partial(peer.step, live), lambda: peer.shadow_params)


def gathering(model: nn.Module) -> Contender:
    live = [parameter.detach() for parameter in model.parameters()]
    shadow = [parameter.full_tensor().clone() for parameter in live]

    def update() -> None:
        for whole, parameter in zip(shadow, live, strict=True):
            whole.lerp_(parameter.full_tensor(), 1 - DECAY)

    def shards() -> list[Tensor]:
        return [whole.chunk(dist.get_world_size())[dist.get_rank()] for whole in shadow]

    return Contender(update, shards, collective=True)


def peers(model: nn.Module) -> dict[str, Contender]:
    return {
        "swa_utils (plain model)": swa(model),
        "ema-pytorch (plain model)": ema_pytorch(model),
        "diffusers, foreach": diffusers(model, foreach=True),
        "diffusers": diffusers(model, foreach=False),
        "full_tensor() every step": gathering(model),
    }


def race(
    model: nn.Module, entrants: Mapping[str, Contender], rounds: int, decay: float = DECAY
) -> dict[str, np.ndarray]:
    """Times of rank 0, which has the memory bus to itself but for collectives.

    The weights jump once before the first round, so each average has a known way to go. `decay` is
    that of one round.
    """
    mine = {name: c for name, c in entrants.items() if c.collective or dist.get_rank() == 0}
    for contender in 3 * list(mine.values()):
        contender.update()  # compiles, and passes the first calls at which peers only copy
    live = local(model.parameters())
    start = [shard.clone() for shard in live]
    for shard in live:
        shard.uniform_(-0.05, 0.05)
    works = {name: mine[name].update if name in mine else lambda: None for name in entrants}
    times = interleave(works, rounds)
    for name, contender in mine.items():
        if contender.shards:
            error = _error(local(contender.shards()), start, live, 1 - decay**rounds)
            if not error <= contender.tolerance:
                raise RuntimeError(f"{name} is off the float64 reference by {error:.2g}.")
    return times


def _error(found: list[Tensor], start: list[Tensor], live: list[Tensor], share: float) -> float:
    """In the worst tensor, as a share of how far it should have moved."""
    errors = []
    for average, old, new in zip(found, start, live, strict=True):
        move = share * (new.double() - old.double())
        errors.append((average.to(move) - old - move).norm() / move.norm())
    return torch.stack(errors).max().item()
