"""The private parts of `torch.distributed.checkpoint` that reading and writing its files need."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from importlib import import_module
from typing import IO, Any

from torch.distributed.checkpoint.metadata import Metadata, TensorProperties

from ..._core.torch.private_api import needed_for


def empty_dcp_metadata() -> Metadata:
    """Return metadata to fill and write, marked with the version of DCP's format that we write."""
    metadata = Metadata({}, {}, {})
    metadata.version = "1.0.0"  # the constructor takes this only from torch 2.9
    return metadata


def _reduce_properties(properties: TensorProperties) -> tuple[Any, ...]:
    """Pickle a tensor's properties without the sixth field, which only torch 2.16 and later read.

    That field is `strides`. We store every piece contiguous, and never set it.
    """
    reduced: Any = properties.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    constructor, arguments, state = reduced[:3]
    return constructor, arguments, state[:5]


def pickle_dcp_metadata(metadata: Metadata) -> bytes:
    """Return the contents of a `.metadata` file, which `dcp.load` of an older torch also opens."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {**copyreg.dispatch_table, TensorProperties: _reduce_properties}
    pickler.dump(metadata)
    return file.getvalue()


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
