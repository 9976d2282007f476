"""The fused update for CUDA: in Triton's interpreter, compiled for GPUs, and on one."""

import importlib.util
import os
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fsdp_ema import EMA
from fsdp_ema._core.update import plan
from ranks import run, run_spawned
from spies import Operations

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def run_on(device, function):
    if device == "cuda":
        run_spawned(1, "nccl", function, device)
    else:
        run(0, function, device)


def use_the_kernel_on(device):
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        patch.object(plan, "TRITON_DEVICES", ("cpu",)).start()


def odd_model(dtype, device):
    """Sizes around one block, and views that begin between two aligned addresses."""
    sizes_and_offsets = [(1, 0), (0, 0), (4095, 0), (4096, 0), (8195, 0), (4100, 1), (7, 3)]
    flats = [
        (torch.randn(size + at, device=device).to(dtype), at) for size, at in sizes_and_offsets
    ]
    return nn.ParameterList(flat[at:] for flat, at in flats)


def against_float64(device):
    use_the_kernel_on(device)
    torch.manual_seed(0)
    for live, shadow, taught, decay in [
        (SINGLE, SINGLE, None, 0.9),
        (BRAIN, SINGLE, BRAIN, 0.3),
        (SINGLE, SINGLE, HALF, 0.99999),
        (BRAIN, BRAIN, None, 0.9),
        (SINGLE, HALF, None, 0.9),
    ]:
        model, teacher = odd_model(live, device), taught and odd_model(taught, device)
        ema = EMA(model, decay, dtype=shadow, target=teacher, fused=True)
        ema.update()
        exact = {name: each.double() for name, each in ema.weights().items()}
        for name, parameter in model.named_parameters():
            parameter.detach().add_(1)
            exact[name].lerp_(parameter.detach().double(), 1 - decay)
        with Operations() as seen:
            ema.update()
        assert not [name for name in seen.names if "lerp" in name]
        assert len(ema._average.shadow.update_plan.copied_to_teacher) == (6 if teacher else 0)
        for name, found in ema.weights().items():
            eps = torch.finfo(shadow).eps
            torch.testing.assert_close(found.double(), exact[name], rtol=2 * eps, atol=eps)
            if teacher:
                assert torch.equal(teacher.get_parameter(name), found.to(taught))


@pytest.mark.parametrize("device", DEVICES)
def test_each_set_of_dtypes_matches_float64_and_the_teacher_is_written_in_the_same_pass(device):
    run_on(device, against_float64)


def rounding(device):
    use_the_kernel_on(device)
    for dtype in (BRAIN, HALF):
        model = nn.ParameterList([torch.ones(1 << 15, device=device)])
        ema = EMA(model, 0.9, dtype=dtype, fused=True)
        ema.update()
        model[0].detach().add_(eps := torch.finfo(dtype).eps)
        ema.update()  # a tenth of the distance to the next value
        assert (ema.weights()["0"].double().mean().item() - 1) / eps == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_16_bit_averages_are_rounded_without_bias(device):
    run_on(device, rounding)


def compiled(folder):
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from fsdp_ema._core.update.triton_kernel import BLOCK, TYPES, update

    given = {"table": "*i64", "owners": "*i32", "weight": "fp32", "gain": "fp32", "seed": "i32"}
    for capability, shadow, copy in [(80, HALF, None), (90, SINGLE, BRAIN), (100, BRAIN, HALF)]:
        constants = {"shadow_type": TYPES[shadow], "live_type": TYPES[BRAIN]}
        constants |= {"copy_type": TYPES.get(copy), "is_buffer": capability == 80, "block": BLOCK}
        source = ASTSource(update, given | dict.fromkeys(constants, "constexpr"), constants)
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
        assert kernel.asm["cubin"]
        assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]


def test_it_compiles_with_wide_loads_for_three_generations_of_gpus(tmp_path):
    run(0, compiled, tmp_path)
