"""A weighted mean of tensors that arrive one at a time."""

from torch import Tensor

from .._base import tensors


class WeightedMean:
    """Sums distances from `anchor` in float64, so what never changed comes out exact."""

    def __init__(self, anchor: Tensor) -> None:
        self._anchor = anchor
        self._sum = tensors.host_buffer(anchor.shape, tensors.widest(anchor)).zero_()

    def add(self, tensor: Tensor, weight: float) -> None:
        """The anchor's own weight is what the others leave of 1."""
        if weight:
            for total, piece, anchor in tensors.in_step(self._sum, tensor, self._anchor):
                total.add_(piece.to(total.dtype, copy=True).sub_(anchor).mul_(weight))

    def result(self) -> Tensor:
        """The mean. A mask's infinities have no distances, and stay as the anchor has them."""
        for total, anchor in tensors.in_step(self._sum, self._anchor):
            total.masked_fill_(anchor.isinf(), 0).add_(anchor)
        return self._sum
