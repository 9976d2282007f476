"""Tensor subclasses of the real torchao: float8 training, low-bit Adam and quantized weights."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.optim import AdamW4bit, AdamW8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA
from models import full_state, mesh, whole
from ranks import on_ranks, rank
from reference import Reference, assert_close, assert_same

INPUTS = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def layers(seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 32))


def gather_float8_as_bytes():
    """gloo has no float8."""
    for name in ("all_gather_into_tensor", "all_gather_single"):
        if real := getattr(dist, name, None):

            def as_bytes(output_tensor, input_tensor, *args, real=real, **kwargs):
                views = output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)
                return real(*views, *args, **kwargs)

            setattr(dist, name, as_bytes)


def float8(model):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    fully_shard(convert_to_float8_training(model, config=config), mesh=mesh())
    precompute_float8_dynamic_scale_for_fsdp(model)
    return model


def plain_weights(model):
    model.reshard()
    found = {}
    for name, parameter in model.named_parameters():
        shard = getattr(parameter._local_tensor, "_tensor", parameter._local_tensor).detach()
        dist.all_gather(parts := [torch.empty_like(shard) for _ in range(2)], shard)
        found[name] = torch.cat(parts)
    return found


@on_ranks(2)
def test_float8_training_goes_through_the_whole_loop_with_the_right_scales(tmp_path):
    gather_float8_as_bytes()
    model, teacher = float8(layers()), float8(layers(1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=6)  # they shrink
    ema, reference = EMA(model, 0.9, target=teacher), Reference(model, 0.9, plain_weights)
    ema.attach(optimizer)
    for _ in range(4):
        model(INPUTS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        precompute_float8_dynamic_scale_for_fsdp(model)
        reference.update()
    assert {type(tensor._local_tensor) for tensor in ema.weights().values()} == {torch.Tensor}
    exported = load_file(ema.export(tmp_path / "a.safetensors"))
    assert_close(exported, reference.average)

    (expected := layers(2)).load_state_dict(exported)
    with torch.no_grad():
        averaged, live = float8(expected)(INPUTS), model(INPUTS)
        with ema.apply_to_model():
            assert torch.equal(model(INPUTS), averaged)
            model.reshard()
            precompute_float8_dynamic_scale_for_fsdp(model)
        assert torch.equal(model(INPUTS), live) and torch.equal(teacher(INPUTS), averaged)

    path, other = (
        checkpoint.save(full_state(model, optimizer, ema), tmp_path, step=4),
        float8(layers(3)),
    )
    loaded = EMA(other, 0.9)
    checkpoint.load(full_state(other, torch.optim.AdamW(other.parameters()), loaded), path)
    with torch.no_grad():
        assert torch.equal(other(INPUTS), live)
    assert_same(loaded.weights(), exported)
    assert not any(b"torchao" in file.read_bytes() for file in path.iterdir())
    if rank() == 0:
        assert cli.main(["inspect", str(path)]) == 0
        assert cli.main(["export", str(path), str(tmp_path / "b.safetensors")]) == 0
        assert_same(load_file(tmp_path / "b.safetensors"), exported)


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW4bit])
@on_ranks(2)
def test_low_bit_adam_resumes_from_both_kinds_of_save(kind, tmp_path):
    torch.compiler.set_stance("force_eager")

    def start(seed):
        model = fully_shard(layers(seed, width=256), mesh=mesh())
        return model, kind(model.parameters(), lr=0.01), EMA(model, 0.5)

    def train(model, optimizer, ema):
        for _ in range(2):
            model(INPUTS).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update()

    train(*(first := start(0)))
    assert type(first[1].state[first[0][0].weight]["exp_avg"]._local_tensor) is not torch.Tensor
    blocking = checkpoint.save(full_state(*first), tmp_path / "a", step=2)
    pending = checkpoint.async_save(full_state(*first), tmp_path / "b", step=2)
    train(*first)
    for path in (blocking, pending.result()):
        checkpoint.load(full_state(*(resumed := start(1))), path)
        train(*resumed)
        assert_same(resumed[0], first[0])
        assert_same(resumed[2].weights(), first[2].weights())
    assert cli.main(["verify", str(blocking)]) == cli.main(["inspect", str(blocking)]) == 0


def with_a_quantized_base(seed):
    model = layers(seed)
    quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
    fully_shard(model, mesh=mesh(), ignored_params=set(model[0].parameters()))
    return model, torch.optim.Adam(model[2].parameters(), lr=0.05), EMA(model, 0.5)


@on_ranks(2)
def test_quantized_frozen_weights_go_through_the_loop_or_get_a_way_forward(tmp_path):
    model, optimizer, ema = with_a_quantized_base(0)
    posthoc = PostHocEMA(model, tmp_path / "snapshots", snapshot_every=1)
    for _ in range(2):
        model(INPUTS).square().mean().backward()
        optimizer.step()
        ema.update(), posthoc.update()
    with pytest.raises(EMAError, match=r"0\.weight is a \w+Tensor.*tracked_only=True"):
        ema.export(tmp_path / "a.safetensors")
    with pytest.raises(EMAError, match=r"0\.weight is a \w+Tensor.*exclude="):
        EMA(model, include="*")
    with pytest.raises(EMAError, match="quantized in only one"):
        ema.copy_to(layers())
    assert_close(posthoc.synthesize(0.1).weights(), posthoc.emas[0.1].weights())

    expected = nn.Sequential(copy.deepcopy(model[0]), *layers()[1:])
    tracked = load_file(ema.export(tmp_path / "a.safetensors", tracked_only=True))
    expected.load_state_dict(tracked, strict=False)
    other = with_a_quantized_base(1)
    future = checkpoint.async_save(full_state(model, optimizer, ema), tmp_path, step=2)
    checkpoint.load(full_state(*other), future.result())
    with torch.no_grad(), other[2].apply_to_model():
        torch.testing.assert_close(other[0](INPUTS), expected(INPUTS))
    assert_same(whole(other[2].weights()), tracked)

    teacher, copied = with_a_quantized_base(2)[0], with_a_quantized_base(3)[0]
    EMA(model, 0.5, target=teacher).load_state_dict(ema.state_dict()), ema.copy_to(copied)
    with torch.no_grad():
        torch.testing.assert_close([teacher(INPUTS), copied(INPUTS)], 2 * [expected(INPUTS)])


def half_of_four_rows(value):
    model = torch.nn.Linear(3, 2, bias=False)
    model.weight.data.fill_(value + rank())
    vars(model.weight).update(global_shape=(4, 3), global_offsets=((2 * rank(), 0),))
    vars(model.weight).update(local_offsets=((0, 0),), local_sizes=((2, 3),))
    return model


@on_ranks(2)
def test_a_checkpointable_shard_is_never_taken_for_the_whole_tensor(tmp_path):
    model = half_of_four_rows(0)
    ema, optimizer = EMA(model, 0.5), torch.optim.Adam(model.parameters())
    model.weight.data += 2
    ema.update()
    with ema.apply_to_model():
        assert (model.weight == 1 + rank()).all()
    whole_one = checkpoint.save({"value": torch.ones(2, 3)}, tmp_path, step=0)
    for call in (
        lambda: checkpoint.save({"ema": ema}, tmp_path, step=1),
        lambda: checkpoint.save({"model": model}, tmp_path, step=1),
        lambda: checkpoint.save(
            {"o": checkpoint.OptimizerState(model, optimizer)}, tmp_path, step=1
        ),
        lambda: checkpoint.load({"value": ema.weights()["weight"]}, whole_one),
        lambda: ema.export(tmp_path / "a.pt", transform=dict),
        lambda: list(ema.stream()),
        lambda: ema.copy_to(torch.nn.Linear(3, 2, bias=False)),
        lambda: ema.load_weights({"weight": torch.ones(2, 3)}),
        EMA(model, mode="full").weights,
    ):
        with pytest.raises(EMAError, match="CheckpointableTensor"):
            call()
    if hasattr(dcp, "CheckpointableTensor"):
        dcp.save({"ema": ema}, checkpoint_id=tmp_path / "dcp")
        dcp.load(read := {"ema.shadow.weight": torch.zeros(4, 3)}, checkpoint_id=tmp_path / "dcp")
        assert read["ema.shadow.weight"][:, 0].tolist() == [1, 1, 2, 2]
        dcp.load(
            {"ema": (loaded := EMA(half_of_four_rows(7), 0.5))}, checkpoint_id=tmp_path / "dcp"
        )
        assert (loaded.weights()["weight"] == 1 + rank()).all()
