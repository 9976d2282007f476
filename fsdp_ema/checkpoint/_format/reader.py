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

    # The bytes that the last `prefetch` read, by flat key. This default is replaced, never changed.
    _prefetched: Mapping[str, bytes] = {}

    def outline(self, prefix: str) -> Node | None:
        """Return the stored outline of the value at `prefix`, if any. See [Note: outlines]."""
        key = tree.OUTLINES + prefix
        return self.value(key) if key in self else None

    def prefetch(self, prefix: str) -> None:
        """Read the outlines and the non-tensor values at or below `prefix`, all at once.

        Neighbours in a file then take one read, not one each. `value` takes their bytes from memory
        until the next call of `prefetch`.
        """
        keys = self.at_or_below(prefix) + self.at_or_below(tree.OUTLINES + prefix)
        pieces = [StoredPiece(key, None) for key in keys if not self.spec(key)]
        self._prefetched = {piece.key: bytes(data) for piece, data in self.fetch(pieces)}

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """Return the checked value at a flat key.

        A tensor comes to the CPU, in its stored dtype. It is whole, or else sharded as `like` is.
        """
        spec = self.spec(key)
        if spec is None:
            return self._unpickle(key)
        if like is None:
            tensor = tensors.host_buffer(spec.shape, spec.dtype)
        else:
            self.require_shape(key, like)
            tensor = dtensor.empty_like(like, spec.dtype, "cpu")
        Filling(self, {key: tensor}).run(was_checked=False)
        return tensor

    def _unpickle(self, key: str) -> object:
        """Return the value at `key`, which is no tensor."""
        data = self._prefetched.get(key)
        if not data:
            _, view = next(self.fetch([StoredPiece(key, None)]))
            data = bytes(view)
        try:
            return archives.load_value(memoryview(data), self._trust)
        except UnsafeClass as error:
            raise self._unsafe_class_error(key, error) from None
        except ValueError as error:
            message = f"{key} in {self.path} cannot be read: {error}."
            if self._trust is Trust.WEIGHTS_ONLY:
                message += " If you trust the checkpoint, load it with weights_only=False."
            raise EMAError(message) from error

    def subtree(self, prefix: str) -> Any:
        """Return the value or the nested containers saved at `prefix`, with all tensors whole."""
        # An outline holds pickled containers, so that of an untrusted checkpoint is not read.
        outline = None if self._trust is Trust.UNTRUSTED else self.outline(prefix)
        if not outline:
            outline = self.guessed_outline(prefix)
        return tree.build(outline, self.value)
