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

HELD_OUT = 500  # the last images, which only test the probe
LABELLED = 100  # the first images, whose labels train the probe
BATCH = 256  # images in a step, over all ranks


def head(inputs: int) -> nn.Module:
    """Return the small MLP that serves as a projector, and as the predictor."""
    return nn.Sequential(nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 32))


class Network(nn.Module):
    """The architecture of both the student and the teacher: an encoder, and a projector."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, 256),
            nn.BatchNorm1d(256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(),
        )
        self.projector = head(128)


class BYOL(nn.Module):
    """The student, the teacher and the student's predictor, as one module to shard."""

    def __init__(self) -> None:
        super().__init__()
        self.student = Network()
        self.teacher = Network()  # the `EMA` overwrites and freezes its parameters
        self.predictor = head(32)

    def forward(self, views: Tensor, features_of: str | None = None) -> Tensor:
        """Return the loss. The two halves of `views` are two views of the same images.

        With `features_of`, "student" or "teacher", return that network's features instead.
        """
        if features_of:
            return getattr(self, features_of).encoder(views)
        predictions = self.predictor(self.student.projector(self.student.encoder(views)))
        # The teacher learns through the average alone, and never through a gradient.
        with torch.no_grad():
            targets = self.teacher.projector(self.teacher.encoder(views))
        other_view_targets = targets.roll(len(views) // 2, 0)  # exchange the two halves
        return 2 - 2 * F.cosine_similarity(predictions, other_view_targets).mean()


def distorted(images: Tensor) -> Tensor:
    """Return the images, each a little turned, stretched, moved and noisy."""
    device = images.device
    spread = torch.tensor([0.15, 0.15, 0.12], device=device)
    jitter = spread * torch.randn(len(images), 2, 3, device=device)
    affine_maps = torch.eye(2, 3, device=device) + jitter
    grid = F.affine_grid(affine_maps, list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, align_corners=False)
    return warped + 0.1 * torch.randn_like(images)


def probe(features: Tensor, labels: Tensor) -> float:
    """Return the held-out accuracy of a linear classifier that has seen only the first labels."""
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    classifier.fit(features[:LABELLED].cpu(), labels[:LABELLED])
    return classifier.score(features[-HELD_OUT:].cpu(), labels[-HELD_OUT:])


def main() -> None:
    """Train the student, with its average as the teacher, and probe the features of both."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    mesh = world.start()

    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8)
    images = images[order].to(mesh.device_type)
    labels = torch.tensor(digits)[order]

    torch.manual_seed(args.seed)
    # The teacher must be sharded as the student is. Here both are parts of one sharded module.
    model = fully_shard(BYOL(), mesh=mesh)
    # The decay rises from 0.99 to 1 over the run, so the teacher moves ever more slowly.
    momentum = schedules.Cosine(start=0.99, end=1.0, steps=args.steps)
    ema = EMA(
        model.student,  # what is averaged
        momentum,
        target=model.teacher,  # starts as a copy of the student, and is written by each update
        store_in_target=True,  # the teacher's shards are the average, so there is no second copy
        target_buffers="own",  # the teacher keeps BatchNorm statistics of its own
    )
    # The `EMA` has frozen the teacher, so these are the student's and the predictor's parameters.
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-3, foreach=True)
    # From now on, every `optimizer.step()` also moves the teacher towards the student.
    ema.attach(optimizer)

    @torch.no_grad()
    def report(title: str, network: str) -> None:
        model.eval()
        accuracy = probe(model(images, features_of=network), labels)
        world.say(f"{title}: linear-probe accuracy {accuracy:.3f}")

    report("untrained", "student")

    model.train()
    torch.manual_seed(1000 * args.seed + mesh.get_rank())  # each rank draws different images
    hide_bar = True if mesh.get_rank() > 0 else None  # with None, tqdm shows it only on a terminal
    for _ in trange(args.steps, disable=hide_bar):
        picks = torch.randint(len(images) - HELD_OUT, (BATCH // mesh.size(),))
        batch = images[picks]
        views = distorted(torch.cat([batch, batch]))
        model(views).backward()
        optimizer.step()  # this updates the teacher too
        optimizer.zero_grad()

    report("student", "student")
    report("teacher", "teacher")  # the teacher already holds the average, so nothing is swapped in
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
