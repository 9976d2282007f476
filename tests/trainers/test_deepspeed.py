"""The manual's recipe on real DeepSpeed, under ZeRO-1 and ZeRO-2."""

import itertools
import math
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, schedules
from manual import run_example
from models import whole
from ranks import on_ranks, rank
from reference import assert_close, assert_same, pick


def import_deepspeed():
    """On a rank. Its shared-memory operator would need a compiler, and gloo does that job."""
    world = str(dist.get_world_size())
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=world)
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
    # DeepSpeed takes float16 only on a CPU that is fast at it. Any CPU can compute it.
    patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True).start()
    return deepspeed


def job(stage, precision="float32", seed=0):
    """The optimizer has two groups, and DeepSpeed steps it once for each."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": precision == "bfloat16"},
        "fp16": {"enabled": precision == "float16", "initial_scale_power": 4},
    }
    return {"model": model, "optimizer": torch.optim.AdamW(groups, lr=0.05), "config": config}


def compute_loss(engine, batch):
    generator = torch.Generator().manual_seed(2 * batch + rank())
    inputs = torch.randn(3, 4, generator=generator).to(engine.module[0].weight.dtype)
    return (engine(inputs).float() - 1).square().mean()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_the_recipe_is_right_and_resumes(stage, precision, tmp_path):
    deepspeed = import_deepspeed()
    initialize = deepspeed.initialize
    os.chdir(tmp_path)
    seen = []  # each set of weights that the model has had
    batches = itertools.count()

    def note_weights(model, _):
        weights = whole(model)
        if not seen or not torch.equal(weights["2.bias"], seen[-1]["2.bias"]):
            seen.append(weights)

    def overflow_once(_, __, output):
        return output * (math.inf if next(batches) == 4 and precision == "float16" else 1)

    def initialize_this_case(model, optimizer, config):
        """Run the script's model with this case's stage and precision, and watch its weights."""
        model.register_forward_pre_hook(note_weights)
        model.register_forward_hook(overflow_once)
        # DeepSpeed steps an optimizer once for each of its groups, so give it two.
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=optimizer.defaults["lr"])
        return initialize(model=model, optimizer=optimizer, config=config | settings)

    settings = pick(job(stage, precision)["config"], ["zero_optimization", "bf16", "fp16"])
    with patch.object(deepspeed, "initialize", initialize_this_case):
        for _ in range(2):  # the second run resumes
            names = run_example("docs/deepspeed.md", "DeepSpeed")
    ema, model = names["ema"], names["model"]
    seen.append(whole(model))

    expected = {name: value.double() for name, value in seen[0].items()}
    for n, live in enumerate(seen[1:], 1):
        weight = 1 - schedules.Rational(0.9999)(n)
        expected = {k: v.lerp(live[k].double(), weight) for k, v in expected.items()}
    assert ema.step == len(seen) - 1 == (39 if precision == "float16" else 40)
    assert_close(ema.weights(), expected)
    exported = load_file("runs/deepspeed/ema.safetensors")
    assert_same(exported, {k: v.to(model[0].weight.dtype) for k, v in ema.weights().items()})
    with ema.apply_to_model():
        assert_same(model, exported)
    assert_same(model, seen[-1])


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_attach_is_refused_after_initialize_and_at_the_first_step_if_it_came_before(stage):
    deepspeed = import_deepspeed()
    given = job(stage)
    EMA(given["model"]).attach(given["optimizer"])
    engine, wrapper, *_ = deepspeed.initialize(**given)
    for optimizer in (wrapper, given["optimizer"]):
        with pytest.raises(ValueError, match=r"update\(\) after .*engine.step"):
            EMA(engine).attach(optimizer)
    with pytest.raises(ValueError, match="holds none of the averaged parameters"):
        for batch in range(2):
            engine.backward(compute_loss(engine, batch))
            engine.step()


@on_ranks(2)
def test_a_cast_inside_a_swap_leaves_the_weights_in_deepspeeds_flat_buffer():
    def run(casts):
        given = job(1, "bfloat16")
        given["config"]["data_types"] = {"grad_accum_dtype": "fp32"}
        engine, *_ = import_deepspeed().initialize(**given)
        ema = EMA(engine)
        for batch in range(8):
            engine.backward(compute_loss(engine, batch))
            engine.step()
            if batch == 3:
                ema.update()
                with ema.apply_to_model():
                    engine.module.to(torch.float32 if casts else torch.bfloat16)
        return engine.module

    assert_same(run(casts=True), run(casts=False))


@on_ranks(2)
def test_an_average_that_was_saved_with_the_engines_names_opens_by_the_upgrade_step(tmp_path):
    engine, *_ = import_deepspeed().initialize(**job(2))
    saved = EMA(nn.ModuleDict({"module": job(2, seed=1)["model"]}))  # the names that 0.2 gave
    saved.update()
    path = checkpoint.save({"ema": saved}, tmp_path, step=1)
    with pytest.raises(EMAError, match="lacks"):
        checkpoint.load({"ema": EMA(engine)}, path)
    (ema := EMA(engine)).load_weights(path)
    assert_same({f"module.{k}": v for k, v in ema.weights().items()}, saved.weights())
    assert ema.step == 1
