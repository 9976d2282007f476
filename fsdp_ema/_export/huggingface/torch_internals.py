"""The private part of torch that reports each tensor operation to a recorder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from ..._core.torch.private_api import needed_for


def watching_operations(report: Callable[..., None]) -> AbstractContextManager[object]:
    """Return a context that calls `report(op, args, kwargs, result)` after each operation."""
    with needed_for("Exporting in the layout of a model's library"):
        dispatch_mode: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watching(dispatch_mode):
        """A dispatch mode that runs each operation as usual, and then reports it."""

        def __torch_dispatch__(
            self,
            op: Callable[..., object],
            types: object,
            args: tuple[object, ...] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            kwargs = kwargs or {}
            result = op(*args, **kwargs)
            report(op, args, kwargs, result)
            return result

    return Watching()
