"""Drawn sequences of calls, beside a small model of the step rule that shares no code with it."""

import copy
import math
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from fsdp_ema import EMA, checkpoint
from reference import assert_close, assert_same, read_export

NAMES = "0", "1", "2"


def schedule(n):
    return n / (n + 2)


class Rule:
    """The step rule on plain numbers."""

    def __init__(self, start, every):
        self.start, self.every = start, every
        self.live, self.frozen = dict.fromkeys(NAMES, 0.0), {"2"}
        self.shadow = {"0": 0.0, "1": 0.0}
        self.step = self.updates = 0
        self.origin, self.begun = start, False

    def mix(self, decay):
        for name in set(NAMES) - self.frozen:
            self.shadow.setdefault(name, self.live[name])
        self.shadow = {k: decay * v + (1 - decay) * self.live[k] for k, v in self.shadow.items()}

    def update(self, step, decay):
        passed = [n for n in range(self.step + 1 - self.origin, step + 1 - self.origin) if n >= 0]
        due = [n for n in passed if n % self.every == 0]
        if 0 in due:
            self.mix(0)
        elif due:
            product = math.prod(schedule(due[-1] - back) for back in range(self.every))
            self.mix(product if decay is None else decay)
            self.updates += 1
        self.begun |= step > self.step
        self.step = step

    def reset(self, step):
        self.mix(0)
        self.step, self.origin, self.updates, self.begun = step, max(self.start, step), 0, True

    def average(self):
        return self.live | (self.shadow if self.begun and self.step >= self.origin else {})


def tensors(numbers):
    return {name: torch.full((2,), value) for name, value in numbers.items()}


class Machine(RuleBasedStateMachine):
    @initialize(start=st.integers(0, 3), every=st.integers(1, 3), mode=st.booleans())
    def begin(self, start, every, mode):
        self.folder, self.saved = Path(tempfile.mkdtemp()), None
        self.options = {"start_step": start, "update_every": every}
        self.options["mode"] = "full" if mode else "local_shard"
        self.rule = Rule(start, every)
        self.build()

    def build(self):
        self.model = nn.ParameterList(torch.zeros(2) for _ in NAMES)
        self.model[2].requires_grad_(False)
        self.ema = EMA(self.model, schedule, **self.options)
        self.state = {"model": checkpoint.ModelState(self.model), "ema": self.ema}

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @rule(value=st.integers(-9, 9), jump=st.sampled_from([None, None, None, 0, 2, 5]),
          decay=st.sampled_from([None, None, None, 0, 0.25, 1]))  # fmt: skip
    def train_and_update(self, value, jump, decay):
        for name in NAMES:
            self.rule.live[name] = float(value + int(name))
            self.model[int(name)].data.fill_(value + int(name))
        step = self.rule.step + (1 if jump is None else jump)
        self.ema.update(step=None if jump is None else step, decay=decay)
        self.rule.update(step, decay)

    @precondition(lambda self: self.rule.step)
    @rule()
    def go_back(self):
        with pytest.raises(ValueError, match="behind"):
            self.ema.update(step=self.rule.step - 1)

    @rule(fail=st.booleans())
    def swap(self, fail):
        with pytest.raises(KeyError) if fail else nullcontext(), self.ema.apply_to_model():
            assert_close(self.model, tensors(self.rule.average()))
            if fail:
                raise KeyError

    @rule(step=st.none() | st.integers(0, 6))
    def reset(self, step):
        self.ema.reset(step)
        self.rule.reset(self.rule.step if step is None else step)

    @rule(name=st.sampled_from(NAMES))
    def freeze_or_unfreeze(self, name):
        self.rule.frozen ^= {name}
        self.model[int(name)].requires_grad_(name not in self.rule.frozen)

    @rule()
    def save(self):
        checkpoint.save(self.state, self.folder, step=self.ema.step, keep=1)
        self.saved = copy.deepcopy(self.rule)
        self.saved.shadow = {name: self.rule.average()[name] for name in self.rule.shadow}

    @precondition(lambda self: self.saved)
    @rule(restart=st.booleans())
    def load(self, restart):
        if restart:
            self.build()
        before = Rule(0, 1) if restart else self.rule
        path = checkpoint.latest(self.folder)
        assert checkpoint.load(self.state, path, missing_ema="reset") == self.saved.step
        self.rule = copy.deepcopy(self.saved)
        self.rule.frozen, self.rule.begun = before.frozen, True
        self.rule.shadow = {name: self.rule.live[name] for name in before.shadow} | self.rule.shadow

    @rule()
    def export(self):
        exported = read_export(self.ema.export(self.folder / "ema.safetensors"))
        assert_close(exported, tensors(self.rule.average()))

    @invariant()
    def agrees(self):
        assert (self.ema.step, self.ema.num_updates) == (self.rule.step, self.rule.updates)
        assert_same(self.model, tensors(self.rule.live))
        average = {name: self.rule.average()[name] for name in self.rule.shadow}
        assert_close(self.ema.weights(), tensors(average))


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=60,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
