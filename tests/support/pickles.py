"""Honest and forged pickles, for the tests of the safe unpickler."""

import argparse
import collections
import copyreg
import datetime
import decimal
import fractions
import io
import pathlib
import random
import re
import resource
import types
import uuid
import warnings
import zipfile

import numpy as np
import torch
from torch import nn

from fsdp_ema import schedules
from fsdp_ema._storage import torch_internals

BIT_GENERATORS = [
    np.random.MT19937,
    np.random.PCG64,
    np.random.PCG64DXSM,
    np.random.Philox,
    np.random.SFC64,
]


class Call:
    """An object that is pickled as a call of `function`, with any dict items and any state.

    With `is_new`, `function` is a class, and the call is one of its `__new__`.
    """

    def __init__(self, function, *arguments, state=None, items=(), is_new=False):
        self.function = function
        self.arguments = arguments
        self.state = state
        self.items = items
        self.is_new = is_new

    @property
    def __class__(self):  # the pickler compares it with the class of a `__new__`
        return self.function if self.is_new else Call

    def __reduce_ex__(self, protocol):
        function = self.function
        arguments = self.arguments
        if self.is_new:
            function = copyreg.__newobj__
            arguments = (self.function, *self.arguments)
        return function, arguments, self.state, None, iter(self.items)


def saved(value, protocol=2):
    """Return a file in memory with what `torch.save` writes for `value`."""
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=protocol)
    file.seek(0)
    return file


def members(file):
    """Return the bytes of each member of a zip archive, by name."""
    with zipfile.ZipFile(file) as archive:
        return {each: archive.read(each) for each in archive.namelist()}


def pushed(value):
    """Return the pickle instructions that leave `value` on the stack."""
    return members(saved(value))["archive/data.pkl"][2:-1]  # without PROTO and STOP


def name(module, member):
    """Return the pickle instruction that pushes the global `module.member`."""
    return f"c{module}\n{member}\n".encode()


def archive_of(data, others=None):
    """Return a `torch.save` archive whose pickle is `data`.

    Its other members are `others`, or else those of one tensor of four bytes.
    """
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for member, content in (others or members(saved(torch.ones(1)))).items():
            archive.writestr(member, data if member.endswith("data.pkl") else content)
    file.seek(0)
    return file


def bound_time_and_memory(seconds=100):
    """Limit this process's time and memory for good, so call it on a forked rank only.

    Return a function that tells how many bytes the peak memory has grown since.
    """

    def peak():
        status = pathlib.Path("/proc/self/status").read_text()
        return int(re.search(r"VmPeak:\s*(\d+)", status)[1]) << 10

    start = peak()
    resource.setrlimit(resource.RLIMIT_AS, (start + (2 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    return lambda: peak() - start


def honest_values():
    """Return a value for each name that is allowed by default, and for each of its forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some kinds of tensor are in beta, and some deprecated
        return dict(enumerate([*_python_values(), *_numpy_values(), *_torch_values()]))


def _python_values():
    """Yield the values of Python's own types, and our schedules."""
    zone = datetime.timezone(datetime.timedelta(hours=1), "one")
    yield [None, True, 1, -(2**40), 2**3000, 0.5, "é", b"", b"\xff", 1j, (), (1, 2, 3, 4)]
    yield [bytearray(), bytearray(b"a"), {1}, frozenset({(1, 2)}), range(10**12), slice(1, None)]
    yield [collections.deque([1]), collections.deque([1], 2), collections.Counter("aab")]
    yield [collections.defaultdict(list, a=[1]), collections.defaultdict(), int, dict]
    yield collections.defaultdict(None, a=collections.deque([slice(1), collections.deque()]))
    yield [datetime.date(2000, 1, 2), datetime.time(1, tzinfo=datetime.timezone.utc)]
    yield [datetime.datetime(2000, 1, 2, tzinfo=zone), datetime.timedelta(-1, 2, 3)]
    yield [decimal.Decimal("1e999999"), fractions.Fraction(-1, 3), uuid.UUID(int=5)]
    yield [pathlib.Path("/a/b"), pathlib.PurePosixPath(), {pathlib.Path("a"): 1}]
    yield [types.SimpleNamespace(a=1, kind=int), argparse.Namespace(items=[1], kind=float)]
    yield {schedules.Shifted(schedules.Power(0.1), 2): schedules.Uniform()}
    yield random.Random(1)


def _numpy_values():
    """Yield NumPy's scalars, arrays, dtypes and random generators."""
    yield [np.float32(2), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64(1, "s")]
    yield [np.arange(4, dtype=">i2").reshape(2, 2).T, np.array(["a"]), np.zeros((0, 3))]
    yield [np.array(1j), np.arange(8).reshape(2, 2, 2).transpose(1, 0, 2), np.dtype("m8[2D]")]
    yield from (np.random.Generator(kind(1)) for kind in BIT_GENERATORS)
    yield from (np.random.RandomState(1), np.random.RandomState(np.random.PCG64(1)))
    yield from (np.random.Philox(1), np.random.SeedSequence([1, 2]).spawn(1)[0])


def _torch_values():
    """Yield torch's small values, and each kind of tensor."""
    matrix = torch.tensor([[0.0, 1], [2, 0]])
    yield [torch.__version__, torch.Size([1, 2]), torch.device("cuda", 1), torch.bfloat16]
    yield [torch.strided, torch.per_tensor_affine, torch.Tensor, torch.device("cpu")]
    yield torch.Generator().manual_seed(1)
    yield [matrix, matrix.T[1:], matrix[0].expand(3, 2), torch.empty(0, 2), torch.tensor(1j).conj()]
    yield [matrix.to(torch.float8_e4m3fn), matrix.to(torch.uint16), matrix.to("meta")]
    yield from (nn.Parameter(matrix), nn.Buffer(matrix), nn.BatchNorm1d(1).state_dict())
    for tensor in (matrix.clone(), nn.Parameter(matrix)):
        tensor.note = "a"
        tensor.norm = matrix
        tensor.kind = int
        yield tensor
    yield [matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_bsc((1, 1))]
    for dtype in (torch.qint8, torch.qint32, torch.quint4x2):
        yield torch.quantize_per_tensor(matrix, 0.5, 1, dtype)
    yield torch.quantize_per_channel(matrix, torch.ones(2), torch.tensor([0, 1]), 1, torch.qint8)
    if "torch._utils._rebuild_nested_tensor" in torch_internals.default_globals():
        yield torch.nested.nested_tensor([matrix, matrix[:1]])
    # These two are how torch saves the tensors of devices that have no storage.
    yield Call(
        torch._utils._rebuild_device_tensor_from_cpu_tensor, matrix, torch.float, "cpu", False
    )
    array = matrix.numpy()
    yield Call(torch._utils._rebuild_device_tensor_from_numpy, array, torch.bfloat16, "cpu", False)
