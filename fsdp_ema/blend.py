"""A weighted mean of tensors that arrive one at a time."""

import torch
from torch import Tensor


class Blend:
    """Sums distances from `anchor` in float64, so what never changed comes out exact."""

    def __init__(self, anchor: Tensor) -> None:
        self._anchor = anchor
        self._sum = torch.zeros_like(anchor, dtype=torch.promote_types(anchor.dtype, torch.float64))

    def add(self, tensor: Tensor, weight: float) -> None:
        """The anchor's own weight is what the others leave of 1."""
        if weight:
            self._sum += tensor.to(self._sum.dtype, copy=True).sub_(self._anchor).mul_(weight)

    def result(self) -> Tensor:
        """The mean. A mask's infinities have no distances, and stay as the anchor has them."""
        return self._sum.masked_fill_(self._anchor.isinf(), 0).add_(self._anchor)
