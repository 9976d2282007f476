"""Sharded models that have the shapes of real ones, and random weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def local(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t.detach().to_local() if isinstance(t, DTensor) else t.detach() for t in tensors]


def count(model: nn.Module) -> int:
    """Values on this rank."""
    return sum(shard.numel() for shard in local(model.parameters()))


def _shard(blocks: list[nn.Module], mesh: DeviceMesh, dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential(*blocks).to(dtype)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=mesh.device_type)
    for shard in local(model.parameters()):
        shard.uniform_(-0.05, 0.05)
    return model


def transformer(values: int, mesh: DeviceMesh, dtype: torch.dtype = torch.float32) -> nn.Module:
    """16 encoder layers, which is 192 tensors, with about `values` values on each rank."""
    width = 2 * round((values * mesh.size() / (16 * 12)) ** 0.5 / 2)
    with torch.device("meta"):
        blocks = [nn.TransformerEncoderLayer(width, 2, 4 * width) for _ in range(16)]
    return _shard(blocks, mesh, dtype)


def linears(tensors: int, width: int, mesh: DeviceMesh) -> nn.Module:
    """Blocks of ten layers, each with a weight and a bias."""
    with torch.device("meta"):
        layers = [nn.Linear(width, width) for _ in range(tensors // 2)]
    blocks = [nn.Sequential(*layers[at : at + 10]) for at in range(0, len(layers), 10)]
    return _shard(blocks, mesh, torch.float32)


def seven_b_blocks(layers: int) -> list[nn.Module]:
    """With 32 layers, the 291 tensors and 6.7B values of Llama 2 7B."""

    def block() -> nn.Module:
        sizes = [(4096, 4096)] * 4 + [(4096, 11008)] * 2 + [(11008, 4096)]
        matrices = (nn.Linear(*size, bias=False) for size in sizes)
        return nn.Sequential(nn.RMSNorm(4096), nn.RMSNorm(4096), *matrices)

    with torch.device("meta"):
        head = nn.Sequential(nn.RMSNorm(4096), nn.Linear(4096, 32000, bias=False))
        return [nn.Embedding(32000, 4096), *(block() for _ in range(layers)), head]


def seven_b(layers: int, mesh: DeviceMesh, is_empty: bool = False) -> nn.Module:
    """With `is_empty`, it stays on the meta device."""
    blocks = seven_b_blocks(layers)
    if is_empty:
        return fully_shard(nn.Sequential(*blocks), mesh=mesh)
    return _shard(blocks, mesh, torch.float32)


def shard_of_seven_b(layers: int, mesh: DeviceMesh, dtype: torch.dtype) -> nn.Module:
    """A model whose tensors are as large as one rank's shards of the 7B model on 8 ranks."""
    blocks = [
        nn.ParameterList(each.detach().chunk(8)[0].clone() for each in block.parameters())
        for block in seven_b_blocks(layers)
    ]
    model = fully_shard(nn.Sequential(*blocks).to(dtype), mesh=mesh)
    model.to_empty(device=mesh.device_type)
    for shard in local(model.parameters()):
        shard.uniform_(-0.05, 0.05)
    return model
