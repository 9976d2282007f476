"""Batches, casts, stochastic rounding and the compiled kernel."""

import pytest
import torch
from torch import nn

from fsdp_ema import EMA
from fsdp_ema._core.update import batching, compiled_kernel
from models import follow
from reference import Reference, assert_close, assert_same


def tensors(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_the_batch_size_changes_no_bit(batch, monkeypatch):
    model = tensors((), 0, 3, (5, 9), (2, 3, 40), 100, (2, 3, 4, 5))
    model[-1].data = model[-1].data.to(memory_format=torch.channels_last)
    expected, reference = EMA(model, 0.9), Reference(model, 0.9)
    ema = EMA(model, 0.9)
    follow(model, [0], expected, reference)
    monkeypatch.setattr(batching, "HOST_BATCH", batch)
    ema.update()
    follow(model, range(1, 3), ema, expected, reference)
    assert_same(ema.weights(), expected.weights())
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("start", "end"), [(1, 2), (-1, -2), (3e-6, 1e-6)])
def test_a_16_bit_shadow_moves_as_far_as_it_should_with_noise_of_its_own(dtype, start, end):
    model = nn.ParameterList([torch.full((20_000,), float(start)).to(dtype).float()])
    start, ema = model[0][0].item(), EMA(model, 0.9999, dtype=dtype)
    model[0].data.fill_(end)
    random = torch.get_rng_state()
    for _ in range(1000):
        ema.update()
    shadow = ema.weights()["0"]
    moved = (shadow.double() - start) / (end - start)
    assert shadow.dtype == dtype and torch.equal(torch.get_rng_state(), random)
    assert moved.mean().item() == pytest.approx(1 - 0.9999**1000, rel=0.02)
    assert 0 < moved.std() < 0.06


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_leaves_a_value_that_is_at_rest(dtype):
    model = tensors(70_000, dtype=dtype)
    info = torch.finfo(dtype)
    model[0].data[:5] = torch.tensor([0, info.max, -info.max, 1 - info.eps / 2, 2], dtype=dtype)
    ema = EMA(model, 0.5, dtype=dtype)
    for _ in range(20):
        ema.update()
    assert_same(ema.weights(), model)


def test_the_fused_kernel_is_right_and_compiles_once_for_all_decays_and_sizes():
    size = compiled_kernel.FUSED_FROM
    model = tensors((size, 2), size + 3, 5, *compiled_kernel.FUSED_AT_ONCE * [size])

    def schedule(n):
        return 1 - 1 / (n + 1)

    ema, reference = EMA(model, schedule, fused=True), Reference(model, schedule)
    follow(model, [0], ema, reference)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        follow(model, range(1, 4), ema, reference)
        EMA(tensors(*((rows, size) for rows in range(1, 6))), fused=True).update()
    assert_close(ema.weights(), reference.average)
    assert any("Torch-Compiled" in event.name for event in profile.events())


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800000], ids=["nan", "-nan", "inf"])
def test_rounding_to_bfloat16_does_not_hide_weights_that_have_diverged(bits):
    model = tensors(1000, dtype=torch.float32)
    ema = EMA(model, 0.9, dtype=torch.bfloat16)
    model[0].data.view(torch.int32).fill_(bits)
    ema.update()
    assert not ema.weights()["0"].isfinite().any()
