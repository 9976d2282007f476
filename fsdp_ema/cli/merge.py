"""`fsdp-ema merge`: the weighted mean of several checkpoints, one tensor at a time.

An input's *share* is its weight in that mean. The shares add up to 1.
"""

import re
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import arguments
from .._base.locations import Location
from .._base.messages import listing
from .._core.torch import finiteness, tensors
from .._export.huggingface.conversion import Conversion, ReplayValues
from .._export.source import LazyValue, LazyValues, LazyWeights, Spec
from .._weights import checkpoint_keys, opening, selection, trainer_folders
from .._weights.checkpoint_keys import TOP
from .._weights.means import Term, WeightedMeans
from .._weights.selection import Kind, Selection
from ..checkpoint._root import folder_names
from ..errors import EMAError
from . import inputs
from .destination import Destination, InputFolder
from .merge_steps import window_shares
from .result import Result

# A word for a step, and then a digit: "step-800", "checkpoint_800", "iter800". Not "run-3".
_NAMES_A_STEP = re.compile(rf"{folder_names.STEP_WORD}\d")


class _Input(NamedTuple):
    """One opened checkpoint, weight file or model folder."""

    selected: Selection
    values: LazyValues  # those of `selected`, or what `_convert_to_folder_keys` has made of them
    step: int | None
    folder: InputFolder

    @property
    def path(self) -> Location | str:
        return self.selected.stored.path


def _step_in_path(path: Location) -> int | None:
    """Return the step in a name such as checkpoint-800, or in the parent's name, or else None."""
    names = f"{path.parent.name}/{path.name}"
    if not _NAMES_A_STEP.search(names):
        return None
    return folder_names.step_in(names)


def _open_input(given: Location, args: Namespace) -> _Input:
    """Open one input, and select its weights at `--key`, which by default are the live ones."""
    # In a trainer's output folder, "ema" and "model" ask for the checkpoint, and not a saved model.
    is_key_of_our_trainer = args.key in (trainer_folders.ROOT_NAME, trainer_folders.LIVE_KEY)
    path = opening.locate(given, prefers_checkpoint=is_key_of_our_trainer)
    stored = opening.open_located(path)

    # Release 0.1 has the live weights only in the trainer's own model files. So those files are
    # read if our checkpoint inside the trainer's lacks the key, unless the key is the average's.
    trainers_checkpoint = trainer_folders.checkpoint_around(path)
    wanted = args.key or trainer_folders.LIVE_KEY
    wants_the_average = wanted == trainer_folders.ROOT_NAME
    if trainers_checkpoint and not wants_the_average and not stored.at_or_below(wanted):
        path = trainers_checkpoint
        stored = opening.open_located(path)

    key = inputs.resolve_key(stored, args.key)
    if not key:
        key = checkpoint_keys.default_model_key(stored)
    selected = selection.select(
        stored, key, args.model_key, tracked_only=args.tracked_only, expects_average=False
    )
    step = _step_in_path(path) if stored.step is None else stored.step
    return _Input(selected, selected.values, step, partial(inputs.folder_of, selected))


def _convert_to_folder_keys(opened: _Input) -> _Input:
    """Give a checkpoint's weights the keys and the form that `save_pretrained` gives them.

    Weights at the top level, as those of a model folder are, stay as they are.
    """
    if opened.selected.key == TOP:
        return opened
    folder = opened.folder()
    if folder is None or folder.conversion is None:
        return opened
    conversion = Conversion(folder.conversion, LazyWeights(opened.values, None).specs)

    def compute(key: str) -> Tensor:
        sources: ReplayValues = {
            name: opened.values[name].read() for name in conversion.sources(key)
        }
        return conversion.compute(key, sources)

    values = {key: LazyValue(spec, partial(compute, key)) for key, spec in conversion.specs.items()}
    # The output must not convert these values a second time.
    folder_without_conversion = partial(replace, folder, conversion=None)
    return opened._replace(values=values, folder=folder_without_conversion)


def _first_of_kind(all_inputs: Sequence[_Input], kinds: Collection[Kind]) -> Selection | None:
    for opened in all_inputs:
        if opened.selected.kind in kinds:
            return opened.selected
    return None


def _refuse_live_with_averaged(all_inputs: Sequence[_Input], named_by_user: bool) -> None:
    """Raise if one input is known to be live weights, and another to be an average.

    An export that the user has named may be merged with anything. One that `--steps` has found
    counts as an average.
    """
    averaged_kinds = (Kind.AVERAGE,) if named_by_user else (Kind.AVERAGE, Kind.EXPORT)
    live = _first_of_kind(all_inputs, (Kind.LIVE,))
    average = _first_of_kind(all_inputs, averaged_kinds)
    if live and average:
        raise EMAError(
            f"This would mix {live} with {average}. Merge only checkpoints that have the same "
            "kind of weights."
        )


def _shares_for_decay(count: int, decay: float) -> list[float]:
    """Return the shares of an EMA that starts as the first input, and takes in the rest in turn."""
    decay = arguments.fraction("--decay", decay)
    shares = []
    for index in range(count):
        later_inputs = count - 1 - index
        share_on_entry = 1 if index == 0 else 1 - decay
        shares.append(decay**later_inputs * share_on_entry)
    return shares


def _shares_for_weights(count: int, weights: Sequence[float] | None) -> list[float]:
    """Return `--weights` divided by their sum, or equal shares if there are no weights."""
    if not weights:
        weights = [1] * count
    weights = [arguments.positive("A weight", weight, or_zero=True) for weight in weights]
    if len(weights) != count:
        raise ValueError(
            f"There are {count} checkpoints but {len(weights)} weights. Give one each."
        )
    if not any(weights):
        raise ValueError("All the weights are 0. Give at least one checkpoint a share.")
    return [weight / sum(weights) for weight in weights]


def _can_be_averaged(spec: Spec) -> bool:
    return spec.dtype is not None and tensors.is_inexact(spec.dtype)


def _require_same_model(opened: _Input, last: _Input) -> None:
    """Raise unless two inputs have the same keys and shapes, and agree on what can be averaged."""
    if differing := sorted(opened.values.keys() ^ last.values.keys()):
        raise EMAError(
            f"{opened.path} and {last.path} do not match: only one has {listing(differing)}. "
            "Merge checkpoints of one model."
        )
    for key, lazy in opened.values.items():
        spec = lazy.spec
        last_spec = last.values[key].spec
        if spec.shape != last_spec.shape or _can_be_averaged(spec) != _can_be_averaged(last_spec):
            raise EMAError(
                f"{key} is {(spec.shape, spec.dtype)} in {opened.path} but "
                f"{(last_spec.shape, last_spec.dtype)} in {last.path}. "
                "Merge checkpoints of one model."
            )


def _merged_values(all_inputs: Sequence[_Input], shares: Sequence[float]) -> LazyValues:
    """Return the weighted mean of each floating-point tensor, and the last input's other values."""
    last_values = all_inputs[-1].values

    def mean(key: str) -> Tensor:
        # The last input is the anchor, whose share is what the others leave of 1.
        anchor = last_values[key].read()
        means = WeightedMeans(anchor)
        for opened, share in zip(all_inputs[:-1], shares, strict=False):
            means.add([Term(opened.values[key].read(), [share])])
        (result,) = means.results()
        # An infinity that the last input lacks is no mask. Make it NaN, which the export refuses.
        if finiteness.find_nonfinite(result):
            result.masked_fill_(result.isinf() & ~anchor.isinf(), torch.nan)
        return result

    merged = dict(last_values)
    for key, lazy in last_values.items():
        if _can_be_averaged(lazy.spec):
            # A buffer may be a mask of infinities. Only an average says which of its tensors are no
            # buffers, so any other tensor may be a mask too.
            may_be_mask = lazy.is_buffer or not lazy.is_average
            merged[key] = LazyValue(
                lazy.spec, partial(mean, key), is_average=True, is_buffer=may_be_mask
            )
    return merged


def _open_inputs(paths: Sequence[Location], args: Namespace) -> list[_Input]:
    """Open the inputs and check that they can be merged. With `--decay`, the oldest comes first."""
    all_inputs = [_open_input(path, args) for path in paths]
    # A shell puts step-1000 before step-800, so the order given counts only if a step is unknown.
    if args.decay is not None and all(opened.step is not None for opened in all_inputs):
        all_inputs.sort(key=lambda opened: opened.step or 0)
    _refuse_live_with_averaged(all_inputs, named_by_user=not args.steps)
    # In a run that took up our trainer half-way, the earlier checkpoints are model folders, whose
    # keys may differ from those in our checkpoints.
    last_keys = all_inputs[-1].values.keys()
    if any(opened.values.keys() != last_keys for opened in all_inputs):
        all_inputs = [_convert_to_folder_keys(opened) for opened in all_inputs]
    for opened in all_inputs:
        _require_same_model(opened, all_inputs[-1])
    return all_inputs


def run_merge(args: Namespace) -> Result:
    """Write the mean of `args.checkpoints`, and say what was read with which share."""
    destination = Destination(args)
    paths = [arguments.path("checkpoint", path) for path in args.checkpoints]
    if args.steps:
        window = window_shares(paths, args.steps, args.anneal or "linear")
        paths = [checkpoint.path for checkpoint in window]
        shares = [checkpoint.share for checkpoint in window]
    elif args.anneal:
        raise ValueError("--anneal needs --steps FIRST:LAST, the stretch to anneal over.")
    elif args.decay is not None:
        shares = _shares_for_decay(len(paths), args.decay)
    else:
        shares = _shares_for_weights(len(paths), args.weights)
    # With `--decay`, this may reorder the inputs. Those shares go by position, so they still apply.
    all_inputs = _open_inputs(paths, args)

    # An input with no share must not reach the sums, where 0 times infinity is NaN.
    all_inputs = [opened for opened, share in zip(all_inputs, shares, strict=True) if share]
    shares = [share for share in shares if share]

    last = all_inputs[-1]
    written = destination.write([_merged_values(all_inputs, shares)], last.step, last.folder)
    lines = []
    for opened, share in zip(all_inputs, shares, strict=True):
        lines.append(f"Read {share:.4f} x {opened.selected}")
    return Result("\n".join([*lines, written]))
