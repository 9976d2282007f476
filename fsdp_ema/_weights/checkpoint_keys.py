"""Finding the models, and our own averages, in stored weights, by their keys and shapes.

Nothing here reads a value. See [Note: finding the average] for *key*, *flat key* and *name*.
"""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from .._base.messages import listing
from .._core.model.scan import is_extra_state
from .._core.torch.module_internals import without_wrappers
from ..checkpoint._format import tree
from ..checkpoint._format.tree import KeyPath
from ..errors import EMAError
from . import marks
from .stored import Stored, ValuesReader

T = TypeVar("T")

# The key of the top level.
TOP = "."

# Lightning stores its module under "state_dict". Its WeightAveraging callback, and our callback,
# put the average there instead, and move the live weights to "current_model_state".
STATE_DICT = "state_dict"
LIGHTNING_LIVE = "current_model_state"
_LIGHTNING_LIVE_KEYS = (LIGHTNING_LIVE, f"{STATE_DICT}.{LIGHTNING_LIVE}")
# A flag of our callback. In a checkpoint with no live weights, it says that "state_dict" is the
# average.
MODEL_IS_AVERAGE = "fsdp_ema_is_state_dict"
# A flag of our callback, in a checkpoint that was saved after training. There "state_dict" is
# whatever the module held at that time, which may not be the average.
AFTER_TRAINING_KEY = "fsdp_ema_after_training"

# The keys under which the manual's training loop, and our trainers, store the live weights.
USUAL_MODEL_KEYS = ("model", *_LIGHTNING_LIVE_KEYS)

# The entries of `ema.state_dict()`, by which an average of ours is recognized.
_ENTRIES_OF_OUR_AVERAGE = ("meta", "shadow", "step", "num_updates")


def child_key(key: str, name: str) -> str:
    """Return the key of `name` in the container at `key`."""
    return name if key == TOP else f"{key}.{name}"


def start_of_children(key: str) -> str:
    """Return the text with which every key under `key` starts: "ema." for "ema", "" for `TOP`."""
    return child_key(key, "")


def is_at_or_under(key: str, outer_key: str) -> bool:
    """Return whether `key` is `outer_key`, or continues it after a dot. No key is under `TOP`."""
    return f"{key}.".startswith(f"{outer_key}.")


def cached_while_open(function: Callable[..., T]) -> Callable[..., T]:
    """Cache `function(stored, *keys)` for as long as `stored` is alive.

    All callers get the same object, so they must not change a result.
    """
    caches: WeakKeyDictionary[Stored, dict[tuple[str, ...], T]] = WeakKeyDictionary()

    @wraps(function)
    def look_up(stored: Stored, *keys: str) -> T:
        cache = caches.setdefault(stored, {})
        if keys not in cache:
            cache[keys] = function(stored, *keys)
        return cache[keys]

    return look_up


@cached_while_open
def our_average_keys(stored: Stored) -> list[str]:
    """Return the key of each container that has the entries of `ema.state_dict()`."""
    found = []
    for key in (TOP, *stored.prefixes()):
        if all(stored.has(child_key(key, name)) for name in _ENTRIES_OF_OUR_AVERAGE):
            found.append(key)
    return found


def state_dict_is_averaged(stored: Stored) -> bool:
    """Return whether a Lightning callback has put the average under "state_dict"."""
    signs = (MODEL_IS_AVERAGE, *_LIGHTNING_LIVE_KEYS)
    return stored.has(STATE_DICT) and any(stored.has(sign) for sign in signs)


def has_nested_tensors(stored: Stored) -> bool:
    """Return whether some tensor is inside a container, as in a trainer's state.

    A plain state dict has all of its tensors at the top level, except in a module's extra state.
    """
    for flat_key, path in stored.keys.items():
        is_nested_tensor = len(path) > 1 and stored.spec(flat_key)
        if is_nested_tensor and not is_extra_state(str(path[0])):
            return True
    return False


@cached_while_open
def names_at(stored: Stored, key: str) -> dict[str, str]:
    """Return the flat key of each value of the state dict at `key`, by the value's name.

    For a module's extra state that is a container, the result has the prefix of that container.
    Names come without wrappers, such as the "_orig_mod" of `torch.compile`.
    """
    before, star, after = key.partition("*")
    is_pattern = bool(star)
    if not is_pattern:
        before = start_of_children(key)
    # At the top level or under a pattern, a value that is no tensor may belong to a trainer and
    # not to the model. Only a state dict with a prefix of its own keeps all such values.
    takes_any_value = bool(before) and not is_pattern
    unreadable = stored.unreadable if isinstance(stored, ValuesReader) else ()

    flat_keys = {}
    for flat_key, path in stored.keys.items():
        if not (flat_key.startswith(before) and flat_key.endswith(after)):
            continue
        name = flat_key[len(before) : len(flat_key) - len(after)]
        # If the name spans more than the path's last part, there is a container in between: the
        # name "fc.bias" may have the path ("model", "fc.bias"), or ("model", "fc", "bias").
        is_in_inner_container = not is_pattern and len(str(path[-1])) < len(name)
        if is_in_inner_container:
            # The only container that belongs to a state dict is a module's extra state.
            container_name = _name_of_extra_state(path, before)
            if container_name is not None:
                flat_keys[without_wrappers(container_name)] = before + container_name
        else:
            may_be_tensor = stored.spec(flat_key) or flat_key in unreadable
            if may_be_tensor or is_extra_state(name) or takes_any_value:
                flat_keys[without_wrappers(name)] = flat_key
    return flat_keys


def _name_of_extra_state(path: KeyPath, before: str) -> str | None:
    """Return the name of the extra state that `path` leads into, or None if there is none.

    The extra state must be a direct entry of the state dict whose flat keys start with `before`.
    """
    for depth, part in enumerate(path, 1):
        if is_extra_state(str(part)):
            name = tree.flat(path[:depth])[len(before) :]
            is_direct_entry = len(str(part)) >= len(name)
            return name if is_direct_entry else None
    return None


def tensors_at(stored: Stored, key: str) -> dict[str, str]:
    """Return `names_at(stored, key)` without the values that are no tensors."""
    flat_keys = names_at(stored, key)
    return {name: flat_key for name, flat_key in flat_keys.items() if stored.spec(flat_key)}


def _looks_like_weight(stored: Stored, flat_key: str) -> bool:
    """Return whether the value is a floating-point tensor with at least one dimension."""
    spec = stored.spec(flat_key)
    return spec is not None and bool(spec.shape) and spec.dtype.is_floating_point


@cached_while_open
def model_keys(stored: Stored) -> list[str]:
    """Return the key of each container that looks like a model's state dict.

    A foreign average counts as such a container, and an average of ours does not. The models that
    our manifest records come first.
    """
    our_averages = tuple(start_of_children(key) for key in our_average_keys(stored))
    containers: dict[str, None] = {}  # as an ordered set
    for flat_key, path in stored.keys.items():
        if not _looks_like_weight(stored, flat_key) or flat_key.startswith(our_averages):
            continue
        if not isinstance(path[-1], str):  # an item of a list has no name
            continue
        container = tree.flat(path[:-1])
        if not marks.is_optimizer_state(flat_key) and not is_extra_state(container):
            containers[container or TOP] = None
    recorded = [key for key in stored.models.sources if key in containers]
    # Under "state", as in an optimizer, each name has a container of its own. Those are no models.
    guessed = [key for key in containers if ".state." not in f".{key}"]
    return list(dict.fromkeys(recorded + guessed))


def live_model_keys(stored: Stored) -> list[str]:
    """Return the `model_keys` that are not known to be averages, with the usual keys first."""
    keys = [key for key in model_keys(stored) if not marks.is_marked(key)]
    if state_dict_is_averaged(stored) and STATE_DICT in keys:
        keys.remove(STATE_DICT)
    return sorted(keys, key=lambda key: key not in USUAL_MODEL_KEYS)


def default_model_key(stored: Stored) -> str:
    """Return the key of the model that is meant when the user names none.

    That is `TOP` for a plain state dict. Otherwise it is the live model at a usual key, or else the
    only model. If nothing looks like a model, the result is "model", even if nothing is there.
    """
    is_plain_state_dict = isinstance(stored, ValuesReader) and not has_nested_tensors(stored)
    if is_plain_state_dict:
        return TOP
    keys = live_model_keys(stored)
    if not keys:
        keys = model_keys(stored)
    if not keys:
        return "model"
    if len(keys) == 1 or keys[0] in USUAL_MODEL_KEYS:
        return keys[0]
    if names_at(stored, "model"):  # such as a top-level "model.fc.bias", which is in no container
        return "model"
    raise EMAError(f"{stored.path} has several models: {listing(keys, 20)}. Choose one with --key.")
