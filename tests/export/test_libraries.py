"""Exported folders open in the model's own library, and give the outputs seen in the swap."""

import json
import os

import peft
import pytest
import torch
import transformers
from diffusers import UNet2DModel
from diffusers.loaders import PeftAdapterMixin
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from fsdp_ema import EMA, checkpoint, cli
from huggingface import IS_TRANSFORMERS_4, TOKENS, llama, logits
from manual import run_example
from models import follow, mesh
from ranks import barrier, on_shared_ranks, rank
from reference import read_export
from spies import no_warnings


class Adaptable(UNet2DModel, PeftAdapterMixin):
    pass


def unet(kind=UNet2DModel):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "norm_num_groups": 2, "attention_head_dim": 2}
    return kind(4, layers_per_block=1, **blocks, **sizes)


@torch.no_grad()
def denoised(model):
    return model(torch.linspace(-1, 1, 48).view(1, 3, 4, 4), 3).sample


def export_and_look(model, look, folder, **options):
    """The outputs of the average, which differ from those of the live weights."""
    ema = EMA(fully_shard(model, mesh=mesh()), 0.5)
    follow(model, range(4), ema)
    assert all(isinstance(value, DTensor) for value in ema.weights().values())
    with ema.apply_to_model():
        seen = look(model)
    assert not torch.allclose(look(model), seen, atol=1e-4)
    with no_warnings():
        ema.export(folder, **options)
    return seen


@pytest.mark.parametrize("max_shard_size", ["5GB", 700])
@on_shared_ranks(2)
def test_transformers(max_shard_size, tmp_path):
    seen = export_and_look(llama(), logits, tmp_path, max_shard_size=max_shard_size)
    opened, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert opened.config.architectures == ["LlamaForCausalLM"]
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert (tmp_path / "model.safetensors.index.json").exists() == (max_shard_size == 700)
    torch.testing.assert_close(logits(opened), seen)


def test_a_tie_that_the_config_does_not_know_loses_no_weight(tmp_path):
    model = llama()
    model.config.tie_word_embeddings = False
    opened = AutoModelForCausalLM.from_pretrained(EMA(model).export(tmp_path))
    assert torch.equal(opened.lm_head.weight, model.lm_head.weight)


@on_shared_ranks(0)
def test_a_cast_export_opens_in_its_own_dtype(tmp_path):
    EMA(llama()).export(tmp_path, dtype=torch.bfloat16)
    options = {"torch_dtype": "auto"} if IS_TRANSFORMERS_4 else {}  # its default is float32
    assert AutoModelForCausalLM.from_pretrained(tmp_path, **options).dtype == torch.bfloat16


@pytest.mark.parametrize("max_shard_size", ["5GB", 4000])
@on_shared_ranks(2)
def test_diffusers(max_shard_size, tmp_path):
    seen = export_and_look(unet(), denoised, tmp_path, max_shard_size=max_shard_size)
    opened, report = UNet2DModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "UNet2DModel"
    torch.testing.assert_close(denoised(opened), seen)


@on_shared_ranks(2)
def test_a_diffusers_adapter(tmp_path):
    model, opened = unet(Adaptable), unet(Adaptable)
    model.add_adapter(LoraConfig(r=3, lora_alpha=6, target_modules=["to_q", "to_v"]))
    seen = export_and_look(model, denoised, tmp_path)
    opened.load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    torch.testing.assert_close(denoised(opened), seen)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("get_peft_model", {}),
        ("get_peft_model", {"use_dora": True, "modules_to_save": ["norm"]}),
        ("add_adapter", {}),
    ],
)
@on_shared_ranks(2)
def test_peft(way, options, tmp_path):
    def adapted():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        config = LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
        if way == "get_peft_model":
            return get_peft_model(model, config, adapter_name="mine")
        model.add_adapter(config, "mine")
        return model

    llama().save_pretrained(tmp_path / "base")
    barrier()
    seen = export_and_look(adapted(), logits, tmp_path / "adapter")
    with no_warnings():  # peft warns of missing keys
        opened = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(opened), seen)
    if rank() == 0:
        opened.save_pretrained(tmp_path / "theirs")
        ours, theirs = (
            tmp_path / name / "adapter_model.safetensors" for name in ("adapter", "theirs")
        )
        assert load_file(ours).keys() == load_file(theirs).keys()


@on_shared_ranks(2)
def test_the_lora_example_in_the_docs(tmp_path):
    def train_twice(model, optimizer):
        for _ in range(2):
            model(input_ids=TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()

    os.chdir(tmp_path)
    given = {"base": llama(), "torch": torch, "train": train_twice}
    names = run_example("docs/lora.md", "LoRA", **given)
    assert names["ema"].step == 2
    assert all("lora_" in name for name in names["ema"].weights())
    with names["ema"].apply_to_model() as model:
        seen = logits(model)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(llama(), "adapter")), seen)


def test_float16_leaves_in_float32_what_transformers_keeps_so():
    config = transformers.T5Config(vocab_size=11, d_model=8, d_kv=2, d_ff=6, num_layers=1)
    streamed = EMA(transformers.T5EncoderModel(config)).stream(dtype=torch.float16)
    kept = [key for key, value in streamed if value.dtype == torch.float32]
    assert kept == ["encoder.block.0.layer.1.DenseReluDense.wo.weight"]


@pytest.mark.skipif(IS_TRANSFORMERS_4, reason="transformers 4 keeps none of DeepSeek in float32")
def test_a_narrower_dtype_leaves_in_float32_what_transformers_keeps_so(tmp_path):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    sizes = {"vocab_size": 11, "hidden_size": 8, "moe_intermediate_size": 4, "num_hidden_layers": 1}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    heads = {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 4,
        "kv_lora_rank": 4,
    }
    config = DeepseekV3Config(**sizes, **experts, **heads, first_k_dense_replace=0)
    model = DeepseekV3ForCausalLM(config)
    follow(model, range(4), ema := EMA(model, 0.5))
    full = ema.export(tmp_path / "full")
    theirs = DeepseekV3ForCausalLM.from_pretrained(full, dtype=torch.bfloat16).state_dict()
    kept = {key for key, value in theirs.items() if value.dtype == torch.float32}
    assert "model.layers.0.mlp.gate.e_score_correction_bias" in kept

    checkpoint.save({"model": model, "ema": ema}, tmp_path / "run", step=4)
    for command in (f"export {tmp_path}/run", f"merge {full} --out"):
        for out in ("out", "out.safetensors"):
            assert cli.main(f"{command} {tmp_path}/{command[0]}{out} --dtype bf16".split()) == 0
    results = [read_export(path) for path in tmp_path.glob("?out*")]
    results.append(read_export(ema.export(tmp_path / "half", dtype=torch.bfloat16)))
    results.append(dict(ema.stream(dtype=torch.bfloat16)))
    assert len(results) == 6
    for result in results:
        assert {key for key, value in result.items() if value.dtype == torch.float32} == kept


def test_what_a_module_keeps_in_float32_says_nothing_of_one_with_a_longer_name(tmp_path):
    model = torch.nn.ModuleDict({"encoder": llama(), "encoder_2": llama()})
    model["encoder"]._keep_in_fp32_modules_strict = ["lm_head"]
    written = read_export(EMA(model).export(tmp_path / "a.safetensors", dtype=torch.bfloat16))
    assert written["encoder.lm_head.weight"].dtype == torch.float32
    assert written["encoder_2.lm_head.weight"].dtype == torch.bfloat16


def test_a_peft_model_is_saved_and_exported_with_no_network(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "base")
    monkeypatch.setattr(peft.utils.save_and_load, "check_file_exists_on_hf_hub", None)
    for name, size in (("a/hub-name", 11), (str(tmp_path / "base"), 12)):
        (base := llama()).resize_token_embeddings(size)
        base.name_or_path = name
        model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
        follow(model, range(4), ema := EMA(model, 0.5))
        checkpoint.save({"ema": ema, "model": model}, tmp_path / "run", step=4)
        assert cli.main(["export", f"{tmp_path}/run", f"{tmp_path}/out"]) == 0
        exported = read_export(tmp_path / "out/adapter_model.safetensors")
        assert any("embed_tokens" in key for key in exported) == (size == 12)
