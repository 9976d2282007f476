"""`Load`: the steps of loading a Lightning checkpoint that all strategies share.

[Note: loading a Lightning checkpoint]
The *hook* is the module's `on_load_checkpoint`. A weight is *edited* if the checkpoint has it and
the hook gives it other values. For the other words, see [Note: when training ends] and
[Note: checkpoint hooks].

The hook runs once, and sees one set of weights. For the evaluation of an average it gets the stored
"state_dict", and otherwise it gets the live weights. But the load has to restore the live weights,
the averages and the final weights. So `Load.execute` takes these steps:

1. Run the hook, and let Lightning load the weights that the hook leaves.
2. Copy to the host what the next steps would overwrite: the edited weights, and any final weights
   that the module is to get back.
3. Load the live weights that the hook did not get. The module now holds the live weights.
4. Load the averages. The average of an edited weight starts again, and so do all post-hoc averages.
5. Write the edited weights into the module again, so that the hook's edits hold.
6. For an evaluation, end the runs, which writes the final weights into the module. For a `fit` from
   a checkpoint that was saved after training, do that only if there is no step left to train.
"""

import re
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
from .._posthoc import TrainerPostHoc, warn_of_dropped_posthoc
from .._run import Run, tracked_by_any
from .._waiting_weights import host_copies, write_into
from . import connector
from .annotations import LightningModule, Trainer
from .foreign_entries import foreign_entries
from .keys import AVERAGE_KEY, LIVE_KEY, POSTHOC_ENDING
from .origins import StateDict, is_plain
from .strategies import optimizers_of

# The words for this action in an error that the ranks share.
LOADING = "load the average from ckpt_path"
# The Python modules that define Lightning's default `on_load_checkpoint`, which does nothing.
_DEFAULT_HOOK_MODULES = ("lightning.pytorch.core.hooks", "pytorch_lightning.core.hooks")


class LoadedNames(NamedTuple):
    """The tensors that step 1 of a load has written, by the model's own names.

    Attributes:
        as_stored: The tensors that now have values which the checkpoint has stored for them.
        final: The part of `as_stored` that holds the average, as far as the load can tell. It is
            used only if `Load.hook_gets_final_weights` is set.
        edited: The tensors that the checkpoint has, and to which the hook has given other values.
    """

    as_stored: set[str]
    final: set[str]
    edited: set[str]


class Load(ABC):
    """One load of a checkpoint. A subclass supplies the steps that depend on the strategy.

    See [Note: loading a Lightning checkpoint].

    Args:
        trainer: The trainer, which has read the checkpoint.
        ranks: The trainer's ranks.
        validates: Whether the trainer evaluates the average of one of the callbacks.

    Attributes:
        checkpoint: Lightning's dict of the checkpoint. The hook may remove or replace any entry.
        stored: A shallow copy of `checkpoint` from before the hook.
        has_hook: Whether the module overrides `on_load_checkpoint`.
        is_from_weight_averaging: Whether Lightning's own WeightAveraging has saved the checkpoint.
            That callback stores the live weights as we do, and its average only as "state_dict".
        hook_gets_final_weights: Whether the hook gets the checkpoint's own "state_dict", and not
            the live weights. This is so for the evaluation of an average, where the module is to
            end up with that "state_dict".
        resumes_an_ending: Whether `fit` was given a checkpoint that was saved after training.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, validates: bool) -> None:
        self.trainer = trainer
        self.ranks = ranks
        self.module = trainer.lightning_module
        self.checkpoint = connector.checkpoint_being_loaded(trainer)
        self.is_fit = trainer.state.fn == "fit"
        self.stored = dict(self.checkpoint)
        self.has_hook = self.module.on_load_checkpoint.__module__ not in _DEFAULT_HOOK_MODULES
        self.is_from_weight_averaging = LIVE_KEY in self.stored and not self._stored_averages()
        state_dict_is_final = self.has_live_weights() or MODEL_IS_AVERAGE in self.stored
        self.hook_gets_final_weights = validates and not self.is_fit and state_dict_is_final
        self.resumes_an_ending = self.is_fit and AFTER_TRAINING_KEY in self.stored

    def _stored_averages(self) -> dict[str, Mapping[str, Any]]:
        """Return the stored form of each average of ours in `stored`, by its key."""
        averages = {}
        for key, entry in self.stored.items():
            # Our post-hoc averages, and some flags and lists, have keys with the same prefix.
            is_an_averages_key = re.fullmatch(rf"{AVERAGE_KEY}(_\d+)?", str(key))
            if is_an_averages_key and isinstance(entry, Mapping):
                averages[key] = entry
        return averages

    def has_entry(self, key: str) -> bool:
        """Return whether the checkpoint has our entry `key`."""
        return key in self.stored

    def has_live_weights(self) -> bool:
        """Return whether the checkpoint stores the live weights apart from "state_dict"."""
        return self.has_entry(LIVE_KEY)

    @abstractmethod
    def load_through_hook(self) -> LoadedNames:
        """Run the module's hook, and load the weights that it leaves."""

    @abstractmethod
    def load_remaining_live_weights(self) -> None:
        """Load the live weights that the hook did not get."""

    @abstractmethod
    def stored_final_weights(self) -> StateDict:
        """Return the checkpoint's own "state_dict", by the model's names."""

    def load_our_average(self, key: str, average: Average) -> None:
        """Collective. Load the average from the checkpoint's entry `key`."""

        def plan() -> Callable[[], None]:
            return plan_state(
                average, self.under_loaded_names(self.stored[key]), reset_missing=True
            )

        load = self.ranks.together(plan, LOADING)
        load()

    def load_our_posthoc(self, key: str, posthoc: TrainerPostHoc) -> None:
        """Collective. Load the post-hoc averages from the checkpoint's entry `key`."""

        def plan() -> Callable[[], None]:
            state = dict(self.stored[key])
            for label in state.keys() & posthoc.averages.keys():
                state[label] = self.under_loaded_names(state[label])
            return posthoc.plan_state(state)

        load = self.ranks.together(plan, LOADING)
        load()

    def under_loaded_names(self, stored_average: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return an average's stored form, with the names that its weights were loaded under."""
        return stored_average

    def execute(self, get_runs: Callable[[], Mapping[str, Run]]) -> None:
        """Collective. Take the six steps of the load. `get_runs` is that of `load_checkpoint`."""
        # 1. Run the hook.
        loaded = self.load_through_hook()
        runs = get_runs()

        # 2. Copy what the next steps would overwrite.
        scan = Scan(self.module)
        edited_entries = _entries_named(scan, loaded.edited)
        edited_weights = host_copies([entry for entry in edited_entries if is_plain(entry.tensor)])
        final: dict[str, Tensor] = {}
        if self.hook_gets_final_weights:
            final = self._copy_final_weights_from_module(scan, loaded, runs)
        elif self.resumes_an_ending:
            names = loaded.as_stored & tracked_by_any(runs.values())
            final = self._copy_final_weights_from_checkpoint(names)

        # 3. Load the live weights. They replace any that have been waiting since an earlier ending.
        for run in runs.values():
            run.give_up_waiting_weights()
        self.load_remaining_live_weights()

        # 4. Load the averages.
        for key, run in runs.items():
            self._load_average(key, run, loaded.as_stored, edited_weights.keys())
            self._load_posthoc(key + POSTHOC_ENDING, run, loaded.as_stored, edited_weights.keys())

        # 5. Restore the hook's edits.
        self._write_edits_again(edited_weights)

        # 6. End the runs.
        for run in runs.values():
            end = partial(_end_run, run, self.module, final)
            if not self.is_fit:
                end()
            elif self.resumes_an_ending:
                # If there is no step left to train, the module is to end as it was saved.
                run.call_if_training_never_starts(end)

    def _copy_final_weights_from_checkpoint(self, names: set[str]) -> dict[str, Tensor]:
        """Return host copies of the stored final weights that have these names.

        Copies are needed because a weight that the hook has loaded by itself is the module's own
        tensor, which the live weight is about to overwrite.
        """
        stored = self.stored_final_weights()
        return {name: dtensor.clone(stored[name], device="cpu") for name in names & stored.keys()}

    def _copy_final_weights_from_module(
        self, scan: Scan, loaded: LoadedNames, runs: Mapping[str, Run]
    ) -> dict[str, Tensor]:
        """Return host copies of the loaded weights that the module is to get back in step 6.

        Any other tracked tensor gets its average in that step.
        """
        if AFTER_TRAINING_KEY in self.stored or MODEL_IS_AVERAGE in self.stored:
            # "state_dict" is the module as it stood when it was saved, so all of it is final.
            names = loaded.as_stored
        else:
            # The checkpoint is from the middle of training, where a live weight in "state_dict" is
            # not the user's choice: release 0.2 stored one there if a hook had read the module.
            # Leave such a weight out, so that the average takes its place.
            names = loaded.final
        # Only tracked tensors differ between our two sets of weights. But WeightAveraging may have
        # averaged a tensor that is frozen now.
        if not self.is_from_weight_averaging:
            names = names & tracked_by_any(runs.values())
        return host_copies(_entries_named(scan, names))

    def _load_average(
        self, key: str, run: Run, as_stored: set[str], edited: Collection[str]
    ) -> None:
        """Collective. Load one run's average, or start it again if the checkpoint has none.

        Args:
            key: The average's key in the checkpoint.
            run: The run of that average.
            as_stored: The names of `LoadedNames.as_stored`.
            edited: The names of the edited weights.
        """
        average = average_of(run.ema)
        step = self.stored.get("global_step", 0)
        has_ours = self.has_entry(key)
        if has_ours:
            self.load_our_average(key, average)
        if has_ours or self._load_foreign_average(average, step):
            if edited:
                average.restart(edited)
            _warn_of_restarted_averages(average, as_stored, edited)
        elif self.is_fit:
            path = self.trainer.ckpt_path
            warn(f"{path} holds no average, so it starts from the loaded weights.")
            average.reset(step, from_loaded_teacher=True)
        elif not run.ema.validation:
            # Leave the average alone. The evaluation does not use it, and it may be stored nowhere.
            pass
        elif MODEL_IS_AVERAGE in self.stored:
            # A weights-only checkpoint of ours, whose "state_dict" is the average.
            run.take_model_as_average(step)
        else:
            average.reset(step, from_loaded_teacher=True)

    def _load_posthoc(
        self, key: str, run: Run, as_stored: set[str], edited: Collection[str]
    ) -> None:
        """Collective. Load one run's post-hoc averages. The arguments are as in `_load_average`.

        If the checkpoint has none, they start again for `fit`, and an evaluation leaves them alone.
        """
        posthoc = run.posthoc
        path = self.trainer.ckpt_path
        is_saved = self.has_entry(key)
        if posthoc and is_saved:
            posthoc.checkpoint_path = path
            self.load_our_posthoc(key, posthoc)
            _start_again_if_weights_changed(posthoc, as_stored, edited)
        elif posthoc and self.is_fit:
            step = self.stored.get("global_step", 0)
            posthoc.start_again(f"{path} holds no post-hoc averages", step)
        elif is_saved and self.is_fit:
            warn_of_dropped_posthoc(path)

    def _load_foreign_average(self, average: Average, step: int) -> bool:
        """Collective. Load another library's average, and return whether the checkpoint has one."""

        def plan() -> Callable[[], None] | None:
            if self.is_from_weight_averaging:
                final = self.stored_final_weights()
                if not final:
                    return None
                return load_weights.plan_load(average, final, step)
            if MODEL_IS_AVERAGE in self.stored:
                return None  # a weights-only checkpoint of ours
            entries = foreign_entries(self.stored, self.module)
            return load_weights.plan_load_if_marked(average, entries, step)

        load = self.ranks.together(plan, LOADING)
        if load is None:
            return False
        load()
        return True

    def _write_edits_again(self, edited: Mapping[str, Tensor]) -> None:
        """Write the edited weights over all that was loaded after the hook.

        If the hook has edited a teacher, the edited values become the average.
        """
        if not edited:
            return
        scan = Scan(self.module)
        write_into(scan, edited)
        # Raise the tensors' version counters, by which an average notices that its teacher was
        # filled in place.
        version_counters.count_write(scan.by_name[name].tensor for name in edited)


def _restarted_names(average: Average, as_stored: set[str], edited: Collection[str]) -> list[str]:
    """Return the tensors whose averages start again, because they were edited or not loaded."""
    restarted = []
    for entry in average.entries_whose_average_is_live():
        if entry.name in edited or as_stored.isdisjoint(entry.names):
            restarted.append(entry.name)
    return restarted


def _warn_of_restarted_averages(
    average: Average, as_stored: set[str], edited: Collection[str]
) -> None:
    """Warn of the tensors that `_restarted_names` finds."""
    restarted = _restarted_names(average, as_stored, edited)
    if restarted:
        warn(
            f"The checkpoint lacks {listing(restarted)}, or a hook has dropped or changed them. "
            "Their averages start anew from the weights that the module has now."
        )


def _start_again_if_weights_changed(
    posthoc: TrainerPostHoc, as_stored: set[str], edited: Collection[str]
) -> None:
    """Reset all of `posthoc` if a tracked tensor was edited or not loaded.

    One tensor cannot start again by itself, because the snapshots have its old values.
    """
    average = next(iter(posthoc.averages.values()))
    dropped = _restarted_names(average, as_stored, edited=())
    changed = {*dropped, *(posthoc.tracked_names & set(edited))}
    if changed:
        posthoc.start_again(
            f"The checkpoint lacks {listing(sorted(changed))}, or a hook has dropped or "
            "changed them"
        )


def _end_run(run: Run, pl_module: LightningModule, final: Mapping[str, Tensor]) -> None:
    """End the run, with the values of `final` in place of the average's.

    The optimizers are looked up only in this call, because `fit` makes them after the load.
    """
    run.write_final(optimizers_of(pl_module), final)


def _entries_named(scan: Scan, names: set[str]) -> list[Entry]:
    """Return the entries that have at least one of their tied names in `names`."""
    return [entry for entry in scan.entries if not names.isdisjoint(entry.names)]
