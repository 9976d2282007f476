"""An accelerator "sim" in host memory, whose streams run in any order that CUDA's may.

Its tensors are ordinary ones on torch's PrivateUse1 backend. Every operation is queued on the
current stream. `ORDERS` has the moments at which it may run, so a missing wait gives wrong values
every time. New memory holds NaN. Each allocation is counted, also those that CUDA's copies and sums
make inside. It has one device, never reuses freed memory, and says nothing of speed.

`install()` changes torch for good, so call it on a forked rank only.
"""

import contextlib
import random
import sys
import types
from collections import deque
from functools import partial
from typing import ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "sim"
IS_SUPPORTED = torch.__version__ >= "2.13"  # before that, a backend in Python cannot hold storage

ORDERS = (
    "late",  # only when something waits for it
    "early",  # at once on a side stream, and late on the main one
    "random",  # after each operation, some stream runs some of its work
)

aten, CPU = torch.ops.aten, torch._C.DispatchKey.CPU


class State:
    order = "late"
    chance = random.Random(0)
    operations = 0
    host_waits = 0
    bus_copies = 0
    capturing = False
    allocated: ClassVar = []  # the size of each allocation on the device
    ignored_wait = None  # (file, line): a wait that is made there has no effect


def _is_ignored():
    caller = sys._getframe(2)
    return (caller.f_code.co_filename, caller.f_lineno) == State.ignored_wait


# Streams


class Stream:
    stream_id = device_index = device_type = 0  # FSDP2 passes these to an op that does nothing

    def __init__(self, device=None, priority=0):
        self._work, self._queued, self._done = deque(), 0, 0
        _streams.append(self)

    def add(self, work):
        self._work.append(work)
        self._queued += 1
        State.operations += 1
        if State.order == "early" and self is not _current[0]:
            self.run(self._queued)
        elif State.order == "random":
            stream = State.chance.choice(_streams[-8:] + _current[:1])
            stream.run(min(stream._done + State.chance.randrange(3), stream._queued))

    def run(self, until):
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            while self._done < until:
                self._done += 1
                self._work.popleft()()

    def mark(self):
        """A call that runs all that is queued by now."""
        return partial(self.run, self._queued)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if not _is_ignored():
            self.add(event.reach)

    def wait_stream(self, other):
        if not _is_ignored():
            self.add(other.mark())

    def synchronize(self):
        if not _is_ignored():
            State.host_waits += 1
            self.run(self._queued)

    def is_capturing(self):
        return State.capturing

    def __enter__(self):
        _current.append(self)

    def __exit__(self, *_):
        _current.pop()


class Event:
    def __init__(self, **_):
        self.reach = bool  # one that was never recorded is reached at once

    def record(self, stream=None):
        self.reach = (stream or _current[-1]).mark()

    def wait(self, stream=None):
        (stream or _current[-1]).wait_event(self)

    def synchronize(self):
        if not _is_ignored():
            State.host_waits += 1
            self.reach()


def _synchronize(device=None):
    if not _is_ignored():
        State.host_waits += 1
        for stream in _streams:
            stream.mark()()


_streams = []
_current = [Stream()]

# Memory

_backing, pinned = {}, {}  # host storages, by their address


def _new_storage(nbytes):
    backing = torch.UntypedStorage(max(nbytes, 1)).fill_(255)
    _backing[backing.data_ptr()] = backing
    State.allocated.append(nbytes)
    device = torch.device(NAME, 0)
    return torch._C._construct_storage_from_data_pointer(backing.data_ptr(), device, nbytes)


def _allocate(like):
    tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    storage = _new_storage(like.untyped_storage().nbytes())
    set_ = aten.set_.source_Storage_storage_offset
    return set_._op_dk(CPU, tensor, storage, 0, like.shape, like.stride())


def _on_host(tensor):
    """The same memory as a CPU tensor."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = _backing[tensor.untyped_storage().data_ptr()]
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


def _resize_storage(storage, nbytes, real=torch.UntypedStorage.resize_):
    if storage.device.type != NAME:
        return real(storage, nbytes)
    new = _new_storage(nbytes)
    if kept := min(nbytes, storage.nbytes()):
        into, values = _backing[new.data_ptr()], _backing[storage.data_ptr()]
        _current[-1].add(lambda: into[:kept].copy_(values[:kept]))
    storage._swap_data_ptr_(_new_storage(0))  # one side of a swap must be empty
    storage._swap_data_ptr_(new)
    return storage


def _resize(tensor, size, memory_format=None):
    needed = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.itemsize
    if needed > tensor.untyped_storage().nbytes():
        _resize_storage(tensor.untyped_storage(), needed)
    return aten.resize_.default._op_dk(CPU, tensor, size)


def _is_pinned(tensor, *_):
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in pinned


def _pin(tensor):
    pinned[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return tensor


def _pinning(factory):
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return _pin(tensor) if pin_memory else tensor

    return make


def _deep_copy(tensor, memo, real=torch.Tensor.__deepcopy__):
    return tensor.clone() if tensor.device.type == NAME else real(tensor, memo)


# Operations


def _empty(make, *args, dtype=None, memory_format=None, **_):
    options = {"memory_format": memory_format} if memory_format else {}
    return _allocate(make(*args, dtype=dtype, device="meta", **options))


def _temporary_of_a_transfer(into, values, non_blocking):
    """The bytes that CUDA takes on the device for a copy to or from the host.

    Only one run of bytes can cross the bus. A copy that does not block casts on the device.
    """
    on_device, on_host = (values, into) if into.is_cpu else (into, values)
    is_dense = torch.empty_like(on_device, device="meta").stride() == on_device.stride()
    if into.dtype == values.dtype and is_dense and into.stride() == values.stride():
        return 0
    sent_dtype = on_host.dtype if non_blocking else on_device.dtype
    if on_device.dtype == sent_dtype and on_device.is_contiguous():
        return 0
    return into.numel() * sent_dtype.itemsize


def _copy(into, values, non_blocking=False):
    target, source = _on_host(into), _on_host(values)
    if values.is_cpu and not _is_pinned(values):
        source = source.clone()  # CUDA stages pageable memory at once
    _current[-1].add(lambda: target.copy_(source))
    if into.is_cpu or values.is_cpu:
        State.bus_copies += 1
        if temporary := _temporary_of_a_transfer(into, values, non_blocking):
            State.allocated.append(temporary)
        if not non_blocking or (into.is_cpu and not _is_pinned(into)):
            _current[-1].synchronize()
    return into


def _to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout)
    return _copy(_pin(copy) if non_blocking and copy.is_cpu else copy, tensor, non_blocking)


def _each(convert, values):
    return tree_map_only(torch.Tensor, convert, values)


def _any_other(op, *args, **kwargs):
    """Works out the shapes of the results now, and queues the CPU's kernel."""
    if op.is_view or op.overloadpacket is aten.set_:
        return op._op_dk(CPU, *args, **kwargs)
    schema, given = op._schema, (args, kwargs)
    if any(isinstance(t, torch.Tensor) and t.is_cpu and t.ndim for t in tree_leaves(given)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
    named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    # A scalar that torch wrapped in a tensor arrives as a number, which another overload takes.
    tensor_names = (each.name for each in schema.arguments if str(each.type) == "Tensor")
    has_number = any(isinstance(named.get(name), int | float) for name in tensor_names)

    if op.overloadpacket is aten.sum and named.get("dtype") not in (None, args[0].dtype):
        State.allocated.append(args[0].numel() * named["dtype"].itemsize)  # it casts first

    def run(values):
        return (op.overloadpacket if has_number else op)(*values[0], **values[1])

    def shapes():
        return run(_each(lambda tensor: torch.empty_like(tensor, device="meta"), given))

    if any("Tensor" not in str(each.type) for each in schema.returns):  # item(), equal()
        _current[-1].synchronize()
        return run(_each(_on_host, given))
    if not schema.is_mutable:
        results = _each(_allocate, shapes())
        _current[-1].add(partial(_store, _each(_on_host, results), run, _each(_on_host, given)))
        return results
    written = [named[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unsized = any(isinstance(each, torch.Tensor) and not each.numel() for each in written)
    if unsized and any(each.is_out for each in schema.arguments):
        for tensor, like in zip(written, tree_leaves(shapes()), strict=True):
            _resize(tensor, like.shape)
    _current[-1].add(partial(run, _each(_on_host, given)))
    return (None, written[0], tuple(written))[min(len(schema.returns), 2)]


def _store(results, run, given):
    for into, values in zip(tree_leaves(results), tree_leaves(run(given)), strict=True):
        if into is not None and values.numel():  # in eval mode, BatchNorm's CPU kernel saves none
            into.copy_(values)


_libraries = []


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=Stream,
        Event=Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=lambda device=None: _current[-1],
        synchronize=_synchronize,
        is_current_stream_capturing=lambda: State.capturing,
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        set_device=lambda device: None,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    kernels = {
        "empty.memory_format": partial(_empty, torch.empty),
        "empty_strided": partial(_empty, torch.empty_strided),
        "copy_": _copy,
        "_to_copy": _to_copy,
        "resize_": _resize,
    }
    for name, kernel in kernels.items():
        _libraries[0].impl(name, kernel, "PrivateUse1")
    _libraries[1].fallback(_any_other, "PrivateUse1")
    # A backend in Python has no pinned allocator, no storage of its own, and no torch.Stream.
    torch.empty, torch.empty_like = _pinning(torch.empty), _pinning(torch.empty_like)
    torch.Tensor.pin_memory = lambda self, *_: self if _is_pinned(self) else _pin(self.clone())
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.record_stream = lambda self, stream: None
    torch.UntypedStorage.resize_ = _resize_storage
    torch.accelerator.current_stream = module.current_stream
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.__deepcopy__ = _deep_copy
    torch.__future__.set_swap_module_params_on_conversion(True)  # or to() would cut ties
    torch.autograd.set_multithreading_enabled(False)
