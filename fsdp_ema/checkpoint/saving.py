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
    """One call of `save` or `async_save`: its checked arguments, and this rank's part of the state.

    Attributes:
        path: The checkpoint's folder, relative if the user's `root` is.
        capture: The tensors and values that this rank will write.
    """

    def __init__(
        self, ranks: Ranks, state: object, root: object, step: object, keep: object, tag: object
    ) -> None:
        """Collective. Check the arguments and capture the state. No file is touched yet."""
        self._began = time.perf_counter()
        items = {}

        def check_arguments() -> dict[str, object]:
            """Fill `items`, and return the arguments that must be equal on all ranks."""
            items.update(items_of(state))
            return {
                "root": arguments.path("root", root),
                "step": arguments.integer("step", step),
                "keep": None if keep is None else arguments.integer("keep", keep, 1),
                "tag": arguments.words("tag", tag),
            }

        given_root, self._step, self._keep, self._tags = ranks.agree_on(check_arguments)
        self.path: Location = given_root / f"step-{self._step}"
        # The working directory may change while a background write goes on.
        self._absolute_path = self.path.absolute()
        self.capture = capture_items(ranks, items)

        # The manifest names the step that this run last saved or loaded in this root.
        root_lineage = lineage.by_root[self._absolute_path.parent]
        values = (piece.value for piece in self.capture.pieces)
        self._previous_step = root_lineage.step_before(values)
        root_lineage.note_save_or_resume(self._step)

    def _make_manifest(self, finite: bool) -> Manifest:
        """Make the checkpoint's manifest. `finite` says whether all its weights are finite."""
        catalog = Catalog(self._absolute_path.parent, is_quick=True)
        inherited = retention.inherited_tags(catalog, self._absolute_path, finite)
        tags = sorted(inherited.union(self._tags))
        return Manifest(self._step, catalog.next_order, tags, after=self._previous_step)

    def store(self, ranks: Ranks) -> None:
        """Collective. Write and commit the checkpoint, and warn if training has diverged."""
        try:
            written = write_checkpoint(
                ranks, self.capture, self._absolute_path, self._make_manifest, self._keep
            )
        finally:
            # Free the host copy. The traceback of a failed future would keep it alive.
            self.capture.pieces = []
        if ranks.rank == 0:
            report.log_done("Saved", self.path, self._step, written.nbytes, self._began)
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
        state: A dict with text keys. A value may be an `EMA`, a `ModelState`, an `OptimizerState`,
            a `PerRank`, any other object with a `state_dict()`, or plain data.
        root: A folder that all ranks share, or a URL such as `s3://bucket/run`.
        step: The checkpoint's number. A checkpoint that already has this step is replaced.
        keep: How many checkpoints to keep, counting from the last saved. The others are deleted
            once this one is stored, except for the newest with each tag, the newest with finite
            values, and any finite one of a higher step. None deletes nothing.
        tag: One or more names for the checkpoint, such as "best".
        process_group: The ranks that make the call. None means all.

    Returns:
        The checkpoint's `Path` or URL.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The ranks' values do not belong together, a value cannot be pickled, an average is
            applied to the model, values that are not finite would replace the only finite
            checkpoint, or the write failed. Earlier checkpoints are untouched.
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
    """Collective. Copy this rank's part of `state` to host memory, and save it in the background.

    The arguments are those of `save`. The write goes on after `destroy_process_group()`, and the
    process waits for the write before it exits.

    Returns:
        A future of the checkpoint's path. If the write fails, its `result()` raises on every rank.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The ranks' values do not belong together, a value cannot be pickled, an average is
            applied to the model, or gloo cannot connect the ranks.
    """
    background.wait_for_room()
    with collective.call("checkpoint.async_save", process_group) as ranks:
        job = _CheckpointSave(ranks, state, root, step, keep, tag)
        ranks.together(job.capture.copy_to_host, "copy the state")
        return background.run_in_background(ranks, job.store, job.path)
