"""A checkpoint of the oldest torch and one of the newest each open on whichever torch runs this.

Never rewrite a folder in fixtures/. To write the fixture of another torch, run this on that torch:

    PYTHONPATH=tests/support python tests/checkpoint/test_torch_versions.py tests/fixtures/torch-X.Y
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA
from models import full_state, local, shard
from ranks import on_shared_ranks, run
from reference import Reference, assert_close
from spies import no_warnings

FIXTURES = [Path(__file__).parents[1] / f"fixtures/torch-{each}" for each in ("2.7", "2.16")]
from_each_torch = pytest.mark.parametrize("stored", FIXTURES, ids=lambda folder: folder.name)


class Job:
    """A run with AdamW, a scheduler and a random generator."""

    def __init__(self, snapshots=None, lay_out=shard):
        weights = {"uneven": torch.arange(6.0).view(3, 2), "row": torch.ones(1)}
        self.model = nn.ParameterDict(weights)
        lay_out(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.averages = {"ema": EMA(self.model, 0.75)}
        if snapshots:
            self.averages["posthoc"] = PostHocEMA(self.model, snapshots, snapshot_every=4)
        self.state = full_state(self.model, self.optimizer, None) | self.averages
        self.state["scheduler"] = self.scheduler
        self.state["generator"] = torch.Generator().manual_seed(0)

    def step(self):
        gradient = torch.rand((), generator=self.state["generator"]).item()
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).fill_(gradient)
        self.optimizer.step()
        self.scheduler.step()
        for average in self.averages.values():
            average.update()


def write(folder):
    job = Job(folder / "snapshots")
    for _ in range(4):
        job.step()
    checkpoint.save(job.state, folder, step=4)


def unbroken(steps, decay=0.75):
    """Return the model and the reference average of an unsharded run on the present torch."""
    job = Job(lay_out=lambda model: model)
    reference = Reference(job.model, decay)
    for _ in range(steps):
        job.step()
        reference.update()
    return job.model, reference.average


@from_each_torch
@on_shared_ranks(0, 3)
def test_a_run_goes_on_as_an_unbroken_one(stored):
    job = Job(stored / "snapshots")
    with no_warnings():
        assert checkpoint.load(job.state, stored / "step-4") == 4
    job.step()
    job.step()
    model, average = unbroken(6)
    assert_close(job.model, model)
    assert_close(job.state["ema"].weights(), average)


@from_each_torch
@on_shared_ranks(0, 3)
def test_plain_dcp_opens_the_model_and_the_average(stored):
    job = Job()
    dcp.load({key: job.state[key] for key in ("model", "ema")}, checkpoint_id=stored / "step-4")
    model, average = unbroken(4)
    assert_close(job.model, model)
    assert_close(job.state["ema"].weights(), average)


@from_each_torch
def test_the_command_reads_the_checkpoint_and_the_snapshots(stored, tmp_path):
    def power(n):
        return (1 - 1 / n) ** 7.937203937601809  # the decay for a sigma_rel of 0.1

    out = str(tmp_path / "out.safetensors")
    assert cli.main(["verify", str(stored)]) == cli.main(["export", str(stored), out]) == 0
    assert_close(load_file(out), unbroken(4)[1])
    assert cli.main(["posthoc", str(stored / "snapshots"), "--sigma-rel=.1", "--out", out]) == 0
    assert_close(load_file(out), unbroken(4, power)[1])


def test_a_save_writes_only_the_tensor_properties_that_the_oldest_torch_reads(tmp_path):
    class FiveFields:
        def __setstate__(self, state):
            self.dtype, _, _, _, _ = state

    class OldestUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return FiveFields if name == "TensorProperties" else super().find_class(module, name)

    folder = checkpoint.save({"a": torch.ones(2)}, tmp_path, step=1)
    with open(folder / ".metadata", "rb") as file:
        metadata = OldestUnpickler(file).load()
    assert metadata.state_dict_metadata["a"].properties.dtype == torch.float32


if __name__ == "__main__":
    run(2, write, Path(sys.argv[1]))
