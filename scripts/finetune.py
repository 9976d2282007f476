"""Fine-tune a language model on a text file under FSDP2, and export the average.

    torchrun --standalone --nproc-per-node 2 scripts/finetune.py book.txt --out runs/gpt2 [--lora]

It needs the extras `transformers` and `peft`. The last tenth of the text is held out.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import world
from fsdp_ema import EMA, schedules


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, required=True, help="a folder for from_pretrained")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lora", action="store_true", help="train an adapter only")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=2, help="sequences on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="default: 1e-4, or 2e-3 with --lora")
    return parser.parse_args()


def sequences(path: Path, tokenizer, length: int) -> tuple[Tensor, Tensor]:
    """Those to train on, and those held out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 10 * length:
        raise SystemExit(
            f"{path} has {len(tokens)} tokens, and {10 * length} are needed. Give more text, or "
            "a smaller --length."
        )
    rows = tokens.unfold(0, length, length)
    return rows[: -(len(rows) // 10)], rows[-(len(rows) // 10) :]


def losses(model: nn.Module, rows: Tensor) -> Tensor:
    """One for each sequence."""
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits.flatten(0, 1)
    return (
        F.cross_entropy(logits, rows[:, 1:].flatten(), reduction="none").view(len(rows), -1).mean(1)
    )


@torch.no_grad()
def perplexity(model: nn.Module, rows: Tensor, mesh: DeviceMesh) -> float:
    model.eval()
    total = torch.zeros((), device=mesh.device_type)
    for batch in rows.split(8 * mesh.size()):
        # A sharded forward pass needs every rank, also one that the last batch has no row for.
        mine = world.my_rows(batch, mesh)
        total += losses(model, mine if len(mine) else batch[:1].to(mine))[: len(mine)].sum()
    dist.all_reduce(total)
    return (total / len(rows)).exp().item()


def main() -> None:
    args = arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, held_out = sequences(args.text, tokenizer, args.length)
    mesh = world.start()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    if args.lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=16))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=args.lr or (2e-3 if args.lora else 1e-4))

    ema = EMA(model, schedules.Power(sigma_rel=0.2))
    ema.attach(optimizer)
    world.say(repr(ema))
    world.say(f"Held-out perplexity before: {perplexity(model, held_out, mesh):.2f}")

    torch.manual_seed(1 + mesh.get_rank())
    model.train()
    for _ in trange(args.steps, disable=mesh.get_rank() > 0):
        rows = train[torch.randint(len(train), (args.batch,))].to(mesh.device_type)
        losses(model, rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    world.say(f"Held-out perplexity, live: {perplexity(model, held_out, mesh):.2f}")
    with ema.apply_to_model():
        world.say(f"Held-out perplexity, averaged: {perplexity(model, held_out, mesh):.2f}")
    world.say(f"Exported {ema.export(args.out)}")
    if mesh.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
