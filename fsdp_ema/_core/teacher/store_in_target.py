"""`store_in_target`: deciding which of a teacher's tensors can serve as shadow tensors.

Such a tensor holds the average itself, so the average needs no second copy.
"""

import torch

from ...errors import EMAError
from ..model.pairs import Pair
from ..model.scan import Scan
from ..shadow.shadow import Shadow
from ..torch import dtensor

_AVERAGE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_store(pair: Pair, teacher: Scan, shadow: Shadow, store_in_target: bool | None) -> bool:
    """Return whether the teacher's tensor of `pair` can be the shadow tensor of the model's.

    Args:
        pair: A parameter of the teacher, and the model's tensor that it stands for.
        teacher: A scan of the teacher.
        shadow: The shadow, which knows the dtype and device that the user has asked for.
        store_in_target: None or True. With None, a tensor serves only if it is like the shadow
            tensor that would otherwise be made. With True, every tensor has to serve.

    Raises:
        EMAError: With True, a tensor that is needed has a dtype that cannot hold an average.
        ValueError: With True, such a tensor does not have the `device` or `dtype` asked for.
    """
    teacher_entry, model_entry = pair
    teacher_shard = dtensor.local(teacher_entry.tensor)
    if store_in_target is None:
        if dtensor.is_quantized(teacher_shard):
            return False
        if teacher.modes.may_rewrite(teacher_entry.owners):
            return False  # A change of mode may write the tensor. See [Note: derived weights].
        return shadow.has_dtype_and_memory_for(teacher_entry.tensor, model_entry)

    if not shadow.wants(model_entry):
        return True  # The tensor is not averaged for now, so there is nothing to refuse yet.
    can_hold_average = teacher_shard.dtype in _AVERAGE_DTYPES or teacher_shard.is_complex()
    if not can_hold_average:
        raise EMAError(
            f"The target's {teacher_entry.name} is {teacher_shard.dtype}, which cannot hold an "
            "average. Leave store_in_target out."
        )
    _require_as_asked("device", shadow.device, teacher_shard.device, teacher_entry.name)
    _require_as_asked("dtype", shadow.dtype, teacher_shard.dtype, teacher_entry.name)
    return True


def _require_as_asked(argument: str, asked: object, found: object, tensor_name: str) -> None:
    """Raise if the user has passed `argument`, and the teacher's tensor does not match it."""
    if asked is not None and asked != found:
        raise ValueError(
            f"{argument}={asked} does not go with store_in_target=True: the average is the "
            f"target, whose {tensor_name} has {found}. Leave {argument} out."
        )
