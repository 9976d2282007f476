"""A target that runs at every step: stored in place, renamed, warm-started, frozen, resumed."""

import copy
import gc
import itertools
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from accelerator import no_host_waits, on_an_accelerator, sharded_on
from fsdp_ema import EMA, EMAError, checkpoint, schedules
from models import (
    Net,
    adam,
    drift,
    follow,
    loss,
    mesh,
    outputs,
    plain_outputs,
    shard,
    sharded_net,
    train,
    whole,
)
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same, pick
from simulated_device import State
from spies import Operations, no_warnings

both_ways = pytest.mark.parametrize("stored", [False, True], ids=["shadow", "stored"])


@on_shared_ranks(0, 3)
def test_an_average_that_is_stored_in_the_target_is_the_same_average_with_no_copy(tmp_path):
    model, teacher = sharded_net(), shard(Net(1, blocks=2))  # it lacks the third block
    optimizer, reference = adam(model), Reference(model, 0.5, statistics=False)
    ema, plain = EMA(model, 0.5, target=teacher, store_in_target=True), EMA(model, 0.5, buffers=[])
    for step in range(3):
        train(model, optimizer, [step], reference.update, plain.update)
        outputs(teacher)
        with Operations() as operations:
            ema.update()
        operations.assert_local()
    assert_same(ema.weights(), plain.weights())
    assert_close(teacher, pick(reference.state(), whole(teacher)))
    with ema.apply_to_model():
        torch.testing.assert_close(outputs(model), plain_outputs(reference.state()))
    exported = ema.export(tmp_path / f"{torch.distributed.is_initialized()}.safetensors")
    assert_close(load_file(exported), reference.state())
    ema.weights()["gate.weight"].zero_()
    assert not whole(teacher)["gate.weight"].any()


@on_shared_ranks(2)
def test_the_stored_average_moves_along_when_the_targets_tensors_are_replaced():
    with torch.device("meta"):
        teacher = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    model, teacher = shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))), shard(teacher)
    teacher.to_empty(device="cpu")
    ema, reference = EMA(model, 0.5, target=teacher, store_in_target=True), Reference(model, 0.5)
    for step, change in enumerate([lambda: teacher(torch.ones(3)), teacher.double, teacher.float]):
        change()
        follow(model, [step], ema, reference)
        assert_close(teacher, reference.average)


def test_a_16_bit_target_that_stores_the_average_keeps_moving():
    model, teacher = (nn.ParameterList([torch.ones(20_000)]) for _ in range(2))
    ema = EMA(model, 0.999, target=teacher.bfloat16(), store_in_target=True)
    model[0].data.fill_(2)
    for _ in range(200):
        ema.update()
    assert teacher[0].double().mean().item() == pytest.approx(2 - 0.999**200, abs=2e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": torch.float64}, "dtype=torch.float64 does not go with"),
        ({"target": None}, "Pass target= too"),
        ({"target_names": {"gait.": "gate."}}, "'gait.', which is in none"),
        ({"target_names": ["gate"]}, "target_names must be"),
        ({"target_names": {"blocks.1.": "blocks.0."}}, "makes both"),
    ],
)
def test_settings_that_do_not_fit_are_refused_and_leave_the_target_alone(options, words):
    before = whole(teacher := Net(1))
    with pytest.raises(ValueError, match=words):
        EMA(Net(), **{"target": teacher, "store_in_target": True, **options})
    assert_same(teacher, before)


@pytest.mark.parametrize("saved_stored", [False, True])
@on_shared_ranks(2)
def test_a_checkpoint_of_either_setting_loads_with_the_other(saved_stored, tmp_path):
    model, teacher, other = sharded_net(), sharded_net(1), sharded_net(2)
    saved = EMA(model, 0.5, target=teacher, store_in_target=saved_stored)
    follow(model, range(2), saved)
    loaded = EMA(model, 0.5, target=other, store_in_target=not saved_stored)
    outputs(other)
    with no_warnings():
        checkpoint.load({"ema": loaded}, checkpoint.save({"ema": saved}, tmp_path, step=2))
        follow(model, [2], saved, loaded)
    assert torch.equal(outputs(other), outputs(teacher))


@pytest.mark.parametrize("order", ["teacher first", "student first"])
@on_shared_ranks(2)
def test_a_stored_teacher_may_start_from_other_weights_than_its_student(order):
    model, teacher = sharded_net(), sharded_net(1)
    optimizer, ema = adam(model), EMA(model, 0.5, target=teacher, store_in_target=True)
    ema.attach(optimizer)
    loads = [(teacher, sharded_net(2)), (model, sharded_net(3))]
    with no_warnings():
        for module, pretrained in loads if order == "teacher first" else reversed(loads):
            module.load_state_dict(pretrained.state_dict())
        reference = Reference(model, 0.5, statistics=False)
        reference.average = Reference(Net(2), 0.5, statistics=False).average
        assert_close(ema.weights(), reference.average)
        train(model, optimizer, range(2), reference.update)
    assert_close(teacher, reference.state())


def test_a_load_that_has_nothing_for_the_teacher_is_no_warm_start():
    both = nn.ModuleDict({"teacher": Net(1), "student": Net()})
    ema = EMA(both.student, target=both.teacher, store_in_target=True)
    both.load_state_dict({f"student.{k}": v for k, v in whole(Net(2)).items()}, strict=False)
    assert_same(both.teacher, Net(2))
    assert ema.step == 0


@pytest.mark.parametrize("options", [{"decay": schedules.Power(0.1)}, {"start_step": 3}], ids=str)
def test_a_warm_start_that_the_first_update_would_replace_gets_a_warning(options):
    ema = EMA(Net(), target=(teacher := Net(1)), store_in_target=True, **options)
    teacher.load_state_dict(whole(Net(2)))
    with pytest.warns(UserWarning, match="being replaced by the live ones"):
        ema.update()


@both_ways
@pytest.mark.parametrize("how", ["load_state_dict", "in place", "through .data", "in mid-run"])
def test_weights_that_are_loaded_into_a_target_are_the_average(stored, how):
    ema = EMA(model := Net(), 0.5, target=(teacher := Net(1)), store_in_target=stored)
    loaded = whole(Net(2))  # its norm has the weights of the model's, and must stay all the same
    if how == "in mid-run":
        follow(model, [0], ema)
    if how in ("load_state_dict", "in mid-run"):
        teacher.load_state_dict(loaded)
    for name, tensor in teacher.named_parameters() if how in ("in place", "through .data") else ():
        (tensor.data if how == "through .data" else tensor).copy_(loaded[name])
    model.load_state_dict({name: value + 2 for name, value in loaded.items()})
    with no_warnings():
        ema.update()
    parameters = dict(teacher.named_parameters())
    assert_close(parameters, {name: loaded[name] + 1 for name in parameters})


@both_ways
@pytest.mark.parametrize("way", ["checkpoint", "dcp", "torch.save"])
def test_a_resume_restores_the_teacher_in_any_order(stored, way, tmp_path):
    def start(seed):
        model, teacher = Net(seed), Net(seed + 1)
        model.gate.requires_grad_(False)
        ema = EMA(model, 0.5, target=teacher, store_in_target=stored, update_every=2)
        return model, teacher, ema

    model, teacher, ema = start(0)
    train(model, adam(model), range(3), ema.update)
    for number, keys in enumerate(itertools.permutations("abc")):
        resumed, folder = start(5), tmp_path / str(number)
        saved, state = (
            dict(sorted(zip(keys, each, strict=True))) for each in ((model, teacher, ema), resumed)
        )
        with no_warnings():
            if way == "checkpoint":
                checkpoint.load(state, checkpoint.save(saved, folder, step=3))
            elif way == "torch.save":
                for key, value in saved.items():
                    state[key].load_state_dict(copy.deepcopy(value.state_dict()))
            else:
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.save(saved, checkpoint_id=folder)
                dcp.load(state, checkpoint_id=folder)
            assert_same(resumed[1], teacher)
            resumed[2].update()


def test_a_stored_teacher_that_dcp_fills_with_no_ema_in_the_state_is_kept(tmp_path):
    dcp.save({"student": Net(2), "teacher": Net(3)}, checkpoint_id=tmp_path)
    ema = EMA(model := Net(), 0.5, target=(teacher := Net(1)), store_in_target=True)
    dcp.load({"student": model, "teacher": teacher}, checkpoint_id=tmp_path)
    assert_same(teacher, Net(3))
    with no_warnings():
        ema.update()
    assert torch.equal(teacher.gate.bias, torch.lerp(Net(3).gate.bias, Net(2).gate.bias, 0.5))


def fill_by_hand(model):
    with torch.no_grad():
        model.gate.bias.fill_(3)


FROZEN_WRITES = {
    "an in-place write": fill_by_hand,
    "a write to its shard": lambda model: model.gate.bias.to_local().fill_(3),
    "a write into its state dict": lambda model: (
        model.state_dict()["gate.bias"].to_local().fill_(3)
    ),
    "a load": lambda model: model.load_state_dict(sharded_net(4).state_dict()),
    "a replacement": lambda model: model.to(torch.float64),
    "copy_to": lambda model: EMA(sharded_net(5)).copy_to(model),
}


@on_shared_ranks(2)
def test_frozen_parameters_reach_the_target_when_they_may_have_changed_and_only_then():
    for write in FROZEN_WRITES.values():
        model, teacher = sharded_net(), sharded_net(1)
        model.gate.requires_grad_(False)
        ema = EMA(model, 0.5, target=teacher)
        follow(model, range(2), ema)
        teacher.gate.bias.to_local().data.fill_(7)  # a mark that only a copy would take away
        follow(model, range(2), ema)
        assert (teacher.gate.bias.to_local() == 7).all()
        write(model)
        ema.update()
        assert_close(teacher.gate, model.gate, tolerance=0)


def test_a_targets_buffer_follows_the_models_to_another_shape():
    model, teacher = nn.Linear(2, 2), nn.Linear(2, 2)
    for each in (model, teacher):
        each.register_buffer("queue", torch.zeros(2))
    ema = EMA(model, target=teacher)
    model.queue = torch.ones(5)
    ema.update()
    assert teacher.queue.tolist() == [1] * 5


def test_a_copy_or_a_pickle_of_a_hooked_target_is_a_plain_module():
    ema = EMA(Net(), target=(teacher := Net(1)))
    data = pickle.dumps(teacher)
    assert b"fsdp_ema" not in data
    for twin in (pickle.loads(data), copy.deepcopy(teacher)):
        twin.load_state_dict(Net(2).state_dict())
        assert_same(twin, Net(2))
    with no_warnings():
        ema.update()


def two_adapters():
    # These are imported here, so that this file's GPU tests need no model library.
    from peft import LoraConfig, get_peft_model

    from huggingface import llama

    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(llama(), config)
    model.add_adapter("old", config)
    return model


@both_ways
@on_shared_ranks(2)
def test_a_second_adapter_is_the_average_of_the_first_whichever_is_active(stored):
    from huggingface import TOKENS, logits

    model, plain = fully_shard(two_adapters(), mesh=mesh()), two_adapters()
    names = {".default.": ".old."}
    ema = EMA(model, 0.5, target=model, target_names=names, store_in_target=stored)
    reference = Reference(plain, 0.5)
    for step in range(3):
        model.set_adapter("default"), drift(model, step), drift(plain, step)
        model.set_adapter("old")
        ema.update(), reference.update()
    assert len(ema.weights()) == 4 and all(".default." in name for name in ema.weights())
    plain.load_state_dict(reference.state())
    torch.testing.assert_close(logits(model), logits(plain))
    model.reshard(), model.set_adapter("default")
    with ema.apply_to_model():
        torch.testing.assert_close(logits(model), logits(plain))
    assert not torch.allclose(logits(model), logits(plain))
    assert model(TOKENS, labels=TOKENS).loss.requires_grad


def test_no_tensor_is_both_read_and_written():
    model = nn.ParameterDict({name: torch.zeros(1) for name in "abc"})
    with pytest.raises(ValueError, match="b would be both"):
        EMA(model, target=model, target_names={"a": "b", "b": "c"}.get)
    with pytest.raises(ValueError, match="turns none of its names"):
        EMA(model, target=model, target_names=str.upper)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_function_renames_the_tensors_for_a_separate_target():
    model, teacher = nn.ModuleDict({"net": Net()}), nn.ModuleDict({"slow": Net(1)})
    ema = EMA(model, 0.5, target=teacher, target_names=lambda name: f"slow{name[3:]}")
    follow(model, range(2), ema, reference := Reference(model.net, 0.5))
    assert_close(teacher.slow, reference.state())


def test_the_target_cannot_be_used_while_another_average_is_applied_to_it():
    fast = EMA(Net(), target=(teacher := Net(1)), store_in_target=True)
    with EMA(teacher, include="*").apply_to_model():
        for call in (fast.update, fast.weights):
            with pytest.raises(EMAError, match="another average is applied"):
                call()


SETTINGS = {
    "resharded": {"reshard_after_forward": True},
    "kept": {"reshard_after_forward": False},
    "in part": {"reshard_after_forward": 2},
    "mixed": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
}


def gradients_with_and_without_a_swap(
    configure=lambda model: None, finish=lambda model: None, recompute=False, **options
):
    def gradients(swaps):
        model = Net()
        model.norm = nn.BatchNorm1d(8, affine=False)  # a CPU cannot mix its dtypes
        if recompute:
            model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
        configure(shard(model, **options))
        follow(model, range(2), ema := EMA(model, 0.5))
        seen = []
        for step in range(2):
            value = loss(model, step)
            if swaps:
                with ema.apply_to_model(), torch.no_grad():
                    seen.append(loss(model, step))
                assert seen[-1] != value
            value.backward()
            finish(model)
        return whole({name: each.grad for name, each in model.named_parameters()}) | whole(model)

    assert_same(gradients(swaps=True), gradients(swaps=False))


@on_shared_ranks(0, 4)
def test_a_swap_between_forward_and_backward_changes_no_gradient():
    for options, recompute in itertools.product(SETTINGS.values(), [False, True]):
        gradients_with_and_without_a_swap(recompute=recompute, **options)


@on_an_accelerator
def test_a_swap_keeps_its_backup_where_it_is_told_to(kind):
    model = sharded_on(kind, nn.Linear(64, 64))
    follow(model, [0], ema := EMA(model, 0.5, backup_device="cpu"))
    live, used = (
        whole(model),
        torch.cuda.memory_allocated if kind == "cuda" else lambda: sum(State.allocated),
    )
    gc.collect()  # or a collection inside the swap would change the figure
    before = used()
    with ema.apply_to_model():
        assert used() == before
    assert_same(model, live)


@on_an_accelerator
def test_updating_a_stored_teacher_never_makes_the_host_wait(kind):
    model, teacher = (sharded_on(kind, Net(seed)) for seed in (0, 1))
    model.gate.requires_grad_(False)
    ema = EMA(model, 0.5, target=teacher, store_in_target=True)
    with no_host_waits(kind):
        ema.update(), ema.update()
    assert ema.num_updates == 2


# With what has to be called after a backward pass.
NEWER_SETTINGS = {
    "set_keep_unsharded_storage": lambda model: None,
    "set_unshard_in_current_stream": lambda model: None,
    "set_manual_backward_finalization": lambda model: model.finalize_backward(),
}


def if_torch_has(setting):
    is_missing = not hasattr(FSDPModule, setting)
    mark = pytest.mark.skipif(is_missing, reason=f"this torch has no FSDPModule.{setting}")
    return pytest.param(setting, marks=mark)


@pytest.mark.parametrize("setting", list(map(if_torch_has, NEWER_SETTINGS)))
@on_shared_ranks(2)
def test_a_swap_is_right_under_the_settings_of_newer_torch(setting):
    def configure(model):
        getattr(model, setting)(True)

    finish = NEWER_SETTINGS[setting]
    for keeps in (True, False):
        gradients_with_and_without_a_swap(configure, finish, reshard_after_forward=keeps)
    configure(model := sharded_net())
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    loss(model, 0).backward()  # with manual finalization, the swap comes before that
    live, averaged = outputs(model), plain_outputs(reference.state())
    with ema.apply_to_model():
        torch.testing.assert_close(outputs(model), averaged)
    assert torch.equal(outputs(model), live)
    finish(model), model.reshard()  # only the sharded parameter has the gradient
    drift(plain := Net(), 1), loss(plain, 0).backward()
    assert_close({"g": model.gate.weight.grad}, {"g": plain.gate.weight.grad}, 1e-4)


@on_shared_ranks(2)
def test_an_exception_in_a_forward_pass_inside_a_swap_keeps_the_accumulated_gradients():
    ema = EMA(model := sharded_net(), 0.5)
    loss(model, 0).backward()
    before = whole({name: each.grad for name, each in model.named_parameters()})
    with pytest.raises(IndexError), ema.apply_to_model():
        model(torch.tensor([99]))
    assert_same({name: each.grad for name, each in model.named_parameters()}, before)


@on_shared_ranks(2)
def test_a_default_teacher_stores_the_average_unless_it_is_narrower():
    for dtype in (torch.float32, torch.bfloat16):
        teacher = shard(Net(1).to(dtype))
        average = EMA(sharded_net(), target=teacher).weights()["embed.weight"].to_local()
        is_stored = average.data_ptr() == teacher.embed.weight.to_local().data_ptr()
        assert average.dtype == torch.float32 and is_stored == (dtype == torch.float32)


@both_ways
@on_shared_ranks(2)
def test_a_fill_of_the_teacher_counts_alike_on_a_rank_that_it_does_not_change(stored, tmp_path):
    model, teacher, saved = sharded_net(), sharded_net(1), Net()
    saved.gate.bias.data += 1  # the only difference, and all of it is on rank 0
    ema = EMA(model, 0.5, target=teacher, store_in_target=stored)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(teacher.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(sharded_net(2).state_dict())
    assert_same(teacher, saved)
    assert_same(ema.weights(), pick(saved.state_dict(), ema.weights()))


@both_ways
def test_resume_starts_from_a_loaded_teacher_but_prefers_a_saved_average(stored, tmp_path):
    follow(student := Net(), range(2), saved := EMA(student, 0.5, buffers=[]))
    checkpoint.save({"student": student, "teacher": Net(7), "old": saved}, tmp_path, step=2)
    ema = EMA(model := Net(1), 0.5, target=(teacher := Net(2)), store_in_target=stored)
    state = {"student": model, "teacher": teacher}
    checkpoint.resume(state | {"new": ema}, tmp_path, missing_ema="reset")
    assert_same(teacher, Net(7))
    with pytest.warns(UserWarning, match="target differed from the loaded average 'old'"):
        checkpoint.resume(state | {"old": ema}, tmp_path)
    assert_same(pick(whole(teacher), saved.weights()), saved.weights())


@pytest.mark.parametrize("keys", ["aez", "zea"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_narrow_teacher_that_is_loaded_too_costs_the_average_no_bit(keys, tmp_path):
    def start(seed):
        model, teacher = Net(seed), Net(seed + 1).bfloat16()
        return dict(zip(keys, (model, EMA(model, 0.9, target=teacher), teacher), strict=True))

    saved, resumed = start(0), start(5)
    follow(saved[keys[0]], range(3), saved["e"])
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(resumed, checkpoint_id=tmp_path)
    assert_same(resumed["e"].weights(), saved["e"].weights())


def test_a_newer_average_takes_a_target_over_and_the_older_one_keeps_its_values():
    model, teacher = Net(), Net(1)
    follow(model, range(2), older := EMA(model, 0.5, target=teacher))
    before, newer = whole(older.weights()), EMA(model, 0.9, target=teacher)
    follow(model, [2], newer)
    with pytest.raises(EMAError, match="newer EMA has taken over"):
        older.update()
    assert_same(older.weights(), before)
    assert_same(pick(whole(teacher), before), newer.weights())
