"""`StateHooks`: saving and loading an accelerator's averages with its state folders.

[Note: accelerate's state folders]
Each average is a root for `checkpoint.save` inside the state folder, under the average's name. A
sharded average is saved and loaded by all ranks together. If the model is not sharded, each rank
has the whole average. The main process then writes it alone, as it does the model, and each rank
reads it alone. So we make no rank wait for another, whichever of them call `save_state`.

accelerate writes a state file by file, and often loads one that a kill has cut short. The weights
would then go on with an older average, or with none. So a load refuses an unfinished state, which
it knows by one of two signs:

- The folder has our marker file, which is there for as long as `save_state(folder)` runs.
- The folder has no average, and lacks the file of random states that accelerate writes after our
  hook. This sign covers automatic naming, where accelerate must make the folder itself, so that it
  can have no marker.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator
from accelerate.utils import RNG_STATE_NAME
from torch import nn

from .. import checkpoint
from .._base.arguments import Group
from .._base.messages import listing
from .._comm import collective
from .._core.average.holder import average_of
from .._core.model import swap
from .._core.model.scan import unwrap
from ..checkpoint._format.reader import Reader
from ..ema import EMA
from ..errors import EMAError, warn
from . import _diffusers_states

# The average's key in our checkpoint, whatever the name of its folder.
KEY = "ema"
_MARKER = ".unfinished-state"
# The name of an attribute that we add to an accelerator, which holds its `StateHooks`.
_ATTRIBUTE = "_fsdp_ema_hooks"


def is_prepared(accelerator: Accelerator, model: nn.Module) -> bool:
    """Return whether the accelerator has prepared `model`, a part of it, or a model around it."""
    modules = set(model.modules())
    return any(not modules.isdisjoint(prepared.modules()) for prepared in accelerator._models)


class PreparedAverage(NamedTuple):
    """The result of one call of `prepare_ema`, with its bare model."""

    ema: EMA
    model: nn.Module
    is_sharded: bool

    @property
    def group(self) -> Group:
        """The ranks that save and load this average together."""
        return None if self.is_sharded else collective.THIS_RANK_ALONE


class StateHooks:
    """The averages of one accelerator. See [Note: accelerate's state folders]."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._by_name: dict[str, PreparedAverage] = {}
        accelerator.register_save_state_pre_hook(self._save_averages)
        accelerator.register_load_state_pre_hook(self._load_averages)
        # No hook comes before accelerate's first write, or after its last. So wrap the method.
        accelerator.save_state = partial(self._save_state, accelerator.save_state)

    @classmethod
    def of(cls, accelerator: Accelerator) -> "StateHooks":
        """Return the accelerator's hooks, which the first call installs."""
        if _ATTRIBUTE not in vars(accelerator):
            setattr(accelerator, _ATTRIBUTE, cls(accelerator))
        return vars(accelerator)[_ATTRIBUTE]

    def averages(self) -> dict[str, PreparedAverage]:
        """Return the averages by name. Forget those whose model `free_memory()` has dropped."""
        for name, average in list(self._by_name.items()):
            if not is_prepared(self._accelerator, average.model):
                del self._by_name[name]
        return dict(self._by_name)

    def add(self, name: str, average: PreparedAverage) -> None:
        """Make `average` a part of the state, in place of any other of that name."""
        self._by_name[name] = average

    # Saving

    def _save_state(
        self, save_state: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> object:
        """Call accelerate's `save_state`, with a marker in the folder until it has finished."""
        for average in self.averages().values():
            swap.refuse_if_applied([average.model], "call save_state()")
        is_automatic = self._accelerator.project_configuration.automatic_checkpoint_naming
        if output_dir is None or is_automatic or not self._writes_the_model():
            return save_state(output_dir, *args, **kwargs)

        marker = Path(output_dir, _MARKER)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        result = save_state(output_dir, *args, **kwargs)
        marker.unlink(missing_ok=True)  # with `save_on_each_node`, another node may come first
        return result

    def _rank_of_the_writer(self) -> int:
        """Return the rank that writes the files of an unsharded model for this process's node."""
        accelerator = self._accelerator
        if accelerator.project_configuration.save_on_each_node:
            return int(accelerator.process_index - accelerator.local_process_index)
        return 0

    def _writes_the_model(self) -> bool:
        return bool(self._accelerator.process_index == self._rank_of_the_writer())

    def _save_averages(self, models: object, weights: object, folder: str) -> None:
        """Write the averages into the state folder. Collective if a model is sharded."""
        for name, average in self.averages().items():
            if average.is_sharded or self._writes_the_model():
                checkpoint.save(
                    {KEY: average.ema},
                    Path(folder, name),
                    step=average.ema.step,
                    keep=1,
                    process_group=average.group,
                )

    # Loading

    def _load_averages(self, models: object, folder: str) -> None:
        """Load the averages from the state folder. Collective if a model is sharded."""
        marker = Path(folder, _MARKER)
        if marker.exists():
            raise EMAError(
                f"The last save_state() into {folder} did not finish, so its weights and its "
                "average may be of different steps. Load an earlier state. If you know that this "
                f"one is whole, delete {marker}."
            )
        for name, average in self.averages().items():
            self._load_average(Path(folder), name, average)

    def _load_average(self, folder: Path, name: str, average: PreparedAverage) -> None:
        """Load one average from the state folder, or else start it from the loaded weights."""
        ours = checkpoint.latest(folder / name)
        if ours:
            if not Reader(ours).has(KEY):
                raise EMAError(
                    f"{ours} has no average under the key {KEY!r}, so prepare_ema() has not saved "
                    "it. Give prepare_ema() another name=."
                )
            state = {KEY: average.ema}
            checkpoint.load(state, ours, missing_ema="reset", process_group=average.group)
            return

        theirs = self._average_of_diffusers(folder, name, average.model)
        if theirs:
            _diffusers_states.load(average.ema, theirs)
            return

        # Only the writer's file counts. Another rank does not wait for the average before its own.
        random_states = f"{RNG_STATE_NAME}_{self._rank_of_the_writer()}.pkl"
        if not (folder / random_states).exists():
            raise EMAError(
                f"{folder} has neither the average {name!r} nor {random_states}, as if a kill had "
                "cut save_state() short. Load an earlier state. If this one never had an average, "
                "call load_state() before prepare_ema(), which then starts from its weights."
            )
        # accelerate may load the model before this hook or after it. A reset works in both cases,
        # since the average then follows the model until the first step. See [Note: the life cycle].
        average_of(average.ema).reset(step=0, from_loaded_teacher=True)
        warn(
            f"{folder} holds no average {name!r}, so it starts from the loaded weights. If that "
            "run has stored an average in another way, call ema.load_weights() with it."
        )

    def _average_of_diffusers(self, folder: Path, name: str, model: nn.Module) -> Path | None:
        """Return the folder in which `EMAModel` has saved the average of `model`, or None.

        A folder with the average's own name is that one. Any other is taken only if it cannot be
        another model's, since two models of one class may have the same names and shapes.
        """
        if _diffusers_states.is_average_of_such_a_model(folder / name, model):
            return folder / name
        found = _diffusers_states.averages_in(folder, model)
        unclaimed = [each for each in found if each.name not in self._by_name]
        if not unclaimed:
            return None
        other_models = [
            each for each in map(unwrap, self._accelerator._models) if each is not model
        ]
        has_a_twin = any(
            _diffusers_states.is_average_of_such_a_model(unclaimed[0], other)
            for other in other_models
        )
        if len(unclaimed) > 1 or has_a_twin:
            raise EMAError(
                f"{folder} has {listing(each.name for each in unclaimed)} from diffusers' "
                "EMAModel, and it is unclear which model each belongs to. Give each prepare_ema() "
                "its model's folder as name=, and move any other such folder out of the state."
            )
        return unclaimed[0]
