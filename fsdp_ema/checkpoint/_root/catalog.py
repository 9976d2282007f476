"""The checkpoints in one root folder, in the order of their saving.

In an object store, reading every manifest would be slow, so the root has a *summary* file with a
row for each checkpoint. The summary is only a shortcut. If it lacks a checkpoint, that checkpoint's
manifest is read. And a checkpoint is always checked before it is used.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..._base.locations import Location
from ..._base.messages import cause, listing
from ..._storage import filesystem
from ..._storage.interface import Listing
from ...errors import Damaged, EMAError, warn
from .._format import manifest
from .._format.manifest import Manifest
from .folder_names import CHECKPOINT, FROZEN, SNAPSHOT, SUMMARY, UNFINISHED, step_in

# The folders that are never another tool's checkpoint: hidden ones, and those of `posthoc`.
_HIDDEN_OR_POSTHOC = rf"\.|({SNAPSHOT}|{FROZEN})$"


class SavedCheckpoint(NamedTuple):
    """A checkpoint's location, and the fields of its manifest that `resume` and `keep` go by."""

    order: int  # its position in the order of saving, within the root
    path: Location
    step: int
    finite: bool | None  # None for format 1, which does not say
    tags: list[str]

    @classmethod
    def from_manifest(cls, path: Location, record: Manifest) -> "SavedCheckpoint":
        return cls(record.order, path, record.step, record.finite, record.tags)

    def find_damage(self) -> Damaged | None:
        """Return the damage that the manifest and the sizes of the files reveal, or None.

        The contents of the data files are not read.
        """
        try:
            filesystem.retry_once(self._require_complete)
        except Damaged as error:
            return error
        return None

    def _require_complete(self) -> None:
        """Raise `Damaged` unless the manifest is sound, and no file is missing or too short."""
        record = manifest.read(self.path)
        if record is None:
            raise Damaged(f"{self.path / manifest.NAME} is missing.")
        manifest.require_sizes(self.path, record.files, filesystem.children(self.path))


def _list_root(root: Location) -> Listing:
    """List `root`. If that listing is empty or may be stale, merge a second listing into it."""

    def list_with_retry() -> Listing:
        return filesystem.retry_once(lambda: filesystem.children(root))

    present = list_with_retry()
    if filesystem.storage_for(root).has_stale_listings or not present:
        present |= list_with_retry()
    return present


class Catalog:
    """The checkpoints that one root holds when the catalog is made, and the other folders there.

    Args:
        root: The folder to list.
        pattern: The regular expression for the names of checkpoints: `CHECKPOINT` or `SNAPSHOT`.
        is_quick: On a disk, read only the head of each manifest, unchecked. A save does this.

    Attributes:
        saved: The checkpoints that have a manifest, in the order of their saving. That may differ
            from the order of their steps.
        damaged: The error for each checkpoint whose manifest is damaged.
        is_one_checkpoint: True if `root` is itself a checkpoint, and not a folder of checkpoints.
    """

    def __init__(self, root: Location, pattern: str = CHECKPOINT, is_quick: bool = False) -> None:
        self.root = root
        self._present = _list_root(root)
        self.is_one_checkpoint = manifest.METADATA in self._present
        self.saved: list[SavedCheckpoint] = []
        self.damaged: list[Damaged] = []
        # The checkpoints whose manifest could not be read, by name. They may well be sound.
        self._denied: dict[str, OSError] = {}
        # The folders that are not checkpoints of ours, by name. A renamed copy is among them, and
        # so is a checkpoint that has lost its manifest.
        self._other_folders: list[str] = []

        summarized = self._read_summary() if pattern == CHECKPOINT else {}
        reads_heads = is_quick and not filesystem.storage_for(root).is_remote
        folders = sorted(name for name, size in self._present.items() if size is None)
        unread = []  # the checkpoints whose whole manifest has to be read
        for name in folders:
            if not re.fullmatch(pattern, name):
                if not re.match(_HIDDEN_OR_POSTHOC, name):
                    self._other_folders.append(name)
            elif name in summarized and not self._is_marked_unfinished(name):
                self.saved.append(summarized[name])
            elif reads_heads and (checkpoint := self._read_head(name)):
                self.saved.append(checkpoint)
            else:
                unread.append(name)

        manifests = filesystem.read_each([root / name / manifest.NAME for name in unread])
        for name, data in zip(unread, manifests, strict=True):
            self._add_by_manifest(name, data)
        self.saved.sort(key=lambda checkpoint: (checkpoint.order, checkpoint.step))

    def _is_marked_unfinished(self, name: str) -> bool:
        """Return whether the folder `name` has a marker. See [Note: committing a checkpoint]."""
        return UNFINISHED + name in self._present

    def _read_head(self, name: str) -> SavedCheckpoint | None:
        """Return the checkpoint in the folder `name`, going by the head of its manifest alone.

        Return None if the head cannot be read, or has another step than the folder's name.
        """
        path = self.root / name
        head = manifest.read_head(path)
        if head is None or head.step != step_in(name):
            return None
        return SavedCheckpoint.from_manifest(path, head)

    def _add_by_manifest(self, name: str, data: bytes | None) -> None:
        """Add the folder `name` to `saved`, `damaged`, `_denied` or `_other_folders`.

        `data` is the result of a first read of the manifest, or None if that read failed. If the
        first read gave no sound manifest, the file is read again, and the second read decides.
        """
        path = self.root / name
        if data is None and self._is_marked_unfinished(name):
            return  # a save that has not committed
        record = None
        if data:
            with suppress(Damaged):
                record = manifest.decode(data, path)
        try:
            if record is None:
                data = filesystem.read(path / manifest.NAME)
            assert data is not None
            stated_step = manifest.stated_step(data)
            is_renamed_copy = stated_step is not None and stated_step != step_in(name)
            if is_renamed_copy:
                self._other_folders.append(name)
                return
            if record is None:
                record = manifest.decode(data, path)  # the result of the second read
            self.saved.append(SavedCheckpoint.from_manifest(path, record))
        except FileNotFoundError:
            # This is another tool's checkpoint, or one of ours that has lost its manifest.
            self._other_folders.append(name)
        except OSError as error:
            self._denied[name] = error
        except Damaged as error:
            self.damaged.append(error)

    def require_readable_after(self, step: int) -> None:
        """Raise if a checkpoint with a higher step than `step` could not be read.

        An unreadable checkpoint is not known to be damaged, so no older checkpoint may be used in
        its place.
        """
        for name, error in self._denied.items():
            if step_in(name) > step:
                raise EMAError(
                    f"{self.root / name} may be the newest checkpoint, but cannot be read "
                    f"({cause(error)}). Make it readable, or move it away."
                )

    def warn_of_passed_over(self, doing: str, reasons: Iterable[object] = ()) -> None:
        """Give a warning for each unreadable checkpoint, and for each of the caller's `reasons`.

        `doing` opens each warning, as in "Resuming from step 5". Each of the `reasons` says why the
        caller passes over some checkpoint.
        """
        denials = [
            f"{self.root / name} cannot be read, and is left alone ({cause(error)})."
            for name, error in self._denied.items()
        ]
        for reason in (*denials, *reasons):
            warn(f"{doing}, and passing over another: {reason}")

    def _read_summary(self) -> dict[str, SavedCheckpoint]:
        """Return the summary's checkpoints by name, or {} if the file is missing or unusable."""
        if SUMMARY not in self._present:
            return {}
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            rows = json.loads(filesystem.read(self.root / SUMMARY))
            checkpoints = {}
            for name, row in rows.items():
                # A row has the fields of `SavedCheckpoint`, without the path.
                checkpoints[name] = SavedCheckpoint(row[0], self.root / name, *row[1:])
            return checkpoints
        return {}

    def encode_summary(self) -> bytes:
        """Return the contents of a summary file for the checkpoints in `saved`."""
        rows = {}
        for order, path, step, finite, tags in self.saved:
            rows[path.name] = [order, step, finite, tags]
        return json.dumps(rows).encode()

    @property
    def next_order(self) -> int:
        """The `order` for the next checkpoint that is saved in this root."""
        return 1 + max((checkpoint.order for checkpoint in self.saved), default=0)

    def foreign_folders(self, after: int | None = None) -> list[str]:
        """Return the folders that hold files of a checkpoint, but not as `save` left them.

        Such a folder is another tool's checkpoint, a renamed copy, or has lost its manifest. If
        `after` is given, a folder counts only if its name has a higher step.
        """
        names = []
        for name in self._other_folders:
            if after is not None and step_in(name) <= after:
                continue
            with suppress(PermissionError):  # a folder such as lost+found may not be listed
                files = filesystem.children(self.root / name)
                if any(map(manifest.is_checkpoint_file, files)):
                    names.append(name)
        return names

    def foreign_folder_note(self, names: list[str]) -> str:
        """Return the sentences that tell the user about these `foreign_folders`."""
        return (
            f"{self.root} has {listing(names)}, which checkpoint.save did not write under that "
            f"name, or whose {manifest.NAME} was lost or changed since. To go on from one, give "
            "it to checkpoint.load()."
        )


def open_root(root: Location) -> Catalog:
    """Return the catalog of a root that a user has named.

    Raise if the root cannot be listed, is a file, or is itself a checkpoint.
    """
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
