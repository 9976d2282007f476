"""The manual's recipe in torchtitan's real `Trainer`, with its debug Llama on gloo."""

import dataclasses
import os
import types
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_ema import cli, schedules
from manual import run_example
from models import whole
from ranks import rank, run
from reference import Reference, assert_close, assert_same


class Batches:
    """Stands in for the data loader and its config: the same batch at every step."""

    def build(self, **_):
        return self

    def __iter__(self):
        tokens = torch.arange(2 * 17).view(2, 17)
        while True:
            yield (
                {"input": tokens[:, :-1], "positions": torch.arange(16).repeat(2, 1)},
                tokens[:, 1:],
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert not state


def attention(self, q_BLNH, k_BLNH, v_BLNH, *, scale=None, enable_gqa=False, **_):
    q, k, v = (each.transpose(1, 2) for each in (q_BLNH, k_BLNH, v_BLNH))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def make_trainer(folder, steps, tensor_parallel, model_only):
    """It has no CPU path, so its device, memory statistics and attention kernel are replaced."""
    os.environ["LOCAL_RANK"] = str(rank())
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache"), lambda *_: None),
        **{
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_name": lambda _: "cpu",
        },
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: defaultdict(int),
    )
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.models.llama3.config_registry import llama3_debugmodel
    from torchtitan.trainer import Trainer

    FlexAttention.forward, Decoder.get_attention_masks = attention, lambda *_, **__: None
    distributed.set_pg_timeouts = FSDPModule.set_gradient_divide_factor = lambda *_, **__: None
    config = llama3_debugmodel()
    config.dump_folder, config.debug.seed = str(folder), 0
    config.training = dataclasses.replace(
        config.training,
        **{"steps": steps, "seq_len": 16, "local_batch_size": 2},
        **{"disable_cuda_graphs": True, "mixed_precision_param": "float32"},
    )
    config.parallelism.tensor_parallel_degree = tensor_parallel
    config.parallelism.spmd_backend = "partial_dtensor"  # its default needs a newer torch
    config.checkpoint.enable, config.checkpoint.interval = True, 2
    config.checkpoint.last_save_model_only, config.checkpoint.keep_latest_k = model_only, 0
    type(config).to_dict = lambda _: {}
    config.dataloader = config.tokenizer = Batches()
    return Trainer(config)


def leg(folder, steps, tensor_parallel=1, model_only=False, start=None):
    """Trains by the recipe. Returns the reference average and the live weights."""
    os.chdir(folder)
    trainer = make_trainer(folder, steps, tensor_parallel, model_only)
    (model,) = trainer.model_parts

    def parameters(_):
        found = whole(dict(model.named_parameters()))
        return {
            name.replace("._checkpoint_wrapped_module", ""): value for name, value in found.items()
        }

    reference = Reference(model, schedules.Rational(0.9999), parameters)
    reference.average, reference.n = start or (reference.average, 0)
    trainer.optimizers.register_step_post_hook(lambda *_: reference.update())
    ema = run_example("docs/torchtitan.md", "torchtitan 0.3", trainer=trainer)["ema"]
    assert ema.step == steps and all(isinstance(each, DTensor) for each in ema.weights().values())
    assert_close(ema.weights(), reference.average)
    with ema.apply_to_model():
        in_their_names = trainer.checkpointer.sd_adapter.to_hf(whole(model))
    assert_same(load_file("ema/model.safetensors"), in_their_names)
    return (reference.average, reference.n), whole(model)


@pytest.mark.parametrize(("world", "tensor_parallel"), [(2, 1), (4, 2)])
def test_train_resume_on_other_ranks_and_export(world, tensor_parallel, tmp_path, capsys):
    average, _ = run(world, leg, tmp_path, 2, tensor_parallel)[0]
    _, live = run(6 - world, leg, tmp_path, 3, model_only=True, start=average)[0]
    assert "model.layers.0.self_attn.q_proj.weight" in load_file(tmp_path / "ema/model.safetensors")

    full, last, out = (
        str(tmp_path / n) for n in ("checkpoint/step-2", "checkpoint/step-3", "a.safetensors")
    )
    assert cli.main(["merge", last, "--out", out]) == 0
    assert_same(load_file(out), live)
    capsys.readouterr()
    assert cli.main(["inspect", full]) == 0
    assert "model '.'" in (shown := capsys.readouterr().out) and "average 'fsdp_ema'" in shown
    # Its state-dict hook splits a fused tensor, which takes the model's code.
    assert cli.main(["export", full, out, "--key", "fsdp_ema"]) == 1
    assert "state-dict hook" in capsys.readouterr().err
