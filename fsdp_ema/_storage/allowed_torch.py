"""Tensors and torch's other values, in the forms that `torch.save` writes.

See [Note: one rule for each name]. One of torch's functions that rebuild tensors enters the table
only if the installed torch allows it for `weights_only=True`.
"""

import copyreg
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from inspect import isdatadescriptor, isfunction
from typing import Any, NamedTuple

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
_SHAPE = each(count, tuple, torch.Size)  # also the form of a tensor's strides
_LAYOUT = exactly(torch.layout)
_DEVICE = exactly(torch.device)
# The quantized dtypes, each with the number of values that it packs into one item of a storage.
_QUANTIZED_VALUES_PER_ITEM = {
    torch.qint8: 1,
    torch.quint8: 1,
    torch.qint32: 1,
    torch.quint4x2: 2,
    torch.quint2x4: 4,
}


def _is_plain_dtype(dtype: object) -> bool:
    """Return whether `dtype` is a dtype that is not quantized.

    Given a quantized dtype, the functions for plain tensors would make a tensor that has no scale.
    """
    return type(dtype) is torch.dtype and dtype not in _QUANTIZED_VALUES_PER_ITEM


def _is_plain_storage(storage: object) -> bool:
    return type(storage) is torch.TypedStorage and storage.dtype not in _QUANTIZED_VALUES_PER_ITEM


def _is_quantized_storage(storage: object) -> bool:
    return type(storage) is torch.TypedStorage and storage.dtype in _QUANTIZED_VALUES_PER_ITEM


def _no_hooks(hooks: object) -> bool:
    """Return whether a tensor's pickled backward hooks are None or empty."""
    return hooks is None or (type(hooks) in (OrderedDict, dict) and not hooks)


def _is_dict_of_bools(flags: Any) -> bool:
    return DICT(flags) and all(map(BOOL, flags.values()))


def _is_dense(value: object) -> bool:
    """Return whether `value` is a plain tensor: no subclass, not sparse, nested or quantized."""
    if type(value) is not Tensor:
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_quantized


def _is_tensor_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Tensor)


def _is_tensor_attributes(state: Any) -> bool:
    """Return whether `state` is a dict of attributes that are safe to set on a tensor.

    torch restores the attributes with `setattr`, so `data` or `real` would change the tensor's
    values. Therefore no attribute may have the name of any property of `Tensor`.
    """
    if not attributes_of(Tensor)(state):
        return False
    names_a_property = any(isdatadescriptor(getattr(Tensor, name, None)) for name in state)
    if names_a_property:
        return False
    return not state.keys() & {"__class__", "__dict__"}


_ATTRIBUTES = either(NONE, _is_tensor_attributes)
# A tensor's state is its `__dict__`, or a pair of its `__dict__` and the values of its slots.
_TENSOR_STATE = either(_ATTRIBUTES, tuple_of(_ATTRIBUTES, _ATTRIBUTES))


def add_torch_values(table: Table) -> None:
    """Add torch's value types, and all that `weights_only=True` allows by default, to `table`.

    A default name that is already in the table, such as `collections.OrderedDict`, keeps its rule.
    """
    table.add(torch.Size, SIZE_RULE)
    table.add(torch.device, Rule(call=tuple_of(STR, optional=(INT,))))
    table.add(TorchVersion, Rule(new=tuple_of(STR)))
    seed_offset_and_bytes = tuple_of(INT, either(NONE, INT), _is_dense)
    generator_rule = Rule(
        call=tuple_of(_DEVICE), state=seed_offset_and_bytes, set_state=_set_generator
    )
    table.add(torch.Generator, generator_rule)

    function_rules = _function_rules()
    for name, value in torch_internals.default_globals().items():
        if name in table.values:
            continue
        if name in function_rules:
            table.add(value, function_rules[name], name)
        elif isinstance(value, type) or not callable(value):
            # A pickle may refer to a dtype, or to a class such as `Tensor`, but never call it.
            table.add(value, Rule(), name)
        else:
            # This is a function of a newer torch, whose forms we do not know.
            table.add(value, rule_for_added(value), name)


def _set_generator(generator: torch.Generator, state: tuple[int, int | None, Tensor]) -> None:
    """Give a random generator its seed, offset and state bytes.

    `Generator.__setstate__` is not used, because it goes on after a step has failed, and then ends
    in a `SystemError`.
    """
    seed, offset, state_bytes = state
    generator.manual_seed(seed)
    if offset is not None:
        generator.set_offset(offset)
    generator.set_state(state_bytes)


def _function_rules() -> dict[str, Rule]:
    """Return the rule of each function of torch that a saved tensor calls, by its full name."""
    rules = {f"torch._utils._rebuild_{name}": rule for name, rule in _rebuild_rules().items()}
    rules["torch.serialization._get_layout"] = Rule(call=tuple_of(STR))
    # This function rebuilds a tensor subclass, or a tensor with attributes. It calls
    # `function(*arguments)`, gives the result the class `kind`, and then sets the `state`.
    rules["torch._tensor._rebuild_from_type_v2"] = Rule(
        call=tuple_of(isfunction, _is_tensor_class, TUPLE, anything),
        check=_check_subclass_state,
        inner_call=lambda function, kind, arguments, state: (function, arguments),
    )
    return rules


def _takes(
    *required: Form, optional: tuple[Form, ...] = (), check: Callable[..., None] | None = None
) -> Rule:
    """Return the rule of a function whose arguments have these forms."""
    return Rule(call=tuple_of(*required, optional=optional), check=check)


def _rebuild_rules() -> dict[str, Rule]:
    """Return the rules of the functions `torch._utils._rebuild_<name>`, by `<name>`."""
    # Each variable is the form of the argument that it is named for, or a run of such forms.
    offset = count
    sizes = _SHAPE
    strides = _SHAPE
    dtype = _is_plain_dtype
    requires_grad = BOOL
    device_name = STR
    bit_flags = either(NONE, _is_dict_of_bools)  # such as the conjugate bit

    view = (_is_plain_storage, offset, sizes, strides)
    quantized_view = (_is_quantized_storage, offset, sizes, strides)
    autograd = (requires_grad, _no_hooks)

    # A quantizer has the scheme, and then one scale and one zero point, or else the scales, the
    # zero points and the axis of the channels.
    per_tensor = tuple_of(exactly(torch.qscheme), FLOAT, INT)
    per_channel = tuple_of(exactly(torch.qscheme), _is_dense, _is_dense, count)
    quantizer = either(per_tensor, per_channel)

    # A COO tensor has its indices, values and sizes, and perhaps `is_coalesced`. The compressed
    # layouts have the compressed indices, the plain indices, the values and the sizes.
    coo_parts = tuple_of(_is_dense, _is_dense, sizes, optional=(either(NONE, BOOL),))
    compressed_parts = tuple_of(_is_dense, _is_dense, _is_dense, sizes)
    sparse_parts = either(coo_parts, compressed_parts)

    return {
        "tensor": _takes(*view),
        "tensor_v2": _takes(*view, *autograd, optional=(bit_flags,)),
        "tensor_v3": _takes(*view, *autograd, dtype, optional=(bit_flags,)),
        "parameter": _takes(instance_of(Tensor), *autograd),
        "parameter_with_state": _takes(instance_of(Tensor), *autograd, _TENSOR_STATE),
        "qtensor": _takes(*quantized_view, quantizer, *autograd, check=_check_quantized),
        "sparse_tensor": _takes(_LAYOUT, sparse_parts, check=_check_sparse),
        "nested_tensor": _takes(_is_dense, _is_dense, _is_dense, _is_dense, check=_check_nested),
        "meta_tensor_no_storage": _takes(dtype, sizes, strides, requires_grad),
        "wrapper_subclass": _takes(
            _is_tensor_class, dtype, sizes, strides, offset, _LAYOUT, _DEVICE, requires_grad
        ),
        "device_tensor_from_cpu_tensor": _takes(
            _is_dense, dtype, device_name, requires_grad, check=_check_cast
        ),
        "device_tensor_from_numpy": _takes(
            exactly(np.ndarray), dtype, device_name, requires_grad, check=_check_cast
        ),
    }


def _check_subclass_state(
    budget: Budget, function: object, kind: type[Tensor], arguments: tuple, state: object
) -> None:
    """Raise if torch would set unsafe attributes on a tensor of the class `kind`.

    A subclass that has its own `__setstate__` may get any state.
    """
    restores_itself = kind.__setstate__ is not Tensor.__setstate__
    if not restores_itself and not _TENSOR_STATE(state):
        raise ValueError("it would change a tensor through one of its attributes")


def _pay_for_values(budget: Budget, *tensors: Tensor) -> None:
    """Pay for a copy of each tensor.

    A tensor with a stride of 0 can claim any number of values, and a copy writes them all out.
    """
    for tensor in tensors:
        budget.spend(tensor.numel() * tensor.element_size())


def _check_cast(
    budget: Budget, values: Tensor | np.ndarray, dtype: torch.dtype, *_: object
) -> None:
    """Pay for the copy that a cast of `values` to `dtype` makes."""
    if values.dtype is not dtype:
        budget.spend(math.prod(values.shape) * dtype.itemsize)


def _check_sparse(budget: Budget, layout: torch.layout, parts: tuple) -> None:
    """Pay for a sparse tensor's indices and values, and raise if torch's check would crash."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    _pay_for_values(budget, *tensors)
    if layout != torch.sparse_coo:
        _check_compressed_indices(*tensors[:2])
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        compressed_indices, _, values, _ = parts
        # In `values`, a block's two dimensions follow the batch dimensions and the list of blocks.
        first_block_dim = compressed_indices.dim()
        block_shape = values.shape[first_block_dim : first_block_dim + 2]
        if 0 in block_shape:  # torch would divide by this size, which ends the process
            raise ValueError("it has a sparse tensor with empty blocks")


def _check_compressed_indices(compressed: Tensor, plain: Tensor) -> None:
    """Raise unless each of the `compressed` indices is a position within the `plain` indices.

    torch reads the plain indices at these positions before it has checked all of them.
    """
    length = plain.shape[-1] if plain.dim() else 0
    if ((compressed < 0) | (compressed > length)).any():
        raise ValueError("it has a sparse tensor whose indices reach beyond its values")


def _check_view(length: int, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Raise unless a view lies within a storage of `length` values.

    torch makes this check only for plain tensors.
    """
    if min(offset, *sizes, *strides, 0) < 0:
        raise ValueError("it has a tensor with a negative size, stride or offset")
    last_index = offset
    for size, stride in zip(sizes, strides, strict=True):
        last_index += (size - 1) * stride
    is_empty = 0 in sizes
    if not is_empty and last_index >= length:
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
    """Pay for a quantized tensor, and raise unless it fits its storage and its scales."""
    stored_items = torch_internals.storage_bytes(storage) // storage.dtype.itemsize
    stored_values = stored_items * _QUANTIZED_VALUES_PER_ITEM[storage.dtype]
    _check_view(stored_values, offset, sizes, strides)

    # torch first allocates a tensor of these sizes, whatever the strides are. The product is
    # capped, so that a long list of sizes cannot make it a huge integer.
    allocated_values = 1
    for size in sizes:
        allocated_values = min(allocated_values * size, 1 << 63)
    budget.spend(allocated_values * storage.dtype.itemsize)

    is_per_channel = isinstance(quantizer[1], Tensor)
    if is_per_channel:
        _, scales, zero_points, axis = quantizer
        if axis >= len(sizes) or not scales.shape == zero_points.shape == (sizes[axis],):
            raise ValueError("it has a quantized tensor without one scale for each channel")
        _pay_for_values(budget, scales, zero_points)


def _check_nested(
    budget: Budget, buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor
) -> None:
    """Pay for a nested tensor, and raise unless each of its components lies within `buffer`.

    `sizes` and `strides` have a row for each component, and `offsets` has a number for each.
    """
    tables = (sizes, strides, offsets)
    are_contiguous_int64 = all(
        table.dtype == torch.int64 and table.is_contiguous() for table in tables
    )
    have_matching_rows = (
        sizes.dim() == 2 and sizes.shape == strides.shape and offsets.shape == sizes.shape[:1]
    )
    if not (are_contiguous_int64 and have_matching_rows):
        raise ValueError("it has a nested tensor whose sizes, strides and offsets do not fit")
    if not buffer.is_contiguous():
        raise ValueError("it has a nested tensor whose values are not contiguous")
    _pay_for_values(budget, *tables)
    components = zip(offsets.tolist(), sizes.tolist(), strides.tolist(), strict=True)
    for offset, component_sizes, component_strides in components:
        _check_view(buffer.numel(), offset, component_sizes, component_strides)


def _is_storage_class(kind: object) -> bool:
    return kind is torch.UntypedStorage or type(kind) is torch.serialization.StorageType


# The id by which a pickle refers to a storage in its archive: the word "storage", the storage's
# class, its key in the archive, its device, and its number of items.
_STORAGE_ID = tuple_of(equal_to("storage"), _is_storage_class, STR, STR, count)


class ClaimedStorage(NamedTuple):
    """A storage that a pickle asks its archive for, with the size that the pickle claims."""

    key: str
    nbytes: int


def claimed_storage(identifier: Any) -> ClaimedStorage:
    """Return the storage that a pickle's persistent id asks for, or raise if the id is invalid."""
    if not _STORAGE_ID(identifier):
        raise ValueError("it refers to a storage in a way that torch.save never does")
    _, kind, key, _, length = identifier
    item_bytes = 1 if kind is torch.UntypedStorage else kind.dtype.itemsize
    return ClaimedStorage(key, length * item_bytes)


def rule_for_added(value: object) -> Rule:
    """Return the rule for a class or function that `add_safe_globals` has allowed.

    Its forms are unknown, and whoever allowed it trusts its code, so it may get any arguments,
    items and state.

    But torch and torchao allow some of their own classes when they are imported. An example is
    `DeviceMesh`, whose constructor connects to other ranks. So a class of those two packages may
    be called, or get arguments for `__new__`, only if pickling an instance can write that.
    """
    call: Form = TUPLE
    new: Form = TUPLE if isinstance(value, type) else nothing
    if isinstance(value, type) and _is_from_torch_or_torchao(value):
        has_own_reduce = _has_own_reduce(value)
        if not has_own_reduce:
            call = nothing
        if _is_tensor_class(value) and not has_own_reduce:
            new = nothing  # such a tensor is rebuilt by one of torch's functions
        elif not _pickles_arguments_for_new(value):
            new = NO_ARGUMENTS
    return Rule(call=call, new=new, state=anything, takes_items=True, check=_pay_for_arguments)


def _is_from_torch_or_torchao(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package in ("torch", "torchao")


def _has_own_reduce(kind: Any) -> bool:
    """Return whether a class customizes its pickling, so that an instance may be saved as a call.

    The class may override `__reduce_ex__` or `__reduce__`, or be registered with `copyreg`.
    """
    inherited = (object.__reduce_ex__, Tensor.__reduce_ex__)
    if kind.__reduce_ex__ not in inherited or kind.__reduce__ is not object.__reduce__:
        return True
    return kind in copyreg.dispatch_table


def _pickles_arguments_for_new(kind: type) -> bool:
    return hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")


def _pay_for_arguments(budget: Budget, *arguments: object) -> None:
    """Pay for a walk through all the arguments, since unknown code may visit any part of them."""
    budget.spend_on_walk(arguments)
