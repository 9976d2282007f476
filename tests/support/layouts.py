"""The ways to lay out `Net` on 4 ranks."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from models import mesh, shard
from older_torch import GLOO_CAN_AVERAGE, HAS_UNEVEN_STRIDED_SHARDS


@functools.cache  # on shared ranks, each new mesh would leave the threads of its groups behind
def grid():
    """Return a mesh of all ranks with two dimensions, of which the inner has 2 ranks."""
    shape = dist.get_world_size() // 2, 2
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))


def split_blocks(model, across):
    """Split each block's two layers by tensor parallelism, over the mesh `across`."""
    for block in model.blocks:
        parallelize_module(block, across, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def tensor_parallel(model):
    """Combine tensor parallelism on the inner mesh with FSDP2 on the outer."""
    both = grid()
    if HAS_UNEVEN_STRIDED_SHARDS:
        return shard(split_blocks(model, both["inner"]), mesh=both["outer"])
    # Cut the layer of 8 rows twice, in place of the layer of 10.
    plan = {
        "up": RowwiseParallel(input_layouts=Replicate()),
        "down": ColwiseParallel(output_layouts=Replicate()),
    }
    for block in model.blocks:
        parallelize_module(block, both["inner"], plan)
    return shard(model, mesh=both["outer"])


def hybrid(model):
    """Shard on the inner mesh, and replicate on the outer."""
    if GLOO_CAN_AVERAGE:
        return shard(model, mesh=grid())
    # Such a torch was never meant to run HSDP on a CPU. It needs an event from the CPU's stream,
    # and only in float16 does it reduce by a sum.
    torch.cpu.Stream.record_event = lambda stream, event=None: torch.cpu.Event()
    return shard(model, mesh=grid(), mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float16))


def columns(model):
    """Shard each matrix of 8 columns by its columns, and all other tensors by their rows."""

    def place(parameter):
        return Shard(1 if parameter.shape[1:] == (8,) else 0)

    return shard(model, shard_placement_fn=place)


def experts(model):
    """Shard one block on a smaller mesh than the rest, as expert parallelism does."""
    fully_shard(model.blocks[1], mesh=grid()["inner"])
    return fully_shard(model, mesh=mesh())


def some_plain(model):
    """Shard all parameters but the gate's, which stay plain tensors."""
    return shard(model, ignored_params=set(model.gate.parameters()))


def mixed_precision(model):
    """Shard with bfloat16 compute and float32 gradient reduction."""
    fully_shard(model.norm, mesh=mesh())  # BatchNorm needs its weights as wide as its statistics
    return shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def activation_checkpointing(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    return shard(model)


def compiled(model):
    """Compile each block, then shard, and then compile the whole model where torch can."""
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="aot_eager")
    if torch.__version__ < "2.13":  # these versions cannot trace into a compiled module
        return shard(model)
    return torch.compile(shard(model), backend="aot_eager")


LAYOUTS = {
    "fsdp": shard,
    "hsdp": hybrid,
    "fsdp_tp": tensor_parallel,
    "tp": lambda model: split_blocks(model, grid()["inner"]),
    "shard_1": columns,
    "experts": experts,
    "some_plain": some_plain,
    "mixed_precision": mixed_precision,
    "stay_unsharded": lambda model: shard(model, reshard_after_forward=False),
    "reshard_to_2": lambda model: shard(model, reshard_after_forward=2),
    "cpu_offload": lambda model: shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "activation_checkpointing": activation_checkpointing,
    "compiled": compiled,
    "ddp": DistributedDataParallel,
}
