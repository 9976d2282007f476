"""Finding the stored live model that a stored average was made for.

An export takes the untracked tensors from that model. See [Note: finding the average] for the
words.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .._base.messages import listing
from ..errors import EMAError, warn
from . import checkpoint_keys, key_patterns, marks
from .checkpoint_keys import USUAL_MODEL_KEYS, child_key, is_at_or_under, names_at, tensors_at
from .key_patterns import Pattern
from .stored import Stored

# The shape of each of an average's tensors, by all the names of that tensor.
TiedShapes = Mapping[tuple[str, ...], tuple[int, ...]]


class _FittingModels(NamedTuple):
    """The keys of the live models that have all of an average's tensors, in the same shapes."""

    whole: list[str]
    submodules: list[str]  # such as "model.encoder", which is a part of a larger state dict


def _has_shapes(
    stored: Stored, flat_keys: Mapping[str, str], pattern: Pattern, shapes: TiedShapes
) -> bool:
    """Return whether a stored model's tensors under `pattern` have an average's `shapes`.

    `flat_keys` has the flat key of each of the model's tensors, by name.
    """
    for names, shape in shapes.items():
        spec = None
        for name in names:
            key = pattern.key_for(name)
            if key in flat_keys:
                spec = stored.spec(flat_keys[key])
        if spec is not None and spec.shape != shape:
            return False
    return True


def _fitting_models(stored: Stored, average_key: str, shapes: TiedShapes) -> _FittingModels:
    """Return the live models, and their submodules, that fit an average with these `shapes`."""
    fitting = _FittingModels(whole=[], submodules=[])
    if not shapes:
        return fitting
    for model_key in checkpoint_keys.live_model_keys(stored):
        if model_key == average_key:
            continue
        flat_keys = tensors_at(stored, model_key)
        for pattern in key_patterns.find_patterns(flat_keys, list(shapes)):
            # A module's names have their dots, and no text after them.
            is_a_module = pattern.has_dots and not pattern.after
            if not is_a_module or not _has_shapes(stored, flat_keys, pattern, shapes):
                continue
            if pattern.before:
                fitting.submodules.append(child_key(model_key, pattern.before.removesuffix(".")))
            else:
                fitting.whole.append(model_key)
    return fitting


def _is_ruled_out(stored: Stored, average_key: str, model_key: str) -> bool:
    """Return whether our manifest shows that `model_key` is not the average's model.

    A save knows of each `ModelState` whether it holds the average's model, and records the one that
    does. `find_model_key` has tried that one first, so the other recorded models are ruled out.
    """
    recorded = stored.models
    if average_key not in recorded.model_of_average:
        return False
    return any(is_at_or_under(model_key, recorded_key) for recorded_key in recorded.sources)


def _model_with_a_shared_name(stored: Stored, average_key: str, shapes: TiedShapes) -> str | None:
    """Return the key of the first live model that has any name of the average, or None."""
    names = {name for tied_names in shapes for name in tied_names}
    for model_key in checkpoint_keys.live_model_keys(stored):
        if _is_ruled_out(stored, average_key, model_key):
            continue
        if not names.isdisjoint(names_at(stored, model_key)):
            return model_key
    return None


def find_model_key(
    stored: Stored, average_key: str, shapes: TiedShapes, is_needed: bool
) -> str | None:
    """Return the key of the model that the average at `average_key` was made for, or None.

    That is the model that our manifest records, or else the only live model that fits. Of several
    that fit, one at a usual key is taken with a warning. Otherwise several are refused.

    The result may not fit. If none does, a known average gets a model that shares a name with it,
    so that the caller can refuse that model, and does not take the average for complete.

    Args:
        shapes: The shapes of the average's tensors.
        is_needed: Whether the caller cannot do without the model. Its only effect is that the
            submodules of larger models are tried too, if no whole model fits.
    """
    recorded_key = stored.models.model_of_average.get(average_key)
    if recorded_key and names_at(stored, recorded_key):
        return recorded_key

    fitting = _fitting_models(stored, average_key, shapes)
    candidates = fitting.whole
    if not candidates and is_needed:
        candidates = fitting.submodules
    candidates = [key for key in candidates if not _is_ruled_out(stored, average_key, key)]
    # A teacher beside its student is an average itself, and so is no candidate.
    counts_as_average = marks.mark_rule_for(candidates)
    candidates = [key for key in candidates if not counts_as_average(key)]
    is_ours = average_key in checkpoint_keys.our_average_keys(stored)
    is_known_average = is_ours or marks.is_marked(average_key)
    if not is_known_average:
        # These weights may be a model like any other, which needs nothing from a model that has
        # the same names. So only the models with more names remain.
        candidates = [key for key in candidates if len(names_at(stored, key)) > len(shapes)]

    if candidates:
        return _choose(stored, average_key, candidates)
    if is_known_average:
        # No model fits: a hook may have changed some names, or the shapes differ.
        return _model_with_a_shared_name(stored, average_key, shapes)
    return None


def _choose(stored: Stored, average_key: str, candidates: list[str]) -> str:
    """Return the only candidate, or the first with a warning if its key is a usual one."""
    if len(candidates) == 1:
        return candidates[0]
    if candidates[0] in USUAL_MODEL_KEYS:
        warn(
            f"What {average_key!r} does not average is taken from {candidates[0]!r}, though "
            f"{listing(candidates)} all fit. To choose, pass --model-key."
        )
        return candidates[0]
    raise EMAError(
        f"The average {average_key!r} in {stored.path} fits several models. Pass its own as "
        f"--model-key: {listing(candidates, 20)}"
    )
