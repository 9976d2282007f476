"""The step count that comes with weights, and what `load_weights` does without one."""

import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from fsdp_ema import EMA, checkpoint, cli, schedules
from fsdp_ema.posthoc import PostHocEMA
from models import Net, follow, whole
from reference import assert_same
from spies import no_warnings


def recorded_step(path):
    with safe_open(path, "pt") as file:
        return file.metadata().get("fsdp_ema.step")


@pytest.fixture
def run():
    follow(model := Net(), range(50), ema := EMA(model, schedules.Warmup()))
    return model, ema


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_an_export_gives_its_count_only_when_asked(name, run, tmp_path):
    model, saved = run
    path = saved.export(tmp_path / name, max_shard_size=1000)
    (fine_tune := EMA(model, 0.99)).load_weights(path)
    assert fine_tune.step == 0
    resumed = EMA(model, schedules.Warmup())
    with pytest.raises(ValueError, match=r'would erase .* step="saved"'):
        resumed.load_weights(path)
    assert_same(resumed.weights(), EMA(model).weights())
    resumed.load_weights(path, step="saved")
    follow(model, [50], saved, resumed)
    assert resumed.step == 51
    assert_same(resumed.weights(), saved.weights())


@pytest.mark.parametrize(
    "options",
    [
        {"decay": schedules.Power(0.1), "update_every": 4},
        {"decay": lambda n: 1 - 1 / n},
        {"decay": schedules.HalfLife(1000, rampup=0.05)},
    ],
    ids=["later", "function", "nearly"],
)
def test_weights_that_the_next_update_would_erase_are_refused(options):
    with pytest.raises(ValueError, match="would erase"):
        EMA(Net(), **options).load_weights(whole(Net(1)))


def test_a_constant_decay_is_not_refused_however_rare_its_updates():
    (ema := EMA(Net(), 0.9, update_every=500)).load_weights(given := whole(Net(1)))
    assert_same(ema.weights(), {name: given[name] for name in ema.weights()})


def test_looking_at_the_next_decay_takes_no_value_from_an_iterator():
    momenta = iter([0.1, 0.2])
    ema = EMA(Net(), lambda n: next(momenta))
    ema.load_weights(whole(Net(1)))
    ema.update(), ema.update()
    assert ema.metrics()["ema/start_share"] == pytest.approx(0.1 * 0.2)


def test_a_decay_that_was_looked_at_ahead_is_not_used_after_a_reset_or_a_refusal():
    ema = EMA(Net(), update_every=2)
    ema.load_weights(whole(Net(1)))
    ema.update(), ema.reset(), ema.update(), ema.update()
    assert ema.last_decay == pytest.approx(2 / 11 * 3 / 12)

    settings = {"decay": 0.0}
    ema = EMA(Net(), lambda n: settings["decay"])
    with pytest.raises(ValueError, match="would erase"):
        ema.load_weights(whole(Net(1)))
    settings["decay"] = 0.5
    ema.update()
    assert ema.last_decay == 0.5


def test_weights_that_the_next_window_would_erase_are_refused_with_no_step():
    follow(model := Net(), range(4), ema := EMA(model, schedules.Window(2, every=4)))
    with pytest.raises(ValueError, match="would erase"):
        ema.load_weights(whole(model))


def test_our_own_state_gives_its_count_when_asked(run):
    model, saved = run
    for weights in (saved.state_dict(), {"ema": saved.state_dict(), "epoch": 3}):
        (ema := EMA(model)).load_weights(weights, step="saved")
        assert ema.step == 50


def test_the_count_that_an_exports_config_has_inherited_is_not_taken(run, tmp_path):
    model, saved = run
    (saved.export(tmp_path) / "config.json").write_text('{"optimization_step": 500000}')
    (ema := EMA(model)).load_weights(tmp_path)
    assert ema.step == 0


def test_saved_is_refused_for_weights_with_no_sound_count(run, tmp_path):
    model, saved = run
    odd = {"fsdp_ema.step": "-3", "fsdp_ema.origin": "0"}
    save_file(whole(model), tmp_path / "odd.safetensors", odd)
    for weights in (saved.export(tmp_path / "a.pt"), whole(model), tmp_path / "odd.safetensors"):
        with pytest.raises(ValueError, match="no step count"):
            EMA(model).load_weights(weights, step="saved")
    with pytest.raises(ValueError, match='whole number, "saved" or None'):
        EMA(model).load_weights(whole(model), step="last")


@pytest.mark.parametrize("step", [None, "saved"])
def test_diffusers_state_dict_gives_its_count(step, tmp_path):
    theirs = EMAModel((model := nn.Linear(2, 2)).parameters())
    for _ in range(7):
        theirs.step(model.parameters())
    torch.save({"epoch": 1, "ema": theirs.state_dict()}, tmp_path / "a.pt")
    for weights in (theirs.state_dict(), tmp_path / "a.pt"):
        (ema := EMA(model)).load_weights(weights, step=step)
        assert (ema.step, ema.decay) == (7, schedules.Rational(0.9999))


@pytest.mark.filterwarnings("ignore:The fit")
def test_the_command_records_the_averages_own_count_and_a_merge_records_none(tmp_path):
    model = Net()
    ema, posthoc = EMA(model, 0.1), PostHocEMA(model, tmp_path / "snapshots", snapshot_every=2)
    follow(model, range(2), ema, posthoc)
    ema.reset(), posthoc.reset()
    follow(model, range(4), ema, posthoc)
    root, out = tmp_path / "run", tmp_path / "out.safetensors"
    checkpoint.save({"model": model, "ema": ema}, root, step=600)
    with no_warnings():
        assert cli.main(["export", str(root), str(out)]) == 0
    assert out.read_bytes() == ema.export(tmp_path / "live.safetensors").read_bytes()
    assert recorded_step(out) == "6"

    snapshots = str(tmp_path / "snapshots")
    assert cli.main(["posthoc", snapshots, "--sigma-rel", "0.1", "--out", str(out)]) == 0
    live = posthoc.synthesize(0.1).export(tmp_path / "live.safetensors")
    assert out.read_bytes() == live.read_bytes()

    folder, merged = str(ema.export(tmp_path / "folder")), tmp_path / "merged"
    assert cli.main(["merge", folder, folder, "--out", str(merged)]) == 0
    assert recorded_step(merged / "model.safetensors") is None
