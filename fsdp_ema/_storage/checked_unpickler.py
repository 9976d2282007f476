"""An unpickler that carries out only what pickling an allowed value can write.

See [Note: one rule for each name]. The subclasses say which names are allowed.

A pickle is a list of instructions for a stack machine. Each instruction that calls or changes an
object has a `load_*` method here. That method takes the operands off the stack, and passes them to
a method that checks the rule first: `call`, `new`, `with_state`, `append_items`, `set_items` or
`add_items`.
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
# Each of these instructions has a `load_*` method below. An instruction that is in neither list is
# refused. Those are for protocols 0 and 1, or for buffers outside the pickle.
_CHECKED_INSTRUCTIONS = (
    *("REDUCE", "NEWOBJ", "NEWOBJ_EX", "BUILD", "BINPERSID", "BYTEARRAY8"),
    *("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "FROZENSET"),
)
_MAX_NAME_LENGTH = 500
# A call may return a value of one of these types, but the rest of the process shares that value.
# So a pickle may never give it items or a state.
_SHARED_TYPES = (type, FunctionType, ModuleType, Enum)


class _DispatchTable(dict[int, Callable[[Any], None]]):
    """The method for each allowed instruction, by its opcode. Any other opcode raises."""

    def __missing__(self, code: int) -> NoReturn:
        raise ValueError(f"it has the instruction {code:#04x}, which protocols 2 to 5 never need")


class _Unfinished(NamedTuple):
    """An object that the pickle has made, and may still give items and then one state."""

    value: object  # kept alive, so that no other object gets its id
    made_by: Rule  # the rule of the call that made the object


@dataclass(eq=False)
class _Unbuilt:
    """A placeholder for a pybind11 object that has not got its state yet.

    Such an object is uninitialized memory until it has a state, so the pickle must not reach it
    earlier. The real object is allocated only when its state arrives.
    """

    kind: Any  # the object's class
    memo_index: int  # where the pickle is expected to store the placeholder in its memo


def _name_of(value: object) -> str:
    """Return a short description of `value` for a message. A `repr` could have any length."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isroutine(value):
        return f"the function {value.__name__}"
    return f"an object of type {type(value).__name__}"


def _is_pybind11(kind: type) -> bool:
    return any(base.__name__ == "pybind11_object" for base in kind.__mro__)


class CheckedUnpickler(pickle._Unpickler):  # noqa: SLF001
    """An unpickler that checks each call, each filling and each state against a `Rule`.

    The base class is the standard library's pure Python unpickler, because its instructions can be
    replaced. A subclass implements `find_allowed` and `rule_for`.

    Args:
        file: The pickle.
        is_bounded: Also hold the pickle to the limits on an untrusted file, in `limits.py`.
        ignore_unsafe: Turn a name that is not allowed into `Ignored`. Otherwise such a name raises
            `UnsafeClass`.
    """

    # These members belong to the base class, whose type stubs lack them or have other types.
    dispatch: ClassVar[dict[int, Any]]
    stack: list[Any]
    memo: dict[int, object]  # the values that the pickle can refer back to, by index
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[object]]  # pops and returns all items above the last mark

    def __init__(self, file: io.BytesIO, *, is_bounded: bool, ignore_unsafe: bool) -> None:
        super().__init__(file)
        self.budget: limits.Budget = limits.NoBudget()
        self._nesting: limits.Nesting | None = None
        if is_bounded:
            data = file.getvalue()
            limits.check_pickle(data)
            self.budget = limits.Budget(len(data))
            self._nesting = limits.Nesting()
        self._ignore_unsafe = ignore_unsafe
        # The objects that the pickle may still change, by id. Apart from these, it may only fill
        # plain lists, dicts and sets.
        self._unfinished: dict[int, _Unfinished] = {}
        self._num_unbuilt = 0

    def find_allowed(self, module: str, name: str) -> object | None:
        """Return the value that a pickled name stands for, or None if the name is not allowed."""
        raise NotImplementedError

    def rule_for(self, function: object) -> Rule | None:
        """Return the rule of a class or function, or None if it has no rule."""
        raise NotImplementedError

    def stored_value(self, identifier: object) -> object:
        """Return a value that is kept outside the pickle. By default there are no such values."""
        raise ValueError("it refers to a value outside itself")

    def load(self) -> object:
        """Run the pickle and return its value. Raise if an `_Unbuilt` never got its state."""
        value = super().load()
        if self._num_unbuilt:
            raise ValueError("it leaves an object without its state")
        return value

    def find_class(self, module: str, name: str) -> object:
        """Return the value of an allowed name. For any other name, raise or return `Ignored`."""
        if len(module) + len(name) > _MAX_NAME_LENGTH:
            raise ValueError(f"it has a name of over {_MAX_NAME_LENGTH} characters")
        found = self.find_allowed(module, name)
        if found is None:
            self.refuse_name(f"{module}.{name}")
            return Ignored
        return found

    def refuse_name(self, name: str) -> None:
        """Raise `UnsafeClass` for a name that is not allowed, unless such names are ignored."""
        if not self._ignore_unsafe:
            raise UnsafeClass(name)

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.new(self.stack[-1], arguments, {})

    def load_newobj_ex(self) -> None:
        keywords = self.stack.pop()
        arguments = self.stack.pop()
        self.stack[-1] = self.new(self.stack[-1], arguments, keywords)

    def load_build(self) -> None:
        state = self.stack.pop()
        self.stack[-1] = self.with_state(self.stack[-1], state)

    def load_binpersid(self) -> None:
        self.stack[-1] = self.stored_value(self.stack[-1])

    def load_bytearray8(self) -> None:
        """Read a bytearray. The base class would allocate the claimed length before reading."""
        claimed_length = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(claimed_length)))

    def load_append(self) -> None:
        self.append_items([self.stack.pop()])

    def load_appends(self) -> None:
        self.append_items(self.pop_mark())

    def load_setitem(self) -> None:
        value = self.stack.pop()
        key = self.stack.pop()
        self.set_items([key, value])

    def load_setitems(self) -> None:
        self.set_items(self.pop_mark())

    def load_additems(self) -> None:
        self.add_items(self.pop_mark())

    def load_frozenset(self) -> None:
        """Build a frozenset by way of a set, so that `add_items` pays for hashing the items."""
        items = self.pop_mark()
        self.stack.append(set())
        self.add_items(items)
        self.stack[-1] = frozenset(self.stack[-1])

    def call(self, function: Any, arguments: Any) -> object:
        """Return `function(*arguments)` if the rule allows that call, or else raise.

        Return an `Ignored` instead if the call needs something that is ignored.
        """
        rule = self._check_call(function, arguments)
        if rule is None:
            return Ignored()
        value = function(*arguments)
        if self._nesting is not None:
            self._nesting.add(value, arguments)
        return self._track_unfinished(value, rule)

    def _check_call(self, function: object, arguments: Any) -> Rule | None:
        """Pay for a call and return its rule. Raise if the rule forbids the call.

        Return None if the call is to be skipped, so that its result is `Ignored`.
        """
        if is_ignored(function):
            return None
        rule = self._require_rule(function)
        if not self._check_form(rule.call, arguments, "call", function):
            return None
        if rule.refused_class:
            refused_name = rule.refused_class(*arguments)
            if refused_name:
                self.refuse_name(refused_name)
                return None
        if rule.check:
            rule.check(self.budget, *arguments)
        if rule.inner_call:
            inner_function, inner_arguments = rule.inner_call(*arguments)
            if self._check_call(inner_function, inner_arguments) is None:
                return None
        return rule

    def new(self, kind: Any, arguments: Any, keywords: object) -> object:
        """Return a new instance from `kind.__new__` if the rule allows that, or else raise.

        Return an `Ignored` instead if the instance needs something that is ignored.
        """
        if is_ignored(kind):
            return Ignored()
        rule = self._require_rule(kind)
        if not self._check_form(rule.new, arguments, "create", kind):
            return Ignored()
        takes_keywords = hasattr(kind, "__getnewargs_ex__")
        if type(keywords) is not dict or (keywords and not takes_keywords):
            raise ValueError(f"it would create {_name_of(kind)} with keywords")
        if rule.check:
            rule.check(self.budget, *arguments, *keywords.items())
        if _is_pybind11(kind):
            self._num_unbuilt += 1
            placeholder = _Unbuilt(kind, memo_index=len(self.memo))
            # The placeholder may get the object's state, but no items.
            return self._track_unfinished(placeholder, Rule(state=rule.state))
        value = kind.__new__(kind, *arguments, **keywords)
        return self._track_unfinished(value, rule)

    def _require_rule(self, function: object) -> Rule:
        """Return the rule of a class or function. Raise if it has no rule."""
        rule = self.rule_for(function)
        if rule is None:
            raise ValueError(f"it would call {_name_of(function)}, which no saved value does")
        return rule

    def _check_form(self, form: Form, given: object, verb: str, subject: object) -> bool:
        """Pay for a copy of the `given` arguments or state, and return True if they have `form`.

        A mismatch raises `ValueError`, whose message says that the pickle would `verb` the
        `subject`. But if `given` is a tuple with an `Ignored` in it, the placeholder may be what
        does not match. Then the result is False, and the caller skips the step.
        """
        self.budget.spend_on_copy(given)
        if form(given):
            return True
        if type(given) is tuple and any(map(is_ignored, given)):
            return False
        raise ValueError(f"it would {verb} {_name_of(subject)} in a way that no saved value does")

    def _track_unfinished(self, value: object, rule: Rule) -> object:
        """Record `value` as unfinished if its rule lets it get items or a state, and return it."""
        may_change = rule.state is not nothing or rule.takes_items
        if may_change and not isinstance(value, _SHARED_TYPES):
            self._unfinished[id(value)] = _Unfinished(value, rule)
        return value

    def with_state(self, target: object, state: object) -> object:
        """Give an unfinished object its state, which finishes it, and return the object.

        The result is another object if `target` is an `_Unbuilt`, and an `Ignored` if the state
        needs something that is ignored.
        """
        if is_ignored(target):
            return target
        unfinished = self._unfinished.pop(id(target), None)
        if unfinished is None:
            raise ValueError(f"it would change {_name_of(target)}, which takes no state here")
        rule = unfinished.made_by
        if not self._check_form(rule.state, state, "restore", target):
            return Ignored()
        if type(target) is _Unbuilt:
            target = self._allocate(target)
        if rule.set_state:
            rule.set_state(target, state)
        else:
            _set_state(target, state)
        return target

    def _allocate(self, unbuilt: _Unbuilt) -> object:
        """Allocate the object for a placeholder, and replace the placeholder in the memo."""
        value = unbuilt.kind.__new__(unbuilt.kind)
        if self.memo.get(unbuilt.memo_index) is unbuilt:
            self.memo[unbuilt.memo_index] = value
        self._num_unbuilt -= 1
        return value

    def append_items(self, items: list[object]) -> None:
        """Append `items` to the list, or the list-like object, on top of the stack."""
        if not self._check_fill(list, items):
            return
        target = self.stack[-1]
        if hasattr(type(target), "extend"):
            target.extend(items)
        else:
            for item in items:
                target.append(item)

    def set_items(self, keys_and_values: list[object]) -> None:
        """Set items in the mapping on top of the stack. Keys and values alternate in the list."""
        if not self._check_fill(dict, keys_and_values):
            return
        target = self.stack[-1]
        keys = keys_and_values[::2]
        values = keys_and_values[1::2]
        for key, value in zip(keys, values, strict=True):
            self.budget.spend_on_walk(key)  # the key will be hashed
            target[key] = value

    def add_items(self, items: list[object]) -> None:
        """Add `items` to the set on top of the stack."""
        if not self._check_fill(set, items):
            return
        for item in items:
            self.budget.spend_on_walk(item)  # the item will be hashed
            self.stack[-1].add(item)

    def _check_fill(self, plain_kind: type, items: list[object]) -> bool:
        """Return True if the object on top of the stack may get `items`, or else raise.

        That object must be a `plain_kind`, or unfinished with a rule that lets it take items. A
        tensor never takes items. Return False if the object is `Ignored`.
        """
        target = self.stack[-1]
        if type(target) is plain_kind:
            return True
        if is_ignored(target):
            return False
        unfinished = self._unfinished.get(id(target))
        takes_items = unfinished is not None and unfinished.made_by.takes_items
        if not takes_items or isinstance(target, Tensor):
            raise ValueError(f"it would put items into {_name_of(target)}")
        if self._nesting is not None:
            self._nesting.add(target, items)
        return True


def _set_state(target: Any, state: object) -> None:
    """Give an object its state as the pickle protocol defines it.

    If the class has no `__setstate__`, the state is a dict of attributes, or a pair of such a dict
    and a dict of the values of slots. Either dict may be None.
    """
    if hasattr(type(target), "__setstate__"):
        type(target).__setstate__(target, state)
        return
    if isinstance(state, tuple) and len(state) == 2:
        attributes, slots = state
    else:
        attributes = state
        slots = None
    for part in (attributes, slots):
        if not (part is None or isinstance(part, Mapping)):
            raise ValueError(f"it gives {_name_of(target)} a state that is no dict")
    if attributes:
        vars(target).update(attributes)
    if slots:
        for name, value in slots.items():
            setattr(target, name, value)


def _build_dispatch_table() -> _DispatchTable:
    """Map each plain instruction to the base class's method, and each checked one to ours."""
    table = _DispatchTable()
    for name in _PLAIN_INSTRUCTIONS:
        opcode = getattr(pickle, name)[0]
        table[opcode] = pickle._Unpickler.dispatch[opcode]  # noqa: SLF001
    for name in _CHECKED_INSTRUCTIONS:
        opcode = getattr(pickle, name)[0]
        table[opcode] = getattr(CheckedUnpickler, f"load_{name.lower()}")
    return table


CheckedUnpickler.dispatch = _build_dispatch_table()
