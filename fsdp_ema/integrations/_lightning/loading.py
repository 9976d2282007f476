"""Loading a Lightning checkpoint's weights and averages, around the module's own hook.

Lightning calls `on_load_checkpoint` of the module before that of any callback. So this code does
not run in a hook. It wraps `restore_model`, which calls the module's hook and loads the weights.
See [Note: checkpoint hooks].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._base import arguments
from ..._base.messages import listing
from ..._comm.ranks import Ranks
from ..._core.average import stored_form
from ..._core.average.average import Average
from ..._core.average.holder import average_of
from ..._core.average.loading import plan_state
from ..._core.model.scan import Entry, Scan
from ..._core.torch import aliasing, comparing, dtensor, version_counters
from ..._core.torch.module_internals import without_wrappers
from ..._storage import filesystem
from ..._weights import load_weights, other_libraries
from ..._weights.checkpoint_keys import MODEL_IS_AVERAGE
from ...checkpoint import ModelState
from ...checkpoint._format import manifest
from ...checkpoint._format.reader import Reader
from ...checkpoint._items.average_item import AverageItem
from ...checkpoint._items.plan import LoadPlan
from ...errors import warn
from .._run import Run
from .._waiting_weights import host_copies, write_into
from . import connector
from .origins import Origins, StateDict, find_origins, follow_names, has_same_values, with_copies
from .strategies import (
    AFTER_TRAINING_KEY,
    AVERAGE_KEY,
    LIVE_KEY,
    is_model_parallel,
    optimizers_of,
    ranks_of,
)

_LOADING = "load the average from ckpt_path"


def load_checkpoint(
    trainer: Any, get_runs: Callable[[], Mapping[str, Run]], validates: bool
) -> None:
    """Collective. Load the checkpoint that the trainer has read.

    For `fit`, the module then holds the live weights. Otherwise it is as if training had ended.

    Args:
        trainer: The trainer.
        get_runs: Gives each callback's run by its key. It is called once the weights are loaded.
        validates: Whether a callback has the trainer evaluate its average.
    """
    kind = _ModelParallelLoad if is_model_parallel(trainer.strategy) else _WholeLoad
    with ranks_of(trainer, "loading ckpt_path") as ranks:
        kind(trainer, ranks, validates).run(get_runs)


class _Loaded(NamedTuple):
    """What a load through the module's hook has written. These are the model's own names."""

    as_stored: set[str]
    not_live: set[str]  # those of `as_stored` whose values may not be the stored live weights
    edited: set[str]  # the checkpoint has these, and the hook has given them other values


class _Load(ABC):
    """The steps of a load. A subclass has those that depend on the strategy.

    Attributes:
        keeps_state_dict: Whether the module is to end up with the checkpoint's own "state_dict". If
            so, the module's hook gets that, and otherwise it gets the live weights.
    """

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        self.trainer, self.ranks, self.module = trainer, ranks, trainer.lightning_module
        self.checkpoint = connector.checkpoint_being_loaded(trainer)
        self.is_fit = trainer.state.fn == "fit"
        # A hook may remove or replace any entry.
        self.stored = dict(self.checkpoint)
        hook_is_defined_in = str(self.module.on_load_checkpoint.__module__)
        self.has_hook = not hook_is_defined_in.endswith(
            ("pytorch.core.hooks", "lightning.core.hooks")
        )
        self.is_from_weight_averaging = LIVE_KEY in self.stored and not self._stored_averages()
        state_dict_is_final = self.has_live_weights() or MODEL_IS_AVERAGE in self.stored
        self.keeps_state_dict = validates and not self.is_fit and state_dict_is_final

    def _stored_averages(self) -> dict[str, Any]:
        return {
            key: state
            for key, state in self.stored.items()
            if str(key).startswith(AVERAGE_KEY) and isinstance(state, Mapping)
        }

    def has_live_weights(self) -> bool:
        return LIVE_KEY in self.stored

    @abstractmethod
    def load_through_hook(self) -> _Loaded:
        """Run the module's hook, and load the weights that it leaves."""

    @abstractmethod
    def load_remaining_live_weights(self) -> None:
        """Load the live weights that the hook did not get."""

    @abstractmethod
    def weight_averagings_average(self) -> StateDict:
        """Return the average that Lightning's own callback has stored as the model."""

    def load_our_average(self, key: str, average: Average) -> bool:
        """Load the average under `key`, and tell whether the checkpoint has one."""
        if key not in self.stored:
            return False

        def plan() -> Callable[[], None]:
            return plan_state(average, self.stored_average(key), reset_missing=True)

        self.ranks.together(plan, _LOADING)()
        return True

    def stored_average(self, key: str) -> Mapping[str, Any]:
        return self.stored[key]

    def run(self, get_runs: Callable[[], Mapping[str, Run]]) -> None:
        loaded = self.load_through_hook()
        runs, scan = get_runs(), Scan(self.module)
        edited = host_copies(
            [e for e in _entries_named(scan, loaded.edited) if _is_plain(e.tensor)]
        )
        final = {}
        if self.keeps_state_dict:
            # In the middle of training, a live weight in "state_dict" is no choice of the user's:
            # release 0.2 stored that if a hook had read the module. The average takes its place.
            is_as_it_stood = AFTER_TRAINING_KEY in self.stored or MODEL_IS_AVERAGE in self.stored
            kept = loaded.as_stored if is_as_it_stood else loaded.not_live
            averaged = {name for run in runs.values() for name in average_of(run.ema).tensors}
            final = host_copies(_entries_named(scan, kept & averaged))
        for run in runs.values():
            run.give_up_waiting_weights()
        self.load_remaining_live_weights()
        for key, run in runs.items():
            self._load_average(key, run, loaded.as_stored, edited.keys())
        self._load_again(edited)
        if not self.is_fit:
            for run in runs.values():
                run.write_final(optimizers_of(self.module), final)

    def _load_average(
        self, key: str, run: Run, as_stored: set[str], edited: Collection[str]
    ) -> None:
        average, step = average_of(run.ema), self.stored.get("global_step", 0)
        if self.load_our_average(key, average) or self._load_foreign_average(average, step):
            if edited:
                average.restart(edited)
            anew = []
            for entry in average.entries_that_follow_the_model():
                if entry.name in edited or as_stored.isdisjoint(entry.names):
                    anew.append(entry.name)
            if anew:
                warn(
                    f"The checkpoint lacks {listing(anew)}, or a hook has dropped or changed them. "
                    "Their averages start anew from the weights that the module has now."
                )
        elif self.is_fit:
            path = self.trainer.ckpt_path
            warn(f"{path} holds no average, so it starts from the loaded weights.")
            average.reset(step, from_loaded_teacher=True)
        elif not run.ema.validation:
            pass  # the evaluation has no use for this average, which may be in no checkpoint
        elif MODEL_IS_AVERAGE in self.stored:
            run.take_model_as_average(step)
        else:
            average.reset(step, from_loaded_teacher=True)

    def _load_foreign_average(self, average: Average, step: int) -> bool:
        """Load another callback's average, and tell whether the checkpoint has one."""
        if self.is_from_weight_averaging:
            theirs: object = self.weight_averagings_average()
        else:
            theirs = other_libraries.of_a_lightning_callback(self.stored)
        if theirs:
            self.ranks.together(partial(load_weights.plan_load, average, theirs, step), _LOADING)()
        return bool(theirs)

    def _load_again(self, edited: Mapping[str, Tensor]) -> None:
        """Write the hook's edits over all later loads. An edited teacher becomes the average."""
        if edited:
            scan = Scan(self.module)
            write_into(scan, edited)
            # That is how an average notices that its teacher was filled in place.
            version_counters.count_write(scan.by_name[name].tensor for name in edited)


def _is_plain(tensor: Tensor) -> bool:
    """Tell a tensor that could be averaged from a sparse or quantized one."""
    return aliasing.view_of(tensor) is not None


def _entries_named(scan: Scan, names: set[str]) -> list[Entry]:
    return [entry for entry in scan.entries if not names.isdisjoint(entry.names)]


def _names_by_key(module: nn.Module) -> dict[str, str]:
    """Return the name of the tensor under each key of the state dict, which hooks may rename."""
    entries = Scan(module).entries_by_key(module.state_dict())
    return {key: entry.name for key, entry in entries.items() if entry}


class _WholeLoad(_Load):
    """On one device and under DDP, where the hook gets whole tensors and may edit them."""

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        super().__init__(trainer, ranks, validates)
        self._state_dict: StateDict = self.stored.get("state_dict") or {}
        self._live: StateDict = self.stored.get(LIVE_KEY, self._state_dict)
        self._loaded: StateDict = {}  # the value for each of the module's own keys
        self._origins: Origins = {}  # for such a key, its key among the live weights
        self._remaining_live: dict[str, Any] = {}
        self._names = _names_by_key(self.module)

    def _shadows(self) -> list[StateDict]:
        """Return each stored average under the keys of the live weights."""
        names = {key: self._names.get(key, without_wrappers(key)) for key in self._live}
        shadows = [state["shadow"] for state in self._stored_averages().values()]
        return [{k: each[n] for k, n in names.items() if n in each} for each in shadows]

    def _keys_to_hand_over_live(self) -> set[str]:
        """Return the keys of "state_dict" for which the hook gets the live weight."""
        if self.keeps_state_dict:
            return set()
        keys = self._state_dict.keys() & self._live.keys()
        if not self.has_hook or self.is_from_weight_averaging:
            return keys
        # A live weight is stored as the model had it. If on_save_checkpoint has rewritten that
        # key of "state_dict", this hook expects the rewritten form, and so must get that.
        originals = [self._live, *self._shadows()]
        as_the_model_had_them = set()
        for key in keys:
            value = self._state_dict[key]
            if any(key in each and has_same_values(value, each[key]) for each in originals):
                as_the_model_had_them.add(key)
        return as_the_model_had_them

    def load_through_hook(self) -> _Loaded:
        live_keys = self._keys_to_hand_over_live()
        given: Any = copy(self._state_dict)
        given.update({key: self._live[key] for key in live_keys})
        # The hook may change tensors in place, so it gets clones to compare with the originals.
        for_hook = with_copies(given, Tensor.clone, _is_plain) if self.has_hook else given
        if "state_dict" in self.checkpoint:
            self.checkpoint["state_dict"] = copy(for_hook)
        connector.restore_model(self.trainer)

        # A hook may also load weights by itself. Those we read from the module.
        after_hook = self.checkpoint["state_dict"]
        self._loaded = {k: after_hook.get(k, own) for k, own in self.module.state_dict().items()}
        self._origins = self._find_origins(given, live_keys, for_hook)
        self._names = _names_by_key(self.module)  # the hook may have changed the module
        not_live = [key for key in self._origins if not self._has_its_live_value(key)]
        edited = filter(self._is_edited, after_hook.keys() & self._loaded.keys())
        loaded = _Loaded(*map(self._names_of, (self._origins, not_live, edited)))

        self._origins |= {key: key for key in self._keys_stored_otherwise()}
        for key, origin in self._origins.items():
            if not self._has_its_live_value(key):
                self._remaining_live[key] = self._live[origin]
        return loaded

    def _names_of(self, keys: Iterable[str]) -> set[str]:
        return {self._names[key] for key in keys if key in self._names}

    def _has_its_live_value(self, key: str) -> bool:
        live = self._live[self._origins[key]]
        return not isinstance(live, Tensor) or has_same_values(self._loaded[key], live)

    def _find_origins(self, given: StateDict, live_keys: set[str], for_hook: StateDict) -> Origins:
        """Find the live weight that belongs to each loaded value."""
        candidates: list[StateDict] = [{k: v for k, v in given.items() if k in self._live}]
        # Where the hook did not get the live weight, it may have undone a rewriting, or have
        # fetched the weight from where `on_save_checkpoint` had moved it.
        for stored in (self._live, *self._shadows()):
            candidates.append({k: v for k, v in stored.items() if k not in live_keys})
        origins = find_origins(self._loaded, before=candidates, seen_by_hooks=[for_hook])
        # WeightAveraging has no shadow to compare with. If a key was renamed in its "state_dict"
        # and has now been renamed back, that key is the origin.
        renamed = {k: v for k, v in given.items() if k not in self._live}
        unknown = {k: v for k, v in self._loaded.items() if k in self._live and k not in origins}
        return origins | {key: key for key in find_origins(unknown, [renamed], [for_hook])}

    def _is_edited(self, key: str) -> bool:
        if key not in self._state_dict:
            return False
        origin = self._origins.get(key)
        if origin is None:
            return True
        is_a_copy_of_another = origin != key and self._origins.get(origin) == origin
        return is_a_copy_of_another

    def _keys_stored_otherwise(self) -> set[str]:
        """Return the keys of live weights that "state_dict" lacks, and that are yet to be loaded.

        `on_save_checkpoint` has moved or rewritten them, or release 0.2 has kept them though that
        hook dropped them. For those that are not averaged, what the other hook gives is as good.
        """
        keys = (self._live.keys() & self._loaded.keys()) - self._state_dict.keys()
        keys -= {*self._origins, *self._origins.values()}
        averaged = {key for shadow in self._shadows() for key in shadow}
        return {key for key in keys if key in averaged or key not in self.checkpoint["state_dict"]}

    def load_remaining_live_weights(self) -> None:
        remaining = self._remaining_live
        if remaining.keys() <= self._names.keys():
            # Not through `load_state_dict`, which may expect the keys that a hook has stored.
            write_into(Scan(self.module), {self._names[k]: v for k, v in remaining.items()})
        else:  # a state-dict hook computes some of the values, and only a load can undo that
            own = self.module.state_dict()
            own.update(remaining)
            self.module.load_state_dict(own, strict=False)

    def stored_average(self, key: str) -> Mapping[str, Any]:
        state = self.stored[key]
        stored_form.meta_of(state)  # refuses a newer format, whose keys may be others
        names = set(stored_form.tensor_names(state))
        return stored_form.renamed(state, follow_names(names, self._live, self._origins))

    def weight_averagings_average(self) -> StateDict:
        average = dict(self._loaded)
        for key, origin in self._origins.items():
            average[key] = self._state_dict.get(origin, average[key])
        return average


class _ModelParallelLoad(_Load):
    """Under `ModelParallelStrategy`, which loads "state_dict" before the hook and then drops it.

    So the hook can only change the module itself.
    """

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        self._reader = _open_shards(ranks, trainer.ckpt_path)
        super().__init__(trainer, ranks, validates)
        self._their_average: StateDict = {}

    def has_live_weights(self) -> bool:
        return self._in_shards(LIVE_KEY) or LIVE_KEY in self.stored

    def _in_shards(self, key: str) -> bool:
        return self._reader is not None and self._reader.has(f"state_dict.{key}")

    def _load_from_shards(self, key: str, item: ModelState | AverageItem) -> None:
        assert self._reader
        plan = LoadPlan(self.ranks, self._reader, reset_missing=True)
        self.ranks.together(lambda: item.plan_load(f"state_dict.{key}", plan), _LOADING)
        plan.run()

    def load_through_hook(self) -> _Loaded:
        if self.is_from_weight_averaging:
            self._their_average = host_copies(self._persistent_entries())
        if not self.keeps_state_dict:
            self._load_live_weights()
        before = self._fingerprints() if self.has_hook else {}
        connector.restore_model(self.trainer)
        after = self._fingerprints() if self.has_hook else {}
        edited_here = sorted(name for name, _ in after.items() - before.items())
        edited = {name for _, names in self.ranks.distinct(edited_here) for name in names}
        as_stored = {entry.name for entry in self._persistent_entries()} - edited
        return _Loaded(as_stored, not_live=as_stored, edited=edited)

    def _persistent_entries(self) -> list[Entry]:
        return [entry for entry in Scan(self.module).entries if entry.persistent]

    def _fingerprints(self) -> dict[str, int]:
        entries = self._persistent_entries()
        found = comparing.fingerprints([dtensor.local(entry.tensor) for entry in entries])
        return dict(zip((entry.name for entry in entries), found, strict=True))

    def load_remaining_live_weights(self) -> None:
        if self.keeps_state_dict:
            self._load_live_weights()

    def _load_live_weights(self) -> None:
        model = ModelState(self.module)
        if self._in_shards(LIVE_KEY):
            self._load_from_shards(LIVE_KEY, model)
        elif LIVE_KEY in self.stored:
            live = {without_wrappers(key): value for key, value in self.stored[LIVE_KEY].items()}
            # Lightning has refused any missing key already, unless the module allows that.
            state = {key: live.get(key, own) for key, own in model.state_dict().items()}
            self.ranks.together(partial(model.load_state_dict, state), _LOADING)

    def load_our_average(self, key: str, average: Average) -> bool:
        if not self._in_shards(key):
            return super().load_our_average(key, average)
        self._load_from_shards(key, AverageItem(average))
        return True

    def weight_averagings_average(self) -> StateDict:
        return self._their_average


def _open_shards(ranks: Ranks, ckpt_path: object) -> Reader | None:
    """Collective. Return a reader of the checkpoint, if that is a DCP folder."""
    path = arguments.path("ckpt_path", ckpt_path)
    if not ranks.on_rank_zero(lambda: manifest.is_checkpoint(filesystem.children(path)), _LOADING):
        return None
    return ranks.together(lambda: Reader(path), _LOADING)
