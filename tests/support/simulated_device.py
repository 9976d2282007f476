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

aten = torch.ops.aten
CPU = torch._C.DispatchKey.CPU


class State:
    """The settings and counters of the simulation, for tests to set and read."""

    order = "late"  # one of `ORDERS`
    chance = random.Random(0)
    operations = 0  # queued so far, on all streams
    host_waits = 0  # times that the host has waited for the device
    bus_copies = 0  # copies between the host and the device
    capturing = False  # streams report that a CUDA graph is being captured
    allocated: ClassVar = []  # the size of each allocation on the device
    ignored_wait = None  # (file, line) of a wait to skip, to show that a test fails without it


def _is_ignored():
    """Return whether the calling wait was made at `State.ignored_wait`."""
    caller = sys._getframe(2)
    return (caller.f_code.co_filename, caller.f_lineno) == State.ignored_wait


# Streams


class Stream:
    """A queue of operations, with the methods of `torch.cuda.Stream`."""

    stream_id = device_index = device_type = 0  # FSDP2 passes these to an op that does nothing

    def __init__(self, device=None, priority=0):
        self._work = deque()  # the operations that have yet to run
        self._queued = 0  # the count of all operations ever added
        self._done = 0
        _streams.append(self)

    def add(self, work):
        """Queue the call `work`. `State.order` decides whether anything runs now."""
        self._work.append(work)
        self._queued += 1
        State.operations += 1
        if State.order == "early" and self is not _current[0]:
            self.run(self._queued)
        elif State.order == "random":
            stream = State.chance.choice(_streams[-8:] + _current[:1])
            stream.run(min(stream._done + State.chance.randrange(3), stream._queued))

    def run(self, until):
        """Run queued operations until the stream has done `until` of them in all."""
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            while self._done < until:
                self._done += 1
                self._work.popleft()()

    def mark(self):
        """Return a call that runs all that is queued by now."""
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
    """A position in a stream, with the methods of `torch.cuda.Event`."""

    def __init__(self, **_):
        # Calling this runs the work up to the event. Until it is recorded, there is no such work.
        self.reach = lambda: None

    def record(self, stream=None):
        self.reach = (stream or _current[-1]).mark()

    def wait(self, stream=None):
        (stream or _current[-1]).wait_event(self)

    def synchronize(self):
        if not _is_ignored():
            State.host_waits += 1
            self.reach()


def _synchronize(device=None):
    """Make the host wait for all streams."""
    if not _is_ignored():
        State.host_waits += 1
        for stream in _streams:
            stream.mark()()


_streams = []
_current = [Stream()]  # a stack, with the main stream first and the current stream last

# Memory

_backing = {}  # the host storages that hold the device's memory, by their address
pinned = {}  # the host storages that count as pinned, by their address


def _new_storage(nbytes):
    """Return a device storage whose bytes are all 255, which is NaN in a floating-point dtype."""
    backing = torch.UntypedStorage(max(nbytes, 1)).fill_(255)
    _backing[backing.data_ptr()] = backing
    State.allocated.append(nbytes)
    device = torch.device(NAME, 0)
    return torch._C._construct_storage_from_data_pointer(backing.data_ptr(), device, nbytes)


def _allocate(like):
    """Return a new device tensor with the shape, strides and dtype of the meta tensor `like`."""
    tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    storage = _new_storage(like.untyped_storage().nbytes())
    set_ = aten.set_.source_Storage_storage_offset
    return set_._op_dk(CPU, tensor, storage, 0, like.shape, like.stride())


def _on_host(tensor):
    """Return a CPU tensor that shares the memory of `tensor`."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = _backing[tensor.untyped_storage().data_ptr()]
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


def _resize_storage(storage, nbytes, real=torch.UntypedStorage.resize_):
    """Stand in for `UntypedStorage.resize_`, with which FSDP2 frees and allocates parameters."""
    if storage.device.type != NAME:
        return real(storage, nbytes)
    new = _new_storage(nbytes)
    kept = min(nbytes, storage.nbytes())
    if kept:
        into = _backing[new.data_ptr()]
        values = _backing[storage.data_ptr()]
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
    """Wrap a function such as `torch.empty`, so that it takes `pin_memory=True` here."""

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
    """Return the bytes that CUDA takes on the device for a copy to or from the host.

    A transfer moves one contiguous run of bytes, so other strides need a temporary. A cast needs
    one too if the copy does not block, since only a blocking copy casts on the host.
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
    """Be the kernel of `copy_`: queue the copy, and make the host wait wherever CUDA does."""
    target = _on_host(into)
    source = _on_host(values)
    if values.is_cpu and not _is_pinned(values):
        source = source.clone()  # CUDA stages pageable memory at once
    _current[-1].add(lambda: target.copy_(source))
    if into.is_cpu or values.is_cpu:
        State.bus_copies += 1
        temporary = _temporary_of_a_transfer(into, values, non_blocking)
        if temporary:
            State.allocated.append(temporary)
        is_into_pageable_memory = into.is_cpu and not _is_pinned(into)
        if not non_blocking or is_into_pageable_memory:
            _current[-1].synchronize()
    return into


def _to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    copy = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout)
    return _copy(_pin(copy) if non_blocking and copy.is_cpu else copy, tensor, non_blocking)


def _each(convert, values):
    """Apply `convert` to each tensor in the nested `values`."""
    return tree_map_only(torch.Tensor, convert, values)


def _any_other(op, *args, **kwargs):
    """Be the kernel of all other operations: allocate any results, and queue the CPU kernel."""
    if op.is_view or op.overloadpacket is aten.set_:
        return op._op_dk(CPU, *args, **kwargs)
    schema = op._schema
    given = args, kwargs
    tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors):  # CUDA accepts CPU scalars
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
    argument_names = [each.name for each in schema.arguments]
    named = dict(zip(argument_names, args, strict=False)) | kwargs
    # A scalar that torch wrapped in a tensor arrives as a number, which another overload takes.
    tensor_names = (each.name for each in schema.arguments if str(each.type) == "Tensor")
    has_number = any(isinstance(named.get(name), int | float) for name in tensor_names)

    if op.overloadpacket is aten.sum and named.get("dtype") not in (None, args[0].dtype):
        State.allocated.append(args[0].numel() * named["dtype"].itemsize)  # it casts first

    def run(values):
        positional, keywords = values
        kernel = op.overloadpacket if has_number else op
        return kernel(*positional, **keywords)

    def shapes():
        return run(_each(lambda tensor: torch.empty_like(tensor, device="meta"), given))

    # An operation that returns a Python value, such as item() or equal(), waits and runs now.
    if any("Tensor" not in str(each.type) for each in schema.returns):
        _current[-1].synchronize()
        return run(_each(_on_host, given))
    # One that makes new tensors allocates them now, and fills them when it runs.
    if not schema.is_mutable:
        results = _each(_allocate, shapes())
        _current[-1].add(partial(_store, _each(_on_host, results), run, _each(_on_host, given)))
        return results
    # Any other writes into its arguments. An empty `out=` tensor must first get its size.
    written = [named[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unsized = any(isinstance(each, torch.Tensor) and not each.numel() for each in written)
    if unsized and any(each.is_out for each in schema.arguments):
        for tensor, like in zip(written, tree_leaves(shapes()), strict=True):
            _resize(tensor, like.shape)
    _current[-1].add(partial(run, _each(_on_host, given)))
    if not schema.returns:
        return None
    return written[0] if len(schema.returns) == 1 else tuple(written)


def _store(results, run, given):
    """Compute `run(given)`, and copy its tensors into `results`."""
    for into, values in zip(tree_leaves(results), tree_leaves(run(given)), strict=True):
        if into is not None and values.numel():  # in eval mode, BatchNorm's CPU kernel saves none
            into.copy_(values)


_libraries = []  # torch drops a library's kernels when the object is freed


def install():
    """Register the device "sim" with torch, for the rest of this process's life."""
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
    torch.empty = _pinning(torch.empty)
    torch.empty_like = _pinning(torch.empty_like)
    torch.Tensor.pin_memory = lambda self, *_: self if _is_pinned(self) else _pin(self.clone())
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.record_stream = lambda self, stream: None
    torch.UntypedStorage.resize_ = _resize_storage
    torch.accelerator.current_stream = module.current_stream
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.__deepcopy__ = _deep_copy
    torch.__future__.set_swap_module_params_on_conversion(True)  # or to() would cut ties
    torch.autograd.set_multithreading_enabled(False)
