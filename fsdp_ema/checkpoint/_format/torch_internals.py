"""The private parts of `torch.distributed.checkpoint` that reading and writing its files need."""

from collections.abc import Sequence
from importlib import import_module
from typing import IO, Any

from ..._core.torch.private_api import needed_for


def dcp_byte_range_class() -> Any:
    """Return DCP's class for the record of where a piece's bytes are: (file, offset, length)."""
    with needed_for("Writing a checkpoint"):
        return import_module("torch.distributed.checkpoint.filesystem")._StorageInfo


@needed_for("Reading a compressed checkpoint")
def dcp_decompress(stream: IO[bytes], descriptors: Sequence[str], max_bytes: int) -> bytes:
    """Return the bytes of `stream`, decoded by the DCP extensions that `descriptors` name.

    Reading stops once the result has reached `max_bytes`.
    """
    registry = import_module("torch.distributed.checkpoint._extension").ExtensionRegistry()
    for extension in registry.from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    data = bytearray()
    while len(data) < max_bytes:
        block = stream.read(1 << 20)
        if not block:
            break
        data += block
    return bytes(data)
