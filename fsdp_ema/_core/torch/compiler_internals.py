"""The private setting of `torch.compile` that the compiled kernel needs."""

from contextlib import AbstractContextManager
from importlib import import_module

from .private_api import needed_for


def independent_sizes() -> AbstractContextManager[None]:
    """Inside, `torch.compile` does not take sizes that happen to be equal to be equal always."""
    with needed_for("fused=True"):
        return import_module("torch.fx.experimental._config").patch(use_duck_shape=False)
