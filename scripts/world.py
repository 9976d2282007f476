"""Starts the process group of an example that torchrun has launched."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tqdm import tqdm


def start() -> DeviceMesh:
    """A mesh of all ranks: NCCL if each rank has a GPU, else gloo on the CPU."""
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        return init_device_mesh("cuda", (dist.get_world_size(),))
    dist.init_process_group("gloo")
    return init_device_mesh("cpu", (dist.get_world_size(),))


def my_rows(batch: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's part of a batch that is the same on all ranks."""
    return batch.tensor_split(mesh.size())[mesh.get_rank()].to(mesh.device_type)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        tqdm.write(text)  # above any progress bar
        sys.stdout.flush()
