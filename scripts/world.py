"""Helpers for an example that torchrun has launched: the process group, batches and printing."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tqdm import tqdm


def start() -> DeviceMesh:
    """Start the process group, and return a mesh of all ranks.

    The backend is NCCL if each rank has a GPU, and otherwise gloo on the CPU.
    """
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        return init_device_mesh("cuda", (dist.get_world_size(),))
    dist.init_process_group("gloo")
    return init_device_mesh("cpu", (dist.get_world_size(),))


def my_rows(batch: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Return this rank's part, on its device, of a batch that is the same on all ranks."""
    parts = batch.tensor_split(mesh.size())
    return parts[mesh.get_rank()].to(mesh.device_type)


def say(text: str) -> None:
    """Print `text` on rank 0 only."""
    if dist.get_rank() == 0:
        tqdm.write(text)  # above any progress bar
        sys.stdout.flush()
