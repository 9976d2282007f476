"""The role of each stored value, and what follows from it when the value differs by rank."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ..._comm import replicas
from ..._comm.ranks import Ranks
from ..._core.model.scan import Entry
from .._format.by_rank import ByRank
from .._format.tree import OUTLINES


class Role(Enum):
    """What a stored value is. That decides what happens if it differs by rank, or is not finite."""

    WEIGHT = "refused if it differs; must be finite"
    BUFFER = "rank 0's is stored, as BatchNorm's differ; must hold no NaN"
    UNCHECKED = "another buffer, or a note of ours: the lowest rank's is stored"
    SHARD_STATE = "an optimizer's, for a sharded parameter: refused if it differs"
    OPTIMIZER_STATE = "each rank's is stored if it differs, and the optimizer counts as split"
    PLAIN = "each rank's is stored if it differs"
    WEIGHT_OR_BUFFER = "a model's, but not known to be which: as PLAIN; must hold no NaN"


def role_of(entry: Entry) -> Role:
    """A buffer may be NaN on purpose. Only a normalization statistic shows divergence by that."""
    if not entry.is_buffer:
        return Role.WEIGHT
    return Role.BUFFER if entry.statistic_of else Role.UNCHECKED


class Label(NamedTuple):
    """What a rank knows of one flat key, for the case that its value differs by rank."""

    role: Role
    owner: str  # the key of the optimizer, or of the whole value, that it is a part of
    is_sharded: bool = False
    weight_keys: tuple[str, ...] = ()  # for an outline: the flat keys of the weights in it


class Verdict(NamedTuple):
    for_each_rank: set[str]  # the flat keys of which each rank stores its own value
    record: ByRank


def judge(ranks: Ranks, labels: Mapping[str, Label], differing: Mapping[str, int]) -> Verdict:
    """Collective. Decide on the `differing` flat keys, and refuse those that cannot be stored.

    `differing` has the first rank that differs for each. See [Note: values that differ by rank].
    """
    own = {key: labels[key] for key in differing if key in labels}
    labels_by_key: dict[str, list[Label]] = {}
    for _, found in ranks.distinct(own):
        for key, label in found.items():
            labels_by_key.setdefault(key, []).append(label)

    refused, for_each_rank = {}, set()
    values, split_optimizers, pipeline_values = set(), set(), set()
    for key, of_ranks in labels_by_key.items():
        role, owner = of_ranks[0].role, of_ranks[0].owner
        if role in (Role.BUFFER, Role.UNCHECKED):
            continue
        if role in (Role.WEIGHT, Role.SHARD_STATE) or any(each.is_sharded for each in of_ranks):
            refused[key.removeprefix(OUTLINES)] = differing[key]
            continue
        for_each_rank.add(key)
        weight_keys = {each.weight_keys for each in of_ranks}
        if role is Role.OPTIMIZER_STATE:
            split_optimizers.add(owner)
        elif len(weight_keys) > 1 and all(weight_keys):
            pipeline_values.add(owner)
        else:
            values.add(owner)
    replicas.refuse_differing(refused)
    record = ByRank(ranks.size, sorted(values), sorted(split_optimizers), sorted(pipeline_values))
    return Verdict(for_each_rank, record)
