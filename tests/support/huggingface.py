"""A tiny language model, and accelerate's FSDP path on CPU ranks."""

import os

import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from transformers import LlamaConfig, LlamaForCausalLM

from ranks import rank, world_size

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
TOKENS = torch.randint(11, (24, 6), generator=torch.Generator().manual_seed(0))


def needs_class(name):
    """Return a mark that skips a test if the installed transformers has no class `name`."""
    is_missing = name not in dir(transformers)
    return pytest.mark.skipif(is_missing, reason=f"this transformers has no {name}")


def llama(seed=0):
    """Return a tiny Llama whose output layer is tied to its embedding."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 9, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def as_launched(fsdp):
    """Set up this process for good, as `accelerate launch` would.

    On CPU, accelerate runs DDP even if it is asked for FSDP. With `fsdp`, a patch makes it take
    its FSDP path all the same.
    """
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), MASTER_ADDR="localhost")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size())))
    os.environ["ACCELERATE_USE_CPU"] = "true"
    original = AcceleratorState.__init__

    def take_the_fsdp_path(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, **kwargs)
        fsdp_plugin = fsdp_plugin or vars(state).get("fsdp_plugin")
        if fsdp and fsdp_plugin:
            state.distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = take_the_fsdp_path


def make_accelerator(layout, **options):
    """Return an accelerator for "plain", "ddp" or "fsdp". This sets up the process for good."""
    if layout != "plain":
        as_launched(fsdp=layout == "fsdp")
    if layout == "fsdp":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=2, cpu_ram_efficient_loading=False
        )
    return Accelerator(cpu=True, **options)
