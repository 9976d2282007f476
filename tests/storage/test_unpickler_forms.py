"""The safe unpickler loads what a save can write, and refuses every other use of the same names."""

import argparse
import codecs
import collections
import copy
import dataclasses
import datetime
import enum
import io
import os
import pickle
import types
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed import AllreduceOptions
from torch.distributed.checkpoint import metadata
from torch.distributed.tensor import DeviceMesh, Shard

from fsdp_ema import checkpoint
from fsdp_ema._storage import torch_internals, unpickler
from fsdp_ema.checkpoint._format.dcp_metadata import parse_metadata
from fsdp_ema.schedules import Constant
from pickles import (
    BIT_GENERATORS,
    Call,
    archive_of,
    bound_time_and_memory,
    honest_values,
    name,
    pushed,
    saved,
)
from ranks import on_ranks
from spies import no_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HUGE = 10**10


def described(value):
    """What two equal values share, whatever their class's `==` does."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return repr(value.unbind())
    if isinstance(value, np.random.BitGenerator):
        value = np.random.Generator(value)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return value.standard_normal(700).tolist()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if hasattr(value, "getrandbits"):
        return value.getstate()
    attributes = getattr(value, "__dict__", None) if isinstance(value, torch.Tensor | dict) else ()
    return type(value), repr(value), repr(attributes)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_bounded", [True, False])
def test_every_listed_value_loads_as_an_unrestricted_load_gives_it(protocol, is_bounded):
    for key, value in honest_values().items():
        expected = torch.load(saved(value, protocol), weights_only=False)
        loaded = unpickler.load(saved(value, protocol), is_bounded=is_bounded)
        assert described(loaded) == described(expected), key
        assert unpickler.refused_names(saved(value, protocol)) == []


def test_every_function_that_torch_allows_has_its_forms_listed():
    rules = unpickler._listed_table().rules
    for key, value in torch_internals.default_globals().items():
        if callable(value):
            assert not rules[id(value)].call((HUGE,)), key


def test_a_resume_goes_on_with_the_same_random_numbers_and_the_version(tmp_path):
    state = {kind.__name__: np.random.Generator(kind(1)) for kind in BIT_GENERATORS}
    state["legacy"] = np.random.RandomState(2)
    for generator in state.values():
        generator.standard_normal(3)
    with no_warnings():
        checkpoint.save(state | {"version": torch.__version__}, tmp_path, step=1)
        checkpoint.resume(loaded := dict.fromkeys([*state, "version"]), tmp_path)
    assert type(loaded["version"]) is type(torch.__version__)
    assert loaded["version"] == torch.__version__
    for key, generator in state.items():
        assert described(loaded[key]) == described(generator)


def numpy_maker(what):
    return name("numpy.random._pickle", f"__{what}_ctor")


@pytest.mark.parametrize("kind", BIT_GENERATORS)
def test_generators_load_in_the_forms_of_both_versions_of_numpy(kind):
    bits = kind(seeds := np.random.SeedSequence(5))
    bits.random_raw(3)
    maker = numpy_maker("bit_generator")
    first = numpy_maker("generator") + pushed(kind.__name__) + maker + b"\x86R"
    first += pushed(bits.state) + b"b"
    second = numpy_maker("generator") + maker + pushed((kind,)) + b"R"
    second += pushed((bits.state, seeds)) + b"b\x85R"
    old, new = (unpickler.load(archive_of(data + b".")) for data in (first, second))
    assert described(old) == described(new) == described(copy.deepcopy(bits))
    assert described(new.spawn(1)[0]) == described(bits.spawn(1)[0])


Point = collections.namedtuple("Point", "x y")


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    size: int


class Settings(dict):
    pass


class Layers(list):
    pass


class Tags(set):
    pass


class Marked(torch.Tensor):
    pass


class Keywords:
    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 1}


class Node:
    class Inner:
        pass

    def __init__(self):
        self.cycle = (self, [self])


def own_values():
    settings = Settings(a=Layers([1, 2]))
    settings.note = "n"
    return [Point(1, range(3)), Color.RED, {Slotted(1): 2}, settings, Tags({1}), Marked([1.0])]


@pytest.mark.parametrize("protocol", [2, 4])
def test_added_classes_of_every_kind_load(protocol):
    own = [Point, Color, Slotted, Settings, Layers, Tags, Marked, Node]
    with torch.serialization.safe_globals([*own, getattr]):
        loaded = unpickler.load(saved([*own_values(), Shard(1)], protocol))
        cycle = unpickler.load(saved(Node().cycle, protocol))
    assert repr(loaded) == repr([*own_values(), Shard(1)]) and loaded[3].note == "n"
    assert cycle[0].cycle is cycle and cycle[1] == [cycle[0]]


def test_an_added_getattr_reaches_only_the_plain_methods_of_added_classes():
    def called(owner, attribute):
        method = name("builtins", "getattr") + owner + pushed(attribute) + b"\x86R"
        return unpickler.load(archive_of(method + b")R."))

    node, ordered = name(__name__, "Node"), name("collections", "OrderedDict")
    with torch.serialization.safe_globals([Node, getattr]):
        assert type(called(node, "Inner")) is Node.Inner
        for owner, attribute in (
            (node, "__subclasses__"),
            (ordered, "mro"),
            (pushed("a"), "upper"),
        ):
            with pytest.raises((ValueError, unpickler.UnsafeClass)):
                called(owner, attribute)


def test_an_attribute_of_a_class_that_is_passed_over_is_passed_over_too():
    with torch.serialization.safe_globals([getattr]):
        assert unpickler.load(saved([Node.Inner(), 1]), ignore_unsafe=True)[1] == 1


def test_an_added_class_gets_its_keywords_and_an_added_dtype_its_objects():
    with torch.serialization.safe_globals([Keywords, np.dtypes.ObjectDType]):
        own, array = unpickler.load(saved([Keywords(size=1), np.array([None, "a"])], 4))
    assert type(own) is Keywords and array.tolist() == [None, "a"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_values_of_any_class_are_passed_over_beside_the_weights(protocol):
    others = [
        *own_values(),
        *(
            Node(),
            Node.Inner(),
            Keywords(size=1),
            nn.Linear(1, 1),
            torch.optim.SGD,
            Node().__init__,
        ),
        *(
            np.array([None]),
            np.zeros(1, "i4,f4"),
            np.ma.array([1]),
            np.zeros((1, 1)).view(np.recarray),
        ),
        datetime.datetime(2000, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
        collections.defaultdict(Node),
        argparse.Namespace(__class__=Node, kind=Node),
        *(Call(dict, [("a", 1)]), Call(str, "a"), Call(tuple, [1])),
    ]
    file = saved({"hyper_parameters": others, "weight": torch.ones(2)}, protocol)
    loaded = unpickler.load(file, ignore_unsafe=True)
    assert loaded["weight"].tolist() == [1, 1] and len(loaded["hyper_parameters"]) == len(others)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_refusal_names_all_classes_at_once_and_calls_none(protocol, tmp_path):
    value = [Layers(), torch.ones(1), {Slotted(1): Layers()}, np.array([None])]
    value.append(Call(io.FileIO, str(tmp_path / "ran"), "w"))
    names = [f"{__name__}.Layers", f"{__name__}.Slotted", "numpy.dtypes.ObjectDType", "_io.FileIO"]
    (file := tmp_path / "a.pt").write_bytes(saved(value, protocol).getvalue())
    assert unpickler.refused_names(saved(value, protocol)) == names
    with pytest.raises(unpickler.UnsafeClass) as refusal:
        unpickler.load(file)
    assert str(refusal.value) == ", ".join(names) and not (tmp_path / "ran").exists()
    assert unpickler.how_to_allow(names) == unpickler.how_to_allow(refusal.value)


def forged(value, index, change):
    """The pickled form of `value`, with a change to its arguments (1) or its state (2)."""
    parts = list(value.__reduce_ex__(2))
    parts[index] = change(parts[index])
    return Call(parts[0], *parts[1], state=parts[2] if len(parts) > 2 else None)


def with_item(index, item):
    return lambda parts: (*parts[:index], item, *parts[index + 1 :])


def with_attributes(**attributes):
    return Call(torch._utils._rebuild_parameter_with_state, torch.ones(1), False, None, attributes)


def forged_values():
    """Values that ask for much, or for memory that is not theirs, in the form of a call."""
    expanded = torch.zeros(1, dtype=torch.int64).expand(HUGE)
    quantized = torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)
    by_channel = torch.quantize_per_channel(
        torch.ones(2), torch.ones(2), torch.zeros(2, dtype=torch.int64), 0, torch.qint8
    )
    one_scale = (torch.per_channel_affine, torch.ones(1), expanded[:1], 0)
    state = np.random.RandomState(0).get_state(legacy=False)
    state["state"]["pos"] = 10**9
    yield Call(list, Call(bytes, 50_000_000))
    for kind in (bytearray, torch.Tensor, torch.FloatTensor, torch.UntypedStorage, np.ndarray):
        yield Call(kind, HUGE)
    for kind in (list, set, collections.deque, collections.Counter, torch.Size, bytes):
        yield Call(kind, range(HUGE))
        yield Call(kind, expanded)
    yield from (Call(Fraction, "1e999999999"), Call(Fraction, Decimal("1e999999999")))
    yield from (
        Call(int, Decimal("1e999999999")),
        Call(Fraction, (1 << 8_000_000) - 1, 1 << 7_000_000),
    )
    yield from (Call(codecs.encode, b"ab", "hex"), Call(bytearray, "ab", "punycode"))
    yield Call(torch._tensor._rebuild_from_type_v2, bytearray, torch.Tensor, (HUGE,), {})
    yield Call(
        torch._tensor._rebuild_from_type_v2, np.zeros(1).__reduce__()[0], torch.Tensor, (), {}
    )
    yield Call(
        torch._utils._rebuild_device_tensor_from_cpu_tensor, expanded, torch.half, "cpu", False
    )
    yield Call(
        torch._utils._rebuild_sparse_tensor, torch.sparse_coo, (expanded[None], expanded, (1,))
    )
    yield forged(quantized, 1, with_item(2, (1000,)))
    yield forged(quantized, 1, lambda parts: (*parts[:2], (HUGE,), (0,), *parts[4:]))
    yield Call(torch._utils._rebuild_tensor, *quantized.__reduce_ex__(2)[1][:4])  # with no scale
    empty_blocks = (torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1, 0, 1), (1, 1))
    yield Call(torch._utils._rebuild_sparse_tensor, torch.sparse_bsr, empty_blocks)
    far_row = (torch.tensor([0, 2**30, 0]), expanded[:0], torch.ones(0), (2, 2**31))
    yield Call(torch._utils._rebuild_sparse_tensor, torch.sparse_csr, far_row)
    yield forged(by_channel, 1, with_item(4, one_scale))
    if "torch._utils._rebuild_nested_tensor" in torch_internals.default_globals():
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        yield forged(nested, 1, with_item(3, torch.tensor([0, -1000])))
    yield forged(np.zeros(1), 1, with_item(1, (HUGE,)))
    yield forged(np.zeros(1), 2, with_item(1, (HUGE,)))
    yield forged(np.dtype("f4"), 1, with_item(2, False))  # NumPy's own object, and not a copy
    yield forged(np.dtype("M8[s]"), 2, with_item(8, (None, (b"s", 1, 0, 1))))
    yield forged(np.random.RandomState(0), 2, lambda _: state)
    yield from (with_attributes(real=expanded), with_attributes(numel=int))
    yield Call(collections.OrderedDict, state={"values": list})
    yield Call(types.SimpleNamespace, state={"__deepcopy__": bytes})
    yield Call(DeviceMesh, "cpu", [0])


def forged_programs():
    """Instructions that no pickler writes for these values."""
    tensor = pushed(torch.ones(1))
    yield tensor + b"K\x00K\x07s"  # tensor[0] = 7
    yield tensor + pushed((False, None, None)) + b"b"
    yield pushed(np.zeros(1)) + b"K\x00K\x07s"
    yield pushed(np.zeros(1)) + pushed(np.zeros(2).__reduce__()[2]) + b"b"  # a second state
    yield pushed(bytearray(1)) + b"K\x00a"
    for kind in (name("builtins", "bytes"), name("numpy", "dtype"), name("torch", "Tensor")):
        yield kind + pushed((HUGE,)) + b"\x81"  # NEWOBJ
        yield kind + pushed((HUGE,)) + b"}\x92"  # NEWOBJ_EX
        yield b"(" + kind + pushed(HUGE) + b"o"  # OBJ
        yield b"(" + pushed(HUGE) + b"i" + kind[1:]  # INST
    yield b"\x96" + HUGE.to_bytes(8, "little")  # a bytearray of a claimed length
    yield pushed(AllreduceOptions) + b")\x81"  # a class from C++, so uninitialized memory
    if not dataclasses.is_dataclass(Shard):  # in a newer torch, this class is from C++ too
        yield pushed(Shard) + b")\x81"
    yield pushed(Color.RED) + pushed({"_value_": 2}) + b"b"
    for length in (HUGE, 2):
        first, second = (pushed(("storage", torch.ByteStorage, "0", "cpu", n)) for n in (4, length))
        yield first + b"Q" + second + b"Q"
    yield pushed(("storage", torch.ByteStorage, "0", "cpu", HUGE)) + b"Q"

    # Freeing a chain of these would overflow the stack, whichever end is filled first.
    deque, defaultdict = (name("collections", kind) + b")R" for kind in ("deque", "defaultdict"))
    yield (name("builtins", "slice") + b"NN") * 100 + b"N" + b"\x87R" * 100
    yield deque * 101 + b"a" * 100
    yield (defaultdict + b"N") * 100 + b"N" + b"s" * 100
    yield deque + b"q\x00" + (b"h\x00" + deque + b"q\x00a") * 100


def repeats():
    """Each uses one large value thousands of times."""
    text, numbers, key = "a" * 200_000, list(range(20_000)), tuple(range(20_000))
    yield [Call(codecs.encode, text, "latin1") for _ in range(2000)]
    yield [Call(PosixPath, text, text) for _ in range(2000)]
    for kind in (list, set, frozenset, torch.Size):
        yield [Call(kind, numbers) for _ in range(2000)]
    array_state = np.zeros(20_000, ">f8").__reduce__()[2]
    yield [forged(np.zeros(1), 2, lambda _: array_state) for _ in range(2000)]
    yield [Call(dict, items=[(key, 0)]) for _ in range(2000)]
    shared = 0
    for _ in range(25):
        shared = Call(Constant, state={"decay": (shared, shared)}, is_new=True)
    yield Call(dict, items=[(shared, 0)])
    yield from (Call(set, [shared]), Call(collections.Counter, [(0, shared)]))
    for _ in range(30):
        numbers = [numbers, numbers]
    yield Call(Color, numbers)  # whose error would print them


@on_ranks(0)
def test_an_allowed_name_in_a_form_that_no_save_writes_is_refused_before_it_costs_anything():
    files = [saved(value) for value in (*forged_values(), *repeats())]
    files += [archive_of(b"\x80\x02" + program + b".") for program in forged_programs()]
    growth = bound_time_and_memory()
    torch.serialization.add_safe_globals([Color, AllreduceOptions])
    for index, file in enumerate(files):
        for ignore_unsafe in (False, True):
            with pytest.raises(ValueError, match=r"^(it|its|expected \d+ bytes) "):
                unpickler.load(file, ignore_unsafe)
                pytest.fail(f"file {index} loads")
        assert growth() < 256 << 20, index
    assert Color.RED.value == 1


@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_tensor_cannot_reach_the_memory_behind_its_storage(is_bounded):
    """Only a newer torch checks all of these itself."""
    four_bytes_as_sixty = pushed(("storage", torch.ByteStorage, "0", "cpu", 60)) + b"Q"
    files = [archive_of(b"\x80\x02" + four_bytes_as_sixty + b".")]
    storage = torch.ones(4).__reduce_ex__(2)[1][0]
    for view in ((0, (5,), (1,)), (2**62, (2,), (1,)), (0, (5,), (2**62,))):
        files.append(saved(Call(torch._utils._rebuild_tensor, storage, *view)))
    for file in files:
        with pytest.raises((ValueError, RuntimeError), match="size"):
            unpickler.load(file, is_bounded=is_bounded)


def test_nothing_from_os_can_be_allowed(tmp_path):
    with torch.serialization.safe_globals([os.mkdir]), pytest.raises(unpickler.UnsafeClass):
        unpickler.load(saved(Call(os.mkdir, str(tmp_path / "ran"))))


def test_a_refused_sparse_tensor_does_not_fail_the_next_load():
    parts = (torch.tensor([[9]]), torch.ones(1), (2,))
    outside = Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, parts)
    with pytest.raises(RuntimeError, match="index"):
        unpickler.load(saved(outside))
    with pytest.raises(unpickler.UnsafeClass):
        unpickler.load(saved([outside, Layers()]))
    assert unpickler.load(saved(1)) == 1


@on_ranks(0)
def test_untrusted_metadata_is_held_to_the_same_rules():
    sizes = tuple(range(20_000))
    long_list = Call(metadata.TensorStorageMetadata, state={"size": [[0], HUGE]}, is_new=True)
    programs = [
        pushed(Call(torch.Size, Call(collections.OrderedDict))),
        pushed([Call(torch.Size, sizes) for _ in range(2000)]),
        pushed(long_list),
        pushed(metadata.Metadata) + pushed((None, {"version": "forged"})) + b"b",
        b"(" + pushed(torch.Size) + b")o",
    ]
    growth = bound_time_and_memory()
    for program in programs:
        with pytest.raises(ValueError, match=r"^it (would|has)"):
            parse_metadata([pickle.PROTO + b"\x02" + program + b"."], is_bounded=True)
    assert vars(metadata.Metadata).get("version") is None and growth() < 256 << 20
