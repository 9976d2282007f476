"""Short runs of the tiny language model in `EMATrainer`."""

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Seq2SeqTrainingArguments, TrainerCallback

from fsdp_ema import schedules
from fsdp_ema.integrations.transformers import EMATrainer
from huggingface import TOKENS, llama
from models import whole
from ranks import world_size
from reference import Reference

DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
SCHEDULE = schedules.Rational()


def arguments(folder, fsdp=None, **options):
    """Return training arguments with 12 batches an epoch on each rank, and 4 batches to a step.

    `fsdp` is None for no sharding, or else FSDP's `state_dict_type`.
    """
    if fsdp:
        options |= {"fsdp": True, "fsdp_config": {"state_dict_type": fsdp}}
    return Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=max(2 // world_size(), 1),
        gradient_accumulation_steps=4,
        learning_rate=0.05,
        disable_tqdm=True,
        **{"use_cpu": True, "num_train_epochs": 2, "save_steps": 2, "logging_steps": 3, **options},
    )


class Follow(TrainerCallback):
    """A callback that keeps an independent average, and the live weights after the last step."""

    def on_train_begin(self, *_, model, **__):
        self.reference = Reference(model, SCHEDULE)

    def on_step_end(self, *_, model, **__):
        self.reference.update()
        self.live = whole(model)


def start(folder, seed, *callbacks, kind=EMATrainer, ema=None, posthoc=None, **options):
    """Return a trainer of the class `kind` for a new model, ready for `train()`."""
    ema = {"decay": {"type": "rational"}} if ema is None else ema
    given = {"train_dataset": DATA, "eval_dataset": DATA, "ema": ema, "posthoc": posthoc}
    return kind(llama(seed), arguments(folder, **options), callbacks=[*callbacks], **given)


def plain(state):
    """Return an unsharded model that has the weights `state`."""
    model = llama(seed=9)
    model.load_state_dict(state)
    return model


def partly_trained(kind):
    """Return a model with frozen parts: all but an adapter for "lora", or else the embedding."""
    model = llama()
    if kind == "lora":
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.lm_head.requires_grad_(False)
    return model


def opened(kind, folder):
    """Load a saved model of the `kind` that `partly_trained` makes, without this package."""
    if kind == "lora":
        return PeftModel.from_pretrained(llama(), folder)
    return AutoModelForCausalLM.from_pretrained(folder)
