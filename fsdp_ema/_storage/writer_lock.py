"""Keeping two jobs that write to one place apart, as when a requeued job overlaps its old self.

[Note: the writer's lock]
A *writer* is the process that commits a checkpoint or an export. Its *name* is a text that no other
writer has. A writer *claims* the lock by putting its name into a lock file, and *confirms* the lock
by reading the file and finding its own name.

Where the file system has locks, a second writer waits for the first. Elsewhere, as in an object
store, the second writer takes over at once, and the first finds that out when it next confirms.
So a writer confirms several times during a write. Two of those times settle who came first:

- Between listing the leftovers of earlier writes and deleting them. If the name is still its own,
  the listing has no files of a newer writer.
- After its commit in a store. If the name is still its own, any other writer comes later, and sees
  the finished work.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from .._base.locations import Location
from ..errors import EMAError
from .filesystem import remove, storage_for

# How long a writer waits for another writer to release the lock.
WAIT_SECONDS = 30
_MAX_NAME_BYTES = 512


class WriterLock:
    """One writer's hold on a lock file. See [Note: the writer's lock].

    The constructor makes the file's folder and takes the lock. It raises `EMAError` if another
    writer still holds the lock after `WAIT_SECONDS`.
    """

    def __init__(self, file: Location) -> None:
        self._file = file
        self._name = f"process {os.getpid()} on {socket.gethostname()} ({uuid4().hex[:8]})"
        # While we hold the lock, this list has the storage's function that unlocks it. `release`
        # pops the function, so it is called only once.
        self._unlock: list[Callable[[], None]] = []
        storage = storage_for(file)
        storage.prepare_to_write(file.parent)
        deadline = time.monotonic() + WAIT_SECONDS
        while (unlock := storage.claim(file, self._name.encode())) is None:
            if time.monotonic() > deadline:
                raise self._conflict_error(self._read_holder())
            time.sleep(0.01)
        self._unlock = [unlock]

    def _read_holder(self) -> str:
        """Return the writer's name in the lock file, or "" if the file does not exist."""
        # Read a fixed range, which saves a store the request for the file's size.
        buffer = bytearray(_MAX_NAME_BYTES)
        try:
            length = storage_for(self._file).read_into(memoryview(buffer), self._file, 0)
            return buffer[:length].decode(errors="replace")
        except FileNotFoundError:
            return ""
        except PermissionError:
            # On an SMB mount, a locked file cannot be read. If we took the lock, it is our own.
            if self._unlock:
                return self._name
            return "its lock file cannot be read"

    def _conflict_error(self, holder: str) -> EMAError:
        """Return the error that names `holder` as the other writer."""
        return EMAError(
            f"Another job is writing to {self._file.parent}: {holder or 'it has just finished'}. "
            "Stop one of the two, or give each a folder of its own."
        )

    def confirm(self) -> None:
        """Raise if another writer has taken over."""
        holder = self._read_holder()
        if holder != self._name:
            raise self._conflict_error(holder)

    def release(self) -> None:
        """Delete the lock file if it still has our name, and unlock. A second call does nothing."""
        if not self._unlock:
            return
        # A lock file that cannot be deleted does no harm, because the next writer takes it over.
        with suppress(OSError):
            if self._read_holder() == self._name:
                remove(self._file.parent, [self._file.name])
        self._unlock.pop()()
