"""The cases of `fsdp-ema check`: a few steps on each code path, compared with float64.

Each case makes its collective calls first and compares last, so that a rank that fails leaves no
other waiting.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .. import checkpoint
from .._base.locations import Location
from .._comm import mesh_collectives
from .._weights import weight_files
from ..ema import EMA

_WIDTH = 67  # the shards are uneven, and those of the last layer are empty on most ranks
_STEPS = 3


def _model(mesh: DeviceMesh, dtype: torch.dtype = torch.float32, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(_WIDTH, 1)).to(mesh.device_type, dtype)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def _loss(model: nn.Module) -> Tensor:
    like = next(model.parameters())
    inputs = torch.arange(4 * _WIDTH, device=like.device).view(4, _WIDTH).sin()
    return (model(inputs.to(like.dtype)) - 1).square().mean()


def _whole(source: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By torch's own gather, in float64."""
    state = source.state_dict() if isinstance(source, nn.Module) else source
    return {
        name: mesh_collectives.gather(name, each).cpu().double() for name, each in state.items()
    }


def _compare(
    what: str, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], tolerance: float = 1e-6
) -> None:
    found = _whole(found)
    for name, values in wanted.items():
        error = (found[name] - values).abs().max().item()
        if not error <= tolerance:
            raise AssertionError(f"{name} of {what} is off by {error:.2g}")


class _Run:
    """A few steps of training with an average, and the same average in float64."""

    def __init__(
        self,
        mesh: DeviceMesh,
        weights: torch.dtype = torch.float32,
        decay: float = 0.5,
        overlap: bool = False,
        **options: Any,
    ) -> None:
        self.model = model = _model(mesh, weights)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        self.ema = EMA(model, decay, **options)
        self.ema.attach(self.optimizer, overlap=overlap)
        self.exact = _whole(model)
        for _ in range(_STEPS):
            _loss(model).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, live in _whole(model).items():
                self.exact[name] = decay * self.exact[name] + (1 - decay) * live
        optimizer = checkpoint.OptimizerState(model, self.optimizer)
        self.state = {"model": model, "optimizer": optimizer, "ema": self.ema}


def _update(mesh: DeviceMesh, folder: Location, tolerance: float = 1e-6, **options: Any) -> None:
    run = _Run(mesh, **options)
    _compare("the average", run.ema.weights(), run.exact, tolerance)


def _teacher(mesh: DeviceMesh, folder: Location, dtype: torch.dtype, **options: Any) -> None:
    teacher = _model(mesh, dtype, seed=1)
    run = _Run(mesh, target=teacher, **options)
    _compare("the teacher", teacher.state_dict(), run.exact, 8 * torch.finfo(dtype).eps)


def _swap(mesh: DeviceMesh, folder: Location) -> None:
    run = _Run(mesh, backup_device="cpu")
    live, plain = _whole(run.model), _model(mesh)
    checkpoint.ModelState(plain).load_state_dict({k: v.float() for k, v in run.exact.items()})
    with torch.no_grad(), run.ema.apply_to_model():
        losses = _loss(run.model), _loss(plain).cpu().double()
    _compare("the restored model", run.model.state_dict(), live, 0)
    _compare("the swapped model", {"the loss": losses[0]}, {"the loss": losses[1]}, 1e-4)


def _swap_before_backward(mesh: DeviceMesh, folder: Location) -> None:
    run, gradients = _Run(mesh), []
    for has_swap in (False, True):
        loss = _loss(run.model)
        if has_swap:
            with torch.no_grad(), run.ema.apply_to_model():
                _loss(run.model)
                # This keeps the device busy, so that a side stream gets ahead if it can.
                torch.ones(1 << 24, device=mesh.device_type).cumsum(0)
        loss.backward()
        gradients.append(_whole({n: p.grad for n, p in run.model.named_parameters()}))  # type: ignore[misc]
        run.optimizer.zero_grad()
    _compare("the gradients", gradients[1], gradients[0])


def _save(mesh: DeviceMesh, folder: Location, in_background: bool) -> None:
    run, resumed = _Run(mesh), _Run(mesh)
    live = _whole(run.model)
    if in_background:
        future = checkpoint.async_save(run.state, folder, step=_STEPS)
        _loss(run.model).backward()
        run.optimizer.step()
        future.result()
    else:
        checkpoint.save(run.state, folder, step=_STEPS)
    _loss(resumed.model).backward()
    resumed.optimizer.step()
    checkpoint.resume(resumed.state, folder)
    average = _whole(resumed.ema.weights())
    _compare("the resumed model", resumed.model.state_dict(), live, 0)
    _compare("the resumed average", average, run.exact)


def _stream(mesh: DeviceMesh, folder: Location) -> None:
    run = _Run(mesh)
    _compare("the stream", dict(run.ema.stream()), run.exact)


def _export(mesh: DeviceMesh, folder: Location) -> None:
    run = _Run(mesh)
    file = run.ema.export(folder / "ema.safetensors")
    found = {name: lazy.read() for name, lazy in weight_files.read_file(file).items()}
    _compare("the export", found, run.exact)


CASES: dict[str, Callable[[DeviceMesh, Location], None]] = {
    "update": _update,
    "update at a slow decay": partial(_update, decay=0.99999),
    "update from bfloat16": partial(_update, weights=torch.bfloat16),
    "update, fused": partial(_update, weights=torch.bfloat16, fused=True),
    "update of a bfloat16 shadow": partial(_update, tolerance=0.008, dtype=torch.bfloat16),
    "update of a float16 shadow": partial(_update, tolerance=0.001, dtype=torch.float16),
    "offload": partial(_update, device="cpu"),
    "offload with overlap": partial(_update, device="cpu", overlap=True),
    "teacher": partial(_teacher, dtype=torch.float32),
    "bfloat16 teacher": partial(_teacher, dtype=torch.bfloat16),
    "bfloat16 teacher, fused": partial(_teacher, dtype=torch.bfloat16, fused=True),
    "swap": _swap,
    "swap between forward and backward": _swap_before_backward,
    "save and resume": partial(_save, in_background=False),
    "background save and resume": partial(_save, in_background=True),
    "stream": _stream,
    "export": _export,
}
