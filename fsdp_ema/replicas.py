"""Refusing tensors that are stored from one rank although other ranks hold other values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from . import collective, kernels, sharding
from .errors import EMAError, listing


def require_equal(parameters: Mapping[str, Tensor]) -> None:
    """Collective. Check the plain tensors, and those whose mesh is only a part of the ranks."""

    def fingerprints() -> dict[Any, int]:
        return {
            (name, sharding.position(tensor)): kernels.fingerprint(sharding.local(tensor))
            for name, tensor in parameters.items()
            if sharding.mesh_size(tensor) < collective.world_size() and sharding.is_held(tensor)
        }

    seen: dict[Any, int] = {}
    differing: dict[str, int] = {}
    for rank, found in collective.distinct(collective.together(fingerprints, "compare replicas")):
        for (name, position), fingerprint in found.items():
            if seen.setdefault((name, position), fingerprint) != fingerprint:
                differing.setdefault(name, rank)
    if differing:
        raise EMAError(
            f"The ranks hold different values under one name: {listing(differing)} (first on rank "
            f"{min(differing.values())}). Only one rank's would be stored. Make experts a DTensor "
            "over all the ranks that hold them, or give them their own names; keep replicas in "
            "step with DDP or fully_shard."
        )
