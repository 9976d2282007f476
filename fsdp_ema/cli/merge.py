"""`fsdp-ema merge`: the weighted mean of several checkpoints, one tensor at a time."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import arguments
from .._base.locations import Location
from .._base.messages import listing
from .._core.torch import finiteness, tensors
from .._export.huggingface.conversion import Conversion, Known
from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyValue, LazyWeights, Spec, Values
from .._weights import checkpoint_keys, opening, selection, trainer_folders
from .._weights.checkpoint_keys import TOP
from .._weights.means import Term, WeightedMeans
from .._weights.selection import Kind, Selection
from ..checkpoint._root import folder_names
from ..errors import EMAError
from . import inputs
from .destination import Destination
from .merge_steps import shares_in


class _Input(NamedTuple):
    chosen: Selection
    values: Values  # those of `chosen`, or what its folder would have
    step: int | None
    folder: Callable[[], ModelFolder | None]

    @property
    def path(self) -> Location | str:
        return self.chosen.stored.path


def _step_in(path: Location) -> int | None:
    """The step in a name such as step-800 or checkpoint-800, or in that of the folder above."""
    names = f"{path.parent.name}/{path.name}"
    return folder_names.step_in(names) if re.search(rf"{folder_names.STEP_WORD}\d", names) else None


def _open(given: Location, args: Namespace) -> _Input:
    is_key_of_ours = args.key in (trainer_folders.ROOT, trainer_folders.LIVE)
    path = opening.locate(given, prefers_checkpoint=is_key_of_ours)
    stored = opening.open_located(path)
    around = trainer_folders.checkpoint_around(path)
    wanted = args.key or trainer_folders.LIVE
    if around and wanted != trainer_folders.ROOT and not stored.at_or_below(wanted):
        # Release 0.1 has the live weights only in the trainer's own model files.
        path, stored = around, opening.open_located(around)
    key = inputs.key_in(stored, args.key) or checkpoint_keys.default_model(stored)
    chosen = selection.select(
        stored, key, args.model_key, tracked_only=args.tracked_only, expects_average=False
    )
    step = _step_in(path) if stored.step is None else stored.step
    return _Input(chosen, chosen.values, step, partial(inputs.folder_of, chosen))


def _as_in_its_folder(given: _Input) -> _Input:
    """Give a checkpoint's weights the names and the form that `save_pretrained` gives them."""
    folder = given.folder()
    if folder is None or folder.conversion is None:
        return given
    conversion = Conversion(folder.conversion, LazyWeights(given.values, None).specs)

    def compute(key: str) -> Tensor:
        sources: Known = {name: given.values[name].read() for name in conversion.sources(key)}
        return conversion.compute(key, sources)

    values = {key: LazyValue(spec, partial(compute, key)) for key, spec in conversion.specs.items()}
    return given._replace(values=values, folder=partial(replace, folder, conversion=None))


def _require_one_kind(opened: Sequence[_Input], are_named: bool) -> None:
    """An export that the user has named may be merged with anything."""
    averaged = (Kind.AVERAGE,) if are_named else (Kind.AVERAGE, Kind.EXPORT)
    live = next((each.chosen for each in opened if each.chosen.kind is Kind.LIVE), None)
    average = next((each.chosen for each in opened if each.chosen.kind in averaged), None)
    if live and average:
        raise EMAError(
            f"This would mix {live} with {average}. Merge only checkpoints that have the same "
            "kind of weights."
        )


def _shares(count: int, weights: Sequence[float] | None, decay: float | None) -> list[float]:
    """Each checkpoint's share. With `decay`, those of an average that starts as the first."""
    if decay is not None:
        decay = arguments.fraction("--decay", decay)
        return [decay ** (count - 1 - at) * (1 - decay if at else 1) for at in range(count)]
    weights = [arguments.positive("A weight", w, or_zero=True) for w in weights or [1] * count]
    if len(weights) != count:
        raise ValueError(
            f"There are {count} checkpoints but {len(weights)} weights. Give one each."
        )
    if not any(weights):
        raise ValueError("All the weights are 0. Give at least one checkpoint a share.")
    return [weight / sum(weights) for weight in weights]


def _is_averaged(spec: Spec) -> bool:
    return spec.dtype is not None and tensors.is_inexact(spec.dtype)


def _require_alike(one: _Input, last: _Input) -> None:
    if differing := sorted(one.values.keys() ^ last.values.keys()):
        raise EMAError(
            f"{one.path} and {last.path} do not match: only one has {listing(differing)}. "
            "Merge checkpoints of one model."
        )
    for key, (spec, *_) in one.values.items():
        other = last.values[key].spec
        if (spec.shape, _is_averaged(spec)) != (other.shape, _is_averaged(other)):
            raise EMAError(
                f"{key} is {spec[1:]} in {one.path} but {other[1:]} in {last.path}. "
                "Merge checkpoints of one model."
            )


def _merged(opened: Sequence[_Input], shares: Sequence[float]) -> Values:
    """The weighted mean of floating-point tensors, and the last input's other values."""
    last = opened[-1].values

    def mean(key: str) -> Tensor:
        anchor = last[key].read()
        total = WeightedMeans(anchor)
        for each, share in zip(opened[:-1], shares, strict=False):
            total.add([Term(each.values[key].read(), [share])])
        (result,) = total.results()
        # An infinity that the last input lacks is no mask.
        if finiteness.find_nonfinite(result):
            result.masked_fill_(result.isinf() & ~anchor.isinf(), torch.nan)
        return result

    merged = dict(last)
    for key, lazy in last.items():
        if _is_averaged(lazy.spec):
            # Only of an average is it known which tensors are no buffers, and so cannot be masks.
            may_be_mask = lazy.is_buffer or not lazy.is_average
            merged[key] = LazyValue(
                lazy.spec, partial(mean, key), is_average=True, is_buffer=may_be_mask
            )
    return merged


def run_merge(args: Namespace) -> tuple[str, int]:
    out = Destination(args)
    paths = [arguments.path("checkpoint", path) for path in args.checkpoints]
    if args.steps:
        by_step = shares_in(paths, args.steps, args.anneal or "linear")
        paths, shares = [each.path for each in by_step], [each.share for each in by_step]
    elif args.anneal:
        raise ValueError("--anneal needs --steps FIRST:LAST, the stretch to anneal over.")
    else:
        shares = _shares(len(paths), args.weights, args.decay)
    opened = [_open(path, args) for path in paths]
    # A shell puts step-1000 before step-800.
    if args.decay is not None and all(each.step is not None for each in opened):
        opened.sort(key=lambda each: each.step or 0)
    _require_one_kind(opened, are_named=not args.steps)
    # In a run that took up our trainer half-way, the earlier checkpoints are model folders.
    if any(each.values.keys() != opened[-1].values.keys() for each in opened):
        opened = [each if each.chosen.key == TOP else _as_in_its_folder(each) for each in opened]
    for each in opened:
        _require_alike(each, opened[-1])
    # An input with no share must not reach the sums, where 0 times infinity is no 0.
    opened = [each for each, share in zip(opened, shares, strict=True) if share]
    shares = list(filter(None, shares))
    written = out.write([_merged(opened, shares)], opened[-1].step, opened[-1].folder)
    read = [f"Read {share:.4f} x {each.chosen}" for each, share in zip(opened, shares, strict=True)]
    return "\n".join([*read, written]), 0
