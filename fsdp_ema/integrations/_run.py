"""`Run`: the rule for which weights a trainer's model holds, evaluates and saves.

The Lightning callback and the transformers trainer both follow this rule.

[Note: when training ends]
A *run* is one average under a trainer, through any number of trainings and evaluations. The *live*
weights are the weights that the optimizer steps. The *final* weights are the weights that a trainer
evaluates and saves as the model. The *ending* is the moment at which the average is written into
the model. From then on the live weights are *waiting*: they are kept on the host.

- While training runs, and after an exception has stopped it, the model holds the live weights. The
  final weights are the average, which is swapped in for each evaluation or save.
- After the ending, the final weights are the model as it stands, whatever the user does to it.
- More training puts the waiting weights back, unless an averaged parameter has changed on any rank
  since the ending. In that case training starts from the model as it stands. The choice is made for
  the whole model, because a choice for each tensor would give a mix of two models.
- A trainer may prepare for more training and then never train, as with a mistyped checkpoint path.
  So `prepare_to_train` records how to return to the ending. `commit_to_training` discards that
  record, and `stop` uses the record if it is still there.
- While the user has applied another average of the model, as a post-hoc search does with each
  candidate, that average is the final weights.

If `ema.validation` is False, the model always holds the live weights, and they are also final.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from .._base.messages import listing
from .._core.average import loading
from .._core.average.holder import average_of
from .._core.average.step_rule import Position
from .._core.hooks.optimizers import with_proxies
from .._core.model import swap
from .._core.model.scan import Entry, Scan
from ..ema import EMA
from ..errors import EMAError, warn
from ._posthoc import TrainerPostHoc
from ._waiting_weights import WaitingWeights, host_copies, write_into

# A collective on the trainer's own process group. It takes this rank's flag, and returns whether
# the flag is set on any rank.
OnAnyRank = Callable[[bool], bool]


class RunStatus(Enum):
    """The point that a run has reached. See [Note: when training ends]."""

    # Training is being prepared or is under way. The model holds the live weights.
    TRAINING = auto()
    # No more steps will come, as after an exception. The model still holds the live weights.
    STOPPED = auto()
    # The final weights are the model as it stands. Any separate live weights wait on the host.
    ENDED = auto()


class _Preparation(NamedTuple):
    """The way back to an ending, which is kept while more training is being prepared.

    Attributes:
        undo: The call that ends the run again.
        revision: The average's revision when this record was made. If the revision has changed
            since, a checkpoint has been loaded.
    """

    undo: Callable[[], None]
    revision: int


class Run:
    """One average under a trainer, through any number of trainings and evaluations.

    Attributes:
        ema: The average.
        status: Whether training is under way, was stopped or has ended.
        posthoc: The post-hoc averages of the same model, or None if there are none.
    """

    def __init__(self, ema: EMA, status: RunStatus = RunStatus.TRAINING) -> None:
        self.ema = ema
        self.status = status
        self.posthoc: TrainerPostHoc | None = None
        self._average = average_of(ema)
        self._waiting: WaitingWeights | None = None  # set only after an ending
        self._preparation: _Preparation | None = None

    @property
    def has_ended(self) -> bool:
        return self.status is RunStatus.ENDED

    @property
    def has_separate_live_weights(self) -> bool:
        """Return whether the live weights and the final weights are two different sets."""
        if self.has_ended:
            return self._waiting is not None
        return bool(self.ema.validation)

    @property
    def decides_final_weights(self) -> bool:
        """Return whether the trainer evaluates and saves this run's average.

        A Lightning module may have several runs, one for each callback.
        """
        # If `ema.validation` is turned off after the ending, the model still holds the average.
        return bool(self.ema.validation) or self.has_separate_live_weights

    @property
    def another_average_is_applied(self) -> bool:
        """Return whether the user has put another average of the same model into the model."""
        applied = self._average.applied_average
        if applied is None or applied is self._average:
            return False
        return applied.is_for(self._average.model_parts)

    def is_for(self, model: nn.Module) -> bool:
        return self._average.is_for(model)

    def set_posthoc(self, posthoc: TrainerPostHoc) -> None:
        """Make `posthoc` the post-hoc averages of this run's model."""
        self.posthoc = posthoc
        posthoc.ignore_teacher_of(self.ema)
        posthoc.check_before_choosing = self._refuse_a_choice_after_a_stop

    def _refuse_a_choice_after_a_stop(self) -> None:
        """Raise if the trainer would save this run's average in place of a post-hoc average."""
        if self.status is RunStatus.STOPPED and self.has_separate_live_weights:
            raise EMAError(
                "Training has stopped but not ended, so the trainer would still save its own "
                "average, whatever you copy into the model. After an exception, first call "
                "restore_live_weights(), on the transformers trainer or the Lightning callback. In "
                "place of Lightning's on_train_end, use on_fit_end."
            )

    def can_be_saved(self, on_any_rank: OnAnyRank) -> bool:
        """Collective. Return whether a checkpoint can include the average, and warn if not."""
        if not self.has_ended:
            return True
        any_rank_has_changed_layers = on_any_rank(not self._average_fits_the_model())
        if not any_rank_has_changed_layers:
            return True
        warn(
            "Averaged tensors were removed, merged or resized after training, so this checkpoint "
            "has only the model as it stands, and neither the average nor the live weights."
        )
        return False

    def refuse_if_rebuilt_after_a_stop(self) -> None:
        """Raise if the model's layers have changed since a stop, as by a merge after Ctrl-C."""
        needs_a_swap = self.status is RunStatus.STOPPED and self.has_separate_live_weights
        if needs_a_swap and not self._average_fits_the_model():
            raise EMAError(
                "Layers were merged, removed or resized while the model held the live weights, as "
                "after an interrupt, so the average no longer fits it. To get the average, load "
                "the last checkpoint into a new model and change that. Another time, call "
                "ema.copy_to(model) before the change, and save the model by itself."
            )

    def _average_fits_the_model(self) -> bool:
        """Return whether the model still has each averaged tensor, in the shape that it had."""
        try:
            self._average.scan()
        except EMAError:
            return False
        return True

    # From one status to the next

    def prepare_to_train(self, on_any_rank: OnAnyRank) -> None:
        """Collective. Put the weights that training is to start from into the model.

        If the trainer never reaches `commit_to_training`, `stop` undoes this.
        """
        if self.has_ended:
            self._leave_the_ending(on_any_rank)
        self.status = RunStatus.TRAINING

    def _leave_the_ending(self, on_any_rank: OnAnyRank) -> None:
        """Collective. Put the waiting weights back or discard them, and record the way back."""
        swap.refuse_if_applied(self._average.model_parts, "begin to train")
        waiting = self._waiting
        model_has_changed = self._model_has_changed_on_any_rank(on_any_rank)
        if waiting and not model_has_changed:
            undo = self._put_back_for_training(waiting)
        else:
            undo = partial(self._end_with_model_as_it_stands, waiting)
        self.give_up_waiting_weights()
        if not self._average_fits_the_model():
            dropped_names = self.ema.reset_changed()
            warn(
                f"{listing(dropped_names)} were removed or resized after training, "
                "so their averages are given up. A new tensor's average starts as a copy."
            )
        self._preparation = _Preparation(undo, self._average.revision)

    def _put_back_for_training(self, waiting: WaitingWeights) -> Callable[[], None]:
        """Put the waiting weights back into the model. Return the call that undoes this."""
        parts = self._average.model_parts
        final = waiting.put_back()
        # Keep a copy of the live weights too. Before the undo, a checkpoint load may overwrite
        # some of them in the model and then fail.
        scan = Scan(parts)
        entries = {scan.by_name[name] for name in final}
        live = host_copies(list(entries))

        def undo() -> None:
            write_into(Scan(parts), live)
            self.write_final(waiting.optimizers, final)

        return undo

    def _model_has_changed_on_any_rank(self, on_any_rank: OnAnyRank) -> bool:
        """Collective. Return whether any rank's model has changed since the ending.

        A rank with no waiting weights takes part too. It may be the only rank on which the user has
        called `restore_live_weights`, and then the other ranks are waiting in this collective.
        """
        has_changed_here = self._waiting is not None and self._waiting.model_has_changed()
        return on_any_rank(has_changed_here)

    def _end_with_model_as_it_stands(self, waiting: WaitingWeights | None) -> None:
        self._waiting = waiting
        self.status = RunStatus.ENDED

    def call_if_training_never_starts(self, end: Callable[[], None]) -> None:
        """Have `end` called if the trainer leaves before `commit_to_training`."""
        self._preparation = _Preparation(end, self._average.revision)

    def commit_to_training(self) -> None:
        """Discard the way back to the earlier ending, because the first step is about to come."""
        self._preparation = None

    def undo_preparation(self, also_after_a_load: bool = False) -> None:
        """Go back to the earlier ending, if training has not started since.

        Args:
            also_after_a_load: Go back even if the average has been loaded from a checkpoint since
                the preparation. By default the loaded state stays.
        """
        preparation = self._preparation
        self._preparation = None
        if preparation is None:
            return
        was_loaded = preparation.revision != self._average.revision
        if was_loaded and not also_after_a_load:
            return
        # The undo fails if the model's layers have changed meanwhile, and the run then counts as
        # stopped. An error from here would hide the error that the trainer may be raising.
        with suppress(EMAError):
            preparation.undo()

    def stop(self) -> None:
        """Note that no more steps will come. If training never started, undo its preparation."""
        self.undo_preparation()
        if self.status is RunStatus.TRAINING:
            self.status = RunStatus.STOPPED

    def end_training(self, optimizers: Sequence[object]) -> None:
        """Write the average into the model, at the end of a training that raised no exception."""
        self.stop()
        if self.has_ended:
            # Either there was nothing left to train, so `stop` has returned to an ending, or a
            # user's hook has called `restore_live_weights`.
            return
        try:
            self.write_final(optimizers)
        except EMAError as error:
            # Only warn: after an exception, the script would not reach its saves.
            warn(f"Training has ended, but the model still holds the live weights. {error}")
            return
        counters = self._average.counters
        has_stepped_since_reset = counters.step != counters.reset_step
        if self._waiting and has_stepped_since_reset:
            self._average.warn_if_mostly_the_start()

    def write_final(
        self, optimizers: Sequence[object], final: Mapping[str, Tensor] | None = None
    ) -> None:
        """End the run: move the live weights from the model to the host, and write the average.

        If `ema.validation` is False, the run ends and the model keeps the live weights.

        Args:
            optimizers: The optimizers that have trained the live weights.
            final: Values to write into the model in place of the average's, by name.
        """
        self.give_up_waiting_weights()
        # If the user has left a swap open, there is nothing to write. The model holds the average
        # already, and the swap has the backup of the live weights.
        if self.ema.validation and not self._average.is_applied:
            values = self._averaged_values()
            if final:
                values.update(final)
            optimizers = list(with_proxies(optimizers))
            self._waiting = WaitingWeights(self._average.model_parts, values, optimizers)
        self.status = RunStatus.ENDED
        if self._waiting:
            self._waiting.remember_model()

    def _averaged_values(self) -> dict[str, Tensor]:
        """Return the values that turn the live model into the averaged model, by name."""
        scan = self._average.scan_live("write the average into the model")
        values = self._average.model_values(scan)
        # The live values of the tensors that only the post-hoc averages track must wait too, or
        # `copy_to(model)` with a chosen average would destroy them.
        tracked_names = set(self._average.tensors)
        if self.posthoc:
            tracked_names.update(self.posthoc.tracked_names)
        averaged = {}
        for entry in scan.entries:
            value = values[entry.name]
            # An untracked tensor has a value of its own if a post-hoc search has refitted it to
            # the average, as it may with a normalization statistic.
            if entry.name in tracked_names or value is not entry.tensor:
                averaged[entry.name] = value
        return averaged

    def give_up_waiting_weights(self) -> None:
        """Discard any waiting weights, and leave the model as it stands."""
        if self._waiting:
            self._waiting.give_up()
        self._waiting = None

    def restore_live_weights(self) -> None:
        """Put the live weights back into the model, and make them the final weights."""
        if self.status is RunStatus.TRAINING:
            raise EMAError(
                "restore_live_weights() is for after training. While it runs, the model holds the "
                "live weights outside evaluations and saves."
            )
        swap.refuse_if_applied(self._average.model_parts, "restore the live weights")
        if self._waiting:
            self._waiting.put_back()
        self._waiting = None
        self.status = RunStatus.ENDED

    def obstacle_to_live_weights(self) -> str | None:
        """Return the reason why the waiting weights cannot go into the model, or None."""
        if self._waiting:
            return self._waiting.obstacle()
        return None

    def take_model_as_average(self, step: int) -> None:
        """Make the model's present weights the average, with the count `step`.

        This follows the load of a checkpoint that has only the model. Such a model counts as both
        the live weights and the average.
        """

        def model_weights(
            scan: Scan, wanted: Sequence[Entry], is_pipeline: bool
        ) -> loading.FoundWeights:
            tensors = {entry.name: entry.tensor for entry in wanted}
            return loading.FoundWeights(tensors, Position(step))

        if self._average.has_teacher:
            # A teacher that the checkpoint has filled is the average, and must keep its weights.
            self._average.reset(step, from_loaded_teacher=True)
            return
        try:
            load = loading.plan_weights(self._average, model_weights)
            load()
        except (ValueError, EMAError):
            # The load is refused if no window of the schedule has begun by `step`, or if the
            # weights are not finite because the run had diverged.
            self._average.reset(step)

    # Blocks in which the model holds one set of weights. They can be nested in any order.

    def showing_final(self) -> AbstractContextManager[None]:
        """Return a block in which the model holds the weights to evaluate and save."""
        if self.another_average_is_applied:
            return nullcontext()
        if self._waiting:
            return self._waiting.model_holding(live=False)
        self.refuse_if_rebuilt_after_a_stop()
        if self.has_separate_live_weights:
            return self._keeping_swap(is_open=True)
        return nullcontext()

    @contextmanager
    def showing_live(self) -> Iterator[None]:
        """Let the model hold the live weights inside the block."""
        waiting = self._waiting
        with self._keeping_swap(is_open=False):
            if waiting:
                with waiting.model_holding(live=True):
                    yield
            else:
                yield

    @contextmanager
    def showing_weights_to_resume_from(self, on_any_rank: OnAnyRank) -> Iterator[None]:
        """Collective. Let the model hold the weights that more training would start from.

        These are the live weights, or the model as it stands if it has changed since the ending.
        """
        with self._keeping_swap(is_open=False):
            if self.has_ended and self._model_has_changed_on_any_rank(on_any_rank):
                yield
            else:
                with self.showing_live():
                    yield

    @contextmanager
    def _keeping_swap(self, is_open: bool) -> Iterator[None]:
        """Keep the swap of `apply_shadow()` open or closed inside the block, as `is_open` says."""
        was_applied = self._average.is_applied
        if is_open != was_applied:
            self._set_applied(is_open)
        # Check that the switch has worked: `restore()` does not end a swap that the user has opened
        # as `with ema.apply_to_model()`.
        has_switched = self._average.is_applied != was_applied
        try:
            yield
        finally:
            if has_switched:
                self._set_applied(was_applied)

    def _set_applied(self, applied: bool) -> None:
        if applied:
            self.ema.apply_shadow()
        else:
            self.ema.restore()

    def warn_if_final_is_mostly_the_start(self) -> None:
        """Warn, as an export does, if the final weights are an average that has barely moved."""
        if self.another_average_is_applied:
            return
        if not self.has_separate_live_weights or not self._average.is_mostly_the_start():
            return
        if self._waiting and self._waiting.model_has_changed():
            return  # the final weights are no longer the average
        self._average.warn_if_mostly_the_start()


def tracked_by_any(runs: Iterable[Run]) -> set[str]:
    """Return the names of the model's tensors that at least one of the runs averages."""
    names: set[str] = set()
    for run in runs:
        names.update(average_of(run.ema).tensors)
    return names
