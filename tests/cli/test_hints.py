"""The command says what it read, never mixes live and averaged weights, and its hints work."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainerCallback

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import llama
from models import Net, follow, whole
from reference import assert_close, assert_same
from transformers_runs import DATA, arguments, opened, partly_trained, plain
from values import Holder

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:The average is still"
)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a new folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(text, status=0):
        capsys.readouterr()
        found = cli.main(shlex.split(text.removeprefix("fsdp-ema")))
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    return run


def listed_after(words, message):
    return re.search(rf"{words}: (.*)", message)[1].split(", ")


def partly_frozen(seed):
    model = Net(seed)
    model.gate.requires_grad_(False)
    return model


def pair(**children):
    return nn.ModuleDict({k: nn.ModuleDict({"backbone": v}) for k, v in children.items()})


def test_a_module_inside_a_model_is_exported_as_it_is(command):
    model = pair(student=Net(1), teacher=Net(2))
    checkpoint.save({"model": model, "ema": EMA(model.student)}, "run", step=0)
    printed = command("export run out.safetensors --key model.teacher.backbone")
    assert "'model.teacher.backbone' of run/step-0" in printed
    assert_same(load_file("out.safetensors"), Net(2))


@pytest.mark.parametrize("other", ["teacher", "critic"])
def test_an_averages_model_is_found_inside_a_wrapper_or_the_hint_names_it(other, command):
    both = nn.ModuleDict({other: partly_frozen(2), "student": partly_frozen(1)})
    follow(both.student, range(2), ema := EMA(both.student, 0.5))
    app = Holder(both.state_dict())
    checkpoint.save({"app": app, "ema": ema}, "run", step=2)
    text = "export run out.safetensors"
    if other == "critic":
        hinted = listed_after("--model-key", command(text, status=1))
        assert sorted(hinted) == ["app.value.critic", "app.value.student"]
        command(f"{text} --model-key app.value.critic")
        text += " --model-key app.value.student"
    assert "the average 'ema' of run/step-2, with the rest from 'app.value.student'" in command(
        text
    )
    assert_same(load_file("out.safetensors"), whole(both.student) | ema.weights())


class WithNote(nn.Linear):
    def get_extra_state(self):
        return {"note": "a"}


def write_odd_checkpoints():
    own, noted = partly_frozen(0), WithNote(2, 2)
    follow(own, range(2), ema := EMA(own, 0.5))
    checkpoint.save({"model": Net(1), "ema": ema}, "another_model", step=2)
    checkpoint.save({"ema": ema, "slow": EMA(own)}, "no_model", step=2)
    checkpoint.save({"model": noted, "ema": EMA(noted)}, "extra_state", step=2)
    checkpoint.save({"a": Net(1), "b": Net(2)}, "two_models", step=2)
    dcp.save({"model": pair(student=Net(1), teacher=Net(2)).state_dict()}, checkpoint_id="inner")
    torch.save({"G": whole(Net(1)), "G_ema": whole(Net(2)), "D_ema": whole(Net(3))}, "gan.pt")
    return "another_model", "no_model", "extra_state", "two_models", "inner", "gan.pt"


def test_each_command_that_inspect_prints_works(command):
    stored = [FIXTURES / "format-1", FIXTURES / "release-0.1/lightning.ckpt"]
    stored += FIXTURES.glob("release-0.2/transformers*")
    stored += FIXTURES.glob("release-0.2/lightning*/*.ckpt")
    for path in (*write_odd_checkpoints(), *stored):
        hints = re.findall(r"\$ (.*)", command(f"inspect {path}"))
        assert hints, path
        for hint in hints:
            assert "Wrote" in command(hint)
    report = json.loads(command("inspect another_model --json"))["averages"]["ema"]
    assert report["command"].endswith("--tracked-only") and report["distance"] is None


def test_each_hint_of_a_refusal_works(command):
    write_odd_checkpoints()
    for path in ("another_model", "no_model"):
        assert "--tracked-only" in command(f"export {path} out.pt", status=1)
        command(f"export {path} out.pt --tracked-only")
    for key in listed_after("--key", command("export two_models out.pt", status=1)):
        command(f"export two_models {key}.safetensors --key {key}")
    assert_same(load_file("b.safetensors"), Net(2))
    assert "gan.pt: D_ema, G_ema. Choose one with --key" in command("export gan.pt a.pt", status=1)
    command("export gan.pt out.safetensors --key G_ema")
    assert_same(load_file("out.safetensors"), Net(2))
    assert "a, b. Choose one with --key" in command("merge two_models --out a.pt", status=1)
    assert "pass --like" in command("merge two_models --key b --out folder")
    command("merge two_models --key a --out other --like folder")


def test_merge_refuses_a_file_that_has_only_the_average_beside_one_with_live_weights(command):
    torch.save({"state_dict": whole(Net(1)), "state_dict_ema": whole(Net(2))}, "both.pt")
    torch.save({"state_dict_ema": whole(Net(3))}, "average.pt")
    assert "would mix" in command("merge both.pt average.pt --out a.pt", status=1)
    command("merge both.pt --key . --out all.pt")
    assert len(torch.load("all.pt")) == 2 * len(whole(Net()))


def test_verify_checks_a_checkpoint_that_is_one_file(command):
    state = torch.load(FIXTURES / "release-0.1/lightning.ckpt", weights_only=False)
    torch.save(state | {"marker": torch.full((64,), 7, dtype=torch.uint8)}, "last.ckpt")
    assert command("verify last.ckpt") == "last.ckpt: ok\n"
    data = Path("last.ckpt").read_bytes()
    Path("flipped.ckpt").write_bytes(data.replace(b"\7" * 64, b"\7" * 63 + b"\6"))
    Path("cut.ckpt").write_bytes(data[:-100])
    next(iter(state["state_dict"].values())).fill_(torch.nan)
    torch.save(state, "diverged.ckpt")
    for name in ("flipped", "cut", "diverged"):
        assert cli.main(["verify", f"{name}.ckpt"]) == 1


class Lives(TrainerCallback):
    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, model, **_):
        self.at[state.global_step] = whole(model)


def train(model, steps, *callbacks, kind=EMATrainer, resume=None, **options):
    args = arguments("run", max_steps=steps, **{"save_steps": 1, "logging_steps": 1} | options)
    trainer = kind(model, args, train_dataset=DATA, eval_dataset=DATA, callbacks=[*callbacks])
    trainer.train(resume)
    return trainer


def mean(*states):
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


@pytest.mark.filterwarnings("ignore:.*holds no average")
def test_merge_takes_the_live_weights_of_each_checkpoint_in_an_upgraded_run(command):
    train(llama(), 2, lives := Lives(), kind=Trainer)
    with pytest.raises(EMAError, match="has no average"):
        EMA(llama()).load_weights("run")
    train(llama(), 4, lives, resume=True)
    for first in (0, 2):
        printed = command(f"merge run --steps {first}:4 --out merged")
        assert printed.count("the live weights") == 4 - first
        expected = mean(*(lives.at[step] for step in range(first + 1, 5)))
        assert_close(whole(opened("full", "merged")), expected)
    assert "has no model 'ema'" in command("merge run --steps 0:4 --key ema --out a", status=1)
    assert "the average 'ema'" in command("merge run --steps 2:4 --key ema --out a")

    shutil.rmtree("run/checkpoint-4")
    trainer = train(llama(), 4, resume=True, save_only_model=True, logging_steps=100)
    assert "the average of run/checkpoint-4" in command("merge run/checkpoint-4 --key ema --out a")
    assert "would mix the live weights" in command("merge run --steps 2:4 --out a", status=1)
    assert "the average of run/checkpoint-4" in command("export run shipped")
    assert_same(opened("full", "shipped"), trainer.model)
    assert "which is an average" in command("inspect run")

    train(llama(), 4, kind=Trainer, save_only_model=True)  # over the same folders
    assert "the average" not in command("merge run/checkpoint-4 --out b")
    refusal = command("export run/checkpoint-3 c", status=1)
    root = re.search(r"all the same, give (\S+)\. ", refusal)[1]
    assert "the average 'ema'" in command(f"export {root} c")


@pytest.mark.parametrize("validation", [True, False])
def test_a_checkpoint_that_another_run_saved_over_is_not_exported_or_resumed(validation, command):
    def mostly_frozen():
        model = llama().requires_grad_(False)
        model.model.norm.requires_grad_(True)
        return model

    ours = partial(EMATrainer, ema={"validation": validation})
    train(mostly_frozen(), 2, kind=ours)
    train(mostly_frozen(), 2, kind=Trainer, weight_decay=0.5, max_grad_norm=1e-3)
    assert "saved over run/checkpoint-2" in command("export run out", status=1)
    with pytest.raises(EMAError, match="saved over"):
        train(mostly_frozen(), 3, kind=ours, resume=True)
    Path("run/checkpoint-2/ema_fingerprints.json").unlink()
    command("export run out")


def test_a_checkpoint_whose_model_files_were_replaced_or_removed_is_still_read(command):
    trainer, folder = train(llama(), 2), Path("run/checkpoint-2")
    (folder / "model.safetensors").unlink()
    llama(5).save_pretrained(folder, max_shard_size="2KB")
    command("export run replaced")
    next(folder.glob("model-00001-*")).unlink()
    command(f"export {folder} removed")
    for name in ("replaced", "removed"):
        assert_same(opened("full", name), trainer.model)


def test_merge_takes_the_live_weights_of_release_0_1_from_the_trainers_own_files(command):
    folder = FIXTURES / "release-0.1/checkpoint-2"
    command(f"merge {folder} --out a.safetensors")
    assert_same(load_file("a.safetensors"), load_file(folder / "model.safetensors"))


def test_export_of_an_output_folder_names_what_it_read_and_the_best_checkpoint(command):
    worst_is_best = {"metric_for_best_model": "loss", "greater_is_better": True}
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = train(llama(), 3, **options, **worst_is_best)
    printed = command("export run last")
    assert "the average 'ema' of run/checkpoint-3/ema/step-3" in printed
    best = re.search(r"evaluated best, give (.*)", printed)[1]
    assert "evaluated best" not in command(f"export {best} best")
    assert_same(opened("full", "best"), trainer.model)


@pytest.mark.parametrize("kind", ["tied", "lora"])
def test_the_live_weights_of_a_trainers_checkpoint_become_a_folder_that_opens(kind, command):
    model = partly_trained(kind) if kind == "lora" else llama()
    assert kind == "lora" or model.lm_head.weight is model.model.embed_tokens.weight
    train(model, 2, lives := Lives())
    assert "the live weights 'model'" in command("export run/checkpoint-2 live --key model")
    assert_same(opened(kind, "live"), lives.at[2] if kind == "lora" else plain(lives.at[2]))
