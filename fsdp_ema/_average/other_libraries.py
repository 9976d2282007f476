"""Finding the average among whatever another library or trainer saved.

No layout is listed here. A *copy* of the model is any set of keys that spell its names with the
same text before and after each. The average is the one copy whose text marks it as such.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from .._base import untrusted
from .._base.internals import without_wrappers
from .._model.scan import Entry, Scan
from ..errors import EMAError, listing

_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa(?![a-z])|shadow|averaged?(?![a-z]))|(?<!sch)ema(?![a-z])"
    r"|(?<!exp_)(?<!square_)(?<!grad_)(?<![a-z])avg(?![a-z])"
)
# What the libraries call the training weights that they keep inside an average's state.
_LIVE = re.compile(r"online|live|current|collected|backup|stored|training_weights")
_OPTIMIZER = re.compile(r"exp_avg|momentum_buffer|square_avg|(^|\.)(opt|optim|optimizers?)\.")


def is_marked(text: str) -> bool:
    """Whether a key says that it holds an average of weights."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()
    # "ema.student" is the live network inside an average's state; "student_ema" is its average.
    if any("student" in word and not _AVERAGE.search(word) for word in text.split(".")):
        return False
    return bool(_AVERAGE.search(text)) and not _LIVE.search(text) and not is_optimizer_state(text)


def is_optimizer_state(key: str) -> bool:
    return bool(_OPTIMIZER.search(key))


class Pattern(NamedTuple):
    """How the keys of one copy are made from the model's names."""

    before: str
    after: str = ""
    dots: bool = True  # latent diffusion drops them
    outer: str = ""  # the start of the model's names that a copy of a submodule lacks

    def key(self, name: str) -> str:
        name = name.removeprefix(self.outer)
        return self.before + (name if self.dots else name.replace(".", "")) + self.after

    def covers(self, key: str) -> bool:
        return key.startswith(self.before) and key.endswith(self.after)

    def __str__(self) -> str:
        return f"{self.before}*{self.after}"


def copies(keys: Collection[str], names: Sequence[Sequence[str]]) -> list[Pattern]:
    """The patterns under which `keys` have every tensor, by one of its `names`."""
    levels = zip(*(name.split(".")[:-1] for own in names for name in own), strict=False)
    words = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    found: dict[frozenset[str], Pattern] = {}
    for count in range(len(words) + 1):
        for dots in (True, False):
            bare = Pattern("", "", dots, "".join(f"{word}." for word in words[:count]))
            for anchor in (f".{bare.key(name)}." for name in names[0]):
                for key in (key for key in keys if anchor in f".{key}."):
                    at = f".{key}.".rindex(anchor)
                    pattern = bare._replace(before=key[:at], after=key[at + len(anchor) - 2 :])
                    own = [[k for k in map(pattern.key, tied) if k in keys] for tied in names]
                    if all(own):
                        found.setdefault(frozenset(k for tied in own for k in tied), pattern)
    return list(found.values())


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested containers, by its dotted path. A list of tensors is one value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple) and not _is_list_of_tensors(value):
        yield from _leaves(dict(enumerate(value)), path)
    else:
        yield without_wrappers(path), value


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, Tensor) for item in value)


def _by_position(weights: Sequence[Tensor], scan: Scan) -> dict[str, Tensor]:
    everything = [entry for entry in scan.entries if not entry.is_buffer]
    trainable = [entry for entry in everything if entry.tensor.requires_grad]
    for entries in (everything, trainable):
        if [entry.tensor.shape for entry in entries] == [tensor.shape for tensor in weights]:
            return {entry.name: tensor for entry, tensor in zip(entries, weights, strict=True)}
    raise EMAError(
        f"The list of {len(weights)} tensors fits neither the model's {len(everything)} parameters "
        f"nor its {len(trainable)} trainable ones, in count and shapes. Freeze the layers that "
        "were frozen when it was saved, or pass a mapping from name to tensor."
    )


def _without_exchange(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some trainers exchange the two sets when they save, so that the marks mislead."""
    if "current_model_state" in weights and "state_dict" in weights:  # Lightning's WeightAveraging
        return weights["state_dict"]
    is_mmengine = "ema_state_dict" in weights and {"meta", "message_hub"} & weights.keys()
    is_composer = any(k.endswith("ema_weights_active") and v for k, v in _leaves(weights))
    if is_mmengine or is_composer:
        raise EMAError(
            f"This looks like a checkpoint of {'mmengine' if is_mmengine else 'Composer'}, which "
            "can store the live weights under its EMA's key and the average as the model. Pass "
            "only the entry that is the average."
        )
    return weights


def _several(what: str, found: Collection[object]) -> EMAError:
    return EMAError(
        f"The weights hold {what} under several prefixes ({listing(found, 20)}). Pass only the "
        "entries of the one that is the average."
    )


def _most_literal(patterns: list[Pattern]) -> list[Pattern]:
    """Without its start, a name such as gate.weight fits every other layer too."""
    least = min((len(pattern.outer) for pattern in patterns), default=0)
    return [pattern for pattern in patterns if len(pattern.outer) == least]


def _teachers(unmarked: list[Pattern]) -> list[Pattern]:
    """Beside a student with the same tensors, as DINO saves them, a teacher is its average."""
    if not any("student" in str(pattern).lower() for pattern in unmarked):
        return []
    return [pattern for pattern in unmarked if "teacher" in str(pattern).lower()]


def _by_name(
    weights: Mapping[str, Any], scan: Scan, needed: Sequence[Entry], partial: bool
) -> dict[str, Tensor]:
    leaves = dict(_leaves(weights))
    tensors = {key: value for key, value in leaves.items() if isinstance(value, Tensor)}
    lists = {k: v for k, v in leaves.items() if _is_list_of_tensors(v) and v and is_marked(k)}
    fitting = copies(tensors, [entry.names for entry in needed])
    fitting = [pattern for pattern in fitting if not is_optimizer_state(str(pattern))]
    marked = _most_literal([pattern for pattern in fitting if is_marked(str(pattern))])
    fitting = _most_literal([pattern for pattern in fitting if not is_marked(str(pattern))])
    marked = marked or _teachers(fitting)
    if marked and fitting and marked[0].dots and marked[0].key(needed[0].name) in scan.by_name:
        raise _several("this model", [*marked, *fitting])  # or the model has a teacher inside
    if len(marked) + len(lists) > 1:
        raise _several("an average", [*marked, *lists])
    if lists:
        return _by_position(lists.popitem()[1], scan)
    if not marked:
        # A model may have names of its own with "ema" in them, as a codebook's are.
        own = {p.key(name) for p in [*fitting, Pattern("")] for name in scan.by_name}
        unfit = [k for k, t in tensors.items() if t.dim() and k not in own and is_marked(k)]
        if unfit and fitting:
            raise EMAError(
                f"The weights have an average that does not fit this model ({listing(unfit)}), "
                f"beside weights that do ({listing(fitting)}), which are most likely the live "
                "ones. Track what that average has, with include= or exclude=."
            )
        if len(fitting) > 1:
            raise _several("this model", fitting)
        flat = set(map(without_wrappers, weights))
        in_a_run = any(map(is_optimizer_state, tensors)) or not flat.issuperset(tensors)
        if fitting and in_a_run:
            raise EMAError(
                f"Nothing in the weights is marked as an average, so {fitting[0]} is most likely "
                "the live model. If it is the average, pass those entries by themselves."
            )
    if not marked and not fitting:
        # For the message, the prefix under which most of the model is.
        starts = {
            key[: -len(e.name)] for key in tensors for e in needed[:3] if key.endswith(e.name)
        }
        best = max(sorted(starts), key=lambda start: (is_marked(start), -len(start)), default="")
        return {key[len(best) :]: t for key, t in tensors.items() if key.startswith(best)}
    (pattern,) = marked or fitting
    names = {pattern.key(name): name for name in scan.by_name if name.startswith(pattern.outer)}
    extra = [k for k, t in tensors.items() if pattern.covers(k) and k not in names and t.dim()]
    if extra and not partial:
        raise EMAError(
            f"The weights have {listing(extra)}, which the model lacks. Pass this model's "
            "average, or take those entries out."
        )
    return {name: tensors[key] for key, name in names.items() if key in tensors}


def find_average(
    weights: Any, scan: Scan, tracked: Sequence[Entry], partial: bool
) -> dict[str, Tensor]:
    """The tensor in `weights` for each tracked entry. Buffers may be missing from it.

    With `partial`, the model is one part of a pipeline, and `weights` may have more names.
    """
    needed = [entry for entry in tracked if not entry.is_buffer] or tracked
    try:
        untrusted.check_containers(weights)
    except ValueError as error:
        raise ValueError(f"weights cannot be searched: {error}. Pass only the average.") from None
    if isinstance(weights, Mapping):
        named = _by_name(_without_exchange(weights), scan, needed, partial) if needed else {}
    elif _is_list_of_tensors(weights):
        named = _by_position(weights, scan)
    else:
        raise ValueError(
            "weights must be a mapping from name to tensor, a list of tensors, or another "
            f"library's state_dict(), not this {type(weights).__name__}."
        )
    found = {e.name: named[name] for e in tracked for name in reversed(e.names) if name in named}
    if missing := [entry.name for entry in needed if entry.name not in found]:
        raise EMAError(
            f"The weights lack {listing(missing)}, which this EMA tracks; they have "
            f"{listing(named)}. Pass this model's average, or leave those out with exclude=."
        )
    return found
