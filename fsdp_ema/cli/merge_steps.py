"""`merge --steps FIRST:LAST`: the shares of `schedules.Window`, for the checkpoints of one root."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from .._base import annealing
from .._base.locations import Location
from .._base.messages import listing
from .._storage import filesystem
from ..checkpoint._format import manifest
from ..checkpoint._root.catalog import Catalog
from ..checkpoint._root.folder_names import STEP_WORD, step_in
from ..errors import EMAError

_NAME = re.compile(rf"{STEP_WORD}\d+(\.(safetensors|pt|pth|bin))?")


class Share(NamedTuple):
    path: Location
    share: float


def _parse(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--steps must be two rising steps, such as 8000:10000, not {text!r}.")
    return int(match[1]), int(match[2])


def _by_step(root: Location) -> dict[int, Location]:
    found: dict[int, Location] = {}
    for name in sorted(filesystem.children(root)):
        if _NAME.fullmatch(name):
            known = found.setdefault(step_in(name), root / name)
            if known.name != name:
                raise EMAError(f"{root} has both {known.name} and {name}. Move one of them away.")
    return found


def _require_one_run(root: Location, steps: Sequence[int]) -> None:
    """After a run went back, the root still has the later checkpoints that it gave up."""
    inside = [each for each in Catalog(root).saved if each.step in steps]
    saved = sorted((each.step, each.order) for each in inside)
    for each in inside:
        record = manifest.read(each.path)
        after = each.step if record is None or record.after is None else record.after
        if abandoned := [step for step, _ in saved if after < step < each.step]:
            raise EMAError(
                f"In {root}, step {each.step} goes on from step {after}, so step "
                f"{listing(abandoned)} is of a run that was given up. Move that away."
            )
    for (step, order), (next_step, next_order) in pairwise(saved):
        if next_order < order:
            raise EMAError(
                f"In {root}, step {next_step} was saved before step {step}, so the two are of "
                "different runs. Choose other --steps, or move the abandoned checkpoints away."
            )


def shares_in(roots: Sequence[Location], steps: str, anneal: str) -> list[Share]:
    """Each checkpoint stands for the steps since the one before it, so FIRST itself has none."""
    if len(roots) != 1:
        raise ValueError("With --steps, give one root, and not the checkpoints in it.")
    (first, last), (root,) = _parse(steps), roots
    annealing.check_curve(anneal, last - first)
    found = _by_step(root)
    # Without FIRST, pruning may have taken the start of the window, whose shares would then all go
    # to one later checkpoint.
    if missing := [step for step in (first, last) if step and step not in found]:
        raise EMAError(
            f"{root} has no checkpoint of step {listing(missing)}. Its steps: "
            f"{listing(sorted(found), 30)}."
        )
    inside = sorted(step for step in found if first < step <= last)
    _require_one_run(root, inside)
    shares = []
    for before, step in pairwise([first, *inside]):
        earlier, until = (
            annealing.share_until(anneal, n - first, last - first) for n in (before, step)
        )
        shares.append(Share(found[step], until - earlier))
    return shares
