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
# The width of the small layers. It makes their shards uneven, and the shards of the last layer,
# which has one row, are empty on most ranks.
_WIDTH = 67
_BALLAST_WIDTH = 1021  # a prime, so that a shard ends inside a kernel's block
_FLOAT32_BYTES = 4

# This rank's shard of each tensor, by name.
Shards = dict[str, Tensor]


class Layout(Enum):
    """The way in which the model is spread over the ranks."""

    SHARDED = "FSDP2"
    OFFLOADED = "FSDP2 with CPUOffloadPolicy"
    REPLICATED = "the whole model on each rank, as under DDP"


def ballast_size_for_update(mesh: DeviceMesh) -> int:
    """Return a number of values at which each rank's update has more than two batches."""
    if mesh.device_type == "cpu":
        two_batches = 2 * batching.HOST_BATCH
    else:
        two_batches = offload.STAGING_BYTES // _FLOAT32_BYTES  # a batch is half of that buffer
    return mesh.size() * (two_batches + 3 * _BALLAST_WIDTH)


def ballast_size_for_transfer(mesh: DeviceMesh) -> int:
    """Return a number of values at which a stream has more than one batch.

    This ballast is gathered or written whole, so its size does not grow with the world size.
    """
    is_cpu = mesh.device_type == "cpu"
    batch_bytes = all_gather.HOST_BATCH_BYTES if is_cpu else all_gather.DEVICE_BATCH_BYTES
    return batch_bytes // _FLOAT32_BYTES + 3 * _BALLAST_WIDTH


class _Model(nn.Module):
    """A small network with buffers, and a ballast that is still on the meta device."""

    def __init__(self, ballast_size: int) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(2)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.BatchNorm1d(_WIDTH)
        self.head = nn.Linear(_WIDTH, 1)
        rows = max(ballast_size // _BALLAST_WIDTH, 1)
        self.ballast = nn.Linear(_BALLAST_WIDTH, rows, bias=False, device="meta")

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(inputs)))


def make_model(
    mesh: DeviceMesh,
    ballast_size: int,
    dtype: torch.dtype = torch.float32,
    layout: Layout = Layout.SHARDED,
    seed: int = 0,
) -> _Model:
    """Return the model on the mesh, with a ballast of about `ballast_size` values."""
    torch.manual_seed(seed)
    model = _Model(ballast_size).to(dtype)
    device = mesh.device_type
    for layer in (model.blocks, model.norm, model.head):
        layer.to(device)
    if layout is not Layout.REPLICATED:
        shard_options: dict[str, Any] = {"mesh": mesh}
        if layout is Layout.OFFLOADED:
            shard_options["offload_policy"] = CPUOffloadPolicy(pin_memory=device != "cpu")
        for module in (*model.blocks, model.ballast, model):
            fully_shard(module, **shard_options)

    # The ballast gets its memory only now, so that a rank allocates no more than its shard.
    model.ballast.to_empty(device="cpu" if layout is Layout.OFFLOADED else device)
    # Fill it with values that differ by position, and between the shards of different ranks.
    shard = dtensor.local(model.ballast.weight).detach()
    phase = seed if layout is Layout.REPLICATED else seed + mesh.get_rank()
    positions = torch.arange(shard.numel(), device=shard.device).view(shard.shape)
    shard.copy_((positions % 65_521 + phase).sin() / 2)
    return model


def loss_of(model: _Model) -> Tensor:
    """Return the model's loss on one fixed batch, which is the same on all ranks."""
    buffer = model.norm.running_mean  # it has the device and the dtype for the inputs
    assert buffer is not None
    inputs = torch.arange(16 * _WIDTH, device=buffer.device).view(16, _WIDTH).sin()
    return (model(inputs.to(buffer.dtype)) - 1).square().mean()


def shards_of(source: nn.Module | Mapping[str, Tensor]) -> Shards:
    """Return float64 copies of this rank's floating-point shards of a model or of named tensors.

    This never waits for a device, since a wait would hide a race from the check.
    """
    if isinstance(source, nn.Module):
        for module in source.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        source = source.state_dict()
    shards = {}
    for name, tensor in source.items():
        if tensor.is_floating_point():
            shards[name] = dtensor.local(tensor).detach().to(torch.float64, copy=True)
    return shards


class Training:
    """A model and its optimizer, with the average that an attached `EMA` should have.

    Attributes:
        start: The shards from which the average has started.
        exact_average: The average of each shard by the recurrence, in float64.
    """

    def __init__(self, model: _Model, decay: float = 0.5) -> None:
        self.model = model
        self._decay = decay
        ballast = model.ballast.weight
        small_parameters = [param for param in model.parameters() if param is not ballast]
        groups: list[dict[str, Any]] = [
            {"params": small_parameters},
            {"params": [ballast], "lr": 0.5},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.5, foreach=False)
        self.start: Shards = {}
        self.exact_average: Shards = {}

    def attach_ema(self, overlap: bool = False, **ema_options: Any) -> EMA:
        """Return a new `EMA` of the model that is attached to the optimizer."""
        ema = EMA(self.model, self._decay, **ema_options)
        ema.attach(self.optimizer, overlap=overlap)
        return ema

    def checkpoint_state(self, ema: EMA) -> dict[str, object]:
        """Return the state to pass to `checkpoint.save` or `checkpoint.resume`."""
        optimizer = checkpoint.OptimizerState(self.model, self.optimizer)
        return {"model": self.model, "optimizer": optimizer, "ema": ema}

    def run(self, steps: int = STEPS) -> None:
        """Collective. Train for `steps` steps, and update `exact_average` after each."""
        for _ in range(steps):
            self._compute_gradients()
            if not self.start:  # an average starts just before the first optimizer step
                self.start = shards_of(self.model)
                self.exact_average = dict(self.start)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, live in shards_of(self.model).items():
                # (1 - decay) * live + decay * average, worked out in `live`, which is a copy.
                live.mul_(1 - self._decay)
                self.exact_average[name] = live.add_(self.exact_average[name], alpha=self._decay)

    def _compute_gradients(self) -> None:
        """Collective. Run a forward and a backward pass, and give the ballast a gradient too."""
        loss_of(self.model).backward()
        if not isinstance(self.model, FSDPModule):  # average the gradients, as DDP would
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        # With this gradient, every value of the ballast rises by about its own size.
        ballast = self.model.ballast.weight
        gradient = -1 / (1 + dtensor.local(ballast).detach().square())
        ballast.grad = dtensor.wrap(gradient, ballast)
