"""Writing a source of weights as safetensors files or as a pickle, in one process."""

import json
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice, zip_longest
from typing import IO

import torch
from torch import Tensor

from .._base.locations import Location
from .._base.messages import listing
from .._core.average.step_rule import Position
from .._core.torch import tensors
from .._process import report
from .._storage.torch_save import torch_save
from ..errors import EMAError, warn
from . import commit, safetensors_header, step_metadata
from .file_names import PICKLES, is_folder
from .huggingface.conversion import Conversion
from .huggingface.folder import ModelFolder
from .source import Spec, Weights

# Each key, with the keys of the source that have to be read for it.
_ReadOrder = Iterator[tuple[str, tuple[str, ...]]]


def _split(specs: Mapping[str, Spec], stem: str, limit: float) -> dict[str, list[str]]:
    """The keys in each file, as the libraries divide them."""
    shards: list[list[str]] = []
    filling: list[str] = []
    size = 0
    for key, spec in specs.items():
        if spec.nbytes > limit:
            shards.append([key])
            continue
        if size + spec.nbytes > limit:
            shards.append(filling)
            filling, size = [], 0
        filling.append(key)
        size += spec.nbytes
    shards += [filling] if filling else []
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    count = len(shards)
    return {f"{stem}-{n:05}-of-{count:05}.safetensors": keys for n, keys in enumerate(shards, 1)}


class ExportWriter:
    """The files of one export. Call `begin`, `write` and `commit`, and in the end `discard`."""

    def __init__(
        self,
        path: Location,
        specs: Mapping[str, Spec],
        max_shard_size: int,
        folder: ModelFolder,
        dtype: torch.dtype | None,
        position: Position | None,
    ) -> None:
        """`position` goes into the headers. It is None for weights with no step, as of a merge."""
        self._metadata = step_metadata.with_position(folder.header, position)
        self._given, self._folder, self._texts = specs, folder, folder.texts(dtype)
        self._conversion = Conversion(folder.conversion, specs)
        self.specs = self._conversion.specs
        self.nbytes = sum(spec.nbytes for spec in self.specs.values())
        self._name, self._pickled = path.name, path.suffix.lower() in PICKLES
        if not self.specs:
            raise EMAError("There is no tensor to export. Check what the EMA tracks.")
        for key, spec in () if self._pickled else self.specs.items():
            safetensors_header.require_supported(key, spec)
        if folder.left_out:
            warn(
                f"An adapter's folder leaves out the averages of {listing(folder.left_out)}, which "
                "belong to the base model. To keep them, export to a .safetensors file."
            )
        for message in folder.warnings:
            warn(message)
        files = {path.name: list(self.specs)}
        if is_folder(path):
            files = _split(
                self.specs, folder.stem, max_shard_size if folder.can_shard else math.inf
            )
        self._files = {name: self._in_file_order(keys) for name, keys in files.items()}
        self._commit = commit.open_export_commit(path.absolute(), folder, list(files), self._index)
        self.discard = self._commit.discard

    def _in_file_order(self, keys: list[str]) -> list[str]:
        """Wide dtypes first, so that each tensor is aligned. Parts of one source stay together."""
        if self._pickled:
            return keys

        def width(key: str) -> int:
            return getattr(self.specs[key].dtype, "itemsize", 0)

        return sorted(self._conversion.grouped_by_sources(keys), key=width, reverse=True)

    def _plan(self) -> _ReadOrder:
        """Each key in the order of writing, with the sources that have to be read for it."""
        keys = [key for in_file in self._files.values() for key in in_file]
        if not self._pickled:
            yield from self._conversion.reading_plan(keys)
            return
        written = set()  # a pickle holds a tied tensor once
        for key in keys:
            spec = self.specs[key]
            is_read = spec.dtype is not None and spec.source not in written
            yield key, self._conversion.sources(key) if is_read else ()
            written.add(spec.source)

    @property
    def reads(self) -> list[str]:
        """The keys of the source, in the order in which `write` streams them."""
        return [source for _, sources in self._plan() for source in sources]

    def write(self, weights: Weights) -> None:
        for _ in self.write_by_key(weights):
            continue

    def write_by_key(
        self, weights: Weights, show_progress: bool = True
    ) -> Generator[None, None, None]:
        """Write all files, with a pause after each key. So several outputs can go side by side."""
        reads, plan = self.reads, self._plan()
        total = sum(self._given[key].nbytes for key in reads)
        bar = report.progress(total, self._name, show_progress)
        source = _Source(weights, weights.stream(reads), bar.update)
        write_file = self._write_pickle if self._pickled else self._write_safetensors
        with bar, self._commit.blaming_other_writers():
            for name, keys in self._files.items():
                size = sum(self.specs[key].nbytes for key in keys)
                with self._commit.create(name, size) as stream:
                    yield from write_file(stream, keys, islice(plan, len(keys)), source)

    def _write_pickle(
        self, stream: IO[bytes], keys: list[str], plan: _ReadOrder, source: "_Source"
    ) -> Iterator[None]:
        values: dict[str, object] = {}  # by their `source`, which keeps the ties
        for key, to_read in plan:
            tie = self.specs[key].source
            if tie not in values:
                values[tie] = source.whole(*to_read) if to_read else source.weights.other(key)
            yield
        torch_save({key: values[spec.source] for key, spec in self.specs.items()}, stream)

    def _write_safetensors(
        self, stream: IO[bytes], keys: list[str], plan: _ReadOrder, source: "_Source"
    ) -> Iterator[None]:
        specs = {key: self.specs[key] for key in keys}
        stream.write(safetensors_header.encode_header(specs, self._metadata))
        for key, to_read in plan:
            if to_read:
                source.known.clear()
            if self._conversion.unchanged_from(key):
                for segment in source.segments(*to_read):
                    stream.write(segment.numpy().data)
            else:
                source.known.update((name, source.whole(name)) for name in to_read)
                converted = self._conversion.compute(key, source.known)
                stream.write(tensors.as_bytes(converted).numpy().data)
            yield

    def _index(self, prefix: str = "") -> str:
        index = {
            "metadata": {**self._folder.index, "total_size": self.nbytes},
            "weight_map": {
                key: prefix + name for name, keys in self._files.items() for key in keys
            },
        }
        return json.dumps(index, indent=2, sort_keys=True) + "\n"

    def begin(self) -> None:
        with self._commit.blaming_other_writers():
            self._commit.begin()

    def commit(self) -> None:
        with self._commit.blaming_other_writers():
            self._commit.commit(self._texts)


class _Source:
    """Takes one tensor after another from a stream of bytes."""

    def __init__(
        self, weights: Weights, stream: Iterator[Tensor], on_bytes: Callable[[int], object]
    ) -> None:
        self.weights, self._stream, self._on_bytes = weights, stream, on_bytes
        self.known: dict[str | int, Tensor] = {}  # what a conversion keeps for its next keys

    def segments(self, key: str) -> Iterator[Tensor]:
        left = self.weights.specs[key].nbytes
        while left:
            segment = next(self._stream)
            yield segment
            left -= len(segment)
            self._on_bytes(len(segment))

    def whole(self, key: str) -> Tensor:
        _, shape, dtype = self.weights.specs[key]
        assert dtype
        tensor = tensors.host_buffer(shape, dtype)
        free = tensors.as_bytes(tensor)
        for segment in self.segments(key):
            free[: len(segment)] = segment
            free = free[len(segment) :]
        return tensor


def write_alone(outputs: Sequence[ExportWriter], sources: Sequence[Weights]) -> None:
    """Whole exports, side by side, from sources that need no other rank."""
    with ExitStack() as stack:
        writers: list[Iterator[None]] = []
        for output, weights in zip(outputs, sources, strict=True):
            stack.callback(output.discard)
            output.begin()
            writer = output.write_by_key(weights, show_progress=not writers)
            writers.append(stack.enter_context(closing(writer)))
        for _ in zip_longest(*writers):
            continue
        for output in outputs:
            output.commit()
