"""Pairing the tensors of a second module with the model's tensors of the same names."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._base.messages import listing
from ...errors import EMAError
from ..torch import dtensor
from .scan import Entry, require_values


class Pair(NamedTuple):
    """A tensor of a second module, such as a teacher, and the model's tensor that it stands for."""

    copy: Entry  # in the second module
    original: Entry  # in the model


def pair_up(
    originals: Mapping[str, Entry],
    copies: Iterable[Entry],
    module_label: str,
    buffers_may_differ: bool = False,
) -> list[Pair]:
    """Pair each tensor of a second module with the model's tensor of the same name.

    Args:
        originals: The model's entries, by name. The second module need not have them all.
        copies: The second module's entries.
        module_label: What error messages call the second module, such as "The target".
        buffers_may_differ: Whether a persistent buffer may have another shape than the model's.

    Raises:
        EMAError: A tensor of the second module has no values, or does not fit the model.
    """
    pairs = []
    for copy in copies:
        original = originals.get(copy.name)
        has_same_shape = original is not None and original.tensor.shape == copy.tensor.shape
        if not copy.persistent and not has_same_shape:
            continue  # This buffer is a cache that the second module keeps for itself.

        missing_names = [name for name in copy.names if name not in originals]
        if original is None or missing_names:
            raise EMAError(
                f"{module_label} has {missing_names[0]}, which the model lacks. "
                f"Give it the model's names, which are: {listing(originals)}."
            )
        if any(originals[name] is not original for name in copy.names):
            raise EMAError(
                f"{module_label} ties {listing(copy.names)}, which are separate in the model. "
                "Untie them."
            )
        require_values(copy)
        if dtensor.is_quantized(copy.tensor) != dtensor.is_quantized(original.tensor):
            raise EMAError(
                f"{copy.name} is quantized in only one of the model and {module_label.lower()}. "
                "Build the two alike, or copy into an unquantized module and quantize that "
                "afterwards."
            )
        shape_may_differ = buffers_may_differ and copy.is_buffer
        if not has_same_shape and not shape_may_differ:
            raise EMAError(
                f"{module_label} has {copy.name} with shape {tuple(copy.tensor.shape)}, but the "
                f"model's has {tuple(original.tensor.shape)}. Build the two alike."
            )
        pairs.append(Pair(copy, original))
    return pairs
