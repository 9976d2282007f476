"""`EMA.load_weights()`: opening the weights that a user gives, and planning their load."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from torch import Tensor

from .._base import arguments
from .._base.locations import Location, Url
from .._base.messages import cause
from .._core.average import loading
from .._core.average.average import Average
from .._core.average.loading import FoundWeights
from .._core.average.step_rule import Position
from .._core.model.scan import Entry, Scan
from ..checkpoint._format.reader import Reader
from ..errors import Damaged, EMAError, warn
from . import checkpoint_keys, checkpoint_weights, opening, trainer_folders
from .checkpoint_keys import TOP, is_at_or_under
from .for_a_model import ModelSearch
from .search import Copy, Search, is_at_a_usual_key
from .stored import Stored


class _SavedStep(NamedTuple):
    """The step count that was stored with an average. At most one of the fields is set."""

    # Whoever loads a run's checkpoint goes on with that run, so its count is taken by default.
    by_default: Position | None = None
    # An export may as well be the start of a fine-tune, so its count needs `step="saved"`.
    on_request: Position | None = None


class _NoAverage(Exception):
    """Ends the planning in `plan_load_if_marked`, when the checkpoint has no average."""


@contextmanager
def _reading(source: Location | str) -> Iterator[None]:
    """Turn an `OSError` into an `EMAError` that names the `source` of the weights."""
    try:
        yield
    except OSError as error:
        raise EMAError(f"Could not read {source}: {cause(error)}") from error


def _open_path(path: Location) -> Stored:
    """Open the weights that `path` stands for.

    A trainer's output folder may lead to the model files of its last checkpoint. The user has not
    named those files, so they are refused unless they are known to be the average.
    """
    with _reading(path):
        located = opening.locate(path)
        led_to_model_files = located != path and trainer_folders.is_checkpoint(located)
        if led_to_model_files and not trainer_folders.model_is_the_average(located):
            raise EMAError(
                f"{located}, the last checkpoint in that folder, has no average that is known. "
                "To take its model all the same, give that checkpoint's own path."
            )
        return opening.open_located(located)


def _open(weights: object) -> Stored:
    """Open the argument of `load_weights`: a path, a sequence of tensors or a mapping."""
    if isinstance(weights, str | os.PathLike | Url):
        return _open_path(arguments.path("weights", weights))
    if isinstance(weights, Sequence) and all(isinstance(item, Tensor) for item in weights):
        weights = list(weights)
    elif not isinstance(weights, Mapping):
        raise ValueError(
            "weights must be a mapping from name to tensor, a list of tensors, or another "
            f"library's state_dict(), not this {type(weights).__name__}."
        )
    return opening.open_state(weights, "the weights")


def _is_checkpoint_of_a_run(stored: Stored) -> bool:
    """Return whether `stored` is a DCP folder that is not inside a trainer's checkpoint.

    A trainer's checkpoint is also a model folder, from which a fine-tune may start.
    """
    return isinstance(stored, Reader) and not trainer_folders.checkpoint_around(stored.path)


def _saved_step(stored: Stored, copy: Copy) -> _SavedStep:
    """Return the step count that was stored with the average `copy`, by us or by diffusers."""
    # An average of ours has its count beside its tensors.
    for key in checkpoint_keys.our_average_keys(stored):
        if key == TOP or is_at_or_under(copy.key, key):
            with suppress(Damaged):  # the "meta" is another library's, so the average is not ours
                position = checkpoint_weights.stored_position(stored, key)
                if _is_checkpoint_of_a_run(stored):
                    return _SavedStep(by_default=position)
                return _SavedStep(on_request=position)

    # The state of diffusers' EMAModel has "optimization_step" beside "shadow_params".
    diffusers_key = f"{copy.key.removesuffix('shadow_params')}optimization_step"
    if diffusers_key in stored:
        step = arguments.integer("step", stored.value(diffusers_key))
        return _SavedStep(by_default=Position(step))

    if isinstance(stored, Reader):  # a DCP folder has neither a header nor a config
        return _SavedStep()
    # The header of an export of ours goes before the config. Our export of a diffusers model
    # copies the model's config, which may have the count of some earlier run.
    if stored.position:
        return _SavedStep(on_request=stored.position)
    if stored.config_step is not None:
        step = arguments.integer("step", stored.config_step)
        return _SavedStep(by_default=Position(step))
    return _SavedStep()


def _position_for(step: object, saved: _SavedStep) -> Position | None:
    """Return the position that the user's `step=` asks for, or None if there is no count."""
    if step is None:
        return saved.by_default
    if not isinstance(step, str):
        return Position(arguments.integer("step", step))
    if step != "saved":
        raise ValueError(f'step must be a whole number, "saved" or None, not {step!r}.')
    if saved.on_request is not None:
        return saved.on_request
    if saved.by_default is not None:
        return saved.by_default
    raise ValueError(
        'These weights come with no step count for step="saved". A count is in the path of a '
        "safetensors export, in a state or a checkpoint of fsdp_ema, and in what diffusers' "
        "EMAModel saves. Pass the number of optimizer steps that the average has seen."
    )


def _read_tensors(stored: Stored, copy: Copy, entries: Sequence[Entry]) -> dict[str, Tensor]:
    """Read the tensor of each entry that `copy` has, under the first of its names that is there."""
    tensors = {}
    for entry in entries:
        for name in entry.names:
            if name in copy.flat_keys:
                tensors[entry.name] = stored.value(copy.flat_keys[name], entry.tensor)
                break
    return tensors


def _plan(
    average: Average, stored: Stored, step: object, choose: Callable[[ModelSearch], Copy | None]
) -> Callable[[], None]:
    """Read and check the copy that `choose` picks, and return the call that loads it."""

    def find(scan: Scan, tracked: Sequence[Entry], is_pipeline: bool) -> FoundWeights:
        """Find and read the average of the `tracked` entries. `plan_weights` calls this."""
        search = Search(stored)
        copy = choose(ModelSearch(search, scan, tracked, is_pipeline))
        if copy is None:
            raise _NoAverage
        position = _position_for(step, _saved_step(stored, copy))
        search.warn_if_module_held_other_weights(copy)
        return FoundWeights(_read_tensors(stored, copy, tracked), position)

    with _reading(stored.path):
        return loading.plan_weights(average, find)


def plan_load(
    average: Average, weights: object, step: int | Literal["saved"] | None
) -> Callable[[], None]:
    """Check `weights`, which may be a path, and return the call that loads them."""
    return _plan(average, _open(weights), step, ModelSearch.any_average)


def plan_load_if_marked(
    average: Average, state: Mapping[str, object], step: int
) -> Callable[[], None] | None:
    """Check the marked average in a trainer's checkpoint, and return the call that loads it.

    Return None if `state` has no marked average. Unlike `plan_load`, this takes no unmarked copy.
    """
    stored = opening.open_state(state, "the checkpoint")

    def choose(search: ModelSearch) -> Copy | None:
        copy = search.only_marked_average()
        if copy and not is_at_a_usual_key(copy):
            warn(f"The checkpoint's entry {copy.key!r} is taken for the average, by its name.")
        return copy

    try:
        return _plan(average, stored, step, choose)
    except _NoAverage:
        return None
    except EMAError as error:
        raise EMAError(
            f"The checkpoint has another library's average, which cannot be used. {error} To do "
            "without it, take it out of the checkpoint."
        ) from error
