"""Reading any part of a DCP folder, on one rank, with no communication."""

import io
import math
import zipfile
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from .. import kernels, sharding
from ..errors import EMAError, cause, listing
from . import manifest
from .tree import Key, flat


class Reader:
    """A DCP folder whose index is sound and whose files are all there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._require_folder()
        self.record = manifest.read(path) if manifest.exists(path) else {}
        if self.record:
            manifest.require_files(path, self.record)
            if zlib.crc32((path / manifest.INDEX).read_bytes()) != self.record["index_crc32"]:
                raise self._damaged(manifest.INDEX, "its checksum is wrong")
        self._storage = FileSystemReader(path)
        try:
            self._index = self._storage.read_metadata()
            self._storage.set_up_storage_reader(self._index, False)
        except Exception as error:  # a pickle can raise anything
            raise self._damaged(manifest.INDEX, cause(error)) from error
        self._items = self._index.state_dict_metadata
        self._places = self._index.storage_data
        ends: dict[str, int] = {}
        for place in self._places.values():
            name = place.relative_path
            ends[name] = max(ends.get(name, 0), place.offset + place.length)
        for name, end in ends.items():
            manifest.require_size(path / name, end)

    def _require_folder(self) -> None:
        if not self.path.exists():
            raise EMAError(f"{self.path} does not exist. Check the path.")
        if not (self.path / manifest.INDEX).is_file() and not manifest.exists(self.path):
            inside = sorted(file.parent.name for file in self.path.glob(f"[!.]*/{manifest.INDEX}"))
            raise EMAError(
                f"{self.path} is not a checkpoint: that is a folder with a {manifest.INDEX} file. "
                + (f"Give one of those in it: {listing(inside)}." if inside else "Check the path.")
            )

    def _damaged(self, name: str, how: str) -> EMAError:
        return EMAError(f"{self.path / name} is damaged ({how}). Use another copy or checkpoint.")

    @property
    def step(self) -> int | None:
        return self.record.get("step")

    @cached_property
    def keys(self) -> dict[str, Key]:
        """Each stored item's flat key, with the keys that led to it in the saved state."""
        nested = self._index.planner_data or {}
        return {key: tuple(nested.get(key, (key,))) for key in self._items}

    @cached_property
    def _by_prefix(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key, nested in self.keys.items():
            for depth in range(1, len(nested)):
                found.setdefault(flat(nested[:depth]), []).append(key)
        return found

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def under(self, prefix: str) -> dict[str, str]:
        """The flat keys inside the mapping or list at `prefix`, by what follows the prefix."""
        return {key[len(prefix) + 1 :]: key for key in self._by_prefix.get(prefix, ())}

    def top_keys(self) -> list[str]:
        return list(dict.fromkeys(str(nested[0]) for nested in self.keys.values()))

    def spec(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        """A stored tensor's shape and dtype, or None for any other value."""
        item = self._items[key]
        if not isinstance(item, TensorStorageMetadata):
            return None
        if sum(math.prod(chunk.sizes) for chunk in item.chunks) < math.prod(item.size):
            raise self._damaged(manifest.INDEX, f"it lists only some of the shards of {key}")
        return tuple(item.size), item.properties.dtype

    def _plan(self, into: dict[str, Any]) -> tuple[LoadPlan, DefaultLoadPlanner]:
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(into, self._index)
        return planner.create_local_plan(), planner

    def verify(self, into: Mapping[str, Any]) -> None:
        """Check the checksums of all that `read_into` would read. DCP itself never does."""
        plan, _ = self._plan(dict(into))
        for index in dict.fromkeys(item.storage_index for item in plan.items):
            place = self._places[index]
            if place.transform_descriptors:
                continue  # compressed by another tool
            with (self.path / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                data = file.read(place.length)
            if not _is_sound(data):
                raise self._damaged(place.relative_path, f"the checksum of {index.fqn} is wrong")

    def read_into(self, into: dict[str, Any]) -> None:
        """Fill tensors in place, whole or sharded in any way, and replace other values."""
        with torch.no_grad():
            self._storage.read_data(*self._plan(into)).wait()

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """One verified value. A tensor comes to the host, whole or else sharded as `like`."""
        into: dict[str, Any] = {key: None}
        if (spec := self.spec(key)) and like is not None:
            self.require_shape(key, like)
            into[key] = sharding.empty_like(like, spec[1], "cpu")
        elif spec:
            into[key] = kernels.host_buffer(*spec)
        self.verify(into)
        self.read_into(into)
        return into[key]

    def children(self, prefix: str) -> dict[Any, str]:
        """Each slot of the mapping or list at `prefix`, with the flat key of its value."""
        found = {}
        for key in self._by_prefix.get(prefix, ()):
            nested = self.keys[key]
            slot = next(nested[at] for at in range(1, len(nested)) if flat(nested[:at]) == prefix)
            found[slot] = f"{prefix}.{slot}"
        return found

    def subtree(self, prefix: str) -> Any:
        """Whatever was saved at `prefix`, with its tensors whole."""
        if prefix in self:
            return self.value(prefix)
        values = {slot: self.subtree(inner) for slot, inner in self.children(prefix).items()}
        if values and all(isinstance(slot, int) for slot in values):
            return [values.get(slot, {}) for slot in range(max(values) + 1)]
        return values

    def prefixes(self) -> list[str]:
        return list(self._by_prefix)

    def require_shape(self, key: str, tensor: Tensor) -> None:
        spec = self.spec(key)
        if spec is None or spec[0] != tuple(tensor.shape):
            found = f"has shape {spec[0]}" if spec else "is not a tensor"
            raise EMAError(
                f"{key} {found} in {self.path}, but has shape {tuple(tensor.shape)} here. "
                "Load a checkpoint of the same model."
            )


def _is_sound(data: bytes) -> bool:
    """Each item of a DCP file is a `torch.save` archive, which is a zip file with checksums."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            switched_off = not any(member.CRC for member in archive.infolist())
            return switched_off or archive.testzip() is None
    except Exception:  # a damaged header can raise anything
        return False
