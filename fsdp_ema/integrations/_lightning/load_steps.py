"""`Load`: the steps of loading a Lightning checkpoint that all strategies share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._base.messages import listing
from ..._comm.ranks import Ranks
from ..._core.average.average import Average
from ..._core.average.holder import average_of
from ..._core.average.loading import plan_state
from ..._core.model.scan import Entry, Scan
from ..._core.torch import dtensor, version_counters
from ..._weights import load_weights
from ..._weights.checkpoint_keys import AFTER_TRAINING_KEY, MODEL_IS_AVERAGE
from ...errors import warn
from .._run import Run
from .._waiting_weights import host_copies, write_into
from . import connector
from .foreign_entries import entries_of_others
from .keys import AVERAGE_KEY, LIVE_KEY
from .origins import StateDict, is_plain
from .strategies import optimizers_of

LOADING = "load the average from ckpt_path"
_LIGHTNINGS_HOOKS = ("lightning.pytorch.core.hooks", "pytorch_lightning.core.hooks")


class Loaded(NamedTuple):
    """What a load through the module's hook has written. These are the model's own names."""

    as_stored: set[str]
    final: set[str]  # for an evaluation: those of `as_stored` that count as final weights
    edited: set[str]  # the checkpoint has these, and the hook has given them other values


class Load(ABC):
    """The steps of a load. A subclass has those that depend on the strategy.

    Attributes:
        keeps_state_dict: Whether the module is to end up with the checkpoint's own "state_dict". If
            so, the module's hook gets that, and otherwise it gets the live weights.
        resumes_an_ending: Whether `fit` was given a checkpoint that was saved after training.
    """

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        self.trainer, self.ranks, self.module = trainer, ranks, trainer.lightning_module
        self.checkpoint = connector.checkpoint_being_loaded(trainer)
        self.is_fit = trainer.state.fn == "fit"
        # A hook may remove or replace any entry.
        self.stored = dict(self.checkpoint)
        self.has_hook = self.module.on_load_checkpoint.__module__ not in _LIGHTNINGS_HOOKS
        self.is_from_weight_averaging = LIVE_KEY in self.stored and not self._stored_averages()
        state_dict_is_final = self.has_live_weights() or MODEL_IS_AVERAGE in self.stored
        self.keeps_state_dict = validates and not self.is_fit and state_dict_is_final
        self.resumes_an_ending = self.is_fit and AFTER_TRAINING_KEY in self.stored

    def _stored_averages(self) -> dict[str, Any]:
        return {
            key: state
            for key, state in self.stored.items()
            if str(key).startswith(AVERAGE_KEY) and isinstance(state, Mapping)
        }

    def has_live_weights(self) -> bool:
        return LIVE_KEY in self.stored

    @abstractmethod
    def load_through_hook(self) -> Loaded:
        """Run the module's hook, and load the weights that it leaves."""

    @abstractmethod
    def load_remaining_live_weights(self) -> None:
        """Load the live weights that the hook did not get."""

    @abstractmethod
    def stored_final_weights(self) -> StateDict:
        """Return the checkpoint's own "state_dict", by the model's names."""

    def load_our_average(self, key: str, average: Average) -> bool:
        """Load the average under `key`, and tell whether the checkpoint has one."""
        if key not in self.stored:
            return False

        def plan() -> Callable[[], None]:
            return plan_state(average, self.stored_average(key), reset_missing=True)

        self.ranks.together(plan, LOADING)()
        return True

    def stored_average(self, key: str) -> Mapping[str, Any]:
        return self.stored[key]

    def run(self, get_runs: Callable[[], Mapping[str, Run]]) -> None:
        loaded = self.load_through_hook()
        runs, scan = get_runs(), Scan(self.module)
        edited_entries = _entries_named(scan, loaded.edited)
        edited = host_copies([entry for entry in edited_entries if is_plain(entry.tensor)])
        final: dict[str, Tensor] = {}
        if self.keeps_state_dict:
            final = self._copy_final_weights(scan, loaded, runs)
        elif self.resumes_an_ending:
            final = self._copy_stored_ending(loaded.as_stored & _averaged_names(runs))
        for run in runs.values():
            run.give_up_waiting_weights()
        self.load_remaining_live_weights()
        for key, run in runs.items():
            self._load_average(key, run, loaded.as_stored, edited.keys())
        self._load_again(edited)
        for run in runs.values():
            end = partial(_end_with, run, self.module, final)
            if not self.is_fit:
                end()
            elif self.resumes_an_ending:
                # With no step left to train, the module is to end as it was saved.
                run.unless_it_trains(end)

    def _copy_stored_ending(self, names: set[str]) -> dict[str, Tensor]:
        """Copy the stored final weights.

        If the hook has loaded one by itself, it is the module's own tensor, and the live weight is
        about to overwrite it.
        """
        stored = self.stored_final_weights()
        return {name: dtensor.clone(stored[name], device="cpu") for name in names & stored.keys()}

    def _copy_final_weights(
        self, scan: Scan, loaded: Loaded, runs: Mapping[str, Run]
    ) -> dict[str, Tensor]:
        """Return the loaded weights that the module is to get back, in place of the average."""
        # In the middle of training, a live weight in "state_dict" is no choice of the user's:
        # release 0.2 stored that if a hook had read the module. The average takes its place.
        is_as_it_stood = AFTER_TRAINING_KEY in self.stored or MODEL_IS_AVERAGE in self.stored
        kept = loaded.as_stored if is_as_it_stood else loaded.final
        if not self.is_from_weight_averaging:  # which may have averaged what is frozen now
            kept = kept & _averaged_names(runs)
        return host_copies(_entries_named(scan, kept))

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

        def plan() -> Callable[[], None] | None:
            if self.is_from_weight_averaging:
                final = self.stored_final_weights()
                return load_weights.plan_load(average, final, step) if final else None
            if MODEL_IS_AVERAGE in self.stored:
                return None
            entries = entries_of_others(self.stored, self.module)
            return load_weights.plan_load_if_marked(average, entries, step)

        if load := self.ranks.together(plan, LOADING):
            load()
        return load is not None

    def _load_again(self, edited: Mapping[str, Tensor]) -> None:
        """Write the hook's edits over all later loads. An edited teacher becomes the average."""
        if edited:
            scan = Scan(self.module)
            write_into(scan, edited)
            # That is how an average notices that its teacher was filled in place.
            version_counters.count_write(scan.by_name[name].tensor for name in edited)


def _end_with(run: Run, pl_module: Any, final: Mapping[str, Tensor]) -> None:
    """End the run. The optimizers are looked up only now, since `fit` makes them after the load."""
    run.write_final(optimizers_of(pl_module), final)


def _averaged_names(runs: Mapping[str, Run]) -> set[str]:
    return {name for run in runs.values() for name in average_of(run.ema).tensors}


def _entries_named(scan: Scan, names: set[str]) -> list[Entry]:
    return [entry for entry in scan.entries if not names.isdisjoint(entry.names)]
