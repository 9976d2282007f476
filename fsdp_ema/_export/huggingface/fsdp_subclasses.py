"""Hiding the subclasses that `fully_shard` makes from code that goes by class names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# The prefixes of the subclasses that data parallel makes at run time.
_PREFIX = re.compile("FSDP|DDP|Replicate|SimpleFSDP")


def _original_class(cls: type) -> type:
    """Return the class from which `fully_shard` or its like made `cls`, or else `cls` itself."""
    for base in cls.__bases__:
        # Such a subclass is named with a prefix, then the name of its base, and perhaps a number.
        subclass_name = rf"({_PREFIX.pattern}){re.escape(base.__name__)}(_\d+)?"
        if re.fullmatch(subclass_name, cls.__name__):
            return _original_class(base)
    return cls


@contextmanager
def without_fsdp_subclasses(model: nn.Module) -> Iterator[None]:
    """Temporarily turn `FSDPLlama` back into `Llama`, since libraries write the class's name.

    Do not run a forward pass inside.
    """
    subclassed = []
    for module in model.modules():
        if _PREFIX.match(type(module).__name__):
            subclassed.append((module, type(module)))
    try:
        for module, subclass in subclassed:
            module.__class__ = _original_class(subclass)
        yield
    finally:
        for module, subclass in subclassed:
            module.__class__ = subclass
