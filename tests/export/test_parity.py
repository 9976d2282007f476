"""A folder, from the run or from the command, is what the model's own library would write."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import diffusers
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from peft import AdaLoraConfig, IA3Config, LoHaConfig, LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard

from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.cli import like
from fsdp_ema.posthoc import PostHocEMA
from huggingface import llama, needs_class
from manual import run_example
from models import follow, mesh
from ranks import barrier, on_ranks, on_shared_ranks, rank
from reference import assert_same, files

BLOCK = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**BLOCK, "vocab_size": 11, "num_key_value_heads": 2, "pad_token_id": 0}
IMAGE = {**BLOCK, "image_size": 4, "patch_size": 2}
STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 12))
}
CONVOLUTIONS = {"block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 6}


def made(name, **options):
    def make():
        kind = getattr(hf, name)
        return kind(kind.config_class(**options))

    return make


def with_adapter(make):
    (model := make()).add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    return model


MODELS = {
    "llama": llama,
    "gpt2": made("GPT2LMHeadModel", vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=4),
    "gpt_neox": made("GPTNeoXForCausalLM", **TEXT),
    "bert": made("BertForMaskedLM", **TEXT, max_position_embeddings=4),
    "mixtral": made("MixtralForCausalLM", **TEXT, num_local_experts=3),
    "qwen3_moe": made("Qwen3MoeForCausalLM", **TEXT, num_experts=3, moe_intermediate_size=6),
    "vit": made("ViTForImageClassification", **IMAGE),
    "resnet": made("ResNetModel", embedding_size=4, hidden_sizes=[8], depths=[1]),
    "clip": made("CLIPModel", text_config=TEXT, vision_config=IMAGE, projection_dim=4),
    "llava": made(
        "LlavaForConditionalGeneration",
        text_config={**TEXT, "model_type": "llama"},
        vision_config={**IMAGE, "model_type": "clip_vision_model"},
    ),
    "whisper": made(
        "WhisperForConditionalGeneration",
        **STACKS,
        **{"vocab_size": 11, "d_model": 8, "pad_token_id": 0, "num_mel_bins": 4},
        **{"max_source_positions": 4, "max_target_positions": 4},
    ),
    "wav2vec2": made(
        "Wav2Vec2ForCTC",
        **TEXT,
        **{"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]},
        **{"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2},
    ),
    "t5": made(
        "T5ForConditionalGeneration", vocab_size=11, d_model=8, d_kv=2, d_ff=6, num_layers=1
    ),
    "bart": made("BartForConditionalGeneration", **STACKS, vocab_size=11, d_model=8),
    "unet": lambda: diffusers.UNet2DModel(
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        **CONVOLUTIONS,
        attention_head_dim=2,
    ),
    "vae": lambda: diffusers.AutoencoderKL(**CONVOLUTIONS),
    "dit": lambda: diffusers.DiTTransformer2DModel(**HEADS, sample_size=4, num_embeds_ada_norm=3),
    "lora": lambda: get_peft_model(
        llama(), LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["norm"])
    ),
    "ia3": lambda: get_peft_model(llama(), IA3Config(task_type="CAUSAL_LM")),
    "add_adapter": lambda: with_adapter(llama),
}


def contents(folder):
    """Each file, as what it means."""
    found = {}
    for file in folder.iterdir():
        if file.suffix == ".safetensors":
            tensors = load_file(file).items()
            found[file.name] = {key: (value.dtype, value.tolist()) for key, value in tensors}
        else:
            found[file.name] = (
                json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()
            )
    return found


def assert_alike(found, expected):
    assert found.keys() == expected.keys(), f"{sorted(found)} are not {sorted(expected)}"
    for name, value in expected.items():
        keys = value.keys() | found[name].keys() if isinstance(value, dict) else ()
        differing = [key for key in keys if found[name].get(key) != value.get(key)]
        assert found[name] == value, f"{name} differs in {differing}"


def averaged_twins(make):
    """A sharded model with its EMA, and an unsharded one that is the average."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    model, plain = models
    scalars = {parameter for parameter in model.parameters() if not parameter.ndim}
    ema = EMA(fully_shard(model, mesh=mesh(), ignored_params=scalars), 0.5)
    before = [parameter.detach().clone() for parameter in plain.parameters()]
    follow(model, [0], ema), follow(plain, [0])
    for parameter, start in zip(plain.parameters(), before, strict=True):
        parameter.data = start.lerp(parameter.data, 0.5)
    return model, ema, plain


MARKS = {"qwen3_moe": needs_class("Qwen3MoeForCausalLM")}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in MODELS])
@on_ranks(2)
def test_the_run_and_the_command_write_the_folder_of_save_pretrained(name, tmp_path):
    model, ema, plain = averaged_twins(MODELS[name])
    size = 3000 if name in ("llama", "bert", "vae", "t5") else "5GB"
    ema.export(tmp_path / "run", max_shard_size=size)
    checkpoint.save({"model": model, "ema": ema}, tmp_path / "ours", step=1)
    dcp.save({"model": checkpoint.ModelState(model), "ema": ema}, checkpoint_id=tmp_path / "other")
    if rank():
        return
    torch.distributed.destroy_process_group()  # or save_pretrained would wait for the other rank
    plain.save_pretrained(tmp_path / "library", max_shard_size=size)
    expected = contents(tmp_path / "library")
    assert_alike(contents(tmp_path / "run"), expected)
    for source, flags in (("ours", []), ("other", ["--like", f"{tmp_path}/library"])):
        out = tmp_path / f"from-{source}"
        assert (
            cli.main(
                ["export", f"{tmp_path}/{source}", str(out), f"--max-shard-size={size}", *flags]
            )
            == 0
        )
        assert_alike(
            contents(out), {k: v for k, v in expected.items() if k != "README.md" or not flags}
        )


def test_an_adapter_of_a_model_whose_keys_transformers_renames(tmp_path):
    model = with_adapter(MODELS["llava"])
    model.save_pretrained(tmp_path / "library")
    expected = contents(tmp_path / "library")
    assert_alike(contents((ema := EMA(model)).export(tmp_path / "run")), expected)
    checkpoint.save({"model": model, "ema": ema}, tmp_path / "root", step=0)
    assert cli.main(f"export {tmp_path}/root {tmp_path}/out --like {tmp_path}/library".split()) == 0
    assert_alike(contents(tmp_path / "out"), expected)


def test_like_takes_the_recorded_conversion_if_the_installed_transformers_has_none(tmp_path):
    """As when the run had another major version of transformers, with other modules."""
    model = MODELS["mixtral"]()
    model.save_pretrained(tmp_path / "library")
    checkpoint.save({"model": model, "ema": EMA(model)}, tmp_path / "run", step=0)
    with patch.object(like, "describe_by_config", return_value=None):
        assert (
            cli.main(f"export {tmp_path}/run {tmp_path}/out --like {tmp_path}/library".split()) == 0
        )
    assert_alike(contents(tmp_path / "out"), contents(tmp_path / "library"))


CODE = """
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

class TinyConfig(PretrainedConfig):
    model_type = "tiny"

class Tiny(PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.Linear(3, 3)
        self.post_init()
"""


@on_ranks(2)
def test_the_code_of_a_custom_model_is_copied(tmp_path):
    (own := tmp_path / str(rank())).mkdir()
    (own / "modeling_tiny.py").write_text(CODE)
    pytest.MonkeyPatch().syspath_prepend(own)
    from modeling_tiny import Tiny, TinyConfig

    TinyConfig.register_for_auto_class(), Tiny.register_for_auto_class("AutoModel")
    _, ema, plain = averaged_twins(lambda: Tiny(TinyConfig()))
    ema.export(tmp_path / "run")
    torch.distributed.destroy_process_group()
    plain.save_pretrained(own / "library")
    assert contents(tmp_path / "run") == contents(own / "library")
    assert "modeling_tiny.py" in contents(tmp_path / "run")


@on_shared_ranks(2)
def test_the_config_names_the_models_own_class_under_other_wrappers(tmp_path):
    replicated, simple = replicate(llama()), llama()
    simple.__class__ = type("SimpleFSDPLlamaForCausalLM_1", (type(simple),), {})
    for model in (replicated, simple):
        assert type(model).__name__ != "LlamaForCausalLM"
        config = contents(EMA(model).export(tmp_path))["config.json"]
        assert config["architectures"] == ["LlamaForCausalLM"]
        barrier()


@pytest.mark.filterwarnings("ignore:The fit for")
def test_the_command_never_leaves_a_folder_that_opens_with_other_weights(tmp_path, capsys):
    model, folder = MODELS["vae"](), tmp_path / "model"
    model.save_pretrained(folder)
    ema, posthoc = EMA(model, 0.5), PostHocEMA(model, tmp_path / "snapshots", snapshot_every=2)
    follow(model, range(2), ema, posthoc)
    dcp.save({"model": model, "ema": ema}, checkpoint_id=tmp_path / "other")
    before = files(folder)
    assert cli.main(["export", f"{tmp_path}/other", str(folder)]) == 1
    assert "--like" in capsys.readouterr().err and files(folder) == before
    assert cli.main(["export", f"{tmp_path}/other", str(folder), "--like", str(folder)]) == 0
    assert_same(type(model).from_pretrained(folder), ema.weights())
    for command in (f"posthoc {tmp_path}/snapshots --sigma-rel .1", f"merge {folder} {folder}"):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        assert cli.main([*command.split(), "--out", str(out)]) == 0
        expected = posthoc.synthesize(0.1) if "posthoc" in command else ema
        assert_same(type(model).from_pretrained(out), expected.weights())

    llama().save_pretrained(tmp_path / "llama")
    assert cli.main(["export", f"{tmp_path}/other", str(out), "--like", f"{tmp_path}/llama"]) == 1
    assert "no place for" in capsys.readouterr().err


def adapter_file(folder):
    return contents(folder)["adapter_model.safetensors"]


@pytest.mark.parametrize("stored_as", ["checkpoint", "folder"])
@pytest.mark.parametrize(
    "more",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [1]},
    ],
)
def test_like_refuses_to_leave_out_a_part_of_an_adapter(more, stored_as, tmp_path, capsys):
    smaller = {"r": 2, "target_modules": ["q_proj"]}
    get_peft_model(llama(), LoraConfig(**smaller)).save_pretrained(tmp_path / "smaller")
    model = get_peft_model(llama(), LoraConfig(**smaller | more))
    if stored_as == "folder":
        model.save_pretrained(tmp_path / "given")
    else:
        checkpoint.save({"model": model}, tmp_path / "given", step=1)
    command = f"merge {tmp_path}/given --out {tmp_path}/out --like {tmp_path}/smaller"
    assert cli.main(command.split()) == 1
    assert "no place for" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [LoraConfig, partial(AdaLoraConfig, total_step=9)])
def test_like_takes_a_whole_adapter_from_a_checkpoint(kind, tmp_path):
    model = get_peft_model(llama(), kind(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "library")
    checkpoint.save({"model": model}, tmp_path / "given", step=1)
    command = f"merge {tmp_path}/given --out {tmp_path}/out --like {tmp_path}/library"
    assert cli.main(command.split()) == 0
    assert adapter_file(tmp_path / "out") == adapter_file(tmp_path / "library")


@pytest.mark.parametrize("name", ["classifier", "dense", "LayerNorm", "bias"])
def test_like_takes_an_adapter_that_is_named_like_a_part_of_the_base(name, tmp_path):
    base = made("BertForSequenceClassification", **TEXT, max_position_embeddings=4)()
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["query"]), adapter_name=name)
    model.save_pretrained(tmp_path / "library")
    checkpoint.save({"model": model}, tmp_path / "given", step=1)
    command = f"merge {tmp_path}/given --out {tmp_path}/out --like {tmp_path}/library/{name}"
    assert cli.main(command.split()) == 0
    assert adapter_file(tmp_path / "out") == adapter_file(tmp_path / "library" / name)


@pytest.mark.parametrize("key", ["ema", "model"])
def test_like_with_tracked_only_takes_lora_and_refuses_to_drop_loha(key, tmp_path, capsys):
    def export(config, folder):
        model = get_peft_model(llama(), config(target_modules=["q_proj"], modules_to_save=["norm"]))
        model.save_pretrained(folder / "library")
        checkpoint.save({"model": model, "ema": EMA(model, 0.5)}, folder / "given", step=1)
        options = f"--like {folder}/library --key {key} --tracked-only"
        return cli.main(f"export {folder}/given {folder}/out {options}".split())

    assert export(LoraConfig, tmp_path / "lora") == 0
    assert adapter_file(tmp_path / "lora/out") == adapter_file(tmp_path / "lora/library")
    assert export(LoHaConfig, tmp_path / "loha") == 1
    assert "supports only LoRA" in capsys.readouterr().err


def test_like_leaves_out_another_adapter_and_never_mixes_two(tmp_path, capsys):
    model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "library")
    model.add_adapter("other", LoraConfig(r=2, target_modules=["v_proj"]))
    checkpoint.save({"model": model}, tmp_path / "given", step=1)
    command = f"merge {tmp_path}/given --out {tmp_path}/out --like {tmp_path}/library"
    assert cli.main(command.split()) == 0
    assert adapter_file(tmp_path / "out") == adapter_file(tmp_path / "library")

    both = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    get_peft_model(llama(), both).save_pretrained(tmp_path / "library")
    assert cli.main(command.split()) == 1
    assert "would mix the adapters" in capsys.readouterr().err


@on_shared_ranks(0)
def test_a_lora_average_is_shipped_merged_as_the_manual_says(tmp_path):
    pytest.MonkeyPatch().chdir(tmp_path)
    model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    follow(model, range(2), ema := EMA(model, 0.5))
    ema.export("adapter")
    run_example("docs/lora.md", "Merge the averaged adapter into its base", base=llama())
    merged, tokens = hf.AutoModelForCausalLM.from_pretrained("merged"), torch.arange(6)[None]
    assert type(merged.model.layers[0].self_attn.q_proj) is nn.Linear
    with ema.apply_to_model():
        torch.testing.assert_close(merged(tokens).logits, model(tokens).logits)
