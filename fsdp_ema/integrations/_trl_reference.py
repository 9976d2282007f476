"""`reference_ema=`: making the reference policy of a TRL trainer an average of its policy."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.model.scan import unwrap
from .._process.random_state import same_random_state
from ..ema import EMA

# Under LoRA, TRL takes an adapter of this name for the reference, and else the base model.
_ADAPTER = "ref"
_CONFLICTS = {
    "sync_ref_model": "which would move the reference too",
    "precompute_ref_log_probs": "which takes the reference to stand still",
}


def prepare_reference(trainer: Any, options: dict[str, Any]) -> None:
    """Check the trainer, and give it a reference adapter if it needs one. It is not sharded yet."""
    for key in ("target", "target_names", "validation"):
        if key in options:
            raise ValueError(f"reference_ema takes no {key!r}: its target is the reference.")
    for flag, reason in _CONFLICTS.items():
        if getattr(trainer.args, flag, False):
            raise ValueError(
                f"reference_ema does not go with {flag}=True, {reason}. Turn that off."
            )
    uses_reference = hasattr(trainer, "ref_model") and getattr(trainer.args, "beta", 1) != 0
    adapters = getattr(trainer.model, "peft_config", None)
    if not uses_reference or (trainer.ref_model is None and not adapters):
        raise ValueError(
            f"This {type(trainer).__name__} has no reference policy for reference_ema to move. Use "
            "a trainer with one, such as DPOTrainer, or GRPOTrainer with beta above 0."
        )
    if trainer.ref_model is None and adapters and _ADAPTER not in adapters:
        _add_reference_adapter(trainer.model)


def _name_in_reference(active: str, name: str) -> str:
    """An adapter's name may stand in the middle of a parameter's, or at its end."""
    return f"{name}.".replace(f".{active}.", f".{_ADAPTER}.").removesuffix(".")


@torch.no_grad()
def _add_reference_adapter(model: Any) -> None:
    active = model.active_adapter
    # Its initial values are overwritten, and drawing them must not change the run.
    with ExitStack() as stack:
        for device in {parameter.device for parameter in model.parameters()}:
            stack.enter_context(same_random_state(device))
        model.add_adapter(_ADAPTER, model.peft_config[active])
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        copy = parameters[_name_in_reference(active, name)]
        if copy is not parameter:
            copy.data = parameter.data.clone()
            copy.requires_grad_(False)


def make_reference_ema(trainer: Any, model: nn.Module, options: dict[str, Any]) -> EMA:
    """Once the policy is sharded. It is stored in the reference, unless `options` say otherwise."""
    is_stored = not {"device", "dtype"} & options.keys()
    settings = {"store_in_target": is_stored, "start_from": "target", **options}
    if trainer.ref_model is not None:
        return EMA(model, target=unwrap(trainer.ref_model), **settings)
    names = partial(_name_in_reference, str(model.active_adapter))
    return EMA(model, target=model, target_names=names, **settings)
