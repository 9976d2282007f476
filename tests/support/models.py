"""A small model whose shards are uneven or empty, and ways to shard, train and read it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fsdp_ema import EMA, checkpoint


class Block(nn.Module):
    """A residual block of two linear layers."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 10)
        self.down = nn.Linear(10, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """A network with tied weights, blocks of one shape, and BatchNorm.

    Its tensors of 5 rows and of 1 row give uneven and empty shards.
    """

    def __init__(self, seed=0, blocks=3):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(5, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.norm = nn.BatchNorm1d(8)
        self.gate = nn.Linear(8, 1)
        self.head = nn.Linear(8, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x.to(self.norm.running_mean.dtype)).to(x.dtype)
        return self.head(x) * self.gate(x).sigmoid()


def mesh(device="cpu"):
    """Return a mesh of all ranks, with one dimension."""
    return init_device_mesh(device, (dist.get_world_size(),))


def shard(model, **options):
    """Apply `fully_shard` to each block and to the root. With no process group, do nothing."""
    if dist.is_initialized():
        options = {"mesh": options.get("mesh") or mesh(), **options}
        for block in getattr(model, "blocks", ()):
            fully_shard(block, **options)
        fully_shard(model, **options)
    return model


def sharded_net(seed=0, **options):
    return shard(Net(seed), **options)


def adam(model, **options):
    """Return an AdamW optimizer with a high learning rate, so that a few steps move the weights."""
    meshes = {getattr(parameter, "device_mesh", None) for parameter in model.parameters()}
    device_types = [getattr(each, "device_type", None) for each in meshes]
    is_on_one_cpu_mesh = device_types == ["cpu"]
    if is_on_one_cpu_mesh and not options:
        options = {"foreach": True}  # fewer calls: DTensor's dispatch is most of a tiny step
    return torch.optim.AdamW(model.parameters(), lr=0.05, **options)


def batch(step):
    """Return the tokens and the target for `step`, which are the same on all ranks."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(5, (12,), generator=generator), torch.randn(12, 5, generator=generator)


def _on_its_device(model, tokens):
    """Move `tokens` to a plain model's GPU. FSDP2 moves a sharded model's inputs by itself."""
    first = next(model.parameters())
    return tokens if isinstance(first, DTensor) or not first.is_cuda else tokens.to(first.device)


def loss(model, step):
    tokens, target = batch(step)
    output = model(_on_its_device(model, tokens))
    return (output.float() - target.to(output.device)).square().mean()


def train(model, optimizer, steps, *after_each):
    """Take one optimizer step for each number in `steps`, and call `after_each` after each."""
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        for call in after_each:
            call()


def outputs(model):
    """Return the model's outputs in eval mode.

    This is a forward pass with no backward pass, so it leaves FSDP2's root module unsharded.
    """
    model.eval()
    with torch.no_grad():
        result = model(_on_its_device(model, torch.arange(5)))
    model.train()
    return result


def plain_outputs(state):
    """Return the outputs of an unsharded `Net` that has the weights `state`."""
    model = Net(seed=99)
    model.load_state_dict(state)
    return outputs(model)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _gathered(value):
    if not isinstance(value, DTensor):
        return value
    # NCCL cannot gather a host shard, but one rank has all of it.
    return value.full_tensor() if value.device_mesh.size() > 1 else value.to_local()


def whole(source):
    """Return whole CPU copies of a module's state or a mapping's tensors, by torch's own means."""
    if isinstance(source, nn.Module):
        for module in source.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        source = source.state_dict()
    return {name: _gathered(value).detach().cpu().clone() for name, value in source.items()}


@torch.no_grad()
def drift(model, step):
    """Set the trainable weights to values that depend on `step`, and not on the layout."""
    generator = torch.Generator().manual_seed(1000 + step)
    for parameter in model.parameters():
        value = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        if not parameter.requires_grad:  # after the draw, so that freezing moves no other value
            continue
        if isinstance(parameter, DTensor):
            layout = parameter.device_mesh, parameter.placements
            value = distribute_tensor(value, *layout, src_data_rank=None).to_local()
            parameter = parameter.to_local()
        parameter.copy_(value)


def follow(model, steps, *averages):
    """Change the weights and update `averages` for each number in `steps`, with no optimizer."""
    for step in steps:
        drift(model, step)
        for average in averages:
            average.update()


def full_state(model, optimizer, ema):
    """Return the state of a run, as `checkpoint.save` takes it."""
    return {
        "model": checkpoint.ModelState(model),
        "optimizer": checkpoint.OptimizerState(model, optimizer),
        "ema": ema,
    }


def averaged_layers():
    """Return a model of three plain layers, its EMA after three updates, and the EMA's weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    ema = EMA(model, 0.5)
    follow(model, range(3), ema)
    return model, ema, whole(ema.weights())
