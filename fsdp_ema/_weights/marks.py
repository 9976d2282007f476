"""Telling from a key's words whether it holds an average, live weights or optimizer state."""

import re
from collections.abc import Callable, Collection

_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa(?![a-z])|shadow|average[ds]?(?![a-z]))|(?<!sch)ema(?![a-z])"
    r"|(?<!exp_)(?<!square_)(?<!grad_)(?<![a-z])avg(?![a-z])"
)
# What the libraries call the training weights that they keep inside an average's state.
_LIVE = re.compile(r"online|live|current|collected|backup|stored|training_weights")
# These are no average by themselves, but "student_ema" and "best_ema" are.
_OTHER_WEIGHTS = re.compile(r"student|best|original")
_GRADIENTS = re.compile(r"(?<![a-z])grad(s|ients?)?(?![a-z])")
_OPTIMIZER = re.compile(r"exp_avg|momentum_buffer|square_avg|(^|\.)(opt|optim|optimizers?)\.")
WEIGHTS_ARE_EXCHANGED = "ema_weights_active"  # a flag of Composer's


def _in_lower_case(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()


def mentions_an_average(text: str) -> bool:
    return bool(_AVERAGE.search(_in_lower_case(text)))


def is_marked(text: str) -> bool:
    """Whether a key says that it holds an average of weights.

    The innermost part that says anything decides: "ema.student" is the live network inside an
    average's state, and "OnlineEMA.shadow" is the average in the state of a callback.
    """
    # Lightning's key for a callback may end in its settings, as in "EMA{'decay': 0.9}".
    text = _in_lower_case(re.sub(r"\{.*\}", "", text))
    if is_optimizer_state(text):
        return False
    for part in reversed(text.split(".")):
        if _LIVE.search(part):
            return False
        if _AVERAGE.search(part):
            return not _GRADIENTS.search(part)
        if _OTHER_WEIGHTS.search(part) or _GRADIENTS.search(part):
            return False
    return False


def marks_among(keys: Collection[str]) -> Callable[[str], bool]:
    """`is_marked` for these keys. If nothing else is, a teacher is the average of its student."""
    has_student = any("student" in key.lower() for key in keys)
    if has_student and not any(map(is_marked, keys)):
        return lambda text: "teacher" in text.lower() and not is_optimizer_state(text)
    return is_marked


def may_matter(key: str) -> bool:
    """Whether a tensor's key may bear on which copy `marks_among` takes for an average."""
    return mentions_an_average(key) or "student" in key.lower() or "teacher" in key.lower()


def may_be_exchanged(keys: Collection[str]) -> str | None:
    """The name of a trainer that exchanges the two sets when it saves, so that marks mislead."""
    top_keys = {key.partition(".")[0] for key in keys}
    if "ema_state_dict" in top_keys and {"meta", "message_hub"} & top_keys:
        return "mmengine"
    return "Composer" if any(key.endswith(WEIGHTS_ARE_EXCHANGED) for key in keys) else None


def is_optimizer_state(key: str) -> bool:
    return bool(_OPTIMIZER.search(key))
