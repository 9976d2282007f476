"""The terms in which the `allowed_*.py` tables say what a pickle may do with a class or function.

[Note: one rule for each name]
A *name* is the full name by which a pickle refers to a class or function, such as `builtins.bytes`.
A *state* is what a pickle passes to an object's `__setstate__`, or else sets as its attributes.
A *form* is a predicate that says whether a value has the expected types and structure. For example,
`tuple_of(STR, optional=(INT,))` is the form of `("cpu",)` and of `("cuda", 0)`.

A pickle makes an object in up to four steps:

1. It calls a function or a class, or only the class's `__new__`.
2. It adds items to the result, as to a list or a set.
3. It sets keys in the result, as in a dict.
4. It gives the result a state.

Allowing a name is not enough, because some arguments make it harmful: `bytes(10**10)` takes ten
gigabytes. So each allowed name has a `Rule`. The rule holds the forms of the arguments and of the
state that pickling a real value writes. If a pickle departs from a form, `CheckedUnpickler` refuses
it before the call.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isroutine
from typing import Any

import numpy as np

from ..errors import EMAError

Form = Callable[[Any], bool]
_MAX_DIMENSIONS = 64


class UnsafeClass(EMAError):
    """The error for a stored value that needs a class or function that is not allowed.

    The message lists the refused names. This error does not mean that the file is damaged.
    """


class Ignored:
    """A placeholder for a pickled object that is not needed, and so is not built.

    The class stands for a name that is not allowed, and an instance for what that name would have
    made. A placeholder accepts any arguments, items and state, and keeps nothing.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


def is_ignored(value: object) -> bool:
    return value is Ignored or type(value) is Ignored


def anything(value: object) -> bool:
    """The form that accepts every value."""
    return True


def nothing(value: object) -> bool:
    """The form that accepts no value. In a `Rule`, this form forbids a step."""
    return False


@dataclass(frozen=True)
class Rule:
    """The ways in which a pickle may use one class or function.

    By default a pickle may only refer to it. See [Note: one rule for each name].
    """

    call: Form = nothing  # the form of the tuple of arguments of a call
    new: Form = nothing  # the form of the tuple of arguments of `__new__`
    state: Form = nothing  # the form of the result's state
    takes_items: bool = False  # whether the result may be filled, as a list, a set or a dict is

    # The next three functions run only once the arguments are known to have their form.

    # `check(budget, *arguments)` pays the `Budget` for any work beyond a shallow copy of the
    # arguments, and raises `ValueError` if the arguments contradict each other.
    check: Callable[..., None] | None = None
    # `refused_class(*arguments)` returns the name of a class that the arguments need and that is
    # not allowed, or None if there is no such class.
    refused_class: Callable[..., str | None] | None = None
    # `inner_call(*arguments)` returns the function that this call will call in turn, and the
    # arguments for that function. The inner call has to obey its own rule.
    inner_call: Callable[..., tuple[object, tuple]] | None = None

    # `set_state(result, state)` is called in place of `__setstate__`.
    set_state: Callable[[Any, Any], None] | None = None


class Table:
    """The allowed classes, functions and constants by their full names, and the rule of each."""

    def __init__(self) -> None:
        self.values: dict[str, object] = {}
        self.rules: dict[int, Rule] = {}  # by the value's id

    def add(self, value: Any, rule: Rule, *names: str) -> None:
        """Allow `value` under each of `names`, or under its own full name if none are given."""
        if not names:
            names = (f"{value.__module__}.{value.__name__}",)
        for name in names:
            self.values[name] = value
        self.rules[id(value)] = rule


def exactly(*kinds: type) -> Form:
    """Return the form of a value whose type is one of `kinds`, and not a subclass."""
    return lambda value: type(value) in kinds


def instance_of(kind: type) -> Form:
    """Return the form of a value whose type is `kind` or a subclass."""
    return lambda value: isinstance(value, kind)


def equal_to(*constants: object) -> Form:
    """Return the form of a value that equals one of `constants`, and has the same type."""

    def fits(value: object) -> bool:
        # The types are compared first, because `==` on a tensor would run a computation.
        return any(type(value) is type(constant) and value == constant for constant in constants)

    return fits


def matching(pattern: str) -> Form:
    """Return the form of a string that matches the regular expression `pattern` as a whole."""
    compiled = re.compile(pattern, re.ASCII)
    return lambda value: type(value) is str and compiled.fullmatch(value) is not None


def either(*forms: Form) -> Form:
    """Return the form of a value that has at least one of `forms`."""

    def fits(value: object) -> bool:
        for form in forms:  # noqa: SIM110 (a loop takes half the time of `any`)
            if form(value):
                return True
        return False

    return fits


def tuple_of(*required: Form, optional: tuple[Form, ...] = ()) -> Form:
    """Return the form of a tuple that has one item for each form, in order.

    The items for the `optional` forms come last, and the tuple may end before any of them.
    """
    forms = required + optional

    def fits(value: object) -> bool:
        if type(value) is not tuple:
            return False
        if not len(required) <= len(value) <= len(forms):
            return False
        for form, item in zip(forms, value, strict=False):  # noqa: SIM110
            if not form(item):
                return False
        return True

    return fits


def each(form: Form, *kinds: type) -> Form:
    """Return the form of a container whose type is in `kinds`, and whose items all have `form`."""
    return lambda value: type(value) in kinds and all(map(form, value))


def count(value: object) -> bool:
    """The form of a size, an offset or a stride: an `int` that is not negative and fits int64."""
    return type(value) is int and 0 <= value < 1 << 63


def shape_in(*kinds: type) -> Form:
    """Return the form of a shape of limited length, in a container whose type is in `kinds`."""

    def fits(value: Any) -> bool:
        return type(value) in kinds and len(value) <= _MAX_DIMENSIONS and all(map(count, value))

    return fits


def attributes_of(kind: type, **fields: Form) -> Form:
    """Return the form of the `__dict__` of an instance of `kind`.

    An attribute that is named in `fields` must have the form that is given there. Any other
    attribute may have any value, but may not replace a method with another callable. The method's
    callers would then call, unchecked, whatever the file chose.

    Each key must be a string or an `Ignored`, so a state of this form may have keys of both kinds.
    """

    def fits(state: object) -> bool:
        if type(state) is not dict:
            return False
        for name, value in state.items():
            if is_ignored(name):  # such as a member of a string enum that is not allowed
                continue
            if not isinstance(name, str):
                return False
            if name in fields:
                if not fields[name](value):
                    return False
            elif callable(value) and not is_ignored(value) and _is_method(kind, name):
                return False
        return True

    return fits


def _is_method(kind: type, name: str) -> bool:
    """Return whether `name` is a method of `kind`, or a special name such as `__deepcopy__`."""
    is_special = name.startswith("__") and name != "__class__"
    member = getattr(kind, name, None)
    return is_special or isroutine(member)


NONE = exactly(type(None))
BOOL = exactly(bool)
INT = exactly(int)
FLOAT = exactly(float)
STR = exactly(str)
BYTES = exactly(bytes)
TUPLE = exactly(tuple)
DICT = exactly(dict)
# Python's or NumPy's integer. A value that was computed from NumPy's integers may still hold them.
INTEGER = either(INT, instance_of(np.integer))
NO_ARGUMENTS = tuple_of()
