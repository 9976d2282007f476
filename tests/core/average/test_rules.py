"""Drawn loads, reads and steps, beside a model of the rules of the start and the target."""

import copy
import math
import random
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_model_state_dict

from fsdp_ema import EMA, checkpoint
from fsdp_ema.schedules import Window
from models import local, shard
from ranks import on_shared_ranks

TRACKED, COPIED = ("wide", "row"), ("excluded", "buffer")  # "row" is empty on the second rank
NAMES = (*TRACKED, *COPIED, "frozen")
SETTINGS = [
    {"decay": 0.75},
    {"decay": 0.75, "update_every": 3},
    {"decay": 0.75, "start_step": 2},
    {"decay": Window(2, every=4), "start_step": 1},
]


class Rules:
    """One average and its target, on plain numbers."""

    def __init__(self, live, decay, start_step=0, update_every=1):
        self.live, self.decay, self.start, self.every = live, decay, start_step, update_every
        self.reset(0)

    def reset(self, step, kept=()):
        self.step = self.reset_step = step
        self.own = set(kept)  # the target's tensors that do not follow the model's loads
        self.target = self.live | {name: self.target[name] for name in kept}
        self.is_starting, self.frozen_changed = True, False
        self.has_begun = not isinstance(self.decay, Window) and step >= self.start

    def average(self):
        return {name: (self.target if name in self.own else self.live)[name] for name in TRACKED}

    def follow(self, names):
        self.target |= {name: self.live[name] for name in names if name not in self.own}

    def load_model(self, values, is_seen=True):
        self.live |= values
        self.frozen_changed |= "frozen" in values
        if self.is_starting and is_seen:
            self.follow(values)

    def load_target(self, values):
        self.target |= values
        self.own |= set(values)

    def saved(self):
        lagging = {name: self.target[name] for name in COPIED}
        is_live = self.own.isdisjoint(TRACKED)
        return self.average(), lagging, is_live, self.step, self.reset_step, self.has_begun

    def load_average(self, saved, along_with=()):
        """`along_with` are the target's tensors that the same `resume` has loaded."""
        average, lagging, is_live, self.step, self.reset_step, self.has_begun = saved
        is_live |= not self.has_begun and self.step > self.reset_step
        self.own -= {*TRACKED, *COPIED} - set(along_with).intersection(COPIED)
        if not is_live:
            self.load_target(average)
            self.load_target(lagging if self.every > 1 or isinstance(self.decay, Window) else {})
        self.is_starting = True
        self.follow(NAMES)

    def next_decay(self):
        """None if the step leaves the average alone."""
        n = self.step - self.start
        if isinstance(self.decay, Window):  # the mean of steps 3 and 4 of each 4
            decay = {3: 0, 0: 0.5}.get(n % 4) if n > 0 else None
            return decay if self.has_begun or decay is None else 0
        if not self.has_begun:
            return 0 if n >= 0 else None
        n = self.step - max(self.start, self.reset_step)
        return None if n % self.every else self.decay**self.every

    def step_the_optimizer(self, values):
        if self.is_starting and self.has_begun:
            self.follow(set(NAMES) - {"buffer"})  # the start is just before the optimizer's step
            self.own |= set(TRACKED)
        self.live |= values
        self.is_starting = False

    def update(self, steps=1):
        """Only a constant decay at every step is given more than one step."""
        self.step += steps
        decay = self.next_decay()
        passes_the_start = steps > 1 and not self.has_begun and self.step > self.start
        if passes_the_start and not self.own.isdisjoint(TRACKED):
            self.follow(TRACKED)
            decay = self.decay
        if decay is not None or not self.has_begun:
            self.has_begun = decay is not None
            for name in NAMES[:-1]:
                kept = decay if decay and name in TRACKED else 0
                self.target[name] = kept * self.target[name] + (1 - kept) * self.live[name]
            if self.frozen_changed:
                self.follow(["frozen"])
            self.own, self.frozen_changed = set(), False
        if self.has_begun:
            self.own |= set(TRACKED)


def make(value):
    module = nn.Module()
    for name, size in (("wide", 4), ("row", 1), ("excluded", 2), ("frozen", 2)):
        module.register_parameter(name, nn.Parameter(torch.full((size,), value), name != "frozen"))
    module.register_buffer("buffer", torch.full((2,), value))
    return shard(module)


def assert_holds(source, expected):
    for name, tensor in source.items():
        for value in local(tensor).tolist():
            assert math.isclose(value, expected[name], abs_tol=1e-4), name


class Setter(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1})
        self.model = model

    @torch.no_grad()
    def step(self, closure=None, *, to):
        for name, value in to.items():
            local(getattr(self.model, name)).fill_(value)


class Run:
    def __init__(self, seed, folder):
        self.draw, self.folder, self.saved = random.Random(seed), folder, None
        self.settings = SETTINGS[seed % len(SETTINGS)]
        self.restart()

    def restart(self):
        self.model, self.target = make(50.0), make(60.0)
        stored = self.draw.choice([None, False])
        options = {"target": self.target, "exclude": "excluded", "store_in_target": stored}
        start_from = self.draw.choice(["model", "model", "target"])
        self.ema = EMA(self.model, **options, **self.settings, start_from=start_from)
        self.rules = Rules(dict.fromkeys(NAMES, 50.0), **self.settings)
        if start_from == "target":
            self.rules.load_target(dict.fromkeys(NAMES, 60.0))

    def numbers(self, names):
        return {name: self.draw.choice([0.0, 50.0, self.draw.random()]) for name in names}

    def load_into(self, module):
        """The values, and whether the load was a bare fill."""
        how = self.draw.choice(["plain", "assign", "partial", "set", "fill", "part fill"])
        values = self.numbers(self.draw.sample(NAMES, 2) if "part" in how else NAMES)
        if "fill" in how:  # what dcp.load(module.state_dict()) does, without its files
            values |= self.numbers(["wide", "buffer"])
        state = {k: v for k, v in module.state_dict().items() if k in values}
        state = state if "fill" in how else copy.deepcopy(state)
        for name, tensor in state.items():
            if local(tensor).numel():
                local(tensor).detach().copy_(torch.tensor(values[name]))
        if how == "set":
            set_model_state_dict(module, state)
        elif "fill" not in how:
            module.load_state_dict(state, strict=False, assign=how == "assign")
        return values, "fill" in how

    def load_model(self):
        values, is_fill = self.load_into(self.model)
        self.rules.load_model(values, is_seen=not is_fill)

    def load_target(self):
        self.rules.load_target(self.load_into(self.target)[0])

    def train(self):
        optimizer, values = Setter(self.model), self.numbers(NAMES[:-1])
        handle = self.ema.attach(optimizer) if self.draw.random() < 0.5 else None
        optimizer.step(to=values)
        can_jump = not handle and (self.rules.decay, self.rules.every) == (0.75, 1)
        steps = self.draw.choice([1, 2, 9]) if can_jump else 1
        handle.remove() if handle else self.ema.update(step=self.ema.step + steps)
        self.rules.step_the_optimizer(values)
        self.rules.update(steps)

    def step_with_no_update(self):
        values = self.numbers(NAMES[:-1])
        Setter(self.model).step(to=values)
        self.rules.step_the_optimizer(values)

    def reset(self):
        self.ema.reset()
        self.rules.reset(self.rules.step)

    def read(self):
        assert_holds(self.ema.weights(), self.rules.average())
        self.ema.state_dict(), self.model.state_dict(), self.target.state_dict()
        with self.ema.apply_to_model():
            assert_holds(self.model.state_dict(), self.rules.live | self.rules.average())

    def state(self, keys):
        """The names make the target come before the average, and after it."""
        everything = {"model": self.model, "ema": self.ema, "a": self.target, "z": self.target}
        return {key: everything[key] for key in keys}

    def save(self):
        path = checkpoint.save(self.state(["model", "ema", "a", "z"]), self.folder, step=0)
        self.saved = path, dict(self.rules.live), dict(self.rules.target), self.rules.saved()

    def resume(self):
        if not self.saved:
            return self.save()
        path, live, target, average = self.saved
        if self.draw.random() < 0.5:
            self.restart()
        keys = self.draw.sample(["model", "ema", self.draw.choice("az")], self.draw.randint(1, 3))
        how = self.draw.choice(["resume", "dcp", "one by one"])
        if how == "resume":
            checkpoint.resume(self.state(keys), self.folder)
            keys.sort(key="ema".__eq__)
        elif how == "dcp":
            dcp.load(self.state(keys), checkpoint_id=path)
            keys.sort(key=lambda key: key in "az")
        for key in keys:
            if how == "one by one":
                dcp.load(self.state([key]), checkpoint_id=path)
            if key == "ema":
                has_target = how == "resume" and not set(keys).isdisjoint("az")
                self.rules.load_average(average, NAMES if has_target else ())
            else:
                self.rules.load_model(live) if key == "model" else self.rules.load_target(target)

    def go(self):
        calls = ["train"] * 3 + ["load_model", "load_target", "resume", "save", "read", "reset"]
        calls += ["step_with_no_update"] * 2
        done = []
        for _ in range(14):
            done.append(self.draw.choice(calls))
            try:
                getattr(self, done[-1])()
                assert_holds(dict(self.model.named_parameters()), self.rules.live)
                tensors = dict(self.target.named_parameters(), buffer=self.target.buffer)
                assert_holds(tensors, self.rules.target)
            except AssertionError as error:
                pytest.fail(f"{self.folder.name}, {self.settings}: after {done}: {error}")


@on_shared_ranks(0, 2)
def test_drawn_loads_reads_and_steps(tmp_path):
    warnings.simplefilter("ignore")
    for seed in range(24 if torch.distributed.is_initialized() else 160):
        Run(seed, tmp_path / str(seed)).go()
