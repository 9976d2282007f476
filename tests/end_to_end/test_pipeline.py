"""Two stages on each of two pipeline ranks, each sharded over two more, on a real schedule."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B, schedules

from fsdp_ema import EMA, EMAError, checkpoint, cli
from layouts import grid
from models import shard, whole
from ranks import on_ranks, run
from reference import Reference, assert_close, assert_same
from spies import Operations


class Layers(nn.Module):
    def __init__(self, seed, keep=range(4)):
        torch.manual_seed(seed)
        layers = [nn.Linear(5, 5) for _ in range(4)]
        super().__init__()
        for index in keep:
            self.add_module(f"layer{index}", layers[index])

    def forward(self, x):
        for layer in self.children():
            x = layer(x).tanh()
        return x


class Pipeline:
    def __init__(self, mesh, seed):
        self.group, own = mesh["outer"].get_group(), mesh["outer"].get_local_rank()
        self.first = own == 0
        self.parts = [fully_shard(Layers(seed, [at]), mesh=mesh["inner"]) for at in (own, own + 2)]
        stages = [
            PipelineStage(part, at, 4, torch.device("cpu"), group=self.group)
            for part, at in zip(self.parts, (own, own + 2), strict=True)
        ]
        self.schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=nn.functional.mse_loss)
        self.optimizers = [torch.optim.Adam(part.parameters(), lr=0.05) for part in self.parts]
        self.ema = EMA(self.parts, 0.5)
        self.state = {
            "model": checkpoint.ModelState(self.parts),
            "optimizer": checkpoint.OptimizerState(self.parts, self.optimizers),
            "ema": self.ema,
        }

    def run(self, method):
        inputs, target = torch.linspace(-1, 1, 20).view(4, 5), torch.zeros(4, 5)
        return method(inputs) if self.first else method(target=target)

    def step(self):
        self.run(self.schedule.step)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with Operations() as operations:
            self.ema.update()
        operations.assert_local()

    def evaluate(self):
        if hasattr(self.schedule, "eval"):
            return self.run(self.schedule.eval)
        result = self.run(self.schedule.step)  # before torch 2.9, a schedule can only train
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        return result

    def all_stages(self):
        found = [None, None]
        dist.all_gather_object(found, whole(self.parts[0]) | whole(self.parts[1]), self.group)
        return found[0] | found[1]


def send_and_receive(operations, desc=None):
    """Replace torch 2.7's `_batch_p2p`, which waits only for its last transfer. gloo then hangs."""
    transfers = dist.batch_isend_irecv(operations) if operations else []
    return SimpleNamespace(wait=lambda: [transfer.wait() for transfer in transfers])


def let_an_older_schedule_run_on_gloo():
    if torch.__version__ < "2.8":
        patch.object(schedules, "_batch_p2p", send_and_receive).start()
    elif "2.9" <= torch.__version__ < "2.10":
        # These warm-up messages are larger than the receiver expects, which only NCCL allows.
        patch.object(PipelineStage, "_get_init_p2p_neighbors_ops", lambda stage: []).start()


def pipeline_loop(root):
    let_an_older_schedule_run_on_gloo()
    mesh = grid()
    job = Pipeline(mesh, seed=0)
    reference = Reference(job, 0.5, Pipeline.all_stages)
    for _ in range(3):
        job.step()
        reference.update()
    plain = Layers(seed=1)
    plain.load_state_dict(reference.average)
    with job.ema.apply_to_model():
        result = job.evaluate()
    if not job.first:
        torch.testing.assert_close(result, plain(torch.linspace(-1, 1, 20).view(4, 5)))
    assert_close(load_file(job.ema.export(root / "ema.safetensors")), reference.average)

    resumed = Pipeline(mesh, seed=1)
    checkpoint.load(resumed.state, checkpoint.save(job.state, root, step=3))
    job.step(), resumed.step()
    assert_same(resumed.all_stages(), job.all_stages())
    assert_same(resumed.ema.weights(), job.ema.weights())


def open_without_a_pipeline(root):
    model = shard(Layers(seed=2))
    optimizer, ema = torch.optim.Adam(model.parameters()), EMA(model, 0.5)
    state = {"model": model, "optimizer": checkpoint.OptimizerState(model, optimizer), "ema": ema}
    checkpoint.load(state, root / "step-3")
    assert_same(ema.weights(), load_file(root / "ema.safetensors"))
    assert len(optimizer.state) == 8
    checkpoint.save(state, root / "flat", step=3)


def open_in_a_pipeline(root):
    job = Pipeline(grid(), seed=3)
    checkpoint.load(job.state, root / "flat" / "step-3")
    exported = load_file(job.ema.export(root / "again.safetensors"))
    assert_same(exported, load_file(root / "ema.safetensors"))


def test_the_whole_loop_and_checkpoints_that_cross_to_other_layouts(tmp_path):
    run(4, pipeline_loop, tmp_path)
    run(3, open_without_a_pipeline, tmp_path)
    run(4, open_in_a_pipeline, tmp_path)
    assert cli.main(["export", str(tmp_path), str(tmp_path / "offline.safetensors")]) == 0
    assert_same(*(load_file(tmp_path / f"{name}.safetensors") for name in ("offline", "ema")))


@on_ranks(2)
def test_a_saved_name_that_no_stage_has_is_refused(tmp_path):
    path = checkpoint.save({"ema": EMA(Layers(0, range(3)))}, tmp_path, step=0)
    with pytest.raises(EMAError, match=r"layer2\.bias"):
        checkpoint.load({"ema": EMA([Layers(0, [dist.get_rank()])])}, path)


@on_ranks(2)
def test_a_stage_may_have_nothing_to_track(tmp_path):
    ema = EMA([Layers(0, [dist.get_rank()])], include="layer1.*")
    ema.update()
    assert_same(load_file(ema.export(tmp_path / "a.safetensors")), Layers(0, range(2)))
