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
    """Is pickled as a call of `function`, or of its `__new__`, with any items and any state."""

    def __init__(self, function, *arguments, state=None, items=(), is_new=False):
        self.function, self.arguments, self.state, self.items = function, arguments, state, items
        self.is_new = is_new

    @property
    def __class__(self):  # the pickler compares it with the class of a `__new__`
        return self.function if self.is_new else Call

    def __reduce_ex__(self, protocol):
        function, arguments = self.function, self.arguments
        if self.is_new:
            function, arguments = copyreg.__newobj__, (function, *arguments)
        return function, arguments, self.state, None, iter(self.items)


def saved(value, protocol=2):
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
    file.seek(0)
    return file


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {each: archive.read(each) for each in archive.namelist()}


def pushed(value):
    """The instructions that leave `value` on the stack."""
    return members(saved(value))["archive/data.pkl"][2:-1]


def name(module, member):
    return f"c{module}\n{member}\n".encode()


def archive_of(data, others=None):
    """An archive with this pickle, and the members `others` or else one storage of four bytes."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member, content in (others or members(saved(torch.ones(1)))).items():
            archive.writestr(member, data if member.endswith("data.pkl") else content)
    file.seek(0)
    return file


def bound_time_and_memory(seconds=100):
    """On a forked rank: a runaway fails. Returns a function for the peak's growth in bytes."""

    def peak():
        status = pathlib.Path("/proc/self/status").read_text()
        return int(re.search(r"VmPeak:\s*(\d+)", status)[1]) << 10

    start = peak()
    resource.setrlimit(resource.RLIMIT_AS, (start + (2 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    return lambda: peak() - start


def honest_values():
    """A value for each name that is allowed by default, and for each of its forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some kinds of tensor are in beta, and some deprecated
        return dict(enumerate([*_python_values(), *_numpy_values(), *_torch_values()]))


def _python_values():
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
    yield [np.float32(2), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64(1, "s")]
    yield [np.arange(4, dtype=">i2").reshape(2, 2).T, np.array(["a"]), np.zeros((0, 3))]
    yield [np.array(1j), np.arange(8).reshape(2, 2, 2).transpose(1, 0, 2), np.dtype("m8[2D]")]
    yield from (np.random.Generator(kind(1)) for kind in BIT_GENERATORS)
    yield from (np.random.RandomState(1), np.random.RandomState(np.random.PCG64(1)))
    yield from (np.random.Philox(1), np.random.SeedSequence([1, 2]).spawn(1)[0])


def _torch_values():
    matrix = torch.tensor([[0.0, 1], [2, 0]])
    yield [torch.__version__, torch.Size([1, 2]), torch.device("cuda", 1), torch.bfloat16]
    yield [torch.strided, torch.per_tensor_affine, torch.Tensor, torch.device("cpu")]
    yield torch.Generator().manual_seed(1)
    yield [matrix, matrix.T[1:], matrix[0].expand(3, 2), torch.empty(0, 2), torch.tensor(1j).conj()]
    yield [matrix.to(torch.float8_e4m3fn), matrix.to(torch.uint16), matrix.to("meta")]
    yield from (nn.Parameter(matrix), nn.Buffer(matrix), nn.BatchNorm1d(1).state_dict())
    for tensor in (matrix.clone(), nn.Parameter(matrix)):
        tensor.note, tensor.norm, tensor.kind = "a", matrix, int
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
