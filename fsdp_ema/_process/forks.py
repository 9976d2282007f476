"""Keeping our sockets and file locks out of forked workers.

Other processes learn of this one's death when its sockets close and its locks end. A data loader's
worker that had inherited them would hold them open.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The inode behind each of those descriptors, which tells if its number has been used again.
_ours: dict[int, int] = {}


def _open_sockets() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found[descriptor] = status.st_ino
    return found


@contextmanager
def kept_from_forks() -> Iterator[None]:
    """A forked process lets go of the sockets that are opened inside this block."""
    before = _open_sockets()
    yield
    _ours.update(_open_sockets().items() - before.items())


def keep_from_forks(descriptor: int) -> None:
    _ours[descriptor] = os.fstat(descriptor).st_ino


def close(descriptor: int) -> None:
    """One that was given to `keep_from_forks`."""
    _ours.pop(descriptor, None)
    os.close(descriptor)


def _let_go() -> None:
    for descriptor, inode in _ours.items():
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                # The number stays taken, since objects in this process still name it.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor)
    _ours.clear()


os.register_at_fork(after_in_child=_let_go)
