"""An average's step count, as an export records it in the header of each safetensors file.

The header gets two values, both as decimal text: the step, and the origin. The origin is the step
from which the schedule counts: `start_step`, or the step of a later reset.
"""

from collections.abc import Mapping

from .._core.average.step_rule import Position

_STEP_KEY = "fsdp_ema.step"
_ORIGIN_KEY = "fsdp_ema.origin"
_MAX_DIGITS = 18


def with_position(metadata: Mapping[str, str], position: Position | None) -> dict[str, str]:
    """Return `metadata` with this position, in place of any that it had from another export."""
    result = {key: value for key, value in metadata.items() if key not in (_STEP_KEY, _ORIGIN_KEY)}
    if position is not None:
        result[_STEP_KEY] = str(position.step)
        result[_ORIGIN_KEY] = str(position.origin)
    return result


def position_in(metadata: Mapping[str, str]) -> Position | None:
    """Return the position that a header records, or None if it is missing or malformed."""
    step = metadata.get(_STEP_KEY, "")
    origin = metadata.get(_ORIGIN_KEY, "")
    if not (_is_step_number(step) and _is_step_number(origin)):
        return None
    return Position(int(step), int(origin))


def _is_step_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MAX_DIGITS
