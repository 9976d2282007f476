"""A checkpoint that is one `torch.save` file, as Lightning's is, read like a DCP folder."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base.locations import Location
from ..checkpoint._format import tree
from ..checkpoint._format.archives import Trust
from ..checkpoint._format.contents import Contents
from ..checkpoint._format.reader import Reader
from . import weight_files


class FileReader(Reader):
    def __init__(self, path: Location) -> None:
        self.path, self.manifest, self.nbytes = path, None, 0
        self._trust = Trust.UNTRUSTED
        self._values: dict[str, object] = {}
        described = metadata.Metadata({}, {}, {})
        state = weight_files.unpickled(path)
        for top_key in state if isinstance(state, dict) else ():
            for inner, holder, slot in tree.leaves(state, top_key, (str(top_key),)):
                key, value = tree.flat(inner), holder[slot]
                self._values[key], described.planner_data[key] = value, inner
                described.state_dict_metadata[key] = _describe(value)
                self.nbytes += value.nbytes if isinstance(value, Tensor) else 0
        Contents.__init__(self, described)

    def value(self, key: str, like: Tensor | None = None) -> Any:
        value = self._values[key]
        return value.detach() if isinstance(value, Tensor) else value

    def each_chunk(self) -> Iterator[tuple[str, Tensor | None, int]]:
        for key, value in self._values.items():
            if isinstance(value, Tensor):
                yield key, value.detach(), value.nbytes


def _describe(value: object) -> metadata.STORAGE_TYPES:
    if not isinstance(value, Tensor):
        return metadata.BytesStorageMetadata()
    properties = metadata.TensorProperties(value.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(value.shape), [])
