"""`WholeLoad`: loading a checkpoint whose whole tensors pass through the module's hook."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..._comm.ranks import Ranks
from ..._core.average import stored_form
from ..._core.model.scan import Scan
from ..._core.torch.module_internals import without_wrappers
from .._waiting_weights import write_into
from . import connector
from .keys import LIVE_KEY
from .load_steps import Load, Loaded
from .nested import with_copies
from .origins import (
    Origins,
    StateDict,
    find_origins,
    follow_names,
    has_same_values,
    is_plain,
)


def _names_by_key(module: nn.Module) -> dict[str, str]:
    """Return the name of the tensor under each key of the state dict, which hooks may rename."""
    entries = Scan(module).entries_by_key(module.state_dict())
    return {key: entry.name for key, entry in entries.items() if entry}


def _is_undone(before: object, after: object, goal: Tensor) -> bool:
    """Tell whether a load hook, in making `after` of `before`, has undone a rewriting.

    It has if it decoded a sparse or quantized tensor, or if it only reordered the values and so
    brought them much nearer to `goal`, their average.
    """
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and is_plain(after)):
        return False
    if after.shape != goal.shape or goal.is_complex() or has_same_values(after, before):
        return False
    if before.is_quantized or not is_plain(before):
        return True
    old, new = before.to(goal), after.to(goal)
    if not torch.equal(old.flatten().sort().values, new.flatten().sort().values):
        return False
    return old.shape != goal.shape or bool(torch.dist(new, goal) < torch.dist(old, goal) / 2)


class WholeLoad(Load):
    """On one device and under DDP, where the hook gets whole tensors and may edit them."""

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        super().__init__(trainer, ranks, validates)
        self._state_dict: StateDict = self.stored.get("state_dict") or {}
        self._live: StateDict = self.stored.get(LIVE_KEY, self._state_dict)
        self._loaded: StateDict = {}  # the value for each of the module's own keys
        self._origins: Origins = {}  # for such a key, its key among the live weights
        self._handed_over_live: set[str] = set()  # keys of "state_dict"
        self._remaining_live: dict[str, Any] = {}
        self._names = _names_by_key(self.module)

    def _shadows(self) -> list[StateDict]:
        """Return each stored average under the keys of the live weights."""
        names = {key: self._names.get(key, without_wrappers(key)) for key in self._live}
        shadows = [state["shadow"] for state in self._stored_averages().values()]
        return [{k: each[n] for k, n in names.items() if n in each} for each in shadows]

    def _keys_to_hand_over_live(self) -> set[str]:
        """Return the keys of "state_dict" for which the hook gets the live weight."""
        if self.keeps_state_dict:
            return set()
        keys = self._state_dict.keys() & self._live.keys()
        if not self.has_hook or self.is_from_weight_averaging:
            return keys
        # A live weight is stored as the model had it. If on_save_checkpoint has rewritten that
        # key of "state_dict", this hook expects the rewritten form, and so must get that.
        originals = [self._live, *self._shadows()]
        as_the_model_had_them = set()
        for key in keys:
            value = self._state_dict[key]
            if any(key in each and has_same_values(value, each[key]) for each in originals):
                as_the_model_had_them.add(key)
        return as_the_model_had_them

    def load_through_hook(self) -> Loaded:
        self._handed_over_live = self._keys_to_hand_over_live()
        given: Any = copy(self._state_dict)
        given.update({key: self._live[key] for key in self._handed_over_live})
        # The hook may change tensors in place, so it gets clones to compare with the originals.
        for_hook = with_copies(given, Tensor.clone, is_plain) if self.has_hook else given
        if "state_dict" in self.checkpoint:
            self.checkpoint["state_dict"] = copy(for_hook)
        connector.restore_model(self.trainer)

        # A hook may also load weights by itself. Those we read from the module.
        after_hook = self.checkpoint["state_dict"]
        self._loaded = {k: after_hook.get(k, own) for k, own in self.module.state_dict().items()}
        if self.has_hook and not self.has_live_weights():
            self._take_undone_rewritings_as_live()
        self._origins = self._find_origins(given, for_hook)
        self._names = _names_by_key(self.module)  # the hook may have changed the module
        as_stored = set(self._origins)
        edited = list(filter(self._is_edited, after_hook.keys() & self._loaded.keys()))

        self._origins |= {key: key for key in self._keys_stored_otherwise()}
        for key, origin in self._origins.items():
            live = self._live[origin]
            if isinstance(live, Tensor) and not has_same_values(self._loaded[key], live):
                self._remaining_live[key] = live
        return Loaded(
            as_stored=self._names_of(as_stored),
            final=self._names_of(self._final_keys(as_stored) if self.keeps_state_dict else ()),
            edited=self._names_of(edited),
        )

    def _final_keys(self, keys: set[str]) -> set[str]:
        """Return those of `keys` whose loaded value differs from the live one, or is the average.

        In 16 bits, the rounded average may equal the live weight.
        """
        final = keys & self._remaining_live.keys()
        for shadow in self._shadows():
            for key in keys - final:
                origin = self._origins[key]
                if origin in shadow and has_same_values(self._loaded[key], shadow[origin]):
                    final.add(key)
        return final

    def _take_undone_rewritings_as_live(self) -> None:
        """Find where the hook has undone what `on_save_checkpoint` did, as by transposing back.

        If no average was validated, "state_dict" has the only copy of the live weights. So only
        the average shows the form that a tensor had in the model.
        """
        undone = {}
        for shadow in self._shadows():
            for key in shadow.keys() & self._loaded.keys():
                if _is_undone(self._live[key], self._loaded[key], goal=shadow[key]):
                    undone[key] = self._loaded[key]
        self._live = {**self._live, **undone}
        self._handed_over_live -= undone.keys()

    def _names_of(self, keys: Iterable[str]) -> set[str]:
        return {self._names[key] for key in keys if key in self._names}

    def _find_origins(self, given: StateDict, for_hook: StateDict) -> Origins:
        """Find the live weight that belongs to each loaded value."""
        candidates: list[StateDict] = [{k: v for k, v in given.items() if k in self._live}]
        # Where the hook did not get the live weight, it may have undone a rewriting, or have
        # fetched the weight from where `on_save_checkpoint` had moved it.
        for stored in (self._live, *self._shadows()):
            candidates.append({k: v for k, v in stored.items() if k not in self._handed_over_live})
        origins = find_origins(self._loaded, before=candidates, seen_by_hooks=[for_hook])
        # WeightAveraging has no shadow to compare with. If a key was renamed in its "state_dict"
        # and has now been renamed back, that key is the origin.
        renamed = {k: v for k, v in given.items() if k not in self._live}
        unknown = {k: v for k, v in self._loaded.items() if k in self._live and k not in origins}
        return origins | {key: key for key in find_origins(unknown, [renamed], [for_hook])}

    def _is_edited(self, key: str) -> bool:
        if key not in self._state_dict:
            return False
        origin = self._origins.get(key)
        if origin is None:
            return True
        is_a_copy_of_another = origin != key and self._origins.get(origin) == origin
        return is_a_copy_of_another

    def _keys_stored_otherwise(self) -> set[str]:
        """Return the keys of live weights that "state_dict" lacks, and that are yet to be loaded.

        `on_save_checkpoint` has moved or rewritten them, or release 0.2 has kept them though that
        hook dropped them. A tensor that is not averaged is left out if `on_load_checkpoint` has
        supplied it.
        """
        keys = (self._live.keys() & self._loaded.keys()) - self._state_dict.keys()
        keys -= {*self._origins, *self._origins.values()}
        averaged = {key for shadow in self._shadows() for key in shadow}
        return {key for key in keys if key in averaged or key not in self.checkpoint["state_dict"]}

    def load_remaining_live_weights(self) -> None:
        remaining = self._remaining_live
        if remaining.keys() <= self._names.keys():
            # Not through `load_state_dict`, which may expect the keys that a hook has stored.
            write_into(Scan(self.module), {self._names[k]: v for k, v in remaining.items()})
        else:  # a state-dict hook computes some of the values, and only a load can undo that
            own = self.module.state_dict()
            own.update(remaining)
            self.module.load_state_dict(own, strict=False)

    def stored_average(self, key: str) -> Mapping[str, Any]:
        state = self.stored[key]
        stored_form.meta_of(state)  # refuses a newer format, whose keys may be others
        names = set(stored_form.tensor_names(state))
        return stored_form.renamed(state, follow_names(names, self._live, self._origins))

    def stored_final_weights(self) -> StateDict:
        final = {}
        for key, value in self._loaded.items():
            origin = self._origins.get(key)
            stored = self._state_dict[origin] if origin in self._handed_over_live else value
            final[self._names.get(key, key)] = stored
        return final
