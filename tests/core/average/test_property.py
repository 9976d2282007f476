"""Drawn sequences of calls, beside a small model of the step rule that shares no code with it."""

import copy
import math
import shutil
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from accelerator import on_an_accelerator
from fsdp_ema import EMA, checkpoint
from fsdp_ema._core.hooks import global_hook
from fsdp_ema.posthoc import PostHocEMA, fitting
from fsdp_ema.posthoc.snapshot import Profile
from fsdp_ema.schedules import Power
from reference import assert_close, assert_same, read_export
from spies import no_automatic_collection

NAMES = "0", "1", "2"
KEPT, WANTED = Power(0.1), Power(0.2)
values = st.integers(-9, 9)


def schedule(n):
    return n / (n + 2)


class Rule:
    """One average on plain numbers. `live` and `frozen` are the model's, and shared."""

    def __init__(self, live, frozen, schedule, start=0, every=1, has_target=False):
        self.live, self.frozen, self.has_target = live, frozen, has_target
        self.schedule, self.start, self.every = schedule, start, every
        self.shadow = {}
        self.reset(0)

    def mix(self, decay):
        for name in set(NAMES) - self.frozen:
            self.shadow.setdefault(name, self.live[name])
        self.shadow = {k: decay * v + (1 - decay) * self.live[k] for k, v in self.shadow.items()}

    def before_optimizer_step(self):
        if self.is_starting and self.step >= self.origin:
            self.shadow |= {name: self.live[name] for name in self.following}
            if self.is_new:
                self.join()
            if self.has_target:
                self.following = set()
        if self.has_target:
            self.is_starting = False

    def join(self):
        joining = set(NAMES) - self.frozen - self.shadow.keys()
        self.shadow |= {name: self.live[name] for name in joining}
        self.following |= joining

    def update(self, step, decay=None):
        passed = [n for n in range(self.step + 1 - self.origin, step + 1 - self.origin) if n >= 0]
        due = [n for n in passed if n % self.every == 0]
        passes_the_start = 0 in due and step > self.origin
        if passes_the_start and self.shadow.keys() - self.following:  # given weights outlast it
            self.shadow |= {name: self.live[name] for name in self.following}
            due.remove(0)
            self.updates -= bool(due)  # like the copy that it replaces, it is not counted
        if 0 in due:
            self.mix(0)
        elif due:
            product = math.prod(self.schedule(due[-1] - back) for back in range(self.every))
            self.mix(product if decay is None else decay)
            self.updates += 1
        if step > self.step:
            self.is_starting = False
            self.following = set(self.shadow) if step < self.origin else set()
        self.step = step

    def reset(self, step):
        self.mix(0)
        self.step, self.origin, self.updates = step, max(self.start, step), 0
        self.is_starting, self.is_new, self.following = True, True, set(self.shadow)

    def average(self):
        return self.live | {k: v for k, v in self.shadow.items() if k not in self.following}

    def saved(self):
        shadow = {name: self.average()[name] for name in self.shadow}
        joining = set(NAMES) - self.frozen - shadow.keys()
        is_live = self.following == shadow.keys()
        return shadow, self.step, self.origin, self.updates, joining, is_live

    def load(self, saved):
        shadow, self.step, self.origin, self.updates, joining, is_live = saved
        tracked = (self.shadow.keys() - joining) | shadow.keys()
        self.is_starting, self.following = True, tracked if is_live else tracked - shadow.keys()
        self.shadow = shadow | {name: self.live[name] for name in self.following}
        self.is_new = is_live


def tensors(numbers):
    return {name: torch.full((2,), float(value)) for name, value in numbers.items()}


def numbers(value):
    return {name: float(value + int(name)) for name in NAMES}


class Setter(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1})
        self.model = model

    @torch.no_grad()
    def step(self, closure=None, *, to):
        for name, value in to.items():
            self.model[int(name)].fill_(value)


class Machine(RuleBasedStateMachine):
    """The first average has drawn settings and a target. The second and a post-hoc one are beside
    it on the same model."""

    kind = "cpu"

    @initialize(start=st.integers(0, 3), every=st.integers(1, 3), full=st.booleans())
    def begin(self, start, every, full):
        self.folder, self.saved = Path(tempfile.mkdtemp()), None
        self.options = {"start_step": start, "update_every": every}
        self.options["mode"] = "full" if full else "local_shard"
        self.build()

    def build(self):
        self.model, self.target = (
            nn.ParameterList(torch.full((2,), value) for _ in NAMES).to(self.kind)
            for value in (0.0, 77.0)
        )
        self.model[2].requires_grad_(False)
        self.live, self.frozen = dict.fromkeys(NAMES, 0.0), {"2"}
        self.optimizer, self.handles = Setter(self.model), []
        self.ema = EMA(self.model, schedule, target=self.target, **self.options)
        self.second = EMA(self.model, 0.75, "cpu")
        self.posthoc = PostHocEMA(
            self.model, self.folder / "snapshots", snapshot_every=2, sigma_rels=[0.1], device="cpu"
        )
        self.emas = self.ema, self.second, self.posthoc.emas[0.1]
        start, every = self.options["start_step"], self.options["update_every"]
        self.rules = [
            Rule(self.live, self.frozen, schedule, start, every, has_target=True),
            Rule(self.live, self.frozen, lambda n: 0.75),
            Rule(self.live, self.frozen, KEPT),
        ]
        self.snapshots = {}  # by step: the origin, and the whole averaged model
        self.in_target, self.lagging = dict(self.live), set()
        self.state = {"model": self.model, "ema": self.ema, "more": {"second": self.second}}
        self.state["posthoc"] = self.posthoc

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @rule(overlap=st.booleans())
    def attach_or_detach(self, overlap):
        for handle in self.handles:
            handle.remove()
        attaching = [] if self.handles else [self.ema, self.second, self.posthoc]
        self.handles = [each.attach(self.optimizer, overlap=overlap) for each in attaching]

    def step_the_optimizer(self, value):
        first = self.rules[0]
        if first.is_starting and first.step >= first.origin:
            self.in_target |= {name: first.average()[name] for name in self.target_follows}
        for each in self.rules:
            each.before_optimizer_step()
        self.optimizer.step(to=numbers(value))
        self.live.update(numbers(value))

    @property
    def target_follows(self):
        """The names for which the target takes the model's loads."""
        first = self.rules[0]
        return set(NAMES) - self.lagging if first.is_starting else set()

    @precondition(lambda self: not self.handles)
    @rule(steps=st.lists(values, min_size=1, max_size=3))
    def step_with_no_update(self, steps):
        for value in steps:
            self.step_the_optimizer(value)

    @rule(in_a_cycle=st.booleans())
    def attach_an_average_and_drop_it(self, in_a_cycle):
        optimizer = Setter(self.model)
        EMA(self.model, include="*").attach(optimizer)
        optimizer.cycle = optimizer if in_a_cycle else None

    @rule(value=values, jump=st.sampled_from([None, None, None, 0, 2, 5]),
          decay=st.sampled_from([None, None, None, 0, 0.25, 1]))  # fmt: skip
    def train(self, value, jump, decay):
        first, *others = self.rules
        if self.handles:
            jump = decay = None
        self.step_the_optimizer(value)
        step, updates, waited = (
            first.step + (1 if jump is None else jump),
            first.updates,
            first.step < first.origin,
        )
        if not self.handles:
            self.ema.update(step=None if jump is None else step, decay=decay)
            self.second.update(), self.posthoc.update()
        counts = step > first.step
        first.update(step, decay)
        if counts and (waited or first.updates > updates):
            self.in_target = first.average()
        for each in others:
            each.update(each.step + 1)
        if others[1].step % 2 == 0:
            self.snapshots[others[1].step] = others[1].origin, others[1].average()

    @rule(first=values, second=values)
    def train_twice(self, first, second):
        self.train(first, None, None), self.train(second, None, None)

    @precondition(lambda self: self.rules[0].step and not self.handles)
    @rule()
    def go_back(self):
        with pytest.raises(ValueError, match="behind"):
            self.ema.update(step=self.rules[0].step - 1)

    @rule(order=st.permutations([0, 1, 2]), fail=st.booleans())
    def swap(self, order, fail):
        outer, inner, _ = order
        with pytest.raises(KeyError) if fail else nullcontext(), self.emas[outer].apply_to_model():
            with self.emas[inner].apply_to_model():
                assert_close(self.model, tensors(self.rules[inner].average()))
            assert_close(self.model, tensors(self.rules[outer].average()))
            if fail:
                raise KeyError

    @rule(which=st.sampled_from([0, 1, 2]), step=st.none() | st.integers(0, 6))
    def reset(self, which, step):
        self.emas[which].reset(step)
        self.rules[which].reset(self.rules[which].step if step is None else step)
        if which == 0:
            self.in_target, self.lagging = dict(self.live), set()
        if which == 2:
            self.snapshots = {at: s for at, s in self.snapshots.items() if at <= self.rules[2].step}

    @rule(value=values)
    def load_weights_into_the_model(self, value):
        for handle in self.handles:  # with overlap, only the optimizer may write the weights
            handle.remove()
        self.handles = []
        self.model.load_state_dict(tensors(numbers(value)))
        self.live.update(numbers(value))
        for each in self.rules:
            each.shadow |= {name: self.live[name] for name in each.following}
        self.in_target |= {name: self.rules[0].average()[name] for name in self.target_follows}

    @rule(name=st.sampled_from(NAMES))
    def freeze_or_unfreeze(self, name):
        self.frozen ^= {name}
        self.model[int(name)].requires_grad_(name not in self.frozen)

    @rule()
    def save(self):
        checkpoint.save(self.state, self.folder, step=self.ema.step, keep=1)
        rules = [each.saved() for each in self.rules]
        untracked = set(NAMES) - self.frozen - self.rules[0].shadow.keys()
        stores_them = self.options["update_every"] > 1 and not rules[0][-1]
        lagging = {name: self.in_target[name] for name in untracked if stores_them}
        self.saved = copy.deepcopy((self.live, rules, self.snapshots, lagging))

    @precondition(lambda self: self.saved)
    @rule(restart=st.booleans())
    def load(self, restart):
        if restart:
            self.build()
        live, rules, self.snapshots, lagging = copy.deepcopy(self.saved)
        assert checkpoint.resume(self.state, self.folder, missing_ema="reset") == rules[0][1]
        self.live.update(live)
        for each, saved in zip(self.rules, rules, strict=True):
            each.load(saved)
        self.lagging = lagging.keys() - self.frozen
        self.in_target = self.rules[0].average() | {name: lagging[name] for name in self.lagging}

    @rule()
    def export(self):
        exported = read_export(self.ema.export(self.folder / "ema.safetensors"))
        assert_close(exported, tensors(self.rules[0].average()))

    @precondition(lambda self: self.rules[2].step > self.rules[2].origin)
    @rule()
    def synthesize(self):
        now = self.rules[2]
        points = {
            at: values for at, (origin, values) in self.snapshots.items() if origin == now.origin
        }
        points[now.step] = now.average()
        stored = [Profile(at - now.origin, KEPT.gamma) for at in points]
        shares, _ = fitting._fit_profiles(stored, Profile(now.step - now.origin, WANTED.gamma))
        made = self.posthoc.synthesize(0.2).weights()
        expected = {
            name: sum(
                share * point[name] for share, point in zip(shares, points.values(), strict=True)
            )
            for name in now.shadow
        }
        assert_close({name: made[name] for name in expected}, tensors(expected), 1e-4)

    @invariant()
    def the_model_and_the_target_agree(self):
        assert_same(self.model, tensors(self.live))
        assert_close(self.target, tensors(self.in_target))

    @rule()
    def the_averages_agree(self):
        """A rule, so that other calls also meet an update that is still under way."""
        for ema, expected in zip(self.emas, self.rules, strict=True):
            assert (ema.step, ema.num_updates) == (expected.step, expected.updates)
            average = {name: expected.average()[name] for name in expected.shadow}
            assert_close(ema.weights(), tensors(average))


class AlwaysReading(Machine):
    @invariant()
    def the_averages_always_agree(self):
        self.the_averages_agree()


def run_machine(machine, examples):
    warnings.simplefilter("ignore")
    options = {"derandomize": True, "database": None, "deadline": None}
    options["suppress_health_check"] = list(HealthCheck)
    options["phases"] = [Phase.generate]  # shrinking a failure takes minutes
    drawn = settings(max_examples=examples, stateful_step_count=30, **options)
    # Dropped averages stay uncollected, and one that still counted would soon stop the optimizer.
    with no_automatic_collection(), patch.object(global_hook, "MOST_STEPS_UNAVERAGED", 3):
        run_state_machine_as_test(machine, settings=drawn)


def test_drawn_calls():
    run_machine(AlwaysReading, examples=60)


@on_an_accelerator
def test_drawn_calls_with_offloaded_averages(kind):
    Machine.kind = kind
    run_machine(Machine, examples=15)
