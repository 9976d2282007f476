"""The reference adapter that `reference_ema=` adds for TRL. `tests/trainers` runs TRL itself."""

from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model

from fsdp_ema.integrations import _trl_reference
from huggingface import llama
from spies import no_warnings


def test_adding_it_keeps_the_random_state_and_touches_no_gpu_that_the_model_is_not_on():
    model = get_peft_model(llama(), LoraConfig(target_modules=["q_proj"]))
    before = torch.get_rng_state()
    # A simulation of a node with 8 GPUs: reading the state of any of them would raise here.
    with patch.object(torch.cuda, "device_count", lambda: 8), no_warnings():
        _trl_reference._add_reference_adapter(model)
    assert "ref" in model.peft_config and torch.equal(torch.get_rng_state(), before)
