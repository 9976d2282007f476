"""Swaps are judged by the model's outputs: FSDP and autocast keep copies of the weights."""

import copy
import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.torch import overwriting
from layouts import LAYOUTS
from models import Net, adam, follow, loss, mesh, outputs, plain_outputs, sharded_net, train, whole
from ranks import on_ranks, on_shared_ranks
from reference import Reference, assert_close, assert_same, averaged_by_default
from spies import no_warnings


def trained(decay=0.7, **options):
    model = sharded_net()
    optimizer, ema, reference = adam(model), EMA(model, decay, **options), Reference(model, decay)
    ema.attach(optimizer)
    train(model, optimizer, range(3), reference.update)
    return model, optimizer, ema, reference


def assert_training_goes_on_undisturbed(model, optimizer, ema):
    """Train a `trained()` run further, and compare it with a run that nothing has disturbed."""
    train(model, optimizer, range(3, 5))
    untouched, optimizer, expected, _ = trained()
    train(untouched, optimizer, range(3, 5))
    assert_same(model, untouched)
    assert_same(ema.weights(), expected.weights())


@on_shared_ranks(0, 3)
def test_outputs_are_the_averages_inside_and_the_live_models_after():
    model, optimizer, ema, reference = trained()
    for step in (3, 4):
        live, averaged = whole(model), plain_outputs(reference.state())
        outputs(model)
        with ema.apply_to_model() as given:
            assert given is model
            torch.testing.assert_close(outputs(model), averaged)
        assert torch.equal(outputs(model), plain_outputs(live))
        assert_same(model, live)
        train(model, optimizer, [step], reference.update)


@on_shared_ranks(2)
def test_a_pending_prefetch_does_not_bring_back_the_other_weights():
    model, _, ema, reference = trained()
    live, averaged = plain_outputs(whole(model)), plain_outputs(reference.state())
    model.blocks[1].unshard(async_op=True)
    with ema.apply_to_model():
        torch.testing.assert_close(outputs(model), averaged)
        model.blocks[1].unshard(async_op=True)
    assert torch.equal(outputs(model), live)


@on_ranks(0, 2)
def test_an_exception_in_the_middle_of_a_forward_leaves_no_trace():
    def fail(*_):
        raise KeyError("from the model")

    model, optimizer, ema, _ = trained()
    hook = model.blocks[1].down.register_forward_hook(fail)
    with pytest.raises(KeyError, match="from the model"), ema.apply_to_model():
        model(torch.arange(5))
    hook.remove()
    assert_training_goes_on_undisturbed(model, optimizer, ema)


def fail_in_a_backward_inside_a_swap(model, ema, where):
    def fail(_):
        raise KeyError("from the model")

    def fail_in_backward(module, inputs, output):
        output.register_hook(fail)

    hook = model.get_submodule(where).register_forward_hook(fail_in_backward)
    with pytest.raises(KeyError, match="from the model"), ema.apply_to_model():
        loss(model, 9).backward()
    hook.remove()


def fail_in_a_forward_inside_a_swap(model, ema):
    hook = model.blocks[1].down.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), ema.apply_to_model():
        outputs(model)
    hook.remove()
    model.train()


each_way_to_accumulate = pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("fsdp", "set_requires_gradient_sync"),
        ("mixed_precision", "set_requires_gradient_sync"),
        ("hsdp", "set_requires_all_reduce"),
    ],
)


def gradients_after(layout, setting, while_accumulating):
    """Return the gradients after `while_accumulating(model, ema)` and one last microbatch."""
    model = LAYOUTS[layout](Net())
    getattr(model, setting)(False)
    while_accumulating(model, EMA(model))
    getattr(model, setting)(True)
    loss(model, 0).backward()
    return {name: each.grad for name, each in model.named_parameters()}


@each_way_to_accumulate
@on_ranks(2)
def test_failed_passes_inside_a_swap_while_gradients_accumulate(layout, setting):
    def failed_backward(model, ema):
        fail_in_a_backward_inside_a_swap(model, ema, "blocks.1.down")
        model.zero_grad()

    def microbatch(model, ema):
        loss(model, 1).backward()

    def microbatch_and_failed_forward(model, ema):
        microbatch(model, ema)
        fail_in_a_forward_inside_a_swap(model, ema)

    def microbatch_and_failed_backward(model, ema):
        microbatch(model, ema)
        failed_backward(model, ema)

    after = partial(gradients_after, layout, setting)
    with no_warnings():
        assert_same(after(failed_backward), after(lambda model, ema: None))
        assert_same(after(microbatch_and_failed_forward), after(microbatch))
    with pytest.warns(UserWarning, match="gradients of earlier microbatches"):
        after(microbatch_and_failed_backward)


@pytest.mark.parametrize("where", ["blocks.1.down", "gate"])
@on_ranks(2)
def test_an_exception_in_the_middle_of_a_backward_leaves_every_later_gradient(where):
    model, optimizer, ema, _ = trained()
    fail_in_a_backward_inside_a_swap(model, ema, where)
    optimizer.zero_grad()
    assert_training_goes_on_undisturbed(model, optimizer, ema)


@on_shared_ranks(0, 2)
def test_autocast_does_not_keep_casts_of_the_other_weights():
    model, _, ema, _ = trained()
    with torch.autocast("cpu"), ema.apply_to_model():
        averaged = outputs(model)
    with torch.autocast("cpu"):
        live = outputs(model)
        with ema.apply_to_model():
            assert torch.equal(outputs(model), averaged)
        assert torch.equal(outputs(model), live)
    assert not torch.equal(live, averaged)


@on_shared_ranks(2)
def test_before_start_step_the_swap_shows_the_current_weights():
    model, _, ema, _ = trained(start_step=100)
    live = plain_outputs(whole(model))
    with ema.apply_to_model():
        assert torch.equal(outputs(model), live)


@on_shared_ranks(2)
def test_statistics_recalibrated_in_the_swap_are_exported_there_and_gone_after(tmp_path):
    model, _, ema, reference = trained()
    live, plain = whole(model), Net()
    plain.load_state_dict(reference.state())
    with ema.apply_to_model(), torch.no_grad():
        for each in (model, plain):
            loss(each, 7)
        assert_close(load_file(ema.export(tmp_path / "ema.safetensors")), plain)
    assert_same(model, live)


@on_shared_ranks(2)
def test_swaps_nest_and_other_readers_still_see_their_own_average(tmp_path):
    model = sharded_net()
    first, second = EMA(model, 0.5), EMA(model, 0.9, include="gate.*")
    follow(model, range(3), first, second)
    live = whole(model)
    states = [live | whole(ema.weights()) for ema in (first, second)]
    with first.apply_to_model():
        assert_same(load_file(second.export(tmp_path / "second.safetensors")), states[1])
        with second.apply_to_model():
            assert torch.equal(outputs(model), plain_outputs(states[1]))
            with first.apply_to_model():
                assert torch.equal(outputs(model), plain_outputs(states[0]))
        assert torch.equal(outputs(model), plain_outputs(states[0]))
    assert_same(model, live)


@on_shared_ranks(2)
def test_nothing_can_take_averaged_weights_for_the_training_weights(tmp_path):
    model, optimizer, ema, _ = trained()
    other, part = EMA(model), EMA(model.blocks[0])
    saved, live = other.state_dict(), whole(model)
    path = checkpoint.save({"model": model}, tmp_path, step=0)
    loss(model, 0).backward()
    live = whole(model)
    calls = [
        other.update,
        part.update,
        other.reset,
        other.state_dict,
        ema.state_dict,
        optimizer.step,
        checkpoint.ModelState(model).state_dict,
        lambda: other.load_state_dict(saved),
        lambda: other.load_weights(live, step=1),
        lambda: other.copy_to(model),
        lambda: EMA(model),
        lambda: checkpoint.save({"model": model}, tmp_path, step=1),
        lambda: checkpoint.load({"model": model}, path),
    ]
    with ema.apply_to_model():
        for call in calls:
            with pytest.raises(EMAError, match="averaged weights are applied"):
                call()
    assert (ema.step, other.step, checkpoint.latest(tmp_path)) == (3, 0, path)
    assert_same(model, live)


def test_apply_shadow_and_restore_may_be_repeated_but_not_crossed():
    model, _, ema, reference = trained()
    other, live, averaged = EMA(model), whole(model), reference.state()
    ema.restore()
    ema.apply_shadow()
    ema.apply_shadow()
    assert_close(model, averaged)
    other.apply_shadow()
    with pytest.raises(EMAError, match="reverse order"):
        ema.restore()
    other.restore()
    ema.restore()
    ema.restore()
    assert_same(model, live)


def test_a_pending_backward_survives_a_swap():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    ema = EMA(model, 0.5)
    follow(model, [0], ema)
    result = model(torch.ones(2))
    with ema.apply_to_model():
        pass
    result.backward()
    assert torch.equal(model[0].bias.grad, model[1].weight[0])


def test_a_buffer_that_forward_replaces_comes_back():
    model = nn.Linear(2, 2)
    model.register_buffer("seen", torch.zeros(1))
    with EMA(model).apply_to_model():
        model.seen = model.seen + 1
    assert model.seen.item() == 0


def test_an_ema_first_used_in_inference_mode_still_trains():
    model = Net()
    with torch.inference_mode():
        ema = EMA(model, 0.5)
        with ema.apply_to_model():
            outputs(model)
    reference = Reference(model, 0.5)
    train(model, adam(model), range(2), ema.update, reference.update)
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("interruptions", [1, 2])
def test_ctrl_c_while_a_swap_is_undone_leaves_the_live_weights(interruptions, monkeypatch):
    model, _, ema, _ = trained()
    live, overwrite, calls = whole(model), overwriting.overwrite, itertools.count(1)

    def interrupted(*args, **kwargs):
        if (call := next(calls)) % 5 == 0 and call <= 5 * interruptions:
            raise KeyboardInterrupt
        overwrite(*args, **kwargs)

    with pytest.raises(KeyboardInterrupt), ema.apply_to_model():
        monkeypatch.setattr(overwriting, "overwrite", interrupted)
    if interruptions > 1:
        with pytest.raises(EMAError, match="averaged weights are applied"):
            ema.state_dict()
        ema.restore()
    assert_same(model, live)


def test_an_open_swap_lives_as_long_as_its_model_and_is_not_copied_with_it():
    model = Net()
    follow(model, [0], ema := EMA(model, 0.5))
    ema.apply_shadow()
    del ema
    gc.collect()
    with pytest.raises(EMAError, match="averaged weights are applied"):
        EMA(model)
    assert_same(EMA(copy.deepcopy(model)).weights(), averaged_by_default(model))
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None


class WithChunkedLoss(nn.Module):
    """Its last two layers are sharded as one, and its forward pass calls only the first."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.norm, self.head = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 6)
        fully_shard([self.norm, self.head], mesh=mesh(), reshard_after_forward=False)
        fully_shard(self, mesh=mesh())

    def forward(self, x, by_weight):
        x = self.norm(self.body(x))
        return x @ self.head.weight.T if by_weight else x


@pytest.mark.parametrize("by_weight", [True, False])
@on_shared_ranks(2)
def test_layers_sharded_as_one_list_of_which_forward_calls_only_some(by_weight, tmp_path):
    def logits(model):
        found = model(torch.arange(8.0).view(2, 4), by_weight)
        return found if by_weight else model.head(found)

    def run(with_ema):
        model = WithChunkedLoss()
        optimizer, ema = adam(model), EMA(model, 0.5)
        for step in range(3):
            logits(model).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if with_ema:
                ema.update()
                with torch.no_grad():
                    live = logits(model)
                    checkpoint.save({"model": model, "ema": ema}, tmp_path, step=step)
                    with ema.apply_to_model():
                        assert not torch.equal(logits(model), live)
        return whole(model)

    assert_same(run(with_ema=True), run(with_ema=False))


@on_ranks(2)
def test_a_swap_from_inside_a_forward_pass_is_refused():
    model, _, ema, _ = trained()
    model.blocks[1].up.register_forward_hook(lambda *_: ema.apply_shadow())
    with pytest.raises(EMAError, match="middle of a forward pass"):
        outputs(model)
