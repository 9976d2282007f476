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

# The whole name of any tool's checkpoint: a word for a step, the number, and for a file the suffix
# of weights. "step-800", "checkpoint-800", "iter_800.pth". Not "step-800.json" or "best.pt".
_CHECKPOINT_NAME = re.compile(rf"{STEP_WORD}\d+(\.(safetensors|pt|pth|bin))?")
# Two whole numbers with a colon between them, and any spaces: "8000:10000".
_TWO_STEPS = re.compile(r"\s*(\d+)\s*:\s*(\d+)\s*")


class Share(NamedTuple):
    """One checkpoint, and its weight in the mean."""

    path: Location
    share: float


class _Window(NamedTuple):
    """The two steps of `--steps FIRST:LAST`."""

    first: int
    last: int


def _parse_window(text: str) -> _Window:
    match = _TWO_STEPS.fullmatch(text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--steps must be two rising steps, such as 8000:10000, not {text!r}.")
    return _Window(int(match[1]), int(match[2]))


def _checkpoints_by_step(root: Location) -> dict[int, Location]:
    """Return the path of each checkpoint in `root`, or raise if two have the same step."""
    paths: dict[int, Location] = {}
    for name in sorted(filesystem.children(root)):
        if _CHECKPOINT_NAME.fullmatch(name):
            step = step_in(name)
            if step in paths:
                raise EMAError(
                    f"{root} has both {paths[step].name} and {name}. Move one of them away."
                )
            paths[step] = root / name
    return paths


def _require_one_run(root: Location, steps: Sequence[int]) -> None:
    """Raise if the manifests show that the checkpoints at `steps` are of more than one run.

    After a run has gone back to an earlier checkpoint, the root still has the later checkpoints
    that the run gave up.
    """
    checkpoints = [saved for saved in Catalog(root).saved if saved.step in steps]
    steps_and_orders = sorted((saved.step, saved.order) for saved in checkpoints)

    # A manifest's `after` is the step that the run had last saved or loaded. Any checkpoint between
    # that step and the manifest's own was given up.
    for saved in checkpoints:
        record = manifest.read(saved.path)
        if record is None or record.after is None:
            continue
        abandoned = [step for step, _ in steps_and_orders if record.after < step < saved.step]
        if abandoned:
            raise EMAError(
                f"In {root}, step {saved.step} goes on from step {record.after}, so step "
                f"{listing(abandoned)} is of a run that was given up. Move that away."
            )

    # Within one run, a higher step is saved later. `order` is a checkpoint's position in the order
    # of saving.
    for (step, order), (next_step, next_order) in pairwise(steps_and_orders):
        if next_order < order:
            raise EMAError(
                f"In {root}, step {next_step} was saved before step {step}, so the two are of "
                "different runs. Choose other --steps, or move the abandoned checkpoints away."
            )


def window_shares(roots: Sequence[Location], steps: str, anneal: str) -> list[Share]:
    """Return the checkpoints of one root that lie in the window `steps`, each with its share.

    A checkpoint gets the shares that the curve `anneal` gives to all the steps since the checkpoint
    before it. So the checkpoint at FIRST has no share, and is not in the result.
    """
    if len(roots) != 1:
        raise ValueError("With --steps, give one root, and not the checkpoints in it.")
    root = roots[0]
    first, last = _parse_window(steps)
    length = last - first
    annealing.check_curve(anneal, length)
    paths = _checkpoints_by_step(root)
    # FIRST must be there all the same, unless it is 0. Without it, pruning may have taken the start
    # of the window, whose shares would then all go to one later checkpoint.
    missing = [step for step in (first, last) if step != 0 and step not in paths]
    if missing:
        raise EMAError(
            f"{root} has no checkpoint of step {listing(missing)}. Its steps: "
            f"{listing(sorted(paths), 30)}."
        )
    steps_in_window = sorted(step for step in paths if first < step <= last)
    _require_one_run(root, steps_in_window)

    shares = []
    for previous_step, step in pairwise([first, *steps_in_window]):
        until_previous = annealing.share_until(anneal, previous_step - first, length)
        until_this = annealing.share_until(anneal, step - first, length)
        shares.append(Share(paths[step], until_this - until_previous))
    return shares
