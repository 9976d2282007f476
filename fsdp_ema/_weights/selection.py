"""Selecting the weights that a command reads from its input, and saying what kind they are."""

from enum import Enum
from typing import NamedTuple

from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyValues
from . import checkpoint_keys, checkpoint_weights, marks, trainer_folders, without_a_model
from .checkpoint_keys import STATE_DICT, TOP, USUAL_MODEL_KEYS, is_at_or_under
from .stored import Stored, ValuesReader


class Kind(Enum):
    """The kind that a set of weights is known to be. Each value is its wording in messages."""

    LIVE = "the live weights"
    AVERAGE = "the average"
    EXPORT = "the exported average"  # a file or folder with the step count of our export
    UNKNOWN = "the weights"


class Selection(NamedTuple):
    """The weights at one key of a command's input. `str()` describes them for the user."""

    stored: Stored
    key: str
    kind: Kind
    values: LazyValues
    # For an average, the stored model that gave the state dict's keys and the untracked values.
    model_key: str | None = None

    def __str__(self) -> str:
        at_key = "" if self.key == TOP else f" {self.key!r}"
        text = f"{self.kind.value}{at_key} of {self.stored.path}"
        if self.model_key and not all(lazy.is_average for lazy in self.values.values()):
            text += f", with the rest from {self.model_key!r}"
        return text

    def recorded_folder(self) -> ModelFolder | None:
        """Return the folder that the model's library expects, if our manifest has recorded it."""
        stored = self.stored
        keys = [self.key, self.model_key]
        if self.kind is Kind.LIVE and self.key not in stored.models.sources:
            # These weights were saved as a plain dict, as our trainer saves an adapter, and so have
            # no record. Use the record of an average whose names they all have.
            our_keys = checkpoint_keys.our_average_keys(stored)
            for average_key in sorted(stored.models.libraries.keys() & our_keys):
                average = checkpoint_weights.stored_average(stored, average_key)
                if average.flat_keys.keys() <= self.values.keys():
                    keys.append(average_key)
        return checkpoint_weights.recorded_folder(stored, *keys)


def kind_of_model(stored: Stored, key: str) -> Kind:
    """Return the kind of weights that the state dict at `key` is known to hold."""
    if key == STATE_DICT and checkpoint_keys.state_dict_is_averaged(stored):
        if stored.has(checkpoint_keys.AFTER_TRAINING_KEY):
            return Kind.UNKNOWN
        return Kind.AVERAGE
    if key in (*USUAL_MODEL_KEYS, STATE_DICT) and stored.has(key):
        return Kind.LIVE
    if marks.is_marked(key):
        return Kind.AVERAGE
    if isinstance(stored, ValuesReader) and key == TOP:
        return _kind_of_files(stored)
    if key in stored.models.sources:
        return Kind.LIVE
    return Kind.UNKNOWN


def _kind_of_files(stored: ValuesReader) -> Kind:
    """Return the kind of a whole weight file or model folder, whose keys do not tell."""
    assert not isinstance(stored.path, str)  # a command never has a state in memory
    if trainer_folders.is_checkpoint(stored.path):
        is_average = trainer_folders.model_is_the_average(stored.path)
        if is_average is None:
            return Kind.UNKNOWN
        return Kind.AVERAGE if is_average else Kind.LIVE
    return Kind.EXPORT if stored.position else Kind.UNKNOWN


def _is_complete_model(stored: Stored, key: str) -> bool:
    """Return whether `key` is known to be a model's whole state dict, or a submodule inside one."""
    if key in (TOP, STATE_DICT, *USUAL_MODEL_KEYS) or key in stored.models.sources:
        return True
    # A prefix that has values, and is no container, is a submodule: "model.teacher".
    is_container_or_pattern = stored.has(key) or "*" in key
    return not is_container_or_pattern and bool(checkpoint_keys.names_at(stored, key))


def _is_known_average(stored: Stored, key: str) -> bool:
    """Return whether `key` is an average that the search finds, or a container around one.

    A live model with an average inside does not count. Nor does Lightning's "state_dict", which
    has the whole module and so needs no completing.
    """
    if key == STATE_DICT:
        return False
    average_keys = without_a_model.average_keys(stored)
    if key in average_keys:
        return True
    contains_an_average = any(is_at_or_under(average_key, key) for average_key in average_keys)
    return contains_an_average and key not in checkpoint_keys.live_model_keys(stored)


def select(
    stored: Stored, key: str, model_key: str | None, *, tracked_only: bool, expects_average: bool
) -> Selection:
    """Return the weights at `key`.

    An average is completed with the untracked values of its model. Other weights are taken as
    they are.

    Args:
        model_key: The model that completes an average, or None to look for the average's own.
            It is ignored for other weights.
        tracked_only: Leave an average without the untracked values.
        expects_average: Also complete weights that the search does not know as an average. Weights
            that are known to be a whole model are then completed only from a given `model_key`.
    """
    is_known_average = _is_known_average(stored, key)
    may_need_a_model = model_key is not None or not _is_complete_model(stored, key)
    treat_as_average = is_known_average or (expects_average and may_need_a_model)
    if not treat_as_average:
        values = checkpoint_weights.model_values(stored, key)
        return Selection(stored, key, kind_of_model(stored, key), values)
    average = checkpoint_weights.stored_average(stored, key)
    completed = checkpoint_weights.averaged_model(stored, average, model_key, tracked_only)
    kind = Kind.AVERAGE if is_known_average else kind_of_model(stored, key)
    return Selection(stored, average.key, kind, completed.values, completed.model_key)
