"""The weights that a command reads from what it was given, and what they are known to be."""

from enum import Enum
from typing import NamedTuple

from .._export.huggingface.folder import ModelFolder
from .._export.source import Values
from . import checkpoint_keys, checkpoint_weights, marks, trainer_folders, without_a_model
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


def kind_of_model(stored: Stored, key: str) -> Kind:
    if key == STATE_DICT and checkpoint_keys.state_dict_is_averaged(stored):
        return Kind.UNKNOWN if stored.has(checkpoint_keys.AFTER_TRAINING_KEY) else Kind.AVERAGE
    if key in (*USUAL_MODELS, STATE_DICT) and stored.has(key):
        return Kind.LIVE
    if marks.is_marked(key):
        return Kind.AVERAGE
    if not isinstance(stored, ValuesReader) or key != TOP:
        return Kind.LIVE if key in stored.models.sources else Kind.UNKNOWN
    assert not isinstance(stored.path, str)
    if trainer_folders.is_checkpoint(stored.path):
        is_average = trainer_folders.model_is_the_average(stored.path)
        return {True: Kind.AVERAGE, False: Kind.LIVE, None: Kind.UNKNOWN}[is_average]
    return Kind.EXPORT if stored.position else Kind.UNKNOWN


def _is_whole_by_itself(stored: Stored, key: str) -> bool:
    """Tell whether `key` is a model's state dict, or that of a module inside one."""
    if key in (TOP, STATE_DICT, *USUAL_MODELS) or key in stored.models.sources:
        return True
    is_container_or_pattern = stored.has(key) or "*" in key
    return not is_container_or_pattern and bool(checkpoint_keys.names_at(stored, key))


def _is_known_average(stored: Stored, key: str) -> bool:
    """Tell whether `key` is an average that the search has found, or holds one and no model."""
    if key == STATE_DICT:  # Lightning's is the whole module's, and needs no completing
        return False
    averages = without_a_model.average_keys(stored)
    holds_one = any(is_at_or_under(each, key) for each in averages)
    return key in averages or (holds_one and key not in checkpoint_keys.live_models(stored))


def select(
    stored: Stored, key: str, model_key: str | None, *, tracked_only: bool, expects_average: bool
) -> Selection:
    """Return the weights at `key`. An average is completed from its model, and nothing else is.

    With `expects_average`, weights that may be either are taken for an average.
    """
    is_known = _is_known_average(stored, key)
    may_need_a_model = model_key is not None or not _is_whole_by_itself(stored, key)
    if not is_known and not (expects_average and may_need_a_model):
        values = checkpoint_weights.model(stored, key)
        return Selection(stored, key, kind_of_model(stored, key), values)
    found = checkpoint_weights.average(stored, key)
    values, model_key = checkpoint_weights.averaged_model(stored, found, model_key, tracked_only)
    kind = Kind.AVERAGE if is_known else kind_of_model(stored, key)
    return Selection(stored, found.key, kind, values, model_key)
