"""The one writer: from a source of weights to a file or a folder, in one process."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from .._base import report, tensors
from .._base.url import Location
from ..errors import EMAError, listing
from . import placing, safetensors_header
from .conversion import Conversion
from .folder import Folder
from .placing import PICKLES, is_folder
from .weights import Spec, Weights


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


class Output:
    """The files of one export. Call `begin`, `write` and `commit`, and in the end `discard`."""

    def __init__(
        self,
        path: Location,
        specs: Mapping[str, Spec],
        max_shard_size: int,
        folder: Folder,
        dtype: torch.dtype | None,
    ) -> None:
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
            warnings.warn(
                f"An adapter's folder leaves out the averages of {listing(folder.left_out)}, which "
                "belong to the base model. To keep them, export to a .safetensors file.",
                stacklevel=2,
            )
        files = {path.name: list(self.specs)}
        if is_folder(path):
            files = _split(
                self.specs, folder.stem, max_shard_size if folder.can_shard else math.inf
            )
        self._files = {name: self._in_file_order(keys) for name, keys in files.items()}
        self._place = placing.place_for(path.absolute(), folder, list(files), self._index)
        self.discard = self._place.discard

    def _in_file_order(self, keys: list[str]) -> list[str]:
        """Wide dtypes first, so that each tensor is aligned. Parts of one source stay together."""
        if self._pickled:
            return keys

        def width(key: str) -> int:
            return getattr(self.specs[key].dtype, "itemsize", 0)

        return sorted(self._conversion.grouped_by_sources(keys), key=width, reverse=True)

    def _plan(self) -> Iterator[tuple[str, tuple[str, ...]]]:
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
        reads, plan = self.reads, self._plan()
        pieces = weights.stream(reads)
        bar = report.progress(sum(self._given[key].nbytes for key in reads), self._name)

        def take(source: str) -> Iterator[Tensor]:
            left = self._given[source].nbytes
            while left:
                yield (piece := next(pieces))
                left -= len(piece)
                bar.update(len(piece))

        def whole(source: str) -> Tensor:
            _, shape, dtype = self._given[source]
            assert dtype
            tensor, at = tensors.host_buffer(shape, dtype), 0
            for piece in take(source):
                tensors.as_bytes(tensor)[at : at + len(piece)] = piece
                at += len(piece)
            return tensor

        def write_pickle(stream: IO[bytes]) -> None:
            by_source: dict[str, Any] = {}
            for key, sources in plan:
                if (source := self.specs[key].source) not in by_source:
                    by_source[source] = whole(*sources) if sources else weights.other(key)
            torch.save({key: by_source[spec.source] for key, spec in self.specs.items()}, stream)

        def write_safetensors(stream: IO[bytes], keys: list[str]) -> None:
            specs = {key: self.specs[key] for key in keys}
            stream.write(safetensors_header.encode(specs, self._folder.metadata))
            for _, (key, sources) in zip(keys, plan, strict=False):
                if self._conversion.unchanged_from(key):
                    for piece in take(*sources):
                        stream.write(piece.numpy().data)
                    continue
                if sources:
                    known.clear()
                    known.update((source, whole(source)) for source in sources)
                stream.write(tensors.as_bytes(self._conversion.compute(key, known)).numpy().data)

        known: dict[Any, Any] = {}
        with bar, self._place.blaming_other_writers():
            for name, keys in self._files.items():
                size = sum(self.specs[key].nbytes for key in keys)
                with self._place.create(name, size) as stream:
                    write_pickle(stream) if self._pickled else write_safetensors(stream, keys)

    def _index(self, prefix: str = "") -> str:
        index = {
            "metadata": {**self._folder.index, "total_size": self.nbytes},
            "weight_map": {
                key: prefix + name for name, keys in self._files.items() for key in keys
            },
        }
        return json.dumps(index, indent=2, sort_keys=True) + "\n"

    def begin(self) -> None:
        with self._place.blaming_other_writers():
            self._place.begin()

    def commit(self) -> None:
        with self._place.blaming_other_writers():
            self._place.commit(self._texts)


def write_alone(
    weights: Weights, path: Location, max_shard_size: int, folder: Folder, dtype: torch.dtype | None
) -> Output:
    """A whole export, for a source that needs no other rank."""
    output = Output(path, weights.specs, max_shard_size, folder, dtype)
    try:
        output.begin()
        output.write(weights)
        output.commit()
    finally:
        output.discard()
    return output
