"""Files of whole weights, written by one process, that appear whole or not at all."""

import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import disk, kernels
from .arguments import dtype_name
from .errors import EMAError

_PICKLES = (".pt", ".pth", ".bin")


class Spec(NamedTuple):
    """What will be written under a key. Keys with one `source` hold one tied tensor."""

    source: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None for a value that is no tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0


@dataclass
class FolderFormat:
    """What a library expects to find in a folder."""

    stem: str = "model"
    can_shard: bool = True
    metadata: dict[str, str] = field(default_factory=dict)
    write_config: Callable[[Path], None] = lambda folder: None


def is_folder(path: Path) -> bool:
    return path.suffix.lower() not in (".safetensors", *_PICKLES)


def output_dtype(own: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and own.is_floating_point else own


def check_values(
    key: str, values: Tensor, dtype: torch.dtype, is_average: bool, is_buffer: bool
) -> None:
    """Refuse values that are unfit to ship as `dtype`. A buffer may be a mask of infinities."""
    flaw = kernels.flaw(values, dtype)
    if flaw == "overflow":
        raise EMAError(
            f"{key} overflows {dtype_name(dtype)}, whose largest value is "
            f"{torch.finfo(dtype).max:g}. Export in a dtype of wider range, such as float32."
        )
    if is_average and (flaw == "nan" or (flaw == "inf" and not is_buffer)):
        raise EMAError(
            f"The average of {key} is not finite (it holds {flaw}), so training had diverged. "
            "Export from an earlier checkpoint."
        )
    if flaw == "nan":
        warnings.warn(f"{key} is not averaged, and is exported with NaN in it.", stacklevel=2)


class Output:
    """The files of one export. Call `begin`, `write` for each of `files`, and `commit`."""

    def __init__(
        self, path: Path, specs: Mapping[str, Spec], max_shard_size: int, format: FolderFormat
    ) -> None:
        self._path, self._specs, self._format = path.absolute(), specs, format
        self._pickled = path.suffix.lower() in _PICKLES
        self._index = f"{format.stem}.safetensors.index.json"
        if not specs:
            raise EMAError("There is no tensor to export. Check what the EMA tracks.")
        for key, spec in specs.items():
            if spec.dtype is None and not self._pickled:
                raise EMAError(
                    f"{key} is not a tensor, and safetensors holds only tensors. "
                    "Export to a .pt file."
                )
        self.files = {path.name: list(specs)}
        if is_folder(path):
            self.files = self._shards(max_shard_size if format.can_shard else math.inf)
        self._stage: Path | None = None

    def _shards(self, limit: float) -> dict[str, list[str]]:
        shards: list[list[str]] = []
        size = 0
        for key, spec in self._specs.items():
            if not shards or size + spec.nbytes > limit:
                shards.append([])
                size = 0
            shards[-1].append(key)
            size += spec.nbytes
        if len(shards) == 1:
            return {f"{self._format.stem}.safetensors": shards[0]}
        return {
            f"{self._format.stem}-{number:05}-of-{len(shards):05}.safetensors": keys
            for number, keys in enumerate(shards, 1)
        }

    def begin(self) -> None:
        path = self._path
        if path.exists() and path.is_dir() != is_folder(path):
            raise EMAError(
                f"{path} is a {'folder' if path.is_dir() else 'file'}. A path that ends in "
                ".safetensors, .pt, .pth or .bin names a file, and any other a folder. "
                "Choose another path."
            )
        # Fixed names let the next export clear what a killed one left.
        beside, inside = path.parent / f".{path.name}.partial", path / ".export.partial"
        for leftover in (beside, inside):
            shutil.rmtree(leftover, ignore_errors=True)
        self._stage = inside if path.is_dir() else beside
        disk.make_folder(self._stage)

    def write(self, name: str, by_source: Mapping[str, Any]) -> None:
        """Write one of `files`, from host tensors that share no memory."""
        assert self._stage
        file = self._stage / name
        values = {key: by_source[self._specs[key].source] for key in self.files[name]}
        if self._pickled:
            with file.open("wb") as stream:
                torch.save(values, stream)
        else:
            first = {self._specs[key].source: key for key in reversed(values)}.values()
            # safetensors refuses tensors that share memory.
            values |= {key: values[key].clone() for key in values.keys() - first}
            save_file(values, file, metadata={"format": "pt", **self._format.metadata})
            # It also leaves the file readable by its owner alone, whatever the umask.
            file.chmod(self._stage.stat().st_mode & 0o666)
        disk.flush(file)

    def commit(self) -> None:
        stage = self._stage
        assert stage
        if not is_folder(self._path):
            disk.publish(stage / self._path.name, self._path)
        else:
            self._format.write_config(stage)
            if len(self.files) > 1:
                self._write_index(stage / self._index, "")
            for file in stage.iterdir():
                disk.flush(file)
            if stage.parent == self._path:
                self._replace_in_folder(stage)
            else:
                disk.publish(stage, self._path)
        self.discard()

    def discard(self) -> None:
        if self._stage:
            shutil.rmtree(self._stage, ignore_errors=True)

    def _write_index(self, file: Path, prefix: str) -> None:
        index = {
            "metadata": {"total_size": sum(spec.nbytes for spec in self._specs.values())},
            "weight_map": {key: prefix + name for name, keys in self.files.items() for key in keys},
        }
        file.write_text(json.dumps(index, indent=2) + "\n")

    def _replace_in_folder(self, stage: Path) -> None:
        """Move in beside the user's other files, with one whole export there at every moment."""
        folder = self._path
        weights = [*self.files, self._index] if len(self.files) > 1 else [*self.files]
        configs = [file.name for file in stage.iterdir() if file.name not in weights]
        if len(self.files) > 1 and any((folder / name).exists() for name in self.files):
            # The old index names these same files. Point it at a second set while they change.
            prefix = f"new-{uuid4().hex[:8]}-"
            self._write_index(stage / "interim", prefix)
            for name in self.files:
                _duplicate(stage / name, folder / (prefix + name))
            disk.flush(folder)
            disk.publish(stage / "interim", folder / self._index)
        for name in (*configs, *weights):
            disk.publish(stage / name, folder / name)
        stem = re.escape(self._format.stem)
        ours = rf"(new-[0-9a-f]{{8}}-)?{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?"
        stale = [
            f for f in folder.iterdir() if re.fullmatch(ours, f.name) and f.name not in weights
        ]
        # An index goes before the shards that it names.
        for file in sorted(stale, key=lambda file: file.name != self._index):
            file.unlink()
            disk.flush(folder)


def _duplicate(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # mounted buckets have no hard links
        shutil.copyfile(file, name)
        disk.flush(name)
