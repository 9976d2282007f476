"""`prepare_ema`, in one process, under DDP and under accelerate's FSDP2 path."""

import os
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import ProjectConfiguration
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA, EMAError, EMAWarning, checkpoint, schedules
from fsdp_ema.integrations.accelerate import prepare_ema
from huggingface import TOKENS, llama, make_accelerator
from manual import run_example
from models import adam, whole
from posthoc_runs import kill_all_ranks, run_until_killed
from ranks import on_ranks, rank, run, world_size
from reference import Reference, assert_close, assert_same


def prepared(layout="plain", seed=0, **options):
    """Return an accelerator that steps after every fourth batch, its model and its optimizer."""
    accelerator = make_accelerator(layout, gradient_accumulation_steps=4, **options)
    model = llama(seed)
    return accelerator, *accelerator.prepare(model, adam(model))


def train(accelerator, model, optimizer, *after_each_step):
    """Take three steps."""
    for tokens in TOKENS[rank() :: world_size(), None][:12]:
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        for call in after_each_step if accelerator.sync_gradients else ():
            call()


def follow(accelerator, model, decay):
    return Reference(accelerator.unwrap_model(model), decay)


def save_and_resume(layout, folder):
    first = prepared(layout)
    ema = prepare_ema(*first)
    accelerator = first[0]
    model = accelerator.unwrap_model(first[1])
    assert isinstance(model.lm_head.weight, DTensor) == (layout == "fsdp")
    reference = follow(accelerator, model, schedules.Rational(0.9999))
    train(*first, reference.update)
    assert ema.num_updates == 3
    assert_close(ema.weights(), reference.average)
    saved = whole(ema.weights())
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    train(*first)

    second = prepared(layout, seed=1)
    resumed = prepare_ema(*second)
    second[0].load_state(folder)
    train(*second)
    assert_same(second[1], first[1])
    assert_same(resumed.weights(), ema.weights())
    assert resumed.step == 6
    return saved


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(2)
def test_the_manuals_post_hoc_averages_go_on_after_a_resume(layout, tmp_path):
    os.chdir(tmp_path)
    plain = llama()
    reference = Reference(plain, schedules.Power(sigma_rel=0.1))

    def train_and_follow(model, optimizer):
        def follow_step():
            plain.load_state_dict(whole(accelerator.unwrap_model(model)))
            reference.update()

        train(accelerator, model, optimizer, follow_step)

    for seed, resume_from in enumerate([None, "runs/a/state-3"]):
        accelerator, model = make_accelerator(layout, gradient_accumulation_steps=4), llama(seed)
        given = {"accelerator": accelerator, "model": model, "optimizer": adam(model)}
        given |= {"snapshot_every": 1, "resume_from": resume_from, "train": train_and_follow}
        posthoc = run_example("docs/posthoc.md", "With accelerate or diffusers", **given)["posthoc"]
        accelerator.wait_for_everyone()
    assert posthoc.step == 6
    assert_close(posthoc.emas[0.10].weights(), reference.average)


def load_the_average(layout, folder):
    accelerator, *rest = prepared(layout, seed=2)
    ema = prepare_ema(accelerator, *rest)
    accelerator.load_state(folder)
    return whole(ema.weights())


@pytest.mark.parametrize(
    ("layout", "world", "other"), [("plain", 0, 2), ("ddp", 2, 0), ("fsdp", 2, 3)]
)
def test_it_resumes_bit_for_bit_and_at_another_world_size(layout, world, other, tmp_path):
    saved = run(world, save_and_resume, layout, tmp_path)[0]
    other_layout = {"plain": "ddp", "ddp": "plain", "fsdp": "fsdp"}[layout]
    for loaded in run(other, load_the_average, other_layout, tmp_path):
        assert_same(loaded, saved)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_state_with_no_average_starts_one_from_the_loaded_weights(layout, tmp_path):
    old = prepared(layout)
    train(*old)
    old[0].save_state(tmp_path)
    old[0].wait_for_everyone()

    new = prepared(layout, seed=1)
    ema = prepare_ema(*new, {"decay": "0.9"})
    train(*new)  # the load must discard what was averaged before it
    with pytest.warns(EMAWarning, match="holds no average 'ema'"):
        new[0].load_state(tmp_path)
    reference = follow(*old[:2], 0.9)
    train(*old, reference.update)
    train(*new)
    assert_close(ema.weights(), reference.average)
    assert ema.step == 3


@pytest.mark.parametrize("recipe", ["hooks", "register_for_checkpointing"])
@on_ranks(2)
def test_the_recipes_of_release_0_2_still_work(recipe, tmp_path):
    def start(seed):
        accelerator, model, optimizer = objects = prepared("fsdp", seed)
        if recipe == "hooks" and seed:
            return objects, prepare_ema(*objects, {"decay": 0.99})
        ema = EMA(model, 0.99, mode="local_shard" if recipe == "hooks" else "full")
        ema.attach(optimizer)
        if recipe == "hooks":
            accelerator.register_save_state_pre_hook(
                lambda _, __, folder: checkpoint.save({"ema": ema}, f"{folder}/ema", step=ema.step)
            )
        else:
            accelerator.register_for_checkpointing(ema)
        return objects, ema

    first, ema = start(seed=0)
    train(*first)
    first[0].save_state(tmp_path)
    first[0].wait_for_everyone()
    train(*first)
    second, resumed = start(seed=1)
    second[0].load_state(tmp_path)
    train(*second)
    assert_same(resumed.weights(), ema.weights())
    assert resumed.step == 6


@on_ranks(0)
def test_two_averages_need_two_names_and_automatic_naming_finds_both(tmp_path):
    def start(seed):
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
        objects = prepared(seed=seed, project_config=project)
        slow = prepare_ema(*objects, {"decay": 0.9})
        with pytest.raises(ValueError, match="named 'ema' already"):
            prepare_ema(*objects)
        return objects, slow, prepare_ema(*objects, {"decay": 0.5}, name="fast")

    first, *saved = start(seed=0)
    for _ in range(2):
        train(*first)
        first[0].save_state()
    second, *loaded = start(seed=1)
    second[0].load_state()
    for ema, expected in zip(loaded, saved, strict=True):
        assert_same(ema.weights(), expected.weights())


@on_ranks(0)
def test_a_detached_average_or_that_of_a_freed_model_gives_its_name_up(tmp_path):
    accelerator, *rest = prepared()
    prepare_ema(accelerator, *rest).detach()
    prepare_ema(accelerator, *rest, {"decay": 0.5})
    accelerator.free_memory()
    model = llama(seed=1)
    rest = accelerator.prepare(model, adam(model))
    accelerator.save_state(tmp_path / "none")
    assert not (tmp_path / "none/ema").exists()

    ema = prepare_ema(accelerator, *rest)
    train(accelerator, *rest)
    accelerator.save_state(tmp_path / "state")
    assert [path.name for path in tmp_path.glob("state/ema/step-*")] == ["step-3"]
    assert_same(load_the_average("plain", tmp_path / "state"), ema.weights())


def killed_while_saving(layout, folder, is_automatic):
    """Save a state, train on, and be killed in the next save, just before the average's turn."""
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=is_automatic)
    accelerator, *rest = prepared(layout, project_config=project)
    accelerator.register_save_state_pre_hook(lambda *_: kill_all_ranks() if ema.step else None)
    ema = prepare_ema(accelerator, *rest)
    accelerator.save_state(folder)
    train(accelerator, *rest)
    accelerator.save_state(folder)


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_state_that_a_kill_has_cut_short_is_refused(is_automatic, tmp_path):
    run_until_killed(2, killed_while_saving, "fsdp", tmp_path, is_automatic)
    folder = tmp_path / "checkpoints/checkpoint_1" if is_automatic else tmp_path
    with pytest.raises(pytest.fail.Exception, match=r"EMAError: .*Load an earlier state"):
        run(2, load_the_average, "fsdp", folder)


@on_ranks(2)
def test_another_ranks_random_states_do_not_make_a_state_whole(tmp_path):
    accelerator, *rest = prepared("ddp")
    prepare_ema(accelerator, *rest)
    if rank() == 1:  # as if rank 0 was killed before it wrote anything
        accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    assert [path.name for path in tmp_path.iterdir()] == ["random_states_1.pkl"]
    with pytest.raises(EMAError, match="Load an earlier state"):
        accelerator.load_state(tmp_path)


@on_ranks(2)
def test_a_save_inside_a_swap_is_refused_before_anything_is_written(tmp_path):
    accelerator, *rest = prepared("fsdp")
    ema = prepare_ema(accelerator, *rest)
    with ema.apply_to_model(), pytest.raises(EMAError, match=r"Cannot call save_state\(\)"):
        accelerator.save_state(tmp_path)
    assert list(tmp_path.iterdir()) == []


@on_ranks(0)
def test_a_teacher_that_the_accelerator_loads_afterwards_keeps_the_averages_bits(tmp_path):
    def start(seed):
        objects = prepared(seed=seed)
        teacher = objects[0].prepare(llama(seed + 5).to(torch.bfloat16).requires_grad_(False))
        return objects, prepare_ema(*objects, {"decay": 0.9, "target": teacher})

    first, ema = start(seed=0)
    train(*first)
    first[0].save_state(tmp_path)
    second, resumed = start(seed=1)
    second[0].load_state(tmp_path)
    train(*first), train(*second)
    assert_same(resumed.weights(), ema.weights())


@on_ranks(0)
def test_what_cannot_work_is_refused_and_a_config_can_turn_it_off():
    accelerator, model, optimizer = objects = prepared()
    assert prepare_ema(*objects, {"enabled": False}) is None
    with pytest.raises(ValueError, match=r"after accelerator\.prepare"):
        prepare_ema(accelerator, llama(), optimizer)
    with pytest.raises(ValueError, match="holds none of the averaged"):
        prepare_ema(accelerator, model, adam(llama()))
    with pytest.raises(ValueError, match="not its parameters"):
        prepare_ema(accelerator, model.parameters(), optimizer)
    with pytest.raises(ValueError, match="name of one folder"):
        prepare_ema(*objects, name="../ema")
    deepspeed = patch.object(Accelerator, "distributed_type", DistributedType.DEEPSPEED)
    with deepspeed, pytest.raises(EMAError, match=r"docs/deepspeed\.md"):
        prepare_ema(*objects)
