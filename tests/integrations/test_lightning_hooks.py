"""A module's checkpoint hooks do with `EMACallback` what they do without it."""

import warnings
from pathlib import Path

import lightning.pytorch
import pytest
import torch
from torch import nn

from fsdp_ema import EMAWarning, cli
from fsdp_ema.integrations.lightning import EMACallback
from lightning_runs import batches, make_module, make_trainer, self_supervised
from models import local, whole
from ranks import on_ranks
from reference import assert_close, assert_same, pick

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
GATE = "net.gate.weight"


def with_hooks(seed, save=None, load=None):
    """Each of `save` and `load` gets the module and the state dict, and may return a new one."""

    def call(edit, module, checkpoint):
        module.calls += 1
        if edit and (state := edit(module, checkpoint.get("state_dict"))) is not None:
            checkpoint["state_dict"] = state

    class Module(type(make_module(seed=seed))):
        calls = 0

        def on_train_start(self):
            self.start = whole(self)

        def on_save_checkpoint(self, checkpoint):
            call(save, self, checkpoint)

        def on_load_checkpoint(self, checkpoint):
            call(load, self, checkpoint)

    module = Module()
    module.strict_loading = False
    return module


def fit(folder, module, *callbacks, epochs=1, strategy="auto", **resuming):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    savers = [] if resuming else [saver]
    options = {"max_epochs": epochs, "strategy": strategy, "enable_checkpointing": bool(savers)}
    make_trainer(folder, *callbacks, *savers, **options).fit(module, batches(3), **resuming)
    return module


def each(change):
    return lambda _, state: dict(change(key, value) for key, value in state.items())


def shorten(key):
    return key.removeprefix("net.")


def split(_, state):
    state["left"], state["right"] = (half.clone() for half in state.pop(GATE).chunk(2, dim=1))


def join(_, state):
    state[GATE] = torch.cat([state.pop("left"), state.pop("right")], dim=1)


def transpose(_, state):
    state[GATE] = state[GATE].T.contiguous()


def load_by_itself(module, state):
    module.net.load_state_dict(state)
    return {}


def move_to_the_module(module, state):
    module.load_state_dict(state)
    return {}


LENGTHEN = each(lambda key, value: (f"net.{key}", value))
UNDONE_AT_A_LOAD = {
    "no edit": (None, None),
    "renamed": (each(lambda key, value: (shorten(key), value)), LENGTHEN),
    "renamed and copied": (each(lambda key, value: (shorten(key), value.clone())), LENGTHEN),
    "taken from the module": (lambda module, _: module.net.state_dict(), LENGTHEN),
    "widened": (each(lambda k, v: (k, v.double() if v.is_floating_point() else v)), None),
    "loaded by the hook": (None, move_to_the_module),
    "renamed, and loaded by the hook": (lambda module, _: module.net.state_dict(), load_by_itself),
    "split": (split, join),
    "transposed": (transpose, transpose),
}


@pytest.mark.parametrize("name", UNDONE_AT_A_LOAD)
def test_hooks_that_undo_each_other_resume_exactly_and_evaluate_the_average(name, tmp_path):
    hooks, first, second = UNDONE_AT_A_LOAD[name], EMACallback(0.5), EMACallback(0.5)
    unbroken = fit(tmp_path, with_hooks(0, *hooks), first, epochs=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", EMAWarning)
        resumed = with_hooks(1, *hooks)
        fit(tmp_path, resumed, second, epochs=2, ckpt_path=tmp_path / "step=3.ckpt")
    assert (unbroken.calls, resumed.calls) == (2, 1)
    assert_same(second.ema.weights(), first.ema.weights())

    last, tested = tmp_path / "step=6.ckpt", with_hooks(2, *hooks)
    assert_same(type(tested).load_from_checkpoint(last, strict=False), unbroken)
    make_trainer(tmp_path, third := EMACallback(0.5)).test(tested, batches(1), last, verbose=False)
    assert_same(tested, unbroken)
    for callback in (first, second, third):
        callback.restore_live_weights()
    assert_same(resumed, unbroken)
    assert_same(tested, unbroken)


@pytest.mark.parametrize("name", UNDONE_AT_A_LOAD)
def test_hooks_that_undo_each_other_keep_an_average_that_is_not_validated(name, tmp_path):
    hooks = UNDONE_AT_A_LOAD[name]
    first, second = (EMACallback(0.5, validate=False) for _ in range(2))
    unbroken = fit(tmp_path, with_hooks(0, *hooks), first, epochs=2)
    path = tmp_path / "step=3.ckpt"
    assert_same(fit(tmp_path, with_hooks(1, *hooks), second, epochs=2, ckpt_path=path), unbroken)
    assert_same(second.ema.weights(), first.ema.weights())


def split_into_views(_, state, *__):
    state["left"], state["right"] = state.pop(GATE).chunk(2, dim=1)


@pytest.mark.parametrize("weights_only", [True, False])
def test_views_and_entries_that_a_hook_makes_have_the_average(weights_only, tmp_path):
    def save(stored):
        split_into_views(module, stored["state_dict"])
        stored["extra"] = [{"bias": (stored["state_dict"].pop("net.gate.bias"),)}]

    module, path = with_hooks(0), tmp_path / "last.ckpt"
    module.on_save_checkpoint = save
    module.on_train_end = lambda: module.trainer.save_checkpoint(path, weights_only=weights_only)
    fit(tmp_path, module, EMACallback(0.5))
    stored = torch.load(path)
    join(module, state := stored["state_dict"])
    (state["net.gate.bias"],) = stored["extra"][0]["bias"]
    assert_same(state, module)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_moved_weight_keeps_its_kind_in_any_container(weights_only, tmp_path):
    def save(stored):
        del stored["state_dict"][GATE]
        stored["tree"] = {"gate": module.net.gate.weight}
        stored["tree"]["root"] = stored["tree"]
        stored["array"] = stored["state_dict"].pop("net.gate.bias").numpy()

    module, path = with_hooks(0), tmp_path / "last.ckpt"
    module.on_save_checkpoint = save
    module.on_train_end = lambda: module.trainer.save_checkpoint(path, weights_only=weights_only)
    fit(tmp_path, module, EMACallback(0.5))
    stored = torch.load(path, weights_only=False)
    assert isinstance(stored["tree"]["gate"], nn.Parameter)
    gate = {"weight": stored["tree"]["gate"], "bias": torch.from_numpy(stored["array"])}
    assert_same(gate, module.net.gate)


def test_a_weights_only_save_gives_the_hook_the_modules_own_memory(tmp_path):
    def keep_the_gate(module, state):
        address = module.net.gate.weight.data_ptr()
        return {key: value for key, value in state.items() if value.data_ptr() == address}

    module, path = with_hooks(0, keep_the_gate), tmp_path / "weights.ckpt"
    module.on_train_end = lambda: module.trainer.save_checkpoint(path, weights_only=True)
    fit(tmp_path, module, EMACallback(0.5))
    assert_same(torch.load(path)["state_dict"], pick(whole(module), [GATE]))


def test_a_weight_that_is_stored_sparse_keeps_an_average_that_is_not_validated(tmp_path):
    hooks = (
        lambda _, state: state.update({GATE: state[GATE].to_sparse()}),
        lambda _, state: state.update({GATE: state[GATE].to_dense()}),
    )
    first, second = (EMACallback(0.5, validate=False) for _ in range(2))
    fit(tmp_path, with_hooks(0, *hooks), first, epochs=2)
    fit(tmp_path, with_hooks(1, *hooks), second, epochs=2, ckpt_path=tmp_path / "step=3.ckpt")
    assert_same(second.ema.weights(), first.ema.weights())


def test_a_weight_that_is_stored_quantized_keeps_an_average_that_is_not_validated(tmp_path):
    def save(_, state):
        state[GATE] = torch.quantize_per_tensor(state[GATE], 0.02, 0, torch.qint8)

    fit(tmp_path, with_hooks(0, save), saved := EMACallback(0.5, validate=False))
    module = with_hooks(1, load=lambda _, state: state.update({GATE: state[GATE].dequantize()}))
    fit(tmp_path, module, loaded := EMACallback(0.5, validate=False), ckpt_path=last(tmp_path))
    assert_same(loaded.ema.weights(), saved.ema.weights())


def test_a_weight_that_a_hook_moves_among_the_callbacks_keeps_both_sets(tmp_path):
    def moving(seed):
        module = with_hooks(seed)
        module.on_save_checkpoint = lambda c: c["callbacks"].update(gate=c["state_dict"].pop(GATE))
        module.on_load_checkpoint = lambda c: c["state_dict"].update({GATE: c["callbacks"]["gate"]})
        return module

    unbroken = fit(tmp_path, moving(0), EMACallback(0.5), epochs=2)
    path = tmp_path / "step=3.ckpt"
    assert_same(fit(tmp_path, moving(1), EMACallback(0.5), epochs=2, ckpt_path=path), unbroken)


@pytest.mark.parametrize("strategy", ["fsdp_sharded", "fsdp_one_file"])
@on_ranks(2)
def test_under_fsdp_an_evaluation_gets_what_a_save_hook_has_made_of_the_average(strategy, tmp_path):
    negate = each(lambda key, value: (key, -value if key == GATE else value))
    first = fit(tmp_path, with_hooks(0, negate), EMACallback(0.5), strategy=strategy)
    trainer = make_trainer(tmp_path, EMACallback(0.5), strategy=strategy)
    trainer.test(tested := with_hooks(1), batches(1), last(tmp_path), verbose=False)
    assert_same(tested, negate(None, whole(first)))


def test_a_callbacks_own_copy_of_a_dropped_weight_stays_live(tmp_path):
    class Snapshot(lightning.pytorch.Callback):
        def state_dict(self):
            return whole(module)

    module, callback = with_hooks(0, drop), EMACallback(0.5)
    fit(tmp_path, module, callback, Snapshot())
    callback.restore_live_weights()
    assert_same(torch.load(last(tmp_path))["callbacks"][Snapshot().state_key], module)


def test_going_back_to_the_initial_weights_is_an_edit_though_the_average_is_near_them(tmp_path):
    fit(tmp_path, with_hooks(0), EMACallback(0.999, validate=False))
    module, callback = with_hooks(0, load=drop), EMACallback(validate=False)
    with pytest.warns(EMAWarning, match=f"{GATE}, or a hook has dropped or changed"):
        fit(tmp_path, module, callback, epochs=2, ckpt_path=last(tmp_path))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp_one_file"])
@on_ranks(2)
def test_a_resume_with_no_step_left_ends_with_the_average_of_a_moved_layer(strategy, tmp_path):
    def moving(seed):
        def save(stored):  # for one file, only rank 0 has a state dict
            stored["gate"] = {"weight": stored["state_dict"].pop(GATE, None)}

        module = with_hooks(seed)
        module.on_save_checkpoint = save
        if strategy == "ddp":
            module.on_load_checkpoint = lambda c: module.net.gate.load_state_dict(c["gate"], False)
        return module

    first = fit(tmp_path, moving(0), EMACallback(0.5), strategy=strategy)
    first.trainer.save_checkpoint(path := tmp_path / "after.ckpt")
    assert_same(
        fit(tmp_path, moving(1), EMACallback(0.5), strategy=strategy, ckpt_path=path), first
    )


def test_a_state_dict_hook_that_returns_views_keeps_both_sets(tmp_path):
    module, callback = with_hooks(0), EMACallback(0.5)
    module.register_state_dict_post_hook(split_into_views)
    fit(tmp_path, module, callback).trainer.save_checkpoint(tmp_path / "after.ckpt")
    average = whole(module.state_dict())
    callback.restore_live_weights()
    for name in ("step=3.ckpt", "after.ckpt"):
        stored = torch.load(tmp_path / name)
        assert_same(stored["state_dict"], average)
        assert_same(stored["current_model_state"], module.state_dict())


def drop(_, state):
    del state[GATE]


def permute(_, state):
    state[GATE] = state[GATE].flip(1)


def permute_in_place(_, state):
    state[GATE].data.copy_(state[GATE].flip(1))


def set_buffer(_, state):
    state["net.norm.num_batches_tracked"] = torch.tensor(77)


def set_dropped_on_the_module(module, state):
    module.net.gate.weight.data.fill_(3)


HALVE = each(lambda key, value: (key, value.half() if value.is_floating_point() else value))
# The hooks, and the tensors whose averages have to start anew.
EDITS = {
    "dropped at the save": (drop, None, [GATE]),
    "dropped at the load": (None, drop, [GATE]),
    "dropped, and set on the module": (drop, set_dropped_on_the_module, [GATE]),
    "dropped, and refilled": (drop, lambda module, state: module.state_dict() | state, [GATE]),
    "permuted": (None, permute, [GATE]),
    "permuted in place": (None, permute_in_place, [GATE]),
    "halved, and permuted": (HALVE, permute, [GATE]),
    "a buffer is set": (None, set_buffer, []),
}


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("name", EDITS)
def test_a_resume_starts_from_the_weights_that_it_would_have_with_no_callback(
    name, validate, tmp_path
):
    *hooks, anew = EDITS[name]
    starts, saved, loaded = [], *(EMACallback(decay, validate=validate) for decay in (0.5, 1.0))

    for folder, before, after in (("plain", [], []), ("ours", [saved], [loaded])):
        fit(tmp_path / folder, with_hooks(0, *hooks), *before)
        path = tmp_path / folder / "step=3.ckpt"
        starts.append(fit(tmp_path, with_hooks(1, *hooks), *after, epochs=2, ckpt_path=path).start)
    assert_same(starts[1], starts[0])
    # At a decay of 1 the average stays what the load made it.
    assert_same(loaded.ema.weights(), saved.ema.weights() | pick(starts[0], anew))


def test_an_edit_is_reported_and_an_evaluation_gets_the_edited_average(tmp_path):
    fit(tmp_path, with_hooks(0), EMACallback(0.5))
    tested, path = with_hooks(1, load=permute), tmp_path / "step=3.ckpt"
    with pytest.warns(EMAWarning, match=f"{GATE}, or a hook has dropped or changed"):
        make_trainer(tmp_path, EMACallback(0.5)).test(tested, batches(1), path, verbose=False)
    assert_same(tested, type(tested).load_from_checkpoint(path))


@pytest.mark.parametrize("hook_of", ["the module", "an earlier callback", "a later callback"])
def test_frozen_weights_that_a_hook_drops_take_no_room(hook_of, tmp_path):
    class Drop(lightning.pytorch.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            del checkpoint["state_dict"]["frozen.weight"]

    def save(_, state):
        del state["frozen.weight"]

    module = with_hooks(0, save if hook_of == "the module" else None)
    module.frozen = nn.Embedding(1000, 1000).requires_grad_(False)
    earlier, later = ([Drop()] * (hook_of == f"{n} callback") for n in ("an earlier", "a later"))
    fit(tmp_path, module, *earlier, EMACallback(), *later)
    assert (tmp_path / "step=3.ckpt").stat().st_size < 100_000


def test_every_copy_has_the_keys_that_the_hook_left_and_the_hook_sees_the_average(tmp_path):
    def save(module, state):
        module.given = whole(state)
        return {shorten(key): value for key, value in state.items() if key != GATE}

    module = fit(tmp_path, with_hooks(0, save), EMACallback(0.5))
    assert_same(module.given, module)
    expected, stored = save(module, whole(module)), torch.load(tmp_path / "step=3.ckpt")
    assert stored["current_model_state"].keys() == stored["state_dict"].keys() == expected.keys()
    assert stored["fsdp_ema"]["shadow"].keys() == expected.keys() - {"norm.num_batches_tracked"}
    assert cli.main(["export", f"{tmp_path}/step=3.ckpt", f"{tmp_path}/out.pt"]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), expected)


def test_weights_that_a_hook_moves_out_of_the_state_dict_keep_their_average(tmp_path):
    def moving(seed):
        module = with_hooks(seed)
        module.on_save_checkpoint = lambda stored: stored.update(mine=stored.pop("state_dict"))
        module.on_load_checkpoint = lambda stored: stored.update(state_dict=stored.pop("mine"))
        return module

    unbroken = fit(tmp_path, moving(0), EMACallback(0.5), epochs=2)
    path = tmp_path / "step=3.ckpt"
    assert_same(fit(tmp_path, moving(1), EMACallback(0.5), epochs=2, ckpt_path=path), unbroken)


@pytest.mark.parametrize("name", ["renamed", "split", "transposed", "loaded by the hook"])
def test_release_0_2_stored_the_live_weights_without_the_hook_and_still_resumes(name, tmp_path):
    save, load = UNDONE_AT_A_LOAD[name]
    unbroken = fit(tmp_path, with_hooks(0), EMACallback(0.5), epochs=2)
    stored = torch.load(path := tmp_path / "step=3.ckpt")
    with_hooks(0, save).on_save_checkpoint(stored)  # that release called it last
    torch.save(stored, path)
    resumed = fit(tmp_path, with_hooks(1, load=load), EMACallback(0.5), epochs=2, ckpt_path=path)
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("source", ["the state dict", "the module"])
def test_a_layer_that_a_hook_stores_beside_the_state_dict_keeps_both_sets(
    source, validate, tmp_path
):
    def moving(seed):
        def save(stored):
            taken = stored["state_dict"].pop(GATE)
            own = module.net.gate.weight.detach().clone()
            stored["extra"] = {"gate": taken if source == "the state dict" else own}

        module = with_hooks(seed)
        module.on_save_checkpoint = save
        module.on_load_checkpoint = lambda c: c["state_dict"].update({GATE: c["extra"]["gate"]})
        return module

    first, second = (EMACallback(0.5, validate=validate) for _ in range(2))
    unbroken = fit(tmp_path, moving(0), first, epochs=2)
    resumed = fit(tmp_path, moving(1), second, epochs=2, ckpt_path=tmp_path / "step=3.ckpt")
    assert_same(resumed, unbroken)
    assert_same(second.ema.weights(), first.ema.weights())
    assert torch.equal(torch.load(last(tmp_path))["extra"]["gate"], unbroken.net.gate.weight)


def test_release_0_2_stored_live_weights_as_the_model_if_the_hook_took_them_from_the_module(
    tmp_path,
):
    first = fit(tmp_path, with_hooks(0), EMACallback(0.5))
    stored = torch.load(path := tmp_path / "step=3.ckpt")
    torch.save(stored | {"state_dict": stored["current_model_state"]}, path)
    make_trainer(tmp_path, EMACallback(0.5)).test(tested := with_hooks(1), batches(1), path)
    assert_same(tested, first)


def test_an_evaluation_gets_what_a_save_hook_has_made_of_the_average(tmp_path):
    fit(tmp_path, with_hooks(0, save=permute), EMACallback(0.5))
    tested, path = with_hooks(1), tmp_path / "step=3.ckpt"
    make_trainer(tmp_path, EMACallback(0.5)).test(tested, batches(1), path, verbose=False)
    assert_same(tested, torch.load(path)["state_dict"])


def test_a_module_whose_state_dict_has_other_keys_than_its_tensors(tmp_path):
    def delegating(seed):
        module = with_hooks(seed)
        module.state_dict, module.load_state_dict = (
            module.net.state_dict,
            module.net.load_state_dict,
        )
        return module

    first, second, third = (EMACallback(0.5) for _ in range(3))
    unbroken = fit(tmp_path, delegating(0), first, epochs=2)
    resumed = fit(tmp_path, delegating(1), second, epochs=2, ckpt_path=tmp_path / "step=3.ckpt")
    make_trainer(tmp_path, third).test(tested := delegating(2), batches(1), last(tmp_path))
    for _ in ("the averages", "the live weights"):
        assert_same(resumed, unbroken)
        assert_same(tested, unbroken)
        for callback in (first, second, third):
            callback.restore_live_weights()


def test_lazy_and_sparse_tensors_pass_through_the_hooks(tmp_path):
    def mixed(seed):
        module = with_hooks(seed)
        module.lazy = nn.LazyLinear(2)
        module.register_buffer("sparse", torch.eye(3).mul(seed + 1).to_sparse())
        module.on_train_start = lambda: None
        return module

    (first := mixed(0)).lazy(torch.ones(3))
    fit(tmp_path, first, saved := EMACallback(0.5))
    trainer = make_trainer(tmp_path, loaded := EMACallback(0.5))
    trainer.test(second := mixed(1), batches(1), last(tmp_path), weights_only=False)
    assert_same(loaded.ema.weights(), saved.ema.weights())
    assert torch.equal(second.sparse.to_dense(), torch.eye(3))


def test_a_layer_that_was_renamed_and_one_that_has_grown_since_the_save(tmp_path):
    def load(_, state):
        state["net.embed.weight"] = state["net.head.weight"] = torch.ones(7, 8)
        return {key.replace(".gate.", ".door."): value for key, value in state.items()}

    fit(tmp_path, with_hooks(0), saved := EMACallback(0.5))
    module = with_hooks(1, load=load)
    module.net.door = module.net._modules.pop("gate")
    module.net.embed.weight = module.net.head.weight = nn.Parameter(torch.zeros(7, 8))
    module.test_step = lambda *_: None
    trainer = make_trainer(tmp_path, loaded := EMACallback(0.5))
    trainer.test(module, batches(1), tmp_path / "step=3.ckpt", verbose=False)
    assert_same(loaded.ema.weights(), load(module, saved.ema.weights()))


def test_an_edited_teacher_stays_edited_and_a_dropped_one_is_the_average_again(tmp_path):
    def load(checkpoint):
        state = module.state_dict() | checkpoint["state_dict"]
        checkpoint["state_dict"] = state | {"teacher.gate.bias": state["net.gate.bias"]}

    first = self_supervised(0)
    first.on_save_checkpoint = lambda stored: stored["state_dict"].pop("teacher.gate.weight")
    fit(tmp_path, first, EMACallback(0.5, target="teacher"))
    module = self_supervised(3)
    module.on_load_checkpoint = load
    fit(tmp_path, module, EMACallback(1.0, target="teacher"), epochs=2, ckpt_path=last(tmp_path))
    live = torch.load(last(tmp_path))["current_model_state"]["net.gate.bias"]
    expected = dict(first.teacher.named_parameters()) | {"gate.bias": live}
    assert_same(dict(module.teacher.named_parameters()), expected)


def last(folder):
    return max(Path(folder).glob("step=*.ckpt"))


@pytest.mark.parametrize("strategy", ["fsdp_sharded", "fsdp_one_file"])
@on_ranks(2)
def test_under_fsdp_a_hook_finds_the_live_weights_in_the_module_and_may_edit_them(
    strategy, tmp_path
):
    def load(module, _):
        module.found = whole(module)
        local(module.net.gate.weight).data.neg_()  # one row, so rank 1 has nothing to change

    path, saved, loaded = tmp_path / "step=3.ckpt", EMACallback(0.5), EMACallback(1.0)
    first = fit(tmp_path, with_hooks(0, HALVE), saved, strategy=strategy)
    average = whole(saved.ema.weights())
    saved.restore_live_weights()
    live = {key: value.to(whole(first)[key]) for key, value in HALVE(None, whole(first)).items()}
    module = with_hooks(1, load=load)
    fit(tmp_path, module, loaded, epochs=2, strategy=strategy, ckpt_path=path)
    assert_same(module.found, live)
    assert_same(module.start, live | {GATE: -live[GATE]})
    assert_same(loaded.ema.weights(), average | {GATE: -live[GATE]})

    tested = with_hooks(2, load=load)
    trainer = make_trainer(tmp_path, EMACallback(0.5), strategy=strategy)
    trainer.test(tested, batches(1), path, verbose=False)
    assert_close(pick(whole(tested), average), average | {GATE: -average[GATE]}, 2e-3)
