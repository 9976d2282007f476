"""The paths of `fsdp-ema check`: a few steps through each, compared with float64.

Each path makes its collective calls first and compares last, so that a wrong value on one rank
leaves no other waiting, and the check can go on.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .. import checkpoint
from .._base.locations import Location
from .._core.torch import dtensor, tensors
from .._weights import opening
from .check_model import (
    STEPS,
    Layout,
    Shards,
    Training,
    loss_of,
    make_model,
    shards_of,
    values_for_a_transfer,
    values_for_an_update,
)
from .check_referee import WrongValue

_BALLAST = "ballast.weight"
_FLOAT32_TOLERANCE = 1e-6  # no value is much above 2


def _compare(
    what: str,
    found: Mapping[str, Tensor],
    wanted: Mapping[str, Tensor],
    tolerance: float = _FLOAT32_TOLERANCE,
) -> None:
    """Compare this rank's shards."""
    for name, expected in wanted.items():
        shard, expected = dtensor.local(found[name]).detach(), dtensor.local(expected)
        errors = [
            (ours.to(theirs.device) - theirs).abs().max()
            for ours, theirs in tensors.zip_segments(shard, expected)
            if ours.numel()
        ]
        error = torch.stack(errors).max().item() if errors else 0
        if not error <= tolerance:
            raise WrongValue(f"{name} of {what} is off by {error:.2g}")


def _compare_rounded(
    what: str, found: Mapping[str, Tensor], wanted: Shards, dtype: torch.dtype
) -> None:
    """Allow a few units in the last place of each tensor's largest value, if that is in `dtype`."""
    for name, expected in wanted.items():
        largest = expected.abs().max().item() if expected.numel() else 0
        rounding = 4 * torch.finfo(dtype).eps * max(largest, 0.1)
        _compare(what, found, {name: expected}, max(rounding, _FLOAT32_TOLERANCE))


def _parameters(training: Training, shards: Shards) -> Shards:
    return {name: shards[name] for name, _ in training.model.named_parameters()}


def _connection(mesh: DeviceMesh, folder: Location) -> None:
    """It has none of our code, so a failure here is the cluster's."""
    count = torch.ones(1, device=mesh.device_type)
    dist.all_reduce(count)
    _compare("an all-reduce", {"the sum": count}, {"the sum": torch.tensor([mesh.size()])}, 0)


def _update(
    mesh: DeviceMesh,
    folder: Location,
    weights: torch.dtype = torch.float32,
    decay: float = 0.5,
    fused: bool = False,
) -> None:
    training = Training(make_model(mesh, values_for_an_update(mesh), weights), decay)
    ema = training.attached(fused=fused)
    training.run()
    _compare("the average", ema.weights(), training.exact)


def _update_in_16_bits(
    mesh: DeviceMesh, folder: Location, dtype: torch.dtype, decay: float = 0.5, fused: bool = False
) -> None:
    """At a slow decay, only stochastic rounding moves the average by the right amount."""
    training = Training(make_model(mesh, values_for_an_update(mesh)), decay)
    ema = training.attached(dtype=dtype, fused=fused)
    training.run()
    _compare_rounded("the average", ema.weights(), training.exact, dtype)
    exact_mean = training.exact[_BALLAST].mean().item()
    move = exact_mean - training.start[_BALLAST].mean().item()
    mean = dtensor.local(ema.weights()[_BALLAST]).double().mean().item()
    bias = (mean - exact_mean) / move
    if not abs(bias) <= 0.1:
        raise WrongValue(f"the mean of the average is off by {bias:.0%} of its move")


def _offload(
    mesh: DeviceMesh, folder: Location, weights: torch.dtype = torch.float32, overlap: bool = False
) -> None:
    """An offloaded average must have the same bits as one that stays on the device."""
    training = Training(make_model(mesh, values_for_an_update(mesh), weights))
    offloaded, on_device = training.attached(overlap, device="cpu"), training.attached()
    training.run()
    _compare("the average", offloaded.weights(), training.exact)
    _compare("the average, beside one on the device,", offloaded.weights(), on_device.weights(), 0)


def _teacher(mesh: DeviceMesh, folder: Location, dtype: torch.dtype, **options: Any) -> None:
    size = values_for_an_update(mesh)
    training, teacher = Training(make_model(mesh, size)), make_model(mesh, size, dtype, seed=1)
    training.attached(target=teacher, **options)
    training.run()
    # Its buffers follow the model's, and are not averaged.
    wanted = shards_of(training.model) | _parameters(training, training.exact)
    _compare_rounded("the teacher", teacher.state_dict(), wanted, dtype)


def _swap(mesh: DeviceMesh, folder: Location, layout: Layout = Layout.SHARDED) -> None:
    training = Training(make_model(mesh, values_for_an_update(mesh), layout=layout))
    ema = training.attached(backup_device="cpu")
    training.run()
    model, live = training.model.eval(), shards_of(training.model)
    averaged = make_model(mesh, 0, layout=layout).eval()
    for name, tensor in averaged.state_dict().items():
        if name in training.exact and name != _BALLAST:
            dtensor.local(tensor).copy_(training.exact[name])
    with torch.no_grad(), ema.apply_to_model():
        loss, wanted_loss = loss_of(model), loss_of(averaged)
        inside = shards_of(model)
    _compare("the swapped model", inside, training.exact)
    _compare("the swapped model", {"the loss": loss}, {"the loss": wanted_loss}, 1e-4)
    _compare("the restored model", model.state_dict(), live, 0)


def _swap_before_backward(mesh: DeviceMesh, folder: Location) -> None:
    training = Training(make_model(mesh, 0))
    ema, model, gradients = training.attached(), training.model, []
    training.run()
    for has_swap in (False, True):
        loss = loss_of(model)
        if has_swap:
            with torch.no_grad(), ema.apply_to_model():
                loss_of(model)
                # This keeps the device busy, so that a side stream gets ahead if it can.
                torch.ones(1 << 24, device=mesh.device_type).cumsum(0)
        loss.backward()
        named = model.named_parameters()
        gradients.append(shards_of({name: p.grad for name, p in named if p.grad is not None}))
        training.optimizer.zero_grad()
    _compare("the gradients", gradients[1], gradients[0])


def _health(mesh: DeviceMesh, folder: Location) -> None:
    """It is the first path to connect our own gloo group."""
    training = Training(make_model(mesh, values_for_an_update(mesh)))
    ema = training.attached(buffers=[])
    training.run()
    distance = ema.health()["ema/distance"]
    live = _parameters(training, shards_of(training.model))
    squares = torch.zeros(2, dtype=torch.float64, device=mesh.device_type)
    for name, shard in live.items():
        squares += torch.stack(
            [(training.exact[name] - shard).square().sum(), shard.square().sum()]
        )
    dist.all_reduce(squares)
    error = distance / math.sqrt(squares[0].item() / squares[1].item()) - 1
    if not abs(error) <= 1e-5:
        raise WrongValue(f"the distance is off by {error:.2g} of itself")


def _save(
    mesh: DeviceMesh, folder: Location, in_background: bool, layout: Layout = Layout.SHARDED
) -> None:
    size = values_for_a_transfer(mesh)
    if layout is Layout.REPLICATED:
        size //= 8  # every rank reads all of it
    saved = Training(make_model(mesh, size, layout=layout))
    state = saved.state(saved.attached())
    saved.run()
    live, exact = _parameters(saved, shards_of(saved.model)), dict(saved.exact)
    momentum = saved.optimizer.state[saved.model.ballast.weight]["momentum_buffer"].clone()
    if in_background:
        future = checkpoint.async_save(state, folder, step=STEPS)
        saved.run(1)
        future.result()
    else:
        checkpoint.save(state, folder, step=STEPS)
    del saved, state

    resumed = Training(make_model(mesh, size, layout=layout, seed=1))
    ema = resumed.attached()
    checkpoint.resume(resumed.state(ema), folder)
    _compare("the resumed model", resumed.model.state_dict(), live, 0)
    _compare("the resumed average", ema.weights(), exact)
    optimizer_state = resumed.optimizer.state[resumed.model.ballast.weight]
    _compare("the resumed optimizer", optimizer_state, {"momentum_buffer": momentum}, 0)


def _whole_average(training: Training) -> dict[str, Tensor]:
    """Collective. The exact average, gathered by torch."""
    like, whole = training.model.state_dict(), {}
    for name, shard in training.exact.items():
        tensor: Any = dtensor.wrap(shard.float(), like[name])
        whole[name] = tensor.full_tensor() if dtensor.is_sharded(tensor) else tensor
    return whole


def _stream(mesh: DeviceMesh, folder: Location, **options: Any) -> None:
    training = Training(make_model(mesh, values_for_a_transfer(mesh)))
    ema = training.attached(**options)
    training.run()
    _compare("the stream", dict(ema.stream()), _whole_average(training))


def _export(mesh: DeviceMesh, folder: Location) -> None:
    training = Training(make_model(mesh, values_for_a_transfer(mesh)))
    ema = training.attached()
    training.run()
    file, wanted = ema.export(folder / "ema.safetensors"), _whole_average(training)
    if mesh.get_rank() == 0:
        stored = opening.open_located(file)
        _compare("the export", {name: stored.value(name) for name in stored.keys}, wanted)


_rounding = partial(_update_in_16_bits, decay=0.9999)

CASES: dict[str, Callable[[DeviceMesh, Location], None]] = {
    "connection": _connection,
    "update": _update,
    "update at a slow decay": partial(_update, decay=0.99999),
    "update from bfloat16": partial(_update, weights=torch.bfloat16),
    "update, fused": partial(_update, weights=torch.bfloat16, fused=True),
    "update of a bfloat16 shadow": partial(_update_in_16_bits, dtype=torch.bfloat16),
    "update of a float16 shadow": partial(_update_in_16_bits, dtype=torch.float16),
    "stochastic rounding to bfloat16": partial(_rounding, dtype=torch.bfloat16),
    "stochastic rounding to float16": partial(_rounding, dtype=torch.float16),
    "stochastic rounding to bfloat16, fused": partial(_rounding, dtype=torch.bfloat16, fused=True),
    "stochastic rounding to float16, fused": partial(_rounding, dtype=torch.float16, fused=True),
    "offload": _offload,
    "offload from bfloat16, with overlap": partial(_offload, weights=torch.bfloat16, overlap=True),
    "teacher": partial(_teacher, dtype=torch.float32),
    "bfloat16 teacher": partial(_teacher, dtype=torch.bfloat16),
    "bfloat16 teacher, fused": partial(_teacher, dtype=torch.bfloat16, fused=True),
    "swap": _swap,
    "swap under CPUOffloadPolicy": partial(_swap, layout=Layout.OFFLOADED),
    "swap between forward and backward": _swap_before_backward,
    "health": _health,
    "save and resume": partial(_save, in_background=False),
    "background save and resume": partial(_save, in_background=True),
    "save and resume of replicas": partial(_save, in_background=False, layout=Layout.REPLICATED),
    "stream": _stream,
    "stream with offload": partial(_stream, device="cpu"),
    "export": _export,
}
