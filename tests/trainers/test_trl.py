"""The manual's recipes in the real trainers of TRL, on DTensor parameters."""

import os

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from huggingface import TOKENS, as_launched, llama
from manual import run_example
from models import whole
from ranks import barrier, on_ranks, rank
from reference import Reference, assert_close, assert_same

TEXTS = [" ".join(map(str, row.tolist())) for row in TOKENS]
PAIRS = [{"prompt": "1 2", "chosen": f" {text}", "rejected": " 3 3"} for text in TEXTS]


def tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(11)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="10", pad_token="0")


class Follow(TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.reference = Reference(model, 0.99)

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
    names = run_example("docs/integrations.md", f"TRL's {method}Trainer", **given("run"))
    trainer, average = names["trainer"], follow.reference.average
    assert isinstance(trainer.model.lm_head.weight, DTensor) and trainer.ema.num_updates == 4
    assert_close(trainer.ema.weights(), average)
    assert_close(AutoModelForCausalLM.from_pretrained("final"), average)

    live, averaged = whole(trainer.model), trainer.evaluate(trainer.train_dataset)["eval_loss"]
    assert_same(trainer.model, live)
    assert trainer.state.log_history[-1]["ema/finite"] == 1
    trainer.ema.validation = False
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] != pytest.approx(averaged, abs=1e-4)
    trainer.ema.copy_to(trainer.model)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(averaged, abs=1e-6)

    second = given("resumed")
    data_options = {"train_dataset": data, "processing_class": second["tokenizer"]}
    resumed = type(trainer)(
        second["model"], args=second["args"], ema={"decay": 0.99}, **data_options
    )
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert_same(resumed.model, live)
    assert_same(resumed.ema.weights(), trainer.ema.weights())
    assert not torch.equal(live["lm_head.weight"], average["lm_head.weight"].float())
