"""The checkpoints in one root folder, in the order of their saving.

In a store, reading every manifest would be slow, so a root has a summary of them. It is only ever
a shortcut: what it lacks is read from the manifests, and a checkpoint is checked before it is
used.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..._base.locations import Location
from ..._base.messages import cause, listing
from ..._storage import filesystem
from ...errors import Damaged, EMAError, warn
from .._format import manifest
from .._format.manifest import Manifest
from .folder_names import CHECKPOINT, FROZEN, SNAPSHOT, SUMMARY, UNFINISHED, step_in


class SavedCheckpoint(NamedTuple):
    order: int
    path: Location
    step: int
    finite: bool | None  # format 1 does not say
    tags: list[str]

    @classmethod
    def of(cls, path: Location, record: Manifest) -> "SavedCheckpoint":
        return cls(record.order, path, record.step, record.finite, record.tags)

    def damage(self) -> Damaged | None:
        """What the manifest and the sizes of the files give away."""
        try:
            filesystem.retry_once(self._require_complete)
        except Damaged as error:
            return error
        return None

    def _require_complete(self) -> None:
        record = manifest.read(self.path)
        if record is None:
            raise Damaged(f"{self.path / manifest.NAME} is missing.")
        manifest.require_sizes(self.path, record.files, filesystem.children(self.path))


class Catalog:
    """The folders in `root` that were saved under a name like `pattern`, and what else is there."""

    def __init__(self, root: Location, pattern: str = CHECKPOINT, is_quick: bool = False) -> None:
        """With `is_quick`, as for a save, only the head of a manifest on a disk is read."""
        self.root = root
        self._present = filesystem.retry_once(lambda: filesystem.children(root))
        if filesystem.storage_for(root).has_stale_listings or not self._present:
            self._present |= filesystem.retry_once(lambda: filesystem.children(root))
        self.is_one_checkpoint = manifest.METADATA in self._present
        self.saved: list[SavedCheckpoint] = []  # oldest first
        self.damaged: list[Damaged] = []
        self._denied: dict[str, OSError] = {}  # they may be sound, but cannot be read
        self._others: list[str] = []
        known = self._summary() if pattern == CHECKPOINT else {}
        reads_heads = is_quick and not filesystem.storage_for(root).is_remote
        unread = []
        for name in sorted(name for name, size in self._present.items() if size is None):
            if not re.fullmatch(pattern, name):
                if not re.match(rf"\.|({SNAPSHOT}|{FROZEN})$", name):
                    self._others.append(name)
            elif name in known and UNFINISHED + name not in self._present:
                self.saved.append(known[name])
            elif (
                reads_heads
                and (head := manifest.read_head(root / name))
                and head.step == step_in(name)
            ):
                self.saved.append(SavedCheckpoint.of(root / name, head))
            else:
                unread.append(name)
        manifests = filesystem.read_each([root / name / manifest.NAME for name in unread])
        for name, data in zip(unread, manifests, strict=True):
            self._add(name, data)
        self.saved.sort(key=lambda each: (each.order, each.step))

    def _add(self, name: str, data: bytes | None) -> None:
        """`data` is the manifest as it was read at first. If that fails, it is read again."""
        path, record = self.root / name, None
        if data is None and UNFINISHED + name in self._present:
            return  # a save that has not committed
        with suppress(Damaged):
            record = manifest.decode(data, path) if data else None
        try:
            if record is None:
                data = filesystem.read(path / manifest.NAME)
            assert data is not None
            if manifest.stated_step(data) in (step_in(name), None):
                self.saved.append(SavedCheckpoint.of(path, record or manifest.decode(data, path)))
            else:
                self._others.append(name)  # a renamed copy
        except FileNotFoundError:
            self._others.append(name)  # another tool's, or one that has lost its manifest
        except OSError as error:
            self._denied[name] = error
        except Damaged as error:
            self.damaged.append(error)

    def require_none_denied_after(self, step: int) -> None:
        """A checkpoint that cannot be read is not damaged, so no older one may stand in for it."""
        for name, error in self._denied.items():
            if step_in(name) > step:
                raise EMAError(
                    f"{self.root / name} may be the newest checkpoint, but cannot be read "
                    f"({cause(error)}). Make it readable, or move it away."
                )

    def warn_of_passed_over(self, doing: str, reasons: Iterable[object] = ()) -> None:
        """Of the checkpoints that cannot be read, and of those with one of these `reasons`."""
        denied = [
            f"{self.root / name} cannot be read, and is left alone ({cause(error)})."
            for name, error in self._denied.items()
        ]
        for reason in (*denied, *reasons):
            warn(f"{doing}, and passing over another: {reason}")

    def _summary(self) -> dict[str, SavedCheckpoint]:
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            if SUMMARY in self._present:
                rows = json.loads(filesystem.read(self.root / SUMMARY)).items()
                return {
                    name: SavedCheckpoint(row[0], self.root / name, *row[1:]) for name, row in rows
                }
        return {}

    def summary(self) -> bytes:
        return json.dumps({each.path.name: [each.order, *each[2:]] for each in self.saved}).encode()

    @property
    def next_order(self) -> int:
        return 1 + max((each.order for each in self.saved), default=0)

    def foreign_folders(self, after: int | None = None) -> list[str]:
        """Folders with a checkpoint that `save` did not leave so. With `after`, only those whose
        name has a higher step."""
        found = []
        for name in self._others:
            if after is None or step_in(name) > after:
                with suppress(PermissionError):  # such as lost+found
                    if any(map(manifest.is_ours, filesystem.children(self.root / name))):
                        found.append(name)
        return found

    def foreign_folder_note(self, names: list[str]) -> str:
        return (
            f"{self.root} has {listing(names)}, which checkpoint.save did not write under that "
            f"name, or whose {manifest.NAME} was lost or changed since. To go on from one, give "
            "it to checkpoint.load()."
        )


def open_root(root: Location) -> Catalog:
    try:
        catalog = Catalog(root)
    except OSError as error:
        raise EMAError(f"Could not list the checkpoints in {root}: {cause(error)}") from error
    if not catalog.saved and filesystem.is_file(root):
        raise EMAError(f"{root} is a file. Give the folder that has the checkpoints.")
    if catalog.is_one_checkpoint:
        raise ValueError(
            f"{root} is one checkpoint. Give this call the folder above it, or give it to load()."
        )
    return catalog
