"""Whatever a pickle says, reading it ends in little memory, and changes nothing that is shared."""

import pickle
import pickletools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from fsdp_ema._storage import torch_internals, unpickler
from fsdp_ema.checkpoint._format import dcp_metadata
from pickles import archive_of, bound_time_and_memory, honest_values, members, name, pushed, saved
from ranks import on_ranks

# Every file here has under 20 kB. This covers the limits' free allowance, and torch's own needs.
MOST_GROWTH = 128 << 20
NUMBERS = [0, 1, 2, -1, 255, 625, 10**6, 3 * 10**8, 2**31 - 1, 10**10, 2**62, -(2**63), 2**64]
TEXTS = ["", "0", "latin1", "hex", "1e999999999", "O8", "V8", "U99999999", "real", "data", "meta"]
STEPS = [opcode.code.encode("latin1") for opcode in pickletools.opcodes if opcode.arg is None]


def instructions(data):
    starts = [start for _, _, start in pickletools.genops(data)]
    steps = [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    return [step for step in steps if step[:1] != pickle.FRAME]  # whose length would go wrong


class Fuzzer:
    """Makes pickles from honest ones, which it holds as lists of instructions."""

    def __init__(self, seed, honest, allowed_names):
        self.rng = random.Random(seed)
        self.honest = [instructions(data) for data in honest]
        self.names = [name(*each.rsplit(".", 1)) for each in sorted(allowed_names)]
        self.numbers = [pushed(number) for number in NUMBERS]
        self.texts = [instructions(pushed(text) + b".")[0] for text in TEXTS]
        large = [range(10**10), torch.ones(1).expand(10**10), torch.ones(1), np.zeros(1), b"a", {}]
        self.values = [pushed(value) for value in large]

    def expression(self, depth):
        """Instructions that leave one value: a constant, a name, or a use of other values."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(rng.choice([self.numbers, self.texts, self.values, self.names]))
        parts = b"".join(self.expression(depth - 1) for _ in range(rng.randrange(3)))
        function, inner = rng.choice(self.names), self.expression(depth - 1)
        return rng.choice(
            [
                *[function + b"(" + parts + b"tR"] * 4,
                function + b"(" + parts + b"t\x81",
                b"(" + function + parts + b"o",
                b"(" + parts + b"t",
                b"](" + parts + b"e",
                inner + b"(" + parts + rng.choice([b"e", b"u", b"\x90", b"tb"]),
                inner + b"N}" + rng.choice(self.texts) + function + b"s\x86b",
            ]
        )

    def changed(self, index):
        """An honest pickle with a few of its instructions changed."""
        rng, steps = self.rng, list(self.honest[index])
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            at = rng.randrange(1, len(steps))
            kind = rng.choice(["alike"] * 6 + ["value", "insert", "splice", "drop", "bit"])
            if kind == "alike":
                codes, others = rng.choice(
                    [(b"KMJ\x8a", self.numbers), (b"X\x8c", self.texts), (b"c", self.names)]
                )
                places = [n for n, step in enumerate(steps) if step and step[0] in codes]
                steps[rng.choice(places or [at])] = rng.choice(others)
            elif kind == "value":
                steps[at] += pickle.POP + self.expression(1)
            elif kind == "insert":
                steps.insert(at, rng.choice([*STEPS, b"h" + bytes([rng.randrange(20)])]))
            elif kind == "splice":
                source = rng.choice(self.honest)
                start = rng.randrange(len(source))
                steps[at:at] = source[start : start + rng.randrange(12)]
            elif kind == "drop":
                steps[at] = b""
            elif steps[at]:
                step = bytearray(steps[at])
                step[rng.randrange(len(step))] ^= 1 << rng.randrange(8)
                steps[at] = bytes(step)
        return b"".join(steps)

    def next_pickle(self):
        """Returns the index of an honest pickle, and a pickle to put in its place."""
        index = self.rng.randrange(len(self.honest))
        if self.rng.random() < 0.7:
            return index, self.changed(index)
        return index, b"\x80\x02" + self.expression(3) + b"."


def shared_state(values):
    """The attributes of classes and functions, and NumPy's own dtypes."""
    attributes = [
        {key: id(item) for key, item in getattr(value, "__dict__", {}).items()} for value in values
    ]
    return attributes, [np.dtype(code).__reduce__() for code in "?bhilBHILefdFDMm"]


def is_read(read, data, growth):
    """Whether `read` gave a value. An error is fine, unless it is for lack of memory."""
    try:
        read()
        gave_a_value = True
    except Exception as error:
        assert not isinstance(error, MemoryError | SystemError), data
        assert "allocate" not in str(error) and len(str(error)) < 5000, data
        gave_a_value = False
    assert growth() < MOST_GROWTH, data
    return gave_a_value


def fuzz_archives(seed, rounds, growth):
    """Returns how many pickles gave a value."""
    files = [saved(value, protocol) for value in honest_values().values() for protocol in (2, 5)]
    for file in files:
        unpickler.load(file)  # which fills the caches that some of the functions have
    archives = [members(file) for file in files]
    allowed = unpickler._listed_table().values | torch_internals.added_globals()
    fuzzer = Fuzzer(seed, [each["archive/data.pkl"] for each in archives], allowed)
    shared = [*allowed.values(), unpickler.Ignored]
    before, loaded = shared_state(shared), 0
    for turn in range(rounds):
        index, data = fuzzer.next_pickle()
        file, ignore_unsafe = archive_of(data, archives[index]), bool(turn % 2)
        loaded += is_read(lambda: unpickler.load(file, ignore_unsafe), data, growth)  # noqa: B023
    assert shared_state(shared) == before
    return loaded


def fuzz_metadata(seed, rounds, growth, folder):
    dcp.save({"model": {"a": torch.ones(2, 3)}, "step": 1}, checkpoint_id=folder)
    honest = pickle.loads((folder / ".metadata").read_bytes())
    honest.storage_meta.checkpoint_id = honest.storage_meta.save_id = None  # the same in every run
    classes = [kind for kind in vars(metadata).values() if isinstance(kind, type)]
    classes += [torch.Size, type(next(iter(honest.storage_data.values())))]
    names = [f"{kind.__module__}.{kind.__name__}" for kind in classes]
    fuzzer = Fuzzer(seed, [pickle.dumps(honest, protocol) for protocol in (2, 3)], names)
    shared = [*classes, unpickler.Ignored, *metadata._MEM_FORMAT_ENCODING]
    before, loaded = shared_state(shared), 0
    for _ in range(rounds):
        _, data = fuzzer.next_pickle()

        def read(data=data):
            dcp_metadata.required_file_sizes(dcp_metadata.parse_metadata([data], is_bounded=True))

        loaded += is_read(read, data, growth)
    assert shared_state(shared) == before
    return loaded


@pytest.mark.parametrize("target", ["archives", "metadata"])
@on_ranks(0)
def test_a_random_pickle_ends_with_a_value_or_an_error_in_bounded_memory(target, tmp_path):
    warnings.simplefilter("ignore")
    growth = bound_time_and_memory()
    if target == "archives":
        loaded = fuzz_archives(0, 2500, growth)
    else:
        loaded = fuzz_metadata(0, 2500, growth, tmp_path)
    assert 100 < loaded < 2000  # so the changes reach past the first instruction, and matter
