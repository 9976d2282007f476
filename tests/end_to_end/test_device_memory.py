"""No temporary on a device grows with a tensor: counted in the simulation, and measured on CUDA."""

import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn

from accelerator import memory_taken_by, on_an_accelerator, on_the_simulation
from fsdp_ema import EMA, checkpoint
from fsdp_ema._comm import replicas
from fsdp_ema._comm.ranks import Ranks
from fsdp_ema._core.torch import comparing, tensors
from fsdp_ema._core.update import batching, offload
from fsdp_ema._export import batches
from reference import assert_same

SINGLE, BRAIN = torch.float32, torch.bfloat16


def one_large_tensor(kind, dtype, memory_format=torch.contiguous_format):
    """A model whose weight, even in 16 bits, is larger than all bounded buffers together."""
    if kind == "sim":
        patch.object(tensors, "DEVICE_SEGMENT", 1 << 13).start()
        patch.object(offload, "STAGING_BYTES", 1 << 17).start()
        patch.object(batching, "DEVICE_SCRATCH_BYTES", 1 << 17).start()
        patch.object(batches, "BATCH_BYTES", 1 << 17).start()
    rows = 64 if kind == "sim" else 1 << 16
    weight = torch.ones(rows, 64, 8, 8, dtype=dtype, device=kind)
    return nn.ParameterDict({"weight": weight.contiguous(memory_format=memory_format)})


def assert_bounded(kind, model, work, needed=0):
    """`work` takes less than 16 bits for each value of the model, beyond the `needed` bytes."""
    limit = 2 * model["weight"].numel()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the average has seen few steps, and says so
        assert memory_taken_by(kind, work, smallest=limit) - needed < limit


@pytest.mark.parametrize(
    ("dtype", "memory_format", "options"),
    [
        (SINGLE, torch.contiguous_format, {"decay": 0.99999}),
        (BRAIN, torch.contiguous_format, {}),
        (BRAIN, torch.contiguous_format, {"device": "cpu"}),
        (SINGLE, torch.channels_last, {"device": "cpu"}),
        (BRAIN, torch.channels_last, {"start_step": 10, "backup_device": "cpu"}),
    ],
    ids=["slow decay", "bfloat16", "offload", "channels last", "before the start"],
)
@on_an_accelerator
def test_each_call_takes_a_bounded_temporary(kind, dtype, memory_format, options, tmp_path):
    model, made = one_large_tensor(kind, dtype, memory_format), []
    weight = model["weight"]
    is_offloaded = "device" in options
    shadow_bytes = 0 if is_offloaded else 4 * weight.numel()
    backup_bytes = 0 if is_offloaded or "backup_device" in options else weight.nbytes
    assert_bounded(kind, model, lambda: made.append(EMA(model, **options)), shadow_bytes)
    (ema,) = made

    def update():
        ema.update()
        weight.detach().add_(1)
        ema.update()

    def swap():
        with ema.apply_to_model():
            pass

    def save_and_resume():
        state = {"ema": ema}
        checkpoint.save(state, tmp_path, step=2)
        checkpoint.resume(state, tmp_path)

    assert_bounded(kind, model, update)
    assert_bounded(kind, model, swap, backup_bytes)
    assert_bounded(kind, model, lambda: ema.export(tmp_path / "a.safetensors"))
    assert_bounded(kind, model, lambda: ema.async_export(tmp_path / "a.safetensors").result())
    assert_bounded(kind, model, save_and_resume)
    assert_bounded(kind, model, ema.reset)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}], ids=str)
@on_an_accelerator
def test_a_bfloat16_teacher_takes_a_bounded_temporary(kind, options):
    model, teacher = (one_large_tensor(kind, BRAIN) for _ in range(2))

    def make_and_update():
        ema = EMA(model, 0.5, target=teacher, **options)
        ema.update()
        model["weight"].detach().add_(2)
        ema.update()

    assert_bounded(kind, model, make_and_update, 0 if options else 4 * model["weight"].numel())
    assert (teacher["weight"] == 2).all()


@on_an_accelerator
def test_comparing_the_replicas_of_ddp_takes_a_bounded_temporary(kind):
    model = one_large_tensor(kind, BRAIN, torch.channels_last)
    weight, ranks = model["weight"].detach(), Ranks()
    ranks.size = 2  # the claims are made without communication
    held = {"weight": replicas.Held(weight, {None: weight}, compare=True)}
    assert_bounded(kind, model, lambda: replicas.claims(ranks, held))

    hashes = {comparing.fingerprint(weight)}
    for row in (0, len(weight) // 2, -1):  # the same change, in one segment after another
        weight[row].fill_(3)
        hashes.add(comparing.fingerprint(weight))
        weight[row].fill_(1)
    assert len(hashes) == 4 and comparing.fingerprint(weight) in hashes


@on_an_accelerator
def test_a_save_before_the_optimizers_first_step_takes_a_bounded_temporary(kind, tmp_path):
    model = one_large_tensor(kind, BRAIN)
    optimizer = torch.optim.AdamW(model.parameters(), fused=kind == "cuda")
    state = {"optimizer": checkpoint.OptimizerState(model, optimizer)}
    assert_bounded(kind, model, lambda: checkpoint.save(state, tmp_path, step=0))
    metadata = torch.distributed.checkpoint.FileSystemReader(tmp_path / "step-0").read_metadata()
    for key in ("exp_avg", "exp_avg_sq"):
        stored = metadata.state_dict_metadata[f"optimizer.state.weight.{key}"]
        assert (stored.size, stored.properties.dtype) == (model["weight"].shape, BRAIN)
    checkpoint.resume(state, tmp_path)
    assert not optimizer.state


@on_an_accelerator
def test_saving_an_optimizer_that_never_has_state_takes_a_bounded_temporary(kind, tmp_path):
    model = one_large_tensor(kind, BRAIN)
    state = {"optimizer": checkpoint.OptimizerState(model, torch.optim.SGD(model.parameters()))}
    assert_bounded(kind, model, lambda: checkpoint.save(state, tmp_path, step=0))


@on_the_simulation
def test_the_batches_of_an_offloaded_16_bit_shadow_share_their_noise(kind):
    model = one_large_tensor(kind, BRAIN)
    ema = EMA(model, 0.5, "cpu", dtype=BRAIN)
    noise_bytes = 4 << 16
    # The model has eight batches. The table itself and its repeats take at most three such sizes.
    assert memory_taken_by(kind, ema.update, smallest=noise_bytes) <= 3 * noise_bytes
    assert_same(ema.weights(), model)


TRANSFERS = {
    "as it is": (lambda tensor: tensor, SINGLE, True, 0),
    "a cast that does not block": (lambda tensor: tensor, BRAIN, True, 2),
    "a cast that blocks": (lambda tensor: tensor, BRAIN, False, 0),
    "another order": (torch.t, SINGLE, False, 4),
}


@pytest.mark.parametrize("name", TRANSFERS)
@on_an_accelerator
def test_the_simulation_counts_the_temporaries_that_cuda_makes(kind, name):
    view, host_dtype, non_blocking, bytes_for_each_value = TRANSFERS[name]
    on_device = view(torch.ones(512, 512, device=kind))
    on_host = torch.empty(512, 512, dtype=host_dtype, pin_memory=True)
    for copy in (
        lambda: on_host.copy_(on_device, non_blocking),
        lambda: on_device.copy_(on_host, non_blocking),
    ):
        assert memory_taken_by(kind, copy, smallest=1) == bytes_for_each_value * 512 * 512
    words = torch.ones(512, 512, dtype=torch.int32, device=kind)
    assert memory_taken_by(kind, lambda: words.sum(dtype=torch.int64), 1) >= 8 * 512 * 512
