"""Tensors and torch's other values, in the forms that `torch.save` writes.

See [Note: one rule for each name]. A function is listed only if the installed torch allows it.
"""

import copyreg
import math
from collections import OrderedDict
from collections.abc import Sequence
from inspect import isdatadescriptor, isfunction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from . import torch_internals
from .limits import Budget
from .pickle_rules import (
    BOOL,
    DICT,
    FLOAT,
    INT,
    INTEGER,
    NO_ARGUMENTS,
    NONE,
    STR,
    TUPLE,
    Form,
    Rule,
    Table,
    anything,
    attributes_of,
    count,
    each,
    either,
    equal_to,
    exactly,
    instance_of,
    nothing,
    tuple_of,
)

SIZE_RULE = Rule(call=tuple_of(each(INTEGER, tuple, list)))
_SHAPE = each(count, tuple, torch.Size)
_LAYOUT, _DEVICE = exactly(torch.layout), exactly(torch.device)
_VIEW = (count, _SHAPE, _SHAPE)  # the offset, the sizes and the strides
_BIT_FLAGS = either(NONE, lambda flags: DICT(flags) and all(map(BOOL, flags.values())))
# The quantized dtypes, each with the number of values that it packs into an item.
_QUANTIZED = {
    torch.qint8: 1,
    torch.quint8: 1,
    torch.qint32: 1,
    torch.quint4x2: 2,
    torch.quint2x4: 4,
}


def _is_plain_dtype(dtype: object) -> bool:
    """With a quantized dtype, the plain functions would make a tensor that has no scale."""
    return type(dtype) is torch.dtype and dtype not in _QUANTIZED


def _is_plain_storage(storage: object) -> bool:
    return type(storage) is torch.TypedStorage and storage.dtype not in _QUANTIZED


def _is_quantized_storage(storage: object) -> bool:
    return type(storage) is torch.TypedStorage and storage.dtype in _QUANTIZED


def _no_hooks(hooks: Any) -> bool:
    return hooks is None or (type(hooks) in (OrderedDict, dict) and not hooks)


def _is_dense(value: Any) -> bool:
    if type(value) is not Tensor:
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_quantized


def _is_tensor_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Tensor)


def _is_tensor_dict(state: Any) -> bool:
    """torch restores attributes with `setattr`, so `data` or `real` would change the values."""
    if not attributes_of(Tensor)(state):
        return False
    has_setter = any(isdatadescriptor(getattr(Tensor, name, None)) for name in state)
    return not has_setter and not state.keys() & {"__class__", "__dict__"}


_ATTRIBUTES = either(NONE, _is_tensor_dict)
_TENSOR_STATE = either(_ATTRIBUTES, tuple_of(_ATTRIBUTES, _ATTRIBUTES))  # the second has slots


def add_torch_values(table: Table) -> None:
    table.add(torch.Size, SIZE_RULE)
    table.add(torch.device, Rule(call=tuple_of(STR, optional=(INT,))))
    table.add(TorchVersion, Rule(new=tuple_of(STR)))
    seed_offset_and_bytes = tuple_of(INT, either(NONE, INT), _is_dense)
    generator = Rule(call=tuple_of(_DEVICE), state=seed_offset_and_bytes, set_state=_set_generator)
    table.add(torch.Generator, generator)

    rules = _function_rules()
    for name, value in torch_internals.default_globals().items():
        if name in table.values:
            continue
        if name in rules:
            table.add(value, rules[name], name)
        elif isinstance(value, type) or not callable(value):
            table.add(value, Rule(), name)  # such as a dtype, or `Tensor`, which is never called
        else:
            table.add(value, rule_for_added(value), name)  # a function of a newer torch


def _set_generator(generator: torch.Generator, state: tuple[int, int | None, Tensor]) -> None:
    """Its own `__setstate__` goes on after a step has failed, and ends in a `SystemError`."""
    seed, offset, state_bytes = state
    generator.manual_seed(seed)
    if offset is not None:
        generator.set_offset(offset)
    generator.set_state(state_bytes)


def _function_rules() -> dict[str, Rule]:
    def rebuilds(*required: Form, optional: tuple[Form, ...] = (), check: Any = None) -> Rule:
        return Rule(call=tuple_of(*required, optional=optional), check=check)

    view, quantized_view = (_is_plain_storage, *_VIEW), (_is_quantized_storage, *_VIEW)
    dtype = _is_plain_dtype
    parameter = (instance_of(Tensor), BOOL, _no_hooks)
    per_tensor = tuple_of(exactly(torch.qscheme), FLOAT, INT)
    per_channel = tuple_of(exactly(torch.qscheme), _is_dense, _is_dense, count)
    quantizer = either(per_tensor, per_channel)
    coordinates = tuple_of(_is_dense, _is_dense, _SHAPE, optional=(either(NONE, BOOL),))
    compressed = tuple_of(_is_dense, _is_dense, _is_dense, _SHAPE)
    by_short_name = {
        "tensor": rebuilds(*view),
        "tensor_v2": rebuilds(*view, BOOL, _no_hooks, optional=(_BIT_FLAGS,)),
        "tensor_v3": rebuilds(*view, BOOL, _no_hooks, dtype, optional=(_BIT_FLAGS,)),
        "parameter": rebuilds(*parameter),
        "parameter_with_state": rebuilds(*parameter, _TENSOR_STATE),
        "qtensor": rebuilds(*quantized_view, quantizer, BOOL, _no_hooks, check=_check_quantized),
        "sparse_tensor": rebuilds(_LAYOUT, either(coordinates, compressed), check=_check_sparse),
        "nested_tensor": rebuilds(*[_is_dense] * 4, check=_check_nested),
        "meta_tensor_no_storage": rebuilds(dtype, _SHAPE, _SHAPE, BOOL),
        "wrapper_subclass": rebuilds(
            _is_tensor_class, dtype, _SHAPE, _SHAPE, count, _LAYOUT, _DEVICE, BOOL
        ),
        "device_tensor_from_cpu_tensor": rebuilds(_is_dense, dtype, STR, BOOL, check=_check_cast),
        "device_tensor_from_numpy": rebuilds(
            exactly(np.ndarray), dtype, STR, BOOL, check=_check_cast
        ),
    }
    rules = {f"torch._utils._rebuild_{name}": rule for name, rule in by_short_name.items()}
    rules["torch.serialization._get_layout"] = Rule(call=tuple_of(STR))
    rules["torch._tensor._rebuild_from_type_v2"] = Rule(
        call=tuple_of(isfunction, _is_tensor_class, TUPLE, anything),
        check=_check_subclass_state,
        inner_call=lambda function, kind, arguments, state: (function, arguments),
    )
    return rules


def _check_subclass_state(
    budget: Budget, function: object, kind: type[Tensor], arguments: tuple, state: object
) -> None:
    restores_itself = kind.__setstate__ is not Tensor.__setstate__
    if not restores_itself and not _TENSOR_STATE(state):
        raise ValueError("it would change a tensor through one of its attributes")


def _pay_for_values(budget: Budget, *tensors: Tensor) -> None:
    """A tensor with a stride of 0 can claim any number of values, and a copy writes them out."""
    for tensor in tensors:
        budget.spend(tensor.numel() * tensor.element_size())


def _check_cast(budget: Budget, values: Tensor | np.ndarray, dtype: torch.dtype, *_: Any) -> None:
    if values.dtype is not dtype:
        budget.spend(math.prod(values.shape) * dtype.itemsize)


def _check_sparse(budget: Budget, layout: torch.layout, parts: tuple) -> None:
    _pay_for_values(budget, *[part for part in parts if isinstance(part, Tensor)])
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        compressed_indices, _, values, _ = parts
        block_shape = values.shape[compressed_indices.dim() :][:2]
        if 0 in block_shape:  # torch would divide by it, which ends the process
            raise ValueError("it has a sparse tensor with empty blocks")


def _check_view(length: int, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Raise unless a view lies within `length` values. torch checks that only for plain tensors."""
    if min(offset, *sizes, *strides, 0) < 0:
        raise ValueError("it has a tensor with a negative size, stride or offset")
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if 0 not in sizes and last >= length:
        raise ValueError("it has a tensor that reaches beyond its storage")


def _check_quantized(
    budget: Budget,
    storage: torch.TypedStorage,
    offset: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    quantizer: tuple,
    *_: object,
) -> None:
    items = torch_internals.storage_bytes(storage) // storage.dtype.itemsize
    _check_view(items * _QUANTIZED[storage.dtype], offset, sizes, strides)
    # torch first allocates a tensor of these sizes, whatever the strides are.
    values = 1
    for size in sizes:
        values = min(values * size, 1 << 63)
    budget.spend(values * storage.dtype.itemsize)
    if isinstance(quantizer[1], Tensor):
        _, scales, zero_points, axis = quantizer
        if axis >= len(sizes) or not scales.shape == zero_points.shape == (sizes[axis],):
            raise ValueError("it has a quantized tensor without one scale for each channel")
        _pay_for_values(budget, scales, zero_points)


def _check_nested(
    budget: Budget, buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor
) -> None:
    tables = (sizes, strides, offsets)
    are_plain = all(table.dtype == torch.int64 and table.is_contiguous() for table in tables)
    are_alike = sizes.dim() == 2 and sizes.shape == strides.shape
    if not (are_plain and are_alike and offsets.shape == sizes.shape[:1]):
        raise ValueError("it has a nested tensor whose sizes, strides and offsets do not fit")
    if not buffer.is_contiguous():
        raise ValueError("it has a nested tensor whose values are not contiguous")
    _pay_for_values(budget, *tables)
    for view in zip(offsets.tolist(), sizes.tolist(), strides.tolist(), strict=True):
        _check_view(buffer.numel(), *view)


def _is_storage_class(kind: object) -> bool:
    return kind is torch.UntypedStorage or type(kind) is torch.serialization.StorageType


_STORAGE_ID = tuple_of(equal_to("storage"), _is_storage_class, STR, STR, count)


def claimed_storage(identifier: Any) -> tuple[str, int]:
    """Return the key and the size in bytes of the storage that a pickle asks its archive for."""
    if not _STORAGE_ID(identifier):
        raise ValueError("it refers to a storage in a way that torch.save never does")
    _, kind, key, _, length = identifier
    return key, length * (1 if kind is torch.UntypedStorage else kind.dtype.itemsize)


def _pay_for_arguments(budget: Budget, *arguments: object) -> None:
    budget.spend_on_walk(arguments)


def rule_for_added(value: Any) -> Rule:
    """Return the rule for a class or function that `add_safe_globals` has allowed.

    Its forms are unknown, and whoever allowed it trusts its code. But torch and torchao allow some
    of their classes as they are imported, such as `DeviceMesh`, whose constructor connects to other
    ranks. So a class of theirs is called only if it is pickled as a call.
    """
    call: Form = TUPLE
    new: Form = TUPLE if isinstance(value, type) else nothing
    if isinstance(value, type) and value.__module__.partition(".")[0] in ("torch", "torchao"):
        if not _has_own_reduce(value):
            call = nothing
        if _is_tensor_class(value) and not _has_own_reduce(value):
            new = nothing
        elif not (hasattr(value, "__getnewargs__") or hasattr(value, "__getnewargs_ex__")):
            new = NO_ARGUMENTS
    return Rule(call=call, new=new, state=anything, takes_items=True, check=_pay_for_arguments)


def _has_own_reduce(kind: Any) -> bool:
    inherited = (object.__reduce_ex__, Tensor.__reduce_ex__)
    if kind.__reduce_ex__ not in inherited or kind.__reduce__ is not object.__reduce__:
        return True
    return kind in copyreg.dispatch_table
