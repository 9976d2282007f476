"""A small flow-matching transformer for 8x8 handwritten digits, and its data.

The data ships with scikit-learn: "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

HELD_OUT = 300  # images that are never trained on


class Block(nn.Module):
    """A transformer block with two attention heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is (batch, head, token, feature)
        attended = F.scaled_dot_product_attention(q, k, v)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Flow(nn.Module):
    """Predicts the velocity from noise (time 0) to a digit (time 1). A pixel row is a token."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 2, 16))
        self.pixels = nn.Linear(8, width)
        self.position = nn.Parameter(0.3 * torch.randn(8, width))
        self.time = nn.Sequential(nn.Linear(32, width), nn.SiLU(), nn.Linear(width, width))
        self.label = nn.Embedding(10, width)
        nn.init.normal_(self.label.weight, std=0.3)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8))

    def forward(self, images: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        time_features = torch.cat([angles.sin(), angles.cos()], 1)
        condition = self.time(time_features) + self.label(labels)
        tokens = self.blocks(self.pixels(images) + self.position + condition[:, None])
        return self.head(tokens).clone()  # FSDP2 warns of an output that is a view


class Batch(NamedTuple):
    """Images and their labels, with the noise and the time in [0, 1) drawn for each image."""

    images: Tensor
    labels: Tensor
    noise: Tensor
    times: Tensor


class Digits:
    """The data set, as training batches and one fixed batch `held_out` for evaluation.

    A batch depends on the step alone, so a resumed run sees the same data at any world size.
    """

    def __init__(self) -> None:
        data = load_digits()
        self._images = torch.tensor(data.images, dtype=torch.float32) / 8 - 1  # in [-1, 1]
        self._labels = torch.tensor(data.target)
        rng = torch.Generator().manual_seed(0)
        order = torch.randperm(len(self._labels), generator=rng)
        self._train_indices = order[HELD_OUT:]
        # Each held-out image comes 8 times, with different noise and times.
        self.held_out = self._with_noise(order[:HELD_OUT].repeat(8), rng)

    def batch(self, step: int, size: int) -> Batch:
        rng = torch.Generator().manual_seed(1 + step)
        picks = torch.randint(len(self._train_indices), (size,), generator=rng)
        return self._with_noise(self._train_indices[picks], rng)

    def _with_noise(self, indices: Tensor, rng: torch.Generator) -> Batch:
        noise = torch.randn(len(indices), 8, 8, generator=rng)
        times = torch.rand(len(indices), generator=rng)
        return Batch(self._images[indices], self._labels[indices], noise, times)


def losses(model: nn.Module, batch: Batch) -> Tensor:
    """Return each image's loss: the mean squared error of the predicted velocity."""
    noisy = batch.noise.lerp(batch.images, batch.times[:, None, None])
    velocity = model(noisy, batch.times, batch.labels)
    true_velocity = batch.images - batch.noise
    return (velocity - true_velocity).square().mean((1, 2))


@torch.no_grad()
def sample(model: nn.Module, labels: Tensor, steps: int = 50) -> Tensor:
    """Return an image for each label, made by Euler steps from noise that is always the same."""
    images = torch.randn(len(labels), 8, 8, generator=torch.Generator().manual_seed(0))
    for step in range(steps):
        times = torch.full((len(labels),), step / steps)
        images += model(images, times, labels) / steps
    return images
