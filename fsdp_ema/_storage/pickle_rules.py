"""The terms in which the `allowed_*.py` tables say what a pickle may do with a class or function.

[Note: one rule for each name]
A pickle makes an object in up to four steps: it calls a function or a class (or only the class's
`__new__`), adds items to the result, sets keys in it, and gives it a state. An allowed name is not
harmless with any arguments: `bytes(10**10)` takes ten gigabytes. So each name has a `Rule`, which
holds the forms of the arguments and of the state that pickling a real value writes. A form is a
predicate. A pickle that departs from it is refused before the call.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isroutine
from typing import Any

import numpy as np

from ..errors import EMAError

Form = Callable[[Any], bool]
_MOST_DIMENSIONS = 64


class UnsafeClass(EMAError):
    """A stored value needs a class or a function that is not allowed. That is no damage."""


class Ignored:
    """Stands in for an object that is not needed. It takes anything, and keeps nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


def is_ignored(value: object) -> bool:
    return value is Ignored or type(value) is Ignored


def anything(value: object) -> bool:
    return True


def nothing(value: object) -> bool:
    return False


@dataclass(frozen=True)
class Rule:
    """What a pickle may do with one class or function. By default it may only refer to it."""

    call: Form = nothing  # the tuple of arguments of a call
    new: Form = nothing  # the tuple of arguments of `__new__`
    state: Form = nothing  # the state of the result
    takes_items: bool = False  # the result may be filled, as a list, a set or a dict is
    # Gets a `Budget` and the arguments, once they have their form. It pays for any work beyond a
    # shallow copy of them, and raises `ValueError` if they contradict each other.
    check: Callable[..., None] | None = None
    # Gets the arguments, and returns the name of a class that they need and that is not allowed.
    refused_class: Callable[..., str | None] | None = None
    # Gets the arguments, and returns the function and the arguments that this call hands on to.
    inner_call: Callable[..., tuple[object, tuple]] | None = None
    # Gets the result and its state, in place of `__setstate__`.
    set_state: Callable[[Any, Any], None] | None = None


class Table:
    """Allowed values by their full names, with the rules of those that can be called."""

    def __init__(self) -> None:
        self.values: dict[str, object] = {}
        self.rules: dict[int, Rule] = {}  # by the value's id

    def add(self, value: Any, rule: Rule, *names: str) -> None:
        """Allow `value` under `names`, or else under its own name."""
        for name in names or [f"{value.__module__}.{value.__name__}"]:
            self.values[name] = value
        self.rules[id(value)] = rule


def exactly(*kinds: type) -> Form:
    """The form of a value whose type is one of `kinds`, and not a subclass."""
    return lambda value: type(value) in kinds


def instance_of(kind: type) -> Form:
    return lambda value: isinstance(value, kind)


def equal_to(*constants: object) -> Form:
    # The types are compared first, because `==` on a tensor computes something.
    return lambda value: any(type(value) is type(c) and value == c for c in constants)


def matching(pattern: str) -> Form:
    compiled = re.compile(pattern, re.ASCII)
    return lambda value: type(value) is str and compiled.fullmatch(value) is not None


def either(*forms: Form) -> Form:
    def fits(value: object) -> bool:
        for form in forms:  # noqa: SIM110 (a loop takes half the time of `any`)
            if form(value):
                return True
        return False

    return fits


def tuple_of(*required: Form, optional: tuple[Form, ...] = ()) -> Form:
    """The form of a tuple with one item for each form. The last, `optional` ones may be missing."""
    forms = required + optional

    def fits(value: Any) -> bool:
        if type(value) is not tuple or not len(required) <= len(value) <= len(forms):
            return False
        for form, item in zip(forms, value, strict=False):  # noqa: SIM110
            if not form(item):
                return False
        return True

    return fits


def each(form: Form, *kinds: type) -> Form:
    """The form of a container, of one of the types `kinds`, whose items all have one form."""
    return lambda value: type(value) in kinds and all(map(form, value))


def count(value: object) -> bool:
    """The form of a size, an offset or a stride."""
    return type(value) is int and 0 <= value < 1 << 63


def shape_in(*kinds: type) -> Form:
    """The form of a shape of limited length, in a container of one of the types `kinds`."""

    def fits(value: Any) -> bool:
        return type(value) in kinds and len(value) <= _MOST_DIMENSIONS and all(map(count, value))

    return fits


def attributes_of(kind: type, **fields: Form) -> Form:
    """The form of the `__dict__` of a `kind`. The named `fields` have forms of their own.

    No attribute may replace a method. Its callers would then call, unchecked, what the file chose.
    """

    def fits(state: Any) -> bool:
        if type(state) is not dict:
            return False
        for name, value in state.items():
            if is_ignored(name):  # such as a member of a text enum that is not allowed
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
    is_special = name.startswith("__") and name != "__class__"  # such as `__deepcopy__`
    member = getattr(kind, name, None)
    return is_special or isroutine(member)


NONE, BOOL, INT, FLOAT = exactly(type(None)), exactly(bool), exactly(int), exactly(float)
STR, BYTES, TUPLE, DICT = exactly(str), exactly(bytes), exactly(tuple), exactly(dict)
# A value that was computed from NumPy's integers may keep them.
INTEGER = either(INT, instance_of(np.integer))
NO_ARGUMENTS = tuple_of()
