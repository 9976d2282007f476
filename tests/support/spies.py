"""Helpers that watch or hold up what the package does: operations, warnings, frees and writes."""

import gc
import threading
import warnings
from contextlib import contextmanager
from unittest.mock import patch

from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_ema._storage import filesystem


class Operations(TorchDispatchMode):
    """Records every tensor operation, collectives and barriers among them."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.saw_dtensor = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not str(function).startswith("profiler."):
            self.names.append(str(function))
        if DTensor in types:
            self.saw_dtensor = True
            return NotImplemented  # DTensor goes first, and its collectives come back here
        return function(*args, **(kwargs or {}))

    def nonlocal_ones(self):
        """Return the recorded operations that may communicate, or make the host wait."""
        found = [name for name in self.names if "c10d" in name or "_local_scalar" in name]
        return [*found, "an operation on a DTensor"] if self.saw_dtensor else found

    def assert_local(self):
        assert self.nonlocal_ones() == []


@contextmanager
def no_warnings():
    """Turn each `UserWarning` into an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        # In torch 2.7, `dcp.save` itself gives this warning.
        warnings.filterwarnings("ignore", "TypedStorage", module="torch.distributed.checkpoint")
        yield


@contextmanager
def no_automatic_collection():
    """Free reference cycles only at `gc.collect()`, which is quick since it skips older objects."""
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


def held_writes():
    """Stall each write of a file until the returned event is set.

    The patch is never undone, so call this on a forked rank only.
    """
    gate = threading.Event()
    create = filesystem.create

    def stalling(*args):
        assert gate.wait(30)
        return create(*args)

    patch.object(filesystem, "create", stalling).start()
    return gate
