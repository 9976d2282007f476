"""Keeping our sockets and file locks out of forked workers.

Other processes learn of this process's death when its sockets close and its locks end. A data
loader's worker that had inherited those descriptors would hold them open. So we list the
descriptors here, and a forked process lets go of them at once.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The descriptors to keep from forks, each with its inode. Another inode shows that the descriptor
# was closed, and that its number has been used again.
_inode_by_descriptor: dict[int, int] = {}


def _open_sockets() -> dict[int, int]:
    """Return the inode of each socket that this process has open, by its descriptor."""
    sockets = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                sockets[descriptor] = status.st_ino
    return sockets


@contextmanager
def new_sockets_kept_from_forks() -> Iterator[None]:
    """Make forked processes let go of the sockets that are opened inside this block."""
    before = _open_sockets()
    yield
    new_sockets = _open_sockets().items() - before.items()
    _inode_by_descriptor.update(new_sockets)


def keep_from_forks(descriptor: int) -> None:
    """Make forked processes let go of `descriptor`. Close it with this module's `close`."""
    _inode_by_descriptor[descriptor] = os.fstat(descriptor).st_ino


def close(descriptor: int) -> None:
    """Close and forget a descriptor that was given to `keep_from_forks`."""
    _inode_by_descriptor.pop(descriptor, None)
    os.close(descriptor)


def _let_go_after_fork() -> None:
    """Let go of the listed sockets and files, in a process that was just forked."""
    for descriptor, inode in _inode_by_descriptor.items():
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                # Point the descriptor at /dev/null rather than close it. Its number has to stay
                # taken, since objects in this process still refer to it.
                with open(os.devnull) as null:
                    os.dup2(null.fileno(), descriptor)
    _inode_by_descriptor.clear()


os.register_at_fork(after_in_child=_let_go_after_fork)
