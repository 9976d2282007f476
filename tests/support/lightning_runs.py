"""A LightningModule around the small model, and quiet trainers for it under each strategy."""

import os

import lightning.pytorch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from fsdp_ema import EMA, schedules
from models import Net, adam, loss, outputs, shard
from ranks import rank, world_size
from reference import Reference

SCHEDULE = schedules.Rational()


def make_module(package=lightning.pytorch, seed=0, manual=False):
    """Return a module of Lightning's `package` that trains `Net` beside an independent average.

    Each evaluation step adds the network's outputs to the list `seen`. With `manual`, the module
    steps its optimizer itself, after every fourth batch.
    """

    class Module(package.LightningModule):
        """The module that is trained."""

        def __init__(self):
            super().__init__()
            self.net = Net(seed)
            self.seen = []
            self.reference = None
            self.automatic_optimization = not manual

        def configure_model(self):
            if self.device_mesh and not isinstance(self.net.gate.weight, DTensor):
                shard(self.net, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return adam(self.net)

        def on_train_start(self):
            self.reference = Reference(self.net, SCHEDULE)
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.reference.update())

        def training_step(self, _, index):
            value = loss(self.net, self.current_epoch * 100 + index)
            if not manual:
                return value
            self.manual_backward(value)
            if index % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def validation_step(self, *_):
            self.seen.append(outputs(self.net))

        test_step = predict_step = validation_step

    return Module()


class AlreadyLaunched(LightningEnvironment):
    """An environment that tells Lightning to start no processes, since the ranks are running."""

    creates_processes_externally = True


def make_trainer(folder, *callbacks, strategy="auto", package=lightning.pytorch, **options):
    """Return a quiet trainer on all ranks.

    `strategy` is a name that Lightning knows, or starts with "fsdp" for FSDP2. With "fsdp_sharded"
    the checkpoints are sharded too.
    """
    if strategy != "auto":
        os.environ.update(LOCAL_RANK=str(rank()), MASTER_PORT="1")  # the group exists already
        options["plugins"] = [AlreadyLaunched()]
    if strategy.startswith("fsdp"):
        strategy = package.strategies.ModelParallelStrategy(
            world_size(), 1, save_distributed_checkpoint=strategy == "fsdp_sharded"
        )
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return package.Trainer(
        **{**dict.fromkeys(quiet, False), "max_epochs": 1, "accelerator": "cpu", **options},
        devices=world_size(),
        strategy=strategy,
        callbacks=list(callbacks),
        default_root_dir=folder,
        use_distributed_sampler=False,
    )


def batches(count):
    return DataLoader(range(count))


def self_supervised(seed, own_average=False):
    """Return a module that also has a `teacher` network.

    With `own_average`, the module keeps the teacher up to date with an `EMA` of its own.
    """

    class Module(type(make_module(seed=seed))):
        """The module that is trained, with a teacher beside its network."""

        def __init__(self):
            super().__init__()
            self.teacher = Net(seed + 1)

        def configure_model(self):
            if self.device_mesh and not isinstance(self.net.gate.weight, DTensor):
                for each in (self.net, self.teacher):
                    shard(each, mesh=self.device_mesh["data_parallel"])
            if own_average:
                self.ema = EMA(self.net, 0.5, target=self.teacher, store_in_target=True)

        def on_train_start(self):
            super().on_train_start()
            if own_average:
                self.ema.attach(self.optimizers())

    return Module()
