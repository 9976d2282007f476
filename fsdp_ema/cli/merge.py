"""`fsdp-ema merge`: the weighted mean of several checkpoints, one tensor at a time."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import arguments
from .._base.locations import Location
from .._base.messages import listing
from .._core.torch import finiteness, tensors
from .._export.file_names import is_folder
from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyValue, Spec, Values
from .._storage import filesystem
from .._weights import checkpoint_keys, checkpoint_weights, weight_files
from .._weights.means import Term, WeightedMeans
from ..checkpoint._format import manifest
from ..checkpoint._format.reader import Reader
from ..checkpoint._root import folder_names
from ..errors import EMAError
from . import inputs
from .destination import Destination
from .like import folder_like
from .merge_steps import shares_in


class _Input(NamedTuple):
    path: Location
    values: Values
    step: int | None
    folder: Callable[[], ModelFolder | None]


def _step_in(path: Location) -> int | None:
    """The step in a name such as step-800 or checkpoint-800, or in that of the folder above."""
    names = f"{path.parent.name}/{path.name}"
    return folder_names.step_in(names) if re.search(rf"{folder_names.STEP_WORD}\d", names) else None


def _under(values: Values, key: str | None, path: Location) -> Values:
    if key in (None, checkpoint_keys.TOP):
        return values
    start = f"{key}."
    found = {name.removeprefix(start): values[name] for name in values if name.startswith(start)}
    if not found:
        raise EMAError(f"{path} has nothing under {key!r}. Its keys: {listing(values)}.")
    return found


def _open(path: Location, args: Namespace) -> _Input:
    """`path` is a weight file, a folder of weight files, or what leads to a checkpoint."""
    present = filesystem.children(path)
    if not present and not is_folder(path):
        values = _under(weight_files.read_file(path), args.key, path)
        return _Input(path, values, _step_in(path), ModelFolder)

    files = None if manifest.is_checkpoint(present) else weight_files.find_in_folder(path, present)
    # A trainer's folder has its model as files, and a checkpoint of ours inside.
    wants_inner = args.key in ("ema", "model") and inputs.root_in(path) != path
    if files and not wants_inner:
        values = _under(weight_files.read_folder(path, files), args.key, path)
        specs = {key: lazy.spec for key, lazy in values.items()}
        return _Input(path, values, _step_in(path), partial(folder_like, path, specs, False, True))

    return _open_checkpoint(inputs.open_checkpoint(inputs.find_checkpoint(path)), args)


def _open_checkpoint(reader: Reader, args: Namespace) -> _Input:
    key = args.key or checkpoint_keys.default_model(reader) or "model"
    averages = (*checkpoint_keys.averages(reader), *checkpoint_keys.foreign_averages(reader))
    if checkpoint_keys.at_or_under(key, averages) and key not in checkpoint_keys.live_models(
        reader
    ):
        values, model_key = checkpoint_weights.averaged_model(
            reader, key, args.model_key, args.tracked_only
        )
    else:
        values, model_key = checkpoint_weights.model(reader, key), None
    step = _step_in(reader.path) if reader.step is None else reader.step
    folder = partial(checkpoint_weights.recorded_folder, reader, key, model_key)
    return _Input(reader.path, values, step, folder)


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
    out, note = Destination(args), ""
    paths = [arguments.path("checkpoint", path) for path in args.checkpoints]
    if args.steps:
        by_step = shares_in(paths, args.steps, args.anneal or "linear")
        paths, shares = [each.path for each in by_step], [each.share for each in by_step]
        note = "\n" + "\n".join(f"  {each.share:.4f} x {each.path}" for each in by_step)
    elif args.anneal:
        raise ValueError("--anneal needs --steps FIRST:LAST, the stretch to anneal over.")
    else:
        shares = _shares(len(paths), args.weights, args.decay)
    opened = [_open(path, args) for path in paths]
    # A shell puts step-1000 before step-800.
    if args.decay is not None and all(each.step is not None for each in opened):
        opened.sort(key=lambda each: each.step or 0)
    for each in opened:
        _require_alike(each, opened[-1])
    # An input with no share must not reach the sums, where 0 times infinity is no 0.
    opened = [each for each, share in zip(opened, shares, strict=True) if share]
    shares = list(filter(None, shares))
    written = out.write([_merged(opened, shares)], opened[-1].step, opened[-1].folder)
    return written + note, 0
