"""Checking that the ranks hold shards of one average, with the same settings and counters."""

from collections import Counter
from collections.abc import Mapping

from .._base.messages import listing
from .._core.average.average import Average, RankSummary
from .._core.model import filters
from .._core.model.scan import Scan
from ..errors import EMAError
from .ranks import Ranks

_SAME_CALLS = "Call update() and reset() on every rank."


def _require_agreement(key: str, summaries: dict[int, RankSummary]) -> None:
    """`summaries` has each distinct one of the average `key`, by the lowest rank that has it."""
    first_rank, first = next(iter(summaries.items()))

    def require_equal(
        wanted: Mapping[str, object], found: Mapping[str, object], rank: int, fix: str
    ) -> None:
        for name, value in wanted.items():
            if found[name] != value:
                raise EMAError(
                    f"The {name} of the average {key!r} is {value} on rank {first_rank} but "
                    f"{found[name]} on rank {rank}, so its shards do not belong together. {fix}"
                )

    is_tracked: dict[str, bool] = {}
    matches: Counter[tuple[str, str]] = Counter()
    for rank, summary in summaries.items():
        require_equal(first.settings, summary.settings, rank, "Make it alike on all.")
        require_equal(first.progress, summary.progress, rank, _SAME_CALLS)
        # Pipeline stages have different names, so only the names that they share are compared.
        differing = []
        for name, is_tracked_there in summary.is_tracked.items():
            if is_tracked.setdefault(name, is_tracked_there) != is_tracked_there:
                differing.append(name)
        if differing:
            raise EMAError(
                f"The average {key!r} tracks {listing(differing)} on only some ranks (rank "
                f"{rank} differs). Use the same filters and requires_grad on every rank."
            )
        matches.update(summary.matches)
    # A glob is fine if it matches in any stage, which no single rank could tell.
    matched = {glob: bool(count) for glob, count in matches.items()}
    filters.require_matches(matched, is_tracked, any(is_tracked.values()))


def require_one_average(ranks: Ranks, averages: Mapping[str, tuple[Average, Scan]]) -> None:
    """Collective. Refuse shards that do not belong together."""
    own = {key: average.summary(scan) for key, (average, scan) in averages.items()}
    by_key: dict[str, dict[int, RankSummary]] = {}
    for holders, summaries in ranks.distinct(own):
        for key, summary in summaries.items():
            by_key.setdefault(key, {})[holders[0]] = summary
    for key, by_rank in by_key.items():
        _require_agreement(key, by_rank)


def scan_together(
    ranks: Ranks, average: Average, action: str, live: bool = False, allow_lost: bool = False
) -> Scan:
    """Collective. How every reader of one average begins. With `live`, a swap is refused."""

    def scan_here() -> Scan:
        return average.scan_live(action, allow_lost) if live else average.scan(allow_lost)

    scan = ranks.together(scan_here, action)
    require_one_average(ranks, {"ema": (average, scan)})
    return scan
