"""`Run`: which weights a trainer's model holds, evaluates and saves. All trainers share this rule.

[Note: when training ends]
The *live* weights are those that the optimizer steps. The *final* weights are those that a trainer
evaluates and saves as the model.

- While training runs, and after an exception has stopped it, the model holds the live weights. The
  final weights are the average, which is swapped in for each evaluation or save.
- When training ends, the average is written into the model, and the live weights wait on the host.
  From then on the final weights are the model as it stands, whatever the user does to it.
- More training takes the live weights up again, unless an averaged parameter has changed on any
  rank. That verdict is for the whole model: one for each tensor would make a mix of two models.

If `ema.validation` is False, the model always holds the live weights, and they are also final.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._base.messages import listing
from .._core.average import loading
from .._core.average.holder import average_of
from .._core.average.step_rule import Position
from .._core.hooks.optimizers import with_proxies
from .._core.model import swap
from .._core.model.scan import Entry, Scan
from ..ema import EMA
from ..errors import EMAError, warn
from ._waiting_weights import WaitingWeights, host_copies, write_into

# Collective, on the trainer's own process group: whether a flag is set on any rank.
OnAnyRank = Callable[[bool], bool]


class Stage(Enum):
    """Where a run is. See [Note: when training ends]."""

    TRAINING = auto()
    STOPPED = auto()  # no more steps come, and the model holds the live weights
    ENDED = auto()


class _Preparation(NamedTuple):
    """How to go back to an ending, while more training is being prepared."""

    undo: Callable[[], None]
    revision: int  # of the average. Another one means that a checkpoint has been loaded.


class Run:
    """One average under a trainer, from its first training on.

    Attributes:
        ema: The average.
        stage: Whether training is under way, was stopped or has ended.
    """

    def __init__(self, ema: EMA, stage: Stage = Stage.TRAINING) -> None:
        self.ema, self.stage = ema, stage
        self._average = average_of(ema)
        self._waiting: WaitingWeights | None = None
        self._preparation: _Preparation | None = None

    @property
    def has_ended(self) -> bool:
        return self.stage is Stage.ENDED

    @property
    def has_two_sets(self) -> bool:
        """Whether the run keeps live weights apart from the final ones."""
        return self._waiting is not None if self.has_ended else bool(self.ema.validation)

    @property
    def decides_final_weights(self) -> bool:
        """Whether, of a model's runs, this is the one whose average the trainer hands out."""
        return bool(self.ema.validation) or self.has_two_sets

    def is_for(self, model: Any) -> bool:
        return self._average.is_for(model)

    def can_be_saved(self, on_any_rank: OnAnyRank) -> bool:
        """Collective. Tell whether a checkpoint can have the average, and warn if not."""
        if not self.has_ended or not on_any_rank(not self._fits_the_model()):
            return True
        warn(
            "Averaged tensors were removed, merged or resized after training, so this checkpoint "
            "has only the model as it stands, and neither the average nor the live weights."
        )
        return False

    def refuse_if_rebuilt_after_a_stop(self) -> None:
        """Raise if the model's layers have changed since a stop, as by a merge after Ctrl-C."""
        if self.stage is Stage.STOPPED and self.has_two_sets and not self._fits_the_model():
            raise EMAError(
                "Layers were merged, removed or resized while the model held the live weights, as "
                "after an interrupt, so the average no longer fits it. To get the average, load "
                "the last checkpoint into a new model and change that. Another time, call "
                "ema.copy_to(model) before the change, and save the model by itself."
            )

    def _fits_the_model(self) -> bool:
        """Tell whether the model still has each averaged tensor, in the shape that it had."""
        try:
            self._average.scan()
        except EMAError:
            return False
        return True

    # From one stage to the next

    def prepare_to_train(self, on_any_rank: OnAnyRank) -> None:
        """Collective. Let the model hold the weights that training is to start from.

        If it never gets as far as `commit_to_training`, as with a mistyped path, this is undone.
        """
        if self.has_ended:
            swap.refuse_if_applied(self._average.model_parts, "begin to train")
            waiting = self._waiting
            if not self._has_changed(on_any_rank) and waiting:
                undo = self._take_up(waiting)
            else:
                undo = partial(self._end_as_it_stands, waiting)
            self.give_up_waiting_weights()
            if not self._fits_the_model():
                warn(
                    f"{listing(self.ema.reset_changed())} were removed or resized after training, "
                    "so their averages are given up. A new tensor's average starts as a copy."
                )
            self._preparation = _Preparation(undo, self._average.revision)
        self.stage = Stage.TRAINING

    def _take_up(self, waiting: WaitingWeights) -> Callable[[], None]:
        """Put the waiting weights back into the model. Return the call that undoes this."""
        parts = self._average.model_parts
        final = waiting.put_back()
        scan = Scan(parts)
        # A load that fails half-way may have overwritten some of the live weights by then.
        live = host_copies(list({scan.by_name[name] for name in final}))

        def undo() -> None:
            write_into(Scan(parts), live)
            self.write_final(waiting.optimizers, final)

        return undo

    def _has_changed(self, on_any_rank: OnAnyRank) -> bool:
        """Collective. Tell whether any rank's model has changed since training ended.

        A rank with no waiting weights takes part too, since it alone may have restored its own.
        """
        return on_any_rank(self._waiting is not None and self._waiting.model_has_changed())

    def _end_as_it_stands(self, waiting: WaitingWeights | None) -> None:
        self._waiting, self.stage = waiting, Stage.ENDED

    def unless_it_trains(self, end: Callable[[], None]) -> None:
        """Have `end` called if the trainer leaves before `commit_to_training`."""
        self._preparation = _Preparation(end, self._average.revision)

    def commit_to_training(self) -> None:
        """Let go of the earlier ending, since the model is about to move on from it."""
        self._preparation = None

    def undo_preparation(self, also_after_a_load: bool = False) -> None:
        """Go back to the earlier ending, if training has not started since."""
        preparation, self._preparation = self._preparation, None
        if preparation and (also_after_a_load or preparation.revision == self._average.revision):
            # If the model was rebuilt meanwhile, the run counts as stopped. An error from here
            # would hide the one that the trainer may be raising.
            with suppress(EMAError):
                preparation.undo()

    def stop(self) -> None:
        """Note that no more steps will come, if training was under way."""
        self.undo_preparation()
        if self.stage is Stage.TRAINING:
            self.stage = Stage.STOPPED

    def end_training(self, optimizers: Sequence[Any]) -> None:
        """Write the average into the model, as the last act of a training that went well."""
        self.stop()
        if self.has_ended:  # there was nothing left to train, or a hook has restored the weights
            return
        try:
            self.write_final(optimizers)
        except EMAError as error:
            # An error here would cost the script the saves that follow its training.
            warn(f"Training has ended, but the model still holds the live weights. {error}")
            return
        counters = self._average.counters
        if self._waiting and counters.step != counters.reset_step:
            self._average.warn_if_mostly_the_start()

    def write_final(
        self, optimizers: Sequence[Any], final: Mapping[str, Tensor] | None = None
    ) -> None:
        """End the run: the live weights, which the model holds now, make way for the average.

        The values in `final` go into the model in place of the average's.
        """
        self.give_up_waiting_weights()
        # If the user has left a swap open, the model holds the average, and that swap the backup.
        if self.ema.validation and not self._average.is_applied:
            values = self._averaged_values() | dict(final or {})
            optimizers = list(with_proxies(optimizers))
            self._waiting = WaitingWeights(self._average.model_parts, values, optimizers)
        self.stage = Stage.ENDED
        if self._waiting:
            self._waiting.remember_model()

    def _averaged_values(self) -> dict[str, Tensor]:
        scan = self._average.scan_live("write the average into the model")
        values = self._average.model_values(scan)
        averaged = {}
        for entry in scan.entries:
            # A search may have refitted a statistic that is not tracked.
            if entry.name in self._average.tensors or values[entry.name] is not entry.tensor:
                averaged[entry.name] = values[entry.name]
        return averaged

    def give_up_waiting_weights(self) -> None:
        if self._waiting:
            self._waiting.give_up()
        self._waiting = None

    def restore_live_weights(self) -> None:
        """Put the live weights back for good, and make them the final ones."""
        if self.stage is Stage.TRAINING:
            raise EMAError(
                "restore_live_weights() is for after training. While it runs, the model holds the "
                "live weights outside evaluations and saves."
            )
        swap.refuse_if_applied(self._average.model_parts, "restore the live weights")
        if self._waiting:
            self._waiting.put_back()
        self._waiting, self.stage = None, Stage.ENDED

    def obstacle_to_live_weights(self) -> str | None:
        return self._waiting.obstacle() if self._waiting else None

    def take_model_as_average(self, step: int) -> None:
        """Let a model that was stored alone count as both live and averaged, at `step`."""

        def own_weights(scan: Scan, wanted: Sequence[Entry], _: bool) -> loading.FoundWeights:
            tensors = {entry.name: entry.tensor for entry in wanted}
            return loading.FoundWeights(tensors, Position(step))

        if self._average.has_teacher:  # a loaded teacher is the average, and must stay as it is
            self._average.reset(step, from_loaded_teacher=True)
            return
        try:
            loading.plan_weights(self._average, own_weights)()
        except (ValueError, EMAError):  # no window has begun by `step`, or the run had diverged
            self._average.reset(step)

    # Showing one set of weights for a while. These blocks can be nested in any order.

    def showing_final(self) -> AbstractContextManager[None]:
        """Let the model hold the weights to evaluate and save."""
        if self._waiting:
            return self._waiting.model_holding(live=False)
        self.refuse_if_rebuilt_after_a_stop()
        return self._applying(True) if self.has_two_sets else nullcontext()

    @contextmanager
    def showing_live(self) -> Iterator[None]:
        """Let the model hold the live weights."""
        waiting = self._waiting
        with self._applying(False), waiting.model_holding(live=True) if waiting else nullcontext():
            yield

    @contextmanager
    def showing_start_of_training(self, on_any_rank: OnAnyRank) -> Iterator[None]:
        """Collective. Let the model hold the weights that more training would start from."""
        with self._applying(False):
            has_changed = self.has_ended and self._has_changed(on_any_rank)
            with nullcontext() if has_changed else self.showing_live():
                yield

    @contextmanager
    def _applying(self, wanted: bool) -> Iterator[None]:
        """Open or close the swap of `apply_shadow()` for the length of the block."""
        was_applied = self._average.is_applied
        if wanted != was_applied:
            self.ema.apply_shadow() if wanted else self.ema.restore()
        # `restore()` does not end a user's `with ema.apply_to_model()`.
        has_switched = self._average.is_applied != was_applied
        try:
            yield
        finally:
            if has_switched:
                self.ema.restore() if wanted else self.ema.apply_shadow()

    def warn_if_final_is_mostly_the_start(self) -> None:
        """Give the warning of an export, if the final weights are the average."""
        if not (self.has_two_sets and self._average.is_mostly_the_start()):
            return
        if not (self._waiting and self._waiting.model_has_changed()):
            self._average.warn_if_mostly_the_start()
