"""Finding out what checkpoint hooks did to a state dict, so that its other copies can follow.

[Note: checkpoint hooks]
The *hooks* are the *save hook* `on_save_checkpoint` and the *load hook* `on_load_checkpoint`. A
checkpoint has up to three *copies* of a weight: the final weight in "state_dict", the live weight,
and the shadow tensor. Hooks run once, and see only "state_dict". So we compare "state_dict" before
and after the hooks, and then make the same changes in the other two copies.

- The *origin* of a key after the hooks is the key that its value had before the hooks. A value
  keeps its origin if a hook renames it, or replaces it by a clone, on any device and in any
  floating-point dtype. The other copies rename the keys that were renamed.
- A key is *computed* if it has no origin. A clone that a hook adds under a new key, next to the
  original, counts as computed too.
- A weight is *gone* if its key is the origin of no key. It was then moved, rewritten or dropped.
- A weight is *moved* if a hook has put it into another entry of the checkpoint. It is *rewritten*
  if a hook has replaced it by computed keys, as by splitting or transposing it. We cannot repeat
  such a change. So the other copies keep a moved or rewritten weight as the model has it.
- Any other weight that is gone was *dropped*, and the other copies drop it too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..._core.torch import aliasing, comparing, dtensor, layouts
from ..._core.torch.module_internals import without_wrappers

# The values are tensors, or anything that a module or a hook has added.
StateDict = Mapping[str, Any]
# The key that each value had before the hooks, by its key after the hooks.
Origins = dict[str, str]


def is_plain(tensor: Tensor) -> bool:
    """Return whether `tensor` has ordinary memory, unlike a sparse, lazy or quantized tensor."""
    return aliasing.view_of(tensor) is not None


def has_same_values(value: object, original: object) -> bool:
    """Return whether `value` is `original`, or a copy of it in any floating-point dtype."""
    if aliasing.is_same(value, original):
        return True
    if not (isinstance(value, Tensor) and isinstance(original, Tensor)):
        return False
    if not (is_plain(value) and is_plain(original)):
        return False
    may_be_cast = value.is_floating_point() and original.is_floating_point()
    if value.dtype != original.dtype and not may_be_cast:
        return False
    if layouts.layout(value) != layouts.layout(original):
        return False
    return comparing.has_values(dtensor.local(value), dtensor.local(original))


def find_origins(
    after: StateDict, before: Sequence[StateDict], seen_by_hooks: Sequence[StateDict]
) -> Origins:
    """Return the origin of each key of `after` that has one.

    Args:
        after: The state dict that the hooks have left.
        before: State dicts that the hooks have not changed. A value may come from any of them.
        seen_by_hooks: State dicts with the very objects that the hooks could take. Several keys may
            have equal values, such as zero biases. A value's origin is then the key with which it
            shares its memory.
    """
    keys_by_memory = defaultdict(list)
    for state in seen_by_hooks:
        for key, value in state.items():
            keys_by_memory[aliasing.key_of(value)].append(key)

    origins: Origins = {}
    used_origins: set[str] = set()

    def is_spoken_for(old_key: str) -> bool:
        return old_key in used_origins or old_key in after

    # First, match the values that have kept their key or their memory.
    for key, value in after.items():
        keys_sharing_memory = keys_by_memory.get(aliasing.key_of(value), [])
        if key in keys_sharing_memory:
            candidates = [key]
        else:
            # Tied keys share their memory, and each should be the origin of one new key. So try
            # first the keys that are not an origin yet, and that `after` no longer has.
            candidates = [*sorted(keys_sharing_memory, key=is_spoken_for), key]
        origin = _first_key_with_value(value, candidates, before)
        if origin:
            origins[key] = origin
            used_origins.add(origin)

    # The remaining values may have been both copied and renamed, so only a comparison can match
    # them. Hooks that do this mostly keep the order of the keys, so try the unused keys in order.
    unused_keys: dict[str, None] = {}  # an ordered set
    for state in before:
        for key in state:
            if key not in used_origins:
                unused_keys[key] = None
    for key, value in after.items():
        if key in origins:
            continue
        origin = _first_key_with_value(value, unused_keys, before)
        if origin:
            origins[key] = origin
            del unused_keys[origin]
    return origins


def _first_key_with_value(
    value: object, candidates: Iterable[str], states: Sequence[StateDict]
) -> str | None:
    """Return the first of `candidates` under which one of `states` has `value`, or None."""
    for key in candidates:
        if has_value_under_key(states, key, value):
            return key
    return None


def has_value_under_key(states: Sequence[StateDict], key: str, value: object) -> bool:
    """Return whether one of `states` has, under `key`, the same values as `value`."""
    return any(key in state and has_same_values(value, state[key]) for state in states)


def follow_names(
    names: Collection[str], keys_before: Iterable[str], origins: Origins
) -> dict[str, str]:
    """Return the name that each tensor of an average has after the hooks, by its name before.

    A tensor whose key the hooks have dropped is left out.

    Args:
        names: The names of the average's tensors.
        keys_before: The keys of the state dict before the hooks.
        origins: The origins of the state dict's keys after the hooks.
    """
    names_with_a_key = {without_wrappers(key) for key in keys_before}
    new_names = {}
    for key, origin in origins.items():
        old_name = without_wrappers(origin)
        new_name = without_wrappers(key)
        if old_name not in names:
            continue
        # If a hook has put one tensor under two keys, its average stays with the old key.
        if old_name not in new_names or new_name == old_name:
            new_names[old_name] = new_name

    # The state dict may never have had a key for a tensor, as when a module's state-dict hook
    # splits that tensor. Such a tensor keeps its name, unless another tensor has taken the name.
    used_names = set(new_names.values())
    for name in names:
        if name not in names_with_a_key and name not in used_names:
            new_names[name] = name
    return new_names
