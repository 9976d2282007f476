"""Opening a `torch.save` archive, by default without running code from it.

[Note: what may be unpickled]
An *archive* is the zip file that `torch.save` writes. It holds a pickle, and the storages of the
tensors. A pickle is a program that can call any function that it names. Here a pickle may use only
two kinds of name:

- A *listed* name is in the table that the `allowed_*.py` files fill. The table has what
  `torch.load(weights_only=True)` allows by default, and further types of plain values.
- An *added* name has been allowed with `torch.serialization.add_safe_globals`.

A pickle may use each name only as [Note: one rule for each name] says.

torch's own restricted unpickler cannot serve, for three reasons. It fills no `deque` or
`defaultdict`, even if those classes are allowed. It cannot pass over a class that nobody needs. And
it lets a pickle call an allowed name with any arguments.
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
def _listed_table() -> Table:
    """Return the listed names, with their values and rules. See [Note: what may be unpickled]."""
    table = Table()
    add_python_values(table)
    add_numpy_values(table)
    allowed_torch.add_torch_values(table)
    return table


def _current_module(module: str, name: str) -> str:
    """Return the module in which a pickled class is defined today.

    A user's state may hold a `Url`, which is what a save to an object store returns. That state has
    to load even if the class has moved since, so any module of this package is accepted for `Url`.
    """
    is_our_url = name == "Url" and module.startswith("fsdp_ema.")
    return Url.__module__ if is_our_url else module


def _python_3_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and the name that a pickled name has in Python 3.

    `torch.save` uses protocol 2, which writes the names of Python 2, such as `__builtin__.set`.
    """
    module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
    module = _compat_pickle.IMPORT_MAPPING.get(module, module)
    return module, name


class _ArchiveUnpickler(CheckedUnpickler):
    """The unpickler for an archive's pickle, which allows the listed and the added names.

    All storages together may claim at most `max_storage_bytes`, and None means no limit. The
    `modes` are the keywords of `CheckedUnpickler`.
    """

    def __init__(
        self, file: io.BytesIO, max_storage_bytes: int | None = None, **modes: bool
    ) -> None:
        super().__init__(file, **modes)
        # This is a copy, because `rule_for` inserts the rules of the added values that it meets.
        self._rules = dict(_listed_table().rules)
        self._storage_sizes: dict[str, int] = {}  # in bytes, by the storage's key in the archive
        self._storage_bytes_left = max_storage_bytes

    @cached_property
    def _added(self) -> dict[str, object]:
        """The added values by their full names, in a copy that `call` may extend."""
        return dict(torch_internals.added_globals())

    def find_class(self, module: str, name: str) -> object:
        """Look a name up, after translating it to the name that the value has today."""
        module = _current_module(module, name)
        module, name = _python_3_name(module, name)
        return super().find_class(module, name)

    def find_allowed(self, module: str, name: str) -> object | None:
        """Return the listed or added value of a name, or None if the name is neither."""
        listed = _listed_table().values
        full_name = f"{module}.{name}"
        # A listed name keeps its rule even if the user has added the name too. For example, a
        # user adds `list` in order to load an OmegaConf config.
        if full_name in listed:
            return listed[full_name]
        return self._added.get(full_name)

    def _is_added(self, value: object) -> bool:
        return any(value is added for added in self._added.values())

    def rule_for(self, function: object) -> Rule | None:
        """Return the rule of a listed or added value, or None for any other value."""
        key = id(function)
        if key not in self._rules and self._is_added(function):
            self._rules[key] = allowed_torch.rule_for_added(function)
        return self._rules.get(key)

    def call(self, function: object, arguments: Any) -> object:
        """Make a checked call, and treat the result of `getattr` like the class that it is from.

        A pickle refers to a class's method as `getattr(cls, name)`, and only the user can have
        allowed `getattr`. An attribute of an ignored class is ignored too, and a method of an
        added class counts as added.
        """
        if function is not getattr:
            return super().call(function, arguments)
        if type(arguments) is tuple and any(map(is_ignored, arguments)):
            return Ignored
        attribute = super().call(function, arguments)
        if callable(attribute) and self._is_trusted_attribute(*arguments[:2]):
            self._added[f"method {id(attribute)}"] = attribute
        return attribute

    def _is_trusted_attribute(self, owner: object, name: str) -> bool:
        """Return whether `owner.<name>` is code that the user trusts, as part of an added class.

        Special names are left out, since `__subclasses__` or `__globals__` lead to any code.
        """
        return self._is_added(owner) and isinstance(owner, type) and not name.startswith("__")

    def stored_value(self, identifier: object) -> object:
        """Return a storage of the archive, after checking the size that the pickle claims."""
        key, nbytes = allowed_torch.claimed_storage(identifier)
        self.budget.spend(len(key))
        if key not in self._storage_sizes:
            self._storage_sizes[key] = nbytes
            self._count_storage(nbytes)
        elif self._storage_sizes[key] != nbytes:
            raise ValueError("it gives one storage two sizes")
        # torch's loader has given this unpickler a `persistent_load` that reads from the archive.
        return self.persistent_load(identifier)

    def _count_storage(self, nbytes: int) -> None:
        """Count a new storage against `max_storage_bytes`, and enlarge the budget for it.

        The total needs a limit because several keys can lead to the same bytes of a zip file, and
        each key would get its own copy.
        """
        if self._storage_bytes_left is None:
            return
        self._storage_bytes_left -= nbytes
        if self._storage_bytes_left < 0:
            raise ValueError("its storages claim more bytes than it has")
        self.budget.add_storage(nbytes)


class _NameCollector(_ArchiveUnpickler):
    """An unpickler that only collects the refused names, and calls or fills nothing."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), is_bounded=False, ignore_unsafe=True)
        self.names: dict[str, None] = {}  # an ordered set

    def refuse_name(self, name: str) -> None:
        self.names[name] = None

    def call(self, function: object, arguments: Any) -> object:
        """Skip a call, but collect a class that its arguments need, such as a NumPy dtype."""
        rule = self.rule_for(function)
        if rule and rule.refused_class and rule.call(arguments):
            name = rule.refused_class(*arguments)
            if name:
                self.refuse_name(name)
        return Ignored

    def _skip(self, *args: object, **kwargs: object) -> Any:
        return Ignored

    # Every other step that would make, load or change an object is skipped too.
    new = with_state = stored_value = append_items = set_items = add_items = _skip


def refused_names(source: pathlib.Path | IO[bytes]) -> list[str]:
    """Return the classes and functions of an archive that are not allowed, in the pickle's order.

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
    """Return the value in an archive, with its tensors on the CPU.

    See [Note: what may be unpickled].

    Args:
        source: The archive. A file is mapped into memory.
        ignore_unsafe: Turn each object whose class is not allowed into `Ignored`, and do not raise.
        is_bounded: Also hold the archive to the limits on an untrusted file, in `limits.py`.

    Raises:
        UnsafeClass: The pickle needs names that are not allowed. The message lists all of them.
        ValueError: No save could have written the pickle, or the archive is over a limit.
    """
    max_storage_bytes = None
    if is_bounded:
        check_archive(source)
        max_storage_bytes = _size_of(source)
    try:
        value = torch_internals.load_archive(
            source,
            _ArchiveUnpickler,
            max_storage_bytes=max_storage_bytes,
            is_bounded=is_bounded,
            ignore_unsafe=ignore_unsafe,
        )
    except UnsafeClass as first_refusal:
        # The load has stopped at the first refused name. A second pass finds all of them.
        all_names = ", ".join(refused_names(source))
        raise UnsafeClass(all_names or str(first_refusal)) from None
    if is_bounded:
        check_containers(value)
    return value


class _TrustingUnpickler(pickle.Unpickler):
    """An unrestricted unpickler that also finds our `Url` under another module's name."""

    def find_class(self, module: str, name: str) -> object:
        return super().find_class(_current_module(module, name), name)


def load_trusted(source: IO[bytes]) -> Any:
    """Return the value in an archive as `weights_only=False` does, which can run its code."""
    pickle_module = types.SimpleNamespace(
        __name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load
    )
    return torch.load(source, map_location="cpu", pickle_module=pickle_module, weights_only=False)


def how_to_allow(names: object) -> str:
    """Return the advice on how to allow refused names, given as a list or as an `UnsafeClass`."""
    joined = ", ".join(names) if isinstance(names, list | tuple) else str(names)
    pronoun = "them" if ", " in joined else "it"
    return (
        f"If you trust {joined}, allow {pronoun} with torch.serialization.add_safe_globals; or if "
        "you trust the whole checkpoint, load it with weights_only=False."
    )
