"""Telling from a key's words whether it holds an average, live weights or optimizer state.

A *part* of a key is the text between two dots, and a *word* is a run of letters. See
[Note: finding the average] for *mark*.
"""

import re
from collections.abc import Callable, Collection

# The words that mark an average, in text that `_to_snake_case` has converted.
_AVERAGE = re.compile(
    # A word that starts with "ema" or "shadow", or is "swa", "average", "averaged" or "averages":
    # "model_ema", "emacallback", "shadow_params", "swa_model". Not "swap" or "remainder".
    r"(?<![a-z])(ema|swa(?![a-z])|shadow|average[ds]?(?![a-z]))"
    # A word that ends in "ema": "netema". Not "schema".
    r"|(?<!sch)ema(?![a-z])"
    # The word "avg": "avg_model". Not an optimizer's "exp_avg", "square_avg" or "grad_avg".
    r"|(?<!exp_)(?<!square_)(?<!grad_)(?<![a-z])avg(?![a-z])"
)

# The libraries' names for the live weights that they keep inside an average's state. They match
# anywhere in the text: "online_model", "collected_params", "temp_stored_params".
_LIVE = re.compile(r"online|live|current|collected|backup|stored|training_weights")

# Names of other weights than the average, anywhere in a part: "ema.student", "ema.best_weights".
# Unlike `_LIVE`, they give way to a mark in the same part: "student_ema" and "best_ema" are marked.
_OTHER_WEIGHTS = re.compile(r"student|best|original")

# The words that may stand beside "grad" in the name of gradients, or of a statistic of them.
_STATISTIC = r"(ema|avg|average[ds]?|sq|squared|norms?|state|dict)"
# A part that names gradients. Its last word, apart from `_STATISTIC` words, is "grads", "gradient"
# or "gradients": "param_grads", "gradient_ema". Or it is "grad" with only `_STATISTIC` words around
# it: "grad_norm_ema", "ema_grad". Not "grad_tts" or "wave_grad", which are names of models.
_GRADIENTS = re.compile(rf"((?<![a-z])grad(s|ients?)|^({_STATISTIC}_)*grad)(_{_STATISTIC})*$")

# The part "average_model_state", right after a part that names SWA, as in
# "callbacks.stochastic_weight_averaging.average_model_state". This state of Lightning's SWA
# callback is no usable average: it holds the initial weights until averaging begins, and its
# normalization statistics are never updated.
_LIGHTNING_SWA = re.compile(r"(stochastic_weight_averaging|swa)[^.]*\.average_model_state(\.|$)")

# A whole part that contains "student" or "teacher": "Teacher_net" in "model.Teacher_net.fc.bias".
_STUDENT_OR_TEACHER = re.compile(r"[^.]*(student|teacher)[^.]*", re.IGNORECASE)

# A key of optimizer state. It contains the name of a moment, as "state.0.exp_avg_sq" does, or lies
# under a part "opt", "optim", "optimizer" or "optimizers", as "app.optim.state.0.sum" does.
_OPTIMIZER = re.compile(r"exp_avg|momentum_buffer|square_avg|(^|\.)(opt|optim|optimizers?)\.")

# The place between a small letter and a capital, as between "Online" and "EMA" in "OnlineEMA".
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")

# Text in braces. Lightning's key for a callback may end in its settings: "EMA{'decay': 0.9}".
_CALLBACK_SETTINGS = re.compile(r"\{.*\}")

# The flag with which Composer says that the average is in the model, in place of the live weights.
COMPOSER_EXCHANGE_FLAG = "ema_weights_active"


def _to_snake_case(text: str) -> str:
    """Turn "OnlineEMA" into "online_ema". No break follows a capital: "EMAModel" is one word."""
    return _CAMEL_CASE_BREAK.sub("_", text).lower()


def mentions_an_average(text: str) -> bool:
    """Return whether `text` has a word for an average, whatever its other words say."""
    return bool(_AVERAGE.search(_to_snake_case(text)))


def mentions_live_weights(text: str) -> bool:
    return bool(_LIVE.search(text.lower()))


def is_optimizer_state(key: str) -> bool:
    return bool(_OPTIMIZER.search(key))


def is_marked(text: str) -> bool:
    """Return whether a key or a pattern says that it holds an average of weights.

    The innermost part that says anything decides: "ema.student" is the live network inside an
    average's state, and "OnlineEMA.shadow" is the average in the state of a callback.
    """
    text = _to_snake_case(_CALLBACK_SETTINGS.sub("", text))
    if is_optimizer_state(text) or _LIGHTNING_SWA.search(text):
        return False
    for part in reversed(text.split(".")):
        if mentions_live_weights(part) or _GRADIENTS.search(part):
            return False
        if _AVERAGE.search(part):
            return True
        if _OTHER_WEIGHTS.search(part):
            return False
    return False


def is_inside_an_average(key: str) -> bool:
    """Return whether a key, other than an optimizer's, mentions an average.

    The parts after a student's or a teacher's name are ignored. So "ema.student.fc" is inside an
    average, and "student.ema_codebook" is not.
    """
    network = _STUDENT_OR_TEACHER.search(key)
    outer_parts = key[: network.end()] if network else key
    return mentions_an_average(outer_parts) and not is_optimizer_state(key)


def _is_student(text: str) -> bool:
    return "student" in text.lower() and not is_optimizer_state(text)


def _is_teacher(text: str) -> bool:
    return "teacher" in text.lower() and not is_optimizer_state(text)


def _is_marked_and_no_teacher(text: str) -> bool:
    return is_marked(text) and "teacher" not in text.lower()


def mark_rule_for(keys: Collection[str], has_other_average: bool = False) -> Callable[[str], bool]:
    """Return the function that tells which of `keys` are marked as averages.

    That is `is_marked`, unless one of the keys is a student's. A teacher is its student's average
    in self-distillation, but a frozen network in plain distillation. So a teacher with no mark
    counts only if nothing else mentions an average. For example:

        keys                                          what counts
        student, teacher                              teacher
        student, teacher, ema                         ema
        ema.student, ema.teacher                      ema.teacher
        student, teacher, student_ema, teacher_ema    student_ema

    Args:
        keys: The keys or patterns of the candidates.
        has_other_average: Whether something that is stored outside of `keys` mentions an average.
    """
    students = [key for key in keys if _is_student(key)]
    if not students:
        return is_marked
    has_named_average = has_other_average or any(is_inside_an_average(key) for key in keys)
    if not has_named_average:
        return _is_teacher
    averaged_students = [key for key in students if is_inside_an_average(key)]
    # With a student both outside and inside an average, the average may be of a module that holds
    # both networks. Its teacher is then no average of the student, though it has a mark. With
    # "model.student", "ema.student" and "ema.teacher", nothing counts: see `is_marked`.
    if 0 < len(averaged_students) < len(students):
        return _is_marked_and_no_teacher
    return is_marked


def may_affect_marks(key: str) -> bool:
    """Return whether a tensor's key has a word on which `mark_rule_for` may base its choice."""
    return mentions_an_average(key) or "student" in key.lower() or "teacher" in key.lower()


def trainer_that_exchanges_weights(keys: Collection[str]) -> str | None:
    """Return the name of the trainer that saved `keys`, if it may have exchanged the two copies.

    mmengine and Composer can store the average under the model's key, and the live weights under
    the average's key. In their checkpoints, a mark does not show which copy is the average.
    """
    top_keys = {key.partition(".")[0] for key in keys}
    if "ema_state_dict" in top_keys and ("meta" in top_keys or "message_hub" in top_keys):
        return "mmengine"
    if any(key.endswith(COMPOSER_EXCHANGE_FLAG) for key in keys):
        return "Composer"
    return None
