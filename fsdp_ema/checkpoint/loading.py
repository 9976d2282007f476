"""`load` and `resume`: check everything on every rank, and only then change anything."""

import time
from collections.abc import Collection, MutableMapping
from typing import Any, Literal

from .._base import arguments
from .._base.arguments import Group, StrPath
from .._base.locations import Location
from .._base.messages import listing
from .._comm import background, collective
from .._comm.ranks import Ranks
from .._process import report
from .._storage import filesystem
from ..errors import Damaged, EMAError, NotFinite
from ._format import by_rank
from ._format.archives import Trust
from ._format.reader import Reader
from ._items.plan import LoadPlan
from ._items.state_items import items_of
from ._root import catalog, lineage


class _CheckpointLoad:
    """One call of `load` or `resume`: its checked arguments, and the steps of a load.

    Attributes:
        location: The checkpoint's folder for `load`, or the root for `resume`.
    """

    def __init__(
        self,
        ranks: Ranks,
        state: object,
        location_name: str,
        location: object,
        missing_ema: object,
        optional: object,
        weights_only: object,
    ) -> None:
        """Collective. Check the arguments. Errors call the location by `location_name`."""

        def check_arguments() -> dict[str, object]:
            """Return the arguments that must be equal on all ranks."""
            self._items = items_of(state)
            return {
                location_name: arguments.path(location_name, location),
                "missing_ema": arguments.choice("missing_ema", missing_ema, "error", "reset"),
                "weights_only": arguments.choice("weights_only", weights_only, True, False),
            }

        self._ranks = ranks
        self.location, self._missing_ema, weights_only = ranks.agree_on(check_arguments)
        self._trust = Trust.WEIGHTS_ONLY if weights_only else Trust.FULL
        self._optional = set(ranks.together(lambda: arguments.words("optional", optional), "load"))

    def run(self, path: Location, resumed_step: int | None = None) -> int | None:
        """Collective. Load the checkpoint at `path`, and return its step.

        For a resume, `resumed_step` is the step that rank 0 read when it listed the root.
        """
        ranks = self._ranks
        began = time.perf_counter()
        reader = self._open(path, resumed_step)
        resets_missing = self._missing_ema == "reset"
        is_resume = resumed_step is not None
        plan = LoadPlan(ranks, reader, resets_missing, is_resume)
        ranks.together(lambda: self._plan_items(plan), f"load {path}")
        plan.run()
        if ranks.rank == 0:
            report.log_done("Loaded", path, reader.step, reader.nbytes, began)

        # Record where the run goes on from, so that its next save can name the checkpoint before.
        if reader.step is not None:
            root_lineage = lineage.by_root[path.absolute().parent]
            if is_resume:
                root_lineage.note_save_or_resume(reader.step)
            else:
                root_lineage.note_load(plan.destinations.values(), reader.step)
        return reader.step

    def _open(self, path: Location, resumed_step: int | None) -> Reader:
        """Collective. Open the checkpoint, and check that all ranks see the same files."""
        ranks = self._ranks

        def list_files() -> dict[str, int | None]:
            return filesystem.retry_once(lambda: filesystem.children(path))

        listed = ranks.on_rank_zero(list_files, f"open {path}")
        reader = ranks.together(lambda: Reader(path, self._trust, listed), f"open {path}")
        versions = ranks.distinct(reader.version)
        changed_since_listing = resumed_step is not None and resumed_step != reader.step
        if len(versions) > 1 or changed_since_listing:
            raise EMAError(
                f"The ranks see different versions of {path}. Try again once the file system has "
                "settled, and check that no other job writes there."
            )
        return reader

    def _plan_items(self, plan: LoadPlan) -> None:
        """Have each item of the state add its reads to `plan`. The state does not change yet."""
        self._choose_values_by_rank(plan)
        for key, item in self._items.items():
            if self._is_optional(key) and not plan.reader.has(key):
                item.plan_absence(plan)
            else:
                item.plan_load(key, plan)

    def _is_optional(self, key: str) -> bool:
        """Return whether `key` is optional. The key "a.b" also is if "a" is."""
        parts = key.split(".")
        return any(".".join(parts[:end]) in self._optional for end in range(1, len(parts) + 1))

    def _choose_values_by_rank(self, plan: LoadPlan) -> None:
        """Have the reader give this rank its own saved values, or else plan a warning.

        See [Note: values that differ by rank].
        """
        reader = plan.reader
        if by_rank.KEY not in reader:
            return
        record = by_rank.ByRank(*reader.value(by_rank.KEY))
        plan.by_rank = record
        if plan.is_saved_world_size:
            reader.use_values_of_rank(self._ranks.rank)
            return
        # The world size has changed. Warn only of the values that this load asks for.
        prefixes = tuple(f"{key}." for key in self._items)
        wanted = [key for key in record.values if f"{key}.".startswith(prefixes)]
        if wanted:
            plan.differences.append(
                f"{listing(wanted)} differed between the {record.world_size} ranks that saved it. "
                f"There are {self._ranks.size} now, so each gets the value of rank 0, or else of "
                "the lowest rank that had one."
            )


def load(
    state: MutableMapping[str, Any],
    path: StrPath,
    *,
    missing_ema: Literal["error", "reset"] = "error",
    optional: Collection[str] = (),
    weights_only: bool = True,
    process_group: Group = None,
) -> int | None:
    """Collective. Load one checkpoint into `state`, at any world size and layout.

    Files, checksums, names and shapes are checked before anything changes.

    Args:
        state: The objects to load into, under the keys that `save` was given. Plain values, such
            as numbers, are put back into this dict.
        path: A DCP folder or its URL.
        missing_ema: What to do if the checkpoint lacks an average, or a part of one. "error"
            refuses the load. "reset" starts what is missing from the loaded weights.
        optional: Keys of `state` that the checkpoint may lack. They then keep their values.
        weights_only: Unpickle only tensors, plain values, and the classes that were given to
            `torch.serialization.add_safe_globals`. With False, a checkpoint can run code.
        process_group: The ranks that make the call. None means all.

    Returns:
        The step that `save` was given, or None for another tool's DCP folder.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The checkpoint is missing, damaged, of a newer format, or does not fit `state`; or
            an average is applied to the model.
    """
    background.wait_for_background()
    with collective.call("checkpoint.load", process_group) as ranks:
        job = _CheckpointLoad(ranks, state, "path", path, missing_ema, optional, weights_only)
        return job.run(job.location)


def resume(
    state: MutableMapping[str, Any],
    root: StrPath,
    *,
    missing_ema: Literal["error", "reset"] = "error",
    optional: Collection[str] = (),
    weights_only: bool = True,
    process_group: Group = None,
) -> int:
    """Collective. Load the last saved checkpoint in `root` that is undamaged and finite.

    This warns of each checkpoint that it passes over. The other arguments are those of `load`.

    Args:
        root: The folder or URL that `save` was given.

    Returns:
        That checkpoint's step, or 0 if `root` has no checkpoint at all.

    Raises:
        ValueError: An argument is bad or differs between ranks, or `root` is itself a checkpoint.
        EMAError: `root` has checkpoints, ours or another tool's, but none can be used. Or a
            checkpoint is of a newer format, may be the newest but cannot be read, or does not fit
            `state`. None of these three is a reason to take an older one.
    """
    background.wait_for_background()
    with collective.call("checkpoint.resume", process_group) as ranks:
        job = _CheckpointLoad(ranks, state, "root", root, missing_ema, optional, weights_only)
        doing = f"list the checkpoints in {job.location}"
        found = ranks.on_rank_zero(lambda: catalog.open_root(job.location), doing)
        reasons = [str(error) for error in found.damaged]  # why each checkpoint is passed over

        # Try the checkpoints from the newest back, until one loads.
        step = None
        candidates = list(found.saved)
        while candidates and step is None:
            newest = candidates[-1]
            # A later checkpoint that cannot be read may be undamaged, so it is not passed over.
            found.require_readable_after(newest.step)
            try:
                if newest.finite is False:  # None means that the checkpoint does not say
                    raise NotFinite(f"{newest.path} has values that are not finite.")
                damage = ranks.on_rank_zero(newest.find_damage, doing)
                if damage:
                    raise damage
                step = job.run(newest.path, newest.step)
            except (Damaged, NotFinite) as error:
                reasons.append(str(error))
                candidates.pop()
        if step is None:
            found.require_readable_after(-1)  # that is, at any step

        foreign_folders = ranks.on_rank_zero(lambda: found.foreign_folders(step), doing)
        if foreign_folders:
            reasons.append(found.foreign_folder_note(foreign_folders))

    if step is None and reasons:
        raise EMAError(
            f"No checkpoint in {job.location} can be resumed; to start afresh, move them away. "
            + " ".join(reasons[:3])
        )
    found.warn_of_passed_over(f"Resuming from step {step}", reasons)
    return step or 0
