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
_PAIRS = each(lambda pair: _SEQUENCE(pair) and len(pair) == 2, list, tuple)
_LATIN_1 = tuple_of(STR, equal_to("latin1", "latin-1"))  # protocol 2 has bytes in this form


def add_python_values(table: Table) -> None:
    _add_numbers_and_texts(table)
    _add_containers(table)
    _add_times(table)
    _add_objects(table)


def _add_numbers_and_texts(table: Table) -> None:
    # A subclass may pickle itself as its plain base, such as `(str, ("text",))`.
    for kind in (bool, int, float, str):
        table.add(kind, Rule(call=tuple_of(optional=(exactly(kind),))))
    table.add(bytes, Rule(call=tuple_of(optional=(BYTES,))))
    table.add(bytearray, Rule(call=either(tuple_of(optional=(BYTES,)), _LATIN_1)))
    table.add(codecs.encode, Rule(call=_LATIN_1))
    table.add(complex, Rule(call=tuple_of(FLOAT, FLOAT), new=tuple_of(FLOAT, FLOAT)))
    # A Decimal keeps its exponent as a number. A Fraction would write out the power of ten.
    table.add(decimal.Decimal, Rule(call=tuple_of(STR)))
    ratio = matching(r"-?\d{1,4300}(/\d{1,4300})?")
    table.add(fractions.Fraction, Rule(call=either(tuple_of(INTEGER, INTEGER), tuple_of(ratio))))


def _pay_for_members(budget: Budget, members: object = ()) -> None:
    budget.spend_on_walk(members)


def _pay_for_keys(budget: Budget, items: dict | list | tuple = ()) -> None:
    keys = items if isinstance(items, dict) else [key for key, _ in items]
    for key in keys:
        budget.spend_on_walk(key)


def _add_containers(table: Table) -> None:
    sequence = tuple_of(optional=(_SEQUENCE,))
    table.add(tuple, Rule(call=sequence))
    table.add(list, Rule(call=sequence))
    table.add(set, Rule(call=sequence, check=_pay_for_members))
    table.add(frozenset, Rule(call=sequence, check=_pay_for_members))
    table.add(range, Rule(call=tuple_of(INT, INT, INT)))
    table.add(slice, Rule(call=tuple_of(anything, anything, anything)))
    no_items_and_maxlen = tuple_of(optional=(tuple_of(), INT))
    table.add(collections.deque, Rule(call=no_items_and_maxlen, takes_items=True))

    mapping = Rule(
        call=tuple_of(optional=(either(DICT, _PAIRS),)), takes_items=True, check=_pay_for_keys
    )
    table.add(dict, mapping)
    ordered = collections.OrderedDict  # a module's state dict has the attribute `_metadata`
    table.add(ordered, dataclasses.replace(mapping, state=attributes_of(ordered)))
    table.add(collections.Counter, Rule(call=tuple_of(DICT), check=_pay_for_keys))
    factory = tuple_of(optional=(either(NONE, callable),))
    table.add(collections.defaultdict, Rule(call=factory, takes_items=True))


def _add_times(table: Table) -> None:
    zone = instance_of(datetime.tzinfo)
    table.add(datetime.date, Rule(call=tuple_of(BYTES)))
    table.add(datetime.time, Rule(call=tuple_of(BYTES, optional=(zone,))))
    table.add(datetime.datetime, Rule(call=tuple_of(BYTES, optional=(zone,))))
    table.add(datetime.timedelta, Rule(call=tuple_of(INT, INT, INT)))
    offset_and_name = tuple_of(exactly(datetime.timedelta), optional=(STR,))
    table.add(datetime.timezone, Rule(call=offset_and_name))


def _add_objects(table: Table) -> None:
    for path in (pathlib.PosixPath, pathlib.PurePosixPath):
        # Python 3.13 has them in a private module.
        names = [f"{module}.{path.__name__}" for module in ("pathlib", "pathlib._local")]
        table.add(path, Rule(call=each(STR, tuple)), *names)

    random_state = tuple_of(equal_to(3), TUPLE, either(NONE, FLOAT))
    table.add(random.Random, Rule(call=NO_ARGUMENTS, state=random_state))
    uuid_state = attributes_of(
        uuid.UUID, int=lambda number: INTEGER(number) and 0 <= number < 1 << 128, is_safe=INT
    )
    table.add(uuid.UUID, Rule(new=NO_ARGUMENTS, state=uuid_state))

    namespace = types.SimpleNamespace
    table.add(namespace, Rule(call=NO_ARGUMENTS, state=attributes_of(namespace)))
    records: list[type] = [argparse.Namespace]
    for value in vars(schedules).values():
        if isinstance(value, type) and dataclasses.is_dataclass(value):
            records.append(value)
    for record in records:
        table.add(record, Rule(new=NO_ARGUMENTS, state=attributes_of(record)))
