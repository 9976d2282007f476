"""`store_in_target`: which of a teacher's tensors can hold the average, with no second copy."""

import torch

from ...errors import EMAError
from ..model.pairs import Pair
from ..model.scan import Scan
from ..shadow.shadow import Shadow
from ..torch import dtensor

_AVERAGE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_store(pair: Pair, teacher: Scan, shadow: Shadow, store_in_target: bool | None) -> bool:
    """Tell whether the teacher's tensor of `pair` can be the shadow tensor of the model's.

    With `store_in_target=True`, a tensor that is needed and cannot serve is refused.
    """
    copy, original = pair
    shard = dtensor.local(copy.tensor)
    if store_in_target is None:
        is_plain = not dtensor.is_quantized(shard) and not teacher.modes.may_rewrite(copy.owners)
        return is_plain and shadow.would_make(copy.tensor, original)
    if not shadow.wants(original):
        return True
    if not (shard.dtype in _AVERAGE_DTYPES or shard.is_complex()):
        raise EMAError(
            f"The target's {copy.name} is {shard.dtype}, which cannot hold an average. Leave "
            "store_in_target out."
        )
    for argument in ("device", "dtype"):
        asked, found = getattr(shadow, argument), getattr(shard, argument)
        if asked is not None and asked != found:
            raise ValueError(
                f"{argument}={asked} does not go with store_in_target=True: the average is the "
                f"target, whose {copy.name} has {found}. Leave {argument} out."
            )
    return True
