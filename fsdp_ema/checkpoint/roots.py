"""The root folder of a run: finding its checkpoints, committing one, and deleting old ones."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, cast
from uuid import uuid4

from .._base import arguments, storage
from .._base.storage import WriterLock, disk
from .._base.storage.interface import Location, Url, Where
from .._base.storage.object_store import ObjectStore
from ..errors import Damaged, EMAError, cause, listing, warn
from . import manifest
from .reader import Reader

# The checkpoints in one root folder, in the order of their saving.
#
# In a store, reading every manifest would be slow, so a root has a summary of them. It is only ever
# a shortcut: what it lacks is read from the manifests, and a checkpoint is checked before it is
# used.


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


# How a checkpoint's folder appears whole or not at all, is replaced, and is deleted.
#
# On a disk it is written under a hidden name and renamed. In a store its objects have names of
# their own, and it is whatever the manifest names, which is written last. All of this runs on rank
# 0.


# A folder cannot replace another in one step. The old one waits under this suffix, complete.
_REPLACED = ".replaced"


class Stage(NamedTuple):
    """Where the files of one save go. Each save has new names: a rank of a killed run may still be
    writing to the last ones."""

    folder: str  # inside the root
    token: str = ""  # in the names of the data files
    metadata_file: str = manifest.METADATA

    def data_file(self, rank: int) -> str:
        return f"__{rank}_0{self.token}.distcp"


@contextmanager
def housekeeping(doing: str) -> Iterator[None]:
    """Around work that no checkpoint depends on, whose failure is no reason to stop a run."""
    try:
        yield
    except OSError as error:
        warn(f"Could not {doing}: {cause(error)}")


class Commit(ABC, Generic[Where]):
    """One write of the checkpoint `path`. It holds the root's lock until `lock.release()`."""

    def __init__(self, path: Where) -> None:
        self.path: Where = path
        self.root: Where = path.parent
        self._id = uuid4().hex
        self.lock = WriterLock(self.root / ".writer")

    def _refuse_foreign(self, present: storage.Listing) -> None:
        place = storage.of(self.path)
        is_other = place.is_link(self.path) or (place.renames and place.is_file(self.path))
        if is_other or (present and manifest.NAME not in present):
            raise EMAError(
                f"{self.path} exists and was not written by checkpoint.save, so it will not be "
                "replaced. Move it away, or save under another root."
            )

    @abstractmethod
    def begin(self) -> Stage:
        """Clear what killed saves left, and make room to write."""

    @abstractmethod
    def finish(self, record: bytes) -> None:
        """Commit with this manifest, once all other files of the stage are stored."""

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def delete(self, old: Where) -> None:
        """Delete another checkpoint of the root, so that half of it is never found."""


class _ByRename(Commit[Path]):
    @property
    def _stage(self) -> Path:
        return self.root / f".saving-{self._id}"

    def begin(self) -> Stage:
        names = list(storage.children(self.root))
        self.lock.confirm()
        for name in names:
            with housekeeping(f"clear up {self.root / name}"):
                if re.fullmatch(r"\.(saving|deleting)-[0-9a-f]{32}", name):
                    self.delete(self.root / name)
                elif re.fullmatch(rf"step-\d+\{_REPLACED}", name):
                    self._finish_replacing(self.root / name)
        self._refuse_foreign(storage.children(self.path))
        disk.make_stage(self._stage, is_committed_whole=True)
        return Stage(self._stage.name)

    def _finish_replacing(self, old: Path) -> None:
        """Delete the checkpoint that was moved aside, or put it back if no new one came."""
        new = old.with_suffix("")
        if not (old / manifest.NAME).exists():
            return
        if not new.exists():
            disk.publish(old, new)
            return
        # What a user put into a checkpoint's folder, such as an export, outlasts its replacement.
        for name in storage.children(old):
            if not manifest.is_ours(name) and not (new / name).exists():
                (old / name).rename(new / name)
                disk.flush(new)
        self.delete(old)

    def finish(self, record: bytes) -> None:
        storage.write(self._stage / manifest.NAME, record)
        self.lock.confirm()
        old = self.path.with_name(self.path.name + _REPLACED)
        if (self.path / manifest.NAME).exists():
            self.path.rename(old)
        try:
            disk.publish(self._stage, self.path)
        finally:
            with housekeeping(f"clear up {old}"):
                self._finish_replacing(old)

    def abort(self) -> None:
        storage.of(self.root).remove_tree(self._stage)

    def delete(self, old: Path) -> None:
        disk.discard_folder(old, ".deleting-")


class _ByManifest(Commit[Url]):
    """A job that was overtaken may still have a request on its way, which can land at any time.

    It does no harm to a file with a name of that job's own. The names that jobs share are changed
    by `_replace` alone. And files are deleted only from a listing that was made under the lock.
    """

    def _replace(self, file: Url, data: bytes | None) -> None:
        """Any job that overtakes us after the check of the lock changes the file's version."""
        store = cast(ObjectStore, storage.of(file))
        for is_last_try in (False, True):
            version = store.version(file)
            self.lock.confirm()
            # It may be a late request of an older job that has changed the version.
            with nullcontext() if is_last_try else suppress(OSError):
                return store.replace(file, version, data)

    def begin(self) -> Stage:
        names = storage.children(self.root)
        for name in names:
            if re.fullmatch(rf"{re.escape(UNFINISHED)}({CHECKPOINT}|{SNAPSHOT}|{FROZEN})", name):
                folder = self.root / name.removeprefix(UNFINISHED)
                with housekeeping(f"clear up {folder}"):
                    self._tidy(folder)
        if self.path.name in names:
            self._refuse_foreign(storage.children(self.path))
        storage.write(self.root / (UNFINISHED + self.path.name), b"")
        token = f".{self._id[:12]}"
        return Stage(self.path.name, token, manifest.METADATA + token)

    def finish(self, record: bytes) -> None:
        self._replace(self.path / manifest.NAME, record)
        self.lock.confirm()
        with housekeeping(f"clear up after saving {self.path}"):
            self._tidy(self.path, manifest.decode(record, self.path))

    def abort(self) -> None:
        # Without our marker, the folder is not ours to clear.
        if storage.is_file(self.root / (UNFINISHED + self.path.name)):
            self._tidy(self.path)

    def delete(self, old: Url) -> None:
        storage.write(self.root / (UNFINISHED + old.name), b"")
        self._replace(old / manifest.NAME, None)
        self._tidy(old)

    def _tidy(self, folder: Url, record: manifest.Manifest | None = None) -> None:
        """Leave what the manifest names, or nothing if there is none. It can be run again."""
        present, place = storage.children(folder), storage.of(folder)
        is_damaged = False
        try:
            record = record or manifest.read(folder, present)
        except Damaged:
            is_damaged = True  # it is not known what belongs to the checkpoint, so all stays
        self.lock.confirm()
        place.abort_uploads(folder)
        if record:
            if record.metadata_file != manifest.METADATA:  # dcp.load looks for the usual name
                metadata = storage.read(folder / record.metadata_file)
                self._replace(folder / manifest.METADATA, metadata)
            kept = {manifest.NAME, manifest.METADATA, *record.files}
            ours = filter(manifest.is_ours, present)
            storage.remove(folder, [name for name in ours if name not in kept])
        elif not is_damaged:
            self._replace(folder / manifest.METADATA, None)
            files = [name for name, size in present.items() if size is not None]
            storage.remove(folder, [name for name in files if name != manifest.METADATA])
            for name in present.keys() - files:
                place.remove_tree(folder / name)
        if re.fullmatch(CHECKPOINT, folder.name):
            self._replace(self.root / SUMMARY, Catalog(self.root).summary())
        storage.remove(self.root, [UNFINISHED + folder.name])


def open_commit(path: Location) -> Commit[Any]:
    kind: type[Commit[Any]] = _ByRename if storage.of(path).renames else _ByManifest
    return kind(path)


# Which checkpoints a save may delete or replace. Never the last one to go on from.


# Checking a checkpoint for lost files costs a listing, so only so many recent ones are checked.
_RECENT = 10


def _is_complete(checkpoint: Saved) -> bool:
    try:
        return checkpoint.damage() is None
    except OSError:
        return False


def _is_sound(checkpoint: Saved) -> bool:
    """It reads the whole checkpoint, which only a run that is in trouble ever asks for."""
    try:
        Reader(checkpoint.path).verify()
    except (EMAError, OSError):
        return False
    return True


def _beyond_keep(newest_first: list[Saved], keep: int) -> list[Saved]:
    counted = 0
    for position, checkpoint in enumerate(newest_first):
        if counted == keep:
            return newest_first[position:]
        # A damaged checkpoint does not count towards `keep`. The first was written just now.
        is_checked = 0 < position < _RECENT
        if not is_checked or _is_complete(checkpoint):
            counted += 1
    return []


def _down_to_a_good_one(newest_first: list[Saved], is_good: Callable[[Saved], bool]) -> list[Saved]:
    # The oldest stays whether it is good or not, so it is never read.
    for position, checkpoint in enumerate(newest_first[:-1]):
        if is_good(checkpoint):
            return newest_first[: position + 1]
    return newest_first


def _needed_for_tags(newest_first: list[Saved], doomed: list[Saved]) -> list[Saved]:
    """The newest holder of each tag, and older ones for as long as the newer have lost a file."""
    needed = []
    for tag in {tag for checkpoint in doomed for tag in checkpoint.tags}:
        holders = [checkpoint for checkpoint in newest_first if tag in checkpoint.tags]
        needed += _down_to_a_good_one(holders, _is_complete)
    return needed


def _needed_to_resume(newest_first: list[Saved], doomed: list[Saved]) -> list[Saved]:
    """A run that has diverged goes on saving, and must not prune its way back."""
    if newest_first[0].finite:
        return []
    # Format 1 does not say whether it is finite, so such a checkpoint stays, but does not count.
    may_be_finite = [checkpoint for checkpoint in newest_first if checkpoint.finite is not False]
    if not any(checkpoint in doomed for checkpoint in may_be_finite):
        return []

    def can_be_resumed(checkpoint: Saved) -> bool:
        return bool(checkpoint.finite) and _is_sound(checkpoint)

    return _down_to_a_good_one(may_be_finite, can_be_resumed)


def _is_unchanged(checkpoint: Saved) -> bool:
    """A last look before deleting: is it what the catalog took it for, and no link?"""
    if storage.of(checkpoint.path).is_link(checkpoint.path):
        return False
    try:
        record = manifest.read(checkpoint.path)
    except EMAError:
        return False
    return record is not None and Saved.of(checkpoint.path, record) == checkpoint


def prune(commit: Commit[Any], keep: int, step: int) -> None:
    """After the save of `step`. It spares each tag's newest holder, and the newest finite one."""
    catalog = Catalog(commit.root, is_quick=True)
    catalog.warn_of_passed_over(f"Keeping {keep} checkpoints")
    # A fault of the storage can make `resume` miss the run's best progress. So a checkpoint stays
    # until the run has passed its step.
    ahead = {
        each.path.name for each in catalog.saved if each.step > step and each.finite is not False
    }
    newest_first = [each for each in reversed(catalog.saved) if each.path.name not in ahead]
    if len(newest_first) <= keep:
        return
    doomed = _beyond_keep(newest_first, keep)
    spared = _needed_for_tags(newest_first, doomed) + _needed_to_resume(newest_first, doomed)
    for checkpoint in reversed(doomed):
        if checkpoint in spared or checkpoint.path == commit.path:
            continue
        with housekeeping(f"delete the old checkpoint {checkpoint.path}"):
            if _is_unchanged(checkpoint):
                commit.delete(checkpoint.path)


def inherited_tags(catalog: Catalog, path: Location, finite: bool) -> set[str]:
    """The tags that pass from the checkpoint at `path` to the one that is about to replace it."""
    old = next((each for each in catalog.saved if each.path == path), None)
    if old is None:
        return set()
    others = [each for each in catalog.saved if each is not old]
    if not finite and old.finite is not False and not any(each.finite for each in others):
        raise EMAError(
            f"This state is not finite, and would replace {path}, the last checkpoint that the "
            "run can go on from. Save it under another step or root."
        )
    tags = set(old.tags)
    for other in others:
        if other.order > old.order:
            tags -= set(other.tags)
    return tags
