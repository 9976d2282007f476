"""Writing `Weights` as safetensors files or as a pickle, in one process.

Each tensor of the `Weights` is a *source*, from which the tensors in the files are made, perhaps
under other keys. See [Note: conversions].
"""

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
from . import safetensors_header, step_metadata
from .commit import open_export_commit
from .file_names import PICKLE_SUFFIXES, names_a_folder
from .huggingface.conversion import Conversion, PlannedKey, ReplayValues
from .huggingface.folder import ModelFolder
from .source import Spec, Weights


def _split_into_files(
    specs: Mapping[str, Spec], stem: str, max_file_bytes: float
) -> dict[str, list[str]]:
    """Return the keys of each weight file by its name, divided as the libraries divide them."""
    files: list[list[str]] = []
    current_keys: list[str] = []
    current_bytes = 0
    for key, spec in specs.items():
        if spec.nbytes > max_file_bytes:
            # The tensor gets a file to itself, and the current file stays open for later tensors.
            files.append([key])
            continue
        if current_bytes + spec.nbytes > max_file_bytes:
            files.append(current_keys)
            current_keys = []
            current_bytes = 0
        current_keys.append(key)
        current_bytes += spec.nbytes
    if current_keys:
        files.append(current_keys)

    count = len(files)
    if count == 1:
        return {f"{stem}.safetensors": files[0]}
    return {f"{stem}-{n:05}-of-{count:05}.safetensors": keys for n, keys in enumerate(files, 1)}


class _SourceReader:
    """Takes one source after another from the bytes that a `Weights` streams.

    The sources must be asked for in the order in which `stream` has them. `report_bytes` is told
    the size of each segment that has been consumed.
    """

    def __init__(
        self, weights: Weights, stream: Iterator[Tensor], report_bytes: Callable[[int], object]
    ) -> None:
        self.weights = weights
        self._stream = stream
        self._report_bytes = report_bytes
        self.known: ReplayValues = {}  # the tensors that a conversion keeps for its next keys

    def read_segments(self, key: str) -> Iterator[Tensor]:
        """Yield the bytes of the next tensor, in segments."""
        remaining_bytes = self.weights.specs[key].nbytes
        while remaining_bytes:
            segment = next(self._stream)
            yield segment
            remaining_bytes -= len(segment)
            self._report_bytes(len(segment))

    def read_whole(self, key: str) -> Tensor:
        """Return the next tensor, in new host memory."""
        _, shape, dtype = self.weights.specs[key]
        assert dtype
        tensor = tensors.host_buffer(shape, dtype)
        unfilled = tensors.as_bytes(tensor)
        for segment in self.read_segments(key):
            unfilled[: len(segment)] = segment
            unfilled = unfilled[len(segment) :]
        return tensor


class ExportWriter:
    """The writer of one export's files.

    Call `begin`, `write` and `commit`, and whatever happens, `discard` in the end.

    Args:
        specs: The specs of the `Weights` that `write` will get, with the dtypes to write.
        max_shard_size: The most bytes of tensors in one file of a folder. A larger tensor gets a
            file to itself.
        folder: How the model's library lays out the export.
        dtype: The dtype that the user asked for, which goes into the model's config.
        position: The step count for the headers. It is None for weights with no step, such as the
            result of a merge.
    """

    def __init__(
        self,
        path: Location,
        specs: Mapping[str, Spec],
        max_shard_size: int,
        folder: ModelFolder,
        dtype: torch.dtype | None,
        position: Position | None,
    ) -> None:
        self._metadata = step_metadata.with_position(folder.header, position)
        self._source_specs = specs
        self._folder = folder
        self._text_files = folder.texts(dtype)
        self._conversion = Conversion(folder.conversion, specs)
        self.specs = self._conversion.specs  # by the keys in the files
        self.nbytes = sum(spec.nbytes for spec in self.specs.values())
        self._name = path.name
        self._is_pickle = path.suffix.lower() in PICKLE_SUFFIXES
        self._require_writable()
        self._warn_about_folder()

        if names_a_folder(path):
            max_file_bytes = max_shard_size if folder.can_shard else math.inf
            files = _split_into_files(self.specs, folder.stem, max_file_bytes)
        else:
            files = {path.name: list(self.specs)}
        self._keys_by_file = {name: self._in_file_order(keys) for name, keys in files.items()}
        self._commit = open_export_commit(path.absolute(), folder, list(files), self._index_text)

    def _require_writable(self) -> None:
        """Raise if there is nothing to write, or if the file format cannot hold a value."""
        if not self.specs:
            raise EMAError("There is no tensor to export. Check what the EMA tracks.")
        if not self._is_pickle:
            for key, spec in self.specs.items():
                safetensors_header.require_supported(key, spec)

    def _warn_about_folder(self) -> None:
        """Warn of whatever the folder will lack."""
        if left_out := self._folder.left_out:
            warn(
                f"An adapter's folder leaves out the averages of {listing(left_out)}, which "
                "belong to the base model. To keep them, export to a .safetensors file."
            )
        for message in self._folder.warnings:
            warn(message)

    def _in_file_order(self, keys: list[str]) -> list[str]:
        """Return one file's keys in the order in which they are written.

        In a safetensors file, wide dtypes come first, so that each tensor is aligned. Within a
        width, keys that are made from the same sources stay together.
        """
        if self._is_pickle:
            return keys

        def itemsize(key: str) -> int:
            dtype = self.specs[key].dtype
            return dtype.itemsize if dtype else 0

        return sorted(self._conversion.grouped_by_sources(keys), key=itemsize, reverse=True)

    def _reading_plan(self) -> Iterator[PlannedKey]:
        """Yield each key in the order of writing, with the sources that have to be read for it."""
        keys: list[str] = []
        for file_keys in self._keys_by_file.values():
            keys += file_keys
        if not self._is_pickle:
            yield from self._conversion.reading_plan(keys)
            return

        seen_ties = set()  # a pickle holds a tied tensor once, so the tensor is read once
        for key in keys:
            spec = self.specs[key]
            is_new_tensor = spec.dtype is not None and spec.tie not in seen_ties
            yield PlannedKey(key, self._conversion.sources(key) if is_new_tensor else ())
            seen_ties.add(spec.tie)

    def keys_to_read(self) -> list[str]:
        """Return the keys of the sources, in the order in which `write` streams them."""
        keys: list[str] = []
        for planned in self._reading_plan():
            keys += planned.to_read
        return keys

    def begin(self) -> None:
        """Check and lock the destination. See [Note: committing an export]."""
        with self._commit.blaming_other_writers():
            self._commit.begin()

    def write(self, weights: Weights) -> None:
        """Write all weight files."""
        for _ in self.write_by_key(weights):
            continue

    def write_by_key(
        self, weights: Weights, show_progress: bool = True
    ) -> Generator[None, None, None]:
        """Write all weight files, and yield after each key, so that writers can take turns."""
        keys_to_read = self.keys_to_read()
        plan = self._reading_plan()
        total_bytes = sum(self._source_specs[key].nbytes for key in keys_to_read)
        bar = report.progress(total_bytes, self._name, show_progress)
        reader = _SourceReader(weights, weights.stream(keys_to_read), bar.update)
        with bar, self._commit.blaming_other_writers():
            for name, keys in self._keys_by_file.items():
                size = sum(self.specs[key].nbytes for key in keys)
                file_plan = islice(plan, len(keys))
                with self._commit.create(name, size) as file:
                    if self._is_pickle:
                        yield from self._write_pickle(file, file_plan, reader)
                    else:
                        yield from self._write_safetensors(file, keys, file_plan, reader)

    def _write_pickle(
        self, file: IO[bytes], plan: Iterator[PlannedKey], reader: _SourceReader
    ) -> Iterator[None]:
        """Read all values into memory, yielding after each key, and then `torch.save` them."""
        values: dict[str, object] = {}  # by tie, so that tied keys share one tensor
        for key, to_read in plan:
            tie = self.specs[key].tie
            if tie not in values:
                if to_read:  # only a folder has a conversion, so this is a single source
                    values[tie] = reader.read_whole(*to_read)
                else:
                    values[tie] = reader.weights.non_tensor(key)
            yield
        torch_save({key: values[spec.tie] for key, spec in self.specs.items()}, file)

    def _write_safetensors(
        self, file: IO[bytes], keys: list[str], plan: Iterator[PlannedKey], reader: _SourceReader
    ) -> Iterator[None]:
        """Write the header and then the tensors of one file, yielding after each key."""
        specs = {key: self.specs[key] for key in keys}
        file.write(safetensors_header.encode_header(specs, self._metadata))
        for key, to_read in plan:
            if to_read:
                reader.known.clear()  # free the earlier sources before the next ones are read
            if unchanged_source := self._conversion.unchanged_from(key):
                # The bytes go straight to the file, so the tensor is not put together here.
                for segment in reader.read_segments(unchanged_source):
                    file.write(segment.numpy().data)
            else:
                for source_key in to_read:
                    reader.known[source_key] = reader.read_whole(source_key)
                converted = self._conversion.compute(key, reader.known)
                file.write(tensors.as_bytes(converted).numpy().data)
            yield

    def _index_text(self, prefix: str) -> str:
        """Return the JSON that maps each key to its file, with `prefix` before each file's name."""
        weight_map = {}
        for name, keys in self._keys_by_file.items():
            for key in keys:
                weight_map[key] = prefix + name
        index = {
            "metadata": {**self._folder.index, "total_size": self.nbytes},
            "weight_map": weight_map,
        }
        return json.dumps(index, indent=2, sort_keys=True) + "\n"

    def commit(self) -> None:
        """Write the configs and the index, and make the export appear."""
        with self._commit.blaming_other_writers():
            self._commit.commit(self._text_files)

    def discard(self) -> None:
        """Clear away whatever is not committed, and release the lock."""
        self._commit.discard()


def write_in_one_process(outputs: Sequence[ExportWriter], all_weights: Sequence[Weights]) -> None:
    """Write and commit one export for each of `all_weights`, which need no other rank.

    The exports take turns, one key at a time.
    """
    with ExitStack() as stack:
        writes: list[Iterator[None]] = []
        for output, weights in zip(outputs, all_weights, strict=True):
            stack.callback(output.discard)
            output.begin()
            is_first = not writes
            write = output.write_by_key(weights, show_progress=is_first)
            writes.append(stack.enter_context(closing(write)))
        for _ in zip_longest(*writes):  # each round writes one key of every export
            continue
        for output in outputs:
            output.commit()
