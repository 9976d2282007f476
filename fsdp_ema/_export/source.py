"""The weights that an export writes, live or stored: their specs, and the way to read them."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._core.torch import finiteness, tensors
from ..errors import EMAError, warn

# `LazyWeights` casts this many values at a time.
_SEGMENT_VALUES = 1 << 20


class Spec(NamedTuple):
    """The shape and dtype of the whole value under one key, and what that value is tied to."""

    # A name that identifies the tensor: keys with the same `tie` hold one tied tensor.
    tie: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a value that is not a tensor

    @property
    def nbytes(self) -> int:
        if self.dtype is None:
            return 0
        return math.prod(self.shape) * self.dtype.itemsize

    def cast(self, asked: torch.dtype | None, keeps_float32: bool = False) -> "Spec":
        """Return the spec of the value as it is written. Only floating-point tensors are cast.

        Args:
            asked: The dtype that the user asked for, or None for no cast.
            keeps_float32: If the tensor is float32, it is exempt from the cast.
        """
        if keeps_float32 and self.dtype == torch.float32:
            return self
        if asked and self.dtype and self.dtype.is_floating_point:
            return self._replace(dtype=asked)
        return self


def specs_of(state: Mapping[str, object]) -> dict[str, Spec]:
    """Return the spec of each value in `state`. A tensor's `tie` is its first key."""
    first_keys: dict[int, str] = {}  # by the id of the tensor
    specs = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            first_key = first_keys.setdefault(id(value), key)
            specs[key] = Spec(first_key, tuple(value.shape), value.dtype)
        else:
            specs[key] = Spec(key)
    return specs


class Weights(Protocol):
    """The weights that an `ExportWriter` reads. `specs` has the dtypes to write."""

    specs: dict[str, Spec]

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """Yield the bytes of the tensors of `keys`, one tensor after another, in segments.

        No segment spans two tensors. Each segment is valid only until the next is taken.
        """

    def non_tensor(self, key: str) -> object:
        """Return the value of a key that does not hold a tensor."""


def check_values(
    key: str, values: Tensor, dtype: torch.dtype, is_average: bool, is_buffer: bool
) -> None:
    """Raise if `values` would overflow `dtype`, or if they are an average that has diverged.

    A buffer may hold infinities. NaN in a tensor that is not averaged only gets a warning.
    """
    nonfinite = finiteness.find_nonfinite(values, dtype)
    if nonfinite == "overflow":
        raise EMAError(
            f"{key} overflows {dtype_name(dtype)}, whose largest value is "
            f"{torch.finfo(dtype).max:g}. Export in a dtype of wider range, such as float32."
        )
    if is_average and finiteness.shows_divergence(nonfinite, is_buffer):
        raise EMAError(
            f"The average of {key} is not finite (it holds {nonfinite}), so training had diverged. "
            "Export from an earlier checkpoint."
        )
    if nonfinite == "nan":
        warn(f"{key} is not averaged, and is exported with NaN in it.")


class LazyValue(NamedTuple):
    """A value that is read only when it is needed."""

    spec: Spec  # with the dtype that the value has in the model
    read: Callable[[], Any]  # returns a whole tensor, or any other value if `spec` has no dtype
    is_average: bool = False
    is_buffer: bool = False


# A state dict whose values have not been read yet.
LazyValues = dict[str, LazyValue]


class LazyWeights:
    """The `Weights` that a single process reads or computes, one whole tensor at a time.

    Args:
        dtype: The dtype to cast floating-point tensors to, or None for no cast.
        float32: The keys whose float32 tensors are exempt from that cast.
    """

    def __init__(
        self,
        values: Mapping[str, LazyValue],
        dtype: torch.dtype | None,
        float32: Container[str] = (),
    ) -> None:
        self._values = values
        self.specs = {key: lazy.spec.cast(dtype, key in float32) for key, lazy in values.items()}

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """Read and check each tensor of `keys`, and yield its bytes in the dtype to write."""
        for key in keys:
            lazy = self._values[key]
            dtype = self.specs[key].dtype
            assert dtype
            tensor = lazy.read()
            check_values(key, tensor, dtype, lazy.is_average, lazy.is_buffer)
            # The two `del`s free this tensor before the next is read. A segment is a view of it.
            if tensor.numel():
                for segment in tensors.segments(tensor, _SEGMENT_VALUES):
                    yield tensors.as_bytes(segment.to(dtype))
                del segment
            del tensor

    def non_tensor(self, key: str) -> object:
        return self._values[key].read()
