"""A model's weights as a value of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from .. import sharding, swap
from ..ema import TopLevelOnly
from ..errors import EMAError, listing
from ..tracking import Model, Scan, parts_of, require_values


class ModelState(TopLevelOnly, Stateful):
    """Every parameter and persistent buffer of a model, under the bare model's names.

    It refuses to save or load while an average is applied to the model.
    """

    def __init__(self, model: Model) -> None:
        self._parts = parts_of(model)

    def _scan(self) -> Scan:
        swap.refuse_if_applied(self._parts, "save or load the model")
        scan = Scan(self._parts)
        for entry in scan.entries:
            if entry.persistent:
                require_values(entry)
        return scan

    def state_dict(self) -> dict[str, Any]:
        """The model's own tensors, sharded as they are."""
        return detached(self._scan().state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load whole tensors, or tensors that are sharded as the model is."""
        found = list(self._scan().state_dicts())
        names = {name for _, _, bare in found for name in bare.values()}
        if names != state.keys():
            raise EMAError(
                f"The state does not fit the model. Missing: {listing(names - state.keys())}. "
                f"Unexpected: {listing(state.keys() - names)}. Load a state of the same model."
            )
        for _, own, bare in found:
            for key, like in own.items():
                own[key] = state[bare[key]]
                if sharding.is_sharded(like):
                    own[key] = sharding.wrap(sharding.shard_of(bare[key], own[key], like), like)
        for part, own, _ in found:
            part.load_state_dict(own)
        torch.clear_autocast_cache()


def detached(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with its tensors out of autograd's sight, and its ties kept."""
    views = {
        id(value): sharding.wrap(sharding.local(value).detach(), value)
        for value in state.values()
        if isinstance(value, Tensor)
    }
    return {key: views.get(id(value), value) for key, value in state.items()}
