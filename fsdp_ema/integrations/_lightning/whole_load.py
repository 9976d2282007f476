"""`WholeLoad`: loading a checkpoint whose whole tensors pass through the module's hook.

The hook may rename, drop, cast or edit whatever it gets. So this load compares the weights before
and after the hook, to find the live weight and the average that belong to each loaded value. See
[Note: loading a Lightning checkpoint] and [Note: checkpoint hooks].

Three kinds of string identify a tensor here. A *stored key* is a key in the checkpoint's
"state_dict" or live weights. A *module key* is a key of `module.state_dict()`. A *name* is the
tensor's name in a `Scan` and in an average. With no hooks and no wrappers, all three are equal.

The *given* weights are the "state_dict" that we hand to the hook. A *loaded value* is what a module
key has got once the hook has run. Its *origin* is the stored key of the live weight that belongs to
it, even if the value itself is a final weight.
"""

from collections.abc import Container, Iterable, Mapping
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
from .annotations import Trainer
from .keys import LIVE_KEY
from .load_steps import Load, LoadedNames
from .nested import with_copies
from .origins import (
    Origins,
    StateDict,
    find_origins,
    follow_names,
    has_same_values,
    has_value_under_key,
    is_plain,
)


def _names_by_key(module: nn.Module) -> dict[str, str]:
    """Return the name of the tensor under each module key.

    A state-dict hook may rename keys. A key whose value such a hook computes is left out.
    """
    entries = Scan(module).entries_by_key(module.state_dict())
    return {key: entry.name for key, entry in entries.items() if entry}


def _has_undone_a_rewriting(before: object, after: object, average: Tensor) -> bool:
    """Return whether the load hook has undone the save hook's rewriting of one weight.

    Two cases count as an undoing. The hook has decoded a sparse or quantized tensor. Or the hook
    has only reordered the values, and has so brought them much nearer to their average.

    Args:
        before: The stored value, which the hook has got.
        after: The value that the hook has made of it.
        average: The weight's stored average, which has the form that the weight had in the model.
    """
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and is_plain(after)):
        return False
    if after.shape != average.shape or average.is_complex() or has_same_values(after, before):
        return False
    was_encoded = before.is_quantized or not is_plain(before)
    if was_encoded:
        return True

    # Being nearer to the average is not enough. A return to the initial weights is a real edit, and
    # also comes nearer to a slow average.
    old = before.to(average)
    new = after.to(average)
    is_reordered = torch.equal(old.flatten().sort().values, new.flatten().sort().values)
    if not is_reordered:
        return False
    if old.shape != average.shape:
        return True  # only the hook's result has the model's shape
    return bool(torch.dist(new, average) < torch.dist(old, average) / 2)


class WholeLoad(Load):
    """A load on one device or under DDP, where the hook gets whole tensors and may edit them."""

    def __init__(self, trainer: Trainer, ranks: Ranks, validates: bool) -> None:
        super().__init__(trainer, ranks, validates)
        # The stored "state_dict" and the stored live weights. If the checkpoint has no separate
        # live weights, "state_dict" is both.
        self._state_dict: dict[str, Any] = self.stored.get("state_dict") or {}
        self._live: StateDict = self.stored.get(LIVE_KEY, self._state_dict)
        # The name of the tensor under each module key.
        self._names = _names_by_key(self.module)

        # `load_through_hook` fills the rest.
        # The keys whose given weight is the live weight, in place of the value in "state_dict".
        self._keys_given_live: set[str] = set()
        # The loaded value of each module key.
        self._loaded: StateDict = {}
        # The origin of each module key that has one.
        self._origins: Origins = {}
        # The live weights that differ from the loaded values, by module key.
        self._remaining_live: dict[str, Tensor] = {}

    def _stored_shadows(self) -> list[StateDict]:
        """Return the shadow of each stored average, under the stored keys of the live weights."""
        names = {key: self._names.get(key, without_wrappers(key)) for key in self._live}
        shadows: list[StateDict] = []
        for stored_average in self._stored_averages().values():
            by_name = stored_average["shadow"]
            shadows.append({key: by_name[name] for key, name in names.items() if name in by_name})
        return shadows

    def load_through_hook(self) -> LoadedNames:
        """Run the hook and load its result. Then find the live weight for each loaded value."""
        self._keys_given_live = self._choose_keys_to_give_live()
        given = copy(self._state_dict)
        given.update({key: self._live[key] for key in self._keys_given_live})
        # The hook may change tensors in place. So it gets clones, and `given` keeps the originals
        # for comparison.
        seen_by_hook = with_copies(given, Tensor.clone, is_plain) if self.has_hook else given
        after_hook = self._run_hook_and_load(seen_by_hook)

        # The hook may also have loaded weights by itself. Read those from the module.
        self._loaded = {
            key: after_hook.get(key, in_module)
            for key, in_module in self.module.state_dict().items()
        }
        if self.has_hook and not self.has_live_weights():
            self._take_undone_rewritings_as_live()
        self._origins = self._find_origins(given, seen_by_hook)
        self._names = _names_by_key(self.module)  # the hook may have changed the module

        # Classify the keys now, while only those with a value from the checkpoint have an origin.
        as_stored_keys = set(self._origins)
        keys_from_hook = after_hook.keys() & self._loaded.keys()
        edited_keys = [key for key in keys_from_hook if self._is_edited(key)]

        # A moved or rewritten weight has no origin yet, but its live weight is to be loaded too.
        # That is stored under the module key.
        for key in self._moved_or_rewritten_keys():
            self._origins[key] = key
        self._remaining_live = self._live_weights_that_differ()
        final_keys = self._final_keys(as_stored_keys) if self.hook_gets_final_weights else set()
        return LoadedNames(
            as_stored=self._names_of(as_stored_keys),
            final=self._names_of(final_keys),
            edited=self._names_of(edited_keys),
        )

    def _choose_keys_to_give_live(self) -> set[str]:
        """Return the keys of "state_dict" for which the hook is to get the live weight."""
        if self.hook_gets_final_weights:
            return set()
        keys = self._state_dict.keys() & self._live.keys()
        if not self.has_hook or self.is_from_weight_averaging:
            return keys
        # A live weight is stored as the model had it. But if the save hook has rewritten a key of
        # "state_dict", the load hook expects the rewritten form, and so must get the stored value.
        # A value was not rewritten if it equals the live weight or one of the averages.
        unedited_copies = [self._live, *self._stored_shadows()]
        return {
            key for key in keys if has_value_under_key(unedited_copies, key, self._state_dict[key])
        }

    def _run_hook_and_load(self, state_dict: StateDict) -> StateDict:
        """Let Lightning load `state_dict` through the hook. Return what the hook has made of it."""
        if "state_dict" in self.checkpoint:
            self.checkpoint["state_dict"] = copy(state_dict)
        connector.restore_model(self.trainer)
        return self.checkpoint["state_dict"]

    def _take_undone_rewritings_as_live(self) -> None:
        """Take the hook's result as the live weight, wherever the hook has undone a rewriting.

        An example is a weight that the save hook has transposed, and the load hook has transposed
        back. If no average was validated, "state_dict" has the only copy of the live weights. Then
        only the stored average shows the form that a weight had in the model.
        """
        undone = {}
        for shadow in self._stored_shadows():
            for key in shadow.keys() & self._loaded.keys():
                if _has_undone_a_rewriting(self._live[key], self._loaded[key], shadow[key]):
                    undone[key] = self._loaded[key]
        self._live = {**self._live, **undone}
        self._keys_given_live -= undone.keys()

    def _find_origins(self, given: StateDict, seen_by_hook: StateDict) -> Origins:
        """Return the origin of each loaded value that has one.

        Args:
            given: The weights for the hook, as they were before it ran.
            seen_by_hook: The clones of `given` that the hook has got.
        """
        given_with_a_live_weight = {key: value for key, value in given.items() if key in self._live}
        sources: list[StateDict] = [given_with_a_live_weight]
        # Where the hook did not get the live weight, it may have undone a rewriting, or fetched the
        # weight from where the save hook had moved it. The loaded value then equals the live weight
        # or an average.
        for stored in (self._live, *self._stored_shadows()):
            sources.append(_without_keys(stored, self._keys_given_live))
        origins = find_origins(self._loaded, before=sources, seen_by_hooks=[seen_by_hook])

        # A checkpoint of WeightAveraging has no shadow to compare with. The save hook may have
        # renamed a key in its "state_dict" alone. If the load hook has renamed that key back, the
        # live weight is under the module key.
        renamed_at_save = _without_keys(given, self._live)
        unmatched = {}
        for key, value in self._loaded.items():
            if key in self._live and key not in origins:
                unmatched[key] = value
        for key in find_origins(unmatched, before=[renamed_at_save], seen_by_hooks=[seen_by_hook]):
            origins[key] = key
        return origins

    def _is_edited(self, key: str) -> bool:
        """Return whether the checkpoint has `key`, and the hook has given it other values."""
        if key not in self._state_dict:
            return False
        origin = self._origins.get(key)
        if origin is None:
            return True
        # A value from another key was only renamed, unless that other key has kept the value too.
        is_a_copy_of_another_weight = origin != key and self._origins.get(origin) == origin
        return is_a_copy_of_another_weight

    def _moved_or_rewritten_keys(self) -> set[str]:
        """Return the keys of live weights that "state_dict" lacks, and that are yet to be loaded.

        The save hook has moved or rewritten these weights. Or the save hook has dropped them, and
        release 0.2 has stored their live weights all the same.
        """
        only_among_live = self._live.keys() - self._state_dict.keys()
        already_matched = {*self._origins, *self._origins.values()}
        keys = (only_among_live & self._loaded.keys()) - already_matched
        averaged_keys: set[str] = set()
        for shadow in self._stored_shadows():
            averaged_keys.update(shadow)
        # If the load hook has supplied a tensor that is not averaged, the hook's value stays.
        after_hook = self.checkpoint["state_dict"]
        return {key for key in keys if key in averaged_keys or key not in after_hook}

    def _live_weights_that_differ(self) -> dict[str, Tensor]:
        """Return the live weights that the module does not hold yet, by module key."""
        differing = {}
        for key, origin in self._origins.items():
            live = self._live[origin]
            if isinstance(live, Tensor) and not has_same_values(self._loaded[key], live):
                differing[key] = live
        return differing

    def _final_keys(self, keys: set[str]) -> set[str]:
        """Return the `keys` whose loaded value counts as an average, and not as a live weight.

        Such a value differs from the live weight, or equals a shadow tensor. The second test is
        needed because in 16 bits the rounded average may equal the live weight.
        """
        final_keys = keys & self._remaining_live.keys()
        for shadow in self._stored_shadows():
            for key in keys - final_keys:
                origin = self._origins[key]
                if origin in shadow and has_same_values(self._loaded[key], shadow[origin]):
                    final_keys.add(key)
        return final_keys

    def _names_of(self, module_keys: Iterable[str]) -> set[str]:
        return {self._names[key] for key in module_keys if key in self._names}

    def load_remaining_live_weights(self) -> None:
        """Load the live weights that differ from the values which the hook has left."""
        remaining = self._remaining_live
        if remaining.keys() <= self._names.keys():
            # Write the tensors directly. The module's `load_state_dict` may expect the keys that a
            # hook has stored.
            by_name = {self._names[key]: value for key, value in remaining.items()}
            write_into(Scan(self.module), by_name)
        else:
            # A state-dict hook computes some of these values, and only `load_state_dict` can turn
            # them back into the module's tensors.
            state = self.module.state_dict()
            state.update(remaining)
            self.module.load_state_dict(state, strict=False)

    def under_loaded_names(self, stored_average: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return an average's stored form, with the hook's renames and drops."""
        # Refuse a newer format before reading the state, because that format may have other keys.
        stored_form.meta_of(stored_average)
        names = set(stored_form.tensor_names(stored_average))
        return stored_form.renamed(stored_average, follow_names(names, self._live, self._origins))

    def stored_final_weights(self) -> StateDict:
        """Return the checkpoint's own "state_dict", by the model's names.

        These are the loaded values, except where the hook was given a live weight. There the value
        is the one that the live weight has replaced.
        """
        final = {}
        for key, loaded_value in self._loaded.items():
            name = self._names.get(key, key)
            origin = self._origins.get(key)
            if origin in self._keys_given_live:
                final[name] = self._state_dict[origin]
            else:
                final[name] = loaded_value
        return final


def _without_keys(state: StateDict, keys: Container[str]) -> StateDict:
    return {key: value for key, value in state.items() if key not in keys}
