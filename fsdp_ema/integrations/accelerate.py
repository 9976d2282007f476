"""`prepare_ema`: an average that accelerate's `save_state` and `load_state` include.

Each state folder gets a root for `checkpoint.save`, which is named `ema` by default. A sharded
average is saved and loaded by all ranks together. If the model is not sharded, each rank has the
whole average. The main process then writes it alone, as it does the model, and each rank reads it
alone. So no rank waits for another, whichever of them call `save_state`.
"""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from .. import checkpoint
from .._base.arguments import Group
from .._base.locations import Location
from .._base.messages import listing
from .._comm import collective
from .._core.average.holder import average_of
from .._core.model.scan import Scan, unwrap
from .._core.torch import dtensor
from .._weights import marks
from .._weights.weight_files import read_json_object
from ..checkpoint._format.reader import Reader
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn
from . import _rehearsal, missing_extra

if not find_spec("accelerate"):
    raise missing_extra("accelerate")

from accelerate import Accelerator, DistributedType

__all__ = ["prepare_ema"]

# The average's key in our checkpoint, whatever the name of its folder.
_KEY = "ema"
# The name of an attribute that we add to an accelerator. It holds the `_StateHooks`, by name.
_HOOKS_ATTRIBUTE = "_fsdp_ema_hooks"


def prepare_ema(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    config: object = True,
    *,
    name: str = "ema",
) -> EMA | None:
    """Make an average, attach it, and make it a part of `save_state` and `load_state`.

    Call this after `accelerator.prepare`, and before `load_state`. It is collective if the model is
    sharded. From a state folder that has no average of ours, `load_state` takes the average that
    diffusers' `EMAModel` has saved there. If there is none either, it warns, and the average starts
    from the loaded weights.

    Args:
        accelerator: The accelerator that has prepared the model and the optimizer.
        model: The model as `prepare` has returned it, or a part of that model.
        optimizer: The optimizer that trains the model, or a list of them as `EMA.attach` takes it.
        config: The average's settings, as `EMA.from_config` takes them, such as `{"decay": 0.999}`.
            True gives the default settings, and None or False turns the average off.
        name: The average's folder inside each state folder. Give each average of an accelerator a
            name of its own.

    Returns:
        The average, or None if `config` turns it off.

    Raises:
        ValueError: `config` or `name` is bad, the name is taken, the model is not prepared, or the
            optimizer does not train it.
        EMAError: The accelerator uses DeepSpeed or Megatron-LM, `EMA` has refused the model, or the
            ranks could not save a sharded average together.
    """
    if parse(config) is None:
        return None
    _require_supported(accelerator)
    if not _is_prepared(accelerator, model):
        raise ValueError(
            "The accelerator has not prepared this model. Call prepare_ema() after "
            "accelerator.prepare(), with the model and the optimizer that it returns."
        )
    hooks_by_name: dict[str, _StateHooks] = vars(accelerator).setdefault(_HOOKS_ATTRIBUTE, {})
    earlier = hooks_by_name.get(_checked_name(name))
    if earlier and earlier.is_in_use():
        raise ValueError(
            f"This accelerator has an average named {name!r} already. Give a second average its "
            'own name, as in name="ema_2". To replace the first, call its detach() before this.'
        )

    ema = EMA.from_config(model, config)
    assert ema is not None
    is_sharded = any(dtensor.is_dtensor(entry.tensor) for entry in Scan(model).entries)
    if is_sharded:
        with _rehearsal.rehearsing("its save_state()") as ranks:
            _rehearsal.try_capturing(ranks, {_KEY: ema})
    ema.attach(optimizer)
    if earlier:
        earlier.remove()
    hooks_by_name[name] = _StateHooks(accelerator, unwrap(model), ema, name, is_sharded)
    return ema


def _require_supported(accelerator: Accelerator) -> None:
    """Raise if the accelerator's optimizer steps copies of the weights, in place of the model's."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        raise EMAError(
            "prepare_ema() does not work under DeepSpeed, whose optimizer steps copies of the "
            'weights. For ZeRO-1 and ZeRO-2, follow the recipe "DeepSpeed" in '
            "docs/integrations.md."
        )
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise EMAError("prepare_ema() does not work under Megatron-LM. Use FSDP2 or DDP.")


def _is_prepared(accelerator: Accelerator, model: nn.Module) -> bool:
    """Return whether the accelerator has prepared `model`, a part of it, or a model around it."""
    modules = set(model.modules())
    return any(not modules.isdisjoint(prepared.modules()) for prepared in accelerator._models)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f'name must be the name of one folder, such as "ema", not {name!r}.')
    return name


class _StateHooks:
    """The hooks that save and load one average with an accelerator's state."""

    def __init__(
        self, accelerator: Accelerator, model: nn.Module, ema: EMA, name: str, is_sharded: bool
    ) -> None:
        self._accelerator = accelerator
        self._model = model
        self._ema = ema
        self._name = name
        self._is_sharded = is_sharded
        self._group: Group = None if is_sharded else collective.THIS_RANK_ALONE
        self._handles = [
            accelerator.register_save_state_pre_hook(self._save),
            accelerator.register_load_state_pre_hook(self._load),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def is_in_use(self) -> bool:
        return self._is_part_of_the_state() and average_of(self._ema).is_attached

    def _is_part_of_the_state(self) -> bool:
        """Return False once the accelerator has dropped the model, as `free_memory()` does."""
        return _is_prepared(self._accelerator, self._model)

    def _save(self, models: object, weights: object, folder: str) -> None:
        """Write the average into the state folder. Collective if the model is sharded."""
        if not self._is_part_of_the_state():
            return
        if self._is_sharded or self._writes_the_model():
            ema = self._ema
            root = Path(folder, self._name)
            checkpoint.save({_KEY: ema}, root, step=ema.step, keep=1, process_group=self._group)

    def _writes_the_model(self) -> bool:
        """Return whether accelerate has this process write the files of an unsharded model."""
        accelerator = self._accelerator
        if accelerator.project_configuration.save_on_each_node:
            return bool(accelerator.is_local_main_process)
        return bool(accelerator.is_main_process)

    def _load(self, models: object, folder: str) -> None:
        """Load the average from the state folder. Collective if the model is sharded.

        The model may be loaded before this hook or after it. A reset works in both cases, because
        the average then follows the model until the first step. See [Note: the life cycle].
        """
        if not self._is_part_of_the_state():
            return
        path = _our_checkpoint(Path(folder, self._name))
        if path:
            state = {_KEY: self._ema}
            checkpoint.load(state, path, missing_ema="reset", process_group=self._group)
            return
        theirs = _diffusers_average(Path(folder), self._model, self._name)
        if theirs:
            self._load_from_diffusers(theirs)
            return
        average_of(self._ema).reset(step=0, from_loaded_teacher=True)
        warn(
            f"{folder} holds no average {self._name!r}, so it starts from the loaded weights. If "
            "that run has stored an average in another way, call ema.load_weights() with it."
        )

    def _load_from_diffusers(self, folder: Path) -> None:
        """Load the weights and the step count that diffusers' `EMAModel` has saved in `folder`."""
        try:
            self._ema.load_weights(folder)
        except (EMAError, ValueError) as error:
            raise EMAError(
                f"{folder} is an average of diffusers' EMAModel, which cannot be used. {error} To "
                "do without it, move it out of the state folder."
            ) from error


def _our_checkpoint(root: Path) -> Location | None:
    """Return our checkpoint in `root`, or None if we have never begun to write one there."""
    path = checkpoint.latest(root)
    if path and not Reader(path).has(_KEY):
        raise EMAError(
            f"{path} has no average under the key {_KEY!r}, so prepare_ema() has not saved it. "
            "Give prepare_ema() another name=."
        )
    # Under FSDP2, accelerate has saved the model and the optimizer before our hook runs. So it
    # would load a state that a kill has cut short here, and the average would be lost.
    if path is None and root.is_dir() and not (root / "config.json").exists():
        raise EMAError(
            f"{root} holds no finished average, as if a kill had cut save_state() short. Load an "
            "earlier state; or delete that folder, to start the average from the loaded weights."
        )
    return path


def _diffusers_average(state_folder: Path, model: nn.Module, name: str) -> Path | None:
    """Return the folder in which diffusers' `EMAModel` has saved the average of `model`, or None.

    Such a folder, like `unet_ema`, has the model's config with the average's count added. The count
    alone is no proof, because a model that was fine-tuned from an average keeps it in its config.
    So the folder must also have the average's own `name`, or else a name that says "average".
    """
    class_names = {each.__name__ for each in type(model).__mro__}  # FSDP2 makes a subclass
    found = []
    for file in sorted(state_folder.glob("*/config.json")):
        if file.parent.name != name and not marks.is_marked(file.parent.name):
            continue
        config = read_json_object(file)
        if "optimization_step" in config and config.get("_class_name") in class_names:
            found.append(file.parent)
    if state_folder / name in found:
        return state_folder / name
    if len(found) > 1:
        raise EMAError(
            f"{state_folder} has several averages of diffusers' EMAModel for this class of model: "
            f"{listing(each.name for each in found)}. Give prepare_ema() the right one as name=."
        )
    return found[0] if found else None
