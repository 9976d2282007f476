"""`save` and `async_save`: taking the state, and storing it as a root's next checkpoint."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from .._base import arguments
from .._base.arguments import Group, StrPath
from .._base.locations import Location
from .._base.messages import listing
from .._comm import background, collective
from .._comm.ranks import Ranks
from .._process import report
from ..errors import warn
from ._format.manifest import Manifest
from ._items.state_items import capture_items, items_of
from ._root import lineage, retention
from ._root.catalog import Catalog
from ._write.writer import write_checkpoint


class _CheckpointSave:
    """Making one is collective, and checks all that can be checked before a file is touched."""

    def __init__(
        self, ranks: Ranks, state: object, root: object, step: object, keep: object, tag: object
    ) -> None:
        self._began, items = time.perf_counter(), {}

        def read() -> dict[str, object]:
            items.update(items_of(state))
            return {
                "root": arguments.path("root", root),
                "step": arguments.integer("step", step),
                "keep": None if keep is None else arguments.integer("keep", keep, 1),
                "tag": arguments.words("tag", tag),
            }

        given_root, self._step, self._keep, self._tags = ranks.agree_on(read)
        self.path: Location = given_root / f"step-{self._step}"
        self._where, self.capture = self.path.absolute(), capture_items(ranks, items)
        history = lineage.of_root[self._where.parent]
        self._after = history.step_before(piece.value for piece in self.capture.pieces)
        history.note_save_or_resume(self._step)

    def _manifest(self, finite: bool) -> Manifest:
        catalog = Catalog(self._where.parent, is_quick=True)
        tags = retention.inherited_tags(catalog, self._where, finite).union(self._tags)
        return Manifest(self._step, catalog.next_order, sorted(tags), after=self._after)

    def store(self, ranks: Ranks) -> None:
        """Collective."""
        try:
            written = write_checkpoint(ranks, self.capture, self._where, self._manifest, self._keep)
        finally:
            self.capture.pieces = []  # a failed future's traceback would keep the host copy
        if ranks.rank == 0:
            report.done("Saved", self.path, self._step, written.nbytes, self._began)
        if written.not_finite:
            warn(
                f"{self.path} was saved with values that are not finite, in "
                f"{listing(written.not_finite)}. Training has diverged: resume() passes over this "
                "checkpoint, and the last finite one is kept."
            )


def save(
    state: Mapping[str, Any],
    root: StrPath,
    *,
    step: int,
    keep: int | None = None,
    tag: str | Sequence[str] | None = None,
    process_group: Group = None,
) -> Location:
    """Collective. Write `state` to `root/step-<step>`, whole or not at all.

    Args:
        state: Text keys, with averages, `ModelState`, `OptimizerState`, `PerRank`, other objects
            with a `state_dict()`, and plain data as the values.
        root: A folder that all ranks share, or a URL such as `s3://bucket/run`.
        step: The checkpoint's number. An existing one is replaced.
        keep: Once this checkpoint is stored, delete all but so many of those saved last. Each
            tag's newest holder, the newest finite checkpoint, and any of a higher step stay too.
        tag: One or more names for it, such as "best".
        process_group: The ranks that make the call. None is all.

    Returns:
        The checkpoint's `Path` or URL.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The ranks' values do not belong together, an average is applied to the model, or
            the write failed. Earlier checkpoints are untouched.
    """
    background.wait_for_background()
    with collective.call("checkpoint.save", process_group) as ranks:
        job = _CheckpointSave(ranks, state, root, step, keep, tag)
        job.store(ranks)
    return job.path


def async_save(
    state: Mapping[str, Any],
    root: StrPath,
    *,
    step: int,
    keep: int | None = None,
    tag: str | Sequence[str] | None = None,
    process_group: Group = None,
) -> Future[Location]:
    """Collective. As `save`, but return once this rank's part is copied to host memory.

    The write goes on after `destroy_process_group()`, and the process waits for it at its end.

    Args:
        state: As for `save`.
        root: As for `save`.
        step: As for `save`.
        keep: As for `save`.
        tag: As for `save`.
        process_group: As for `save`.

    Returns:
        A future of the checkpoint's path. If the write fails, its `result()` raises on every rank.

    Raises:
        ValueError: As for `save`.
        EMAError: As for `save`, but for the write; or gloo cannot connect the ranks.
    """
    background.wait_for_room()
    with collective.call("checkpoint.async_save", process_group) as ranks:
        job = _CheckpointSave(ranks, state, root, step, keep, tag)
        ranks.together(job.capture.copy_to_host, "copy the state")
        return background.run_in_background(ranks, job.store, job.path)
