"""The private setting of `torch.compile` that the compiled kernel needs."""

from contextlib import AbstractContextManager
from importlib import import_module

from .private_api import needed_for


def independent_sizes() -> AbstractContextManager[None]:
    """Return a context in which `torch.compile` treats each size as a variable of its own.

    By default, it assumes that sizes which happen to be equal in one call are always equal.
    """
    with needed_for("fused=True"):
        config = import_module("torch.fx.experimental._config")
        return config.patch(use_duck_shape=False)
