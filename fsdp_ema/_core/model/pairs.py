"""Pairing the tensors of a second module with the model's tensors of the same names."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._base.messages import listing
from ...errors import EMAError
from ..torch import dtensor
from .scan import Entry, require_values


class Pair(NamedTuple):
    copy: Entry  # in the other module
    original: Entry  # in the model


def pair_up(
    originals: Mapping[str, Entry],
    copies: Iterable[Entry],
    what: str,
    buffers_may_differ: bool = False,
) -> list[Pair]:
    """Each of another module's tensors with the model's tensor of the same name."""
    pairs = []
    for copy in copies:
        original = originals.get(copy.name)
        has_its_shape = original is not None and original.tensor.shape == copy.tensor.shape
        if not copy.persistent and not has_its_shape:
            continue  # a cache of its own
        lacking = [name for name in copy.names if name not in originals]
        if original is None or lacking:
            raise EMAError(
                f"{what} has {lacking[0]}, which the model lacks. Give it the model's names, "
                f"which are: {listing(originals)}."
            )
        if any(originals[name] is not original for name in copy.names):
            raise EMAError(
                f"{what} ties {listing(copy.names)}, which are separate in the model. Untie them."
            )
        require_values(copy)
        if dtensor.is_quantized(copy.tensor) != dtensor.is_quantized(original.tensor):
            raise EMAError(
                f"{copy.name} is quantized in only one of the model and {what.lower()}. Build the "
                "two alike, or copy into an unquantized module and quantize that afterwards."
            )
        if not has_its_shape and not (buffers_may_differ and copy.is_buffer):
            raise EMAError(
                f"{what} has {copy.name} with shape {tuple(copy.tensor.shape)}, but the model's "
                f"has {tuple(original.tensor.shape)}. Build the two alike."
            )
        pairs.append(Pair(copy, original))
    return pairs
