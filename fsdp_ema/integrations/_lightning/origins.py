"""Finding out what checkpoint hooks did to a state dict, so that its other copies can follow.

[Note: checkpoint hooks]
A checkpoint has up to three copies of a weight: the final one in "state_dict", the live one, and
the shadow tensor. Hooks run once, and see only "state_dict". So afterwards we look for the *origin*
of each key, which is the key that its value had before the hooks. A hook may have renamed, copied,
moved or cast that value. A key with no origin was *computed* by a hook, and a key that is nobody's
origin was dropped. The other copies are then dropped and renamed alike.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..._core.torch import aliasing, comparing, dtensor, layouts
from ..._core.torch.module_internals import without_wrappers

StateDict = Mapping[str, Any]
# For a key after the hooks, its key before them.
Origins = dict[str, str]


def is_plain(tensor: Tensor) -> bool:
    """Tell whether `tensor` has ordinary memory, unlike a sparse or quantized one."""
    return aliasing.view_of(tensor) is not None


def has_same_values(value: object, original: object) -> bool:
    """Tell whether `value` is `original`, or a copy of it in any floating-point dtype."""
    if aliasing.is_same(value, original):
        return True
    if not (isinstance(value, Tensor) and isinstance(original, Tensor)):
        return False
    if not (is_plain(value) and is_plain(original)):
        return False
    is_cast = value.is_floating_point() and original.is_floating_point()
    if value.dtype != original.dtype and not is_cast:
        return False
    if layouts.layout(value) != layouts.layout(original):
        return False
    return comparing.has_values(dtensor.local(value), dtensor.local(original))


def find_origins(
    after: StateDict, before: Sequence[StateDict], seen_by_hooks: Sequence[StateDict]
) -> Origins:
    """Return the origin of each key of `after` that has one.

    Args:
        after: The state dict that the hooks left.
        before: Unchanged state dicts. A value may have come from any of them.
        seen_by_hooks: The objects that the hooks could take values from. Equal values may have
            several origins, and the memory that a value shares with these tells which.
    """
    keys_by_memory = defaultdict(list)
    for state in seen_by_hooks:
        for key, value in state.items():
            keys_by_memory[aliasing.key_of(value)].append(key)

    def first_match(value: object, candidates: Iterable[str]) -> str | None:
        for key in candidates:
            if any(key in state and has_same_values(value, state[key]) for state in before):
                return key
        return None

    origins: Origins = {}
    taken: set[str] = set()
    for key, value in after.items():
        sharing_memory = keys_by_memory.get(aliasing.key_of(value), [])
        # Tied keys share their memory, and each of them is to be the origin of one new key.
        untaken_first = sorted(sharing_memory, key=lambda each: each in taken or each in after)
        candidates = [key] if key in sharing_memory else [*untaken_first, key]
        if origin := first_match(value, candidates):
            origins[key] = origin
            taken.add(origin)

    # What is left may have been both copied and renamed. Such hooks mostly keep the keys' order.
    free = {key: None for state in before for key in state if key not in taken}
    for key, value in after.items():
        if key not in origins and (origin := first_match(value, free)):
            origins[key] = origin
            del free[origin]
    return origins


def follow_names(
    names: Collection[str], keys_before: Iterable[str], origins: Origins
) -> dict[str, str]:
    """Return the new name of each of an average's tensors, but for those that were dropped."""
    had_a_key = set(map(without_wrappers, keys_before))
    new_names = {}
    for key, origin in origins.items():
        name, new_name = without_wrappers(origin), without_wrappers(key)
        # If a hook has put one tensor under two keys, its average stays with the old one.
        if name in names and (name not in new_names or new_name == name):
            new_names[name] = new_name
    # A tensor that the state dict never had, as when a state-dict hook splits it, keeps its name.
    taken = set(new_names.values())
    for name in names:
        if name not in had_a_key and name not in taken:
            new_names[name] = name
    return new_names
