"""`posthoc=`: a `PostHocEMA` that a trainer steps, and whose settings the trainer completes.

[Note: the folder of a trainer's snapshots]
A run keeps all of its snapshots in one folder, so that the command finds them. The run's *own*
folder is `directory`, or by default `snapshots` in the trainer's folder. But a resumed run often
has another folder than the run that saved the checkpoint: Lightning's loggers make a new
`version_N` for each start. So with no `directory`, two things happen:

1. A load looks for the checkpoint's snapshots: in the own folder, then near the checkpoint, and
   then in the folder that the checkpoint has recorded.
2. If they are elsewhere, training begins by giving the own folder hard links to them. The earlier
   run's folder is then never written. Where links are impossible, as in an object store, the run
   goes on in the earlier run's folder, since a copy could take hours.
"""

import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from .._base import arguments
from .._base.arguments import StrPath
from .._base.locations import Location, Url
from .._base.messages import listing
from .._core.average.average import Average
from .._core.average.holder import average_of
from .._core.hooks.optimizers import unwrap_optimizer
from .._core.hooks.trainer_steps import TrainerSteps
from .._core.model.optimizer_modes import has_modes
from .._process.report import log
from .._storage import filesystem
from ..config import parse_posthoc
from ..ema import EMA
from ..errors import EMAError, warn
from ..posthoc import PostHocEMA
from ..posthoc.history import History, snapshot_size
from ..posthoc.posthoc_ema import RECORD, check_keywords
from . import _rehearsal

# The name of the default folder, inside the trainer's own.
SNAPSHOTS_FOLDER = "snapshots"
# The default `snapshot_every` cuts the trainer's planned steps into this many parts.
_SNAPSHOTS_IN_A_RUN = 32


def checked_options(config: object) -> dict[str, Any] | None:
    """Return the keywords that a trainer's `posthoc=` gives, or None if it is turned off."""
    options = parse_posthoc(config)
    if options is not None:
        check_keywords(options)
    return options


def warn_of_dropped_posthoc(checkpoint_path: object) -> None:
    """Warn that a resume with no `posthoc=` leaves the checkpoint's post-hoc averages behind."""
    warn(
        f"{checkpoint_path} has post-hoc averages, but this run has no posthoc=, so they end "
        "there. To search the whole run later, resume with posthoc= as before."
    )


class TrainerPostHoc(PostHocEMA):
    """The `PostHocEMA` of a trainer, which users know as `trainer.posthoc` or `callback.posthoc`.

    It has the methods of a `TrainerSteps` too, for a trainer to step it in the same way.

    Args:
        model: The trainer's model, after it is sharded.
        options: The result of `checked_options`.
        default_directory: The folder for the snapshots, if `options` name none.

    Attributes:
        check_before_choosing: Raises if the trainer could not save an average that is chosen now.
            `Run.set_posthoc` sets it.
        checkpoint_path: The trainer's checkpoint that is about to be loaded. The trainer sets it.
    """

    def __init__(
        self, model: nn.Module, options: Mapping[str, Any], default_directory: StrPath
    ) -> None:
        # Only `begin_training` learns the length of the run, and replaces this `snapshot_every`.
        defaults = {"directory": default_directory, "snapshot_every": 1}
        super().__init__(model, **{**defaults, **options})
        self._given_keywords = set(options)
        self._own_directory = self._history.directory
        self._trainer_steps: list[TrainerSteps] = []  # one for each average, during a training
        self.check_before_choosing: Callable[[], None] = lambda: None
        self.checkpoint_path: StrPath | None = None
        self._training_has_begun = False  # set from `begin_training` to `end_training`

    @property
    def averages(self) -> Mapping[str, Average]:
        """The averages that are kept, by their labels in the state."""
        return self._averages

    @property
    def tracked_names(self) -> Set[str]:
        """The names of the tensors that the averages track."""
        return self._first.tensors.keys()

    def is_for(self, model: nn.Module) -> bool:
        return self._first.is_for(model)

    def ignore_teacher_of(self, ema: EMA) -> None:
        """Never track the tensors of the model that `ema` writes as its teacher."""
        for average in self._averages.values():
            average.ignore_teacher_of(average_of(ema))

    # Training

    def begin_training(
        self, optimizers: Sequence[object], steps_in_all: int | None, steps_done: int
    ) -> None:
        """Collective. Try the snapshots' folder, log their size, and attach the averages.

        Args:
            optimizers: The trainer's optimizers.
            steps_in_all: The number of steps that the training will have, or None if unknown.
            steps_done: How many of those steps came before a resume.
        """
        if "snapshot_every" not in self._given_keywords:
            self._snapshot_every = _default_interval(steps_in_all)
        self._start_again_if_layers_have_changed()
        with _rehearsal.rehearsing("its snapshots", self._group) as ranks:
            _rehearsal.try_reading(ranks, next(iter(self.emas.values())))
            if ranks.on_rank_zero(self._link_into_own_directory, "link the earlier snapshots"):
                self._history.directory = self._own_directory
            else:
                warn(
                    f"The earlier snapshots cannot be linked into {self._own_directory}, so this "
                    f"run goes on in {self.directory}. To give it a folder of its own, copy that "
                    'whole folder, and resume with the copy as posthoc={"directory": ...}.'
                )
            _rehearsal.try_folder(ranks, self.directory)
            if ranks.rank == 0:
                steps_left = None if steps_in_all is None else max(steps_in_all - steps_done, 0)
                # Python hides the level INFO by default, and users must see this line.
                log.warning(self._describe_disk_use(steps_left))
        self._trainer_steps = [TrainerSteps(each, optimizers) for each in self._averages.values()]
        self._training_has_begun = True

    def _link_into_own_directory(self) -> bool:
        """Link the snapshots into the run's own folder, and return whether that has worked."""
        own = self._own_directory
        if self.directory == own or not self._history.names:
            return True
        if not isinstance(own, Path) or not isinstance(self.directory, Path):
            return False
        try:
            self._history.link_into(own)
        except OSError:  # the two are on different file systems, or theirs has no hard links
            return False
        return True

    def _start_again_if_layers_have_changed(self) -> None:
        """Reset the averages if a tensor was removed or resized since an earlier training."""
        try:
            self._first.scan()
        except EMAError:
            self.start_again("Averaged tensors were removed or resized after training")

    def start_again(self, reason: str, step: int | None = None) -> None:
        """Reset the averages, with a warning that begins with `reason`."""
        self.reset(step)
        warn(
            f"{reason}, so the post-hoc averages start from the model's present weights. A search "
            f"will cover only the steps after step {self.step}."
        )

    def _describe_disk_use(self, steps_left: int | None) -> str:
        """Return the log's line on the snapshots to come. None stands for an unknown length."""
        every = self._snapshot_every
        size = snapshot_size(self._averages.values(), self._snapshot_dtype)
        frozen_bytes = 0 if self._history.frozen_folder else size.frozen

        text = f"Post-hoc snapshots go to {self.directory}, with snapshot_every={every}. "
        text += f"Each takes {_as_size(size.each)}"
        if frozen_bytes:
            text += f", and the frozen parameters take {_as_size(frozen_bytes)} once"
        text += "."
        if steps_left is not None:
            # There is a snapshot at each multiple of `every` at which something has been averaged.
            # The last step has one too, so its quotient is rounded up.
            first_step = max(self.step, self._first.origin)
            last_step = self.step + steps_left
            count = 0
            if last_step > first_step:
                count = math.ceil(last_step / every) - first_step // every
            total_bytes = count * size.each + frozen_bytes if count else 0
            text += f" The planned steps will write {count}, with {_as_size(total_bytes)} in all."
        if isinstance(self.directory, Path):
            text += f" The disk has {_as_size(shutil.disk_usage(self.directory).free)} free."
        return text

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step the averages if the batch had a step. Collective if a snapshot is due.

        `otherwise` returns whether the batch had a step, for when no torch optimizer holds the
        tracked weights.
        """
        step_before = self.step
        for steps in self._trainer_steps:
            steps.end_batch(otherwise)
        self._snapshot_if_due(step_before)

    def set_optimizers(self, optimizers: Sequence[object]) -> None:
        """Replace the attached optimizers with those that the trainer has now."""
        for steps in self._trainer_steps:
            steps.set_optimizers(optimizers)

    def remove(self) -> None:
        """Detach the averages from the trainer."""
        attachment = self._first.attachment
        if attachment:
            # The evaluations of a search may call a schedule-free optimizer's `eval()`. Keep no
            # other optimizer, so that the user can free its state before the search.
            self._first.remember_optimizers(
                [each for each in attachment.optimizers if has_modes(unwrap_optimizer(each))]
            )
        while self._trainer_steps:
            self._trainer_steps.pop().remove()

    def end_training(self) -> None:
        """Collective. Write a snapshot of the step at which the run has ended, unless just written.

        `fsdp-ema posthoc` makes its average for the step of the snapshot that was written last. So
        a run that has gone back to its best checkpoint writes that step's snapshot again.
        """
        has_trained = self._training_has_begun
        self._training_has_begun = False
        if not has_trained or self._history.has_just_written(self.step):
            return
        self._history.forget_after(self.step - 1)
        try:
            self._write_snapshot()
        except EMAError as error:
            # Only warn: after an exception, the script would not reach its search and its saves.
            warn(f"The last step has no snapshot, which only the command would need. {error}")

    # After training

    def _refuse_if_not_ready_to_mix(self) -> None:
        """Raise if the trainer could not save a chosen average, or nothing was trained."""
        self.check_before_choosing()
        if self.step == 0:
            raise ValueError(
                "These post-hoc averages have seen no step. Train first, or load a full checkpoint "
                "of a run with posthoc=. A checkpoint with only the weights has no such averages."
            )

    # State. See [Note: the folder of a trainer's snapshots].

    def state_with(self, stored_form_of: Callable[[Average], object]) -> dict[str, Any]:
        """Return the entries of `state_dict()`, with each average as the caller stores it."""
        states = {label: stored_form_of(average) for label, average in self._averages.items()}
        return {**states, RECORD: self._record()}

    def plan_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Check a state, and return the call that loads it. What it lacks starts from the model."""
        return self._plan_state(state, reset_missing=True)

    def _record(self) -> str:
        # `format` leaves the password out of a URL.
        return json.dumps(json.loads(super()._record()) | {"directory": format(self.directory)})

    def _parse_record(self, text: str) -> History:
        saved = super()._parse_record(text)
        directory = self._own_directory
        missing = _missing_in(directory, saved.names)
        for other in self._other_places(recorded=json.loads(text).get("directory")):
            if not missing:
                break
            missing_there = _missing_in(other, saved.names)
            if len(missing_there) < len(missing):
                directory, missing = other, missing_there
        if missing:
            # Warn now. The search would warn too, but only when the run is over.
            warn(
                f"The checkpoint's snapshots {listing(missing, 3)} are not in {directory}, so a "
                "search will fit less well. If they were moved, give their folder as "
                'posthoc={"directory": ...}.'
            )
        return History(directory, saved.names, saved.frozen_folder)

    def _other_places(self, recorded: str | None) -> list[Location]:
        """Return where a checkpoint's snapshots may be, if the run's own folder lacks them."""
        if "directory" in self._given_keywords:
            return []
        places = []
        # There may be no `checkpoint_path`, or a URL that we cannot use, such as a signed link.
        with suppress(ValueError):
            # The path is `output/checkpoint-N`, or Lightning's `version_N/checkpoints/last.ckpt`.
            around = arguments.path("the checkpoint", self.checkpoint_path).absolute().parent
            places += [folder / self._own_directory.name for folder in (around, around.parent)]
        if recorded:
            places.append(arguments.path("the checkpoint's folder of snapshots", recorded))
        # The run may go on writing there, so leave out any kind of store that it does not use.
        return [place for place in places if _scheme_of(place) == _scheme_of(self._own_directory)]


def _missing_in(directory: Location, names: list[str]) -> list[str]:
    """Return the `names` that `directory` lacks. A folder that cannot be read lacks all."""
    try:
        present = filesystem.children(directory)
    except OSError:
        return names
    return [name for name in names if name not in present]


def _default_interval(steps_in_all: int | None) -> int:
    """Return the `snapshot_every` for a training of this length. Raise if that is unknown."""
    if steps_in_all is None:
        raise ValueError(
            "The trainer does not know how many steps it will take, so posthoc needs "
            f"'snapshot_every'. Give about 1/{_SNAPSHOTS_IN_A_RUN} of the steps that you expect."
        )
    return max(steps_in_all // _SNAPSHOTS_IN_A_RUN, 1)


def _scheme_of(location: Location) -> str | None:
    return location.scheme if isinstance(location, Url) else None


def _as_size(nbytes: int) -> str:
    """Return a count of bytes as text, such as "21.0GB"."""
    return str(tqdm.format_sizeof(nbytes, "B"))
