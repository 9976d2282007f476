"""`reference_ema=`: making the reference policy of a TRL trainer an average of its policy.

The *policy* is the model that is trained. The *reference* is what TRL compares the policy with:
either the second model `trainer.ref_model`, or under LoRA a second adapter in the policy's model.
The reference becomes the teacher of an average.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._core.model.scan import unwrap
from .._process.random_state import same_random_state
from ..ema import EMA

if TYPE_CHECKING:
    from peft import PeftModel

# Under LoRA, TRL uses the adapter of this name as the reference. If the model has no such adapter,
# TRL uses the base model.
_REFERENCE_ADAPTER = "ref"
# TRL's settings that cannot be combined with `reference_ema`, each with the reason for the error.
_CONFLICTS = {
    "sync_ref_model": "which would move the reference too",
    "precompute_ref_log_probs": "which takes the reference to stand still",
}


def prepare_reference(trainer: Any, options: Mapping[str, object]) -> None:
    """Check the trainer and `options`, and add a reference adapter if the trainer needs one.

    Call this before the trainer shards its model.

    Args:
        trainer: A trainer of TRL.
        options: The parsed `reference_ema=`.
    """
    for key in ("target", "target_names", "validation"):
        if key in options:
            raise ValueError(f"reference_ema takes no {key!r}: its target is the reference.")
    for flag, reason in _CONFLICTS.items():
        if getattr(trainer.args, flag, False):
            raise ValueError(
                f"reference_ema does not go with {flag}=True, {reason}. Turn that off."
            )
    # `beta` is the weight of the reference in the loss. With 0, the trainer uses no reference.
    uses_reference = hasattr(trainer, "ref_model") and getattr(trainer.args, "beta", 1) != 0
    adapter_configs = getattr(trainer.model, "peft_config", None)
    if uses_reference and trainer.ref_model is not None:
        return
    if not uses_reference or not adapter_configs:
        raise ValueError(
            f"This {type(trainer).__name__} has no reference policy for reference_ema to move. Use "
            "a trainer with one, such as DPOTrainer, or GRPOTrainer with beta above 0."
        )
    if _REFERENCE_ADAPTER not in adapter_configs:
        _add_reference_adapter(trainer.model)


def _name_in_reference(active_adapter: str, name: str) -> str:
    """Return the reference adapter's name for the parameter `name` of the active adapter.

    A name outside the active adapter is returned unchanged.
    """
    # The adapter's name may be in the middle of `name` or at its end. With a dot appended, one
    # replacement covers both cases.
    renamed = f"{name}.".replace(f".{active_adapter}.", f".{_REFERENCE_ADAPTER}.")
    return renamed.removesuffix(".")


@torch.no_grad()
def _add_reference_adapter(model: "PeftModel") -> None:
    """Add the reference adapter to a peft model, as a frozen copy of the active adapter."""
    active_adapter = model.active_adapter
    # `add_adapter` draws random initial values, which are overwritten below. Restore the random
    # generators afterwards, so that those draws do not change the run.
    with ExitStack() as stack:
        for device in {parameter.device for parameter in model.parameters()}:
            stack.enter_context(same_random_state(device))
        model.add_adapter(_REFERENCE_ADAPTER, model.peft_config[active_adapter])
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        in_reference = parameters[_name_in_reference(active_adapter, name)]
        if in_reference is not parameter:
            in_reference.data = parameter.data.clone()
            in_reference.requires_grad_(False)


def make_reference_ema(trainer: Any, model: nn.Module, options: dict[str, Any]) -> EMA:
    """Return an average of the policy `model`, whose teacher is the trainer's reference.

    Call this after the policy is sharded. By default the average starts from the reference's
    weights. It is stored in the reference's tensors, unless `options` ask for a device or a dtype.
    """
    store_in_target = "device" not in options and "dtype" not in options
    settings = {"store_in_target": store_in_target, "start_from": "target", **options}
    if trainer.ref_model is not None:
        return EMA(model, target=unwrap(trainer.ref_model), **settings)
    # Under LoRA, the reference is another adapter in the same model.
    target_names = partial(_name_in_reference, str(model.active_adapter))
    return EMA(model, target=model, target_names=target_names, **settings)
