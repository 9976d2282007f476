"""Finding the live tensor of each average, after the model has changed in the middle of a run.

[Note: matching averages to tensors]
A *record* is one average, with the names and the memory that its live tensor had at the last scan.
An *entry* is one tensor of the model in the new scan. Two rules pair entries with records:

1. By memory. An entry gets the record that has its memory, whatever the entry is called now. This
   rule follows pruning, parametrization, wrapping in an adapter, and layers that are renumbered.
   A later tensor that only gets the same address does not count: see `MemoryView`.
2. By name. An entry whose memory is new, as after `to()`, gets the record that has its name.

A record that neither rule pairs is *lost*, unless a tensor with another average has taken its name.
The record of a parameter that has another shape now is lost too. A buffer that has another shape
starts a new average.
"""

import re
from dataclasses import dataclass, field

from torch import Tensor

from ...errors import EMAError
from ..model.scan import Entry, Scan, require_values
from ..torch import aliasing, dtensor, layouts, tensors
from .record import MASK_SUFFIX, PRUNED_SUFFIX, ShadowRecord

# `weight_norm`, and any parametrization with several originals, splits a weight into factors. These
# are the endings of the names under which a factor may keep the memory of the weight.
_FACTOR_NAME = re.compile(r"(_v|\.original\d+)$")


@dataclass
class Matching:
    """The result of pairing a new scan with the records. See [Note: matching averages to tensors].

    Attributes:
        found: The record of each entry whose average goes on. Two entries have the same record if
            their tie was cut.
        resized_buffers: The tracked buffers that have another shape now.
        lost: Each lost record, with a sentence for the user that says what happened to its tensor.
    """

    found: dict[Entry, ShadowRecord] = field(default_factory=dict)
    resized_buffers: list[Entry] = field(default_factory=list)
    lost: dict[ShadowRecord, str] = field(default_factory=dict)

    def earlier_names(self) -> dict[str, str]:
        """Map each name of a tensor whose names have changed to the first name that it had."""
        earlier_names = {}
        for entry, record in self.found.items():
            if entry.names != record.names:
                earlier_names.update(dict.fromkeys(entry.names, record.names[0]))
        return earlier_names


def match_records(scan: Scan, records: list[ShadowRecord]) -> Matching:
    """Find the live tensor of each record in `scan`, and change nothing.

    Raises:
        EMAError: A tracked tensor has no values, or was resharded.
    """
    candidates = _match_by_memory(scan, records)
    _add_matches_by_name(scan, records, candidates)

    matching = Matching()
    for entry, record in candidates.items():
        require_values(entry)
        live_layout = layouts.layout(entry.tensor)
        shadow_layout = layouts.layout(record.shadow_tensor)
        if live_layout == shadow_layout:
            matching.found[entry] = record
        elif live_layout.shape == shadow_layout.shape:
            raise EMAError(
                f"{entry.name} has {live_layout}, but its average has {shadow_layout}. The model "
                "was resharded after the EMA was made; create the EMA after fully_shard()."
            )
        elif entry.is_buffer:
            matching.resized_buffers.append(entry)
        else:
            matching.lost[record] = (
                f"{entry.name} has shape {live_layout.shape}, but its average has shape "
                f"{shadow_layout.shape}"
            )

    matched_records = set(candidates.values())
    for record in records:
        if record in matched_records:
            continue
        # A name of this record may now belong to a tensor with another average, as after two
        # weights were tied. That average takes the place of this record, which is not lost.
        is_replaced = any(scan.by_name.get(name) in candidates for name in record.names)
        if not is_replaced:
            matching.lost[record] = (
                f"{record.names[0]} has an average but is no longer in the model"
            )
    return matching


def _match_by_memory(scan: Scan, records: list[ShadowRecord]) -> dict[Entry, ShadowRecord]:
    """Return the record of each entry whose memory was that of a tracked tensor."""
    record_by_view = {record.view: record for record in records}
    record_by_name = {name: record for record in records for name in record.names}
    matches = {}
    for entry in scan.entries:
        view = aliasing.view_of(entry.tensor)
        if view is None:
            continue
        # Two DTensors over the same memory have an average each, and `record_by_view` holds only
        # one of the two. So a record that has both the name and the memory comes first.
        same_name = record_by_name.get(entry.name)
        same_memory = record_by_view.get(view)
        if same_name and same_name.view == view:
            matches[entry] = same_name
        elif same_memory and not _has_become_a_factor(entry, same_memory):
            matches[entry] = same_memory
    return matches


def _has_become_a_factor(entry: Entry, record: ShadowRecord) -> bool:
    """Return whether `entry` is only one factor of the weight that `record` has averaged.

    Such a factor, like the `weight_v` of `weight_norm`, keeps the memory of the weight, but the
    weight's average is not the factor's.
    """
    if not _FACTOR_NAME.search(entry.name):
        return False
    return not _FACTOR_NAME.search(record.names[0])


def _add_matches_by_name(
    scan: Scan, records: list[ShadowRecord], matches: dict[Entry, ShadowRecord]
) -> None:
    """Add to `matches` each further entry that has the name of a record."""
    # A record whose memory was found under other names takes no part, because its old name may
    # belong to another tensor by now.
    renamed = set()
    for entry, record in matches.items():
        if set(entry.names).isdisjoint(record.names):
            renamed.add(record)
    record_by_name = _index_by_possible_name([each for each in records if each not in renamed])

    for entry in scan.entries:
        if entry in matches:
            continue
        for name in entry.names:
            if name in record_by_name:
                matches[entry] = record_by_name[name]
                break


def _index_by_possible_name(records: list[ShadowRecord]) -> dict[str, ShadowRecord]:
    """Return each record under its names, and under those that pruning may have given its tensor.

    A name that one record really has wins over the same name as derived for another record.
    """
    record_by_name: dict[str, ShadowRecord] = {}
    for record in records:
        for name in record.names:
            record_by_name[name] = record
            record_by_name.setdefault(name + PRUNED_SUFFIX, record)
        # `prune.remove()` gives a tensor its unpruned name back, with new memory.
        for unpruned_name in record.masks:
            record_by_name.setdefault(unpruned_name, record)
    return record_by_name


def pruning_masks(scan: Scan) -> list[Entry]:
    """Return the buffers that are named like the masks of `torch.nn.utils.prune`."""
    return [entry for entry in scan.entries if entry.is_buffer and entry.name.endswith(MASK_SUFFIX)]


def finish_pruning(entry: Entry, earlier_record: ShadowRecord, shadow_tensor: Tensor) -> None:
    """Multiply the average by the pruning mask, if `prune.remove` has done so to the live tensor.

    The sign of `prune.remove` is that the live tensor has its unpruned name again.
    """
    for unpruned_name, mask in earlier_record.masks.items():
        if unpruned_name not in entry.names:
            continue
        shards = [dtensor.local(each).detach() for each in (shadow_tensor, mask, entry.tensor)]
        for shadow_segment, mask_segment, live_segment in tensors.zip_segments(*shards):
            shadow_segment.mul_(mask_segment.to(shadow_segment))
            # A last round of pruning may have come after the scan that recorded this mask. The
            # zeros of the live tensor show what that round removed.
            shadow_segment.masked_fill_(live_segment.to(shadow_segment.device) == 0, 0)
