"""What a release stored must open in every later one. Never rewrite a folder in fixtures/.

To write the fixture of a new format, with 2 ranks, give a writing function of this file:

    PYTHONPATH=tests/support python tests/checkpoint/test_fixtures.py write FOLDER
"""

import json
import shutil
import sys
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from fsdp_ema import EMA, EMAError, Url, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA
from models import full_state, shard, whole
from ranks import on_shared_ranks, rank, run
from reference import assert_close, assert_same
from spies import no_warnings

FORMAT_1, FORMAT_2, FORMAT_3 = (
    Path(__file__).parents[1] / f"fixtures/format-{n}" for n in (1, 2, 3)
)
LOG = {"losses": {100: 0.5}, "seen": Counter(a=2), "empty": {}, "best": torch.tensor(2.75)}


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
    plain = {"log": LOG, "own": checkpoint.PerRank(10 + rank())}
    checkpoint.save(state | plain, folder, step=6, tag="best")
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


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=["1", "2"])
@on_shared_ranks(0, 3)
def test_each_format_opens_whole_and_training_goes_on(stored):
    model, optimizer, state = start(stored / "snapshots")
    with no_warnings():
        assert checkpoint.load(state, checkpoint.latest(stored)) == 6
    assert_same(model, expected(6) | rest(6))
    step(model, optimizer, state)
    assert_same(model, expected(7) | rest(7))
    assert_close(state["ema"].weights(), expected(7, lambda n: 0.75))
    assert state["ema"].num_updates == 7
    assert_close(state["posthoc"].synthesize(0.1, step=3).weights(), expected(3, power))

    by_dcp, by_torch = EMA(model, 0.75), EMA(model, 0.75)
    dcp.load({"ema": by_dcp}, checkpoint_id=stored / "step-6")
    by_torch.load_state_dict(torch.load(stored / "full.pt", weights_only=True))
    for ema in (by_dcp, by_torch):
        assert (ema.step, ema.last_decay) == (6, 0.75)
        assert_close(whole(ema.weights()), expected(6, lambda n: 0.75))


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_the_command_line_reads_each_format(stored, tmp_path):
    assert cli.main(["verify", str(stored)]) == cli.main(["verify", f"{stored}/snapshots"]) == 0
    out = str(tmp_path / "out.safetensors")
    assert cli.main(["export", str(stored), out]) == 0
    assert_close(load_file(out), expected(6, lambda n: 0.75) | rest(6))
    assert cli.main(["posthoc", str(stored / "snapshots"), "--sigma-rel=.1", "--out", out]) == 0
    assert_close(load_file(out), expected(6, power) | rest(6))


@on_shared_ranks(2)
def test_format_2_has_its_tag_plain_values_and_each_ranks_own():
    state = {"log": None, "own": checkpoint.PerRank(0)}
    checkpoint.load(state, checkpoint.latest(FORMAT_2, tag="best"))
    assert (repr(state["log"]), state["own"].value) == (repr(LOG), 10 + rank())


def start_by_rank():
    """Each of the two parameters has its momentum on one rank."""
    model = nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(2)})
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1, momentum=0.5)
    state = {"model": model, "optimizer": checkpoint.OptimizerState(model, optimizer)}

    def step_by_rank():
        for parameter in model.values():
            parameter.grad = -torch.ones(2)
        optimizer.step()

    return state, step_by_rank


def values_by_rank():
    stage = nn.ParameterDict({f"layer{rank()}": torch.full((2,), 1.0 + rank())})
    return {"queue": [{"a": 1}] if rank() else None, "stage": stage.state_dict()}


def write_by_rank(folder):
    state, step_by_rank = start_by_rank()
    for _ in range(6):
        step_by_rank()
    checkpoint.save(state | values_by_rank(), folder, step=6)


@on_shared_ranks(2)
def test_format_3_gives_each_rank_its_own_and_is_written_only_where_it_is_needed(tmp_path):
    state, step_by_rank = start_by_rank()
    state |= {"queue": [], "stage": {}}
    with no_warnings():
        assert checkpoint.resume(state, FORMAT_3) == 6
    assert repr([state["queue"], state["stage"]]) == repr(list(values_by_rank().values()))
    step_by_rank()
    assert_same(state["model"], dict.fromkeys("ab", expected(7)["row"].expand(2)))
    for number, saved in ((3, state), (2, {"model": state["model"]})):
        manifest = checkpoint.save(saved, tmp_path, step=number) / "fsdp_ema.json"
        assert json.loads(manifest.read_text())["format"] == number
    assert cli.main(["verify", str(FORMAT_3)]) == 0


@pytest.mark.filterwarnings("ignore:The fit for")
def test_a_root_and_its_snapshots_may_hold_both_formats(tmp_path):
    shutil.copytree(FORMAT_1, root := tmp_path / "run")
    model, optimizer, state = start(root / "snapshots")
    assert checkpoint.resume(state, root) == 6
    for _ in range(3):
        step(model, optimizer, state)
    out = str(tmp_path / "out.safetensors")
    for at in (3, 9):
        flags = "--sigma-rel=.1", f"--step={at}", "--out", out
        assert cli.main(["posthoc", str(root / "snapshots"), *flags]) == 0
        assert_close(load_file(out), expected(at, power) | rest(at))

    model.row.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="not finite"):
        checkpoint.save(state, root, step=9, keep=1)
        assert checkpoint.resume(state, root) == 6
    checkpoint.save(state, root, step=7, keep=1)
    assert [path.name for path in root.glob("step-*")] == ["step-7"]


@pytest.mark.filterwarnings("ignore:.*not finite", "ignore:torch.distributed is")
def test_resume_looks_at_the_values_of_format_1_whose_manifest_does_not_say(tmp_path):
    shutil.copytree(FORMAT_1 / "step-6", tmp_path / "step-6")
    model, _, state = start(tmp_path / "snapshots")
    model.row.data.fill_(torch.inf)
    dcp.save({"model": state["model"]}, checkpoint_id=(newer := tmp_path / "step-7"))
    record = {"format": 1, "step": 7, "order": 2, "sources": {}, "files": {}}
    record["index_crc32"] = zlib.crc32((newer / ".metadata").read_bytes())
    (newer / "fsdp_ema.json").write_text(json.dumps(record))
    assert checkpoint.resume({"model": model}, tmp_path) == 6


def test_a_url_that_release_0_2_pickled_loads_though_its_class_has_moved():
    """That release wrote it with `checkpoint.save({"best": Url(...)}, root, step=2)`."""
    root, expected = FORMAT_2.parent / "release-0.2/url", {"best": Url("s3://bucket/run/step-1")}
    allowed, trusted = {"best": None}, {"best": None}
    with pytest.raises(EMAError, match="would run code"):
        checkpoint.resume(allowed, root)
    with torch.serialization.safe_globals([Url]):
        checkpoint.resume(allowed, root)
    checkpoint.resume(trusted, root, weights_only=False)
    assert allowed == trusted == expected


if __name__ == "__main__":
    run(2, globals()[sys.argv[1]], Path(sys.argv[2]))
