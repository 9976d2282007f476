"""`copy_to`, into modules that are sharded alike, plain, or absent on some ranks."""

import pytest
import torch

from fsdp_ema import EMA, EMAError
from models import Net, adam, follow, outputs, plain_outputs, sharded_net, train, whole
from ranks import on_shared_ranks, rank
from reference import Reference, assert_close, assert_same
from spies import Operations


@on_shared_ranks(3)
def test_copy_to_fills_a_sharded_module_a_plain_one_and_the_model_itself():
    model = sharded_net()
    model.gate.requires_grad_(False)
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    train(model, adam(model), range(3), ema.update, reference.update)
    expected = plain_outputs(reference.state())
    for other in (sharded_net(1), Net(2), model):
        outputs(other)
        with Operations() as operations:
            ema.copy_to(other)
        assert any("c10d" in name for name in operations.names) == (type(other) is Net)
        torch.testing.assert_close(outputs(other), expected)


@on_shared_ranks(2)
def test_copy_to_a_module_that_does_not_fit_on_one_rank_raises_on_all():
    ema, other = EMA(sharded_net()), Net(1, blocks=3 - rank())
    before = whole(other)
    with pytest.raises(EMAError, match=r"lacks blocks\.2"):
        ema.copy_to(other)
    assert_same(other, before)


@on_shared_ranks(2)
def test_ranks_that_want_no_copy_pass_none():
    model = sharded_net()
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    expected, plain = reference.state(), Net(1) if torch.distributed.get_rank() == 0 else None
    ema.copy_to(plain)
    if plain:
        assert_close(plain, expected)
    with pytest.raises(ValueError, match="a module or None"):
        ema.copy_to(plain or "model")
