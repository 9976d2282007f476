"""`load` and `resume`: check everything on every rank, and only then change anything."""

import time
from collections.abc import Collection, MutableMapping
from itertools import accumulate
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
    """Making one is collective, and checks the arguments."""

    def __init__(
        self,
        ranks: Ranks,
        state: object,
        where: tuple[str, object],
        missing_ema: object,
        optional: object,
        weights_only: object,
    ) -> None:
        def read() -> dict[str, object]:
            self._items = items_of(state)
            return {
                where[0]: arguments.path(*where),
                "missing_ema": arguments.choice("missing_ema", missing_ema, "error", "reset"),
                "weights_only": arguments.choice("weights_only", weights_only, True, False),
            }

        self._ranks = ranks
        self.where, self._missing_ema, weights_only = ranks.agree_on(read)
        self._trust = Trust.WEIGHTS_ONLY if weights_only else Trust.FULL
        self._optional = set(ranks.together(lambda: arguments.words("optional", optional), "load"))

    def run(self, path: Location, resumed_step: int | None = None) -> int | None:
        """Collective. `resumed_step` is the step that rank 0 has found `path` to have."""
        ranks, began = self._ranks, time.perf_counter()
        listed = ranks.on_rank_zero(
            lambda: filesystem.retry_once(lambda: filesystem.children(path)), f"open {path}"
        )
        reader = ranks.together(lambda: Reader(path, self._trust, listed), f"open {path}")
        versions = ranks.distinct(reader.version)
        if len(versions) > 1 or resumed_step not in (None, reader.step):
            raise EMAError(
                f"The ranks see different versions of {path}. Try again once the file system has "
                "settled, and check that no other job writes there."
            )
        plan = LoadPlan(ranks, reader, self._missing_ema == "reset", resumed_step is not None)

        def make_plan() -> None:
            self._take_own_values(plan)
            for key, item in self._items.items():
                is_optional = not self._optional.isdisjoint(
                    accumulate(key.split("."), "{}.{}".format)
                )
                if is_optional and not reader.has(key):
                    item.plan_absence(plan)
                else:
                    item.plan_load(key, plan)

        ranks.together(make_plan, f"load {path}")
        plan.run()
        if ranks.rank == 0:
            report.done("Loaded", path, reader.step, reader.nbytes, began)
        if reader.step is not None:
            history = lineage.of_root[path.absolute().parent]
            if resumed_step is None:
                history.note_load(plan.into.values(), reader.step)
            else:
                history.note_save_or_resume(reader.step)
        return reader.step

    def _take_own_values(self, plan: LoadPlan) -> None:
        reader = plan.reader
        if by_rank.KEY not in reader:
            return
        plan.by_rank = record = by_rank.ByRank(*reader.value(by_rank.KEY))
        if plan.has_own_values:
            reader.take_own_values(self._ranks.rank)
            return
        prefixes = tuple(f"{key}." for key in self._items)
        if wanted := [key for key in record.values if f"{key}.".startswith(prefixes)]:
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
        state: As for `save`. Plain values are put back into this dict.
        path: A DCP folder or its URL.
        missing_ema: With "reset", what the checkpoint lacks of an average starts from the loaded
            weights.
        optional: Keys of `state` that the checkpoint may lack. They then keep their values.
        weights_only: Unpickle only tensors, plain values, and the classes that were given to
            `torch.serialization.add_safe_globals`. With False, a checkpoint can run code.
        process_group: The ranks that make the call. None is all.

    Returns:
        The step that `save` was given, or None for another tool's DCP folder.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The checkpoint is missing, damaged, of a newer format, or does not fit `state`.
    """
    background.wait_for_background()
    with collective.call("checkpoint.load", process_group) as ranks:
        job = _CheckpointLoad(ranks, state, ("path", path), missing_ema, optional, weights_only)
        return job.run(job.where)


def resume(
    state: MutableMapping[str, Any],
    root: StrPath,
    *,
    missing_ema: Literal["error", "reset"] = "error",
    optional: Collection[str] = (),
    weights_only: bool = True,
    process_group: Group = None,
) -> int:
    """Collective. Load the newest checkpoint in `root` that is sound and finite.

    It warns of each one that it passes over.

    Args:
        state: As for `load`.
        root: The folder or URL that `save` was given.
        missing_ema: As for `load`.
        optional: As for `load`.
        weights_only: As for `load`.
        process_group: The ranks that make the call. None is all.

    Returns:
        That checkpoint's step, or 0 if `root` has no checkpoint at all.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: `root` has checkpoints, ours or another tool's, but none can be used; or the
            newest sound one does not fit `state`, which is no reason to take an older one.
    """
    background.wait_for_background()
    with collective.call("checkpoint.resume", process_group) as ranks:
        job = _CheckpointLoad(ranks, state, ("root", root), missing_ema, optional, weights_only)
        doing = f"list the checkpoints in {job.where}"
        found = ranks.on_rank_zero(lambda: catalog.open_root(job.where), doing)
        reasons, step = [str(error) for error in found.damaged], None
        candidates = list(found.saved)
        while candidates and step is None:
            newest = candidates[-1]
            found.require_none_denied_after(newest.step)
            try:
                if newest.finite is False:
                    raise NotFinite(f"{newest.path} has values that are not finite.")
                if damage := ranks.on_rank_zero(newest.damage, doing):
                    raise damage
                step = job.run(newest.path, newest.step)
            except (Damaged, NotFinite) as error:
                reasons.append(str(error))
                candidates.pop()
        if step is None:
            found.require_none_denied_after(-1)
        if foreign_folders := ranks.on_rank_zero(lambda: found.foreign_folders(step), doing):
            reasons.append(found.foreign_folder_note(foreign_folders))
    if step is None and reasons:
        raise EMAError(
            f"No checkpoint in {job.where} can be resumed; to start afresh, move them away. "
            + " ".join(reasons[:3])
        )
    found.warn_of_passed_over(f"Resuming from step {step}", reasons)
    return step or 0
