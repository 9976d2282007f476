"""Any order of loads, forward passes and updates gives the same on uneven shards as without shards.

Before torch 2.10, FSDP2 moves a shard that needs padding into new memory at the first forward pass,
and at each `load_state_dict`. That happens only on the ranks whose shard is short, so it must never
be taken for a write, nor hide one.
"""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from fsdp_ema import EMA
from models import drift, local, shard
from ranks import on_shared_ranks
from reference import assert_close


def layers(seed):
    """Return three layers of 3 rows, of which the second of two ranks holds only one."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


@torch.no_grad()
def run(model):
    model(torch.ones(3, dtype=model[0].weight.dtype))


def like(tensor, values):
    """Return the whole `values` in the layout and the dtype of `tensor`."""
    values = values.to(tensor.dtype)
    if not isinstance(tensor, DTensor):
        return values
    return distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)


class Job:
    """A student with a frozen layer, its teacher and their average. Each method is one event."""

    def __init__(self, lay_out, teacher_dtype=torch.float32, **options):
        self.student = layers(0)
        self.student[0].requires_grad_(False)
        lay_out(self.student)
        self.teacher = lay_out(layers(1).to(teacher_dtype))
        self.ema = EMA(self.student, 0.5, target=self.teacher, **options)

    def step(self, seed):
        self.student.state_dict()  # which reshards the student
        drift(self.student, seed)
        self.ema.update()

    def run_student(self, seed):
        run(self.student)

    def run_teacher(self, seed):
        run(self.teacher)

    def run_average(self, seed):
        with self.ema.apply_to_model():
            run(self.student)

    def load_student(self, seed):
        self._load(self.student, seed)

    def load_teacher(self, seed):
        self._load(self.teacher, seed)

    def load_part_of_student(self, seed):
        self._load(self.student, seed, prefix="2.")

    def load_part_of_teacher(self, seed):
        self._load(self.teacher, seed, prefix="2.")

    def fill_teacher(self, seed):
        """Write the shards of a state dict in place, as `dcp.load` does."""
        given = layers(seed).state_dict()
        for name, tensor in self.teacher.state_dict().items():
            local(tensor).copy_(local(like(tensor, given[name])))

    def _load(self, module, seed, prefix=""):
        given = layers(seed).state_dict()
        own = module.state_dict()
        state = {name: like(own[name], given[name]) for name in own if name.startswith(prefix)}
        module.load_state_dict(state, strict=False)


EVENTS = [name for name in vars(Job) if not name.startswith("_")]
OPTIONS = [{}, {"store_in_target": False}, {"teacher_dtype": torch.float64}, {"start_step": 2}]


def compare(events, options):
    jobs = Job(shard, **options), Job(lambda model: model, **options)
    for job in jobs:
        for seed, event in enumerate(events, 10):
            getattr(job, event)(seed)
    sharded, plain = jobs
    assert_close(sharded.ema.weights(), plain.ema.weights())
    assert_close(sharded.teacher, plain.teacher)
    assert_close(sharded.student, plain.student)


# With FSDP2's own moves, each of these left a part of the teacher's frozen layer wrong.
KNOWN_ORDERS = [
    ["load_teacher", "step", "run_student"],
    ["fill_teacher", "step", "load_part_of_student"],
    ["run_student", "run_teacher", "fill_teacher"],
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@on_shared_ranks(2)
def test_the_average_and_the_teacher_are_those_of_an_unsharded_run(options):
    warnings.simplefilter("ignore")
    chance = random.Random(str(options))
    drawn_orders = [chance.choices(EVENTS, k=5) for _ in range(6)]
    for events in KNOWN_ORDERS + drawn_orders:
        compare([*events, "step", "step"], options)


@on_shared_ranks(2)
def test_fsdp_still_gathers_shards_that_were_really_replaced():
    model = shard(layers(0))
    ema = EMA(model, 0.5)
    given = layers(1).double()
    model.double()
    own = model.state_dict()
    state = {name: like(own[name], values) for name, values in given.state_dict().items()}
    model.load_state_dict(state, assign=True)
    inputs = torch.ones(3, dtype=torch.float64)
    assert torch.equal(model(inputs), given(inputs))
    assert_close(ema.weights(), given)
