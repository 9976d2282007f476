"""Keeping two jobs that write to one place apart, as when a requeued job overlaps its old self.

A writer puts its name into a lock file. Where the file system has locks, a second writer waits
for the first. Elsewhere the second one takes over, and the first finds that out from the name. So
a writer checks the name between listing leftovers and deleting them, and again after its commit.
If the name is still its own then, any other writer comes later, and sees the finished work.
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

WAIT_SECONDS = 30
_LONGEST_NAME = 512


class WriterLock:
    """Making one takes the lock."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._name = f"process {os.getpid()} on {socket.gethostname()} ({uuid4().hex[:8]})"
        self._unlock: list[Callable[[], None]] = []
        storage = storage_for(file)
        storage.prepare_to_write(file.parent)
        deadline = time.monotonic() + WAIT_SECONDS
        while (unlock := storage.claim(file, self._name.encode())) is None:
            if time.monotonic() > deadline:
                raise self._conflict(self._holder())
            time.sleep(0.01)
        self._unlock = [unlock]

    def _holder(self) -> str:
        name = bytearray(_LONGEST_NAME)  # reading a range saves a store the request for its size
        try:
            length = storage_for(self._file).read_into(memoryview(name), self._file, 0)
            return name[:length].decode(errors="replace")
        except FileNotFoundError:
            return ""
        except PermissionError:  # on an SMB mount, a locked file cannot be read
            return self._name if self._unlock else "its lock file cannot be read"

    def _conflict(self, holder: str) -> EMAError:
        return EMAError(
            f"Another job is writing to {self._file.parent}: {holder or 'it has just finished'}. "
            "Stop one of the two, or give each a folder of its own."
        )

    def confirm(self) -> None:
        """Raise if another writer has taken over."""
        holder = self._holder()
        if holder != self._name:
            raise self._conflict(holder)

    def release(self) -> None:
        """Calling it again does nothing."""
        if self._unlock:
            with suppress(OSError):  # the next writer takes a file that is left
                if self._holder() == self._name:
                    remove(self._file.parent, [self._file.name])
            self._unlock.pop()()
