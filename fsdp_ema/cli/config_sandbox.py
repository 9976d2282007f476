"""Building a transformers model without values from an untrusted `config.json`.

Only transformers knows which tensors a model ties, and how it splits and renames them, and it
needs a model to tell. But a config can name code to run, another model to download, or a million
layers. So the class must be one of the installed package, and the config keeps only numbers and
plain words. Some classes go to the hub for their defaults, so the network is closed meanwhile.
"""

import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import count

import torch
from torch import nn

from .._export.huggingface import libraries
from .._export.huggingface.folder import ModelFolder
from .._export.source import Spec, specs_of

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


def describe_by_config(
    config: Mapping[str, object], given: Mapping[str, Spec]
) -> ModelFolder | None:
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
