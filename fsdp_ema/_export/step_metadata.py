"""An average's step count, as an export records it in the header of each safetensors file.

Both values are decimal text. The second is the step from which the schedule counts: `start_step`,
or that of a later reset.
"""

from collections.abc import Mapping

from .._core.average.step_rule import Position

_STEP, _ORIGIN = "fsdp_ema.step", "fsdp_ema.origin"


def with_position(metadata: Mapping[str, str], position: Position | None) -> dict[str, str]:
    """Return `metadata` with this position, in place of any that it had from another export."""
    others = {key: value for key, value in metadata.items() if key not in (_STEP, _ORIGIN)}
    if position is None:
        return others
    return others | {_STEP: str(position.step), _ORIGIN: str(position.origin)}


def position_in(metadata: Mapping[str, str]) -> Position | None:
    """Return the position that a header records, or None if it has no sound one."""
    step, origin = metadata.get(_STEP, ""), metadata.get(_ORIGIN, "")
    if not all(text.isdecimal() and len(text) < 19 for text in (step, origin)):
        return None
    return Position(int(step), int(origin))
