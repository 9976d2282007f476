"""NumPy's plain arrays, scalars and random generators, as NumPy 1 and 2 pickle them.

See [Note: one rule for each name]. A pickle rebuilds these values by calling private functions of
NumPy, which differ between the two versions. The table maps the names of most of those functions to
replacements in this file, so either version of NumPy reads what the other wrote.
"""

import math
from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

from . import torch_internals
from .limits import Budget
from .pickle_rules import (
    BOOL,
    BYTES,
    DICT,
    INT,
    NONE,
    Rule,
    Table,
    anything,
    count,
    either,
    equal_to,
    exactly,
    instance_of,
    matching,
    shape_in,
    tuple_of,
)

_DTYPE = instance_of(np.dtype)
_SHAPE = shape_in(tuple)
# The allowed bit generators, each with its module in `numpy.random`.
_BIT_GENERATOR_MODULES = {
    "MT19937": "_mt19937",
    "PCG64": "_pcg64",
    "PCG64DXSM": "_pcg64",
    "Philox": "_philox",
    "SFC64": "_sfc64",
}


def add_numpy_values(table: Table) -> None:
    """Add NumPy's allowed classes, and the functions that rebuild its values, to `table`."""
    _add_dtypes(table)
    _add_arrays_and_scalars(table)
    _add_bit_generators(table)
    _add_generators(table)
    _add_seed_sequences(table)


def _add_dtypes(table: Table) -> None:
    """Allow dtypes, which are pickled as a call such as `dtype("f4", False, True)` and a state."""
    type_code = matching(r"[biufcmMSUOV]\d{1,10}")
    not_aligned = equal_to(False, 0)
    # The call must ask for a copy. Otherwise the state would change NumPy's own dtype object.
    copied = equal_to(True, 1)
    rule = Rule(
        call=tuple_of(type_code, not_aligned, copied),
        state=_DTYPE_STATE,
        refused_class=_refused_dtype,
        set_state=_set_dtype,
    )
    table.add(np.dtype, rule)


def _refused_dtype(code: str, *_: object) -> str | None:
    """Return the dtype class that the type `code` needs, unless the user has allowed that class.

    An array of objects ("O") holds addresses. A *record*, which is an item of a structured dtype
    ("V"), can hold objects. So the user has to allow these two kinds with `add_safe_globals`. For
    objects, allowing `numpy.dtype` is enough.
    """
    added = torch_internals.added_globals()
    if code.startswith("O") and "numpy.dtype" not in added:
        name = "numpy.dtypes.ObjectDType"
    elif code.startswith("V"):
        name = "numpy.dtypes.VoidDType"
    else:
        return None
    return None if name in added else name


def _is_unit_multiple(value: Any) -> bool:
    """Return whether `value` can be the multiple in a unit of time, as 10 is in `M8[10s]`."""
    return count(value) and 0 < value < 1 << 31


_TIME_UNIT = tuple_of(BYTES, _is_unit_multiple, equal_to(1), equal_to(1))
# A dtype's metadata is a dict. A dtype for times has a pair instead: its metadata, and its unit.
_DTYPE_METADATA = either(DICT, tuple_of(either(NONE, DICT), _TIME_UNIT))
_DTYPE_STATE = tuple_of(
    equal_to(3, 4),  # 0: the version
    matching("[<>|=]"),  # 1: the byte order
    anything,  # 2: a record's subarray
    anything,  # 3: a record's names
    anything,  # 4: a record's fields
    INT,  # 5: the size of an item
    INT,  # 6: the alignment
    INT,  # 7: the flags
    optional=(_DTYPE_METADATA,),  # 8
)


def _set_dtype(dtype: Any, state: tuple) -> None:
    """Give a new dtype its state, which must agree with the type code that the dtype was made from.

    `_DTYPE_STATE` numbers the parts of the state. The state of a record is not checked.
    """
    if dtype.kind != "V":
        has_record_parts = any(part is not None for part in state[2:5])
        # The size, alignment and flags must be those that NumPy gave this dtype. Forged flags
        # could claim that the dtype holds objects, and a forged size that an item is larger.
        _, _, true_state = dtype.__reduce__()
        if has_record_parts or state[5:8] != true_state[5:8]:
            raise ValueError("it has a forged dtype")
        has_unit = len(state) == 9 and isinstance(state[8], tuple)
        needs_unit = dtype.kind in "mM"  # timedelta64 and datetime64
        if has_unit != needs_unit:
            raise ValueError("it has a dtype with a wrong unit of time")
    dtype.__setstate__(state)


def _add_arrays_and_scalars(table: Table) -> None:
    """Allow arrays and scalars. NumPy 2 has renamed the package `numpy.core` to `numpy._core`."""
    # A pickle may name `ndarray`, but never call it: the call would take any bytes for addresses.
    table.add(np.ndarray, Rule())
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")

    # An array is pickled as the call `_reconstruct(ndarray, (0,), b"b")`, and a state.
    array_call = tuple_of(_is_array_class, tuple_of(equal_to(0)), equal_to(b"b"))
    array_rule = Rule(call=array_call, state=_is_array_state, set_state=_set_array)
    array_names = [f"{module}._reconstruct" for module in modules]
    table.add(_empty_array, array_rule, *array_names)

    # A scalar is rebuilt by the installed NumPy's own function, which `__reduce__` names.
    rebuild_scalar = np.float64().__reduce__()[0]
    scalar_rule = Rule(call=tuple_of(_DTYPE, BYTES), check=_check_scalar)
    scalar_names = [f"{module}.scalar" for module in modules]
    table.add(rebuild_scalar, scalar_rule, *scalar_names)

    # Protocol 5 pickles a contiguous array as one call of `_frombuffer`.
    buffer_call = tuple_of(
        exactly(bytes, bytearray), _DTYPE, _SHAPE, equal_to(*"CFK"), optional=(_SHAPE,)
    )
    buffer_names = ("numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer")
    table.add(_array_from_buffer, Rule(call=buffer_call), *buffer_names)


def _is_array_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, np.ndarray)


def _empty_array(kind: type[np.ndarray], *_: object) -> np.ndarray:
    """Return an empty array, which its state will fill. This replaces NumPy's `_reconstruct`."""
    return np.ndarray.__new__(kind, (0,), np.int8)


def _is_array_state(state: object) -> bool:
    """Return whether `state` has the form of an array's state.

    The five parts are the version, the shape, the dtype, whether the order is Fortran's, and the
    values. A subclass may add more parts after these.
    """
    first_five = tuple_of(equal_to(1), _SHAPE, _DTYPE, BOOL, exactly(bytes, list))
    return type(state) is tuple and first_five(state[:5])


def _set_array(array: np.ndarray, state: tuple) -> None:
    """Fill an empty array from its state, after checking that the values fit shape and dtype."""
    _, shape, dtype, _, values = state[:5]
    # The values are a list if the dtype holds objects, and bytes otherwise.
    is_list = isinstance(values, list)
    length_per_item = 1 if is_list else max(dtype.itemsize, 1)
    if math.prod(shape) * length_per_item != len(values):
        raise ValueError("it has an array whose values do not fit its shape")
    if is_list != dtype.hasobject:
        raise ValueError("it has an array whose values do not fit its dtype")
    array.__setstate__(state)


def _check_scalar(budget: Budget, dtype: np.dtype, data: bytes) -> None:
    if dtype.hasobject or len(data) != dtype.itemsize:
        raise ValueError("it has a scalar whose bytes do not fit its dtype")


def _array_from_buffer(
    data: bytes,
    dtype: np.dtype,
    shape: tuple[int, ...],
    order: str,
    axes: tuple[int, ...] | None = None,
) -> np.ndarray:
    """Return an array with a copy of `data`. This replaces NumPy's `_frombuffer`.

    `axes` is given for an array whose dimensions lie in memory in another order than C's or
    Fortran's.
    """
    values = np.frombuffer(bytearray(data), dtype)  # NumPy refuses a dtype that holds objects here
    if order == "F":
        return values.reshape(shape, order="F")
    if axes is None:
        return values.reshape(shape)
    return values.reshape(shape).transpose(axes)


def _add_bit_generators(table: Table) -> None:
    """Allow the bit generators, such as `PCG64`, which hold the state of a random generator."""
    classes = []
    for name, module in _BIT_GENERATOR_MODULES.items():
        kind = getattr(np.random, name)
        classes.append(kind)
        table.add(kind, Rule(), f"numpy.random.{module}.{kind.__name__}")

    def is_listed_class(value: object) -> bool:
        return any(value is kind for kind in classes)

    # NumPy 1 pickles the bit generator's name, and its state. NumPy 2 pickles the class, and
    # pairs the state with the seed sequence.
    name_or_class = either(equal_to(*_BIT_GENERATOR_MODULES), is_listed_class)
    state_and_seeds = tuple_of(_is_random_state, either(NONE, exactly(SeedSequence)))
    rule = Rule(
        call=tuple_of(name_or_class),
        state=either(_is_random_state, state_and_seeds),
        set_state=_set_bit_generator,
    )
    table.add(_bit_generator, rule, "numpy.random._pickle.__bit_generator_ctor")


def _bit_generator(source: Any) -> BitGenerator:
    """Return a bit generator, given its name, its class, or the bit generator itself."""
    if isinstance(source, BitGenerator):
        return source
    kind = getattr(np.random, source) if isinstance(source, str) else source
    return kind()


def _set_bit_generator(bit_generator: Any, state: dict | tuple) -> None:
    """Give a bit generator its state, also if NumPy 1 has to read the pair that NumPy 2 wrote."""
    is_numpy_1 = np.__version__.startswith("1.")
    if is_numpy_1 and isinstance(state, tuple):
        state, seed_sequence = state
        bit_generator.__init__(seed_sequence)  # NumPy 1 has no other way to set the sequence
    bit_generator.__setstate__(state)


def _is_word_array(value: object) -> bool:
    """Return whether `value` is a vector of unsigned integers, in which generators keep state."""
    return type(value) is np.ndarray and value.dtype.kind == "u" and value.ndim == 1


def _is_random_state(state: Any) -> bool:
    """Return whether `state` has the form of `bit_generator.state`.

    That is a dict of plain fields, with a second dict of plain fields under the key "state".
    """
    if not DICT(state):
        return False
    inner = state.get("state")
    if not DICT(inner):
        return False
    is_plain_field = either(exactly(int, float, str), _is_word_array)
    outer_fields = [value for value in state.values() if value is not inner]
    if not all(map(is_plain_field, [*outer_fields, *inner.values()])):
        return False
    # MT19937 has a position in its 624 words, and Philox a position in its buffer of 4 words. NumPy
    # checks neither, and the next draw would read whatever memory lies at that position.
    word_position = inner.get("pos", 0)
    buffer_position = state.get("buffer_pos", 0)
    return _is_count_up_to(word_position, 624) and _is_count_up_to(buffer_position, 4)


def _is_count_up_to(value: Any, limit: int) -> bool:
    return count(value) and value <= limit


def _add_generators(table: Table) -> None:
    """Allow `Generator` and the legacy `RandomState`, each of which wraps a bit generator."""
    # NumPy 1 passes the bit generator's name, and perhaps the function that makes a bit
    # generator. NumPy 2 passes the bit generator itself.
    by_name = tuple_of(equal_to(*_BIT_GENERATOR_MODULES), optional=(_is_bit_generator_factory,))
    by_instance = tuple_of(instance_of(BitGenerator))
    arguments = either(by_name, by_instance)

    generator_rule = Rule(call=arguments, state=_is_random_state, set_state=_set_generator)
    table.add(_generator, generator_rule, "numpy.random._pickle.__generator_ctor")
    legacy_rule = Rule(call=arguments, state=_is_random_state, set_state=RandomState.set_state)
    table.add(_random_state, legacy_rule, "numpy.random._pickle.__randomstate_ctor")


def _is_bit_generator_factory(value: object) -> bool:
    return value is _bit_generator


def _generator(source: object, *_: object) -> Generator:
    return Generator(_bit_generator(source))


def _random_state(source: object, *_: object) -> RandomState:
    return RandomState(_bit_generator(source))


def _set_generator(generator: Generator, state: dict) -> None:
    generator.bit_generator.state = state


def _add_seed_sequences(table: Table) -> None:
    """Allow `SeedSequence`, which Cython pickles as a call with the class, a checksum and None."""
    module = "numpy.random.bit_generator"
    table.add(SeedSequence, Rule(), f"{module}.SeedSequence")
    arguments = tuple_of(lambda kind: kind is SeedSequence, INT, NONE)
    rule = Rule(call=arguments, state=_is_seed_sequence_state)
    table.add(_seed_sequence, rule, f"{module}.__pyx_unpickle_SeedSequence")


def _seed_sequence(*_: object) -> SeedSequence:
    """Return a seed sequence whose contents its state will replace."""
    return SeedSequence(0)


def _is_seed_sequence_state(state: Any) -> bool:
    """Return whether `state` has the form of a seed sequence's state.

    The five parts are the entropy, the number of children, the pool, the pool's size, and the
    spawn key. The pool must have that size, and may not be empty.
    """
    entropy = either(exactly(int, list, tuple, range, np.ndarray), instance_of(np.integer))
    form = tuple_of(entropy, count, _is_word_array, count, exactly(tuple))
    if not form(state):
        return False
    _, _, pool, pool_size, _ = state
    return len(pool) == pool_size and pool_size > 0
