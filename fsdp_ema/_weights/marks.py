"""Telling from a key's words whether it holds an average, live weights or optimizer state."""

import re
from collections.abc import Callable, Collection

_AVERAGE = re.compile(
    r"(?<![a-z])(ema|swa(?![a-z])|shadow|average[ds]?(?![a-z]))|(?<!sch)ema(?![a-z])"
    r"|(?<!exp_)(?<!square_)(?<!grad_)(?<![a-z])avg(?![a-z])"
)
# What the libraries call the training weights that they keep inside an average's state.
_LIVE = re.compile(r"online|live|current|collected|backup|stored|training_weights")
# These words alone do not mark an average, but "student_ema" and "best_ema" do.
_OTHER_WEIGHTS = re.compile(r"student|best|original")
# "param_grads" and "grad_norm_ema" are gradients. "grad_tts" and "wave_grad" are names of models.
_STATISTIC = r"(ema|avg|average[ds]?|sq|squared|norms?|state|dict)"
_GRADIENTS = re.compile(rf"((?<![a-z])grad(s|ients?)|^({_STATISTIC}_)*grad)(_{_STATISTIC})*$")
# Lightning's SWA state is no usable average: it holds the initial weights until averaging begins,
# and its normalization statistics are never updated.
_LIGHTNINGS_SWA = re.compile(r"(stochastic_weight_averaging|swa)[^.]*\.average_model_state(\.|$)")
_STUDENT_OR_TEACHER = re.compile(r"[^.]*(student|teacher)[^.]*", re.IGNORECASE)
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

    The innermost part that says anything decides: "ema.student" is the live network inside an
    average's state, and "OnlineEMA.shadow" is the average in the state of a callback.
    """
    # Lightning's key for a callback may end in its settings, as in "EMA{'decay': 0.9}".
    text = _in_lower_case(re.sub(r"\{.*\}", "", text))
    if is_optimizer_state(text) or _LIGHTNINGS_SWA.search(text):
        return False
    for part in reversed(text.split(".")):
        if names_live_weights(part) or _GRADIENTS.search(part):
            return False
        if _AVERAGE.search(part):
            return True
        if _OTHER_WEIGHTS.search(part):
            return False
    return False


def is_inside_an_average(key: str) -> bool:
    """Whether a key mentions an average, ignoring the parts after a student's or teacher's name."""
    network = _STUDENT_OR_TEACHER.search(key)
    outer = key[: network.end()] if network else key
    return mentions_an_average(outer) and not is_optimizer_state(key)


def marks_among(keys: Collection[str], has_other_average: bool = False) -> Callable[[str], bool]:
    """Return `is_marked` for these keys, with the rule for a teacher beside a student.

    A teacher counts as its student's average, unless a separate average is stored. In that case the
    teacher may be a frozen network, as in distillation. `has_other_average` says that a separate
    average is stored outside of `keys`.
    """
    students = [key for key in keys if "student" in key.lower() and not is_optimizer_state(key)]
    if not students:
        return is_marked
    if not has_other_average and not any(map(is_inside_an_average, keys)):
        return lambda text: "teacher" in text.lower() and not is_optimizer_state(text)
    averaged = list(filter(is_inside_an_average, students))
    if 0 < len(averaged) < len(students):  # as with "model.student" and "ema.student"
        return lambda text: is_marked(text) and "teacher" not in text.lower()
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
