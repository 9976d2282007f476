"""The weights that a command reads from what it was given, and what they are known to be."""

from enum import Enum
from typing import NamedTuple

from .._export.huggingface.folder import ModelFolder
from .._export.source import Values
from . import checkpoint_keys, checkpoint_weights, trainer_folders, without_a_model
from .checkpoint_keys import STATE_DICT, TOP, USUAL_MODELS, is_at_or_under
from .stored import Stored, ValuesReader


class Kind(Enum):
    LIVE = "the live weights"
    AVERAGE = "the average"
    EXPORT = "the exported average"
    UNKNOWN = "the weights"


class Selection(NamedTuple):
    stored: Stored
    key: str
    kind: Kind
    values: Values
    model_key: str | None = None  # for an average, the model that gave its names and the rest

    def __str__(self) -> str:
        at_key = "" if self.key == TOP else f" {self.key!r}"
        text = f"{self.kind.value}{at_key} of {self.stored.path}"
        if self.model_key and not all(lazy.is_average for lazy in self.values.values()):
            text += f", with the rest from {self.model_key!r}"
        return text

    def recorded_folder(self) -> ModelFolder | None:
        """Return how the model's library wants a folder, if the checkpoint has recorded that."""
        stored, keys = self.stored, [self.key, self.model_key]
        if self.kind is Kind.LIVE and self.key not in stored.models.sources:
            # A plain dict, as our trainer stores an adapter. Its average has the record.
            for key in sorted(stored.models.libraries.keys() & checkpoint_keys.averages(stored)):
                names = checkpoint_weights.average(stored, key).keys
                if names.keys() <= self.values.keys():
                    keys.append(key)
        return checkpoint_weights.recorded_folder(stored, *keys)


def _kind_of_model(stored: Stored, key: str) -> Kind:
    if key == STATE_DICT and checkpoint_keys.state_dict_is_averaged(stored):
        return Kind.UNKNOWN if stored.has(checkpoint_keys.AFTER_TRAINING_KEY) else Kind.AVERAGE
    if not isinstance(stored, ValuesReader) or key != TOP:
        is_live = key in (*USUAL_MODELS, STATE_DICT) or key in stored.models.sources
        return Kind.LIVE if is_live else Kind.UNKNOWN
    assert not isinstance(stored.path, str)
    if trainer_folders.is_checkpoint(stored.path):
        is_average = trainer_folders.model_is_the_average(stored.path)
        return {True: Kind.AVERAGE, False: Kind.LIVE, None: Kind.UNKNOWN}[is_average]
    return Kind.EXPORT if stored.position else Kind.UNKNOWN


def _is_whole_by_itself(stored: Stored, key: str) -> bool:
    """Tell whether `key` is a model's state dict, or that of a module inside one."""
    if key == TOP or key in USUAL_MODELS or key in stored.models.sources:
        return True
    is_container_or_pattern = stored.has(key) or "*" in key
    return not is_container_or_pattern and bool(checkpoint_keys.names_at(stored, key))


def select(
    stored: Stored, key: str, model_key: str | None, tracked_only: bool, expects_average: bool
) -> Selection:
    """Return the weights at `key`. An average is completed from its model, and nothing else is.

    With `expects_average`, weights that may be either are taken for an average.
    """
    averages = without_a_model.average_keys(stored)
    is_live = key in checkpoint_keys.live_models(stored)
    has_averages_inside = any(is_at_or_under(each, key) for each in averages)
    is_known = key in averages or (has_averages_inside and not is_live)
    is_taken_for_one = expects_average and (model_key or not _is_whole_by_itself(stored, key))
    if key == STATE_DICT and not model_key:  # Lightning's is always the whole module's
        is_known = is_taken_for_one = False
    if not is_known and not is_taken_for_one:
        values = checkpoint_weights.model(stored, key)
        return Selection(stored, key, _kind_of_model(stored, key), values)
    found = checkpoint_weights.average(stored, key)
    values, model_key = checkpoint_weights.averaged_model(stored, found, model_key, tracked_only)
    kind = Kind.AVERAGE if found.key in averages else Kind.UNKNOWN
    return Selection(stored, found.key, kind, values, model_key)
