"""Writing whole weights, also like a model folder, and the commands `export` and `posthoc`."""

import json
import re
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from itertools import count

import torch
from torch import nn

from .._base import arguments, report, storage
from .._base.storage.interface import Location
from .._export import libraries, weight_files
from .._export.conversion import Conversion, renaming
from .._export.libraries import Folder
from .._export.output import Output, write_alone
from .._export.placing import is_folder
from .._export.weights import LazyWeights, Spec, Values, specs_of
from ..checkpoint import weights
from ..checkpoint.reader import Reader
from ..errors import EMAError, listing
from ..posthoc import synthesis
from . import inputs

# Building a transformers model without values from a stranger's `config.json`.
#
# Only transformers knows which tensors a model ties, and how it splits and renames them, and it
# needs a model to tell. But a config can name code to run, another model to download, or a million
# layers. So the class must be one of the installed package, and the config keeps only numbers and
# plain words. Some classes go to the hub for their defaults, so the network is closed meanwhile.


# Keys that choose an implementation, or something to load.
_LOADS_SOMETHING = re.compile(
    r"auto_map|remote_code|implementation|quantization|pretrained|kernels|name_or_path|^backbone$"
)
_PLAIN_WORD = re.compile(r"[\w-]*")
# Configs make lists as long as these numbers.
_LIST_LENGTH = re.compile(r"layers|labels|depth|blocks")
_LONGEST_LIST = 100_000
_OUTSIDE = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "subprocess.Popen")

_closed = threading.local()


class _Stopped(BaseException):
    """Not an `Exception`, which a library would catch in order to try again."""


def _cleaned(value: object) -> object:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        if isinstance(item, int) and _LIST_LENGTH.search(key) and item > _LONGEST_LIST:
            raise _Stopped
        # A path, a URL and a name on the hub all have a slash, a dot or a colon.
        is_address = isinstance(item, str) and not _PLAIN_WORD.fullmatch(item)
        if not is_address and not _LOADS_SOMETHING.search(key):
            kept[key] = _cleaned(item)
    return kept


@cache
def _install_guard() -> None:
    def guard(event: str, arguments: object) -> None:
        if event in _OUTSIDE and getattr(_closed, "is_set", False):
            raise _Stopped

    sys.addaudithook(guard)


@contextmanager
def _confined(most_modules: int) -> Iterator[None]:
    """Inside, this thread cannot reach the network, start a program, or build without end."""
    modules = count()

    def count_module(*_: object) -> None:
        if next(modules) > most_modules:
            raise _Stopped

    _install_guard()
    handle = nn.modules.module.register_module_module_registration_hook(count_module)
    _closed.is_set = True
    try:
        yield
    finally:
        _closed.is_set = False
        handle.remove()


def describe_by_config(config: Mapping[str, object], given: Mapping[str, Spec]) -> Folder | None:
    """How transformers stores a model that has the `given` keys. None if it cannot tell."""
    if not config or not find_spec("transformers"):
        return None
    import transformers

    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    kind = getattr(transformers, name, None) if re.fullmatch(r"[A-Z]\w+", name) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    try:
        with _confined(most_modules=10_000 + 20 * len(given)), torch.device("meta"):
            model = kind(kind.config_class.from_dict(_cleaned(config)))  # type: ignore[attr-defined]
    except (_Stopped, Exception):  # the library's own code, on a config that may be anything
        return None
    specs = specs_of(model.state_dict(keep_vars=True))
    folder = libraries.describe(model, specs, ())
    if not given.keys() <= specs.keys():
        folder.conversion = None
    return folder


# `--like DIR`: the config, file names and keys of a model folder, for the output.


_CONFIGS = re.compile(r"(adapter_|generation_)?config\.json|\w+\.py")


def _as_in_an_adapter_file(key: str) -> str:
    """peft leaves the adapter's name out of the keys that it writes."""
    key = re.sub(r"\.modules_to_save\.[^.]+", "", key)
    key = re.sub(r"(\.lora_magnitude_vector)\.[^.]+\.weight$", r"\1", key)
    key = re.sub(r"(\.(lora|ia3)_(?!magnitude)\w+)\.[^.]+", r"\1", key)
    return key.removeprefix("base_model.model.")


def folder_like(
    path: Location, given: Mapping[str, Spec], partial: bool, are_its_own: bool = False
) -> Folder:
    """With `partial`, `given` may lack keys of that folder. With `are_its_own`, they are its."""
    present = storage.children(path)
    files = weight_files.find_in_folder(path, present)
    if files is None:
        raise EMAError(f"--like {path} has no weight files. Give a folder of save_pretrained().")
    wanted = {key: lazy.spec for key, lazy in weight_files.read_folder(path, files).items()}
    texts = {n: storage.read(path / n).decode() for n in sorted(present) if _CONFIGS.fullmatch(n)}
    config = weight_files.json_object(path / "config.json") if "config.json" in texts else {}
    folder = Folder(files.stem, files.stem in ("model", "diffusion_pytorch_model"), texts)
    folder.config_has_dtype = not {"dtype", "torch_dtype"}.isdisjoint(config)
    if folder.index_name in present:
        folder.index = weight_files.json_object(path / folder.index_name).get("metadata", {})
    if files.names[0].endswith(".safetensors"):
        folder.metadata = weight_files.read_header(path / files.names[0]).metadata
    if are_its_own and given.keys() == wanted.keys():
        return folder
    if not folder.can_shard:
        folder.conversion = _adapter(wanted, given)
    else:
        folder.conversion = _full_model(config, wanted, given, path)
    made = Conversion(folder.conversion, given).specs
    unfit = []
    for key, spec in wanted.items():
        fits = made[key].shape == spec.shape if key in made else partial
        if not fits:
            unfit.append(key)
    if unfit or not made:
        raise EMAError(
            f"--like {path} has {listing(unfit or wanted)}, which the weights lack or have in "
            f"another shape; they have {listing(given)}. Give a folder of the same model."
        )
    return folder


def _adapter(wanted: Mapping[str, Spec], given: Mapping[str, Spec]) -> dict[str, object]:
    """How the keys of a peft folder are made from those `given`, where only one of them fits."""
    candidates: dict[str, list[str]] = {}
    for key in given:
        candidates.setdefault(_as_in_an_adapter_file(key), []).append(key)
    pairs = {}
    for key in wanted:
        fitting = candidates.get(key.removeprefix("base_model.model."), [])
        if key in given:
            pairs[key] = key
        elif len(fitting) == 1:
            pairs[key] = fitting[0]
    return renaming(pairs)


def _full_model(
    config: dict[str, object], wanted: Mapping[str, Spec], given: Mapping[str, Spec], path: Location
) -> dict[str, object] | None:
    """How the keys of a folder are made from those `given`, none of which may get lost."""
    described = describe_by_config(config, given)
    notes = described and described.conversion
    if notes and notes["keys"].keys() == wanted.keys():
        return notes
    kept = {given[key].source for key in wanted if key in given}
    if not (extra := [key for key, spec in given.items() if spec.source not in kept]):
        return renaming({key: key for key in given if key in wanted})
    raise EMAError(
        f"The weights have {listing(extra)}, which --like {path} has no place for. Give a folder "
        "of the same model; for one of transformers, that package has to be installed."
    )


# Writing what a command has put together.


class Destination:
    """The output of a command. Making one checks the flags, before any long work."""

    def __init__(self, args: Namespace, paths: Sequence[str] = ()) -> None:
        """With `paths`, there are several outputs of one model in place of `args.out`."""
        self._began, self._partial = time.perf_counter(), args.tracked_only
        self._paths = [arguments.path("out", path) for path in paths or [args.out]]
        self._dtype = arguments.float_dtype(args.dtype)
        self._limit = arguments.byte_size("--max-shard-size", args.max_shard_size)
        self._is_folder = is_folder(self._paths[0])
        self._like = arguments.path("--like", args.like) if args.like else None
        if self._like and not self._is_folder:
            raise ValueError(f"--like is for a folder, but {self._paths[0]} names a file.")

    def write(
        self, each: Sequence[Values], step: int | None, recorded: Callable[[], Folder | None]
    ) -> str:
        """`each` has the values for each path. `recorded` gives what the input knows of the
        model's library."""
        folder = Folder()
        if self._like:
            folder = folder_like(self._like, LazyWeights(each[0], None).specs, self._partial)
        elif self._is_folder:
            folder = recorded() or folder
        float32 = self._kept_in_float32(folder, recorded, each[0])
        sources = [LazyWeights(values, self._dtype, float32) for values in each]
        specs = sources[0].specs
        outputs = [Output(path, specs, self._limit, folder, self._dtype) for path in self._paths]
        write_alone(outputs, sources)
        for path in self._paths:
            report.done("Exported", path, step, outputs[0].nbytes, self._began)
        return "\n".join(f"Wrote {len(outputs[0].specs)} tensors to {path}" for path in self._paths)

    def _kept_in_float32(
        self, folder: Folder, recorded: Callable[[], Folder | None], values: Values
    ) -> set[str]:
        if self._dtype is None or self._dtype.itemsize > 2:
            return set()
        if not self._is_folder:
            with suppress(EMAError):  # a file can do without the description of a folder
                folder = recorded() or folder
        if not folder.float32 and "config.json" in folder.files:
            # A model folder does not list them, but its config leads to the class that does.
            config = json.loads(folder.files["config.json"])
            folder = describe_by_config(config, LazyWeights(values, None).specs) or folder
        return set(folder.float32.get(arguments.dtype_name(self._dtype), ()))


# `fsdp-ema export`: a checkpoint's average as whole weights.


def run_export(args: Namespace) -> tuple[str, int]:
    out = Destination(args)

    def export(reader: Reader) -> str:
        key = args.key or weights.default_average(reader)
        values, model = weights.averaged_model(reader, key, args.model_key, args.tracked_only)

        def recorded() -> Folder | None:
            folder = weights.recorded_folder(reader, key, model)
            if folder and not args.tracked_only:
                folder.files |= inputs.tokenizer_files(reader.path)
            return folder

        return out.write([values], reader.step, recorded)

    return inputs.with_checkpoint(arguments.path("checkpoint", args.checkpoint), export), 0


# `fsdp-ema posthoc`: an average of any length from snapshots.


def run_posthoc(args: Namespace) -> tuple[str, int]:
    widths = list(dict.fromkeys(args.sigma_rel))
    if len(widths) > 1 and "{sigma_rel}" not in args.out:
        raise ValueError(
            "For several widths, --out needs {sigma_rel}, as in 'ema-{sigma_rel}.safetensors'."
        )
    out = Destination(args, [args.out.replace("{sigma_rel}", str(width)) for width in widths])
    directory = arguments.path("directory", args.directory)
    step = None if args.step is None else arguments.integer("--step", args.step)
    each, last = synthesis.from_directory(directory, widths, step, args.tracked_only)
    return out.write(each, step or last.step, lambda: weights.recorded_folder(last, "model")), 0
