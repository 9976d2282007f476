"""NumPy's plain arrays, scalars and random generators, as NumPy 1.26 and 2 pickle them.

See [Note: one rule for each name]. The two versions rebuild values with private functions that
differ. Those names lead to the functions here, so either version reads what the other wrote.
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
_BIT_GENERATORS = {
    "MT19937": "_mt19937",
    "PCG64": "_pcg64",
    "PCG64DXSM": "_pcg64",
    "Philox": "_philox",
    "SFC64": "_sfc64",
}  # with their modules in numpy.random


def add_numpy_values(table: Table) -> None:
    _add_arrays(table)
    _add_generators(table)


def _add_arrays(table: Table) -> None:
    # The last argument asks for a copy. Without one, the state would change NumPy's own dtype.
    dtype_call = tuple_of(matching(r"[biufcmMSUOV]\d{1,10}"), equal_to(False, 0), equal_to(True, 1))
    dtype_rule = Rule(
        call=dtype_call, state=_DTYPE_STATE, refused_class=_refused_dtype, set_state=_set_dtype
    )
    table.add(np.dtype, dtype_rule)
    table.add(np.ndarray, Rule())  # it is never called: it would take any bytes for addresses

    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    array_call = tuple_of(_is_array_class, tuple_of(equal_to(0)), equal_to(b"b"))
    array_rule = Rule(call=array_call, state=_is_array_state, set_state=_set_array)
    table.add(_empty_array, array_rule, *[f"{module}._reconstruct" for module in modules])
    scalar_rule = Rule(call=tuple_of(_DTYPE, BYTES), check=_check_scalar)
    scalar = np.float64().__reduce__()[0]
    table.add(scalar, scalar_rule, *[f"{module}.scalar" for module in modules])

    # Protocol 5 has contiguous arrays in this form.
    buffer_call = tuple_of(
        exactly(bytes, bytearray), _DTYPE, _SHAPE, equal_to(*"CFK"), optional=(_SHAPE,)
    )
    names = ("numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer")
    table.add(_array_from_buffer, Rule(call=buffer_call), *names)


def _array_from_buffer(
    data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: str, axes: Any = None
) -> np.ndarray:
    values = np.frombuffer(bytearray(data), dtype)  # which refuses a dtype that holds objects
    if order == "F":
        return values.reshape(shape, order="F")
    return values.reshape(shape) if axes is None else values.reshape(shape).transpose(axes)


def _refused_dtype(code: str, *_: object) -> str | None:
    """Objects are stored as addresses, and records can hold objects. The user must allow either."""
    added = torch_internals.added_globals()
    if code.startswith("O") and "numpy.dtype" not in added:
        name = "numpy.dtypes.ObjectDType"
    elif code.startswith("V"):
        name = "numpy.dtypes.VoidDType"
    else:
        return None
    return None if name in added else name


_TIME_UNIT = tuple_of(BYTES, lambda n: count(n) and 0 < n < 1 << 31, equal_to(1), equal_to(1))
_METADATA = either(DICT, tuple_of(either(NONE, DICT), _TIME_UNIT))
# The version, the byte order, three parts of a record, the size, the alignment and the flags.
_DTYPE_STATE = tuple_of(
    equal_to(3, 4), matching("[<>|=]"), *[anything] * 3, INT, INT, INT, optional=(_METADATA,)
)


def _set_dtype(dtype: Any, state: tuple) -> None:
    if dtype.kind != "V":
        # The flags could claim that it holds objects, and the size that an item is larger.
        is_record = any(part is not None for part in state[2:5])
        if is_record or state[5:8] != dtype.__reduce__()[2][5:8]:
            raise ValueError("it has a forged dtype")
        has_unit = len(state) == 9 and isinstance(state[8], tuple)
        if has_unit != (dtype.kind in "mM"):
            raise ValueError("it has a dtype with a wrong unit of time")
    dtype.__setstate__(state)


def _is_array_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, np.ndarray)


def _empty_array(kind: Any, *_: object) -> np.ndarray:
    """An array is pickled as an empty one, which its state then fills."""
    return np.ndarray.__new__(kind, (0,), np.int8)


def _is_array_state(state: Any) -> bool:
    """The version, shape, dtype, order and values. A subclass may add more after these."""
    start = tuple_of(equal_to(1), _SHAPE, _DTYPE, BOOL, exactly(bytes, list))
    return type(state) is tuple and start(state[:5])


def _set_array(array: np.ndarray, state: Any) -> None:
    _, shape, dtype, _, values = state[:5]
    item_length = 1 if isinstance(values, list) else max(dtype.itemsize, 1)
    if math.prod(shape) * item_length != len(values):
        raise ValueError("it has an array whose values do not fit its shape")
    if isinstance(values, list) != dtype.hasobject:
        raise ValueError("it has an array whose values do not fit its dtype")
    array.__setstate__(state)


def _check_scalar(budget: Budget, dtype: np.dtype, data: bytes) -> None:
    if dtype.hasobject or len(data) != dtype.itemsize:
        raise ValueError("it has a scalar whose bytes do not fit its dtype")


def _add_generators(table: Table) -> None:
    classes = [getattr(np.random, name) for name in _BIT_GENERATORS]
    for kind, module in zip(classes, _BIT_GENERATORS.values(), strict=True):
        table.add(kind, Rule(), f"numpy.random.{module}.{kind.__name__}")

    def is_class(value: object) -> bool:
        return any(value is kind for kind in classes)

    # NumPy 1.26 names the bit generator. NumPy 2 gives its class, and keeps its seed sequence.
    name = equal_to(*_BIT_GENERATORS)
    with_seeds = tuple_of(_is_random_state, either(NONE, exactly(SeedSequence)))
    rule = Rule(
        call=tuple_of(either(name, is_class)),
        state=either(_is_random_state, with_seeds),
        set_state=_set_bit_generator,
    )
    table.add(_bit_generator, rule, "numpy.random._pickle.__bit_generator_ctor")

    source = either(
        tuple_of(name, optional=(lambda maker: maker is _bit_generator,)),
        tuple_of(instance_of(BitGenerator)),
    )
    rule = Rule(call=source, state=_is_random_state, set_state=_set_generator)
    table.add(_generator, rule, "numpy.random._pickle.__generator_ctor")
    rule = Rule(call=source, state=_is_random_state, set_state=RandomState.set_state)
    table.add(_random_state, rule, "numpy.random._pickle.__randomstate_ctor")

    module = "numpy.random.bit_generator"
    table.add(SeedSequence, Rule(), f"{module}.SeedSequence")
    rule = Rule(
        call=tuple_of(lambda kind: kind is SeedSequence, INT, NONE), state=_is_seed_sequence_state
    )
    table.add(_seed_sequence, rule, f"{module}.__pyx_unpickle_SeedSequence")


def _bit_generator(source: Any) -> BitGenerator:
    if isinstance(source, BitGenerator):
        return source
    kind = getattr(np.random, source) if isinstance(source, str) else source
    return kind()


def _generator(source: object, *_: object) -> Generator:
    return Generator(_bit_generator(source))


def _random_state(source: object, *_: object) -> RandomState:
    return RandomState(_bit_generator(source))


def _seed_sequence(*_: object) -> SeedSequence:
    return SeedSequence(0)


def _is_words(value: Any) -> bool:
    """The form of the array in which a generator keeps its state."""
    return type(value) is np.ndarray and value.dtype.kind == "u" and value.ndim == 1


def _is_seed_sequence_state(state: Any) -> bool:
    """The entropy, the number of children, the pool, its size and the spawn key."""
    entropy = either(exactly(int, list, tuple, range, np.ndarray), instance_of(np.integer))
    form = tuple_of(entropy, count, _is_words, count, exactly(tuple))
    return form(state) and len(state[2]) == state[3] > 0


def _is_random_state(state: Any) -> bool:
    """The form of `bit_generator.state`, which is a dict with another dict under "state"."""
    if not DICT(state) or not DICT(inner := state.get("state")):
        return False
    field = either(exactly(int, float, str), _is_words)
    outer = [value for value in state.values() if value is not inner]
    if not all(map(field, [*outer, *inner.values()])):
        return False
    # NumPy takes these two positions unchecked, and the next draw would read memory there.
    positions = ((inner.get("pos", 0), 624), (state.get("buffer_pos", 0), 4))
    return all(count(position) and position <= most for position, most in positions)


def _set_bit_generator(bit_generator: Any, state: Any) -> None:
    is_numpy_1 = np.__version__.startswith("1.")
    if is_numpy_1 and isinstance(state, tuple):
        state, seeds = state
        bit_generator.__init__(seeds)  # the only way to set them there
    bit_generator.__setstate__(state)


def _set_generator(generator: Generator, state: dict) -> None:
    generator.bit_generator.state = state
