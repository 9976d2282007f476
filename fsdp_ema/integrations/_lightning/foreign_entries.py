"""The entries of a Lightning checkpoint in which another library may have stored an average."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..._storage import limits
from .keys import AVERAGE_KEY, LIVE_KEY
from .nested import tensors_in


def _searchable(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Leave out configs and the like, which a hook may have made endless or unreadable."""
    found = {}
    for key, entry in entries.items():
        if str(key).startswith((AVERAGE_KEY, LIVE_KEY)) or not tensors_in(entry):
            continue
        try:
            limits.check_containers(entry)
        except Exception:  # also from the code of any mapping
            continue
        found[str(key)] = entry
    return found


def entries_of_others(checkpoint: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """Return `checkpoint` without our own averages, and without the module's own weights.

    A module may keep an average as a submodule. That stays the module's affair.
    """
    own_keys = module.state_dict().keys()
    state_dict = checkpoint.get("state_dict") or {}
    parts = {
        "state_dict": {key: value for key, value in state_dict.items() if key not in own_keys},
        "callbacks": _searchable(checkpoint.get("callbacks") or {}),
    }
    return _searchable({**checkpoint, **parts})
