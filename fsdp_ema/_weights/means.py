"""Weighted means of tensors that arrive a few at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._core.torch import tensors

_SEGMENT_VALUES = 1 << 16


class Term(NamedTuple):
    """One tensor that is added to a `WeightedMeans`."""

    tensor: Tensor
    weights: Sequence[float]  # the tensor's weight in each of the means


class WeightedMeans:
    """`count` weighted means of the same tensors, each with its own set of weights.

    One of the tensors is the `anchor`, and the others are added as terms. Each mean is

        anchor + sum(weight * (tensor - anchor))

    so the anchor's own weight is what the terms leave of 1. The sum is kept in float64. A value
    that is the same in all the tensors has no distance from the anchor, and comes out exact.
    """

    def __init__(self, anchor: Tensor, count: int = 1) -> None:
        self._anchor = anchor
        wide_dtype = tensors.widest_dtype(anchor)
        self._sums = [tensors.host_buffer(anchor.shape, wide_dtype).zero_() for _ in range(count)]

    @np.errstate(all="ignore")  # a mask's infinities give NaN here, which `results` replaces
    def add(self, terms: Sequence[Term]) -> None:
        """Add the weighted distance of each term from the anchor to each sum.

        Terms cost less in one call than in several, since a segment of a sum then stays in the
        cache for all of them.
        """
        terms = [term for term in terms if any(term.weights)]
        if not terms:
            return
        count = len(self._sums)
        wide_dtype = self._sums[0].dtype
        term_tensors = [term.tensor for term in terms]
        # A hot path. The inner loop uses NumPy, which is quicker here than torch's two calls. One
        # call of `add_(alpha=)` will not do: the last bit of its result depends on how a tensor is
        # cut into segments.
        for anchor, *others in tensors.zip_segments(
            self._anchor, *self._sums, *term_tensors, limit=_SEGMENT_VALUES
        ):
            sums = [total.numpy() for total in others[:count]]
            term_segments = others[count:]
            scratch = np.empty_like(sums[0])
            for segment, term in zip(term_segments, terms, strict=True):
                distance = segment.to(wide_dtype, copy=True).sub_(anchor).numpy(force=True)
                for total, weight in zip(sums, term.weights, strict=True):
                    if weight:
                        total += np.multiply(distance, weight, out=scratch)

    def results(self) -> list[Tensor]:
        """Return the means. This adds the anchor to the sums in place, so call it only once.

        An infinity in the anchor is taken for a mask. There is no distance from it, so each mean
        keeps that infinity.
        """
        for anchor, *sums in tensors.zip_segments(self._anchor, *self._sums):
            is_mask = anchor.isinf()
            wide_anchor = anchor.to(sums[0].dtype)
            for total in sums:
                total.masked_fill_(is_mask, 0).add_(wide_anchor)
        return self._sums
