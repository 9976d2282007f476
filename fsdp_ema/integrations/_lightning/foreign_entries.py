"""The entries of a Lightning checkpoint in which another library may have stored an average."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..._storage import limits
from .connector import Checkpoint
from .keys import AVERAGE_KEY, LIVE_KEY
from .nested import tensors_in


def foreign_entries(checkpoint: Checkpoint, module: nn.Module) -> dict[str, object]:
    """Return the parts of `checkpoint` to search for a foreign average.

    Our own entries and the module's own weights are left out. So an average that the module keeps
    as a submodule is never taken for the callback's average.
    """
    module_keys = module.state_dict().keys()
    state_dict = checkpoint.get("state_dict") or {}
    extra_weights = {key: value for key, value in state_dict.items() if key not in module_keys}
    callback_states = _searchable(checkpoint.get("callbacks") or {})
    return _searchable({**checkpoint, "state_dict": extra_weights, "callbacks": callback_states})


def _searchable(entries: Mapping[Any, object]) -> dict[str, object]:
    """Return the entries that are not ours, contain tensors, and are safe to walk through.

    This leaves out configs and the like, which a hook may have made endless or unreadable.
    """
    searchable = {}
    for key, entry in entries.items():
        is_ours = str(key).startswith((AVERAGE_KEY, LIVE_KEY))
        if is_ours or not tensors_in(entry):
            continue
        try:
            limits.check_containers(entry)
        except Exception:  # the check runs the code of any mapping, which may raise anything
            continue
        searchable[str(key)] = entry
    return searchable
