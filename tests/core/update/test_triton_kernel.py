"""The fused update for CUDA: in Triton's interpreter, compiled for GPUs, and on one."""

import importlib.util
import os
import random
import sys
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fsdp_ema import EMA, EMAError
from fsdp_ema._core.update import fusing
from models import Net
from ranks import on_ranks, run, run_spawned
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
        patch.object(fusing, "TRITON_DEVICES", ("cpu",)).start()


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


def uses_the_kernel(ema):
    with Operations() as seen:
        ema.update()
    return not any("lerp" in name for name in seen.names)


def same_bits(device):
    """The kernel and plain torch must agree: an offloaded or a strided shard gets plain torch."""
    torch.manual_seed(0)

    def of_every_size(dtype):
        """From subnormal values up."""
        exponents = torch.randint(-44, 4, (100_001,), device=device)
        return (torch.randn(100_001, device=device) * 10.0**exponents).to(dtype)

    for dtype in (SINGLE, BRAIN, HALF):
        for decay in (0.3, 0.5, 0.9, 0.9999, 0.99999, 0.9999999):
            model = nn.ParameterDict({"weight": of_every_size(dtype)})
            model.register_buffer("buffer", of_every_size(dtype))
            fused, *others = (
                EMA(model, decay, buffers="*", **options)
                for options in ({"fused": True}, {}, {"device": "cpu"})
            )
            for _ in range(4):
                for tensor in model.state_dict().values():
                    tensor.copy_(of_every_size(dtype))
                for ema in (fused, *others):
                    ema.update()
            for other in others:
                for name, found in fused.weights().items():
                    assert torch.equal(found.cpu(), other.weights()[name].cpu()), (dtype, decay)
            assert uses_the_kernel(fused) and not any(map(uses_the_kernel, others))


@pytest.mark.gpu
def test_it_gives_a_float32_average_the_bits_of_plain_torch():
    run_on("cuda", same_bits)


def memory_changes(device):
    use_the_kernel_on(device)
    model = nn.ParameterList(torch.ones(2, 2, 2, 2, dtype=HALF, device=device) for _ in range(2))
    ema, last = EMA(model, 0.5, fused=True), model[1]
    ema.update()
    exact = last.detach().double()

    def update_with(values):
        last.detach().copy_(values)
        ema.update()
        exact.lerp_(last.detach().double(), 0.5)
        assert torch.equal(ema.weights()["1"].double(), exact)

    values = torch.arange(16).view(2, 2, 2, 2)
    last.data = last.data.view(BRAIN)  # as two casts may leave it: at the old address
    update_with(values)
    storage = ema.weights()["1"].untyped_storage()
    ema.update(), exact.lerp_(last.detach().double(), 0.5)
    storage.resize_(1 << 20)  # it moves, as when a trainer parks it and brings it back
    update_with(values + 1)
    last.data = last.data.permute(0, 3, 1, 2)
    update_with(values)


@pytest.mark.parametrize("device", DEVICES)
def test_it_follows_a_tensor_that_changes_at_one_address_and_a_shadow_that_moves(device):
    run_on(device, memory_changes)


def side_effects(device):
    use_the_kernel_on(device)
    model = nn.Linear(2, 2).to(device)
    ema = EMA(model, 0.5, fused=True)
    inputs = torch.ones(2, device=device, requires_grad=True)
    states = random.getstate(), torch.get_rng_state().tolist()
    assert uses_the_kernel(ema)
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    loss = (ema.weights()["bias"] * inputs).sum()
    ema.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("device", DEVICES)
def test_it_draws_no_random_number_and_autograd_sees_its_write(device):
    run_on(device, side_effects)


@on_ranks(0)
def test_without_triton_fused_is_refused_before_anything_changes():
    use_the_kernel_on("cpu")
    sys.modules["fsdp_ema._core.update.triton_kernel"] = None  # importing it now fails
    ema = EMA(Net(), 0.5, fused=True)
    with pytest.raises(EMAError, match=r"cannot run on cpu \(ModuleNotFound.*leave fused=True out"):
        ema.update()
    assert ema.step == 0


def compiled(folder):
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from fsdp_ema._core.update.triton_kernel import BLOCK, TYPES, update

    given = {
        "table": "*i64",
        "row_of_block": "*i32",
        "weight": "fp32",
        "gain": "fp32",
        "seed": "i32",
    }
    for capability, shadow, copy in [(80, HALF, None), (90, SINGLE, BRAIN), (100, BRAIN, HALF)]:
        constants = {"shadow_type": TYPES[shadow], "live_type": TYPES[BRAIN]}
        constants |= {"copy_type": TYPES.get(copy), "is_buffer": capability == 80, "block": BLOCK}
        source = ASTSource(update, given | dict.fromkeys(constants, "constexpr"), constants)
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
        assert kernel.asm["cubin"]
        assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]


def test_it_compiles_with_wide_loads_for_three_generations_of_gpus(tmp_path):
    run(0, compiled, tmp_path)
