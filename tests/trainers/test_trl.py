"""The manual's recipes in the real trainers of TRL, on DTensor parameters."""

import os

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from fsdp_ema import schedules
from fsdp_ema.integrations.transformers import EMATrainerMixin
from huggingface import TOKENS, as_launched, llama
from manual import examples, run_example, run_script
from models import whole
from ranks import barrier, on_ranks, rank
from reference import Reference, assert_close, assert_same

DEFAULT = schedules.Rational(0.9999)
TEXTS = [" ".join(map(str, row.tolist())) for row in TOKENS]
PAIRS = [{"prompt": "1 2", "chosen": f" {text}", "rejected": " 3 3"} for text in TEXTS]


def tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(11)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="10", pad_token="0")


class Follow(TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.reference = Reference(model, DEFAULT)

    def on_step_end(self, *_, **__):
        self.reference.update()


@pytest.mark.parametrize("method", ["SFT", "DPO"])
@on_ranks(2)
def test_train_evaluate_resume_and_export(method, tmp_path):
    as_launched(fsdp=True)
    os.chdir(tmp_path)
    if rank() == 0:
        llama().save_pretrained("base")
    barrier()
    data = Dataset.from_list(PAIRS if method == "DPO" else [{"text": text} for text in TEXTS])

    def given(folder):
        args = getattr(trl, f"{method}Config")(
            folder,
            **{"use_cpu": True, "bf16": False, "fsdp": True, "disable_tqdm": True},
            **{"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "report_to": "none"},
            **{"per_device_train_batch_size": 2, "gradient_checkpointing": False},
        )
        model = AutoModelForCausalLM.from_pretrained("base")
        return {"model": model, "args": args, "train": data, "tokenizer": tokenizer()}

    follow, train = Follow(), getattr(trl, f"{method}Trainer").train
    getattr(trl, f"{method}Trainer").train = lambda self, **options: (
        self.add_callback(follow),
        train(self, **options),
    )
    first = given("run")
    if method == "DPO":
        trainer = run_example("docs/trl.md", "DPO and GRPO", **first)["trainer"]
    else:
        first["train_dataset"] = first.pop("train")
        first["processing_class"] = first.pop("tokenizer")
        trainer = make_trainer(method, first)
        trainer.train()
        trainer.save_model("final")
    barrier()
    average = follow.reference.average
    assert isinstance(trainer.model.lm_head.weight, DTensor) and trainer.ema.num_updates == 4
    assert_close(trainer.ema.weights(), average)
    assert_close(AutoModelForCausalLM.from_pretrained("final"), average)

    averaged = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    assert_close(trainer.model, average)
    trainer.restore_live_weights()
    live = whole(trainer.model)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] != pytest.approx(averaged, abs=1e-4)
    trainer.ema.copy_to(trainer.model)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(averaged, abs=1e-6)

    second = given("resumed")
    data_options = {"train_dataset": data, "processing_class": second["tokenizer"]}
    resumed = type(trainer)(second["model"], args=second["args"], **data_options)
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    resumed.restore_live_weights()
    assert_same(resumed.model, live)
    assert_same(resumed.ema.weights(), trainer.ema.weights())
    assert not torch.equal(live["lm_head.weight"], average["lm_head.weight"].float())


@on_ranks(0)
def test_the_manuals_whole_script(tmp_path):
    os.chdir(tmp_path)
    (script,) = examples("docs/trl.md", "TRL")
    _, reference = run_script(script, lambda names: names["trainer"].model, DEFAULT)
    assert_close(AutoModelForCausalLM.from_pretrained("runs/sft/final"), reference.average)


def reward(completions, **_):
    return [float(text.count("3") + len(text) % 3) for text in completions]


def given_to(method, folder, lora=False, **options):
    """What the manual's recipe needs. The reference moves at steps 2 and 4."""
    options = {"use_cpu": True, "bf16": False, "fsdp": True, "disable_tqdm": True, **options}
    options |= {"max_steps": 5, "save_steps": 3, "learning_rate": 0.05, "report_to": "none"}
    options |= {"per_device_train_batch_size": 2, "gradient_checkpointing": False, "beta": 0.1}
    given = {"processing_class": tokenizer(), "train_dataset": Dataset.from_list(PAIRS)}
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4, "logging_steps": 1}
        options["generation_kwargs"] = {"min_new_tokens": 4}
        given |= {
            "reward_funcs": reward,
            "train_dataset": Dataset.from_list([{"prompt": "1 2"}] * 24),
        }
    if lora:
        given["peft_config"] = LoraConfig(
            target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    torch.manual_seed(0)
    return {"model": "base", "args": getattr(trl, f"{method}Config")(folder, **options), **given}


def make_trainer(method, given, **averages):
    kind = type("Trainer", (EMATrainerMixin, getattr(trl, f"{method}Trainer")), {})
    return kind(**given, **averages)


def launch(tmp_path):
    as_launched(fsdp=True)
    os.chdir(tmp_path)
    if rank() == 0:
        llama().save_pretrained("base")
        llama(seed=1).save_pretrained("other")
    barrier()


EVERY_SECOND = {"decay": 0.4 ** (1 / 2), "update_every": 2}


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@on_ranks(2)
def test_the_reference_is_that_of_sync_ref_model_and_resumes(method, tmp_path):
    launch(tmp_path)

    def given(folder, **options):
        found = given_to(method, folder, **options)
        if method == "DPO":  # the reference need not start as the policy
            found["ref_model"] = AutoModelForCausalLM.from_pretrained("other")
        return found

    synced = given("theirs", sync_ref_model=True, ref_model_mixup_alpha=0.6, ref_model_sync_steps=2)
    theirs = make_trainer(method, synced, ema=None)
    theirs.train()
    ours = make_trainer(method, given("ours"), ema={"decay": 0.9}, reference_ema=EVERY_SECOND)
    ours.train()
    ours.restore_live_weights()
    assert isinstance(whole_reference := ours.reference_ema.weights()["lm_head.weight"], DTensor)
    assert_close(ours.ref_model, theirs.ref_model, 1e-4)
    assert_close(ours.model, theirs.model, 1e-3)
    assert not torch.equal(whole_reference.full_tensor(), llama().lm_head.weight)

    resumed = make_trainer(method, given("again"), ema={"decay": 0.9}, reference_ema=EVERY_SECOND)
    resumed.train(resume_from_checkpoint="ours/checkpoint-3")
    assert_same(resumed.ref_model, ours.ref_model)
    assert_same(resumed.ema.weights(), ours.ema.weights())


class FollowAdapter(TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.reference = Reference(model, 0.4, lambda _: adapter(model, "default"))

    def on_step_end(self, args, state, *_, **__):
        if state.global_step % 2 == 0:
            self.reference.update()


def adapter(model, name):
    state = whole(model).items()
    return {key.replace(f".{name}.", "."): value for key, value in state if f".{name}." in key}


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@on_ranks(2)
def test_under_lora_the_reference_adapter_follows_the_policy_and_resumes(method, tmp_path):
    launch(tmp_path)
    averages = {"ema": {"decay": 0.9}, "reference_ema": EVERY_SECOND}
    trainer = make_trainer(method, given_to(method, "run", lora=True), **averages)
    trainer.add_callback(follow := FollowAdapter())
    trainer.train()
    reference = adapter(trainer.model, "ref")
    assert_close(reference, follow.reference.average)
    assert all(value.any() for value in reference.values())
    for average in (trainer.ema, trainer.reference_ema):
        assert [isinstance(each, DTensor) for each in average.weights().values()] == [True] * 4

    resumed = make_trainer(method, given_to(method, "again", lora=True), **averages)
    resumed.train(resume_from_checkpoint="run/checkpoint-3")
    assert_same(resumed.model, trainer.model)


@on_ranks(2)
def test_the_manuals_reference_policy_and_what_it_refuses(tmp_path):
    launch(tmp_path)
    given = given_to("DPO", "run")
    names = {"train": given["train_dataset"], "tokenizer": tokenizer(), "model": "base"}
    trainer = run_example(
        "docs/trl.md", "A reference that follows the policy", args=given["args"], **names
    )["trainer"]
    assert (trainer.reference_ema.step, trainer.ema) == (5, None)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] != pytest.approx(0.69315, abs=1e-4)
    with pytest.raises(ValueError, match="sync_ref_model=True"):
        make_trainer("DPO", given_to("DPO", "no", sync_ref_model=True), reference_ema=True)

    reference = AutoModelForCausalLM.from_pretrained("base")
    trainer = make_trainer(
        "DPO",
        given_to("DPO", "old") | {"ref_model": reference},
        ema={"decay": 0.5, "target": reference},
    )
    with pytest.warns(UserWarning, match="compare the reference with itself"):
        trainer.train()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] != pytest.approx(0.69315, abs=1e-4)


class StandInForVllm:
    """Notes which weights each generation would come from. TRL itself decides when to send them."""

    def __init__(self, trainer):
        self.trainer, self.weights, self.generations = trainer, None, []

    def sync_weights(self):
        self.weights = whole(self.trainer.model)

    def generate(self, prompts, **_):
        self.generations.append((self.weights, whole(self.trainer.model)))
        completions = [[3 if index % 2 else 4, 5, 10] for index in range(len(prompts))]
        return prompts, completions, [[[-1.0]] * 3] * len(prompts), None, None


@pytest.mark.parametrize("validation", [True, "both"])
@on_ranks(2)
def test_a_generation_engine_always_has_the_weights_that_the_model_holds(validation, tmp_path):
    launch(tmp_path)
    given = given_to("GRPO", "run", eval_strategy="steps", eval_steps=2)
    given["eval_dataset"] = given["train_dataset"].select(range(2))
    trainer = make_trainer("GRPO", given, ema={"decay": 0.5, "validation": validation})
    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_generation = engine = StandInForVllm(trainer)
    trainer.train()
    trainer.evaluate()
    assert_close(engine.weights, trainer.ema.weights())
    trainer.restore_live_weights()
    trainer.evaluate()
    assert not torch.equal(
        engine.weights["lm_head.weight"], whole(trainer.ema.weights())["lm_head.weight"]
    )
    for in_the_engine, in_the_model in engine.generations:
        assert_same(in_the_engine, in_the_model)
