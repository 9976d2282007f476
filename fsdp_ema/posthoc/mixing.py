"""Mixing stored averages into the wanted one, with the shares that a fit has found."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from .._weights.means import Term, WeightedMeans
from .fitting import Mixture
from .snapshot import Point

# Reads one tensor of one stored average, by the tensor's name.
TensorReader = Callable[[str], Tensor]
# Opens one stored average, given by its point and its label.
Opener = Callable[[Point, str], TensorReader]


def mix(
    mixtures: Sequence[Mixture], names: Collection[str], open_average: Opener
) -> list[dict[str, Tensor]]:
    """Return the tensors `names` of each wanted average, in float64.

    All `mixtures` must have the same points, as they do if they are for one step. Each snapshot is
    read once for all of them. See [Note: post-hoc averages].
    """
    # Go from the last stored average back to the first, so that the last is the anchor of each
    # `WeightedMeans`. Each item here is for one stored average: its share in each wanted average.
    shares_from_last = zip(*(reversed(mixture.shares) for mixture in mixtures), strict=True)
    means: dict[str, WeightedMeans] = {}
    for point in reversed(mixtures[0].points):
        readers_and_shares = [
            (open_average(point, label), next(shares_from_last)) for label in reversed(point.gammas)
        ]
        for name in names:
            terms = [Term(read(name), shares) for read, shares in readers_and_shares]
            if name not in means:
                # The anchor needs no term, since its share is what the others leave of 1.
                means[name] = WeightedMeans(terms.pop(0).tensor, len(mixtures))
            means[name].add(terms)

    wanted_averages: list[dict[str, Tensor]] = [{} for _ in mixtures]
    for name, mean in means.items():
        for wanted, tensor in zip(wanted_averages, mean.results(), strict=True):
            wanted[name] = tensor
    return wanted_averages
