"""The formats of weight files: safetensors, pickles, and folders of them."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base import pickles, storage, tensors
from .._base.arguments import dtype_name, dtype_named
from .._base.storage import Listing
from .._base.storage.interface import Location
from ..errors import EMAError, cause, listing
from .libraries import STEMS
from .placing import PICKLES
from .weights import Lazy, Spec, Values

# The header of a safetensors file, written and read by the format's specification.
#
# The file is the header's length in 8 bytes, the header as JSON, and then the tensors with no gaps.
# The library can only write a file whose tensors are all in memory, and only read a local one.


_CODES = {
    "bool": "BOOL",
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}
_LONGEST = 100_000_000  # the specification's limit


def require_supported(key: str, spec: Spec) -> None:
    if spec.dtype is None:
        raise EMAError(
            f"{key} is not a tensor, and safetensors holds only tensors. Export to a .pt file."
        )
    if dtype_name(spec.dtype) not in _CODES:
        raise EMAError(
            f"{key} is {dtype_name(spec.dtype)}, which safetensors lacks. Export to a .pt file."
        )


def encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """For tensors that follow in the order of `specs`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, spec in specs.items():
        assert spec.dtype
        start, end = end, end + spec.nbytes
        code = _CODES[dtype_name(spec.dtype)]
        header[key] = {"dtype": code, "shape": spec.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    return len(text).to_bytes(8, "little") + text


class Header(NamedTuple):
    tensors: dict[str, tuple[Spec, int]]  # with where the bytes of each start in the file
    metadata: dict[str, str]


def unsound_file(file: Location, error: Exception) -> EMAError:
    return EMAError(f"{file} is no sound safetensors file ({cause(error)}). Use another copy.")


def _parse_tensor(key: str, item: dict[str, Any]) -> tuple[Spec, int]:
    shape, (start, end) = item["shape"], item["data_offsets"]
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in (*shape, start)):
        raise ValueError(f"{key} has the shape {shape} at the offset {start}")
    spec = Spec(key, tuple(shape), dtype_named(_NAMES[item["dtype"]]))
    if type(end) is not int or end - start != spec.nbytes:
        raise ValueError(f"the shape and dtype of {key} do not fit its offsets")
    return spec, start


def _parse_header(text: bytes, file_size: int) -> Header:
    items = json.loads(text.decode())
    metadata = items.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    data_start = 8 + len(text)
    tensors = {}
    for key, item in items.items():
        spec, start = _parse_tensor(key, item)
        tensors[key] = spec, data_start + start
    end = data_start
    for start, nbytes in sorted((start, spec.nbytes) for spec, start in tensors.values()):
        if start != end:
            raise ValueError("its tensors overlap, or have gaps between them")
        end += nbytes
    if end != file_size:
        raise ValueError(f"its tensors end after {end:,} of its {file_size:,} bytes")
    return Header(tensors, metadata)


def read_header(file: Location) -> Header:
    file_size = storage.of(file).size(file)
    start = bytearray(min(8, file_size))
    storage.read_into(memoryview(start), file, 0)
    length = int.from_bytes(start, "little")
    if length > min(_LONGEST, file_size - 8):
        raise unsound_file(file, ValueError("it has no header"))
    text = bytearray(length)
    storage.read_into(memoryview(text), file, 8)
    try:
        return _parse_header(bytes(text), file_size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unsound_file(file, error) from error


# Reading weight files and model folders that anyone may have written. No code from them is run.


class ModelFiles(NamedTuple):
    stem: str
    names: list[str]


def json_object(file: Location) -> dict[str, Any]:
    try:
        found = json.loads(storage.read(file))
        if not isinstance(found, dict):
            raise ValueError(f"it holds a {type(found).__name__}")
    except (ValueError, RecursionError) as error:
        raise EMAError(f"{file} is no JSON object ({cause(error)}). Use another copy.") from error
    return found


def _read_range(file: Location, spec: Spec, start: int) -> Tensor:
    assert spec.dtype
    tensor = tensors.host_buffer(spec.shape, spec.dtype)
    if spec.nbytes:
        storage.read_into(tensors.as_bytes(tensor).numpy().data, file, start)
    return tensor


def _safetensors(file: Location) -> Values:
    # The library has the last word on a file that it can open. The bytes are read by range all the
    # same, which also works in a store, and maps no whole file into memory.
    if path := storage.of(file).local_path(file):
        try:
            safe_open(path, "np")
        except SafetensorError as error:
            raise unsound_file(file, error) from error
    values = {}
    for key, (spec, start) in read_header(file).tensors.items():
        values[key] = Lazy(spec, partial(_read_range, file, spec, start))
    return values


def unpickled(file: Location) -> object:
    """Objects of classes that are not allowed, such as a trainer's config, are passed over."""
    path = storage.of(file).local_path(file)
    source: Path | io.BytesIO = path or io.BytesIO(storage.read(file))
    try:
        state = pickles.load(source, ignore_unsafe=True)
        for key, tensor in _tensors_in(state):
            if not isinstance(tensor, Tensor):
                continue
            if tensor.layout != torch.strided or tensor.is_meta:
                raise ValueError(f"{key} has no plain values")
            pickles.check_tensor_size(key, tensor.numel(), tensor.untyped_storage().nbytes())
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a pickle can raise anything
        raise EMAError(
            f"{file} is no file of plain weights ({cause(error)}). Save its tensors as "
            ".safetensors."
        ) from error
    return state


def _tensors_in(value: object, path: str = "") -> Iterator[tuple[str, Tensor | pickles.Ignored]]:
    """What was passed over may have been a tensor of a subclass, so it is listed too."""
    if isinstance(value, Tensor | pickles.Ignored):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors_in(item, f"{path}.{key}" if path else str(key))


def read_file(file: Location) -> Values:
    """The tensors of a safetensors file or a pickle, by their dotted keys."""
    if file.suffix.lower() not in PICKLES:
        return _safetensors(file)
    values = {}
    for key, tensor in _tensors_in(unpickled(file)):
        if not isinstance(tensor, Tensor):
            raise EMAError(
                f"Reading {key} in {file} would run code. Save its tensors as .safetensors."
            )
        values[key] = Lazy(Spec(key, tuple(tensor.shape), tensor.dtype), tensor.detach)
    return values


def _files_in_index(index: Location, present: Listing) -> list[str]:
    weight_map = json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise EMAError(f"{index} has no 'weight_map' from keys to file names. Use another copy.")
    if missing := sorted(set(names) - present.keys()):
        raise EMAError(f"{index.parent} lacks {listing(missing)}, which its index names.")
    return sorted(set(names))


def find_in_folder(folder: Location, present: Listing) -> ModelFiles | None:
    """The files that a model folder's library would load."""
    candidates = [(stem, f"{stem}.safetensors") for stem in STEMS]
    candidates.append(("model", "pytorch_model.bin"))
    candidates += [(stem, f"{stem}.bin") for stem in ("diffusion_pytorch_model", "adapter_model")]
    for stem, name in candidates:
        if name in present:
            return ModelFiles(stem, [name])
        if f"{name}.index.json" in present:
            return ModelFiles(stem, _files_in_index(folder / f"{name}.index.json", present))
    return None


def read_folder(folder: Location, files: ModelFiles) -> Values:
    values: Values = {}
    for name in files.names:
        values |= read_file(folder / name)
    return values


def load(path: Location) -> tuple[object, int | None]:
    """What a file or a model folder holds, and the step if diffusers' `EMAModel` wrote it."""
    try:
        return _load(path)
    except OSError as error:
        raise EMAError(f"Could not read {path}: {cause(error)}") from error


def _load(path: Location) -> tuple[object, int | None]:
    present, step = storage.children(path), None
    if present:
        files = find_in_folder(path, present)
        if files is None:
            raise EMAError(
                f"{path} has no weight files, only {listing(sorted(present))}. Give a folder of "
                "save_pretrained(), or one checkpoint, as checkpoint.latest() finds it."
            )
        values = read_folder(path, files)
        if "config.json" in present:
            step = json_object(path / "config.json").get("optimization_step")
    elif path.suffix.lower() == ".safetensors":
        values = read_file(path)
    else:
        return unpickled(path), None
    return {key: lazy.read() for key, lazy in values.items()}, step
