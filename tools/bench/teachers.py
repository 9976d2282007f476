"""An average that runs at every step: a teacher's update, the swap, and streams."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from fsdp_ema import EMA

from . import contenders, shapes
from .contenders import DECAY, Contender
from .measure import MIB, Row, Setup, interleave, peak_mib, ratio, worst_rank
from .speed import VALUES

BY_HAND = "x _foreach_lerp_"


def _into(teacher: nn.Module, model: nn.Module, tolerance: float = 1e-4, **options) -> Contender:
    ema = EMA(model, DECAY, target=teacher, **options)
    return Contender(ema.update, teacher.parameters, tolerance=tolerance)


def teacher(setup: Setup) -> Iterator[Row]:
    case, make = "a teacher of 100M values", partial(shapes.transformer, VALUES // setup.shrink)
    model, stored = make(setup.mesh), make(setup.mesh)
    entrants = {"limit": contenders.bare_foreach(model)}

    def create_and_update() -> None:
        entrants["store_in_target"] = _into(stored, model, store_in_target=True)
        entrants["store_in_target"].update()

    extra = worst_rank(peak_mib(create_and_update, setup.device))
    noise = 0.8 / setup.rounds**0.5  # rounding's share of the way shrinks with the way
    narrow = make(setup.mesh, torch.bfloat16)
    entrants["a shadow of its own"] = _into(make(setup.mesh), model, store_in_target=False)
    entrants["store_in_target, bfloat16"] = _into(narrow, model, noise, store_in_target=True)
    times = contenders.race(model, entrants, setup.rounds)
    limit = times.pop("limit")
    for name, found in times.items():
        target = 1.1 if name == "store_in_target" else None
        yield ratio(case, name, found, limit, BY_HAND, at_most=target)
    yield Row(case, "store_in_target", extra, "MiB more", at_most=16)


def mostly_frozen(setup: Setup) -> Iterator[Row]:
    make = partial(shapes.transformer, VALUES // setup.shrink, setup.mesh)
    model = make().requires_grad_(False)
    for block in list(model)[:2]:  # each is a twelfth of one of 16 blocks
        block.self_attn.out_proj.requires_grad_(True)
    emas = {
        "none": EMA(model, DECAY),
        "a target": EMA(model, DECAY, target=make(), store_in_target=False),
        "store_in_target": EMA(model, DECAY, target=make(), store_in_target=True),
    }
    times = interleave({name: ema.update for name, ema in emas.items()}, 5 * setup.rounds)
    limit = times.pop("none")
    for name, found in times.items():
        yield ratio("100M values, 1% trained", name, found, limit, "x with no target", at_most=3)


def swap(setup: Setup) -> Iterator[Row]:
    model = shapes.transformer(VALUES // setup.shrink, setup.mesh)
    ema = EMA(model, DECAY)
    ema.update()
    live, averages = shapes.local(model.parameters()), shapes.local(ema.weights().values())

    def three_copies() -> None:
        backups = [shard.clone() for shard in live]
        torch._foreach_copy_(live, averages)
        torch._foreach_copy_(live, backups)

    def in_and_out() -> None:
        with ema.apply_to_model():
            pass

    times = interleave({"limit": three_copies, "swap": in_and_out}, setup.rounds // 2 + 1)
    case = "a swap of 100M values"
    yield ratio(case, "in and out", times["swap"], times["limit"], "x three copies", at_most=1.5)


def _drain(items: Iterator[object]) -> None:
    deque(items, maxlen=0)


def stream(setup: Setup) -> Iterator[Row]:
    large = shapes.linears(64, 2047 // setup.shrink, setup.mesh)
    small = shapes.linears(max(1000 // setup.shrink, 20), 16, setup.mesh)
    for size, model, target in (("512 MiB", large, 1.0), ("1,000 small tensors", small, 0.5)):
        case, ema = f"stream of {size}", EMA(model, DECAY)
        ema.update()
        averages, weights = ema.weights(), ema.stream()
        for name, tensor in weights:
            if not torch.equal(tensor, averages[name].full_tensor()):
                raise RuntimeError(f"The stream's {name} is not the average.")
        works = {
            "limit": lambda each=averages: _drain(t.full_tensor() for t in each.values()),
            "iterating": lambda each=weights: _drain(iter(each)),
            "stream() and iterating": lambda each=ema: _drain(iter(each.stream())),
        }
        times = interleave(works, setup.rounds // 4 + 1)
        limit = times.pop("limit")
        for name, found in times.items():
            yield ratio(case, name, found, limit, "x full_tensor() on each", at_most=target)
        largest = max(tensor.nbytes for tensor in averages.values()) / MIB
        extra = worst_rank(peak_mib(works["iterating"], setup.device)) - largest
        yield Row(case, "iterating", extra, "MiB over the largest tensor", at_most=64)
