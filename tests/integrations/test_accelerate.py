"""The recipes for accelerate, under its FSDP2 path."""

import os

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA, schedules
from huggingface import TOKENS, as_launched, llama
from manual import run_example
from models import adam, drift, follow, whole
from ranks import barrier, on_ranks, rank
from reference import Reference, assert_close, assert_same


def start(recipe, seed):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
    accelerator = Accelerator(gradient_accumulation_steps=4, fsdp_plugin=plugin)
    model = llama(seed)
    if recipe == "hooks":
        given = {"accelerator": accelerator, "model": model, "optimizer": adam(model)}
        names = run_example("docs/integrations.md", "accelerate", **given)
        return accelerator, names["model"], names["optimizer"], names["ema"]
    model, optimizer = accelerator.prepare(model, adam(model))
    ema = EMA(model, 0.99, mode="full")
    ema.attach(optimizer)
    accelerator.register_for_checkpointing(ema)
    return accelerator, model, optimizer, ema


def train(accelerator, model, optimizer, ema, *after_each_step):
    for tokens in TOKENS[rank() :: 2, None]:
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        for call in after_each_step if accelerator.sync_gradients else ():
            call()


@pytest.mark.parametrize("recipe", ["hooks", "register_for_checkpointing"])
@on_ranks(2)
def test_accumulation_save_state_and_load_state(recipe, tmp_path):
    as_launched(fsdp=True)
    accelerator, model, _, ema = first = start(recipe, seed=0)
    assert isinstance(model.lm_head.weight, DTensor)
    reference = Reference(model, 0.99)
    train(*first, reference.update)
    assert ema.num_updates == 3
    assert_close(ema.weights(), reference.average)
    accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    train(*first)

    resumed = start(recipe, seed=1)
    resumed[0].load_state(tmp_path)
    train(*resumed)
    assert_same(resumed[1], model)
    assert_same(resumed[3].weights(), ema.weights())
    assert resumed[3].step == 6


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
    return UNet2DModel(sample_size=4, attention_head_dim=2, **blocks, **sizes)


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("warmup", [False, True])
def test_the_manuals_settings_give_the_average_of_diffusers(warmup, after):
    model = nn.Linear(3, 3)
    shape = {"inv_gamma": 2, "power": 0.75, "min_decay": 0.3 * warmup}
    theirs = EMAModel(
        model.parameters(), 0.5, update_after_step=after, use_ema_warmup=warmup, **shape
    )
    if warmup:
        ours = EMA(model, schedules.Warmup(0.5, **shape), start_step=after)
    else:
        ours = EMA(model, schedules.Rational(0.5), start_step=after + 1)
    for step in range(15):
        follow(model, [step], ours), theirs.step(model.parameters())
        assert_close(
            ours.weights(), dict(zip(["weight", "bias"], theirs.shadow_params, strict=True))
        )


@pytest.mark.parametrize("old_run", [None, "old"])
@on_ranks(2)
def test_the_diffusers_recipe_goes_on_from_their_folder_and_ends_in_a_pipeline(old_run, tmp_path):
    as_launched(fsdp=True)
    os.chdir(tmp_path)
    plain, scheduler = unet(0), DDPMScheduler(10)
    theirs = EMAModel(plain.parameters(), 0.9999, model_cls=UNet2DModel, model_config=plain.config)
    for step in range(5) if old_run else ():
        drift(plain, step), theirs.step(plain.parameters())
    if old_run and rank() == 0:
        theirs.save_pretrained("old/unet_ema")
    barrier()

    def train_both(model, optimizer):
        assert isinstance(model.conv_in.weight, DTensor)
        for _ in range(3):
            accelerator.backward(model(torch.ones(2, 3, 4, 4), 1).sample.square().mean())
            optimizer.step(), optimizer.zero_grad()
            plain.load_state_dict(whole(model)), theirs.step(plain.parameters())
        torch.manual_seed(0)

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
    accelerator, model = Accelerator(fsdp_plugin=plugin), unet(1)
    given = {
        "accelerator": accelerator,
        "unet": model,
        "optimizer": adam(model),
        "train": train_both,
    }
    given |= {"DDPMPipeline": DDPMPipeline, "UNet2DModel": UNet2DModel, "scheduler": scheduler}
    images = run_example("docs/integrations.md", "diffusers", old_run=old_run, **given)["images"]
    barrier()
    shipped = DDPMPipeline.from_pretrained("pipeline")
    theirs.copy_to(plain.parameters())
    assert_close(shipped.unet, plain)
    torch.manual_seed(0)
    assert shipped(num_inference_steps=10, output_type="np").images == pytest.approx(
        images, abs=1e-4
    )
