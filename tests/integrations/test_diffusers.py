"""The manual's recipe for diffusers, in the shape of diffusers' own training scripts."""

import json
import os
import warnings
from ast import literal_eval

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA, EMAError, EMAWarning
from fsdp_ema.integrations.accelerate import prepare_ema
from huggingface import make_accelerator
from manual import run_example
from models import adam, drift, follow, whole
from ranks import barrier, on_ranks, rank, run
from reference import assert_close, assert_same


def unet(seed, channels=4):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [channels], "norm_num_groups": 2, "layers_per_block": 1}
    return UNet2DModel(sample_size=4, attention_head_dim=2, **blocks, **sizes)


def their_average(model):
    return EMAModel(model.parameters(), 0.9999, model_cls=UNet2DModel, model_config=model.config)


def register_the_scripts_hooks(accelerator):
    """Store the model as a folder `unet`, in place of accelerate's file, as those scripts do."""

    def save(models, weights, folder):
        accelerator.unwrap_model(models[0]).save_pretrained(f"{folder}/unet")
        weights.clear()

    def load(models, folder):
        saved = UNet2DModel.from_pretrained(folder, subfolder="unet")
        accelerator.unwrap_model(models.pop()).load_state_dict(saved.state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("warmup", [False, True])
def test_the_manuals_settings_give_the_average_of_diffusers(warmup, after):
    model = nn.Linear(3, 3)
    shape = {"inv_gamma": 2, "power": 0.75, "min_decay": 0.3 * warmup}
    theirs = EMAModel(
        model.parameters(), 0.5, update_after_step=after, use_ema_warmup=warmup, **shape
    )
    config = {"decay": {"type": "rational", "max_decay": 0.5}, "start_step": after + 1}
    if warmup:
        config = {"decay": {"type": "warmup", "max_decay": 0.5, **shape}, "start_step": after}
    ours = EMA.from_config(model, config)
    for step in range(15):
        follow(model, [step], ours), theirs.step(model.parameters())
        assert_close(
            ours.weights(), dict(zip(["weight", "bias"], theirs.shadow_params, strict=True))
        )


def three_runs(layout, folder):
    """Run the old script with `EMAModel`. Then run the recipe from its state, and from our own."""
    os.chdir(folder)
    plain, scheduler = unet(0), DDPMScheduler(10)
    theirs = their_average(plain)  # goes on through all three runs, as the reference

    def start(seed):
        accelerator, model = make_accelerator(layout), unet(seed)
        if layout != "fsdp":
            register_the_scripts_hooks(accelerator)
        return accelerator, model, adam(model)

    def train(model, optimizer):
        bare = accelerator.unwrap_model(model)
        assert isinstance(bare.conv_in.weight, DTensor) == (layout == "fsdp")
        assert_same(bare, plain)  # a resume has brought the live weights back
        for _ in range(3):
            accelerator.backward(model(torch.ones(2, 3, 4, 4), 1).sample.square().mean())
            optimizer.step(), optimizer.zero_grad()
            plain.load_state_dict(whole(bare)), theirs.step(plain.parameters())
        torch.manual_seed(0)

    accelerator, *rest = start(seed=0)
    train(*accelerator.prepare(*rest))
    if rank() == 0 or layout == "fsdp":
        accelerator.save_state("old")
    if rank() == 0:
        theirs.save_pretrained("old/unet_ema")

    for resume_from in ("old", "checkpoint"):
        barrier()
        accelerator, model, optimizer = start(seed=1)
        given = {"accelerator": accelerator, "unet": model, "optimizer": optimizer, "train": train}
        heading = "Replace `EMAModel` in your script"
        ema = run_example("docs/diffusers.md", heading, resume_from=resume_from, **given)["ema"]
        assert ema.step == theirs.optimization_step
        with ema.apply_to_model():
            pipeline = DDPMPipeline(accelerator.unwrap_model(model), scheduler)
            images = pipeline(num_inference_steps=10, output_type="np").images
        assert_same(model, plain)  # the validation has left the live weights alone
    ema.export("unet_ema")
    theirs.copy_to(plain.parameters())
    return plain.state_dict(), images


@pytest.mark.parametrize(("layout", "world"), [("plain", 0), ("ddp", 2), ("fsdp", 2)])
def test_the_recipe_resumes_their_state_and_ours_and_ends_in_a_pipeline(layout, world, tmp_path):
    expected, images = run(world, three_runs, layout, tmp_path)[0]
    shipped = DDPMPipeline(UNet2DModel.from_pretrained(tmp_path / "unet_ema"), DDPMScheduler(10))
    assert_close(shipped.unet, expected)
    torch.manual_seed(0)
    shipped_images = shipped(num_inference_steps=10, output_type="np").images
    assert shipped_images == pytest.approx(images, abs=1e-4)


@on_ranks(0)
def test_only_the_one_average_of_this_model_is_taken_from_their_state(tmp_path):
    def load(**options):
        accelerator, model = make_accelerator("plain"), unet(1)
        register_the_scripts_hooks(accelerator)
        ema = prepare_ema(accelerator, *accelerator.prepare(model, adam(model)), **options)
        accelerator.load_state(tmp_path)
        return ema

    def save_theirs(name, model):
        theirs = their_average(model)
        theirs.step(model.parameters())
        theirs.save_pretrained(tmp_path / name)

    accelerator, model = make_accelerator("plain"), unet(0)
    accelerator.prepare(model, adam(model))
    accelerator.save_state(tmp_path)
    save_theirs("unet", model)  # a model that started from an average has a count in its config
    save_theirs("vae_ema", model)
    config = tmp_path / "vae_ema/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "VQModel"}))
    with pytest.warns(EMAWarning, match="holds no average"):
        assert load().step == 0

    save_theirs("wide_ema", unet(2, channels=6))
    with pytest.raises(EMAError, match=r"wide_ema is an average of diffusers.*cannot be used"):
        load()
    drift(model, 0), save_theirs("unet_ema", model)
    with pytest.raises(EMAError, match=r"unet_ema, wide_ema .*unclear.*name="):
        load()
    assert_same(load(name="unet_ema").weights(), model)


def old_state(folder, *models, **settings):
    """Save the state of a script whose `EMAModel` has averaged the first model, and return that."""
    accelerator = make_accelerator("plain")
    accelerator.prepare(*models)
    accelerator.save_state(folder)
    first = models[0]
    theirs = EMAModel(
        first.parameters(), model_cls=UNet2DModel, model_config=first.config, **settings
    )
    for step in range(5):
        drift(first, step), theirs.step(first.parameters())
    theirs.save_pretrained(folder / "unet_ema")
    return theirs


@on_ranks(0)
def test_a_second_model_of_the_same_class_never_gets_the_first_ones_average(tmp_path):
    def load(generators_name):
        accelerator = make_accelerator("plain")
        generator, critic = accelerator.prepare(unet(2), unet(3))
        generators = prepare_ema(accelerator, generator, adam(generator), name=generators_name)
        critics = prepare_ema(accelerator, critic, adam(critic), name="critic_ema")
        accelerator.load_state(tmp_path)
        return generators, critics

    old_state(tmp_path, unet(0), unet(1))
    with pytest.raises(EMAError, match="unclear which model"):
        load("ema")
    with pytest.warns(EMAWarning, match="no average 'critic_ema'"):
        generators, critics = load("unet_ema")
    assert_same(generators.weights(), UNet2DModel.from_pretrained(tmp_path / "unet_ema"))
    assert_same(critics.weights(), unet(1))


@pytest.mark.parametrize("warmup", [False, True])
@on_ranks(0)
def test_other_settings_get_a_warning_with_the_config_that_goes_on_as_they_did(warmup, tmp_path):
    def load(config):
        accelerator = make_accelerator("plain")
        model = accelerator.prepare(unet(1))
        ema = prepare_ema(accelerator, model, optimizer := adam(model), config)
        accelerator.load_state(tmp_path)
        return model, optimizer, ema

    settings = {"decay": 0.99, "update_after_step": 1, "use_ema_warmup": warmup, "power": 0.75}
    theirs = old_state(tmp_path, unet(0), **settings)
    with pytest.warns(EMAWarning, match="To go on as that run did") as caught:
        load(True)
    advice = str(caught.pop(EMAWarning).message).partition("prepare_ema() ")[2]
    with warnings.catch_warnings():
        warnings.simplefilter("error", EMAWarning)
        model, optimizer, ema = load(literal_eval(advice.removesuffix(".")))
    optimizer.step(), theirs.step(model.parameters())
    names = [name for name, _ in model.named_parameters()]
    assert_close(ema.weights(), dict(zip(names, theirs.shadow_params, strict=True)))

    if not warmup:
        old_state(tmp_path, unet(0), min_decay=0.9)
        with pytest.warns(EMAWarning, match=r"has min_decay=0\.9"):
            load({"start_step": 1})
