"""A weighted mean of tensors that arrive one at a time."""

from collections.abc import Iterator

from torch import Tensor

from . import kernels


def _in_pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(kernels.pieces(tensor, kernels.WIDE_PIECE) for tensor in tensors), strict=True)


class Blend:
    """Sums distances from `anchor` in float64, so what never changed comes out exact."""

    def __init__(self, anchor: Tensor) -> None:
        self._anchor = anchor
        self._sum = kernels.host_buffer(anchor.shape, kernels.widest(anchor)).zero_()

    def add(self, tensor: Tensor, weight: float) -> None:
        """The anchor's own weight is what the others leave of 1."""
        if weight:
            for total, piece, anchor in _in_pieces(self._sum, tensor, self._anchor):
                total.add_(piece.to(total.dtype, copy=True).sub_(anchor).mul_(weight))

    def result(self) -> Tensor:
        """The mean. A mask's infinities have no distances, and stay as the anchor has them."""
        for total, anchor in _in_pieces(self._sum, self._anchor):
            total.masked_fill_(anchor.isinf(), 0).add_(anchor)
        return self._sum
