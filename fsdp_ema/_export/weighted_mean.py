"""Weighted means of tensors that arrive one at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import tensors


class WeightedMeans:
    """`count` means of the same tensors, each with weights of its own.

    It sums distances from `anchor` in float64, so a value that never changed comes out exact.
    """

    def __init__(self, anchor: Tensor, count: int = 1) -> None:
        self._anchor = anchor
        wide = tensors.widest(anchor)
        self._sums = [tensors.host_buffer(anchor.shape, wide).zero_() for _ in range(count)]

    def add(self, tensor: Tensor, weights: Sequence[float]) -> None:
        """The anchor's own weight is what the others leave of 1."""
        if not any(weights):
            return
        for piece, anchor, *sums in tensors.in_step(
            tensor, self._anchor, *self._sums, limit=1 << 16
        ):
            distance = piece.to(sums[0].dtype, copy=True).sub_(anchor)
            scaled = torch.empty_like(distance)
            for total, weight in zip(sums, weights, strict=True):
                if weight:  # not `add_(alpha=)`, whose last bit depends on how a tensor is cut
                    total.add_(torch.mul(distance, weight, out=scaled))

    def results(self) -> list[Tensor]:
        """A mask's infinities have no distances, and stay as the anchor has them."""
        for anchor, *sums in tensors.in_step(self._anchor, *self._sums):
            is_mask, wide = anchor.isinf(), anchor.to(sums[0].dtype)
            for total in sums:
                total.masked_fill_(is_mask, 0).add_(wide)
        return self._sums
