"""`prepare_ema`: an average that accelerate's `save_state` and `load_state` include.

`_accelerate_states.py` saves and loads it. See [Note: accelerate's state folders].
"""

import re
from collections.abc import Sequence
from importlib.util import find_spec

from torch import nn
from torch.optim import Optimizer

from .._core.average.holder import average_of
from .._core.model.scan import Scan, unwrap
from .._core.torch import dtensor
from ..config import parse
from ..ema import EMA
from ..errors import EMAError
from . import _rehearsal, missing_extra, require_version

if find_spec("accelerate"):
    require_version("accelerate", "1.16")
else:
    raise missing_extra("accelerate")

from accelerate import Accelerator, DistributedType

from ._accelerate_states import KEY, PreparedAverage, StateHooks, is_prepared

__all__ = ["prepare_ema"]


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
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be one module, not this {type(model).__name__}. Pass the model itself, "
            "and not its parameters. For several models, call prepare_ema() for each, with a name=."
        )
    if not is_prepared(accelerator, model):
        raise ValueError(
            "The accelerator has not prepared this model. Call prepare_ema() after "
            "accelerator.prepare(), with the model and the optimizer that it returns."
        )
    hooks = StateHooks.of(accelerator)
    earlier = hooks.averages().get(_checked_name(name))
    if earlier and average_of(earlier.ema).is_attached:
        raise ValueError(
            f"This accelerator has an average named {name!r} already. Give a second average its "
            'own name, as in name="ema_2". To replace the first, call its detach() before this.'
        )

    ema = EMA.from_config(model, config)
    assert ema is not None
    is_sharded = any(dtensor.is_dtensor(entry.tensor) for entry in Scan(model).entries)
    if is_sharded:
        with _rehearsal.rehearsing("its save_state()") as ranks:
            _rehearsal.try_capturing(ranks, {KEY: ema})
    ema.attach(optimizer)
    hooks.add(name, PreparedAverage(ema, unwrap(model), is_sharded))
    return ema


def _require_supported(accelerator: Accelerator) -> None:
    """Raise if the accelerator's optimizer steps copies of the weights, in place of the model's."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        raise EMAError(
            "prepare_ema() does not work under DeepSpeed, whose optimizer steps copies of the "
            "weights. For ZeRO-1 and ZeRO-2, follow the recipe in docs/deepspeed.md."
        )
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise EMAError("prepare_ema() does not work under Megatron-LM. Use FSDP2 or DDP.")


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f'name must be the name of one folder, such as "ema", not {name!r}.')
    return name
