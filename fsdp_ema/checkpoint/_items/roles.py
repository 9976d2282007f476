"""The role of each stored value, and what follows from the role if the value differs by rank."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..._comm import replicas
from ..._comm.ranks import Ranks
from ..._core.model.scan import Entry
from .._format.by_rank import ByRank
from .._format.tree import OUTLINES


class Role(Enum):
    """The kind of a stored value, which decides what a save does if it differs or is not finite.

    A value *differs* if ranks that hold the same chunk of it have different values there. Replicas
    within one mesh are not compared: see [Note: who writes a chunk]. If a value has *diverged*, the
    save still writes it, but marks the checkpoint as not finite.
    """

    # A parameter, or its average. The save refuses if it differs. NaN or infinity is divergence.
    WEIGHT = auto()
    # A normalization statistic. It may differ, as BatchNorm's do, and the lowest rank's value is
    # stored. NaN is divergence.
    STATISTIC = auto()
    # Any other buffer, or a record of ours. If it differs, the lowest rank's value is stored.
    UNCHECKED = auto()
    # Optimizer state of a sharded parameter. The save refuses if it differs.
    SHARD_STATE = auto()
    # Optimizer state of any other parameter. If it differs, each rank's value is stored, and the
    # optimizer counts as split. See [Note: split optimizers].
    OPTIMIZER_STATE = auto()
    # Any other value. If it differs, each rank's value is stored.
    PLAIN = auto()
    # A model's tensor that may be a parameter or a buffer. It is stored as PLAIN is, and NaN is
    # divergence.
    WEIGHT_OR_BUFFER = auto()


def role_of(entry: Entry) -> Role:
    """Return the role of a model's parameter or buffer, which is also that of its average."""
    if not entry.is_buffer:
        return Role.WEIGHT
    # A buffer may hold NaN on purpose. Only in a normalization statistic does NaN show divergence.
    return Role.STATISTIC if entry.statistic_of else Role.UNCHECKED


class Label(NamedTuple):
    """One rank's facts about a flat key, which are needed if the key's value differs by rank.

    Attributes:
        role: The role of the value.
        owner: The key of the optimizer, or of the whole nested value, that the value is a part of.
        has_dtensor: Whether the value is a DTensor, or is the outline of optimizer state that has a
            DTensor with replicas. If such a value differs, it cannot be stored by rank.
        weight_keys: For an outline, the flat keys of the model's tensors in it.
    """

    role: Role
    owner: str
    has_dtensor: bool = False
    weight_keys: tuple[str, ...] = ()


class Verdict(NamedTuple):
    """The decision on the values that differ by rank. It is the same on every rank."""

    per_rank_keys: set[str]  # the flat keys of which each rank stores its own value
    record: ByRank


def _gather_labels(
    ranks: Ranks, labels: Mapping[str, Label], differing: Mapping[str, int]
) -> dict[str, list[Label]]:
    """Collective. Return the labels that the ranks have for each of the `differing` flat keys."""
    local_labels = {key: labels[key] for key in differing if key in labels}
    labels_by_key: dict[str, list[Label]] = {}
    for _, labels_of_ranks in ranks.distinct(local_labels):
        for key, label in labels_of_ranks.items():
            labels_by_key.setdefault(key, []).append(label)
    return labels_by_key


def _is_outline_of_pipeline_stages(labels: list[Label]) -> bool:
    """Return whether every rank's outline lists weights, but not all list the same weights."""
    distinct_weight_keys = {label.weight_keys for label in labels}
    return len(distinct_weight_keys) > 1 and all(distinct_weight_keys)


def judge_differing_keys(
    ranks: Ranks, labels: Mapping[str, Label], differing: Mapping[str, int]
) -> Verdict:
    """Collective. Decide how each differing value is stored, and raise if one cannot be.

    See [Note: values that differ by rank].

    Args:
        ranks: The ranks that save.
        labels: This rank's label for each of its flat keys.
        differing: The flat keys whose values differ, each with the first rank that differs.
    """
    refused = {}
    per_rank_keys = set()
    # The owner of each key in `per_rank_keys` goes into one of these fields of `ByRank`.
    values = set()
    split_optimizers = set()
    pipeline_values = set()
    for key, key_labels in _gather_labels(ranks, labels, differing).items():
        role = key_labels[0].role
        owner = key_labels[0].owner
        if role in (Role.STATISTIC, Role.UNCHECKED):
            continue  # only the lowest rank's value is stored
        has_dtensor = any(label.has_dtensor for label in key_labels)
        if role in (Role.WEIGHT, Role.SHARD_STATE) or has_dtensor:
            refused[key.removeprefix(OUTLINES)] = differing[key]
            continue
        per_rank_keys.add(key)
        if role is Role.OPTIMIZER_STATE:
            split_optimizers.add(owner)
        elif _is_outline_of_pipeline_stages(key_labels):
            pipeline_values.add(owner)
        else:
            values.add(owner)
    replicas.refuse_differing(refused)
    record = ByRank(ranks.size, sorted(values), sorted(split_optimizers), sorted(pipeline_values))
    return Verdict(per_rank_keys, record)
