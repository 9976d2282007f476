"""Mean Teacher under FSDP2: learn digits from 50 labels, and a teacher's guesses for the rest.

    torchrun --standalone --nproc-per-node 2 scripts/teacher.py

The teacher is a fast average, kept in a second sharded module. A slower one is evaluated beside it.
The method is by Tarvainen and Valpola (2017); digits.py credits the data.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard

import world
from fsdp_ema import EMA, schedules


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))


def noisy(images: torch.Tensor) -> torch.Tensor:
    return images + 0.3 * torch.randn_like(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    steps, mesh = parser.parse_args().steps, world.start()
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16).float()[order].to(mesh.device_type)
    labels = torch.tensor(digits)[order].to(mesh.device_type)
    labelled, held_out = slice(0, 50), slice(-300, None)

    student, teacher = fully_shard(classifier(), mesh=mesh), fully_shard(classifier(), mesh=mesh)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2)
    fast = EMA(student, schedules.Cosine(start=0.9, end=0.99, steps=steps), target=teacher)
    slow = EMA(student, schedules.Power(sigma_rel=0.2))
    fast.attach(optimizer)
    slow.attach(optimizer)

    torch.manual_seed(1 + mesh.get_rank())
    for step in range(steps):
        unlabelled = images[:-300][torch.randint(len(images) - 300, (128,))]
        with torch.no_grad():
            guesses = teacher(unlabelled).softmax(1)
        known, unknown = student(noisy(torch.cat([images[labelled], unlabelled]))).split([50, 128])
        agreement = F.mse_loss(unknown.softmax(1), guesses)
        (F.cross_entropy(known, labels[labelled]) + 50 * step / steps * agreement).backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def report(name: str, model: nn.Module) -> None:
        right = model(images[held_out]).argmax(1) == labels[held_out]
        world.say(f"{name}: held-out accuracy {right.float().mean():.3f}")

    report("student", student)
    report("teacher", teacher)
    with slow.apply_to_model():
        report("slow average", student)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
