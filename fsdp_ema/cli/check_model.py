"""The model of `fsdp-ema check`, a few steps of training it, and their average in float64.

Large tensors take other branches than small ones: whole blocks of the Triton kernel, both halves of
offload's buffer, several batches of a stream. So beside its small layers the model has a *ballast*,
one large parameter that no forward pass uses. FSDP2 never gathers it, so it fits any world size.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard

from .. import checkpoint
from .._core.torch import dtensor
from .._core.update import batching, offload
from .._export import all_gather
from ..ema import EMA

STEPS = 3
_WIDTH = 67  # the shards are uneven, and those of the last layer are empty on most ranks
_BALLAST_WIDTH = 1021  # a prime, so that a shard ends inside a block

Shards = dict[str, Tensor]  # this rank's, by name


class Layout(Enum):
    SHARDED = "FSDP2"
    OFFLOADED = "FSDP2 with CPUOffloadPolicy"
    REPLICATED = "the whole model on each rank, as under DDP"


def values_for_an_update(mesh: DeviceMesh) -> int:
    """A size of the ballast at which each rank's update has more than two batches."""
    two_batches = (
        2 * batching.HOST_BATCH if mesh.device_type == "cpu" else offload.STAGING_BYTES // 4
    )
    return mesh.size() * (two_batches + 3 * _BALLAST_WIDTH)


def values_for_a_transfer(mesh: DeviceMesh) -> int:
    """A size of the ballast at which a stream has more than one batch. It is gathered or written
    whole, and so does not grow with the world."""
    is_cpu = mesh.device_type == "cpu"
    batch_bytes = all_gather.HOST_BATCH_BYTES if is_cpu else all_gather.DEVICE_BATCH_BYTES
    return batch_bytes // 4 + 3 * _BALLAST_WIDTH


class _Model(nn.Module):
    def __init__(self, ballast_values: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(2))
        )
        self.norm = nn.BatchNorm1d(_WIDTH)
        self.head = nn.Linear(_WIDTH, 1)
        rows = max(ballast_values // _BALLAST_WIDTH, 1)
        self.ballast = nn.Linear(_BALLAST_WIDTH, rows, bias=False, device="meta")

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(inputs)))


def make_model(
    mesh: DeviceMesh,
    ballast_values: int,
    dtype: torch.dtype = torch.float32,
    layout: Layout = Layout.SHARDED,
    seed: int = 0,
) -> _Model:
    torch.manual_seed(seed)
    model, kind = _Model(ballast_values).to(dtype), mesh.device_type
    for layer in (model.blocks, model.norm, model.head):
        layer.to(kind)
    if layout is not Layout.REPLICATED:
        options: dict[str, Any] = {"mesh": mesh}
        if layout is Layout.OFFLOADED:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=kind != "cpu")
        for module in (*model.blocks, model.ballast, model):
            fully_shard(module, **options)
    model.ballast.to_empty(device="cpu" if layout is Layout.OFFLOADED else kind)
    # Values that differ by position, and between the shards of different ranks.
    shard = dtensor.local(model.ballast.weight).detach()
    phase = seed + (0 if layout is Layout.REPLICATED else mesh.get_rank())
    positions = torch.arange(shard.numel(), device=shard.device).view(shard.shape)
    shard.copy_((positions % 65_521 + phase).sin() / 2)
    return model


def loss_of(model: _Model) -> Tensor:
    like = model.norm.running_mean
    assert like is not None
    inputs = torch.arange(16 * _WIDTH, device=like.device).view(16, _WIDTH).sin()
    return (model(inputs.to(like.dtype)) - 1).square().mean()


def shards_of(source: nn.Module | Mapping[str, Tensor]) -> Shards:
    """Float64 copies of this rank's floating-point shards. Making them never waits for a device,
    which would hide a race."""
    if isinstance(source, nn.Module):
        for module in source.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        source = source.state_dict()
    return {
        name: dtensor.local(tensor).detach().to(torch.float64, copy=True)
        for name, tensor in source.items()
        if tensor.is_floating_point()
    }


class Training:
    """A model and its optimizer, with the average that an attached `EMA` should have.

    Attributes:
        start: The shards from which the average has started.
        exact: The average of each shard by the recurrence, in float64.
    """

    def __init__(self, model: _Model, decay: float = 0.5) -> None:
        self.model, self._decay = model, decay
        groups: list[dict[str, Any]] = [
            {"params": [each for each in model.parameters() if each is not model.ballast.weight]},
            {"params": [model.ballast.weight], "lr": 0.5},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.5, foreach=False)
        self.start: Shards = {}
        self.exact: Shards = {}

    def attached(self, overlap: bool = False, **options: Any) -> EMA:
        ema = EMA(self.model, self._decay, **options)
        ema.attach(self.optimizer, overlap=overlap)
        return ema

    def state(self, ema: EMA) -> dict[str, Any]:
        optimizer = checkpoint.OptimizerState(self.model, self.optimizer)
        return {"model": self.model, "optimizer": optimizer, "ema": ema}

    def run(self, steps: int = STEPS) -> None:
        for _ in range(steps):
            self._backward()
            if not self.start:  # an average starts just before the first optimizer step
                self.start = shards_of(self.model)
                self.exact = dict(self.start)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, live in shards_of(self.model).items():
                new_part = live.mul_(1 - self._decay)  # in place, since `live` is a copy
                self.exact[name] = new_part.add_(self.exact[name], alpha=self._decay)

    def _backward(self) -> None:
        loss_of(self.model).backward()
        if not isinstance(self.model, FSDPModule):
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        # Every value of the ballast rises, by about its own size.
        ballast = self.model.ballast.weight
        ballast.grad = dtensor.wrap(-1 / (1 + dtensor.local(ballast).detach().square()), ballast)
