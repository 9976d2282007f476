"""Seeded random sequences of what users do with a trainer, against a small model of the rule."""

import os
import random
from dataclasses import dataclass, field, replace

import lightning.pytorch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import TrainerCallback

from fsdp_ema.integrations.lightning import EMACallback
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import as_launched, llama
from lightning_runs import batches, make_module, make_trainer, self_supervised
from models import drift, local, whole
from ranks import barrier, rank, run
from reference import assert_close, assert_same, pick
from transformers_runs import DATA, arguments, partly_trained

DECAY = 0.5
ACTIONS = (
    *("fit", "fit", "fit_and_fail", "resume", "restore", "evaluate", "evaluate_another"),
    *("evaluate_checkpoint", "save_model", "save_checkpoint", "load_by_hand", "nudge_one_rank"),
)


class Interrupted(Exception):
    pass


@dataclass
class Expected:
    """The rule. Each field is a whole state dict."""

    model: dict
    average: dict | None = None
    waiting: dict | None = None
    is_changed: bool = False
    is_stopped: bool = False

    def start_of_training(self):
        return self.model if self.waiting is None or self.is_changed else self.waiting

    def final(self):
        return self.model | self.average if self.is_stopped else self.model


@dataclass
class Trace:
    """The model's state at the start of one training, and after each of its steps."""

    fails: bool
    start: dict | None = None
    after_steps: list = field(default_factory=list)

    def note_step(self, model):
        self.after_steps.append(whole(model))
        if self.fails and len(self.after_steps) == 2:
            raise Interrupted


class User:
    """Does each action through a `driver`, and checks the outcome against `Expected`."""

    def __init__(self, driver, seed):
        self.driver, self.random, self.saved = driver, random.Random(seed), []
        self.now = Expected(whole(driver.model))

    def fit(self, fails=False, path=None):
        self.driver.fit(trace := Trace(fails), path)
        assert_same(trace.start, self.now.start_of_training())
        names = self.driver.average().keys()
        average = self.now.average or pick(trace.start, names)
        for live in trace.after_steps:
            average = {k: v.double().lerp(live[k].double(), 1 - DECAY) for k, v in average.items()}
        assert_close(self.driver.average(), average)
        average = whole(self.driver.average())
        rounded = {name: value.to(live[name].dtype) for name, value in average.items()}
        if fails:
            self.now = Expected(live, average, is_stopped=True)
        else:
            self.now = Expected(live | rounded, average, waiting=live)

    def fit_and_fail(self):
        self.fit(fails=True)

    def resume(self):
        path, self.now = self.pick_checkpoint()
        self.fit(path=path)

    def pick_checkpoint(self):
        if not self.saved:
            self.save_checkpoint()
        path, then = self.random.choice(self.saved)
        return path, replace(then)

    def restore(self):
        self.driver.restore_live_weights()
        self.now = Expected(self.now.waiting or self.now.model, self.now.average)

    def evaluate(self):
        assert_same(self.driver.evaluate(), self.final())

    def final(self):
        return {name: value.to(self.now.model[name]) for name, value in self.now.final().items()}

    def evaluate_another(self):
        self.driver.evaluate_another()

    def evaluate_checkpoint(self):
        path, then = self.pick_checkpoint()
        if seen := self.driver.evaluate_checkpoint(path):
            self.now = then
            assert_same(seen, self.now.model)

    def save_model(self):
        self.driver.check_saved_model(self.final())

    def save_checkpoint(self):
        then = Expected(self.final(), self.now.average, waiting=self.now.start_of_training())
        self.saved.append((self.driver.save_checkpoint(len(self.saved)), then))

    def load_by_hand(self):
        whole(self.driver.model)  # which reshards it
        drift(self.driver.model, self.random.randrange(1000))
        self.now = replace(self.now, model=whole(self.driver.model), is_changed=True)

    def nudge_one_rank(self):
        whole(self.driver.model)
        parameter = next(each for each in self.driver.model.parameters() if each.requires_grad)
        if rank() == 0 or local(parameter) is parameter:  # replicas have to stay equal
            local(parameter).data[0] += 1
        self.now = replace(self.now, model=whole(self.driver.model), is_changed=True)

    def act(self):
        """Fit, and then do each action once, in a random order."""
        done = []
        for action in ("fit", *self.random.sample(ACTIONS, len(ACTIONS)), "fit"):
            done.append(action)
            try:
                getattr(self, action)()
                assert_same(self.driver.model, self.now.model)
                assert_same(self.driver.average(), self.now.average)
            except AssertionError as error:
                raise AssertionError(f"After {done}: {error}") from error


class InLightning:
    def __init__(self, folder, strategy, variant):
        self.folder, self.strategy = folder, strategy
        self.module = self_supervised(0) if variant == "teacher" else make_module()
        self.module.on_train_start = lambda: None
        self.module.test_step = lambda *_: setattr(self, "seen", whole(self.model))
        self.model = self.module.net
        self.model.embed.requires_grad_(variant != "frozen")
        self.model.to(torch.bfloat16 if variant == "bfloat16" else torch.float32)
        self.callback = EMACallback(DECAY, target="teacher" if variant == "teacher" else None)
        self.restore_live_weights = self.callback.restore_live_weights

    def average(self):
        weights = {k.removeprefix("net."): v for k, v in self.callback.ema.weights().items()}
        if hasattr(self.module, "teacher"):
            assert_same(pick(whole(self.module.teacher), weights), weights)
        return weights

    def fit(self, trace, path):
        class Record(lightning.pytorch.Callback):
            def on_train_start(self, trainer, module):
                trace.start = whole(module.net)

            def on_train_batch_end(self, trainer, module, *_):
                trace.note_step(module.net)
                trainer.should_stop = len(trace.after_steps) == 2  # as EarlyStopping does

        options = {"strategy": self.strategy, "max_epochs": 1000}
        self.trainer = make_trainer(self.folder, self.callback, Record(), **options)
        try:
            self.trainer.fit(self.module, batches(2), batches(1), ckpt_path=path)
        except Interrupted:
            assert trace.fails
            self.module.zero_grad()  # or torch could not load the next optimizer's state

    def another_trainer(self):
        return make_trainer(self.folder, self.callback, strategy=self.strategy)

    def evaluate(self):
        return self.evaluate_checkpoint(None)

    def evaluate_checkpoint(self, path):
        self.another_trainer().test(self.module, batches(1), ckpt_path=path, verbose=False)
        return self.seen

    def evaluate_another(self):
        other = make_module(seed=3)
        before = whole(other)
        self.another_trainer().test(other, batches(1), verbose=False)
        assert_same(other, before)

    def check_saved_model(self, expected):
        self.trainer.save_checkpoint(path := self.folder / "weights.ckpt", weights_only=True)
        if self.strategy == "fsdp_sharded":
            stored = {"state_dict": {k: torch.empty_like(v) for k, v in whole(self.module).items()}}
            dcp.load(stored, checkpoint_id=path, no_dist=True)
        else:
            stored = torch.load(path)
        assert_same({name: stored["state_dict"][f"net.{name}"] for name in expected}, expected)
        barrier()

    def save_checkpoint(self, number):
        self.trainer.save_checkpoint(path := self.folder / f"{number}.ckpt")
        return path


class InTransformers:
    def __init__(self, folder, fsdp, variant):
        if torch.distributed.is_initialized():
            as_launched(fsdp)
        self.folder, self.variant, self.trace = folder, variant, None
        self.model = partly_trained(variant) if variant in ("lora", "frozen") else llama()
        self.model.to(torch.bfloat16 if variant == "bfloat16" else torch.float32)
        self.teacher = llama(seed=1) if variant == "teacher" else None
        driver = self

        class Record(TrainerCallback):
            def on_train_begin(self, *_, model, **__):
                driver.trace.start = whole(model)

            def on_step_end(self, args, state, control, model, **_):
                driver.trace.note_step(model)
                control.should_training_stop = len(driver.trace.after_steps) == 2

            def on_prediction_step(self, *_, model, **__):
                driver.seen = whole(model)

        options = {"save_strategy": "no", "num_train_epochs": 100, "label_names": ["labels"]}
        self.trainer = EMATrainer(
            self.model,
            arguments(folder, fsdp, **options),
            train_dataset=DATA[:8],
            callbacks=[Record()],
            ema={"decay": DECAY, "target": self.teacher},
        )
        self.restore_live_weights = self.trainer.restore_live_weights

    def average(self):
        if self.teacher:
            assert_same(self.teacher, self.trainer.ema.weights())
        return self.trainer.ema.weights()

    def fit(self, trace, path):
        self.trace = trace
        try:
            self.trainer.train(resume_from_checkpoint=path)
        except Interrupted:
            assert trace.fails

    def evaluate(self):
        self.trainer.evaluate(DATA[:2])
        return self.seen

    def evaluate_another(self):
        """This trainer has no call for that."""

    def evaluate_checkpoint(self, path):
        """Nor for this."""

    def check_saved_model(self, expected):
        self.trainer.save_model(self.folder / "saved")
        barrier()
        if self.variant == "lora":
            expected = get_peft_model_state_dict(self.model, expected, save_embedding_layers=False)
        else:
            del expected["lm_head.weight"]  # which is tied
        stored = load_file(*(self.folder / "saved").glob("*.safetensors"))
        assert_same(pick(stored, expected), expected)
        barrier()

    def save_checkpoint(self, number):
        self.trainer.args.output_dir = str(self.folder / str(number))
        self.trainer._save_checkpoint(self.trainer.model, trial=None)
        barrier()
        return str(self.folder / f"{number}/checkpoint-{self.trainer.state.global_step}")


def act(kind, folder, setup, variant, seed):
    User(kind(folder, setup, variant), f"{setup} {variant} {seed}").act()


SEEDS = range(int(os.environ.get("SEQUENCE_SEEDS", 1)))  # more of them make a longer search


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("strategy", "variant"),
    [
        *(("auto", variant) for variant in ("plain", "frozen", "bfloat16", "teacher")),
        *(("ddp", "plain"), ("fsdp_one_file", "frozen")),
        *(("fsdp_sharded", "bfloat16"), ("fsdp_sharded", "teacher")),
    ],
)
def test_lightning(strategy, variant, seed, tmp_path):
    run(0 if strategy == "auto" else 2, act, InLightning, tmp_path, strategy, variant, seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("world", "fsdp", "variant"),
    [
        *((0, None, variant) for variant in ("plain", "lora", "bfloat16", "teacher")),
        *((2, None, "frozen"), (2, "FULL_STATE_DICT", "lora"), (2, "SHARDED_STATE_DICT", "plain")),
    ],
)
def test_transformers(world, fsdp, variant, seed, tmp_path):
    run(world, act, InTransformers, tmp_path, fsdp, variant, seed)
