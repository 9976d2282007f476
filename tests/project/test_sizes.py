"""The manual's table of checkpoint sizes, against the files that each kind of run writes."""

import re

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from fsdp_ema import EMA, checkpoint
from fsdp_ema.integrations.lightning import EMACallback
from fsdp_ema.integrations.transformers import EMATrainer
from fsdp_ema.posthoc import PostHocEMA
from huggingface import as_launched
from lightning_runs import batches, make_trainer
from manual import ROOT
from models import adam, shard
from ranks import barrier, on_ranks, on_shared_ranks, world_size
from transformers_runs import DATA, arguments


def assert_size_is_in_the_table(row, path, model):
    page = (ROOT / "docs/checkpoints.md").read_text()
    stated = int(re.search(rf"^\| {re.escape(row)} \|.*\| (\d+) \| \d+ GB \|$", page, re.M)[1])
    files = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    measured = sum(file.stat().st_size for file in files) / num_parameters
    assert measured == pytest.approx(stated, rel=0.03)


@on_shared_ranks(2)
def test_a_checkpoint_and_a_snapshot(tmp_path):
    model = shard(nn.Linear(1000, 1000))
    optimizer, ema = adam(model), EMA(model)
    posthoc = PostHocEMA(model, tmp_path / "snapshots", snapshot_every=1)
    model(torch.ones(1000)).sum().backward()
    optimizer.step(), ema.update(), posthoc.update()
    state = {
        "model": checkpoint.ModelState(model),
        "optimizer": checkpoint.OptimizerState(model, optimizer),
        "ema": ema,
    }
    path = checkpoint.save(state, tmp_path / "run", step=1)
    assert_size_is_in_the_table("`checkpoint.save`", path, model)
    row = "one [post-hoc snapshot](posthoc.md#what-it-costs)"
    assert_size_is_in_the_table(row, tmp_path / "snapshots", model)


def check_the_trainer(row, folder, **options):
    if world_size() > 1:
        as_launched(fsdp=True)
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes))
    args = arguments(folder, max_steps=1, save_steps=1, **options)
    EMATrainer(model, args, train_dataset=DATA).train()
    barrier()
    assert_size_is_in_the_table(row, folder / "checkpoint-1", model)


@on_ranks(0)
def test_the_transformers_trainer(tmp_path):
    check_the_trainer("`EMATrainer`", tmp_path / "full")
    row = "`EMATrainer` with `save_only_model=True`"
    check_the_trainer(row, tmp_path / "model", save_only_model=True)


@pytest.mark.parametrize("kind", ["sharded", "full"])
@on_ranks(2)
def test_the_transformers_trainer_under_fsdp2(kind, tmp_path):
    row = f"`EMATrainer` under FSDP2, with {kind} state dicts"
    check_the_trainer(row, tmp_path, fsdp=f"{kind.upper()}_STATE_DICT")


def test_lightning(tmp_path):
    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(1000, 1000)

        def configure_optimizers(self):
            return adam(self)

        def training_step(self, _):
            return self.net(torch.ones(1000)).sum()

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "full.ckpt")
            self.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)

    module = Module()
    make_trainer(tmp_path, EMACallback()).fit(module, batches(9))
    assert_size_is_in_the_table("Lightning with `EMACallback`", tmp_path / "full.ckpt", module)
    row = "Lightning with `save_weights_only=True`"
    assert_size_is_in_the_table(row, tmp_path / "weights.ckpt", module)
