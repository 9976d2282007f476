"""One config gives one average, in each trainer and through LightningCLI."""

import inspect
import sys

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from fsdp_ema import EMA, config, schedules
from fsdp_ema.integrations.lightning import EMACallback
from lightning_runs import batches, make_module, make_trainer
from manual import examples
from models import Net, adam, loss, whole
from posthoc_runs import snapshot_steps
from reference import Reference, assert_close, assert_same, pick

TEXT = """
enabled: "true"
decay: {type: power, sigma_rel: 1e-1}
update_after_step: 2e0
update_every: "2"
dtype: fp64
device: CPU
exclude: ["*.bias"]
validation: no
target: null
"""


def fit(folder, *callbacks, ckpt_path=None, epochs=1):
    module, trainer = make_module(), make_trainer(folder, *callbacks, max_epochs=epochs)
    trainer.fit(module, batches(6), batches(1), ckpt_path=ckpt_path)
    trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return module


def test_the_callback_lists_each_key_of_a_config():
    keywords = inspect.signature(EMACallback).parameters.keys()
    assert keywords - {"validate", "posthoc", "unknown"} == config._READERS.keys()
    for key in config._READERS.keys() - {"enabled", "validation", "update_after_step"}:
        value = {"dtype": torch.float64, "fused": True, "store_in_target": True}.get(key, 1)
        assert EMACallback(**{key: value})._options == {key: value}


@pytest.mark.parametrize("read", [yaml.safe_load, OmegaConf.create])
def test_a_config_as_keywords_gives_the_average_of_the_clean_keywords(read, tmp_path):
    clean = {"start_step": 2, "update_every": 2, "dtype": torch.float64, "exclude": "*.bias"}
    ours, expected = EMACallback(**read(TEXT)), EMACallback(schedules.Power(0.1), **clean)
    fit(tmp_path, ours, expected)
    assert_same(ours.ema.weights(), expected.ema.weights())
    assert (ours.validate, ours.ema.num_updates) == (False, 2)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"validation": "both"}, "only for the transformers trainer"),
        ({"validate": "both"}, "only for the transformers trainer"),
        ({"validate": True, "validation": False}, "they differ"),
        ({"validate": "often"}, "validate must be true or false"),
        ({"decya": 0.9}, "Did you mean 'decay'"),
        ({"decay": {"type": "powr"}}, "Did you mean 'power'"),
        ({"posthoc": {"every": 5}}, "posthoc has the unknown key"),
    ],
)
def test_a_bad_keyword_says_what_is_wrong(keywords, words):
    with pytest.raises(ValueError, match=words):
        EMACallback(**keywords)


@pytest.mark.parametrize("key", ["_target_", "_partial_", "class_path"])
def test_a_key_of_hydra_or_jsonargparse_is_not_taken_for_a_misspelling(key):
    with pytest.raises(ValueError, match=f"'{key}'. That key asks a tool") as caught:
        EMA.from_config(Net(), OmegaConf.create({key: "fsdp_ema.EMA", "decay": 0.9}))
    assert "Did you mean" not in str(caught.value)


def test_a_callback_that_is_turned_off_resumes_the_live_weights_and_keeps_its_place(tmp_path):
    def second():
        return EMACallback(0.5, validate=False)

    fit(tmp_path, EMACallback(0.9), second())
    unbroken = fit(tmp_path, unbroken_second := second(), epochs=2)
    off, resumed_second = EMACallback(0.9, enabled="false", posthoc=True), second()
    resumed = fit(tmp_path, off, resumed_second, ckpt_path=tmp_path / "1.ckpt", epochs=2)
    assert_same(resumed, unbroken)
    assert_same(resumed_second.ema.weights(), unbroken_second.ema.weights())
    assert off.ema is None and off.posthoc is None
    assert_same(fit(tmp_path, off, ckpt_path=tmp_path / "1.ckpt", epochs=2), unbroken)


class Module(pl.LightningModule):
    """Keeps the average that the manual's YAML file asks for, by other means."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def train_dataloader(self):
        return batches(6)

    def configure_optimizers(self):
        return adam(self.net)

    def training_step(self, _, index):
        return loss(self.net, index)

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.reference = Reference(self, schedules.Power(0.1))
        elif self.global_step > 2:
            self.reference.update()
            self.live = whole(self)


BARE_FILE, FILE_WITH_SETTINGS = examples("docs/lightning.md", "LightningCLI", "yaml")


def write_the_manuals_file(folder, monkeypatch, text=FILE_WITH_SETTINGS):
    (folder / "config.yaml").write_text(text)
    monkeypatch.chdir(folder)


def test_lightning_cli_averages_with_no_settings(tmp_path, monkeypatch):
    write_the_manuals_file(tmp_path, monkeypatch, BARE_FILE)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    trainer = LightningCLI(Module, trainer_defaults=defaults, seed_everything_default=False).trainer
    (callback,) = [each for each in trainer.callbacks if isinstance(each, EMACallback)]
    assert (callback.ema.step, callback.ema.decay) == (6, schedules.Rational(0.9999))


def test_lightning_cli_reads_the_manuals_file_and_the_file_that_it_saves(tmp_path, monkeypatch):
    write_the_manuals_file(tmp_path, monkeypatch)
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}

    for file in ("config.yaml", "lightning_logs/version_0/config.yaml"):
        monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", file])
        cli = LightningCLI(Module, trainer_defaults=defaults, seed_everything_default=False)
        module = cli.model
        biases = [name for name in module.live if name.endswith(".bias")]
        assert_close(module, module.reference.state() | pick(module.live, biases))
        (callback,) = [each for each in cli.trainer.callbacks if isinstance(each, EMACallback)]
        assert snapshot_steps(callback.posthoc.directory) == [6]


def my_schedule(step):
    return 0.5


def test_lightning_cli_takes_overrides_of_single_keys_and_a_functions_import_path(
    tmp_path, monkeypatch
):
    def callback_with(*overrides):
        arguments = ["--config=config.yaml", *(f"--trainer.callbacks.{each}" for each in overrides)]
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        trainer = LightningCLI(Module, run=False, seed_everything_default=False).trainer
        return next(each for each in trainer.callbacks if isinstance(each, EMACallback))

    write_the_manuals_file(tmp_path, monkeypatch)
    changed = callback_with("decay.sigma_rel=0.05", "posthoc.sigma_rels=0.2", "exclude+=*.gate.*")
    assert changed._options["decay"] == schedules.Power(0.05)
    assert changed._options["exclude"] == ["*.bias", "*.gate.*"]
    assert changed._posthoc_options == {"snapshot_every": 1000, "sigma_rels": (0.2,)}
    for text, decay in [
        (f"{__name__}.my_schedule", my_schedule),
        ("uniform", schedules.Uniform()),
        ("9e-1", 0.9),
        ("{class_path: fsdp_ema.schedules.Power, init_args: {gamma: 3}}", schedules.Power(gamma=3)),
    ]:
        assert callback_with(f"decay={text}")._options["decay"] == decay

    named = "decay={class_path: fsdp_ema.schedules.Power, init_args: {sigma_rel: 0.1}}"
    for override in ("decay.sigma_rel=0.05", "decay.init_args.sigma_rel=0.05"):
        assert callback_with(named, override)._options["decay"] == schedules.Power(0.05)
    with pytest.raises(TypeError, match="init_arg"):
        EMACallback({"class_path": "fsdp_ema.schedules.Rational", "init_arg": {"max_decay": 0.5}})
