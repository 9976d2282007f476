"""FSDP2's private state: parameters that a module above owns, and the order of its streams."""

from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_ema import EMA, checkpoint
from models import adam, drift, mesh, sharded_net, train
from ranks import on_shared_ranks
from reference import Reference, assert_close

X = torch.linspace(-1, 1, 8).view(2, 4)


class SelfSupervised(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
        self.teacher = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
        self.predictor = nn.Linear(3, 3)

    def forward(self, x):
        return self.predictor(self.student(x)) - self.teacher(x)


@on_shared_ranks(2)
def test_a_student_and_a_teacher_whose_parameters_the_root_above_them_owns(tmp_path):
    model, plain = SelfSupervised(), SelfSupervised()
    for module in (model.student[0], model):
        fully_shard(module, mesh=mesh())

    def evaluated():  # which leaves the root unsharded
        with torch.no_grad():
            return model(X)

    evaluated()
    ema, reference = EMA(model.student, 0.5, target=model.teacher), Reference(plain.student, 0.5)
    for step in range(3):
        drift(model.student, step), drift(plain.student, step)
        evaluated()
        ema.update(), reference.update()
    plain.teacher.load_state_dict(reference.state())
    live_output = evaluated()
    torch.testing.assert_close(live_output, plain(X))
    with ema.apply_to_model():
        plain.student.load_state_dict(reference.state())
        torch.testing.assert_close(evaluated(), plain(X))
    assert torch.equal(evaluated(), live_output)
    assert_close(load_file(ema.export(tmp_path / "a.safetensors")), reference.average)
    evaluated()
    path = checkpoint.save({"student": model.student, "ema": ema}, tmp_path, step=3)
    drift(model.student, 9), ema.update(), evaluated()
    checkpoint.load({"student": model.student, "ema": ema}, path)
    assert torch.equal(evaluated(), live_output)


@on_shared_ranks(2)
def test_a_write_drops_the_event_that_the_next_all_gather_would_wait_for_instead():
    model = sharded_net()
    ema = EMA(model, 0.5)
    train(model, adam(model), [0], ema.update)
    context = model._get_fsdp_state()._state_ctx
    state = checkpoint.ModelState(model)
    for write in (ema.apply_shadow, ema.restore, lambda: state.load_state_dict(state.state_dict())):
        model.set_post_optim_event(torch.cpu.Event())
        write()
        assert context.post_optim_event is None


@on_shared_ranks(2)
def test_both_ends_of_a_swap_make_the_streams_that_fsdp_gathers_on_wait():
    """A CPU's streams do nothing. But unlike the simulated device, they exist on each torch."""
    model = sharded_net()
    ema = EMA(model, 0.5)
    train(model, adam(model), [0], ema.update)
    state = model.blocks[0]._get_fsdp_state()
    in_backward = type(state._training_state).PRE_BACKWARD
    streams = state._comm_ctx.get_all_gather_streams(False, in_backward)
    for write in (ema.apply_shadow, ema.restore):
        with patch.object(torch.cpu.Stream, "wait_stream", autospec=True) as wait:
            write()
        assert {call.args[0] for call in wait.call_args_list} == set(streams)
