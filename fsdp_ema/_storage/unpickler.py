"""Opening a `torch.save` archive, by default without running code from it.

[Note: what may be unpickled]
A pickle is a program that can call any function that it names. Here it may name only what
`torch.load(weights_only=True)` allows, with the user's additions, and the value types in the
`allowed_*.py` tables. It may use each name only as [Note: one rule for each name] says.
torch's own restricted unpickler cannot serve: it fills no `deque` or `defaultdict`, even if they
are allowed, it cannot pass over a class that nobody needs, and it takes any arguments.
"""

import _compat_pickle
import io
import pathlib
import pickle
import types
from functools import cache, cached_property
from typing import IO, Any

import torch

from .._base.locations import Url
from . import allowed_torch, torch_internals
from .allowed_numpy import add_numpy_values
from .allowed_python import add_python_values
from .checked_unpickler import CheckedUnpickler
from .limits import check_archive, check_containers
from .pickle_rules import Ignored, Rule, Table, UnsafeClass, is_ignored

__all__ = ["Ignored", "UnsafeClass", "how_to_allow", "load", "load_trusted", "refused_names"]


@cache
def _listed() -> Table:
    table = Table()
    add_python_values(table)
    add_numpy_values(table)
    allowed_torch.add_torch_values(table)
    return table


def _present_module(module: str, name: str) -> str:
    """Return where a pickled class is now. A state may hold the `Url` that a save has returned."""
    is_our_url = name == "Url" and module.startswith("fsdp_ema.")
    return Url.__module__ if is_our_url else module


def _python_3_name(module: str, name: str) -> tuple[str, str]:
    """`torch.save` uses protocol 2, which has the names of Python 2."""
    module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
    return _compat_pickle.IMPORT_MAPPING.get(module, module), name


class _ArchiveUnpickler(CheckedUnpickler):
    """Reads the pickle of an archive. Its storages may have `most_stored` bytes together."""

    def __init__(self, file: io.BytesIO, most_stored: int | None = None, **modes: bool) -> None:
        super().__init__(file, **modes)
        self._rules = dict(_listed().rules)
        self._storage_sizes: dict[str, int] = {}
        self._storage_left = most_stored

    @cached_property
    def _added(self) -> dict[str, object]:
        return dict(torch_internals.added_globals())

    def find_class(self, module: str, name: str) -> object:
        return super().find_class(*_python_3_name(_present_module(module, name), name))

    def find_allowed(self, module: str, name: str) -> object | None:
        # A listed name keeps its rule even if the user has added it, as OmegaConf needs of `list`.
        listed, full_name = _listed().values, f"{module}.{name}"
        return listed[full_name] if full_name in listed else self._added.get(full_name)

    def _is_added(self, value: object) -> bool:
        return any(value is added for added in self._added.values())

    def rule_for(self, function: object) -> Rule | None:
        key = id(function)
        if key not in self._rules and self._is_added(function):
            self._rules[key] = allowed_torch.rule_for_added(function)
        return self._rules.get(key)

    def call(self, function: Any, arguments: Any) -> object:
        if function is getattr and type(arguments) is tuple and any(map(is_ignored, arguments)):
            return Ignored
        value = super().call(function, arguments)
        if function is getattr and callable(value) and self._is_of_added_class(*arguments[:2]):
            self._added[f"method {id(value)}"] = value
        return value

    def _is_of_added_class(self, owner: object, name: str) -> bool:
        """Tell whether an attribute is code that the user trusts.

        Pickle finds a class's method through `getattr`, which only the user can have allowed.
        Special names are left out, since `__subclasses__` or `__globals__` lead to any code.
        """
        return self._is_added(owner) and isinstance(owner, type) and not name.startswith("__")

    def stored_value(self, identifier: object) -> object:
        key, nbytes = allowed_torch.claimed_storage(identifier)
        self.budget.spend(len(key))
        if key not in self._storage_sizes:
            self._storage_sizes[key] = nbytes
            self._count_storage(nbytes)
        elif self._storage_sizes[key] != nbytes:
            raise ValueError("it gives one storage two sizes")
        return self.persistent_load(identifier)

    def _count_storage(self, nbytes: int) -> None:
        """Several keys can lead to the same bytes of a zip file, and each would get a copy."""
        if self._storage_left is None:
            return
        self._storage_left -= nbytes
        if self._storage_left < 0:
            raise ValueError("its storages claim more bytes than it has")
        self.budget.add_storage(nbytes)


class _NameCollector(_ArchiveUnpickler):
    """Goes through a pickle without calling or filling anything, and notes the refused names."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), is_bounded=False, ignore_unsafe=True)
        self.names: dict[str, None] = {}

    def not_allowed(self, name: str) -> None:
        self.names[name] = None

    def call(self, function: Any, arguments: Any) -> object:
        rule = self.rule_for(function)
        if rule and rule.refused_class and rule.call(arguments):
            name = rule.refused_class(*arguments)
            if name:
                self.not_allowed(name)
        return Ignored

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return Ignored

    new = with_state = stored_value = append_items = set_items = add_items = _skip


def refused_names(source: pathlib.Path | IO[bytes]) -> list[str]:
    """Return the classes and functions of an archive that are not allowed, in its order.

    Nothing that the archive names is called, and no tensor is read.
    """
    collector = _NameCollector(torch_internals.read_pickle(source))
    collector.load()
    return list(collector.names)


def _size_of(source: pathlib.Path | IO[bytes]) -> int:
    if isinstance(source, pathlib.Path):
        return source.stat().st_size
    return source.seek(0, io.SEEK_END)


def load(
    source: pathlib.Path | IO[bytes], ignore_unsafe: bool = False, is_bounded: bool = True
) -> Any:
    """The value in an archive, with its tensors on the CPU. A file is mapped into memory.

    Classes that are not allowed raise one `UnsafeClass` with all their names, or else become
    `Ignored`. A pickle that no save could have written raises `ValueError`. With `is_bounded`, the
    limits on an untrusted file hold too.
    """
    if is_bounded:
        check_archive(source)
    try:
        value = torch_internals.load_archive(
            source,
            _ArchiveUnpickler,
            most_stored=_size_of(source) if is_bounded else None,
            is_bounded=is_bounded,
            ignore_unsafe=ignore_unsafe,
        )
    except UnsafeClass as first:
        raise UnsafeClass(", ".join(refused_names(source)) or str(first)) from None
    if is_bounded:
        check_containers(value)
    return value


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(_present_module(module, name), name)


def load_trusted(source: IO[bytes]) -> Any:
    """Return the value in an archive as `weights_only=False` does, which can run its code."""
    as_module = types.SimpleNamespace(
        __name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load
    )
    return torch.load(source, map_location="cpu", pickle_module=as_module, weights_only=False)


def how_to_allow(names: object) -> str:
    """Return the advice for refused names, given as a list or as an `UnsafeClass`."""
    listed = ", ".join(names) if isinstance(names, list | tuple) else str(names)
    them = "them" if ", " in listed else "it"
    return (
        f"If you trust {listed}, allow {them} with torch.serialization.add_safe_globals; or if you "
        "trust the whole checkpoint, load it with weights_only=False."
    )
