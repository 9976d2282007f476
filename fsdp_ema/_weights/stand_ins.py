"""A DCP folder as a nested state whose tensors are read only once they are chosen."""

import torch
from torch import Tensor

from .._base.locations import Location
from .._storage import filesystem
from ..checkpoint._format import manifest, tree
from ..checkpoint._format.archives import Trust
from ..checkpoint._format.reader import Reader
from .checkpoint_keys import averages
from .checkpoint_weights import stored_position


class StandIns:
    """A DCP folder as the nested state that was saved, with tensors that have no values yet."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._keys = reader, dict[int, str]()
        outlines = {key: reader.guessed_outline(key) for key in reader.top_keys()}
        self.state = {key: tree.build(each, self._stand_in) for key, each in outlines.items()}
        ours = averages(reader)
        self.position = stored_position(reader, ours[0]) if len(ours) == 1 else None

    @classmethod
    def of(cls, path: Location) -> "StandIns | None":
        is_checkpoint = manifest.is_checkpoint(filesystem.children(path))
        return cls(Reader(path, Trust.UNTRUSTED)) if is_checkpoint else None

    def _stand_in(self, key: str) -> Tensor | None:
        if not (spec := self._reader.spec(key)):
            return None
        stand_in = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._keys[id(stand_in)] = key
        return stand_in

    def read(self, stand_in: Tensor, like: Tensor) -> Tensor:
        return self._reader.value(self._keys[id(stand_in)], like)
