"""Telling from a key's words whether it holds an average, live weights or optimizer state."""

import re
from collections.abc import Callable, Collection

_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa(?![a-z])|shadow|average[ds]?(?![a-z]))|(?<!sch)ema(?![a-z])"
    r"|(?<!exp_)(?<!square_)(?<!grad_)(?<![a-z])avg(?![a-z])"
)
# What the libraries call the training weights that they keep inside an average's state.
_LIVE = re.compile(r"online|live|current|collected|backup|stored|training_weights")
# These are no average by themselves, but "student_ema" is.
_OTHER_WEIGHTS = re.compile(r"student|original")
# "grads" and "grad_norm_ema" are gradients. "grad_tts" is the name of a model.
_GRADIENTS = re.compile(
    r"(?<![a-z])grad(s|ients?)?(_(ema|avg|average[ds]?|sq|squared|norms?|state|dict))*$"
)
# Lightning's key for a callback may end in its settings, as in "EMA{'decay': 0.9}".
_CALLBACK = re.compile(r"callbacks\.(?P<name>[^.{]*(\{.*\})?)(?P<entry>.*)")
# Lightning's SWA callback keeps the initial weights here until it begins, and the initial
# statistics of normalization layers for good.
_UNFINISHED_SWA = "average_model_state"
_OPTIMIZER = re.compile(r"exp_avg|momentum_buffer|square_avg|(^|\.)(opt|optim|optimizers?)\.")
WEIGHTS_ARE_EXCHANGED = "ema_weights_active"  # a flag of Composer's


def _in_lower_case(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()


def mentions_an_average(text: str) -> bool:
    return bool(_AVERAGE.search(_in_lower_case(text)))


def names_live_weights(text: str) -> bool:
    return bool(_LIVE.search(text.lower()))


def is_marked(text: str) -> bool:
    """Whether a key says that it holds an average of weights.

    A word for live weights rules that out. Otherwise the innermost part that says anything
    decides, so "ema.student" and "ema.grads" are no averages. The name of a Lightning callback
    counts last, and hides nothing: "callbacks.OnlineEMA.shadow" is an average.
    """
    text = _in_lower_case(text)
    callback = _CALLBACK.match(text)
    entry = callback["entry"] if callback else text
    if is_optimizer_state(text) or names_live_weights(entry) or _UNFINISHED_SWA in entry:
        return False
    for part in reversed(entry.split(".")):
        if _GRADIENTS.search(part):
            return False
        if _AVERAGE.search(part):
            return True
        if _OTHER_WEIGHTS.search(part):
            return False
    # A callback that averages a score may keep the weights that scored best.
    return bool(callback and _AVERAGE.search(callback["name"]) and "best" not in entry)


def marks_among(keys: Collection[str]) -> Callable[[str], bool]:
    """`is_marked` for these keys. If none mentions an average, a student's teacher is one."""
    of_weights = [key for key in keys if not is_optimizer_state(key)]
    has_student = any("student" in key.lower() for key in of_weights)
    if has_student and not any(map(mentions_an_average, of_weights)):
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
