"""`EMA.load_weights()`: opening the weights that a user gives, and planning their load."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from torch import Tensor

from .._base import arguments
from .._base.locations import Url
from .._base.messages import cause
from .._core.average import loading
from .._core.average.average import Average
from .._core.average.loading import FoundWeights
from .._core.average.step_rule import Position
from .._core.model.scan import Entry, Scan
from ..checkpoint._format.reader import Reader
from ..errors import Damaged, EMAError, warn
from . import checkpoint_keys, checkpoint_weights, opening, trainer_folders
from .for_a_model import ModelSearch
from .search import Copy, Search, is_at_a_usual_key
from .stored import Stored


class _Counts(NamedTuple):
    """The step counts that came with an average."""

    # A checkpoint of a run says that the run goes on, so its count is taken without being asked.
    of_a_run: Position | None = None
    # An export may as well be the start of a fine-tune, so its count takes `step="saved"`.
    on_request: Position | None = None


class _NoAverage(Exception):
    """Ends the planning of a load for which there need be no average."""


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EMAError(f"Could not read {what}: {cause(error)}") from error


def _open(weights: object) -> Stored:
    if isinstance(weights, str | os.PathLike | Url):
        path = arguments.path("weights", weights)
        with _reading(path):
            located = opening.locate(path)
            is_a_trainers_choice = located != path and trainer_folders.is_checkpoint(located)
            if is_a_trainers_choice and not trainer_folders.model_is_the_average(located):
                raise EMAError(
                    f"{located}, the last checkpoint in that folder, has no average that is known. "
                    "To take its model all the same, give that checkpoint's own path."
                )
            return opening.open_located(located)
    if isinstance(weights, Sequence) and all(isinstance(each, Tensor) for each in weights):
        weights = list(weights)
    elif not isinstance(weights, Mapping):
        raise ValueError(
            "weights must be a mapping from name to tensor, a list of tensors, or another "
            f"library's state_dict(), not this {type(weights).__name__}."
        )
    return opening.open_state(weights, "the weights")


def _counts_of(stored: Stored, copy: Copy) -> _Counts:
    for key in checkpoint_keys.averages(stored):
        if key in (copy.key, checkpoint_keys.TOP) or checkpoint_keys.is_at_or_under(copy.key, key):
            with suppress(Damaged):  # it is another library's "meta"
                position = checkpoint_weights.stored_position(stored, key)
                # A trainer's checkpoint is also a model folder, from which a fine-tune may start.
                is_run = isinstance(stored, Reader) and not trainer_folders.checkpoint_around(
                    stored.path
                )
                return _Counts(of_a_run=position) if is_run else _Counts(on_request=position)
    of_diffusers = f"{copy.key.removesuffix('shadow_params')}optimization_step"
    if of_diffusers in stored:
        return _Counts(Position(arguments.integer("step", stored.value(of_diffusers))))
    if isinstance(stored, Reader):
        return _Counts()
    # Our export of a diffusers model copies its config, with the count of some earlier run.
    if stored.position or stored.config_step is None:
        return _Counts(on_request=stored.position)
    return _Counts(Position(arguments.integer("step", stored.config_step)))


def _position_for(step: object, counts: _Counts) -> Position | None:
    if step is None:
        return counts.of_a_run
    if not isinstance(step, str):
        return Position(arguments.integer("step", step))
    if step != "saved":
        raise ValueError(f'step must be a whole number, "saved" or None, not {step!r}.')
    position = counts.on_request or counts.of_a_run
    if position is None:
        raise ValueError(
            'These weights come with no step count for step="saved". A count is in the path of a '
            "safetensors export, in a state or a checkpoint of fsdp_ema, and in what diffusers' "
            "EMAModel saves. Pass the number of optimizer steps that the average has seen."
        )
    return position


def _plan(
    average: Average, stored: Stored, step: object, choose: Callable[[ModelSearch], Copy | None]
) -> Callable[[], None]:
    def find(scan: Scan, wanted: Sequence[Entry], is_pipeline: bool) -> FoundWeights:
        search = Search(stored)
        copy = choose(ModelSearch(search, scan, wanted, is_pipeline))
        if copy is None:
            raise _NoAverage
        position = _position_for(step, _counts_of(stored, copy))
        search.warn_if_the_module_ended_otherwise(copy)
        tensors = {}
        for entry in wanted:
            if name := next((name for name in entry.names if name in copy.keys), None):
                tensors[entry.name] = stored.value(copy.keys[name], entry.tensor)
        return FoundWeights(tensors, position)

    with _reading(stored.path):
        return loading.plan_weights(average, find)


def plan_load(
    average: Average, weights: object, step: int | Literal["saved"] | None
) -> Callable[[], None]:
    """Check `weights`, which may be a path. Returns the call that loads them."""
    return _plan(average, _open(weights), step, ModelSearch.any_average)


def plan_load_if_marked(
    average: Average, state: Mapping[str, object], step: int
) -> Callable[[], None] | None:
    """As `plan_load`, for a trainer's checkpoint. Returns None if it has no average."""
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
