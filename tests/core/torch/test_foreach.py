"""A teacher of several dtypes is written right, also by a torch whose list copy has faults."""

from unittest.mock import patch

import torch
from torch import nn

from accelerator import on_an_accelerator
from fsdp_ema import EMA
from fsdp_ema._core.torch import foreach
from fsdp_ema._core.update import batching
from models import follow
from reference import Reference, assert_close


def follow_with_a_teacher_of_two_dtypes(device):
    model, teacher = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device) for _ in "ab")
    teacher[1].bfloat16()
    ema = EMA(model, 0.5, target=teacher, store_in_target=False)
    reference = Reference(model, 0.5)
    follow(model, range(3), ema, reference)
    assert_close(teacher, reference.state(), 0.01)


@on_an_accelerator
def test_a_teacher_of_two_dtypes_on_a_device(kind):
    follow_with_a_teacher_of_two_dtypes(kind)


def test_an_older_torch_gets_no_list_of_two_dtypes_and_no_huge_tensor():
    with (
        patch.object(foreach, "_COPY_NEEDS_ONE_DTYPE", True),
        patch.object(foreach, "_MAX_VALUES", 10),
        patch.object(batching, "HOST_BATCH", 10),
        patch.object(torch, "_foreach_lerp_", wraps=torch._foreach_lerp_) as lerp,
        patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as copy,
    ):
        follow_with_a_teacher_of_two_dtypes("cpu")
    assert copy.called and lerp.called
    for call in copy.call_args_list + lerp.call_args_list:
        destinations = call.args[0]
        assert len({tensor.dtype for tensor in destinations}) == 1
        assert max(tensor.numel() for tensor in destinations) <= 10
