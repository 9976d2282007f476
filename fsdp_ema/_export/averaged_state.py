"""The state dict of a running job's averaged model, and which rank sends each part of it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from copy import deepcopy
from itertools import product
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._average import across_ranks
from .._average.engine import Engine
from .._base import arguments, replicas, sharding, tensors
from .._base.collective import Ranks
from .._base.sharding import Chunk
from .._model.scan import Entry, is_extra_state, require_values
from ..errors import EMAError
from . import libraries
from .libraries import Folder
from .weights import Spec, check_values, specs_of

Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class Options(NamedTuple):
    dtype: torch.dtype | None
    tracked_only: bool
    transform: Transform | None

    def checked(self) -> dict[str, object]:
        """What all ranks have to agree on."""
        if self.transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function or None, not {self.transform!r}.")
        return {
            "dtype": arguments.float_dtype(self.dtype),
            "tracked_only": arguments.choice("tracked_only", self.tracked_only, False, True),
            "transform": "given" if self.transform else None,
        }


class _Item(NamedTuple):
    """One value of the state dict."""

    value: object
    dtype: torch.dtype | None  # the one to write; None if the value is no tensor
    origin: Entry | None  # None if a hook or the transform computed it


class Shards(NamedTuple):
    """Each value of the state dict, given to exactly one rank."""

    specs: dict[str, Spec]
    own: dict[str, dict[Chunk, Tensor]]  # what this rank sends
    by_rank: list[dict[str, list[Chunk]]]  # what every rank sends; empty but on rank 0
    others: dict[str, object]  # the values that are no tensors; empty but on rank 0
    whole: dict[str, dict[Chunk, Tensor]]  # the parameters that this rank has whole, as under DDP


def _merge_stages(found: list[tuple[list[int], dict[str, Spec]]]) -> dict[str, Spec]:
    """The keys of all pipeline stages."""
    specs: dict[str, Spec] = {}
    for ranks, own in found:
        for key, spec in own.items():
            known = specs.setdefault(key, spec)
            if (known.shape, known.dtype) != (spec.shape, spec.dtype):
                raise EMAError(
                    f"{key} is {spec[1:]} on rank {ranks[0]} but {known[1:]} on a lower rank. A "
                    "name must mean one tensor: keep the whole model's names in each pipeline "
                    "stage, and make a sharded tensor a DTensor."
                )
    return specs


class AveragedState:
    """Making one is collective, and so is each method. Its tensors are still sharded."""

    def __init__(self, ranks: Ranks, engine: Engine, options: Options, doing: str) -> None:
        self._ranks, self._options, self._doing = ranks, options, doing
        self._dtype = arguments.float_dtype(options.dtype)
        self.scan = across_ranks.scan_together(ranks, engine, doing)
        self._averaged = engine.shadow.tensors.keys()
        self._items = ranks.together(lambda: self._state(engine.model_values(self.scan)), doing)

    def _state(self, values: Mapping[str, Tensor]) -> dict[str, _Item]:
        with self.scan.substituted(values):
            state = self.scan.state_dict()
            origins = self.scan.origins(state)
        # What a hook computes has the shadow's dtype, so the live model has to tell its own.
        live = self.scan.state_dict() if None in origins.values() else {}
        float32 = self._kept_in_float32(state)
        items = {}
        for key, value in state.items():
            origin, dtype = origins[key], None
            if isinstance(value, Tensor):
                own = origin.tensor if origin else live.get(key, value)
                dtype = Spec(key, (), own.dtype).cast(self._dtype, key in float32).dtype
            if sharding.is_held(value):
                items[key] = _Item(value, dtype, origin)
        return items

    def _kept_in_float32(self, keys: Collection[str]) -> set[str]:
        if self._dtype is None:
            return set()
        by_part = (libraries.kept_in_float32(part, keys) for part in self.scan.parts)
        return {key for kept in by_part for key in kept.get(arguments.dtype_name(self._dtype), ())}

    def specs(self) -> dict[str, Spec]:
        own = specs_of({key: item.value for key, item in self._items.items()})
        for key, item in self._items.items():
            own[key] = own[key]._replace(dtype=item.dtype)
        return _merge_stages(self._ranks.distinct(own))

    def describe_folder(self) -> Folder:
        """On rank 0, how the model's library stores it. Call this before `select`, since a
        library's code expects the whole model."""
        specs = None if self._options.transform else self.specs()

        def describe() -> Folder:
            if self._ranks.rank:
                return Folder()
            return libraries.describe(self.scan.parts[0], specs, self._averaged)

        return self._ranks.together(describe, "arrange the export for the model's library")

    def select(self, wanted: set[str] | None) -> None:
        """Apply `tracked_only` and `transform`, and keep the `wanted` keys, or with None all."""
        if self._options.tracked_only:
            self._items = {k: item for k, item in self._items.items() if self._is_average(k, item)}
        if transform := self._options.transform:
            self._ranks.together(lambda: self._transform(transform), "run transform()")
        if wanted:
            self._items = {key: item for key, item in self._items.items() if key in wanted}

    def _is_average(self, key: str, item: _Item) -> bool:
        return item.origin.name in self._averaged if item.origin else not is_extra_state(key)

    def _checked(self) -> dict[str, Tensor]:
        """Each item's tensor, if all are fit to ship."""
        items = {key: item for key, item in self._items.items() if item.dtype}
        found = {key: self._plain(key, item) for key, item in items.items()}
        shards = [
            (sharding.local(found[key]), cast(torch.dtype, items[key].dtype)) for key in items
        ]
        sound = tensors.known_sound(shards)
        for (key, item), (shard, dtype), is_sound in zip(items.items(), shards, sound, strict=True):
            if not is_sound:
                is_buffer = item.origin is None or item.origin.is_buffer
                check_values(key, shard, dtype, self._is_average(key, item), is_buffer)
        return found

    def _plain(self, key: str, item: _Item) -> Tensor:
        assert item.dtype and isinstance(item.value, Tensor)
        sharding.require_known_sharding(key, item.value)
        tensor = sharding.reduced(item.value)
        if item.origin:
            require_values(item.origin)
        if sharding.is_encoded(tensor):
            raise EMAError(
                f"{key} is a {type(sharding.local(tensor)).__name__}, whose values an export "
                "cannot hold. Pass tracked_only=True, and load the result over the quantized "
                "model with strict=False."
            )
        return tensor

    def _transform(self, transform: Transform) -> None:
        """It gets copies, so that nothing it does in place can reach the model or the average."""
        copies: dict[int, Tensor] = {}  # by the identity of the original, which keeps the ties
        state, origins, checked = {}, {}, self._checked()
        for key, item in self._items.items():
            if item.dtype and id(item.value) not in copies:
                copies[id(item.value)] = sharding.clone(checked[key], item.dtype)
            state[key] = cast(Tensor, copies.get(id(item.value), item.value))
            origins[id(state[key])] = item.origin
        with torch.no_grad():
            result = transform(dict(state))
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise ValueError(
                f"transform must return a dict from name to tensor, not a {type(result).__name__}."
            )
        # A tensor that was kept in float32 stays so under a new name.
        float32 = self._kept_in_float32(state)
        kept = {id(state[key]) for key in float32}
        self._items = {}
        for key, spec in specs_of(result).items():
            if sharding.is_held(value := result[key]):
                dtype = spec.cast(self._dtype, key in float32 or id(value) in kept).dtype
                self._items[key] = _Item(value, dtype, origins.get(id(value)))

    def share_out(self) -> Shards:
        """Check the values, and settle which rank sends each chunk."""
        specs = self.specs()
        # Numbers stand for the keys on the way to rank 0 and back, which is much less to send.
        keys = list(specs)
        numbers = {key: number for number, key in enumerate(keys)}
        chunks: dict[str, dict[Chunk, Tensor]] = {}
        whole: dict[str, dict[Chunk, Tensor]] = {}

        def claim() -> dict[int, replicas.Claims]:
            held = {}
            for key, tensor in self._checked().items():
                chunks[key], origin = dict(sharding.chunks(key, tensor)), self._items[key].origin
                is_parameter = bool(origin and not origin.is_buffer)
                if not sharding.replica(tensor)[0]:
                    held[numbers[key]] = replicas.Held(tensor, chunks[key], compare=is_parameter)
                if is_parameter and not sharding.is_sharded(tensor):
                    whole[key] = chunks[key]
            return replicas.claims(self._ranks, held)

        def by_key(granted: dict[int, list[Chunk | None]]) -> dict[str, list[Chunk]]:
            return {keys[number]: list(filter(None, own)) for number, own in granted.items()}

        assignment = replicas.assign(self._ranks, self._ranks.together(claim, self._doing))
        differing = {keys[number]: rank for number, rank in assignment.differing.items()}
        replicas.refuse_differing(differing)
        own = {}
        for key, granted in by_key(assignment.own).items():
            own[key] = {chunk: chunks[key][chunk] for chunk in granted}
        by_rank = [by_key(granted) for granted in assignment.by_rank]
        has_others = any(spec.dtype is None for spec in specs.values())
        return Shards(specs, own, by_rank, self._others() if has_others else {}, whole)

    def _others(self) -> dict[str, object]:
        own = {key: item.value for key, item in self._items.items() if not item.dtype}
        others: dict[str, object] = {}
        copies = self._ranks.gather(self._ranks.together(lambda: deepcopy(own), self._doing))
        for found in reversed(copies):  # so that the lowest rank's value stays
            others |= found
        return others


# Cutting tensors into batches of bounded size, and what each rank sends of a batch.
#
# Every rank works out the same batches, and sender and receiver work out the same message, so only
# values travel. Large tensors are cut, and small ones travel together.


BATCH_BYTES = 8 << 20  # of an export
_ALIGNMENT = 16  # the widest dtype's

# The chunks that this rank sends, with their values, by key.
Own = Mapping[str, Mapping[Chunk, Tensor]]


class Slice(NamedTuple):
    """A chunk of a tensor that is one run of bytes in row-major order."""

    key: str
    chunk: Chunk
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.chunk.numel * self.dtype.itemsize


Batch = list[Slice]
# For each slice of a batch: the chunks that make it up, with their values.
Pieces = list[list[tuple[Chunk, Tensor]]]


def _runs(shape: Sequence[int], limit: int) -> Iterator[Chunk]:
    """Chunks of at most `limit` values that cover a tensor in row-major order."""
    if prod(shape) == 0:
        return
    if prod(shape) <= limit:
        yield Chunk.whole(shape)
        return
    # The first dimension of which one index fits is cut into ranges, and those before it into ones.
    dim = next(dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) <= limit)
    inner = tuple(shape[dim + 1 :])
    rows = limit // prod(inner)
    for outer in product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], rows):
            offsets = (*outer, start) + (0,) * len(inner)
            sizes = (1,) * dim + (min(rows, shape[dim] - start), *inner)
            yield Chunk(offsets, sizes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def cut_into_batches(
    specs: Mapping[str, Spec], keys: Sequence[str], limit: int, longest_slice: int
) -> list[Batch]:
    """Batches of `limit` bytes. A longer slice is a batch by itself."""
    batches: list[Batch] = []
    room = 0
    for key in keys:
        _, shape, dtype = specs[key]
        assert dtype
        for chunk in _runs(shape, max(longest_slice // dtype.itemsize, 1)):
            part = Slice(key, chunk, dtype)
            if part.nbytes > room:
                batches.append([])
                room = limit
            batches[-1].append(part)
            room -= _padded(part.nbytes)
    return batches


def buffer_size(batches: Sequence[Batch], senders: Sequence[Mapping[str, Sized]]) -> int:
    """Bytes that hold all the messages of these `senders` for any one batch."""
    chunk_counts: Counter[str] = Counter()
    for held in senders:
        chunk_counts.update({key: len(chunks) for key, chunks in held.items()})
    largest = 0
    for batch in batches:
        # Each chunk in a message is padded.
        size = sum(part.nbytes + _ALIGNMENT * chunk_counts[part.key] for part in batch)
        largest = max(largest, size)
    return largest + _ALIGNMENT


def view_in_buffer(buffer: Tensor, start: int, chunk: Chunk, dtype: torch.dtype) -> Tensor:
    return buffer[start : start + chunk.numel * dtype.itemsize].view(dtype).view(chunk.sizes)


class _Part(NamedTuple):
    position: int  # of its slice in the batch
    shard: Chunk  # the sender's chunk, of which it is a part
    chunk: Chunk
    start: int  # of its bytes in the message


class Message:
    """What the rank that has `held` sends of a batch."""

    def __init__(self, batch: Batch, held: Mapping[str, Iterable[Chunk]]) -> None:
        self._batch = batch
        self._parts: list[_Part] = []
        self.size = 0
        for position, (key, wanted, dtype) in enumerate(batch):
            for shard in held.get(key, ()):
                if chunk := shard.overlap(wanted):
                    self._parts.append(_Part(position, shard, chunk, self.size))
                    self.size += _padded(chunk.numel * dtype.itemsize)

    def pack(self, own: Own, buffer: Tensor) -> None:
        sources = []
        for position, shard, chunk, start in self._parts:
            key, _, dtype = self._batch[position]
            sources.append(chunk.cut(own[key][shard], shard))
            view_in_buffer(buffer, start, chunk, dtype).copy_(sources[-1], non_blocking=True)
        tensors.wait_for_transfers([buffer, *sources])

    def add_received(self, pieces: Pieces, buffer: Tensor) -> None:
        for position, _, chunk, start in self._parts:
            pieces[position].append(
                (chunk, view_in_buffer(buffer, start, chunk, self._batch[position].dtype))
            )

    def add_own(self, pieces: Pieces, own: Own) -> None:
        """This rank's parts, straight from its shards."""
        for position, shard, chunk, _ in self._parts:
            values = own[self._batch[position].key][shard]
            pieces[position].append((chunk, chunk.cut(values, shard)))


def require_complete(key: str, wanted: int, chunks: Iterable[Chunk]) -> None:
    if sum(chunk.numel for chunk in chunks) != wanted:
        raise EMAError(
            f"The ranks of this call do not hold each value of {key} exactly once. Make the call "
            "on all ranks of its mesh, and shard it the same way on all."
        )
