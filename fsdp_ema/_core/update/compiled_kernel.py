"""The `torch.compile` kernel that `fused=True` uses on devices other than CUDA."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ..torch import compiler_internals
from .interface import Move

# The fewest values in a tensor that is fused. Below that, a compiled call costs more than it saves.
FUSED_FROM = 1 << 18
# The number of tensors in one compiled call. A call costs tens of microseconds whatever it does.
FUSED_AT_ONCE = 16


@cache
def _compiled_lerp() -> Callable[[list[Tensor], list[Tensor], Tensor, Tensor], None]:
    """Return the compiled function that casts and averages a list of tensors in one pass."""

    def lerp(shadows: list[Tensor], lives: list[Tensor], weight: Tensor, gain: Tensor) -> None:
        for shadow, live in zip(shadows, lives, strict=True):
            shadow.add_((live.to(shadow.dtype) * gain - shadow) * weight)

    # With AVX-512, Inductor reads 16-bit values by masked loads, and 256-bit vectors are faster.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.compile(
        lerp, dynamic=True, fullgraph=True, options={"cpp.simdlen": 256} if has_avx512 else {}
    )


def _flatten(tensor: Tensor) -> Tensor:
    # `.data` hides the view from the compiler, which would specialise on the original shape.
    return tensor.reshape(-1).data


class CompiledKernel:
    """A `Kernel` that casts and averages in one pass, with `torch.compile`.

    One compiled function serves tensors of all sizes. The weight and the gain are passed as
    tensors, so a new decay never causes a recompilation.
    """

    def __init__(self, shadows: Sequence[Tensor], live_dtype: torch.dtype) -> None:
        # Pad the lists, so that the last call has `FUSED_AT_ONCE` tensors like the others. A
        # padding tensor has two values, because the compiler would specialise on a size of 0 or 1.
        padding_count = -len(shadows) % FUSED_AT_ONCE
        shadow_padding = [shadows[0].new_zeros(2) for _ in range(padding_count)]
        self._shadows = [*map(_flatten, shadows), *shadow_padding]
        self._live_padding = [tensor.to(live_dtype) for tensor in shadow_padding]
        self._weight = shadows[0].new_empty(())
        self._gain = shadows[0].new_empty(())

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        lerp = _compiled_lerp()
        flat_lives = [*map(_flatten, lives), *self._live_padding]
        self._weight.fill_(move.weight)
        self._gain.fill_(move.gain)
        with compiler_internals.independent_sizes():
            for start in range(0, len(flat_lives), FUSED_AT_ONCE):
                span = slice(start, start + FUSED_AT_ONCE)
                lerp(self._shadows[span], flat_lives[span], self._weight, self._gain)


def can_fuse(shadow: Tensor, live: Tensor) -> bool:
    """Return whether there is a cast to fuse, on a contiguous shadow that is large enough."""
    needs_widening = live.dtype.itemsize < 4 <= shadow.dtype.itemsize
    return needs_widening and shadow.numel() >= FUSED_FROM and shadow.is_contiguous()
