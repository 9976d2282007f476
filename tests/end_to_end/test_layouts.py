"""Each layout goes through the whole loop: update, swap, save, resume and export."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from fsdp_ema import EMA, checkpoint, cli, schedules
from fsdp_ema._export import batches
from layouts import LAYOUTS
from models import Net, adam, follow, full_state, outputs, plain_outputs, train, whole
from ranks import on_ranks, on_shared_ranks, run_shared
from reference import Reference, assert_close, assert_same
from spies import Operations

SCHEDULE = schedules.Rational()


def bare(model):
    state = whole(getattr(model, "module", model))
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def start(layout, seed):
    model = LAYOUTS[layout](Net(seed))
    return model, adam(model), EMA(model, SCHEDULE)


def whole_loop(layout, folder):
    """What one rank sees at each stage. The tests below share this run, and each judges a part."""
    model, optimizer, ema = start(layout, seed=0)
    reference, seen = Reference(model, SCHEDULE, bare), SimpleNamespace(layout=layout, updates=[])

    def update():
        with Operations() as operations:
            ema.update()
        seen.updates.append(operations.nonlocal_ones())

    train(model, optimizer, range(3), update, reference.update)
    seen.average, seen.expected_average = whole(ema.weights()), reference.average
    seen.expected_state = reference.state()

    seen.outputs_before = outputs(model)
    with ema.apply_to_model():
        seen.outputs_inside = outputs(model)
    seen.outputs_after = outputs(model)

    seen.checkpoint = checkpoint.save(full_state(model, optimizer, ema), folder, step=3)
    seen.exported = load_file(ema.export(folder / "ema.safetensors"))

    resumed = start(layout, seed=1)
    checkpoint.load(full_state(*resumed), seen.checkpoint)
    seen.ends = []
    for each_model, each_optimizer, each_ema in ((model, optimizer, ema), resumed):
        train(each_model, each_optimizer, [3], each_ema.update)
        seen.ends.append((bare(each_model), whole(each_ema.weights())))

    each_ema.load_weights(seen.exported, step=3)
    seen.loaded = whole(each_ema.weights())
    return seen


@pytest.fixture(scope="module", params=LAYOUTS)
def each_rank(request, tmp_path_factory):
    return run_shared(4, whole_loop, request.param, tmp_path_factory.mktemp(request.param))


def test_the_average_is_the_recurrence(each_rank):
    for seen in each_rank:
        assert_close(seen.average, seen.expected_average)


def test_an_update_does_not_communicate(each_rank):
    for seen in each_rank:
        assert seen.updates == [[], [], []]


def test_a_swap_runs_the_average_and_then_the_live_weights_again(each_rank):
    for seen in each_rank:
        averaged = plain_outputs(seen.expected_state)
        tolerance = 0.1 if seen.layout == "mixed_precision" else 1e-5
        assert not torch.allclose(seen.outputs_before.float(), averaged, rtol=0, atol=tolerance)
        torch.testing.assert_close(seen.outputs_inside.float(), averaged, rtol=0, atol=tolerance)
        assert torch.equal(seen.outputs_after, seen.outputs_before)


def test_the_run_and_the_command_export_the_averaged_model(each_rank, tmp_path):
    out = tmp_path / "offline.safetensors"
    assert cli.main(["export", str(each_rank[0].checkpoint), str(out)]) == 0
    for seen in each_rank:
        assert_close(seen.exported, seen.expected_state)
        assert_same(load_file(out), seen.exported)


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(each_rank):
    for seen in each_rank:
        (live, average), (resumed_live, resumed_average) = seen.ends
        assert_same(resumed_live, live)
        assert_same(resumed_average, average)


def test_an_export_loads_as_the_average(each_rank):
    for seen in each_rank:
        assert_same(seen.loaded, {name: seen.exported[name] for name in seen.average})


def drifted(layout):
    model = LAYOUTS[layout](Net()) if layout else Net()
    follow(model, range(3), ema := EMA(model, SCHEDULE))
    return {"model": model, "ema": ema}


# The other layouts shard their tensors as one of these does.
DIFFERENT = ["fsdp", "hsdp", "fsdp_tp", "tp", "shard_1", "experts", "ddp"]
THE_REST = [layout for layout in LAYOUTS if layout not in DIFFERENT]


def save_in(layouts, folder):
    expected = drifted(None)["ema"].weights()
    for layout in layouts:
        state = drifted(layout)
        assert_same(state["ema"].weights(), expected)
        checkpoint.save(state, folder / layout, step=3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of each layout, whose average has the bits of an unsharded one."""
    folder = tmp_path_factory.mktemp("layouts")
    for layouts in (DIFFERENT, THE_REST):
        run_shared(4, save_in, layouts, folder)
    return folder


def open_in(layout, sources, folder):
    state, expected = drifted(layout), drifted(None)
    for source in sources:
        follow(state["model"], [7], state["ema"])
        checkpoint.load(state, folder / source / "step-3")
        assert_same(state["ema"].weights(), expected["ema"].weights())
        assert_same(bare(state["model"]), expected["model"])


@pytest.mark.parametrize("layout", DIFFERENT)
@on_shared_ranks(4)
def test_a_checkpoint_of_any_layout_opens_in_any_other_with_the_same_bits(layout, saved):
    open_in(layout, [other for other in DIFFERENT if other != layout], saved)


@on_shared_ranks(4)
def test_checkpoints_of_the_layouts_that_shard_as_fsdp_open_in_another(saved):
    open_in("fsdp_tp", THE_REST, saved)


@on_shared_ranks(4)
def test_the_layouts_that_shard_as_fsdp_open_a_checkpoint_of_another(saved):
    for layout in THE_REST:
        open_in(layout, ["hsdp"], saved)


@on_ranks(4)
def test_large_tensors_are_exported_in_batches_with_the_same_result(tmp_path):
    plain = Net()
    follow(plain, range(3), expected := EMA(plain, SCHEDULE))
    for layout in ["fsdp", "hsdp", "fsdp_tp", "tp", "shard_1", "experts", "some_plain"]:
        ema = drifted(layout)["ema"]
        for size in (100, 24):  # some rows, and part of one
            with patch.object(batches, "BATCH_BYTES", size):
                exported = load_file(ema.export(tmp_path / "ema.safetensors"))
            assert_same({name: exported[name] for name in ema.weights()}, expected.weights())


@on_shared_ranks(4)
def test_replicas_of_a_16_bit_shadow_draw_the_same_noise(tmp_path):
    model = LAYOUTS["experts"](Net())
    ema = EMA(model, 0.9, dtype=torch.bfloat16)
    follow(model, range(5), ema)
    exported = load_file(ema.export(tmp_path / "ema.safetensors", dtype=torch.bfloat16))
    assert_same(ema.weights(), {name: exported[name] for name in ema.weights()})
