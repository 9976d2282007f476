"""Our drop-ins beside torchtitan 0.4's own average, in its real `Trainer` on gloo."""

import dataclasses
import functools
import os
import time
import types
from collections import defaultdict
from contextlib import nullcontext
from datetime import timedelta
from threading import Event
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule

from manual import run_example
from models import whole
from ranks import rank, run
from reference import Reference, assert_close, assert_same

SETTINGS = {"decays": [0.9], "half_life_fractions": [0.5], "start_step": 1, "step_bias": 2}
SETTINGS["update_every_n_steps"] = 2


@dataclasses.dataclass
class Batches:
    """Stands in for the data loader, the tokenizer and their configs: one batch, repeated."""

    max_num_documents: None = None
    repeat: bool = True

    def build(self, **_):
        return self

    def __iter__(self):
        from torchtitan.components.data.types import TokenizedTrainingMicrobatch

        tokens, count = torch.arange(33), torch.tensor(32)
        while True:
            yield TokenizedTrainingMicrobatch(
                **{"input": tokens[:-1], "labels": tokens[1:], "positions": tokens[:-1] % 16},
                **{"loss_token_counts": count, "routing_token_counts": count[None]},
                padding_mask=torch.zeros(32, dtype=torch.bool),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert not state

    def close(self):
        """There is nothing to close."""


def attention(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    q, k, v = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(0, 1)


def make_config(folder, steps, tensor_parallel):
    """It has no CPU path, so its device, memory statistics and attention kernel are replaced."""
    os.environ["LOCAL_RANK"] = str(rank())
    torch.compiler.set_stance("force_eager")  # compiling its masks would take most of the time
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache"), lambda *_: None),
        **{"device_count": lambda: 1, "current_device": lambda: 0},
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: defaultdict(int),
    )
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention.attention import FlexInnerAttention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    FlexInnerAttention.forward = functools.wraps(FlexInnerAttention.forward)(attention)
    distributed.set_pg_timeouts = FSDPModule.set_gradient_divide_factor = lambda *_, **__: None
    time.sleep = lambda seconds, sleep=time.sleep: sleep(0 if seconds == 2 else seconds)
    parallelism = ParallelismConfig(tensor_parallel_degree=tensor_parallel)
    config = llama3_debugmodel(16, parallelism=parallelism, attn_backend="flex")
    config.dump_folder, config.debug.seed = str(folder), 0
    config.training = dataclasses.replace(
        config.training,
        **{"steps": steps, "num_tokens_per_microbatch_per_dp_rank": 32},
        **{"disable_cuda_graphs": True, "mixed_precision_param": "float32"},
    )
    config.checkpointer = CheckpointManager.Config(
        interval=4, keep_latest_k=0, last_save_model_only=False
    )
    type(config).to_dict = lambda _: {}
    config.dataloader = config.tokenizer = Batches()
    return config


def beside_theirs(trainer, start=None):
    """torchtitan's own average, stepped right after the trainer's."""
    from torchtitan.components.optim import EMA

    ours = trainer.engine.optim.ema
    theirs, step = EMA.Config(**SETTINGS).build(model_parts=trainer.engine.model_parts), ours.step
    for key, shard in theirs.state_dict().items() if start else ():
        layout = shard.device_mesh, shard.placements
        shard.copy_(torch.distributed.tensor.distribute_tensor(start[key], *layout))
    ours.step = lambda current: (step(current), theirs.step(current))
    return theirs


def leg(folder, steps, tensor_parallel, kind, start=None):
    config = make_config(folder, steps, tensor_parallel)
    from torchtitan.components.optim import EMA as Theirs

    from fsdp_ema.integrations.torchtitan import EMA as Ours

    config.optim.ema = {"ours": Ours, "theirs": Theirs}[kind].Config(**SETTINGS)
    theirs = beside_theirs(trainer := config.build(), start)
    trainer.train()
    averages = whole(trainer.engine.optim.ema.state_dict())
    assert_same(averages, theirs.state_dict())
    assert not any(torch.equal(value, start[key]) for key, value in averages.items() if start)
    return averages


@pytest.mark.parametrize(("world", "tensor_parallel"), [(2, 1), (4, 2)])
def test_it_has_their_averages_and_a_run_can_change_over_on_other_ranks(
    world, tensor_parallel, tmp_path
):
    first = run(world, leg, tmp_path, 4, tensor_parallel, "theirs")[0]
    second = run(6 - world, leg, tmp_path, 8, 3 - tensor_parallel, "ours", first)[0]
    run(world, leg, tmp_path, 9, tensor_parallel, "theirs", second)


def by_the_manual(folder, steps, tensor_parallel, start=None):
    config = make_config(folder, steps, tensor_parallel)
    from fsdp_ema import cli, schedules

    recipe = "torchtitan_recipes.tests.models.llama3.llama3_debugmodel"
    with patch(recipe, return_value=config):  # the same recipe, made to run on a CPU
        assert run_example("docs/torchtitan.md", "torchtitan")["with_average"]() is config
    config.hf_assets_path = str(folder / "assets")
    config.checkpointer.interval, config.checkpointer.keep_latest_k = 2, 0
    config.checkpointer.last_save_model_only = start is not None
    config.validator.dataloader, config.validator.steps, config.validator.freq = Batches(), 1, 1
    trainer = config.build()
    (model,), ema, seen = trainer.engine.model_parts, trainer.engine.optim.ema, []

    def parameters(_):
        whole(model)  # which reshards it
        return whole(dict(model.named_parameters()))

    reference = Reference(model, schedules.Power(sigma_rel=0.1), parameters)
    reference.average, reference.n = start or (reference.average, 0)
    trainer.engine.optim.optimizers.register_step_post_hook(lambda *_: reference.update())
    model.norm.register_forward_pre_hook(
        lambda norm, _: seen.append(whole({"w": norm.weight})) if not norm.training else None
    )
    trainer.train()
    assert_close(ema.averages["power"].weights(), reference.average)
    assert_close(seen[-1], {"w": reference.average["norm.weight"]})
    with ema.averages["power"].apply_to_model():
        in_their_names = trainer.engine.state_dict_adapter.to_hf(whole(model))
    exported = load_file(folder / "checkpoint/ema/power/model.safetensors")
    assert "model.layers.0.self_attn.q_proj.weight" in exported
    assert_same(exported, in_their_names)
    for name in ("config.json", "tokenizer.json"):
        assert "the assets" in (folder / "checkpoint/ema/power" / name).read_text()
    if not config.checkpointer.last_save_model_only:
        saved, out = folder / f"checkpoint/step-{steps}", folder / f"{rank()}.safetensors"
        assert cli.main(["export", str(saved), str(out), "--key=ema.state.*.ema_params.power"]) == 0
        assert_close({"w": load_file(out)["norm.weight"]}, {"w": reference.average["norm.weight"]})
    last = {"norm.weight": torch.empty(model.norm.weight.shape)}
    dcp.load(last, checkpoint_id=folder / f"checkpoint/step-{steps}")
    if config.checkpointer.last_save_model_only:
        assert_close(last, {"norm.weight": reference.average["norm.weight"]})
    else:
        assert_same(last, {"norm.weight": whole(model)["norm.weight"]})
    return reference.average, reference.n


@pytest.mark.parametrize(("world", "tensor_parallel"), [(2, 1), (4, 2)])
def test_our_schedule_is_validated_resumed_and_exported(world, tensor_parallel, tmp_path):
    (tmp_path / "assets").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "assets" / name).write_text('{"of": "the assets"}')
    start = run(world, by_the_manual, tmp_path, 2, tensor_parallel)[0]
    run(6 - world, by_the_manual, tmp_path, 5, 1, start)


def add_it_later(folder, steps, with_average):
    config = make_config(folder, steps, 1)
    from fsdp_ema.integrations.torchtitan import EMA

    if with_average:
        window = {"type": "window", "steps": 2, "every": 3}
        config.optim.ema = EMA.Config(schedules={"mean": {"type": "uniform"}, "window": window})
        config.checkpointer.exclude_from_loading = ["ema"]
    trainer, seen = config.build(), []
    (model,) = trainer.engine.model_parts
    trainer.engine.optim.optimizers.register_step_post_hook(
        lambda *_: seen.append(whole(model)["norm.weight"])
    )
    from torchtitan.components.optim.ema import logger

    with patch.object(logger, "warning") as warning:
        trainer.train()
    if with_average:
        assert any("every restart discards" in call.args[0] for call in warning.call_args_list)
        average = trainer.engine.optim.ema.averages["mean"]
        assert (average.step, len(seen)) == (steps, 3)
        assert_close({"w": average.weights()["norm.weight"]}, {"w": sum(seen) / 3})
        window = trainer.engine.optim.ema.averages["window"]
        assert_close({"w": window.weights()["norm.weight"]}, {"w": seen[2]})


def test_an_average_that_is_added_to_a_run_counts_from_there(tmp_path):
    run(2, add_it_later, tmp_path, 2, False)
    run(2, add_it_later, tmp_path, 5, True)


def save_and_validate_at_one_step(folder, manager):
    """A simulation of pinned memory: DCP's real stager, on a thread that is slow to start."""
    config = make_config(folder, 3, 1)
    from torchtitan.components.checkpointer import CheckpointManager as Theirs
    from torchtitan.components.checkpointer import dcp as their_dcp

    from fsdp_ema.integrations.torchtitan import EMA, CheckpointManager, Validator

    class SlowStager(their_dcp.DefaultStager):
        def __init__(self, options):
            super().__init__(
                dataclasses.replace(options, use_pinned_memory=False, use_non_blocking_copy=False)
            )

        def _stage(self, *args, **kwargs):
            is_validating.wait(3)  # if the swap does not wait for us, we copy inside it
            try:
                return super()._stage(*args, **kwargs)
            finally:
                has_staged.set()

    def in_a_forward_pass(norm, _):
        if not norm.training and trainer.engine.num_completed_steps == 2:
            is_validating.set()
            assert has_staged.wait(30)

    their_dcp.DefaultStager, is_validating, has_staged = SlowStager, Event(), Event()
    # A test's rank cannot start DCP's writing process, so a thread writes.
    in_a_thread = their_dcp.AsyncCheckpointerType.THREAD
    their_dcp.AsyncCheckpointerType = types.SimpleNamespace(PROCESS=in_a_thread)
    config.optim.ema = EMA.Config(decays=[0.9])
    config.validator = Validator.Config(dataloader=Batches(), steps=1, freq=2)
    kind = {"ours": CheckpointManager, "theirs": Theirs}[manager]
    config.checkpointer = kind.Config(
        interval=2, keep_latest_k=0, async_mode="async_with_pinned_mem"
    )
    trainer, live = config.build(), []
    (model,) = trainer.engine.model_parts
    trainer.engine.optim.optimizers.register_step_post_hook(lambda *_: live.append(whole(model)))
    model.norm.register_forward_pre_hook(in_a_forward_pass)
    trainer.train()
    trainer.engine.checkpointer.close()
    stored = {"norm.weight": torch.empty(model.norm.weight.shape)}
    dcp.load(stored, checkpoint_id=folder / "checkpoint/step-2")
    assert is_validating.is_set()
    assert_same(stored, {"norm.weight": live[1]["norm.weight"]})


@pytest.mark.parametrize("manager", ["ours", "theirs"])
def test_a_validation_waits_for_a_checkpoint_that_is_being_staged(manager, tmp_path):
    run(2, save_and_validate_at_one_step, tmp_path, manager)


def with_no_new_gloo_group(folder, manager):
    config = make_config(folder, 2, 1)
    from fsdp_ema import EMAError
    from fsdp_ema._comm import connection
    from fsdp_ema.integrations.torchtitan import EMA, CheckpointManager

    config.optim.ema = EMA.Config(decays=[0.9])
    if manager == "ours":
        config.checkpointer = CheckpointManager.Config()
    trainer = config.build()
    patch.object(connection, "CONNECT_TIMEOUT", timedelta(seconds=0.2)).start()
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    refusal = pytest.raises(EMAError, match=r"export at its last step.*gloo cannot connect")
    with refusal if manager == "ours" else nullcontext():
        trainer.train()
    assert trainer.engine.num_completed_steps == (0 if manager == "ours" else 2)


@pytest.mark.parametrize("manager", ["ours", "theirs"])
def test_a_run_that_could_not_export_at_its_end_does_not_start(manager, tmp_path):
    run(2, with_no_new_gloo_group, tmp_path, manager)
