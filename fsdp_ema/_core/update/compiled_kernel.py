"""The `torch.compile` kernel that `fused=True` uses on devices other than CUDA."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..torch import compiler_internals
from .interface import Move

# Below this many values, calling a compiled kernel costs more than it saves.
FUSED_FROM = 1 << 18
# Tensors in one compiled call, which costs tens of microseconds however much it does.
FUSED_AT_ONCE = 16


@cache
def _compiled_lerp() -> Callable[[list[Tensor], list[Tensor], Tensor, Tensor], None]:
    def lerp(shadows: list[Tensor], lives: list[Tensor], weight: Tensor, gain: Tensor) -> None:
        for shadow, live in zip(shadows, lives, strict=True):
            shadow.add_((live.to(shadow.dtype) * gain - shadow) * weight)

    # With AVX-512, Inductor reads 16-bit values by masked loads, and 256-bit vectors are faster.
    narrower = torch.backends.cpu.get_cpu_capability() == "AVX512"
    options: dict[str, Any] = {"cpp.simdlen": 256} if narrower else {}
    return torch.compile(lerp, dynamic=True, fullgraph=True, options=options)


def _flat(tensor: Tensor) -> Tensor:
    # Through .data, the compiler sees no view, and so does not specialise on the original shape.
    return tensor.reshape(-1).data


class CompiledKernel:
    """One compiled kernel serves all sizes. The weight is a tensor, so it never recompiles."""

    def __init__(self, shadows: Sequence[Tensor], live_dtype: torch.dtype) -> None:
        # Spares fill up the last call. The compiler would specialise on a size of 0 or 1.
        spares = [shadows[0].new_zeros(2) for _ in range(-len(shadows) % FUSED_AT_ONCE)]
        self._shadows = [*map(_flat, shadows), *spares]
        self._spare_lives = [spare.to(live_dtype) for spare in spares]
        self._weight, self._gain = shadows[0].new_empty(()), shadows[0].new_empty(())

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        lerp, flat = _compiled_lerp(), [*map(_flat, lives), *self._spare_lives]
        self._weight.fill_(move.weight)
        self._gain.fill_(move.gain)
        with compiler_internals.independent_sizes():
            for start in range(0, len(flat), FUSED_AT_ONCE):
                span = slice(start, start + FUSED_AT_ONCE)
                lerp(self._shadows[span], flat[span], self._weight, self._gain)


def can_fuse(shadow: Tensor, live: Tensor) -> bool:
    """Whether there is a cast to fuse, on a tensor that is worth a kernel of its own."""
    return (
        live.dtype.itemsize < 4 <= shadow.dtype.itemsize
        and shadow.numel() >= FUSED_FROM
        and shadow.is_contiguous()
    )
