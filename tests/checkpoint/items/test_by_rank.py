"""State that is no DTensor is the same on all ranks, or each rank gets its own back."""

import itertools
import random
from collections import OrderedDict
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam

from fsdp_ema import EMAError, EMAWarning, checkpoint
from models import Net, sharded_net, whole
from ranks import on_shared_ranks, rank, run_shared, world_size
from reference import assert_same
from spies import no_warnings
from values import Holder, spelled_out

KINDS = [
    lambda n: None,
    lambda n: n,
    lambda n: [],
    lambda n: {},
    lambda n: [n, "a"],
    lambda n: [{"a": n}, {"b": torch.tensor(n)}],
    lambda n: {"a": n},
    lambda n: {"a": {"b": n}},
    lambda n: {0: n, "0": [torch.ones(n)]},
    lambda n: OrderedDict(a=n),
    lambda n: ({"a": n},),
    lambda n: {n},
    lambda n: frozenset({n}),
    lambda n: torch.full((2,), n),
    lambda n: torch.zeros(2, dtype=(torch.int32, torch.float32)[n]),  # the same bytes
    lambda n: {"weight": nn.Parameter(torch.ones(2)).detach(), "seen": torch.tensor(n)},
]


class WithExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, state):
        self.value = state


def places_for(make, weights):
    """A value of `make()` in each kind of place, with the call that gets it back from a state."""
    state = {
        "plain": make(),
        "nested": {"before": 1, "value": make()},
        "held": Holder(make()),
        "beside_weights": Holder({"weight": weights, "value": make()}),
        "module": WithExtraState(make()),
    }

    def read():
        held = state["held"].value, state["beside_weights"].value["value"], state["module"].value
        return state["plain"], state["nested"]["value"], *held

    return state, read


def draw(seed):
    """The maker of one rank's value."""
    rng = random.Random(seed)
    kind, number = rng.choice(KINDS), rng.randrange(2)
    return lambda: kind(number)


@on_shared_ranks(3)
def test_each_rank_gets_its_own_value_whatever_kinds_the_ranks_have(tmp_path):
    weights = sharded_net().norm.weight
    for trial in range(25):
        make, make_present = draw(f"{trial} {rank()}"), draw(f"{trial} {rank()} present")
        path = checkpoint.save(places_for(make, weights)[0], tmp_path, step=trial)
        state, read = places_for(lambda: None, weights)
        state["plain"], state["nested"]["value"] = make_present(), make_present()
        with no_warnings():
            checkpoint.load(state, path)
        assert list(map(spelled_out, read())) == 5 * [spelled_out(make())], trial


def each_pair(which):
    makers = itertools.product(enumerate(KINDS), repeat=2)
    return {f"{a}/{b}": (one, other)[which](which) for (a, one), (b, other) in makers}


def save_each_pair(root):
    path = checkpoint.save(each_pair(rank()), root, step=0)
    with no_warnings():
        checkpoint.load(state := dict.fromkeys(each_pair(0)), path)
    assert spelled_out(state) == spelled_out(each_pair(rank()))
    return path


def test_each_pair_of_kinds_comes_back_and_another_world_size_gets_rank_0s(tmp_path):
    path = run_shared(2, save_each_pair, tmp_path)[0]
    with pytest.warns(EMAWarning, match="differed between the 2 ranks"):
        checkpoint.load(state := dict.fromkeys(each_pair(0)), path)
    assert spelled_out(state) == spelled_out(each_pair(0))


@on_shared_ranks(2)
def test_weights_that_only_one_rank_keeps_come_back_to_that_rank(tmp_path):
    best = Net().state_dict() if rank() else None
    checkpoint.load(state := {"best": None}, checkpoint.save({"best": best}, tmp_path, step=0))
    assert spelled_out(state["best"]) == spelled_out(best)


@on_shared_ranks(2)
def test_stages_in_a_wrapper_come_back_with_their_own_values_and_may_change_ranks(tmp_path):
    def stage(number, seed, queue):
        layers = nn.ModuleDict({str(number): Net(seed + number)})
        return layers, {"app": Holder({"model": layers.state_dict(), "queue": queue})}

    queue = [{"a": 1}] if rank() else []
    path = checkpoint.save(stage(rank(), 0, queue)[1], tmp_path, step=0)
    layers, state = stage(rank(), 5, None)
    with no_warnings():
        checkpoint.load(state, path)
    assert_same(layers, stage(rank(), 0, None)[0])
    assert state["app"].value["queue"] == queue

    layers, state = stage(1 - rank(), 5, [])
    with pytest.warns(EMAWarning, match=r"value\.queue\.0\.a, which the state has no place"):
        checkpoint.load(state, path)
    assert_same(layers, stage(1 - rank(), 0, None)[0])


class SplitMomentum(torch.optim.Optimizer):
    """As distributed Muon: one rank has each parameter's state, and sends its step to all."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            owner = number % world_size()
            if owner == rank():
                momentum = self.state[parameter].setdefault("momentum", 0 * parameter.grad)
                parameter.sub_(momentum.mul_(0.9).add_(parameter.grad), alpha=0.1)
            if world_size() > 1:
                dist.broadcast(parameter, owner)


def zero_redundancy(parameters, kind=Adam):
    first, *others = parameters
    groups = [{"params": [first], "lr": 0.05}, *([{"params": others}] if others else [])]
    return ZeroRedundancyOptimizer(groups, kind, lr=0.1)


SPLIT = {"muon": SplitMomentum, "zero": zero_redundancy}


def start(make_optimizer, layers, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(n + 1, n + 2, bias=False) for n in range(layers)))
    optimizer = make_optimizer(list(model.parameters()))
    return optimizer, {"model": model, "optimizer": checkpoint.OptimizerState(model, optimizer)}


def go(optimizer, state, steps):
    for step in steps:
        optimizer.zero_grad()
        state["model"](torch.tensor([1.0 + step])).square().sum().backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9


@pytest.mark.parametrize("kind", SPLIT)
@on_shared_ranks(2)
def test_a_split_optimizer_resumes_with_the_bits_of_an_unbroken_run(kind, tmp_path):
    for layers, stop in (1, 2), (3, 0), (3, 2), (4, 2):
        unbroken, broken, resumed = (start(SPLIT[kind], layers, seed) for seed in (0, 0, 1))
        go(*unbroken, range(4)), go(*broken, range(stop)), go(*resumed, range(layers - 3))
        never_steps = patch.object(type(broken[0]), "step", side_effect=SystemExit)
        with never_steps, no_warnings():
            checkpoint.load(resumed[1], checkpoint.save(broken[1], tmp_path, step=stop))
        go(*resumed, range(stop, 4))
        assert_same(resumed[1]["model"], unbroken[1]["model"])


def save_split(kind, root):
    go(*(run := start(SPLIT[kind], 3)), range(2))
    checkpoint.save(run[1], root, step=2)


def refuse_to_resume(make_optimizer, root):
    _, state = start(make_optimizer, 3, seed=1)
    before = whole(state["model"])
    with pytest.raises(EMAError, match=r"different state on the 2 ranks.*leave it out"):
        checkpoint.resume(state, root)
    assert_same(state["model"], before)
    assert checkpoint.resume({"model": state["model"]}, root) == 2


def without_the_first(parameters):
    return SplitMomentum(parameters[1:])


def in_reverse(parameters):
    return zero_redundancy(parameters[::-1])


def around_another_class(parameters):
    return zero_redundancy(parameters, torch.optim.AdamW)


@pytest.mark.parametrize(
    ("kind", "world", "make_optimizer"),
    [
        ("muon", 0, SplitMomentum),
        ("muon", 3, SplitMomentum),
        ("muon", 2, without_the_first),
        ("zero", 3, zero_redundancy),
        ("zero", 2, Adam),
        ("zero", 2, in_reverse),
        ("zero", 2, around_another_class),
    ],
)
def test_a_split_optimizer_is_refused_where_other_ranks_may_own_its_state(
    kind, world, make_optimizer, tmp_path
):
    run_shared(2, save_split, kind, tmp_path)
    run_shared(world, refuse_to_resume, make_optimizer, tmp_path)


@on_shared_ranks(2)
def test_the_whole_state_that_one_rank_has_of_a_sharded_parameter_stays_whole(tmp_path):
    def state_with(momentum):
        optimizer = SplitMomentum((model := sharded_net()).parameters())
        if momentum and rank():
            optimizer.state[model.gate.weight]["momentum"] = torch.full(
                model.gate.weight.shape, 2.0
            )
        return optimizer, {"optimizer": checkpoint.OptimizerState(model, optimizer)}

    (saved, state), (loaded, into) = state_with(True), state_with(False)
    checkpoint.load(into, checkpoint.save(state, tmp_path, step=0))
    assert spelled_out(loaded.state_dict()) == spelled_out(saved.state_dict())


@on_shared_ranks(2)
def test_a_dtensor_that_only_one_replica_has_is_refused_at_the_save(tmp_path):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    optimizer = SplitMomentum((model := fully_shard(nn.Linear(2, 2), mesh=mesh)).parameters())
    if rank():
        optimizer.state[model.weight]["momentum"] = torch.ones_like(model.weight)
    with pytest.raises(EMAError, match=r"one name: optimizer\.state\.weight"):
        checkpoint.save(
            {"optimizer": checkpoint.OptimizerState(model, optimizer)}, tmp_path, step=0
        )


@on_shared_ranks(2)
def test_each_rank_gets_its_own_options_of_an_optimizer(tmp_path):
    def with_rate(rate):
        return start(lambda parameters: SGD(parameters, lr=rate), 2)

    optimizer, state = with_rate(1)
    checkpoint.load(state, checkpoint.save(with_rate(0.1 + rank())[1], tmp_path, step=0))
    assert optimizer.param_groups[0]["lr"] == 0.1 + rank()
