"""Which chunks of a tensor a rank holds, against what torch itself distributes."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.torch import chunking
from layouts import grid, split_blocks
from models import Net, mesh, outputs, shard
from older_torch import HAS_UNEVEN_STRIDED_SHARDS, needs_torch
from ranks import on_ranks, rank
from reference import assert_same


@on_ranks(4)
def test_blocks_are_where_torch_puts_the_values():
    strided = _StridedShard(0, split_factor=2)
    on_grid = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0))]
    cases = [(grid(), each) for each in (*on_grid, (strided, Shard(0)))] + [(mesh(), [Shard(1)])]
    for over, placements in cases:
        for shape in ((8, 8), (5, 3), (1, 9), (12, 1)):
            if strided in placements and shape[0] % 4 and not HAS_UNEVEN_STRIDED_SHARDS:
                continue
            values = torch.arange(shape[0] * shape[1]).view(shape)
            tensor = distribute_tensor(values, over, placements, src_data_rank=None)
            chunks = chunking.chunks("a", tensor)
            assert sum(chunk.numel for chunk, _ in chunks) == tensor.to_local().numel()
            for chunk, own in chunks:
                assert torch.equal(own, chunk.view_in(values, chunking.Chunk.whole(shape)))


@needs_torch("2.8", "uneven shards under FSDP2 with tensor parallelism")
@on_ranks(4)
def test_uneven_rows_that_are_cut_twice_keep_their_order(tmp_path):
    """The reference is the model before sharding, since an older `full_tensor()` is wrong here."""

    def cut_twice(model):
        return shard(split_blocks(model, grid()["inner"]), mesh=grid()["outer"])

    plain, copy = Net(), Net(1)
    ema = EMA(cut_twice(Net()), mode="full")
    assert_same(load_file(ema.export(tmp_path / "a.safetensors")), plain)
    assert_same(dict(ema.stream()), plain)
    ema.copy_to(copy)
    assert_same(copy, plain)
    assert_same(ema.weights(), EMA(plain).weights())

    other = Net(2)
    (saved := EMA(other)).update()
    path = checkpoint.save({"ema": saved}, tmp_path, step=1)
    checkpoint.load({"ema": ema}, path)
    with ema.apply_to_model() as model:
        torch.testing.assert_close(outputs(model), outputs(other))


@on_ranks(2)
def test_uneven_interleaved_shards_are_refused_where_torch_has_two_orders_for_them(tmp_path):
    own = torch.zeros(6 - 2 * rank())
    placements = [_StridedShard(0, split_factor=2)]
    uneven = DTensor.from_local(own, mesh(), placements, shape=(10,), stride=(1,))
    with (
        patch.object(chunking, "_DTENSOR_MISPLACES_UNEVEN_STRIDES", True),
        pytest.raises(EMAError, match=r"no single order.*divides by 4"),
    ):
        checkpoint.save({"uneven": uneven}, tmp_path, step=0)


@on_ranks(2)
def test_interleaved_shards_are_exported_saved_and_loaded(tmp_path):
    """As a fused gate and up projection has under tensor parallel."""

    def packed(values):
        own = torch.cat([half.chunk(2)[rank()] for half in values.chunk(2)])
        placements = [_StridedShard(0, split_factor=2)]
        return nn.ParameterDict({"fused": DTensor.from_local(own, mesh(), placements)})

    values = torch.arange(24.0).view(8, 3)
    ema, loaded = EMA(packed(values)), EMA(packed(0 * values))
    ema.update()
    assert_same(load_file(ema.export(tmp_path / "a.safetensors")), {"fused": values})
    plain = EMA(nn.ParameterDict({"fused": 0 * values}))
    checkpoint.load({"ema": plain}, checkpoint.save({"ema": ema}, tmp_path, step=0))
    loaded.load_weights(plain.weights(), step=0)
    assert torch.equal(loaded.weights()["fused"].to_local(), ema.weights()["fused"].to_local())


@on_ranks(2)
def test_shards_of_sizes_that_torch_would_not_cut_are_refused(tmp_path):
    own = torch.zeros(1 + 2 * rank())
    odd = DTensor.from_local(own, mesh(), [Shard(0)], shape=(4,), stride=(1,))
    with pytest.raises(EMAError, match=r"gives this rank \(2,\)"):
        checkpoint.save({"odd": odd}, tmp_path, step=0)
