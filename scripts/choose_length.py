"""Fine-tune a language model with the transformers trainer, and choose the average afterwards.

    python scripts/choose_length.py book.txt --out runs/gpt2 --steps 100

It needs the extra `transformers`, and also runs under `torchrun`. Two parts of the text are held
out: one chooses the length of the average, and the other gives the losses that are printed. The
chosen average is saved in `<out>/final`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from fsdp_ema.integrations.transformers import EMATrainer
from text_rows import read_rows

Examples = list[dict[str, torch.Tensor]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, required=True, help="the trainer's output folder")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--held-out", type=int, default=128, help="sequences in each of two parts")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--lr-schedule", default="constant", help="such as linear or cosine")
    parser.add_argument("--seed", type=int, default=0, help="for the batches and the dropout")
    return parser.parse_args()


def split(rows: torch.Tensor, held_out: int) -> tuple[Examples, Examples, Examples]:
    """Return the examples to train on, to choose the length on, and to report on."""
    # The order is the same for every `--seed`, so that all runs are measured on the same text.
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    examples = [{"input_ids": row, "labels": row} for row in rows[order]]
    return examples[2 * held_out :], examples[:held_out], examples[held_out : 2 * held_out]


def main() -> None:
    """Fine-tune, search for the best length, print three losses, and save the chosen average."""
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = read_rows(args.text, tokenizer, args.length, at_least=3 * args.held_out)
    train_on, choose_on, report_on = split(rows, args.held_out)

    training = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=args.lr,
        lr_scheduler_type=args.lr_schedule,
        seed=args.seed,
        save_strategy="no",
        use_cpu=not torch.accelerator.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    # The trainer keeps its default average. `posthoc=True` adds about 32 snapshots, which go to
    # `<out>/snapshots`.
    trainer = EMATrainer(
        model, training, train_dataset=train_on, eval_dataset=choose_on, posthoc=True
    )
    trainer.train()

    def reported_loss() -> float:
        """Return the loss of the weights that the model holds now."""
        return trainer.evaluate(report_on)["eval_loss"]

    losses = {"default average": reported_loss()}  # after training, the model holds that average
    trainer.restore_live_weights()
    losses["live weights"] = reported_loss()

    found = trainer.posthoc.search(lambda: trainer.evaluate()["eval_loss"])
    found.ema.copy_to(trainer.model)
    losses["searched average"] = reported_loss()
    trainer.save_model(args.out / "final")

    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(args.out / "final")
        for name, loss in losses.items():
            print(f"Held-out loss, {name}: {loss:.4f}")
        print(f"The search chose sigma_rel={found.sigma_rel}, of {list(found.losses)}.")


if __name__ == "__main__":
    main()
