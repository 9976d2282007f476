"""Building a transformers model on the meta device, from an untrusted `config.json`.

Only transformers knows which tensors a model ties, and how it splits and renames them, and it
needs a model to tell. But a config can name code to run, another model to download, or a million
layers. So there are three guards:

- The class must be one of the installed transformers.
- The config loses each entry whose text is no plain word, or whose key loads something. A text that
  is an item of a list is kept. See `_sanitize`.
- While the model is built, the network is closed, since some classes go to the hub for their
  defaults. The number of modules is limited too. See `_confined`.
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

# A config's key that chooses an implementation, or something to load. It is exactly "backbone", or
# contains one of the other texts: "auto_map", "_attn_implementation", "quantization_config".
_KEY_THAT_LOADS = re.compile(
    r"auto_map|remote_code|implementation|quantization|pretrained|kernels|name_or_path|^backbone$"
)
# A text of only letters, digits, "_" and "-", such as "gelu_new". A path, a URL or a name on the
# hub does not match if it has a slash, a dot or a colon. A bare name, such as "gpt2", does match.
_PLAIN_WORD = re.compile(r"[\w-]*")
# A config's key whose number may become the length of a list in the config: "num_hidden_layers",
# "num_labels", "depth", "num_blocks".
_KEY_OF_LIST_LENGTH = re.compile(r"layers|labels|depth|blocks")
_MAX_LIST_LENGTH = 100_000
# A name that may be that of a public class, such as "LlamaForCausalLM". Not "utils" or "A.b".
_CLASS_NAME = re.compile(r"[A-Z]\w+")

# Python's audit events for reaching the network, and for starting a program.
_FORBIDDEN_EVENTS = (
    "socket.connect",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "subprocess.Popen",
)

# Its attribute `is_confined` is True on a thread that is inside `_confined`.
_thread_state = threading.local()


class _Stopped(BaseException):
    """A guard has stopped the build. A library would catch a plain `Exception`, and try again."""


def _sanitize(value: object) -> object:
    """Return a config without the entries that could load something, at any depth.

    Raise `_Stopped` if the config asks for a list that is too long.
    """
    if isinstance(value, list):
        return list(map(_sanitize, value))
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        if isinstance(item, int) and _KEY_OF_LIST_LENGTH.search(key) and item > _MAX_LIST_LENGTH:
            raise _Stopped
        may_be_address = isinstance(item, str) and not _PLAIN_WORD.fullmatch(item)
        if not may_be_address and not _KEY_THAT_LOADS.search(key):
            kept[key] = _sanitize(item)
    return kept


@cache
def _install_audit_hook() -> None:
    """Install, once, the hook that stops a confined thread. Python cannot remove an audit hook."""

    def stop_if_forbidden(event: str, arguments: object) -> None:
        if event in _FORBIDDEN_EVENTS and getattr(_thread_state, "is_confined", False):
            raise _Stopped

    sys.addaudithook(stop_if_forbidden)


@contextmanager
def _confined(max_modules: int) -> Iterator[None]:
    """Raise `_Stopped` if this thread reaches for the network or starts a program in the block.

    It is also raised when the number of modules that are built passes `max_modules`.
    """
    module_counter = count()

    def count_module(*_: object) -> None:
        if next(module_counter) > max_modules:
            raise _Stopped

    _install_audit_hook()
    handle = nn.modules.module.register_module_module_registration_hook(count_module)
    _thread_state.is_confined = True
    try:
        yield
    finally:
        _thread_state.is_confined = False
        handle.remove()


def _build_model(config: Mapping[str, object], max_modules: int) -> nn.Module | None:
    """Return the config's first architecture on the meta device, or None if it cannot be built."""
    import transformers

    architectures = config.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        return None
    class_name = str(architectures[0])
    if not _CLASS_NAME.fullmatch(class_name):
        return None
    try:
        model_class = getattr(transformers, class_name, None)
    except (ImportError, RuntimeError):  # the class needs a package that is missing
        return None
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        return None
    try:
        with _confined(max_modules), torch.device("meta"):
            return model_class(model_class.config_class.from_dict(_sanitize(config)))  # type: ignore[attr-defined]
    except (_Stopped, Exception):  # the library's own code runs on a config that may hold anything
        return None


def describe_by_config(
    config: Mapping[str, object], given: Mapping[str, Spec]
) -> ModelFolder | None:
    """Return how transformers would store the model of `config`, or None if it cannot tell.

    `given` describes the weights at hand. If they have a key that the model lacks, the result has
    no conversion of the keys.
    """
    if not config or not find_spec("transformers"):
        return None
    model = _build_model(config, max_modules=10_000 + 20 * len(given))
    if model is None:
        return None
    specs = specs_of(model.state_dict(keep_vars=True))
    folder = libraries.describe(model, specs, ())
    if not given.keys() <= specs.keys():
        folder.conversion = None
    return folder
