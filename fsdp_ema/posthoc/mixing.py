"""Mixing stored averages into the wanted one, with the shares that a fit has found."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from .._weights.means import Term, WeightedMeans
from .fitting import Mixture
from .snapshot import Point

# For a point and the label of one of its averages: the call that reads a tensor of that, by name.
Opener = Callable[[Point, str], Callable[[str], Tensor]]


def mix(
    mixtures: Sequence[Mixture], names: Iterable[str], open_average: Opener
) -> list[dict[str, Tensor]]:
    """These tensors of each wanted average, in float64. The recipes must be for one step.

    It goes through the snapshots once, from the last, whose values are the anchor of the sums.
    """
    # For each stored average, from the last: its share in each of the wanted ones.
    shares_from_last = zip(*(reversed(mixture.shares) for mixture in mixtures), strict=True)
    means: dict[str, WeightedMeans] = {}
    for point in reversed(mixtures[0].points):
        labels = reversed(point.gammas)
        averages = [(open_average(point, label), next(shares_from_last)) for label in labels]
        for name in names:
            terms = [Term(read(name), shares) for read, shares in averages]
            if name not in means:
                means[name] = WeightedMeans(terms.pop(0).tensor, len(mixtures))
            means[name].add(terms)
    results = {name: mean.results() for name, mean in means.items()}
    return [{name: each[n] for name, each in results.items()} for n in range(len(mixtures))]
