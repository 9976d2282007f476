"""The standard library's types that a stored value may hold, and our own schedules.

See [Note: one rule for each name]. The forms are those of Python 3.10 and later.
"""

import argparse
import codecs
import collections
import dataclasses
import datetime
import decimal
import fractions
import pathlib
import random
import types
import uuid
from typing import Any

from .. import schedules
from .limits import Budget
from .pickle_rules import (
    BYTES,
    DICT,
    FLOAT,
    INT,
    INTEGER,
    NO_ARGUMENTS,
    NONE,
    STR,
    TUPLE,
    Rule,
    Table,
    anything,
    attributes_of,
    each,
    either,
    equal_to,
    exactly,
    instance_of,
    matching,
    tuple_of,
)

_SEQUENCE = exactly(list, tuple)
# Protocol 2 has no instruction for bytes, and writes them as a call with these two arguments.
_LATIN_1_TEXT = tuple_of(STR, equal_to("latin1", "latin-1"))


def add_python_values(table: Table) -> None:
    """Add the standard library's allowed types, and our schedules, to `table`."""
    _add_numbers_and_texts(table)
    _add_sequences_and_sets(table)
    _add_mappings(table)
    _add_times(table)
    _add_objects(table)
    _add_attribute_holders(table)


def _add_numbers_and_texts(table: Table) -> None:
    """Allow the types of numbers, strings and bytes."""
    # A subclass may pickle itself as a call of its plain base, such as `str("text")`.
    for kind in (bool, int, float, str):
        table.add(kind, Rule(call=tuple_of(optional=(exactly(kind),))))

    optional_bytes = tuple_of(optional=(BYTES,))
    table.add(bytes, Rule(call=optional_bytes))
    table.add(bytearray, Rule(call=either(optional_bytes, _LATIN_1_TEXT)))
    table.add(codecs.encode, Rule(call=_LATIN_1_TEXT))

    real_and_imaginary = tuple_of(FLOAT, FLOAT)
    table.add(complex, Rule(call=real_and_imaginary, new=real_and_imaginary))
    # A Decimal may get any text, because it keeps an exponent as a number. A Fraction would write
    # out the power of ten, so its text may have no exponent.
    table.add(decimal.Decimal, Rule(call=tuple_of(STR)))
    ratio_as_text = tuple_of(matching(r"-?\d{1,4300}(/\d{1,4300})?"))
    ratio_as_integers = tuple_of(INTEGER, INTEGER)
    table.add(fractions.Fraction, Rule(call=either(ratio_as_integers, ratio_as_text)))


def _add_sequences_and_sets(table: Table) -> None:
    """Allow tuples, lists, sets, ranges, slices and deques."""
    optional_items = tuple_of(optional=(_SEQUENCE,))
    table.add(tuple, Rule(call=optional_items))
    table.add(list, Rule(call=optional_items))
    table.add(set, Rule(call=optional_items, check=_pay_for_members))
    table.add(frozenset, Rule(call=optional_items, check=_pay_for_members))
    table.add(range, Rule(call=tuple_of(INT, INT, INT)))
    table.add(slice, Rule(call=tuple_of(anything, anything, anything)))
    # A deque is pickled as `deque()` or `deque((), maxlen)`, and gets its items afterwards.
    empty_with_maxlen = tuple_of(optional=(tuple_of(), INT))
    table.add(collections.deque, Rule(call=empty_with_maxlen, takes_items=True))


def _pay_for_members(budget: Budget, members: object = ()) -> None:
    """Pay for hashing the members of a new set."""
    budget.spend_on_walk(members)


def _add_mappings(table: Table) -> None:
    """Allow `dict` and its subclasses in `collections`."""
    dict_or_pairs = either(DICT, each(_is_pair, list, tuple))
    dict_rule = Rule(
        call=tuple_of(optional=(dict_or_pairs,)), takes_items=True, check=_pay_for_keys
    )
    table.add(dict, dict_rule)
    # An OrderedDict may also have attributes, since a module's state dict has `_metadata`.
    ordered_rule = dataclasses.replace(dict_rule, state=attributes_of(collections.OrderedDict))
    table.add(collections.OrderedDict, ordered_rule)
    table.add(collections.Counter, Rule(call=tuple_of(DICT), check=_pay_for_keys))
    optional_factory = tuple_of(optional=(either(NONE, callable),))
    table.add(collections.defaultdict, Rule(call=optional_factory, takes_items=True))


def _is_pair(value: Any) -> bool:
    return _SEQUENCE(value) and len(value) == 2


def _pay_for_keys(budget: Budget, items: dict | list | tuple = ()) -> None:
    """Pay for hashing the keys of a new mapping, whose `items` are a dict or a list of pairs."""
    keys = items if isinstance(items, dict) else [key for key, _ in items]
    for key in keys:
        budget.spend_on_walk(key)


def _add_times(table: Table) -> None:
    """Allow the types of `datetime`. A date or a time is pickled with its fields in bytes."""
    fields_and_zone = tuple_of(BYTES, optional=(instance_of(datetime.tzinfo),))
    table.add(datetime.date, Rule(call=tuple_of(BYTES)))
    table.add(datetime.time, Rule(call=fields_and_zone))
    table.add(datetime.datetime, Rule(call=fields_and_zone))
    table.add(datetime.timedelta, Rule(call=tuple_of(INT, INT, INT)))
    offset_and_name = tuple_of(exactly(datetime.timedelta), optional=(STR,))
    table.add(datetime.timezone, Rule(call=offset_and_name))


def _add_objects(table: Table) -> None:
    """Allow paths, Python's random generator and UUIDs."""
    for path_class in (pathlib.PosixPath, pathlib.PurePosixPath):
        # Python 3.13 defines the path classes in a private module.
        names = [f"{module}.{path_class.__name__}" for module in ("pathlib", "pathlib._local")]
        table.add(path_class, Rule(call=each(STR, tuple)), *names)

    # The state has a version, the generator's words, and the next value of `gauss` if it has one.
    random_state = tuple_of(equal_to(3), TUPLE, either(NONE, FLOAT))
    table.add(random.Random, Rule(call=NO_ARGUMENTS, state=random_state))

    uuid_state = attributes_of(uuid.UUID, int=_is_uuid_number, is_safe=INT)
    table.add(uuid.UUID, Rule(new=NO_ARGUMENTS, state=uuid_state))


def _is_uuid_number(number: Any) -> bool:
    return INTEGER(number) and 0 <= number < 1 << 128


def _add_attribute_holders(table: Table) -> None:
    """Allow the classes whose state is only attributes: two namespaces, and our schedules."""
    namespace_state = attributes_of(types.SimpleNamespace)
    table.add(types.SimpleNamespace, Rule(call=NO_ARGUMENTS, state=namespace_state))

    holder_classes: list[type] = [argparse.Namespace]
    for value in vars(schedules).values():
        if isinstance(value, type) and dataclasses.is_dataclass(value):
            holder_classes.append(value)
    for kind in holder_classes:
        table.add(kind, Rule(new=NO_ARGUMENTS, state=attributes_of(kind)))
