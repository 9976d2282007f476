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
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import world
from fsdp_ema import EMA, schedules
from text_rows import read_rows


def parse_arguments() -> argparse.Namespace:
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


def sequences(path: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> tuple[Tensor, Tensor]:
    """Cut a text into rows of `length` tokens. Return the rows to train on, and those held out."""
    rows = read_rows(path, tokenizer, length, at_least=10)
    num_held_out = len(rows) // 10
    return rows[:-num_held_out], rows[-num_held_out:]


def losses(model: nn.Module, rows: Tensor) -> Tensor:
    """Return each row's mean loss of predicting the next token."""
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits
    targets = rows[:, 1:]
    token_losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return token_losses.view(len(rows), -1).mean(1)


@torch.no_grad()
def perplexity(model: nn.Module, rows: Tensor, mesh: DeviceMesh) -> float:
    """Return the perplexity of the weights that the model holds now. All ranks must call it."""
    model.eval()
    total = torch.zeros((), device=mesh.device_type)
    for batch in rows.split(8 * mesh.size()):
        local_rows = world.my_rows(batch, mesh)
        if len(local_rows):
            total += losses(model, local_rows).sum()
        else:
            # The last batch has no row for this rank, but a sharded forward pass needs every rank.
            # So run any row, and ignore its loss.
            losses(model, batch[:1].to(mesh.device_type))
    dist.all_reduce(total)
    return (total / len(rows)).exp().item()


def load_sharded_model(name: str, use_lora: bool, mesh: DeviceMesh) -> nn.Module:
    """Load a pretrained model, add an adapter if asked, and shard it block by block."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    block_classes = model._no_split_modules  # the class names of the model's transformer blocks
    blocks = [module for module in model.modules() if type(module).__name__ in block_classes]
    if use_lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=16))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def main() -> None:
    """Fine-tune, compare the live weights with their average, and export the average."""
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train_rows, held_out = sequences(args.text, tokenizer, args.length)
    mesh = world.start()

    torch.manual_seed(0)
    model = load_sharded_model(args.model, args.lora, mesh)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    default_lr = 2e-3 if args.lora else 1e-4
    optimizer = torch.optim.AdamW(trainable, lr=args.lr or default_lr)

    # Make the average from the sharded model. It leaves out frozen parameters, so with LoRA it
    # holds only the adapter. With `Power`, its width is the share `sigma_rel` of the run so far.
    ema = EMA(model, schedules.Power(sigma_rel=0.2))
    # From now on, every `optimizer.step()` also updates the average.
    ema.attach(optimizer)
    world.say(repr(ema))  # this shows how many bytes the average takes on this rank
    world.say(f"Held-out perplexity before: {perplexity(model, held_out, mesh):.2f}")

    torch.manual_seed(1 + mesh.get_rank())  # each rank draws different rows
    model.train()
    for _ in trange(args.steps, disable=mesh.get_rank() > 0):
        picks = torch.randint(len(train_rows), (args.batch,))
        rows = train_rows[picks].to(mesh.device_type)
        losses(model, rows).mean().backward()
        optimizer.step()  # this updates the average too
        optimizer.zero_grad()

    world.say(f"Held-out perplexity, live: {perplexity(model, held_out, mesh):.2f}")
    # Inside this block the model holds the average. Then the live weights come back.
    with ema.apply_to_model():
        world.say(f"Held-out perplexity, averaged: {perplexity(model, held_out, mesh):.2f}")

    # All ranks call `export`, and rank 0 writes a folder for `from_pretrained`: the whole averaged
    # model, or with LoRA the averaged adapter. An export has no tokenizer, so we add that.
    path = ema.export(args.out)
    world.say(f"Exported {path}")
    if mesh.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
