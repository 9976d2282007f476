"""Checking that the ranks hold shards of one average, with the same settings and counters."""

from collections import Counter
from collections.abc import Mapping

from .._base.messages import listing
from .._core.average.average import Average, RankSummary
from .._core.model import filters
from .._core.model.scan import Scan
from ..errors import EMAError
from .ranks import Ranks

_SAME_SETTINGS = "Make it alike on all."
_SAME_CALLS = "Call update() and reset() on every rank."


def _require_agreement(key: str, summaries: dict[int, RankSummary]) -> None:
    """Raise unless the ranks' summaries of the average `key` describe one average.

    Ranks that sent the same summaries appear once in `summaries`, under the lowest of those ranks.
    """
    first_rank, first = next(iter(summaries.items()))

    def require_equal(
        expected: Mapping[str, object], found: Mapping[str, object], rank: int, advice: str
    ) -> None:
        """Raise if a value that was `found` on `rank` differs from the first rank's."""
        for name, value in expected.items():
            if found[name] != value:
                raise EMAError(
                    f"The {name} of the average {key!r} is {value} on rank {first_rank} but "
                    f"{found[name]} on rank {rank}, so its shards do not belong together. {advice}"
                )

    is_tracked: dict[str, bool] = {}  # for each name of the whole model
    match_counts: Counter[tuple[str, str]] = Counter()  # for each (argument, glob) of the filters
    for rank, summary in summaries.items():
        require_equal(first.settings, summary.settings, rank, _SAME_SETTINGS)
        require_equal(first.progress, summary.progress, rank, _SAME_CALLS)
        # Pipeline stages have different names, so only the names that they share are compared.
        differing = []
        for name, is_tracked_on_rank in summary.is_tracked.items():
            is_tracked.setdefault(name, is_tracked_on_rank)
            if is_tracked[name] != is_tracked_on_rank:
                differing.append(name)
        if differing:
            raise EMAError(
                f"The average {key!r} tracks {listing(differing)} on only some ranks (rank "
                f"{rank} differs). Use the same filters and requires_grad on every rank."
            )
        match_counts.update(summary.matches)

    # Check the filters against the whole model. A glob is fine if it matches in any pipeline stage,
    # which no single rank could tell.
    has_match = {glob: bool(count) for glob, count in match_counts.items()}
    tracks_any = any(is_tracked.values())
    filters.require_matches(has_match, is_tracked.keys(), tracks_any)


def require_one_average(ranks: Ranks, averages: Mapping[str, tuple[Average, Scan]]) -> None:
    """Collective. Raise on all ranks if their shards of an average do not belong together.

    `averages` has each average with a scan of its model, under the key that errors call it by.
    """
    local_summaries = {key: average.summary(scan) for key, (average, scan) in averages.items()}
    summaries_by_key: dict[str, dict[int, RankSummary]] = {}
    for holders, summaries in ranks.distinct(local_summaries):
        lowest_rank = holders[0]
        for key, summary in summaries.items():
            summaries_by_key.setdefault(key, {})[lowest_rank] = summary
    for key, summaries_by_rank in summaries_by_key.items():
        _require_agreement(key, summaries_by_rank)


def scan_together(
    ranks: Ranks, average: Average, action: str, live: bool = False, allow_lost: bool = False
) -> Scan:
    """Collective. Scan the model on every rank, and check that the ranks hold one average.

    Args:
        action: What the caller is about to do, for errors, such as "save the average".
        live: Raise if an average is applied to the model.
        allow_lost: Do not raise for shadow tensors that are lost.
    """

    def scan_on_this_rank() -> Scan:
        if live:
            return average.scan_live(action, allow_lost)
        return average.scan(allow_lost)

    scan = ranks.together(scan_on_this_rank, action)
    require_one_average(ranks, {"ema": (average, scan)})
    return scan
