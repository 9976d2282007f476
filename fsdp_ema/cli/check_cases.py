"""The paths of `fsdp-ema check`: a few training steps through each, compared with float64.

A path is a function of the mesh and of a folder in which it may write. It raises `WrongValue` if a
result is wrong. Each path makes its collective calls first and compares last. So a wrong value on
one rank leaves no other rank waiting, and the check can go on.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import checkpoint
from .._base.locations import Location
from .._core.torch import dtensor, tensors
from .._weights import opening
from .check_model import (
    STEPS,
    Layout,
    Shards,
    Training,
    ballast_size_for_transfer,
    ballast_size_for_update,
    loss_of,
    make_model,
    shards_of,
)
from .check_referee import WrongValue

_BALLAST = "ballast.weight"
_FLOAT32_TOLERANCE = 1e-6  # absolute; no value in the model is much above 2


def _largest_error(shard: Tensor, expected: Tensor) -> float:
    """Return the largest absolute difference of two plain tensors, or 0 if they are empty."""
    errors = []
    for segment, expected_segment in tensors.zip_segments(shard, expected):
        if segment.numel():
            errors.append((segment.to(expected_segment.device) - expected_segment).abs().max())
    if not errors:
        return 0
    return torch.stack(errors).max().item()


def _compare(
    what: str,
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    tolerance: float = _FLOAT32_TOLERANCE,
) -> None:
    """Raise unless this rank's shard of each `expected` tensor is matched within `tolerance`.

    `what` names the `actual` tensors in the message.
    """
    for name, expected_tensor in expected.items():
        shard = dtensor.local(actual[name]).detach()
        error = _largest_error(shard, dtensor.local(expected_tensor))
        if not error <= tolerance:  # written so that NaN fails
            raise WrongValue(f"{name} of {what} is off by {error:.2g}")


def _compare_rounded(
    what: str, actual: Mapping[str, Tensor], expected: Shards, dtype: torch.dtype
) -> None:
    """Compare tensors that were rounded to `dtype`.

    The tolerance is a few units in the last place of each tensor's largest value.
    """
    for name, shard in expected.items():
        largest = shard.abs().max().item() if shard.numel() else 0
        rounding = 4 * torch.finfo(dtype).eps * max(largest, 0.1)
        _compare(what, actual, {name: shard}, tolerance=max(rounding, _FLOAT32_TOLERANCE))


def _only_parameters(training: Training, shards: Shards) -> Shards:
    return {name: shards[name] for name, _ in training.model.named_parameters()}


def _connection(mesh: DeviceMesh, folder: Location) -> None:
    """Check one bare all-reduce. It uses none of our code, so a failure here is the cluster's."""
    count = torch.ones(1, device=mesh.device_type)
    dist.all_reduce(count)
    expected = torch.tensor([mesh.size()])
    _compare("an all-reduce", {"the sum": count}, {"the sum": expected}, tolerance=0)


def _update(
    mesh: DeviceMesh,
    folder: Location,
    weight_dtype: torch.dtype = torch.float32,
    decay: float = 0.5,
    fused: bool = False,
) -> None:
    """Check the update of a float32 shadow."""
    training = Training(make_model(mesh, ballast_size_for_update(mesh), weight_dtype), decay)
    ema = training.attach_ema(fused=fused)
    training.run()
    _compare("the average", ema.weights(), training.exact_average)


def _update_in_16_bits(
    mesh: DeviceMesh, folder: Location, dtype: torch.dtype, decay: float = 0.5, fused: bool = False
) -> None:
    """Check the update of a shadow in the 16-bit `dtype`, and that its rounding has no bias."""
    training = Training(make_model(mesh, ballast_size_for_update(mesh)), decay)
    ema = training.attach_ema(dtype=dtype, fused=fused)
    training.run()
    _compare_rounded("the average", ema.weights(), training.exact_average, dtype)

    # At a slow decay, each value moves by less than the tolerance above. Only stochastic rounding
    # then moves the mean of the ballast by the right amount.
    exact_mean = training.exact_average[_BALLAST].mean().item()
    exact_move = exact_mean - training.start[_BALLAST].mean().item()
    mean = dtensor.local(ema.weights()[_BALLAST]).double().mean().item()
    bias = (mean - exact_mean) / exact_move
    if not abs(bias) <= 0.1:
        raise WrongValue(f"the mean of the average is off by {bias:.0%} of its move")


def _offload(
    mesh: DeviceMesh,
    folder: Location,
    weight_dtype: torch.dtype = torch.float32,
    overlap: bool = False,
) -> None:
    """Check an offloaded average, which must have the same bits as one that stays on the device."""
    training = Training(make_model(mesh, ballast_size_for_update(mesh), weight_dtype))
    offloaded = training.attach_ema(overlap, device="cpu")
    on_device = training.attach_ema()
    training.run()
    _compare("the average", offloaded.weights(), training.exact_average)
    what = "the average, beside one on the device,"
    _compare(what, offloaded.weights(), on_device.weights(), tolerance=0)


def _teacher(mesh: DeviceMesh, folder: Location, dtype: torch.dtype, **ema_options: Any) -> None:
    """Check that a teacher in `dtype` holds the average."""
    size = ballast_size_for_update(mesh)
    training = Training(make_model(mesh, size))
    teacher = make_model(mesh, size, dtype, seed=1)
    training.attach_ema(target=teacher, **ema_options)
    training.run()
    # The teacher's buffers follow the model's, and are not averaged.
    expected = shards_of(training.model) | _only_parameters(training, training.exact_average)
    _compare_rounded("the teacher", teacher.state_dict(), expected, dtype)


def _swap(mesh: DeviceMesh, folder: Location, layout: Layout = Layout.SHARDED) -> None:
    """Check the model's weights and its loss inside a swap, and its weights after the swap."""
    training = Training(make_model(mesh, ballast_size_for_update(mesh), layout=layout))
    ema = training.attach_ema(backup_device="cpu")
    training.run()
    model = training.model.eval()
    live = shards_of(model)

    # A second model with the exact average gives the expected loss, which needs no ballast.
    reference = make_model(mesh, 0, layout=layout).eval()
    for name, tensor in reference.state_dict().items():
        if name in training.exact_average and name != _BALLAST:
            dtensor.local(tensor).copy_(training.exact_average[name])

    with torch.no_grad(), ema.apply_to_model():
        loss = loss_of(model)
        expected_loss = loss_of(reference)
        swapped = shards_of(model)
    _compare("the swapped model", swapped, training.exact_average)
    _compare("the swapped model", {"the loss": loss}, {"the loss": expected_loss}, tolerance=1e-4)
    _compare("the restored model", model.state_dict(), live, tolerance=0)


def _gradient_shards(training: Training) -> Shards:
    parameters = training.model.named_parameters()
    return shards_of({name: param.grad for name, param in parameters if param.grad is not None})


def _swap_before_backward(mesh: DeviceMesh, folder: Location) -> None:
    """Check that a swap between a forward pass and its backward pass changes no gradient."""
    training = Training(make_model(mesh, 0))
    ema = training.attach_ema()
    training.run()
    gradients = []
    for has_swap in (False, True):
        loss = loss_of(training.model)
        if has_swap:
            with torch.no_grad(), ema.apply_to_model():
                loss_of(training.model)
                # This keeps the device busy, so that a side stream gets ahead if it can.
                torch.ones(1 << 24, device=mesh.device_type).cumsum(0)
        loss.backward()
        gradients.append(_gradient_shards(training))
        training.optimizer.zero_grad()
    without_swap, with_swap = gradients
    _compare("the gradients", with_swap, without_swap)


def _health(mesh: DeviceMesh, folder: Location) -> None:
    """Check the distance that `health()` gives. This is the first path to use our gloo group."""
    training = Training(make_model(mesh, ballast_size_for_update(mesh)))
    ema = training.attach_ema(buffers=[])
    training.run()
    distance = ema.health()["ema/distance"]

    live = _only_parameters(training, shards_of(training.model))
    squares = torch.zeros(2, dtype=torch.float64, device=mesh.device_type)
    for name, shard in live.items():
        squared_distance = (training.exact_average[name] - shard).square().sum()
        squared_norm = shard.square().sum()
        squares += torch.stack([squared_distance, squared_norm])
    dist.all_reduce(squares)
    expected_distance = math.sqrt(squares[0].item() / squares[1].item())

    error = distance / expected_distance - 1
    if not abs(error) <= 1e-5:
        raise WrongValue(f"the distance is off by {error:.2g} of itself")


def _save(
    mesh: DeviceMesh, folder: Location, in_background: bool, layout: Layout = Layout.SHARDED
) -> None:
    """Check that a model, its optimizer and its average resume as they were saved."""
    size = ballast_size_for_transfer(mesh)
    if layout is Layout.REPLICATED:
        size //= 8  # every rank reads the whole ballast
    saved = Training(make_model(mesh, size, layout=layout))
    state = saved.checkpoint_state(saved.attach_ema())
    saved.run()
    live = _only_parameters(saved, shards_of(saved.model))
    exact_average = dict(saved.exact_average)
    momentum = saved.optimizer.state[saved.model.ballast.weight]["momentum_buffer"].clone()
    if in_background:
        future = checkpoint.async_save(state, folder, step=STEPS)
        saved.run(1)  # a step during the save must not reach the checkpoint
        future.result()
    else:
        checkpoint.save(state, folder, step=STEPS)
    del saved, state

    resumed = Training(make_model(mesh, size, layout=layout, seed=1))
    ema = resumed.attach_ema()
    checkpoint.resume(resumed.checkpoint_state(ema), folder)
    _compare("the resumed model", resumed.model.state_dict(), live, tolerance=0)
    _compare("the resumed average", ema.weights(), exact_average)
    optimizer_state = resumed.optimizer.state[resumed.model.ballast.weight]
    _compare("the resumed optimizer", optimizer_state, {"momentum_buffer": momentum}, tolerance=0)


def _whole_exact_average(training: Training) -> dict[str, Tensor]:
    """Collective. Return the exact average as whole float32 tensors, which torch gathers."""
    live = training.model.state_dict()
    whole = {}
    for name, shard in training.exact_average.items():
        tensor = dtensor.wrap(shard.float(), live[name])
        whole[name] = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole


def _stream(mesh: DeviceMesh, folder: Location, **ema_options: Any) -> None:
    """Check the whole tensors that `stream()` gives on every rank."""
    training = Training(make_model(mesh, ballast_size_for_transfer(mesh)))
    ema = training.attach_ema(**ema_options)
    training.run()
    _compare("the stream", dict(ema.stream()), _whole_exact_average(training))


def _export(mesh: DeviceMesh, folder: Location) -> None:
    """Check an exported file, which rank 0 reads back."""
    training = Training(make_model(mesh, ballast_size_for_transfer(mesh)))
    ema = training.attach_ema()
    training.run()
    file = ema.export(folder / "ema.safetensors")
    expected = _whole_exact_average(training)
    if mesh.get_rank() == 0:
        stored = opening.open_located(file)
        _compare("the export", {name: stored.value(name) for name in stored.keys}, expected)


_rounding = partial(_update_in_16_bits, decay=0.9999)

# The paths in the order in which they run, by the name that the report prints.
CASES: dict[str, Callable[[DeviceMesh, Location], None]] = {
    "connection": _connection,
    "update": _update,
    "update at a slow decay": partial(_update, decay=0.99999),
    "update from bfloat16": partial(_update, weight_dtype=torch.bfloat16),
    "update, fused": partial(_update, weight_dtype=torch.bfloat16, fused=True),
    "update of a bfloat16 shadow": partial(_update_in_16_bits, dtype=torch.bfloat16),
    "update of a float16 shadow": partial(_update_in_16_bits, dtype=torch.float16),
    "stochastic rounding to bfloat16": partial(_rounding, dtype=torch.bfloat16),
    "stochastic rounding to float16": partial(_rounding, dtype=torch.float16),
    "stochastic rounding to bfloat16, fused": partial(_rounding, dtype=torch.bfloat16, fused=True),
    "stochastic rounding to float16, fused": partial(_rounding, dtype=torch.float16, fused=True),
    "offload": _offload,
    "offload from bfloat16, with overlap": partial(
        _offload, weight_dtype=torch.bfloat16, overlap=True
    ),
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
