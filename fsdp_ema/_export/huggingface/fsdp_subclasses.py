"""Hiding the subclasses that `fully_shard` makes from code that goes by class names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# The prefixes of the subclasses that data parallel makes at run time.
_WRAPPING = re.compile("FSDP|DDP|Replicate|SimpleFSDP")


def _own_class(kind: type) -> type:
    """The class of which `fully_shard` or its like made this subclass, or else `kind` itself."""
    for base in kind.__bases__:
        if re.fullmatch(rf"({_WRAPPING.pattern}){re.escape(base.__name__)}(_\d+)?", kind.__name__):
            return _own_class(base)
    return kind


@contextmanager
def without_fsdp_subclasses(model: nn.Module) -> Iterator[None]:
    """Temporarily turn `FSDPLlama` back into `Llama`, since libraries write the class's name.

    Do not run a forward pass inside.
    """
    made = [(m, type(m)) for m in model.modules() if _WRAPPING.match(type(m).__name__)]
    try:
        for module, kind in made:
            module.__class__ = _own_class(kind)
        yield
    finally:
        for module, kind in made:
            module.__class__ = kind
