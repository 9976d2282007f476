"""`load_weights`, the command and Lightning open the same things, and find the same average."""

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from fsdp_ema import EMA, EMAError, EMAWarning, checkpoint, cli
from fsdp_ema.integrations.lightning import EMACallback
from lightning_runs import batches, make_module, make_trainer
from models import Net, drift, follow, whole
from reference import assert_same, pick

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:The average is still", "ignore:.*by its name"
)
NAMES = [name for name, _ in Net().named_parameters()]


def parameters(model):
    return pick(whole(model), [name for name, _ in model.named_parameters(remove_duplicate=False)])


def flat(nested, prefix=""):
    if not isinstance(nested, dict):
        return {prefix[:-1]: nested.clone()} if isinstance(nested, torch.Tensor) else {}
    return {k: v for key, each in nested.items() for k, v in flat(each, f"{prefix}{key}.").items()}


WRITERS = {
    "a.ckpt": torch.save,
    "a.pt": torch.save,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "root": lambda state, path: checkpoint.save(state, path, step=1),
    "a.safetensors": lambda state, path: save_file(flat(state), path),
}
LAYOUTS = {
    "params": lambda ema, other: {"ema": {"params": ema, "decay": 0.9}},
    "twice": lambda ema, other: {"ema": {"params": ema, "ema_weights": dict(ema)}},
    "beside another": lambda ema, other: {"ema": ema, "swa": other},
    "elsewhere": lambda ema, other: {"extra": {"shadow": ema}, "loss_avg": torch.ones(2)},
    "without dots": lambda ema, other: {"net_ema": {k.replace(".", ""): ema[k] for k in ema}},
}


@pytest.mark.parametrize("name", WRITERS)
def test_load_weights_and_the_command_find_the_same_average_in_any_container(name, tmp_path):
    average, other = parameters(Net(1)), parameters(Net(2))
    for layout, make in LAYOUTS.items():
        (folder := tmp_path / layout).mkdir()
        live = whole(Net(3)) if name == "a.safetensors" else {"model": whole(Net(3))}
        WRITERS[name](live | make(average, other), folder / name)
        (ema := EMA(Net())).load_weights(folder / name, step=5)
        assert_same(pick(ema.weights(), NAMES), pick(average, NAMES))
        out = folder / "out.safetensors"
        assert cli.main(["export", str(folder / name), str(out), "--tracked-only"]) == 0, layout
        assert_same(load_file(out), average)


def modules(**states):
    return {f"{key}.{name}": each for key, state in states.items() for name, each in state.items()}


def without_dots(state):
    return {name.replace(".", ""): each for name, each in state.items()}


BESIDE = {
    "ema-pytorch": lambda live, ema: modules(online_model=live, ema_model=ema),
    "DINOv2": lambda live, ema: {"model": modules(student=live, teacher=ema)},
    "DINO": lambda live, ema: {"student": modules(module=live), "teacher": ema},
    "latent diffusion": lambda live, ema: modules(model=live, model_ema=without_dots(ema)),
    "a wider teacher": lambda live, ema: modules(
        teacher={
            name: torch.cat([each, each]) if each.ndim else each for name, each in live.items()
        },
        student=live,
        ema=ema,
    ),
    "a probe": lambda live, ema: {"model": live, "ema": ema, "head": Net().gate.state_dict()},
}


@pytest.mark.parametrize("layout", BESIDE)
def test_both_find_an_average_among_modules_and_it_keeps_its_names(layout, tmp_path):
    average, path = whole(Net(1)), tmp_path / "a.pt"
    torch.save(BESIDE[layout](whole(Net(2)), average), path)
    (ema := EMA(Net())).load_weights(path, step=5)
    assert_same(ema.weights(), pick(average, ema.weights()))
    assert cli.main(["export", str(path), f"{tmp_path}/out.safetensors"]) == 0
    assert_same(load_file(tmp_path / "out.safetensors"), average)


def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(count, count) for _ in range(count))).state_dict()


def test_the_command_does_not_guess_which_network_of_a_gan_is_meant(tmp_path, capsys):
    average = layers(2)
    torch.save(modules(G=layers(2), G_ema=average, D=layers(3), D_ema=layers(3)), tmp_path / "a.pt")
    command = ["export", f"{tmp_path}/a.pt", f"{tmp_path}/out.pt"]
    assert cli.main(command) == 1 and "G_ema" in capsys.readouterr().err
    assert cli.main([*command, "--key", "G_ema"]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), average)


def test_the_command_puts_an_average_of_some_networks_into_the_whole_model(tmp_path):
    teacher, average = modules(teacher=layers(2)), modules(student=layers(2), critic=layers(3))
    live = modules(student=layers(2), critic=layers(3))
    torch.save(live | teacher | modules(ema=average), tmp_path / "a.pt")
    assert cli.main(["export", f"{tmp_path}/a.pt", f"{tmp_path}/out.pt"]) == 0
    assert_same(pick(torch.load(tmp_path / "out.pt"), average | teacher), average | teacher)


DISTILLATIONS = {
    "of the student": lambda both, ema: both | modules(ema=modules(student=ema)),
    "of both": lambda both, ema: {"model": both, "ema": both | modules(student=ema)},
    "of a part": lambda both, ema: both | {"ema": {"gate.weight": ema["gate.weight"]}},
}


@pytest.mark.parametrize("layout", DISTILLATIONS)
def test_a_teacher_is_no_average_beside_another_average(layout):
    both = modules(student=whole(Net(1)), teacher=whole(Net(2)))
    with pytest.raises(EMAError, match=r"several prefixes|does not fit"):
        EMA(Net()).load_weights(DISTILLATIONS[layout](both, whole(Net(3))), step=5)


MARKED = ["grad_tts_ema", "ema.WaveGrad", "recurrent.ema", "student_ema", "EMA.average_model_state"]
UNMARKED = ["Stop{'monitor': 'loss_ema'}.weights", "grad_sq_ema", "ema.grads", "ema.student"]


@pytest.mark.parametrize("key", MARKED + UNMARKED)
def test_which_keys_mark_an_average(key):
    weights, ema = modules(model=whole(Net(1)), **{key: whole(Net(2))}), EMA(Net())
    if key in UNMARKED:
        with pytest.raises(EMAError):
            ema.load_weights(weights, step=5)
    else:
        ema.load_weights(weights, step=5)
        assert_same(ema.weights(), pick(whole(Net(2)), ema.weights()))


@pytest.mark.parametrize(
    "ema", [{"loss": torch.ones(3)}, [each.data for each in Net().parameters()]]
)
def test_the_command_takes_nothing_else_in_place_of_an_ema_that_it_cannot_use(ema, tmp_path):
    for others in ({}, {"swa": whole(Net(1))}):
        torch.save({"model": whole(Net()), "ema": ema, **others}, tmp_path / "a.pt")
        assert cli.main(["export", f"{tmp_path}/a.pt", f"{tmp_path}/out.pt"]) == 1


def test_of_several_averages_of_ours_both_take_the_usual_one_with_its_count(tmp_path):
    follow(model := Net(), range(3), usual := EMA(model, 0.5), slow := EMA(model, 0.9))
    slow.reset(7)
    checkpoint.save({"model": model, "ema": usual, "a_slow": slow}, tmp_path, step=3)
    (ema := EMA(Net(1))).load_weights(tmp_path)
    assert ema.step == 3
    assert_same(ema.weights(), usual.weights())


def test_a_state_of_ours_in_a_file_of_its_own_is_exported(tmp_path):
    follow(model := torch.nn.Linear(2, 2), range(3), ema := EMA(model, 0.5))
    torch.save(ema.state_dict(), tmp_path / "ema.pt")
    assert cli.main(["export", f"{tmp_path}/ema.pt", f"{tmp_path}/out.safetensors"]) == 0
    assert_same(load_file(tmp_path / "out.safetensors"), ema.weights())


def plain_checkpoint(folder, **entries):
    trainer = make_trainer(folder)
    trainer.fit(module := make_module(), batches(2))
    trainer.save_checkpoint(path := folder / "plain.ckpt")
    torch.save(torch.load(path) | entries, path)
    return module, path


def validated(folder, path):
    make_trainer(folder, EMACallback()).validate(module := make_module(seed=9), batches(1), path)
    return parameters(module)


@pytest.mark.parametrize("names", ["the module's", "its network's"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lightning_evaluates_the_average_that_the_command_finds(layout, names, tmp_path):
    average = parameters(make_module(seed=1))
    stored = average if names == "the module's" else parameters(Net(1))
    other = {name: value + 1 for name, value in stored.items()}
    _, path = plain_checkpoint(tmp_path, **LAYOUTS[layout](stored, other))
    assert_same(validated(tmp_path, path), average)
    assert cli.main(["export", str(path), f"{tmp_path}/out.safetensors"]) == 0
    assert_same(pick(load_file(tmp_path / "out.safetensors"), stored), stored)


@pytest.mark.parametrize("name", ["OnlineEMA", "EMA{'validate_current': False, 'decay': 0.9}"])
def test_the_name_of_a_callback_does_not_hide_its_average(name, tmp_path):
    average = parameters(make_module(seed=1))
    state = {"ema_shadow_params": average, "original_state_dict": parameters(make_module(seed=2))}
    _, path = plain_checkpoint(tmp_path, callbacks={name: state})
    assert_same(validated(tmp_path, path), average)


def test_lightning_takes_no_other_entry_for_an_average_and_refuses_one_of_a_part(tmp_path):
    initial = parameters(make_module(seed=1))
    others = {
        "callbacks": {
            "StochasticWeightAveraging": {"average_model_state": initial, "n_averaged": 3},
            "GrokfastEMA": {"grads": initial},
            "MovingAverageEarlyStopping": {"best_weights": initial},
            "Clipper": {"norm_ema": {name: each.norm() for name, each in initial.items()}},
        },
        "best_weights": initial,
        "ema_losses": [torch.tensor(0.5), torch.ones(8)],
    }
    module, path = plain_checkpoint(tmp_path, **others)
    assert_same(validated(tmp_path, path), parameters(module))
    assert cli.main(["export", str(path), f"{tmp_path}/out.safetensors"]) == 1
    _, path = plain_checkpoint(tmp_path, ema=dict(list(initial.items())[:2]))
    with pytest.raises(EMAError, match="lack"):
        validated(tmp_path, path)


def test_the_average_that_lightning_has_validated_is_the_one_that_is_found(tmp_path):
    class Second(EMACallback):
        pass

    callbacks = EMACallback(0.9, validate=False), Second(0.5)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "a")
    trainer = make_trainer(tmp_path, *callbacks, saving, enable_checkpointing=True)
    trainer.fit(module := make_module(), batches(4))
    assert cli.main(["export", f"{tmp_path}/a.ckpt", f"{tmp_path}/out.safetensors"]) == 0
    assert_same(load_file(tmp_path / "out.safetensors"), module)
    (ema := EMA(make_module(seed=1))).load_weights(tmp_path / "a.ckpt", step="saved")
    assert_same(ema.weights(), callbacks[1].ema.weights())


def test_a_module_that_was_changed_after_training_is_pointed_out(tmp_path):
    trainer = make_trainer(tmp_path, callback := EMACallback(0.5))
    trainer.fit(module := make_module(), batches(8))
    drift(module, 0)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.warns(EMAWarning, match="held other weights.*'state_dict'"):
        (ema := EMA(make_module(seed=1))).load_weights(path)
    assert_same(ema.weights(), callback.ema.weights())
    assert cli.main(["export", str(path), f"{tmp_path}/out.pt", "--key", "state_dict"]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), module)
