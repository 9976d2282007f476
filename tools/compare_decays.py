"""Compare decays in one short fine-tune: a text encoder learns which book a verse is from.

    bible -f gen1:1-rev22:21 > verses.txt  # from Debian's package bible-kjv
    python tools/compare_decays.py verses.txt --steps 500 --lr-schedule linear

Each line of the file is a verse, as in "Ge1:1 In the beginning ...". All the averages follow the
same run, so their losses differ only by the decay. It needs the extra `transformers`.
"""

import argparse
import re
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_scheduler

from fsdp_ema import EMA, schedules

DECAYS = {
    "default": None,
    "Power(sigma_rel=0.05)": schedules.Power(sigma_rel=0.05),
    "Power(sigma_rel=0.15)": schedules.Power(sigma_rel=0.15),
    "0.99": 0.99,
    "0.999": 0.999,
    "0.9999": 0.9999,
}
BATCH = 16
MAX_TOKENS = 48

Examples = dict[str, Tensor]  # the keywords of the model's forward pass, with a row for each verse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("verses", type=Path, help="a text file with a verse on each line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--lr-schedule", default="constant", help="such as linear or cosine")
    parser.add_argument("--held-out", type=int, default=2000, help="verses to measure the loss on")
    parser.add_argument("--seed", type=int, default=0, help="for the head, batches and dropout")
    return parser.parse_args()


def read_examples(path: Path, model_name: str) -> Examples:
    """Return the tokens of each verse, with the number of its book as the label."""
    verses = re.findall(r"^(\w+?)\d+:\d+ (.*)", path.read_text(), re.MULTILINE)
    if not verses:
        raise SystemExit(f'{path} has no line such as "Ge1:1 In the beginning". Use `bible -f`.')
    books = sorted({book for book, _ in verses})
    tokens = AutoTokenizer.from_pretrained(model_name)(
        [text for _, text in verses],
        padding=True,
        truncation=True,
        max_length=MAX_TOKENS,
        return_tensors="pt",
    )
    return {**tokens, "labels": torch.tensor([books.index(book) for book, _ in verses])}


def loss_of(model: nn.Module, examples: Examples, rows: Tensor) -> Tensor:
    return model(**{key: values[rows] for key, values in examples.items()}).loss


@torch.no_grad()
def held_out_loss(model: nn.Module, examples: Examples, rows: Tensor) -> float:
    total = sum(loss_of(model, examples, batch) * len(batch) for batch in rows.split(64))
    return float(total) / len(rows)


def main() -> None:
    args = parse_arguments()
    examples = read_examples(args.verses, args.model)
    labels = examples["labels"]
    # The order is the same for every `--seed`, so that all runs are measured on the same verses.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, train_rows = order[: args.held_out], order[args.held_out :]

    torch.manual_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=int(labels.max()) + 1
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    scheduler = get_scheduler(args.lr_schedule, optimizer, 0, args.steps)
    averages = {name: EMA(model, decay) for name, decay in DECAYS.items()}
    for ema in averages.values():
        ema.attach(optimizer)

    model.train()
    for _ in trange(args.steps, disable=None):
        rows = train_rows[torch.randint(len(train_rows), (BATCH,))]
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, examples, rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    model.eval()
    print(f"live weights: held-out loss {held_out_loss(model, examples, held_out):.3f}")
    for name, ema in averages.items():
        with ema.apply_to_model():
            print(f"{name}: held-out loss {held_out_loss(model, examples, held_out):.3f}")


if __name__ == "__main__":
    main()
