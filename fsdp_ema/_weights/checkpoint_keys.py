"""Finding the models and the averages in any DCP checkpoint, with no model code.

A *key* says where weights are in any DCP checkpoint: a dotted prefix, "." for the top level, or a
pattern such as `ema.state.*.value`, whose star stands for the names of the model.
"""

from collections.abc import Collection, Iterable

from .._base.messages import listing
from .._core.model.scan import is_extra_state
from .._core.torch.module_internals import without_wrappers
from ..checkpoint._format import tree
from ..checkpoint._format.reader import Reader
from ..errors import EMAError, warn
from . import key_patterns, marks

TOP = "."
# Where the loop of the manual, and our Lightning callback, put an average and the live weights.
_USUAL_AVERAGES = ("ema", "fsdp_ema", "state_dict.fsdp_ema")
_USUAL_MODELS = ("model", "current_model_state", "state_dict.current_model_state")
# In a Lightning checkpoint, it says that "state_dict" is the average.
MODEL_IS_AVERAGE = "fsdp_ema_is_state_dict"


def averages(reader: Reader) -> list[str]:
    """The keys of all our averages in a checkpoint."""
    return [
        prefix
        for prefix in reader.prefixes()
        if all(f"{prefix}.{name}" in reader for name in ("meta", "step", "num_updates"))
    ]


def default_average(reader: Reader) -> str:
    ours = averages(reader)
    if usual := [key for key in _USUAL_AVERAGES if key in ours]:
        return usual[0]
    if reader.has(MODEL_IS_AVERAGE) or marks.model_is_the_average(reader.top_keys()):
        return "state_dict"
    ours = ours or list(foreign_averages(reader))
    return ours[0] if len(ours) == 1 and not reader.has("ema") else "ema"


def names_at(reader: Reader, key: str) -> dict[str, str]:
    """The values of the state dict at `key`: the flat key or prefix of each name."""
    before, star, after = key.partition("*")
    if not star:
        before = "" if key == TOP else f"{key}."
    # At the top level or under a pattern, a value that is no tensor may be anything of a trainer's.
    takes_any_value = bool(before) and not star
    found = {}
    for flat, path in reader.keys.items():
        if not (flat.startswith(before) and flat.endswith(after)):
            continue
        name = flat[len(before) : len(flat) - len(after)]
        lies_further_down = not star and len(str(path[-1])) < len(name)
        if not lies_further_down:
            if reader.spec(flat) or is_extra_state(name) or takes_any_value:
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


def models(reader: Reader) -> list[str]:
    """The keys of all that looks like a model's state dict, but for our averages."""
    ours = tuple(f"{key}." for key in averages(reader))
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


def live_models(reader: Reader) -> list[str]:
    """The usual ones come first."""
    found = [key for key in models(reader) if not marks.is_marked(key)]
    return sorted(found, key=lambda key: key not in _USUAL_MODELS)


def foreign_averages(reader: Reader) -> dict[str, str]:
    """Other trainers' averages: the key of each, with that of the model whose names it has."""
    ours, found = tuple(f"{key}." for key in averages(reader)), {}
    tensors = [key for key in reader.keys if reader.spec(key) and not key.startswith(ours)]
    is_marked = marks.marks_among(tensors)
    marked = set() if marks.may_be_exchanged(reader.keys) else set(filter(is_marked, tensors))
    for model_key in live_models(reader):
        names = names_at(reader, model_key)
        plain = [name for name, flat in names.items() if flat not in marked and reader.spec(flat)]
        # Frozen tensors have no average, so some of the names are enough.
        sample = [plain[0], plain[len(plain) // 2], plain[-1], *plain[1:8]] if plain else []
        for name in sample:
            for pattern in key_patterns.copies(marked, [[name]]):
                key = str(pattern) if pattern.after else pattern.before.removesuffix(".")
                fits = pattern.dots and not pattern.outer and is_marked(key)
                if fits and key not in found and names_at(reader, key).keys() <= names.keys():
                    found[key] = model_key
    return dict(sorted(found.items()))


def at_or_under(key: str, candidates: Iterable[str]) -> list[str]:
    """Those of `candidates` that are `key` itself, or lie inside it."""
    return [each for each in candidates if f"{each}.".startswith(f"{key}.")]


def default_model(reader: Reader, names: Collection[str] | None = None) -> str | None:
    """The key of the live model: "model", or else the only one that has any of `names`."""
    found = live_models(reader)
    if names is not None:
        found = [key for key in found if not names_at(reader, key).keys().isdisjoint(names)]
    if usual := [key for key in _USUAL_MODELS if key in found]:
        return usual[0]
    if len(found) != 1 and names_at(reader, "model"):
        return "model"
    if len(found) > 1:
        raise EMAError(
            f"{reader.path} has several models: {listing(found, 20)}. Choose one by its key."
        )
    return found[0] if found else None


def model_key_of(reader: Reader, key: str, names: Collection[str]) -> str | None:
    """The key of the model that the average at `key` was made for."""
    recorded = reader.models.own_model
    own = recorded.get(key)
    if own and names_at(reader, own):
        return own
    guess = default_model(reader, names)
    if key in recorded and guess in reader.models.sources:
        return None  # the save knew that model, and it is another
    fitting = [each for each in live_models(reader) if names_at(reader, each).keys() >= set(names)]
    if len(fitting) > 1 and guess not in _USUAL_MODELS[1:]:  # Lightning has the model twice
        warn(
            f"What {key!r} does not average is taken from {guess!r}, though {listing(fitting)} all "
            "fit. To choose, pass --model-key."
        )
    return guess
