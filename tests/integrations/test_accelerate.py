"""The recipes for accelerate, under its FSDP2 path."""

import pytest
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA
from huggingface import TOKENS, as_launched, llama
from manual import run_example
from models import adam
from ranks import on_ranks, rank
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
