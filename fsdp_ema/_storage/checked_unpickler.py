"""An unpickler that carries out only what pickling an allowed value can write.

See [Note: one rule for each name]. The subclasses say which names are allowed.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from inspect import isroutine
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple, NoReturn

from torch import Tensor

from . import limits
from .pickle_rules import Form, Ignored, Rule, UnsafeClass, is_ignored, nothing

# These instructions only make a constant or an empty container, or move values about.
_PLAIN_INSTRUCTIONS = (
    *("PROTO", "FRAME", "STOP", "MARK", "POP", "POP_MARK"),  # a cyclic value needs the last two
    *("BINPUT", "LONG_BINPUT", "MEMOIZE", "BINGET", "LONG_BINGET", "GLOBAL", "STACK_GLOBAL"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET"),
)
# Each of these has a method below. The rest are for protocols 0 and 1, or for outside buffers.
_CHECKED_INSTRUCTIONS = (
    *("REDUCE", "NEWOBJ", "NEWOBJ_EX", "BUILD", "BINPERSID", "BYTEARRAY8"),
    *("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "FROZENSET"),
)
_LONGEST_NAME = 500
# A call may return one of these, but the rest of the process shares it.
_SHARED = (type, FunctionType, ModuleType, Enum)


class _Instructions(dict[int, Callable[[Any], None]]):
    def __missing__(self, code: int) -> NoReturn:
        raise ValueError(f"it has the instruction {code:#04x}, which protocols 2 to 5 never need")


class _Unfinished(NamedTuple):
    """The result of a call. It may get items and then one state, as its rule says."""

    value: object  # held, so that no other object gets its id
    made_by: Rule


@dataclass(eq=False)
class _Unbuilt:
    """Holds the place of a pybind11 object, which is uninitialized memory until it has a state."""

    kind: Any
    memo_index: int


def _name_of(value: object) -> str:
    """Return a short name for a message. A `repr` could have any length."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isroutine(value):
        return f"the function {value.__name__}"
    return f"an object of type {type(value).__name__}"


def _is_pybind11(kind: type) -> bool:
    return any(base.__name__ == "pybind11_object" for base in kind.__mro__)


class CheckedUnpickler(pickle._Unpickler):  # noqa: SLF001
    """Builds on the unpickler that is written in Python, whose instructions can be replaced.

    With `is_bounded`, the limits on an untrusted file hold too. With `ignore_unsafe`, a name that
    is not allowed becomes `Ignored`, and otherwise it raises `UnsafeClass`.
    """

    dispatch: ClassVar[dict[int, Any]]
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: io.BytesIO, *, is_bounded: bool, ignore_unsafe: bool) -> None:
        super().__init__(file)
        self.budget: limits.Budget = limits.NoBudget()
        if is_bounded:
            data = file.getvalue()
            limits.check_pickle(data)
            self.budget = limits.Budget(len(data))
        self._nesting = limits.Nesting() if is_bounded else None
        self._ignore_unsafe = ignore_unsafe
        self._unfinished: dict[int, _Unfinished] = {}
        self._unbuilt = 0

    def find_allowed(self, module: str, name: str) -> object | None:
        raise NotImplementedError

    def rule_for(self, function: object) -> Rule | None:
        raise NotImplementedError

    def stored_value(self, identifier: object) -> object:
        """Return a value that is kept outside the pickle."""
        raise ValueError("it refers to a value outside itself")

    def load(self) -> Any:
        value = super().load()
        if self._unbuilt:
            raise ValueError("it leaves an object without its state")
        return value

    def find_class(self, module: str, name: str) -> object:
        if len(module) + len(name) > _LONGEST_NAME:
            raise ValueError(f"it has a name of over {_LONGEST_NAME} characters")
        found = self.find_allowed(module, name)
        if found is None:
            self.not_allowed(f"{module}.{name}")
            return Ignored
        return found

    def not_allowed(self, name: str) -> None:
        if not self._ignore_unsafe:
            raise UnsafeClass(name)

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.new(self.stack[-1], arguments, {})

    def load_newobj_ex(self) -> None:
        keywords, arguments = self.stack.pop(), self.stack.pop()
        self.stack[-1] = self.new(self.stack[-1], arguments, keywords)

    def load_build(self) -> None:
        state = self.stack.pop()
        self.stack[-1] = self.with_state(self.stack[-1], state)

    def load_binpersid(self) -> None:
        self.stack[-1] = self.stored_value(self.stack[-1])

    def load_bytearray8(self) -> None:
        claimed = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(claimed)))  # the base class allocates all of it first

    def load_append(self) -> None:
        self.append_items([self.stack.pop()])

    def load_appends(self) -> None:
        self.append_items(self.pop_mark())

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self.set_items([key, value])

    def load_setitems(self) -> None:
        self.set_items(self.pop_mark())

    def load_additems(self) -> None:
        self.add_items(self.pop_mark())

    def load_frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(set())
        self.add_items(items)
        self.stack[-1] = frozenset(self.stack[-1])

    def call(self, function: Any, arguments: Any) -> object:
        rule = self._checked_call(function, arguments)
        if rule is None:
            return Ignored()
        value = function(*arguments)
        if self._nesting:
            self._nesting.add(value, arguments)
        return self._made(value, rule)

    def _checked_call(self, function: object, arguments: Any) -> Rule | None:
        """Return the rule of a call that may be made, or None if its result is to be `Ignored`."""
        if is_ignored(function):
            return None
        rule = self._rule(function)
        if not self._fits(rule.call, arguments, "call", function):
            return None
        if rule.refused_class and (name := rule.refused_class(*arguments)):
            self.not_allowed(name)
            return None
        if rule.check:
            rule.check(self.budget, *arguments)
        if rule.inner_call and not self._checked_call(*rule.inner_call(*arguments)):
            return None
        return rule

    def new(self, kind: Any, arguments: Any, keywords: Any) -> object:
        if is_ignored(kind):
            return Ignored()
        rule = self._rule(kind)
        if not self._fits(rule.new, arguments, "create", kind):
            return Ignored()
        takes_keywords = hasattr(kind, "__getnewargs_ex__")
        if type(keywords) is not dict or (keywords and not takes_keywords):
            raise ValueError(f"it would create {_name_of(kind)} with keywords")
        if rule.check:
            rule.check(self.budget, *arguments, *keywords.items())
        if _is_pybind11(kind):
            self._unbuilt += 1
            return self._made(_Unbuilt(kind, len(self.memo)), Rule(state=rule.state))
        return self._made(kind.__new__(kind, *arguments, **keywords), rule)

    def _rule(self, function: object) -> Rule:
        rule = self.rule_for(function)
        if rule is None:
            raise ValueError(f"it would call {_name_of(function)}, which no saved value does")
        return rule

    def _fits(self, form: Form, given: object, verb: str, subject: object) -> bool:
        """Raise unless `given` has its form. Return False if the cause is an `Ignored` in it."""
        self.budget.spend_on_copy(given)
        if form(given):
            return True
        if type(given) is tuple and any(map(is_ignored, given)):
            return False
        raise ValueError(f"it would {verb} {_name_of(subject)} in a way that no saved value does")

    def _made(self, value: object, rule: Rule) -> object:
        is_finished = rule.state is nothing and not rule.takes_items
        if not is_finished and not isinstance(value, _SHARED):
            self._unfinished[id(value)] = _Unfinished(value, rule)
        return value

    def with_state(self, target: Any, state: Any) -> object:
        if is_ignored(target):
            return target
        unfinished = self._unfinished.pop(id(target), None)
        if unfinished is None:
            raise ValueError(f"it would change {_name_of(target)}, which takes no state here")
        rule = unfinished.made_by
        if not self._fits(rule.state, state, "restore", target):
            return Ignored()
        if type(target) is _Unbuilt:
            target = self._allocate(target)
        (rule.set_state or _set_state)(target, state)
        return target

    def _allocate(self, unbuilt: _Unbuilt) -> object:
        value = unbuilt.kind.__new__(unbuilt.kind)
        if self.memo.get(unbuilt.memo_index) is unbuilt:
            self.memo[unbuilt.memo_index] = value
        self._unbuilt -= 1
        return value

    def append_items(self, items: list[Any]) -> None:
        if not self._may_fill(list, items):
            return
        target = self.stack[-1]
        if hasattr(type(target), "extend"):
            target.extend(items)
        else:
            for item in items:
                target.append(item)

    def set_items(self, keys_and_values: list[Any]) -> None:
        if not self._may_fill(dict, keys_and_values):
            return
        target = self.stack[-1]
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            self.budget.spend_on_walk(key)
            target[key] = value

    def add_items(self, items: list[Any]) -> None:
        if not self._may_fill(set, items):
            return
        for item in items:
            self.budget.spend_on_walk(item)
            self.stack[-1].add(item)

    def _may_fill(self, plain_kind: type, items: list[Any]) -> bool:
        """Raise unless the top of the stack takes `items`. Return False if it is `Ignored`."""
        target = self.stack[-1]
        if type(target) is plain_kind:
            return True
        if is_ignored(target):
            return False
        unfinished = self._unfinished.get(id(target))
        if not unfinished or not unfinished.made_by.takes_items or isinstance(target, Tensor):
            raise ValueError(f"it would put items into {_name_of(target)}")
        if self._nesting:
            self._nesting.add(target, items)
        return True


def _set_state(target: Any, state: Any) -> None:
    """Give an object its state as the pickle protocol defines it."""
    if hasattr(type(target), "__setstate__"):
        type(target).__setstate__(target, state)
        return
    has_slots = isinstance(state, tuple) and len(state) == 2
    attributes, slots = state if has_slots else (state, None)
    for part in (attributes, slots):
        if not (part is None or isinstance(part, Mapping)):
            raise ValueError(f"it gives {_name_of(target)} a state that is no dict")
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)


def _instructions() -> _Instructions:
    found = _Instructions()
    for name in _PLAIN_INSTRUCTIONS:
        code = getattr(pickle, name)[0]
        found[code] = pickle._Unpickler.dispatch[code]  # noqa: SLF001
    for name in _CHECKED_INSTRUCTIONS:
        found[getattr(pickle, name)[0]] = getattr(CheckedUnpickler, f"load_{name.lower()}")
    return found


CheckedUnpickler.dispatch = _instructions()
