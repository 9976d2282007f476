"""The command on what other tools wrote, and on what strangers may send."""

import json
import os
import pickle
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.checkpoint._format import manifest
from fsdp_ema.posthoc import PostHocEMA
from models import Net, follow, whole
from reference import assert_close, assert_same, pick

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:The fit for")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(text):
    return cli.main(shlex.split(text))


def fails(text, words, capsys):
    capsys.readouterr()
    assert command(text) == 1
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1


def as_torchtitan(live, **averages):
    names = [name for name, _ in Net().named_parameters(remove_duplicate=False)]
    ema = {
        f"state.{name}.ema_params.{key}": average[name]
        for key, average in averages.items()
        for name in names
    }
    moments = {f"state.{name}.exp_avg": 0 * live[name] for name in names}
    return {**live, "ema": ema, "optimizer": moments, "train_state": {"step": 4}}


def test_inspect_lists_what_it_finds_with_commands_that_work(capsys):
    live, fast, slow = (whole(Net(seed)) for seed in range(3))
    dcp.save(as_torchtitan(live, decay_0p9=fast, decay_0p999=slow), checkpoint_id="step-4")
    assert command("inspect step-4 --json") == 0
    report = json.loads(capsys.readouterr().out)
    found = report["models"] | report["averages"]
    keys = ".", "ema.state.*.ema_params.decay_0p9", "ema.state.*.ema_params.decay_0p999"
    assert tuple(found) == keys and found[keys[1]]["distance"] > 0
    for key, expected in zip(keys, (live, fast, slow), strict=True):
        assert command(found[key]["command"].removeprefix("fsdp-ema")) == 0
        assert_same(load_file("out.safetensors"), expected)
    assert command("inspect step-4") == 0 and found["."]["command"] in capsys.readouterr().out
    fails("export step-4 out.safetensors", "several averages", capsys)


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (lambda live, ema: as_torchtitan(live, decay=ema), ""),
        (lambda live, ema: {"app": {"net": live, "net_ema": ema}}, "--key app.net_ema"),
        (
            lambda live, ema: {
                "s": {f"{p}.{k}": w[k] for p, w in (("a", live), ("b", ema)) for k in w}
            },
            "--key s.b --model-key s.a",
        ),
        (lambda live, ema: ema, "--key ."),
    ],
)
def test_export_takes_another_trainers_average_under_any_prefix(layout, flags):
    dcp.save(layout(whole(Net(0)), whole(Net(1))), checkpoint_id="saved")
    assert command(f"export saved out.safetensors {flags}") == 0
    assert_same(load_file("out.safetensors"), Net(1))


def test_an_average_of_tensors_that_a_hook_splits_is_refused_and_a_renaming_is_kept(capsys):
    def split(module, state, *_):
        state["upper"], state["lower"] = state.pop("weight").chunk(2)

    def rename(module, state, *_):
        state["kernel"] = state.pop("weight")

    for hook in (split, rename):
        (model := torch.nn.Linear(2, 4)).register_state_dict_post_hook(hook)
        checkpoint.save({"ema": (ema := EMA(model))}, hook.__name__, step=0)
    dcp.save({**model.state_dict(), "ema": ema}, checkpoint_id="titan")
    fails("export titan out.safetensors", "state-dict hook", capsys)
    fails("export split out.safetensors", "state-dict hook", capsys)
    assert command("export rename out.safetensors --model-key model") == 0
    assert_same(load_file("out.safetensors"), model.state_dict())


def test_merge_takes_files_folders_and_top_level_weights_in_the_order_of_their_steps():
    weights = {step: whole(Net(step)) for step in (800, 900, 1000)}
    save_file(weights[800], "step-800.safetensors")
    EMA(Net(900)).export("checkpoint-900", max_shard_size="1KB")
    dcp.save(as_torchtitan(weights[1000]), checkpoint_id="step-1000")
    torch.save(weights[900], "model_step_900.pt")
    for step, state in weights.items():
        checkpoint.save({"model": state}, "run", step=step)
    names = [name for name, _ in Net().named_parameters()]
    expected = {n: (weights[800][n] + weights[900][n]) / 4 + weights[1000][n] / 2 for n in names}
    for inputs in (
        "run/step-1000 run/step-800 run/step-900",
        "checkpoint-900 step-1000 step-800.safetensors",
        "model_step_900.pt run/step-1000 step-800.safetensors",
    ):
        assert command(f"merge {inputs} --decay 0.5 --out out.safetensors") == 0
        assert_close(pick(load_file("out.safetensors"), names), expected)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_infinity_in_an_average_is_refused_by_merge_and_is_no_distance_of_0(capsys):
    ema = EMA(model := Net())
    ema.update()
    ema.weights()["gate.bias"].fill_(torch.inf)
    checkpoint.save({"model": model, "ema": ema}, "run", step=1)
    fails("merge run run --key ema --out out.safetensors", "gate.bias is not finite", capsys)
    assert command("inspect run") == 0 and "distance not finite" in capsys.readouterr().out


class Trap:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def test_no_code_from_a_file_is_run(capsys):
    model = Net()
    dcp.save(
        {"model": model.state_dict(), "ema": EMA(model), "args": Trap()}, checkpoint_id="saved"
    )
    with open("saved/.metadata", "rb") as file:
        index = pickle.load(file)
    index.storage_meta.checkpoint_id = Trap()
    with open("saved/.metadata", "wb") as file:
        pickle.dump(index, file)
    for text in ("inspect saved", "verify saved", "export saved a.pt", "merge saved --out b"):
        assert command(text) == 0
    dcp.save({"model": {**model.state_dict(), "note": Trap()}}, checkpoint_id="inside")
    torch.save({"weight": torch.ones(1), "note": Trap()}, "trap.pt")
    fails("merge inside --out a.pt", "would run code", capsys)
    fails("merge trap.pt --out a.pt", "would run code", capsys)
    # An object that poses as a tensor of the average, under the one name that a .pt export trusts.
    posing = EMA(torch.nn.ParameterDict({"_extra_state": torch.tensor(1.0)})).state_dict()
    dcp.save(
        {"ema": posing, "model": {"_extra_state": Trap(), "w": torch.ones(1)}}, checkpoint_id="a"
    )
    dcp.save({"ema": posing | {"shadow": {"_extra_state": Trap()}}}, checkpoint_id="b2")
    fails("inspect a", "would run code", capsys)
    fails("export b2 out.safetensors", "would run code", capsys)
    assert not os.path.exists("code-ran")


class Noted(torch.nn.Linear):
    def get_extra_state(self):
        return {"range": range(3)}


def test_a_modules_extra_state_is_copied_into_a_pickle_only(capsys):
    checkpoint.save({"model": (model := Noted(1, 1)), "ema": EMA(model)}, "run", step=0)
    fails("export run out.safetensors", "is not a tensor", capsys)
    assert command("export run out.pt") == 0
    assert torch.load("out.pt", weights_only=False)["_extra_state"] == {"range": range(3)}


@pytest.mark.parametrize(
    "library",
    [
        {"files": {"../outside": "text"}},
        {"conversion": {"steps": [["from_file.default", ["x"], {}, None]], "keys": {"a": 0}}},
    ],
)
def test_a_recorded_folder_cannot_reach_beyond_the_export(library, capsys):
    path = checkpoint.save({"ema": EMA(torch.nn.Linear(1, 1))}, "run", step=0)
    record = json.loads((path / "fsdp_ema.json").read_text())
    del record["format"], record["crc32"]
    (path / "fsdp_ema.json").write_bytes(manifest.encode(record | {"libraries": {"ema": library}}))
    fails("export run out", "cannot", capsys)
    assert os.listdir() == ["run"]


def test_a_manifest_field_of_the_wrong_type_gets_one_line(capsys):
    shutil.copytree(FORMAT_1 / "step-6", "step-6")
    record = json.loads((FORMAT_1 / "step-6/fsdp_ema.json").read_text())
    for field in ({"files": []}, {"step": "6"}, {"sources": {"model": 1}}, {"format": "1"}):
        with open("step-6/fsdp_ema.json", "w") as file:
            json.dump(record | field, file)
        fails("export step-6 out.pt", "is damaged", capsys)


@pytest.mark.parametrize("step", [2, 4])
def test_a_snapshot_with_a_damaged_manifest_is_refused(step, tmp_path, capsys):
    model = Net()
    follow(model, range(4), PostHocEMA(model, "snapshots", snapshot_every=2))
    (file,) = tmp_path.glob(f"snapshots/step-{step}-*/fsdp_ema.json")
    text = file.read_text()
    for spoiled in (text[:40], text.replace('"origin": 0', '"origin": 1'), None):
        file.write_text(spoiled) if spoiled else file.unlink()
        fails("posthoc snapshots --sigma-rel .1 --out out.pt", "damaged", capsys)
