"""The short examples of the README and the manual.

The whole scripts, and the examples for migration and for trainers, have files of their own.
"""

import os
import re
import signal
import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import plot_schedules
from fsdp_ema import EMA, checkpoint, cli, schedules
from manual import ROOT, examples, run_example
from models import (
    Net,
    adam,
    batch,
    drift,
    follow,
    mesh,
    outputs,
    plain_outputs,
    shard,
    sharded_net,
    train,
    whole,
)
from older_torch import FSDP_SUMS_GRADIENTS
from ranks import on_ranks, on_shared_ranks, rank, run
from reference import Reference, assert_close, assert_same, read_export

GUIDE, CHECKPOINTS = "docs/guide.md", "docs/checkpoints.md"
SCHEDULES = "docs/schedules.md"
DEFAULT = schedules.Rational(0.9999)
GIVEN = {"torch": torch, "checkpoint": checkpoint}
PAGES = [ROOT / "README.md", ROOT / "scripts/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def readme_run(folder, steps):
    os.chdir(folder)
    model, seen = sharded_net(), []
    optimizer = adam(model)

    def train_step(step):
        drift(model, step)  # unlike gradients, the same at every world size
        optimizer.step()

    given = {"model": model, "optimizer": optimizer, "steps": steps, "train_step": train_step}
    run_example("README.md", "fsdp_ema", evaluate=lambda m: seen.append(outputs(m)), **given)
    return seen


def test_the_readme_example_stops_and_resumes_on_other_ranks(tmp_path):
    run(2, readme_run, tmp_path, 130)
    (seen,) = run(3, readme_run, tmp_path, 200)[0]
    plain = Net()
    reference = Reference(plain, DEFAULT)
    follow(plain, range(1, 201), reference)
    assert_close(load_file(tmp_path / "runs/a/ema.safetensors"), reference.state())
    torch.testing.assert_close(seen, plain_outputs(reference.state()))


@on_shared_ranks(2)
def test_making_evaluating_and_recalibrating(tmp_path):
    os.chdir(tmp_path)
    model = sharded_net()
    optimizer, reference = adam(model), Reference(model, DEFAULT)
    names = run_example(GUIDE, "Make an average", model=model, optimizer=optimizer)
    train(model, optimizer, range(3), reference.update)
    before, batches = whole(model), [batch(step + 2 * rank())[0] for step in (7, 8)]
    result = run_example(GUIDE, "Evaluate the average", **names, evaluate=outputs)["result"]
    run_example(GUIDE, "Models with BatchNorm", **names, batches=batches)
    assert_same(model, before)
    plain = Net()
    plain.load_state_dict(reference.state())
    torch.testing.assert_close(result, outputs(plain))
    torch.optim.swa_utils.update_bn([batch(step)[0] for step in (7, 8, 9, 10)], plain)
    plain.norm.num_batches_tracked.fill_(2)
    assert_close(load_file("recalibrated.safetensors"), plain)


@on_shared_ranks(2)
def test_filters_and_the_config():
    model = sharded_net()
    weights = {name for name in model.state_dict() if name.endswith(".weight")}
    filtered = run_example(GUIDE, "Choose which tensors are averaged", model=model)["ema"]
    assert filtered.weights().keys() == weights | {"norm.running_mean", "norm.running_var"}
    config = yaml.safe_load(examples(GUIDE, "Settings from a config file", "yaml")[0])
    ema = run_example(GUIDE, "Settings from a config file", model=model, config=config)["ema"]
    assert ema.weights().keys() == filtered.weights().keys()
    ema.update(step=1000)
    ema.update(step=1002)
    assert ema.last_decay == pytest.approx(0.00408, abs=1e-5)


@on_shared_ranks(2)
def test_a_generator_with_a_critic():
    generator, critic = sharded_net(), sharded_net(seed=1)
    optimizer, critics, reference = adam(generator), adam(critic), Reference(generator, DEFAULT)
    given = {"generator": generator, "generator_optimizer": optimizer}
    ema = run_example(GUIDE, "A GAN", **given)["ema"]
    for step in range(2):
        train(critic, critics, range(2))
        train(generator, optimizer, [step], reference.update)
    assert ema.step == 2
    assert_close(ema.weights(), reference.average)


@on_shared_ranks(2)
def test_two_averages_for_autoguidance_and_copying_one_back(tmp_path):
    os.chdir(tmp_path)
    model, ends = sharded_net(), []
    optimizer = torch.optim.SGD(model.parameters())
    main, guide = (Reference(model, schedules.Power(sigma_rel=each)) for each in (0.1, 0.05))

    def train(steps):
        for _ in range(steps):
            drift(model, main.n)
            optimizer.step(), main.update(), guide.update()
        ends.append(guide.state())

    given = {"model": model, "optimizer": optimizer, "train": train, "steps": 32}
    names = run_example(GUIDE, "Two averages for autoguidance", **given)
    assert_close(load_file("guide.safetensors"), ends[0])
    assert_close(load_file("main.safetensors"), expected := main.state())
    given = {"model": model, "ema": names["main"], "unsharded": Net(seed=2)}
    run_example(GUIDE, "Copy the average into a module", **given)
    assert_close(model, expected)
    assert_close(given["unsharded"], expected)


@on_shared_ranks(2)
def test_each_way_to_start_a_second_stage(tmp_path):
    os.chdir(tmp_path)
    first = sharded_net()
    follow(first, range(5), ema := EMA(first), reference := Reference(first, DEFAULT))
    ema.export("stage1.safetensors")
    checkpoint.save({"model": checkpoint.ModelState(first), "ema": ema}, "runs/stage1", step=5)

    names = run_example(GUIDE, "Start a second stage", model=Net(seed=1), mesh=mesh())
    assert_close(names["model"], reference.state())
    second = Reference(names["model"], DEFAULT)
    train(names["model"], names["optimizer"], range(2), second.update)
    assert_close(names["ema"].weights(), second.average)

    ema = EMA(model := sharded_net(seed=2))
    given = {"model": model, "ema": ema, "state": {"model": checkpoint.ModelState(model)}}
    assert run_example(GUIDE, "From the first stage's checkpoint", **given)["done"] == 0
    assert_close(model, reference.state())
    follow(model, range(2), ema, second := Reference(model, DEFAULT))
    assert_close(ema.weights(), second.average)


@on_shared_ranks(2)
def test_statistics_that_differ_by_rank_are_stored_and_shipped_as_rank_0s(tmp_path):
    ema = EMA(model := sharded_net(), 0.5)
    model.norm.running_mean.fill_(0)
    ema.reset()
    model.norm.running_mean.fill_(10 + 10 * rank())
    ema.update()
    with ema.apply_to_model():
        assert model.norm.running_mean[0] == 5 + 5 * rank()

    exported = load_file(ema.export(tmp_path / "ema.safetensors"))
    assert exported["norm.running_mean"][0] == 5
    state = {"model": checkpoint.ModelState(model), "ema": ema}
    checkpoint.load(state, checkpoint.save(state, tmp_path / "run", step=1))
    assert model.norm.running_mean[0] == 10
    assert ema.weights()["norm.running_mean"][0] == 5


@on_shared_ranks(2)
def test_plain_dcp_adds_an_average_to_a_run_and_resumes_it(tmp_path):
    os.chdir(tmp_path)
    dcp.save({"app": checkpoint.ModelState(sharded_net())}, checkpoint_id="runs/old")
    reference = Reference(plain := Net(), DEFAULT)
    for step, resume_from in enumerate(["runs/old", "runs/plain"]):
        model = sharded_net(seed=1 + step)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        optimizer.register_step_post_hook(lambda *_, model=model, step=step: drift(model, step))
        given = {"model": model, "optimizer": optimizer, "app": checkpoint.ModelState(model)}
        given |= {"resume_from": resume_from, "train": optimizer.step}
        ema = run_example(CHECKPOINTS, "With your own DCP code", **given)["ema"]
        follow(plain, [step], reference)
        assert ema.step == step + 1
        assert_close(ema.weights(), reference.average)


def test_a_shifted_schedule():
    model = Net()
    ema = run_example(SCHEDULES, "Counting from another step", model=model)["ema"]
    follow(model, range(5), ema)
    assert ema.last_decay == 1 - 1 / 5


def test_a_half_life_in_samples_follows_a_batch_size_that_ramps_up():
    model, sizes = Net(), [32, 64, 64, 256]
    reference = Reference(model, None)

    def train_step(batch):
        drift(model, reference.n)
        seen = sum(sizes[: reference.n + 1])
        reference.update(decay=0.5 ** (len(batch) / (0.05 * seen)))

    given = {"model": model, "train_step": train_step, "world_size": 1}
    names = run_example(SCHEDULES, "A batch size that changes", loader=map(range, sizes), **given)
    assert names["state"]["samples"] == 416
    assert_close(names["ema"].weights(), reference.average)


@pytest.mark.filterwarnings("ignore:.*other settings")
@pytest.mark.parametrize("batch_size", [64, 1024])
def test_a_half_life_in_samples_holds_when_a_resume_changes_the_batch_size(batch_size, tmp_path):
    os.chdir(tmp_path)
    model = Net()
    ema = EMA(model, schedules.HalfLife.from_samples(500_000, 256, rampup=0.05))
    follow(model, range(400), ema)
    checkpoint.save({"ema": ema, "samples": 400 * 256}, "runs/a", step=400)
    given = {"model": model, "batch_size": batch_size}
    resumed = run_example(SCHEDULES, "Another batch size at a resume", **given)["ema"]
    resumed.update()
    half_life = 0.05 * (400 * 256 + batch_size)
    assert (resumed.step, resumed.last_decay) == (
        401,
        pytest.approx(0.5 ** (batch_size / half_life)),
    )


def test_a_window_is_evaluated_and_exported_at_its_end(tmp_path):
    os.chdir(tmp_path)
    model, seen = Net().double(), []
    optimizer = adam(model)

    def train_step(step):
        model.gate.bias.data.fill_(step)
        optimizer.step()

    def evaluate(model):
        seen.append(model.gate.bias[0].item())

    given = {"model": model, "optimizer": optimizer, "train_step": train_step, "steps": 10_000}
    run_example("docs/windows.md", "Windows for language models", evaluate=evaluate, **given)
    shares = torch.linspace(0, 1, 2001, dtype=torch.float64).sqrt().diff()
    assert seen == [pytest.approx((shares * torch.arange(8001, 10_001)).sum().item(), rel=1e-9)]
    assert load_file("window-10000.safetensors")["gate.bias"][0] == seen[0]


def test_the_schedules_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["plot", str(tmp_path / "a.png")])
    plot_schedules.main()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@on_shared_ranks(2)
def test_saving_and_exporting(tmp_path):
    os.chdir(tmp_path)
    model = sharded_net()
    optimizer, ema, reference = adam(model), EMA(model, 0.5), Reference(model, 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    train(model, optimizer, range(3), ema.update, reference.update, scheduler.step)
    given = {"model": model, "optimizer": optimizer, "ema": ema, "scheduler": scheduler}
    names = run_example(CHECKPOINTS, "Save and resume", torch=torch, **given)
    assert names["step"] == 3

    state, own = names["state"], f"random_{rank()}"
    state[own] = torch.tensor(rank())
    names["train"] = lambda: train(model, optimizer, [3], ema.update, scheduler.step)
    path = run_example(CHECKPOINTS, "Save in the background", **names)["path"]
    state[own] += 5
    checkpoint.load(state, path)
    assert (ema.step, scheduler.last_epoch, state[own]) == (3, 3, rank())

    run_example("docs/export.md", "Export", **names)
    expected = reference.state()
    run_example("docs/export.md", "Export in the background", **names)
    run_example("docs/export.md", "Other names or shapes", **names)
    assert "net.gate.bias" in load_file("renamed.safetensors")
    assert_close(load_file("ema.safetensors"), expected)
    assert_close(load_file("later.safetensors"), expected)
    assert read_export(tmp_path / "ema")["gate.weight"].dtype == torch.bfloat16


@on_ranks(2)
def test_values_of_each_rank_tags_and_preemption(tmp_path):
    os.chdir(tmp_path)
    loader = StatefulDataLoader(range(9), generator=torch.Generator())
    state = run_example(
        CHECKPOINTS, "Data loaders and random states", **GIVEN, loader=loader, state={}
    )["state"]

    def train_step(step):
        if (step, rank()) == (3, 1):
            signal.raise_signal(signal.SIGTERM)

    given = {"state": state, "done": 0, "steps": 9, "train_step": train_step}
    run_example(CHECKPOINTS, "Save when the job is preempted", **GIVEN, **given)
    assert checkpoint.resume(state, "runs/a") == 4 and state["loader"].restored
    names = run_example(
        CHECKPOINTS, "Keep the newest and the best", **GIVEN, state=state, step=5, improved=True
    )
    assert names["best"].name == "step-5"


@on_shared_ranks(2)
def test_the_shadow_takes_the_layout_of_the_model():
    ema = run_example(
        "docs/layouts.md", "Parallelism and memory", model=(model := Net()), mesh=mesh()
    )["ema"]
    assert ema.weights()["gate.weight"].placements == model.gate.weight.placements


def test_the_first_schedule():
    ema = run_example(SCHEDULES, "Schedules", model=(model := Net()))["ema"]
    follow(model, range(3), ema, reference := Reference(model, schedules.Power(sigma_rel=0.1)))
    assert_close(ema.weights(), reference.average)


@on_shared_ranks(2)
def test_full_mode(tmp_path):
    os.chdir(tmp_path)
    model = sharded_net()
    optimizer, reference = adam(model), Reference(model, DEFAULT)
    given = {"model": model, "optimizer": optimizer, "torch": torch}
    given["train"] = lambda: train(model, optimizer, range(3), reference.update)
    ema = run_example("docs/layouts.md", "Whole tensors for `torch.save`", **given)["ema"]
    assert_close(ema.weights(), reference.average)
    assert_close(torch.load("ema.pt")["shadow"], reference.average)


@on_shared_ranks(2)
def test_choosing_the_length_after_training(tmp_path):
    os.chdir(tmp_path)
    model = sharded_net()
    optimizer, reference = adam(model), Reference(model, schedules.Power(sigma_rel=0.075))
    names = run_example(
        "docs/posthoc.md",
        "Choosing the length after training",
        model=model,
        optimizer=optimizer,
        steps=32,
        snapshot_every=1,
        train=lambda steps: train(model, optimizer, range(steps), reference.update),
    )
    exported = load_file("ema.safetensors")
    for name, average in reference.average.items():
        torch.testing.assert_close(exported[name].double(), average, rtol=0, atol=1e-4)

    if rank() == 0:
        assert cli.main(["export", "runs/a", "kept.pt", "--key", "posthoc.sigma_rel_0.1"]) == 0

    def distance(model):
        return (whole(model)["gate.weight"] - exported["gate.weight"]).norm().item()

    given = names | {"held_out_loss": distance}
    found = run_example("docs/posthoc.md", "Search for the best length", **given)["found"]
    assert found.sigma_rel == pytest.approx(0.075, abs=0.005)
    assert os.path.exists(f"ema-{found.sigma_rel}.safetensors")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_repository(page):
    """`make docs` checks the site's pages, but not the links to scripts, nor GitHub's anchors."""
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_site_and_the_readme_list_every_page():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    for listing in ("mkdocs.yml", "README.md"):
        assert set(re.findall(r"docs/\w+\.md", (ROOT / listing).read_text())) == pages


def test_the_files_that_the_manual_names_exist():
    pattern = r"`((?:fsdp_ema|tests|scripts|tools|launch|docs)/[\w./-]*)"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert "scripts/train_digits.py" in named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_architecture_page_names_every_folder_and_only_files_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "fsdp_ema"
    folders = {file.parent.name for file in package.rglob("__init__.py")}
    assert [name for name in folders if f"{name}/" not in page] == []
    paths = [f"/{file}" for file in (*package.rglob("*.py"), *ROOT.glob("tests/*/*.py"))]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert len(named) > 20
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


TEACHERS = "docs/teachers.md"


@on_shared_ranks(2)
def test_a_consistency_target():
    model, target = sharded_net(), sharded_net(1)
    optimizer, reference = adam(model), Reference(model, 0.95, statistics=False)
    reference.average = Reference(Net(2), 0, statistics=False).average
    given = {"model": model, "target": target, "pretrained": sharded_net(2).state_dict()}
    run_example(
        TEACHERS, "A target network with other starting weights", optimizer=optimizer, **given
    )
    train(model, optimizer, range(2), reference.update)
    assert_close(target, reference.state())


@on_shared_ranks(2)
def test_a_reference_with_no_second_model():
    model, plain, tokens = sharded_net(), Net(), batch(0)[0]
    given = {"batch": tokens, "objective": lambda policy, reference: (policy * reference).sum()}
    given |= {"model": model, "optimizer": adam(model), "torch": torch}
    run_example(TEACHERS, "A reference with no second model", **given)
    ranks_summed = 2 if FSDP_SUMS_GRADIENTS else 1
    (plain(tokens).square().sum() / 2 * ranks_summed).backward()
    assert_close({"g": model.gate.weight.grad}, {"g": plain.gate.weight.grad}, 1e-4)


@on_shared_ranks(2)
def test_an_old_policy_adapter():
    model = shard(nn.Sequential(OrderedDict(lora=nn.ModuleDict({"default": Net(), "old": Net(1)}))))
    optimizer, reference = adam(model.lora.default), Reference(model.lora.default, 0.9)
    run_example(TEACHERS, "An old-policy adapter", model=model, optimizer=optimizer)
    for parameter in model.lora.default.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step(), reference.update()
    assert_close(model.lora.old, reference.state())


@on_shared_ranks(2)
def test_rollouts():
    model, announced, loaded = sharded_net(), [], {}
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    engine = SimpleNamespace(prepare=announced.extend, load=loaded.__setitem__)
    given = {"ema": ema, "engine": engine, "train": lambda: follow(model, [0], ema, reference)}
    run_example(TEACHERS, "Rollouts", torch=torch, **given)
    assert [spec.name for spec in announced] == list(loaded)
    assert_close(loaded, reference.state(), 0.01)
