"""BYOL under FSDP2: learn features of digits with no labels, from a momentum teacher.

    torchrun --standalone --nproc-per-node 2 scripts/teacher.py

The student sees one distorted view of an image, and predicts the teacher's output for another. The
teacher is the student's average. At the end, a linear probe with a few labels measures the
features of both. The method is by Grill et al. (2020); digits.py credits the data.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from tqdm import trange

import world
from fsdp_ema import EMA, schedules

HELD_OUT, LABELLED, BATCH = 500, 100, 256


def head(inputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 32)
    return nn.Sequential(*layers)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Flatten(), nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU()),
            *(nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU()),
        )
        self.projector = head(128)


class BYOL(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.student, self.teacher, self.predictor = Network(), Network(), head(32)

    def forward(self, views: Tensor, features_of: str | None = None) -> Tensor:
        """The loss for two views of each image, one after the other; or one network's features."""
        if features_of:
            return getattr(self, features_of).encoder(views)
        predictions = self.predictor(self.student.projector(self.student.encoder(views)))
        with torch.no_grad():
            targets = self.teacher.projector(self.teacher.encoder(views))
        of_other_view = targets.roll(len(views) // 2, 0)
        return 2 - 2 * F.cosine_similarity(predictions, of_other_view).mean()


def distorted(images: Tensor) -> Tensor:
    """Each image a little turned, stretched, moved and noisy."""
    count, device = len(images), images.device
    spread = torch.tensor([0.15, 0.15, 0.12], device=device)
    matrices = torch.eye(2, 3, device=device) + spread * torch.randn(count, 2, 3, device=device)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False) + 0.1 * torch.randn_like(images)


def probe(features: Tensor, labels: Tensor) -> float:
    """The held-out accuracy of a linear classifier that has seen only the first labels."""
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    classifier.fit(features[:LABELLED].cpu(), labels[:LABELLED])
    return classifier.score(features[-HELD_OUT:].cpu(), labels[-HELD_OUT:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    args, mesh = parser.parse_args(), world.start()
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8)[order].to(mesh.device_type)
    labels = torch.tensor(digits)[order]

    torch.manual_seed(args.seed)
    model = fully_shard(BYOL(), mesh=mesh)
    momentum = schedules.Cosine(start=0.99, end=1.0, steps=args.steps)
    ema = EMA(
        model.student, momentum, target=model.teacher, store_in_target=True, target_buffers="own"
    )
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=3e-3, foreach=True
    )
    ema.attach(optimizer)

    @torch.no_grad()
    def report(title: str, network: str) -> None:
        accuracy = probe(model.eval()(images, features_of=network), labels)
        world.say(f"{title}: linear-probe accuracy {accuracy:.3f}")

    report("untrained", "student")
    model.train()
    torch.manual_seed(1000 * args.seed + mesh.get_rank())
    for _ in trange(args.steps, disable=True if mesh.get_rank() else None):
        batch = images[torch.randint(len(images) - HELD_OUT, (BATCH // mesh.size(),))]
        model(distorted(torch.cat([batch, batch]))).backward()
        optimizer.step()
        optimizer.zero_grad()
    report("student", "student")
    report("teacher", "teacher")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
