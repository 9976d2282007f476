"""Finding the averaged tensors in what other EMA libraries saved."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor

from .errors import EMAError, listing
from .internals import WRAPPER_NAMES
from .tracking import Entry, Scan

# Hand-written classes, diffusers and torch_ema, Lightning callbacks, and timm's checkpoints.
_CONTAINERS = ("shadow", "shadow_params", "ema_shadow_params", "state_dict_ema")


def match(weights: Any, scan: Scan, tracked: Sequence[Entry], partial: bool) -> dict[str, Tensor]:
    """The tensor in `weights` for each tracked entry. Buffers may be missing from it.

    With `partial`, the model is one part of a pipeline, and `weights` may have more names.
    """
    if isinstance(weights, Mapping):
        inside = (weights[key] for key in _CONTAINERS if key in weights)
        weights = next((item for item in inside if not isinstance(item, Tensor)), weights)
    needed = [entry for entry in tracked if not entry.is_buffer] or tracked
    if isinstance(weights, Mapping):
        named = _by_name(weights, scan, needed, partial)
    elif isinstance(weights, Sequence) and all(isinstance(item, Tensor) for item in weights):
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


def _by_name(
    weights: Mapping[str, Any], scan: Scan, needed: Sequence[Entry], partial: bool
) -> dict[str, Tensor]:
    tensors = {
        ".".join(word for word in str(key).split(".") if word not in WRAPPER_NAMES): value
        for key, value in weights.items()
        if isinstance(value, Tensor)
    }
    if not needed:
        return {}

    def complete(named: Mapping[str, Tensor]) -> bool:
        return all(any(name in named for name in entry.names) for entry in needed)

    def under(prefix: str) -> dict[str, Tensor]:
        return {key[len(prefix) :]: t for key, t in tensors.items() if key.startswith(prefix)}

    prefixes = {
        key.removesuffix(name)
        for key in tensors
        for name in needed[0].names
        if f".{key}".endswith(f".{name}")
    }
    fitting = sorted(prefix for prefix in prefixes if complete(under(prefix)))
    # ema-pytorch and Cosmos keep the live model beside the average.
    fitting = [prefix for prefix in fitting if "ema" in prefix.lower()] or fitting
    if len(fitting) > 1:
        raise EMAError(
            f"The weights hold this model under several prefixes ({listing(map(repr, fitting))}). "
            "Pass only the entries of the one that is the average."
        )
    if not fitting:
        # The average of a submodule, such as a LightningModule's network, lacks its prefix.
        levels = zip(*(entry.name.split(".")[:-1] for entry in needed), strict=False)
        words = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        for count in range(len(words), 0, -1):
            named = {".".join([*words[:count], key]): t for key, t in tensors.items()}
            if complete(named):
                break
        else:
            return under(min(prefixes, key=len, default=""))
    else:
        named = under(fitting[0])
    extra = [name for name, tensor in named.items() if name not in scan.by_name and tensor.dim()]
    if extra and not partial:
        raise EMAError(
            f"The weights have {listing(extra)}, which the model lacks. Pass this model's "
            "average, or take those entries out."
        )
    return named
