"""The private part of torch that reports each tensor operation to a recorder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from ..._core.torch.private_api import needed_for


def watching_operations(note: Callable[..., None]) -> AbstractContextManager[Any]:
    """Inside, `note` gets each tensor operation, its arguments and keywords, and its result."""
    with needed_for("Exporting in the layout of a model's library"):
        base: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watching(base):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = op(*args, **(kwargs or {}))
            note(op, args, kwargs or {}, result)
            return result

    return Watching()
