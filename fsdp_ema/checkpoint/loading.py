"""`load`: check everything on every rank, and only then change anything."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from operator import setitem
from typing import Any, Literal

from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from .. import arguments, collective
from .. import state as stored
from ..ema import EMA
from ..errors import EMAError, listing
from . import background, tree
from .bundle import RECORD, Bundle
from .model import ModelState
from .optimizer import OptimizerState, Settings, blank_state, group_options
from .reader import Reader

_RESET_ADVICE = 'To start it from the loaded weights, pass missing_ema="reset".'


class Plan:
    """What a load will do on this rank. Making one reads the checkpoint and changes nothing."""

    def __init__(self, reader: Reader, reset_missing: bool) -> None:
        self._reader, self._reset_missing = reader, reset_missing
        self._into: dict[str, Tensor] = {}
        self._claimed: set[str] = set()
        # For each prefix, what to do about stored keys under it that no rank has a place for.
        self._on_unclaimed: dict[str, Callable[[list[str]], None]] = {}
        self._steps: list[Callable[[], Any]] = []
        # An average may start from the loaded weights, or hand them to its target.
        self._last_steps: list[Callable[[], Any]] = []

    def add(self, state: MutableMapping[str, Any], key: str, value: Any) -> None:
        if isinstance(value, EMA):
            self.add_average(key, value)
        elif isinstance(value, Bundle):
            self._add_bundle(key, value)
        elif isinstance(value, OptimizerState):
            self._add_optimizer(key, value)
        elif isinstance(value, Stateful):
            holder = {key: value.state_dict()}
            self._fill(holder, key, (key,))
            self._steps.append(lambda: value.load_state_dict(holder[key]))
            self._on_unclaimed[key] = (
                _refuse_extra if isinstance(value, ModelState) else _warn_extra
            )
        else:
            self._fill(state, key, (key,))
            self._on_unclaimed[key] = _warn_extra

    def _read(self, key: str) -> Any:
        self._claimed.add(key)
        return self._reader.value(key)

    def _read_later(self, key: str, tensor: Tensor) -> None:
        self._reader.require_shape(key, tensor)
        self._claimed.add(key)
        self._into[key] = tensor

    def _fill(self, holder: Any, slot: Any, prefix: tree.Key) -> None:
        """Plan to fill `holder[slot]`: tensors in place, and other values by assignment."""
        reader, missing = self._reader, []
        for nested, container, place in tree.leaves(holder, slot, prefix):
            key, value = tree.flat(nested), container[place]
            if key in reader and isinstance(value, Tensor):
                self._read_later(key, value)
            elif key in reader:
                self._steps.append(partial(setitem, container, place, self._read(key)))
            elif inner := reader.under(key).values():
                # Empty now, it had grown into a mapping or a list of tensors when it was saved.
                self._claimed.update(inner)
                self._steps.append(partial(setitem, container, place, reader.subtree(key)))
            elif not isinstance(value, Mapping):
                missing.append(key)
        if missing:
            raise self._lacks(listing(missing), "Load a checkpoint of the same model and state.")

    def _lacks(self, what: str, advice: str) -> EMAError:
        keys = listing(map(repr, self._reader.top_keys()), 20)
        return EMAError(
            f"{self._reader.path} lacks {what}; its top-level keys are {keys}. {advice}"
        )

    def add_average(self, key: str, ema: EMA) -> None:
        reader, shadow = self._reader, ema._shadow
        scan = ema._scan_to("load an average")
        if ema._target:
            ema._target.check()
        if f"{key}.meta" not in reader:
            if key in reader or reader.under(key):
                raise EMAError(
                    f"{key!r} in {reader.path} is not the state of an EMA. Check the key; for "
                    "another library's average, use load_weights()."
                )
            if not self._reset_missing:
                raise self._lacks(f"the average {key!r}", _RESET_ADVICE)
            self._last_steps.append(partial(ema.reset, reader.step))
            return
        meta = stored.parse_meta(self._read(f"{key}.meta"))
        counts = [int(self._read(f"{key}.{name}")) for name in ("step", "num_updates")]
        saved = reader.under(f"{key}.shadow")
        if not self._reset_missing:
            stored.refuse_names(shadow.tensors.keys() - saved.keys(), ())
        stored.check_ties(meta, scan)
        loaded = set()
        for entry in scan.entries:
            keys = [saved[name] for name in entry.names if name in saved]
            if keys and (entry.name in shadow.tensors or shadow.selection.allows(entry)):
                tensor = shadow.tensors.get(entry.name)
                if tensor is None:
                    tensor = shadow.new_tensor(entry)
                    self._last_steps.append(partial(shadow.add, entry, tensor))
                self._read_later(keys[0], tensor)
                self._claimed.update(keys)
                loaded.update(entry.names)
        self._on_unclaimed[f"{key}.shadow"] = partial(stored.refuse_names, ())
        stored.warn_of_settings(meta, ema._clock, shadow)
        lacking = shadow.tensors.keys() - loaded
        self._last_steps.append(lambda: shadow.copy_live(shadow.scan(), lacking))
        self._last_steps.append(partial(ema._resume, meta, *counts))

    def _add_bundle(self, key: str, bundle: Bundle) -> None:
        record = None
        if f"{key}.{RECORD}" in self._reader:
            record = bundle._parse_record(self._read(f"{key}.{RECORD}"))
        elif self._reader.under(key):
            raise EMAError(
                f"{key!r} in {self._reader.path} is not the state of a {type(bundle).__name__}. "
                f"Give that a key of its own. {_RESET_ADVICE}"
            )
        for label, ema in bundle._members.items():
            self.add_average(f"{key}.{label}", ema)
        self._last_steps.append(partial(bundle._take_record, record))

    def _add_optimizer(self, key: str, optimizers: OptimizerState) -> None:
        reader = self._reader
        ours, torchs = reader.under(f"{key}.settings"), reader.under(f"{key}.param_groups")
        if not ours and not torchs:
            raise self._lacks(
                f"the optimizer {key!r}", "Check the key, or leave it out of the state."
            )
        saved: dict[str, Settings] = {}
        # As torch's get_optimizer_state_dict() has it, for a run that adopts this package.
        for group in reader.subtree(f"{key}.param_groups"):
            for name in group["params"]:
                saved[name] = bool(reader.under(f"{key}.state.{name}")), group_options(group), {}
        state: dict[str, Any] = {"state": {}, "settings": {}}
        for name, parameter, group, optimizer, own, _ in optimizers._members():
            settings = self._read(ours[name]) if name in ours else saved.get(name)
            if settings is None:
                continue  # it was frozen then, and starts fresh
            state["settings"][name] = settings
            if settings[0]:
                state["state"][name] = own or blank_state(optimizer, group, parameter)
                self._fill(state["state"], name, (key, "state", name))
            else:
                self._claimed.update(reader.under(f"{key}.state.{name}").values())
        self._on_unclaimed[f"{key}.state"] = _warn_extra
        self._steps.append(partial(optimizers.load_state_dict, state))

    def run(self) -> None:
        """Collective."""
        doing = f"load {self._reader.path}"
        claimed = {key for _, keys in collective.distinct(sorted(self._claimed)) for key in keys}

        def check() -> None:
            for prefix, complain in self._on_unclaimed.items():
                inside = self._reader.under(prefix).values()
                if unclaimed := [key for key in inside if key not in claimed]:
                    complain(unclaimed)
            self._reader.verify(self._into)

        def change() -> None:
            self._reader.read_into(self._into)
            for step in (*self._steps, *self._last_steps):
                step()

        collective.together(check, doing)
        collective.together(change, f"finish the {doing}, and the state is now partly loaded")


def _refuse_extra(keys: list[str]) -> None:
    raise EMAError(
        f"The checkpoint has {listing(keys)}, which the model lacks. Load a checkpoint of the "
        "same model."
    )


def _warn_extra(keys: list[str]) -> None:
    warnings.warn(
        f"The checkpoint has {listing(keys)}, which the state has no place for and goes without.",
        stacklevel=2,
    )


def load(
    state: MutableMapping[str, Any],
    path: arguments.StrPath,
    *,
    missing_ema: Literal["error", "reset"] = "error",
) -> int | None:
    """Collective. Load the checkpoint at `path` into `state`, at any world size and layout.

    Files, checksums, names and shapes are checked before anything changes. With
    `missing_ema="reset"`, averages that the checkpoint lacks start from the loaded weights.
    Returns the step that `save` was given, or None for a DCP folder of another tool.
    """
    background.wait()
    values, path, missing_ema = collective.together(
        lambda: (
            tree.top_level(state),
            arguments.path("path", path),
            arguments.choice("missing_ema", missing_ema, "error", "reset"),
        ),
        "read the arguments",
    )
    collective.require_same(path=path, missing_ema=missing_ema)
    reader = collective.together(partial(Reader, path), f"open {path}")
    plan = Plan(reader, missing_ema == "reset")

    def add_all() -> None:
        for key in sorted(values):  # a state_dict() may be collective
            plan.add(state, key, values[key])

    collective.together(add_all, f"load {path}")
    plan.run()
    return reader.step
