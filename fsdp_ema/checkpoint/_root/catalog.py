"""The checkpoints in one root folder, in the order of their saving.

In a store, reading every manifest would be slow, so a root has a summary of them. It is only ever a
shortcut: what it lacks is read from the manifests, and a checkpoint is checked before it is used.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..._base import arguments, storage
from ..._base.storage.interface import Location
from ...errors import Damaged, EMAError, cause, listing, warn
from .._format import manifest

CHECKPOINT = r"step-(\d+)(?:\.replaced)?"
SNAPSHOT = r"step-(\d+)-[0-9a-f]{8}"
STEP_WORD = r"(?:step|checkpoint|iter)[-_=]?"  # what stands before the step in any tool's name
FROZEN = r"frozen-[0-9a-f]{8}"
# In a store, an empty object that says: the folder of this name may hold unfinished work.
UNFINISHED = ".unfinished-"
SUMMARY = ".catalog.json"
# For each root, the step that this process last saved or loaded there. A manifest records it.
last_steps: dict[Location, int] = {}


def step_in(name: str) -> int:
    """The step in any tool's name, such as step-800 or checkpoint-800.pt. -1 if it has none."""
    numbers = re.findall(rf"{STEP_WORD}(\d+)", name) or re.findall(r"\d+", name)[:1]
    return int(numbers[-1]) if numbers else -1


class Saved(NamedTuple):
    order: int
    path: Location
    step: int
    finite: bool | None  # format 1 does not say
    tags: list[str]

    @classmethod
    def of(cls, path: Location, record: manifest.Manifest) -> "Saved":
        return cls(record.order, path, record.step, record.finite, record.tags)

    def damage(self) -> Damaged | None:
        """What the manifest and the sizes of the files give away."""
        try:
            storage.look_twice(self._require_complete)
        except Damaged as error:
            return error
        return None

    def _require_complete(self) -> None:
        record = manifest.read(self.path)
        if record is None:
            raise Damaged(f"{self.path / manifest.NAME} is missing.")
        manifest.require_sizes(self.path, record.files, storage.children(self.path))


class Catalog:
    """The folders in `root` that were saved under a name like `pattern`, and what else is there."""

    def __init__(self, root: Location, pattern: str = CHECKPOINT, is_quick: bool = False) -> None:
        """With `is_quick`, as for a save, only the head of a manifest on a disk is read."""
        self.root = root
        self._present = storage.look_twice(lambda: storage.children(root))
        if storage.of(root).has_stale_listings or not self._present:
            self._present |= storage.look_twice(lambda: storage.children(root))
        self.is_one_checkpoint = manifest.METADATA in self._present
        self.saved: list[Saved] = []  # oldest first
        self.damaged: list[Damaged] = []
        self._denied: dict[str, OSError] = {}  # they may be sound, but cannot be read
        self._others: list[str] = []
        known = self._summary() if pattern == CHECKPOINT else {}
        reads_heads = is_quick and not storage.of(root).is_remote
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
                self.saved.append(Saved.of(root / name, head))
            else:
                unread.append(name)
        manifests = storage.read_each([root / name / manifest.NAME for name in unread])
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
                data = storage.read(path / manifest.NAME)
            assert data is not None
            if manifest.stated_step(data) in (step_in(name), None):
                self.saved.append(Saved.of(path, record or manifest.decode(data, path)))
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

    def _summary(self) -> dict[str, Saved]:
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            if SUMMARY in self._present:
                rows = json.loads(storage.read(self.root / SUMMARY)).items()
                return {name: Saved(row[0], self.root / name, *row[1:]) for name, row in rows}
        return {}

    def summary(self) -> bytes:
        return json.dumps({each.path.name: [each.order, *each[2:]] for each in self.saved}).encode()

    @property
    def next_order(self) -> int:
        return 1 + max((each.order for each in self.saved), default=0)

    def strangers(self, after: int | None = None) -> list[str]:
        """Folders with a checkpoint that `save` did not leave so. With `after`, only those whose
        name has a higher step."""
        found = []
        for name in self._others:
            if after is None or step_in(name) > after:
                with suppress(PermissionError):  # such as lost+found
                    if any(map(manifest.is_ours, storage.children(self.root / name))):
                        found.append(name)
        return found

    def stranger_note(self, names: list[str]) -> str:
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
    if not catalog.saved and storage.is_file(root):
        raise EMAError(f"{root} is a file. Give the folder that has the checkpoints.")
    if catalog.is_one_checkpoint:
        raise ValueError(
            f"{root} is one checkpoint. Give this call the folder above it, or give it to load()."
        )
    return catalog


def latest(root: arguments.StrPath, *, tag: str | None = None) -> Location | None:
    """Find the complete checkpoint that was saved last. It does not communicate.

    It checks that the files are there, and warns of each later checkpoint that it passes over.
    `resume` also checks their bytes, and passes over values that are not finite.

    Args:
        root: The folder or URL that `save` was given.
        tag: Look only at checkpoints that were saved with this tag.

    Returns:
        Its `Path` or URL, or None if there is none yet.

    Raises:
        ValueError: `root` is itself a checkpoint.
        EMAError: `root` cannot be listed, or has only damaged checkpoints or a newer format.
    """
    if tag is not None and not isinstance(tag, str):
        raise ValueError(f"tag must be one string, not {tag!r}.")
    catalog = open_root(arguments.path("root", root))
    damages, found = list(catalog.damaged), None
    try:
        for each in reversed([each for each in catalog.saved if tag is None or tag in each.tags]):
            if not (damage := each.damage()):
                found = each
                break
            damages.append(damage)
        strangers = [] if tag else catalog.strangers(found and found.step)
    except OSError as error:
        raise EMAError(
            f"Could not read the checkpoints in {catalog.root}: {cause(error)}"
        ) from error
    catalog.require_none_denied_after(found.step if found else -1)
    if damages and not found:
        raise EMAError(
            f"Every checkpoint in {catalog.root} is damaged; to start afresh, move them away. "
            f"{damages[0]}"
        )
    notes = [catalog.stranger_note(strangers)] if strangers else []
    catalog.warn_of_passed_over(f"Using {found and found.path}", [*damages, *notes])
    return found.path if found else None
