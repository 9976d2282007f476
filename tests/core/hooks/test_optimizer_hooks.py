"""`attach`: each real optimizer step gives exactly one update."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint as recompute

from fsdp_ema import EMA, EMAError, checkpoint
from models import Net, adam, drift, full_state, loss, outputs, shard, sharded_net, train, whole
from ranks import on_ranks, on_shared_ranks
from reference import Reference, assert_close, assert_same
from spies import no_warnings


@on_shared_ranks(2)
def test_accumulating_4_over_12_batches_makes_3_updates():
    model = sharded_net()
    optimizer, ema, reference = adam(model), EMA(model, 0.5), Reference(model, 0.5)
    ema.attach(optimizer)
    for step in range(1, 13):
        loss(model, step).backward()
        if step % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            reference.update()
    assert ema.num_updates == 3
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("no_optimizers", [[], (), [[]]])
def test_an_empty_list_beside_an_optimizer_changes_nothing(no_optimizers):
    model = Net()
    optimizer, ema, reference = adam(model), EMA(model, 0.5), Reference(model, 0.5)
    ema.attach(optimizer, no_optimizers)
    train(model, optimizer, range(3), reference.update)
    assert ema.step == 3
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_grad_scaler_skips_does_not_count(fused):
    model = Net()
    optimizer, scaler = adam(model, fused=fused), torch.amp.GradScaler("cpu")
    ema, reference = EMA(model, 0.5, buffers=[]), Reference(model, 0.5, statistics=False)
    ema.attach(optimizer)
    for step, factor in enumerate([math.inf, 1, math.inf, 1]):
        scaler.scale(loss(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if factor == 1:
            reference.update()
        assert ema.step == reference.n
        assert_close(ema.weights(), reference.average)


def test_torchs_dummy_step_does_not_count_but_a_real_step_at_lr_0_does():
    model = Net()
    optimizer, ema = torch.optim.Adam(model.parameters(), lr=0), EMA(model)
    ema.attach(optimizer)
    get_optimizer_state_dict(model, optimizer)
    assert optimizer.state and ema.step == 0
    train(model, optimizer, [0])
    assert ema.step == 1


def test_a_subclass_that_calls_its_parents_step_counts_once():
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()
            model.gate.weight.data.clamp_(-0.1, 0.1)

    model = Net()
    torch.optim.SGD(model.parameters())  # hooks the parent's step too
    optimizer, ema, reference = Clipped(model.parameters()), EMA(model, 0.5), Reference(model, 0.5)
    ema.attach(optimizer)
    train(model, optimizer, range(2), reference.update)
    assert_close(ema.weights(), reference.average)


def test_the_update_comes_after_the_last_optimizer():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizers = [adam(layer) for layer in model]
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    ema.attach(*optimizers)
    for _ in range(3):
        model(torch.ones(2)).backward()
        for optimizer in optimizers:
            optimizer.step()
        reference.update()
    assert ema.step == 3
    assert_close(ema.weights(), reference.average)


@on_shared_ranks(2)
def test_weights_loaded_after_attaching_leave_no_trace_of_the_earlier_ones():
    model = sharded_net()
    optimizer, ema = adam(model), EMA(model, 0.9)
    ema.attach(optimizer)
    checkpoint.ModelState(model).load_state_dict(Net(seed=5).state_dict())
    reference = Reference(model, 0.9)
    train(model, optimizer, range(2), reference.update)
    assert_close(ema.weights(), reference.average)


def test_nothing_can_count_a_step_twice():
    model = Net()
    optimizer, ema = adam(model), EMA(model)
    handle = ema.attach(optimizer)
    with pytest.raises(EMAError, match="already attached"):
        ema.attach(optimizer)
    with pytest.raises(EMAError, match="twice"):
        ema.update()
    handle.remove()
    train(model, optimizer, [0], ema.update)
    ema.attach(optimizer)
    handle.remove()
    train(model, optimizer, [1])
    assert ema.step == 2


@on_ranks(2)
def test_training_has_the_same_bits_and_random_stream_with_an_ema_as_without(tmp_path):
    def final(with_ema):
        model = sharded_net()
        model.blocks[1].register_forward_hook(
            lambda m, i, out: nn.functional.dropout(out, 0.2, m.training)
        )
        optimizer = adam(model)
        if with_ema:
            ema = EMA(model, 0.5, dtype=torch.bfloat16)
            ema.attach(optimizer)
        for step in range(4):
            if with_ema:
                with ema.apply_to_model():
                    outputs(model)
                checkpoint.save(full_state(model, optimizer, ema), tmp_path, step=step)
                ema.export(tmp_path / "ema.safetensors")
            train(model, optimizer, [step])
        return whole(model) | {"random": torch.get_rng_state()}

    assert_same(final(with_ema=True), final(with_ema=False))


def make_state_by_hand(optimizer):
    """As torchtitan does before it loads a checkpoint."""
    for group in optimizer.param_groups:
        rate, group["lr"] = group["lr"], 0.0
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step(closure=None)
        group["lr"] = rate
    optimizer.zero_grad()


@on_shared_ranks(0, 3)
def test_a_dummy_step_is_known_by_what_it_is_also_on_a_rank_with_empty_shards():
    model = shard(nn.Linear(4, 1))
    optimizer, ema = adam(model), EMA(model, 0.9)
    ema.attach(optimizer)
    make_state_by_hand(optimizer)
    assert optimizer.state and ema.step == 0
    drift(model, 0)
    reference, warming = Reference(model, 0.9), torch.optim.Adam(model.parameters(), lr=0)
    (counted := EMA(model)).attach(warming)
    model(torch.ones(4)).sum().backward()
    warming.step(), optimizer.step(), reference.update()
    assert (ema.step, counted.step) == (1, 1)
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(0, 2)
def test_steps_during_backward_give_one_update_at_its_end(reentrant):
    model = Net()
    if reentrant:
        forward = model.blocks[1].forward
        model.blocks[1].forward = lambda x: recompute(forward, x, use_reentrant=True)
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in shard(model).parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    ema, reference, before = EMA(model, 0.5), Reference(model, 0.5), whole(model)
    ema.attach(list(optimizers.values()))
    for number in range(3):
        loss(model, number).backward()
        reference.update()
    assert ema.step == 3 and not torch.equal(whole(model)["embed.weight"], before["embed.weight"])
    assert_close(ema.weights(), reference.average)


class Container(torch.optim.Optimizer):
    """As torchtitan's, but its own step also writes the weights."""

    def __init__(self, model):
        self.optimizers, self._model = [adam(model.blocks), adam(model.gate)], model
        super().__init__(model.parameters(), {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        self._model.gate.weight.data.clamp_(-0.1, 0.1)

    def state_dict(self):
        return {"flat": "keys of its own"}


def test_a_container_is_attached_and_saved_by_its_members(tmp_path):
    model, other = Net(), Net(1)
    container, ema, reference = Container(model), EMA(model, 0.5), Reference(model, 0.5)
    ema.attach(container)
    make_state_by_hand(container.optimizers[-1])
    train(model, container, range(2), reference.update)
    assert ema.step == 2
    assert_close(ema.weights(), reference.average)
    resumed = other, Container(other), EMA(other, 0.5)
    path = checkpoint.save(full_state(model, container, ema), tmp_path, step=2)
    checkpoint.load(full_state(*resumed), path)
    train(model, container, [2]), train(*resumed[:2], [2])
    assert_same(other.blocks, model.blocks)


def test_an_optimizer_of_another_network_is_refused():
    generator, discriminator = Net(), Net(1)
    with pytest.raises(ValueError, match="holds none of the averaged parameters"):
        EMA(generator).attach(adam(discriminator))
    with no_warnings():
        EMA(generator).attach([adam(generator), adam(discriminator)])


@pytest.mark.parametrize("how", ["replaced", "made anew for each step", "the last joins late"])
def test_an_attached_average_that_stands_still_stops_the_optimizer(how):
    model, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    first, last, other = (torch.optim.SGD(each.parameters()) for each in (model, critic, model))
    (ema := EMA(model, 0.5)).attach([first, last] if "late" in how else first)
    model(torch.ones(2)).sum().backward()

    def step():
        made = torch.optim.SGD(model.parameters())
        (first if "late" in how else other if how == "replaced" else made).step()

    for _ in range(100):
        step()
    before = whole(model)
    with pytest.raises(EMAError, match="100 times with no step of the attached average"):
        step()
    assert_same(model, before)
    assert ema.step == 0


def test_optimizers_that_step_in_turn_are_never_stopped():
    model = torch.nn.Linear(2, 2)
    generator, critic = torch.optim.SGD([model.weight]), torch.optim.SGD([model.bias])
    (ema := EMA(model, 0.5)).attach(critic, generator)
    for _ in range(30):
        for optimizer in [critic] * 5 + [generator]:
            optimizer.step()
    assert ema.step == 30


def test_a_wrapper_with_no_step_hooks_is_refused():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups

    with pytest.raises(ValueError, match="Attach the optimizer that it wraps"):
        EMA(model := Net()).attach(Wrapper(adam(model)))
