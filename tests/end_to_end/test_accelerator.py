"""Values and ordering on a device with streams: simulated in `make test`, and CUDA's."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fsdp_ema
import simulated_device
from accelerator import (
    as_one_rank_of_two,
    capturing,
    keep_busy,
    memory_taken_by,
    needs_simulation,
    no_host_waits,
    on_an_accelerator,
    on_cuda,
    on_the_simulation,
    sharded_on,
)
from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.torch import tensors
from fsdp_ema._core.update import compiled_kernel, offload
from fsdp_ema._export import all_gather
from fsdp_ema.checkpoint._format import uploader
from fsdp_ema.checkpoint._format.reader import Reader
from models import (
    Net,
    adam,
    drift,
    follow,
    full_state,
    local,
    loss,
    outputs,
    plain_outputs,
    train,
    whole,
)
from ranks import run
from reference import Reference, assert_close, assert_same, pick
from simulated_device import State


def large(kind, offloaded=False, dtype=torch.float32):
    """Three times what the staging buffer holds."""
    if kind == "sim":
        patch.object(offload, "STAGING_BYTES", 1 << 12).start()
        patch.object(tensors, "DEVICE_SEGMENT", 1 << 7).start()
    size = offload.STAGING_BYTES * 3 // 16
    model = nn.ParameterDict({name: torch.zeros(size, dtype=dtype) for name in "abcd"})
    return sharded_on(kind, model, offloaded)


def places(ema):
    return {
        local(tensor).device.type for name, tensor in ema.weights().items() if "running" not in name
    }


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@on_an_accelerator
def test_the_whole_loop_in_each_row_of_the_device_table(
    kind, offloaded, crosses, overlap, tmp_path
):
    where = "cpu" if offloaded != crosses else kind
    device = where if crosses else None

    def start(seed):
        model = sharded_on(kind, Net(seed), offloaded)
        optimizer, ema = adam(model), EMA(model, 0.5, device)
        ema.attach(optimizer, overlap=overlap)
        return model, optimizer, ema

    model, optimizer, ema = start(0)
    reference = Reference(model, 0.5)
    train(model, optimizer, range(3), reference.update)
    live, expected = whole(model), plain_outputs(reference.state())
    with ema.apply_to_model():
        torch.testing.assert_close(outputs(model).cpu(), expected, rtol=1e-4, atol=1e-4)
    assert_same(model, live)
    assert_close(load_file(ema.export(tmp_path / "ema.safetensors")), reference.state())
    assert ema.health()["ema/finite"] == 1
    resumed = start(1)
    path = checkpoint.async_save(full_state(model, optimizer, ema), tmp_path, step=3).result()
    checkpoint.load(full_state(*resumed), path)
    assert_same(resumed[2].weights(), ema.weights())
    assert places(ema) == places(resumed[2]) == {where}
    if device == "cpu":
        assert all(local(tensor).is_pinned() for tensor in ema.weights().values())


def overwrite_the_weights_right_after_each_update(kind, offloaded):
    model = large(kind, offloaded)
    ema, expected = EMA(model, 0.5, kind if offloaded else "cpu"), 0
    shards = [parameter.detach().to_local() for parameter in model.parameters()]
    for step in range(1, 9):
        keep_busy(kind)
        for number, part in enumerate(shards):
            part.fill_(step + number)
        ema.update()
        for part in reversed(shards):
            part.fill_(float("nan"))
        if step % 2:
            shards[0].sum().item()  # the main stream gets ahead of the side streams
        expected = (expected + step) / 2
    for number, tensor in enumerate(ema.weights().values()):
        assert (tensor.to_local() == expected + number * (1 - 0.5**8)).all()


def read_outputs_only_after_the_swap(kind):
    """Under CPUOffloadPolicy, a queued forward pass is yet to read the weights on the host."""
    model = sharded_on(kind, Net(), offloaded=True)
    ema, reference, tokens = EMA(model, 0.5), Reference(model, 0.5), torch.arange(5).to(kind)
    follow(model, range(2), ema, reference)
    expected = plain_outputs(whole(model)), plain_outputs(reference.state())
    with torch.no_grad():
        keep_busy(kind)
        before = model.eval()(tokens)
        with ema.apply_to_model():
            keep_busy(kind)
            inside = model(tokens)
    torch.testing.assert_close((before.cpu(), inside.cpu()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("offloaded", [False, True])
@on_an_accelerator
def test_overwriting_the_weights_right_after_an_update_is_no_race(kind, offloaded):
    overwrite_the_weights_right_after_each_update(kind, offloaded)


@on_an_accelerator
def test_a_queued_forward_pass_sees_the_weights_of_the_moment_it_was_queued(kind):
    read_outputs_only_after_the_swap(kind)


def swap_between_a_forward_and_a_backward_pass():
    torch.manual_seed(0)
    model = as_one_rank_of_two(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))))
    ema, inputs, gradients = EMA(model, 0.5), torch.ones(2, 4).to("sim"), []
    ema.update()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().add_(1)
    ema.update()
    for has_swap in (False, True):
        loss = model(inputs).square().sum()
        if has_swap:
            with torch.no_grad(), ema.apply_to_model():
                model(inputs).cpu()
        loss.backward()
        gradients.append([parameter.grad.to_local().cpu() for parameter in model.parameters()])
        model.zero_grad()
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@on_the_simulation
def test_a_swap_between_a_forward_and_a_backward_pass_leaves_the_gradients_exact(kind):
    swap_between_a_forward_and_a_backward_pass()


@pytest.mark.parametrize("options", [{}, {"store_in_target": False}], ids=str)
@on_the_simulation
def test_a_teachers_block_gathers_what_the_update_wrote(kind, options):
    model, teacher = (as_one_rank_of_two(nn.Sequential(nn.Linear(4, 4, False))) for _ in "ab")
    ema, inputs = EMA(model, 0.5, target=teacher, **options), torch.ones(4).to(kind)
    ema.update()
    with torch.no_grad():
        before = teacher(inputs).cpu()
        model[0].weight.to_local().mul_(3)
        ema.update()
        # Only a pass through the root would wait by itself.
        torch.testing.assert_close(teacher[0](inputs).cpu(), 2 * before)


def many_tensors(kind):
    return sharded_on(kind, nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))))


def swap(ema):
    with ema.apply_to_model():
        pass


CALLS = {
    "save": ({}, lambda ema, state, folder: checkpoint.save(state, folder, step=1)),
    "async_save": ({}, lambda _, state, to: checkpoint.async_save(state, to, step=1).result()),
    "export": ({}, lambda ema, state, folder: ema.export(folder / "a.safetensors")),
    "async_export": ({}, lambda ema, _, to: ema.async_export(to / "a.safetensors").result()),
    "stream": ({}, lambda ema, state, folder: list(ema.stream())),
    "offloaded stream": ({"device": "cpu"}, lambda ema, state, folder: list(ema.stream())),
    "health": ({}, lambda ema, state, folder: ema.health()),
    "swap": ({"backup_device": "cpu"}, lambda ema, state, folder: swap(ema)),
    "teacher": ({"device": "cpu", "target": True}, lambda ema, state, folder: ema.update()),
}


@pytest.mark.parametrize("name", CALLS)
@on_the_simulation
def test_the_host_does_not_wait_for_each_tensor(kind, name, tmp_path):
    (options, call), model = CALLS[name], many_tensors(kind)
    teacher = {"target": many_tensors(kind)} if "target" in options else {}
    optimizer, ema = adam(model), EMA(model, 0.01, **options | teacher)
    model(torch.ones(4).to(kind)).sum().backward()
    optimizer.step(), ema.update()
    before = State.host_waits
    call(ema, full_state(model, optimizer, ema), tmp_path)
    assert State.host_waits - before <= 8, State.host_waits - before


def export_behind_queued_work(kind, folder):
    model = many_tensors(kind)
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    assert_close(load_file(ema.async_export(folder / "a.safetensors").result()), reference.state())


@on_an_accelerator
def test_an_export_has_the_work_that_was_queued_before_it(kind, tmp_path):
    export_behind_queued_work(kind, tmp_path)


WAITS = [
    pytest.param((str(file), number), id=f"{file.name}: {line.strip()}")
    for file in sorted(Path(fsdp_ema.__file__).parent.rglob("*.py"))
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if re.search(r"\.(wait_stream|wait_event|synchronize)\(", line)
]


def scenarios_without(wait, folder):
    simulated_device.install()
    State.ignored_wait = wait
    with pytest.raises((AssertionError, EMAError)):
        overwrite_the_weights_right_after_each_update("sim", offloaded=False)
        overwrite_the_weights_right_after_each_update("sim", offloaded=True)
        read_outputs_only_after_the_swap("sim")
        export_behind_queued_work("sim", folder)
        State.order = "early"
        swap_between_a_forward_and_a_backward_pass()


@needs_simulation
@pytest.mark.parametrize("wait", WAITS)
def test_taking_out_any_one_wait_of_the_package_fails_the_tests_above(wait, tmp_path):
    run(1, scenarios_without, wait, tmp_path)


@on_an_accelerator
def test_a_queued_pass_of_an_offloaded_teacher_sees_the_average_before_the_update(kind):
    model, teacher = (sharded_on(kind, Net(seed), offloaded=True) for seed in (0, 1))
    ema, tokens = EMA(model, 0.5, target=teacher), torch.arange(5).to(kind)
    expected = plain_outputs(whole(model))
    drift(model, 0)
    keep_busy(kind)
    seen = teacher.eval()(tokens)
    ema.update()
    torch.testing.assert_close(seen.cpu(), expected, rtol=1e-4, atol=1e-4)


@on_an_accelerator
def test_a_host_shadow_takes_a_bounded_amount_of_device_memory(kind):
    model = large(kind, dtype=torch.bfloat16)

    def update_and_swap():
        ema = EMA(model, 0.5, "cpu")
        ema.update()
        with ema.apply_to_model():
            ema.weights()

    # Each segment of a cast is freed before the next, which the simulation does not know.
    used = memory_taken_by(kind, update_and_swap, smallest=4 * tensors.DEVICE_SEGMENT + 1)
    assert 0 < used <= 2 * offload.STAGING_BYTES


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"device": "cpu"}], ids=str)
@on_an_accelerator
def test_an_update_never_makes_the_host_wait(kind, options):
    updates_without_a_wait(kind, options)


@on_cuda
def test_a_fused_update_never_makes_the_host_wait(kind):
    updates_without_a_wait(kind, {"fused": True})


def updates_without_a_wait(kind, options):
    model = large(kind, dtype=torch.bfloat16)
    ema, reference = EMA(model, 0.5, **options), Reference(model, 0.5)
    follow(model, [0], ema, reference)
    with no_host_waits(kind):
        ema.update()
    reference.update()
    assert_close(ema.weights(), reference.average, 0.02 if "dtype" in options else 2e-6)


@on_an_accelerator
def test_an_attached_average_adds_no_wait_to_a_step_even_at_the_start_of_a_warm_up(kind):
    model = sharded_on(kind, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    optimizer, ema = torch.optim.SGD(model.parameters(), lr=0), EMA(model, 0.5)
    ema.attach(optimizer)
    for _ in range(2):
        model(torch.ones(4, device=kind)).sum().backward()
        with no_host_waits(kind):
            optimizer.step()
    assert ema.step == 2


@on_an_accelerator
def test_a_step_cannot_be_counted_in_a_captured_graph(kind):
    model = nn.Linear(2, 2).to(kind)
    optimizer, attached, by_hand = torch.optim.SGD(model.parameters()), EMA(model), EMA(model)
    attached.attach(optimizer)
    with capturing(kind):
        for call in (optimizer.step, by_hand.update):
            with pytest.raises(EMAError, match=r"graph is being captured.*after each replay"):
                call()
    assert attached.step == by_hand.step == 0


@on_an_accelerator
def test_a_state_loaded_on_the_host_follows_the_model_to_the_device(kind):
    source, model = Net(), Net(1)
    saved, ema = EMA(source, 0.5), EMA(model, 0.5)
    reference = Reference(source, 0.5)
    follow(source, range(2), saved, reference)
    ema.load_state_dict(saved.state_dict())
    follow(model.to(kind), [2], ema)
    follow(source, [2], reference)
    assert all(tensor.device.type == kind for tensor in ema.weights().values())
    assert_close(ema.weights(), reference.average)


@on_an_accelerator
def test_options_that_are_tensors_are_stored_without_their_device(kind, tmp_path):
    def state(betas):
        model = nn.Linear(2, 2).to(kind).requires_grad_(False)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.param_groups[0]["betas"] = tuple(torch.tensor(b).to(kind) for b in betas)
        return optimizer, {"optimizer": checkpoint.OptimizerState(model, optimizer)}

    path = checkpoint.save(state((0.5, 0.25))[1], tmp_path, step=0)
    assert not any(kind.encode() + b":0" in file.read_bytes() for file in path.glob("*.distcp"))
    assert Reader(path).value("optimizer.settings.weight")[1]["betas"] == (0.5, 0.25)
    optimizer, loaded = state((0.9, 0.9))
    checkpoint.load(loaded, path)
    betas = optimizer.param_groups[0]["betas"]
    assert [(beta.item(), beta.device.type) for beta in betas] == [(0.5, kind), (0.25, kind)]


@on_an_accelerator
def test_an_overlapped_update_does_not_read_what_another_average_swaps_in(kind):
    model = large(kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    overlapped, other = EMA(model, 0.5, "cpu"), EMA(model, 1.0)
    overlapped.attach(optimizer, overlap=True)
    other.update()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    keep_busy(kind)
    optimizer.step()
    with other.apply_to_model():
        model["a"].detach().to_local().sum().item()
        averages = overlapped.weights()
    assert all((tensor.to_local() == -0.5).all() for tensor in averages.values())


@on_an_accelerator
def test_an_offloaded_update_compiles_nothing(kind):
    patch.object(compiled_kernel, "FUSED_FROM", 1).start()
    model = large(kind, dtype=torch.bfloat16)
    ema, reference = EMA(model, 0.5, "cpu", fused=True), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    assert_close(ema.weights(), reference.average)
    assert not torch._dynamo.utils.counters["frames"]


def waits_in(call):
    before = State.host_waits
    call()
    return State.host_waits - before


@pytest.mark.parametrize("batch_bytes", [1, 300, 1 << 20])
@on_the_simulation
def test_a_resume_waits_no_more_often_than_a_save(kind, batch_bytes, tmp_path):
    patch.object(uploader, "DEVICE_BATCH_BYTES", batch_bytes).start()

    def start(seed):
        model = sharded_on(kind, Net(seed))
        return model, adam(model), EMA(model, 0.5)

    saved, resumed = start(0), start(1)
    train(*saved[:2], range(2), saved[2].update)
    in_save = waits_in(lambda: checkpoint.save(full_state(*saved), tmp_path, step=2))
    in_resume = waits_in(lambda: checkpoint.resume(full_state(*resumed), tmp_path))
    assert 0 < in_resume <= in_save
    for model, optimizer, ema in (saved, resumed):
        train(model, optimizer, [2], ema.update)
    assert_same(resumed[0], saved[0])
    assert_same(resumed[2].weights(), saved[2].weights())


@on_an_accelerator
def test_a_resume_in_many_batches_behind_queued_work_gives_the_saved_bits(kind, tmp_path):
    patch.object(uploader, "DEVICE_BATCH_BYTES", 300).start()
    saved, resumed = (sharded_on(kind, Net(seed)) for seed in (0, 1))
    checkpoint.save({"model": saved}, tmp_path, step=1)
    keep_busy(kind)
    checkpoint.resume({"model": resumed}, tmp_path)
    assert_same(resumed, saved)


@pytest.mark.parametrize("sharded", [False, True])
@on_an_accelerator
def test_a_stream_has_read_an_offloaded_shadow_before_it_hands_a_tensor_out(kind, sharded):
    patch.object(all_gather, "DEVICE_BATCH_BYTES", 500).start()
    model = sharded_on(kind, Net()) if sharded else Net().to(kind)
    follow(model, range(2), ema := EMA(model, 0.5, "cpu"))
    shadows, expected, found = ema.weights(), whole(ema.weights()), {}
    for name, tensor in ema.stream(tracked_only=True):
        found[name] = tensor
        if name != "embed.weight":  # the head has the same tensor, and comes later
            local(shadows[name]).fill_(float("nan"))
        keep_busy(kind)
    assert_same(found, pick(expected, found))


@pytest.mark.parametrize("fused", [False, True])
@on_cuda
def test_a_step_that_grad_scaler_skips_on_a_gpu_does_not_count(kind, fused):
    model = Net().to(kind)
    optimizer, scaler = adam(model, fused=fused), torch.amp.GradScaler(kind, init_scale=8)
    ema, reference = EMA(model, 0.5, buffers=[]), Reference(model, 0.5, statistics=False)
    ema.attach(optimizer)
    for step, factor in enumerate([float("inf"), 1, float("inf"), 1]):
        with torch.autocast(kind, torch.float16):
            scaled = scaler.scale(loss(model, step) * factor)
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if factor == 1:
            reference.update()
    assert ema.step == 2
    assert_close(ema.weights(), reference.average)
