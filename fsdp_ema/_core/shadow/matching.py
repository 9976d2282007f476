"""Which average belongs to which tensor, after the model has changed in the middle of a run.

An average goes with its tensor's memory, under whatever name that has now. This follows pruning,
parametrization, wrapping in an adapter, and layers that are renumbered. Where the memory is new,
as after `to()`, the average goes by the name. What neither rule finds is *lost*.
"""

import re
from dataclasses import dataclass, field

from torch import Tensor

from ...errors import EMAError
from ..model.scan import Entry, Scan, require_values
from ..torch import aliasing, dtensor, layouts, tensors
from .record import MASK_SUFFIX, PRUNED_SUFFIX, ShadowRecord

# The names under which `weight_norm`, or any parametrization with several originals, keeps a part.
_FACTOR = re.compile(r"(_v|\.original\d+)$")


@dataclass
class Matching:
    found: dict[Entry, ShadowRecord] = field(default_factory=dict)
    resized_buffers: list[Entry] = field(default_factory=list)
    lost: dict[ShadowRecord, str] = field(default_factory=dict)  # with what has happened to each

    def earlier_names(self) -> dict[str, str]:
        """Return the first name that each tensor had before, if its names have changed."""
        earlier_names = {}
        for entry, record in self.found.items():
            if entry.names != record.names:
                earlier_names.update(dict.fromkeys(entry.names, record.names[0]))
        return earlier_names


def pruning_masks(scan: Scan) -> list[Entry]:
    return [entry for entry in scan.entries if entry.is_buffer and entry.name.endswith(MASK_SUFFIX)]


def _is_new_factor(entry: Entry, earlier: ShadowRecord) -> bool:
    """Whether a tensor's memory has become just one of its factors, with another average."""
    return bool(_FACTOR.search(entry.name)) and not _FACTOR.search(earlier.names[0])


def _by_memory(scan: Scan, tracked: list[ShadowRecord]) -> dict[Entry, ShadowRecord]:
    by_view = {each.view: each for each in tracked}
    by_name = {name: each for each in tracked for name in each.names}
    found = {}
    for entry in scan.entries:
        view = aliasing.view_of(entry.tensor)
        namesake = by_name.get(entry.name)
        if view is None:
            continue
        if namesake and namesake.view == view:
            found[entry] = namesake  # also if another DTensor over this memory has an average
        elif view in by_view and not _is_new_factor(entry, by_view[view]):
            found[entry] = by_view[view]
    return found


def _by_name(scan: Scan, tracked: list[ShadowRecord], found: dict[Entry, ShadowRecord]) -> None:
    """Add the entries whose memory is new to `found`."""
    renamed = {each for entry, each in found.items() if set(entry.names).isdisjoint(each.names)}
    by_name: dict[str, ShadowRecord] = {}
    for each in tracked:
        if each in renamed:
            continue  # its old name may be another tensor's by now
        for name in each.names:
            by_name[name] = each
            by_name.setdefault(name + PRUNED_SUFFIX, each)
        for name in each.masks:  # prune.remove() gives the name back, with new memory
            by_name.setdefault(name, each)
    for entry in scan.entries:
        known = [by_name[name] for name in entry.names if name in by_name]
        if known and entry not in found:
            found[entry] = known[0]


def match_records(scan: Scan, tracked: list[ShadowRecord]) -> Matching:
    """Find each average's tensor. It changes nothing."""
    candidates = _by_memory(scan, tracked)
    _by_name(scan, tracked, candidates)
    result = Matching()
    for entry, each in candidates.items():
        require_values(entry)
        now, before = layouts.layout(entry.tensor), layouts.layout(each.shadow_tensor)
        if now == before:
            result.found[entry] = each
        elif now.shape == before.shape:
            raise EMAError(
                f"{entry.name} has {now}, but its average has {before}. The model was resharded "
                "after the EMA was made; create the EMA after fully_shard()."
            )
        elif entry.is_buffer:
            result.resized_buffers.append(entry)
        else:
            result.lost[each] = (
                f"{entry.name} has shape {now.shape}, but its average has shape {before.shape}"
            )
    matched = set(candidates.values())
    for each in tracked:
        # If another average stands under its name now, as after a tie, that one takes its place.
        is_replaced = any(scan.by_name.get(name) in candidates for name in each.names)
        if each not in matched and not is_replaced:
            result.lost[each] = f"{each.names[0]} has an average but is no longer in the model"
    return result


def finish_pruning(entry: Entry, earlier: ShadowRecord, shadow_tensor: Tensor) -> None:
    """If `prune.remove` has multiplied the live tensor by its mask, do that to the average too."""
    for name, mask in earlier.masks.items():
        if name in entry.names:
            shards = (dtensor.local(each).detach() for each in (shadow_tensor, mask, entry.tensor))
            for average, kept, live in tensors.zip_segments(*shards):
                average.mul_(kept.to(average))
                # A last round of pruning may have come after the mask that we saw. Its zeros tell.
                average.masked_fill_(live.to(average.device) == 0, 0)
