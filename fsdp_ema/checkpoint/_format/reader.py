"""Reading the values of a DCP folder: tensors, plain data, and nested containers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._core.torch import dtensor, tensors
from ..._storage.unpickler import UnsafeClass
from ...errors import EMAError
from . import archives, tree
from .archives import Trust
from .filling import Filling
from .piece_reader import PieceReader, StoredPiece
from .tree import Node


class Reader(PieceReader):
    """Reads whole values of a DCP folder, each put together from its pieces."""

    _prefetched: Mapping[str, bytes] = {}  # each call of `prefetch` replaces it

    def outline(self, prefix: str) -> Node | None:
        """The containers at `prefix` as they were saved, if the checkpoint says."""
        key = tree.OUTLINES + prefix
        return self.value(key) if key in self else None

    def prefetch(self, prefix: str) -> None:
        """Read all values at `prefix` that are no tensors in one go, for `value` to hand out."""
        keys = self.at_or_below(prefix) + self.at_or_below(tree.OUTLINES + prefix)
        pieces = [StoredPiece(key, None) for key in keys if not self.spec(key)]
        self._prefetched = {piece.key: bytes(data) for piece, data in self.fetch(pieces)}

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """One checked value. A tensor comes to the CPU, whole or else sharded as `like`."""
        spec = self.spec(key)
        if spec is None:
            return self._unpickle(key)
        if like is None:
            tensor = tensors.host_buffer(spec.shape, spec.dtype)
        else:
            self.require_shape(key, like)
            tensor = dtensor.empty_like(like, spec.dtype, "cpu")
        Filling(self, {key: tensor}).run(check=True)
        return tensor

    def _unpickle(self, key: str) -> object:
        data = self._prefetched.get(key)
        if not data:
            _, view = next(self.fetch([StoredPiece(key, None)]))
            data = bytes(view)
        try:
            return archives.load_value(memoryview(data), self._trust)
        except UnsafeClass as error:
            raise self._refusal(key, error) from None
        except ValueError as error:
            advice = " If you trust the checkpoint, load it with weights_only=False."
            raise EMAError(
                f"{key} in {self.path} cannot be read: {error}."
                + (advice if self._trust is Trust.WEIGHTS_ONLY else "")
            ) from error

    def subtree(self, prefix: str) -> Any:
        """Whatever was saved at `prefix`, with its tensors whole."""
        # An outline holds pickled containers, so an untrusted one is not read.
        outline = None if self._trust is Trust.UNTRUSTED else self.outline(prefix)
        return tree.build(outline or self.guessed_outline(prefix), self.value)
