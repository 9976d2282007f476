"""A source of whole weights, live or stored, as the writer takes it."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._core.torch import finiteness, tensors
from ..errors import EMAError, warn


class Spec(NamedTuple):
    """What is under one key. Keys with one `source` hold one tied tensor."""

    source: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a value that is no tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0

    def cast(self, asked: torch.dtype | None, keeps_float32: bool = False) -> "Spec":
        """As it is written when the caller has `asked` for a dtype."""
        if keeps_float32 and self.dtype == torch.float32:
            return self
        casts = asked and self.dtype and self.dtype.is_floating_point
        return self._replace(dtype=asked) if casts else self


def specs_of(state: Mapping[str, object]) -> dict[str, Spec]:
    first_keys: dict[int, str] = {}
    specs = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            source = first_keys.setdefault(id(value), key)
            specs[key] = Spec(source, tuple(value.shape), value.dtype)
        else:
            specs[key] = Spec(key)
    return specs


class Weights(Protocol):
    specs: dict[str, Spec]

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """The bytes of these tensors, one after another. No segment spans two tensors, and each is
        valid only until the next is taken."""

    def other(self, key: str) -> Any:
        """A value that is no tensor."""


def check_values(
    key: str, values: Tensor, dtype: torch.dtype, is_average: bool, is_buffer: bool
) -> None:
    """Refuse values that are unfit to ship as `dtype`."""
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
    """A value that is read when it is needed. `spec` has the dtype that the model gave it."""

    spec: Spec
    read: Callable[[], Any]
    is_average: bool = False
    is_buffer: bool = False


Values = dict[str, LazyValue]


class LazyWeights:
    """Weights that one process reads or works out, one whole tensor at a time."""

    def __init__(
        self,
        values: Mapping[str, LazyValue],
        dtype: torch.dtype | None,
        float32: Container[str] = (),
    ) -> None:
        self._values = values
        self.specs = {key: lazy.spec.cast(dtype, key in float32) for key, lazy in values.items()}

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        for key in keys:
            lazy, dtype = self._values[key], self.specs[key].dtype
            assert dtype
            value = lazy.read()
            check_values(key, value, dtype, lazy.is_average, lazy.is_buffer)
            if value.numel():
                for segment in tensors.segments(value, 1 << 20):
                    yield tensors.as_bytes(segment.to(dtype))
                del segment
            del value

    def other(self, key: str) -> Any:
        return self._values[key].read()
