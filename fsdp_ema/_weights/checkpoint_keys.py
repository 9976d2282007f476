"""Where stored weights have models, and averages of ours, as far as their keys tell.

A *key* says where weights are: a dotted prefix, "." for the top level, or a pattern such as
`ema.state.*.value`, whose star stands for the names of the model.
"""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from .._base.messages import listing
from .._core.model.scan import is_extra_state
from .._core.torch.module_internals import without_wrappers
from ..checkpoint._format import tree
from ..errors import EMAError
from . import marks
from .stored import Stored, ValuesReader

T = TypeVar("T")

TOP = "."
# Lightning's WeightAveraging, and our callback, move the live weights out of "state_dict".
STATE_DICT, LIGHTNINGS_LIVE = "state_dict", "current_model_state"
# In a Lightning checkpoint with no live weights, it says that "state_dict" is the average.
MODEL_IS_AVERAGE = "fsdp_ema_is_state_dict"
# It marks a checkpoint whose "state_dict" is the module as it stood, which may not be the average.
AFTER_TRAINING_KEY = "fsdp_ema_after_training"
# Where the loop of the manual, and our trainers, put the live weights.
USUAL_MODELS = ("model", LIGHTNINGS_LIVE, f"{STATE_DICT}.{LIGHTNINGS_LIVE}")


def inside(key: str, name: str) -> str:
    """Return the key of `name` in the container at `key`."""
    return name if key == TOP else f"{key}.{name}"


def is_at_or_under(key: str, outer: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of stored weights for as long as they are open. Do not change its result."""
    results: WeakKeyDictionary[Stored, dict[tuple[str, ...], T]] = WeakKeyDictionary()

    @wraps(function)
    def look_up(reader: Stored, *keys: str) -> T:
        known = results.setdefault(reader, {})
        if keys not in known:
            known[keys] = function(reader, *keys)
        return known[keys]

    return look_up


@remembered
def averages(reader: Stored) -> list[str]:
    """The keys of all our averages."""
    found = []
    for key in (TOP, *reader.prefixes()):
        if all(reader.has(inside(key, name)) for name in ("meta", "shadow", "step", "num_updates")):
            found.append(key)
    return found


def state_dict_is_averaged(reader: Stored) -> bool:
    signs = (MODEL_IS_AVERAGE, *USUAL_MODELS[1:])
    return reader.has(STATE_DICT) and any(map(reader.has, signs))


def has_nested_tensors(reader: Stored) -> bool:
    """Tell whether there is more than one state dict at the top level, as in a trainer's state."""
    for key, path in reader.keys.items():
        if len(path) > 1 and reader.spec(key) and not is_extra_state(str(path[0])):
            return True
    return False


@remembered
def names_at(reader: Stored, key: str) -> dict[str, str]:
    """The values of the state dict at `key`: the flat key or prefix of each name."""
    before, star, after = key.partition("*")
    if not star:
        before = "" if key == TOP else f"{key}."
    # At the top level or under a pattern, a value that is no tensor may be anything of a trainer's.
    takes_any_value = bool(before) and not star
    unreadable = reader.unreadable if isinstance(reader, ValuesReader) else ()
    found = {}
    for flat, path in reader.keys.items():
        if not (flat.startswith(before) and flat.endswith(after)):
            continue
        name = flat[len(before) : len(flat) - len(after)]
        lies_further_down = not star and len(str(path[-1])) < len(name)
        if not lies_further_down:
            may_be_tensor = reader.spec(flat) or flat in unreadable
            if may_be_tensor or is_extra_state(name) or takes_any_value:
                found[without_wrappers(name)] = flat
            continue
        # The only container inside a state dict is a module's extra state.
        for depth, part in enumerate(path, 1):
            if is_extra_state(str(part)):
                name = tree.flat(path[:depth])[len(before) :]
                if len(str(part)) >= len(name):
                    found[without_wrappers(name)] = before + name
                break
    return found


def tensors_at(reader: Stored, key: str) -> dict[str, str]:
    return {name: flat for name, flat in names_at(reader, key).items() if reader.spec(flat)}


@remembered
def models(reader: Stored) -> list[str]:
    """The keys of all that looks like a model's state dict, but for our averages."""
    ours = tuple(inside(key, "") for key in averages(reader))
    found: dict[str, None] = {}  # as an ordered set
    for flat, path in reader.keys.items():
        spec = reader.spec(flat)
        looks_like_weight = spec and spec.shape and spec.dtype.is_floating_point
        if not looks_like_weight or flat.startswith(ours) or not isinstance(path[-1], str):
            continue
        container = tree.flat(path[:-1])
        if not marks.is_optimizer_state(flat) and not is_extra_state(container):
            found[container or TOP] = None
    recorded = [key for key in reader.models.sources if key in found]
    # Where each name has a container of its own, as in an optimizer's state, none is a model.
    guessed = [key for key in found if ".state." not in f".{key}"]
    return list(dict.fromkeys(recorded + guessed))


def live_models(reader: Stored) -> list[str]:
    """The usual ones come first."""
    found = [key for key in models(reader) if not marks.is_marked(key)]
    if state_dict_is_averaged(reader) and STATE_DICT in found:
        found.remove(STATE_DICT)
    return sorted(found, key=lambda key: key not in USUAL_MODELS)


def default_model(reader: Stored) -> str:
    """The key of the live model: a usual one, or else the only one."""
    if isinstance(reader, ValuesReader) and not has_nested_tensors(reader):
        return TOP
    found = live_models(reader) or models(reader)
    if found and (len(found) == 1 or found[0] in USUAL_MODELS):
        return found[0]
    if not found or names_at(reader, "model"):
        return "model"
    raise EMAError(
        f"{reader.path} has several models: {listing(found, 20)}. Choose one with --key."
    )
