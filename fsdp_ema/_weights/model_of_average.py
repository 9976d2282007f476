"""Finding the stored model that an average was made for."""

from collections.abc import Mapping

from .._base.messages import listing
from ..errors import EMAError, warn
from . import checkpoint_keys, key_patterns, marks
from .checkpoint_keys import USUAL_MODELS, inside, is_at_or_under, names_at, tensors_at
from .stored import Stored

# The shape of each of an average's tensors, by its tied names.
TiedShapes = Mapping[tuple[str, ...], tuple[int, ...]]


def _fitting_models(reader: Stored, key: str, shapes: TiedShapes) -> tuple[list[str], list[str]]:
    """Return the live models with all of an average's tensors, and such parts of live models."""
    whole, parts = [], []
    for model_key in checkpoint_keys.live_models(reader):
        flats = tensors_at(reader, model_key)
        for pattern in key_patterns.copies(flats, list(shapes)):
            if pattern.after or not pattern.dots or model_key == key:
                continue
            specs = {
                names: reader.spec(flats[pattern.key(name)])
                for names in shapes
                for name in names
                if pattern.key(name) in flats
            }
            if any(spec and spec.shape != shapes[names] for names, spec in specs.items()):
                continue
            if pattern.before:
                parts.append(inside(model_key, pattern.before.removesuffix(".")))
            else:
                whole.append(model_key)
    return whole, parts


def model_key_of(reader: Stored, key: str, shapes: TiedShapes, is_needed: bool) -> str | None:
    """Return the key of the model that the average at `key` was made for.

    If that model `is_needed`, it may be a part of a larger one, and several that fit are refused.
    """
    recorded = reader.models
    if (own := recorded.own_model.get(key)) and names_at(reader, own):
        return own

    def may_be_its_own(model_key: str) -> bool:
        """A save knew of each `ModelState` whether it has the average's model."""
        is_known = any(is_at_or_under(model_key, each) for each in recorded.sources)
        return not (key in recorded.own_model and is_known)

    whole, parts = _fitting_models(reader, key, shapes) if shapes else ([], [])
    fitting = list(filter(may_be_its_own, whole or (parts if is_needed else [])))
    is_marked = marks.marks_among(fitting)  # as a teacher beside its student is
    fitting = [each for each in fitting if not is_marked(each)]
    is_average = key in checkpoint_keys.averages(reader) or marks.is_marked(key)
    if not is_average:  # it may be a model like any other, which needs nothing from its equals
        fitting = [each for each in fitting if len(names_at(reader, each)) > len(shapes)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting and fitting[0] in USUAL_MODELS:
        warn(
            f"What {key!r} does not average is taken from {fitting[0]!r}, though "
            f"{listing(fitting)} all fit. To choose, pass --model-key."
        )
        return fitting[0]
    if fitting and (is_needed or whole):
        raise EMAError(
            f"The average {key!r} in {reader.path} fits several models. Pass its own as "
            f"--model-key: {listing(fitting, 20)}"
        )
    if is_average:
        # A hook may have changed some names, or the shapes differ. The caller refuses the model.
        names = {name for tied in shapes for name in tied}
        for model_key in filter(may_be_its_own, checkpoint_keys.live_models(reader)):
            if not names.isdisjoint(names_at(reader, model_key)):
                return model_key
    return None
