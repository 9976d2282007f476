"""What a release stored must open in every later one. Never rewrite a folder in fixtures/.

`python tests/test_fixtures.py FOLDER` writes the fixture of a new format, with 2 ranks.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA
from models import full_state, shard, whole
from ranks import on_ranks, rank, run
from reference import assert_close, assert_same
from spies import no_warnings

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def start(snapshots):
    """A tie, an uneven and an empty shard, a frozen parameter and a buffer."""
    model = nn.Module()
    model.first = model.tied = nn.Parameter(torch.zeros(3, 2))
    model.row = nn.Parameter(torch.zeros(1))
    model.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
    model.register_buffer("count", torch.tensor(0))
    optimizer = torch.optim.SGD(shard(model).parameters(), lr=1, momentum=0.5)
    state = full_state(model, optimizer, EMA(model, 0.75))
    state["posthoc"] = PostHocEMA(model, snapshots, snapshot_every=3)
    return model, optimizer, state


def step(model, optimizer, state):
    for parameter in (model.first, model.row):
        parameter.grad = -torch.ones_like(parameter)
    optimizer.step()
    model.count += 1
    state["ema"].update()
    state["posthoc"].update()


def write(folder):
    model, optimizer, state = start(folder / "snapshots")
    for name, values in (("first", torch.arange(6.0).view(3, 2)), ("frozen", torch.ones(2))):
        getattr(model, name).to_local().data.copy_(values.chunk(2)[rank()])
    state["ema"].reset()
    for _ in range(6):
        step(model, optimizer, state)
    checkpoint.save(state, folder, step=6)
    full = EMA(model, 0.75, mode="full")
    full.load_state_dict(state["ema"].state_dict())
    gathered = full.state_dict()
    if rank() == 0:
        torch.save(gathered, folder / "full.pt")


def expected(steps, decay=None):
    """The live weights after `steps`, or their average, worked out on plain numbers."""
    live = average = 0.0
    for n in range(1, steps + 1):
        live += 2 - 0.5 ** (n - 1)
        average += (1 - (decay(n) if decay else 0)) * (live - average)
    first = torch.arange(6.0).view(3, 2) + average
    return {"first": first, "tied": first, "row": torch.tensor([average])}


def rest(steps):
    return {"frozen": torch.ones(2), "count": torch.tensor(steps)}


def power(n):
    return (1 - 1 / n) ** 7.937203937601809


@on_ranks(0, 3)
def test_format_1_opens_whole_and_training_goes_on():
    model, optimizer, state = start(FORMAT_1 / "snapshots")
    with no_warnings():
        assert checkpoint.load(state, checkpoint.latest(FORMAT_1)) == 6
    assert_same(model, expected(6) | rest(6))
    step(model, optimizer, state)
    assert_same(model, expected(7) | rest(7))
    assert_close(state["ema"].weights(), expected(7, lambda n: 0.75))
    assert state["ema"].num_updates == 7
    assert_close(state["posthoc"].synthesize(0.1, step=3).weights(), expected(3, power))

    by_dcp, by_torch = EMA(model, 0.75), EMA(model, 0.75)
    dcp.load({"ema": by_dcp}, checkpoint_id=FORMAT_1 / "step-6")
    by_torch.load_state_dict(torch.load(FORMAT_1 / "full.pt", weights_only=True))
    for ema in (by_dcp, by_torch):
        assert (ema.step, ema.last_decay) == (6, 0.75)
        assert_close(whole(ema.weights()), expected(6, lambda n: 0.75))


def test_the_command_line_reads_format_1(tmp_path):
    out = str(tmp_path / "out.safetensors")
    assert cli.main(["export", str(FORMAT_1), out]) == 0
    assert_close(load_file(out), expected(6, lambda n: 0.75) | rest(6))
    assert cli.main(["posthoc", str(FORMAT_1 / "snapshots"), "--sigma-rel=.1", "--out", out]) == 0
    assert_close(load_file(out), expected(6, power) | rest(6))


if __name__ == "__main__":
    run(2, write, Path(sys.argv[1]))
