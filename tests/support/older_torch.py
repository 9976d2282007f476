"""What an older torch lacks. A test takes another way for it, or else skips and names it."""

import pytest
import torch

# Before torch 2.8, gloo has no `ReduceOp.AVG`. HSDP then raises unless it reduces in float16.
GLOO_CAN_AVERAGE = torch.__version__ >= "2.8"
# Before torch 2.9, gloo's reduce-scatter always sums, so FSDP2's gradients are not the ranks' mean.
FSDP_SUMS_GRADIENTS = torch.__version__ < "2.9"
# A tensor that both tensor parallelism and FSDP2 cut by rows must divide evenly in torch 2.7. In
# 2.8 and 2.9 it need not, but our references, `full_tensor` and `distribute_tensor`, misplace it.
HAS_UNEVEN_STRIDED_SHARDS = torch.__version__ >= "2.10"


def needs_torch(version, feature):
    """Return a mark that skips a test before `version`, in which torch gained `feature`."""
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"torch has {feature} only from {version}"
    )
