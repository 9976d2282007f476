"""Weighted means of tensors that arrive one at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._core.torch import tensors

_SEGMENT = 1 << 16  # values


class Term(NamedTuple):
    tensor: Tensor
    weights: Sequence[float]  # its share in each of the means


class WeightedMeans:
    """`count` means of the same tensors, each with weights of its own.

    It sums distances from `anchor` in float64, so a value that never changed comes out exact.
    """

    def __init__(self, anchor: Tensor, count: int = 1) -> None:
        self._anchor = anchor
        wide = tensors.widest(anchor)
        self._sums = [tensors.host_buffer(anchor.shape, wide).zero_() for _ in range(count)]

    @np.errstate(all="ignore")  # a mask's infinities are put right in `results`
    def add(self, terms: Sequence[Term]) -> None:
        """The anchor's own weight is what the others leave of 1.

        Terms that come together cost less, since each segment of a sum is in the cache for all.
        The inner loop is NumPy's, which is quicker here than torch's two calls. One call of
        `add_(alpha=)` will not do: its last bit depends on how a tensor is cut.
        """
        terms = [term for term in terms if any(term.weights)]
        if not terms:
            return
        count, wide = len(self._sums), self._sums[0].dtype
        given = [term.tensor for term in terms]
        for anchor, *rest in tensors.zip_segments(
            self._anchor, *self._sums, *given, limit=_SEGMENT
        ):
            sums, segments = [total.numpy() for total in rest[:count]], rest[count:]
            scaled = np.empty_like(sums[0])
            for segment, term in zip(segments, terms, strict=True):
                distance = segment.to(wide, copy=True).sub_(anchor).numpy(force=True)
                for total, weight in zip(sums, term.weights, strict=True):
                    if weight:
                        total += np.multiply(distance, weight, out=scaled)

    def results(self) -> list[Tensor]:
        """A mask's infinities have no distances, and stay as the anchor has them."""
        for anchor, *sums in tensors.zip_segments(self._anchor, *self._sums):
            is_mask, wide = anchor.isinf(), anchor.to(sums[0].dtype)
            for total in sums:
                total.masked_fill_(is_mask, 0).add_(wide)
        return self._sums
