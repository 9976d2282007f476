"""Does merging a window of weights give what annealing gives? Try it on a small language model.

    python scripts/windows.py --out runs/windows

One run trains at a constant learning rate, and keeps a window average for each of two curves. At
the start of every window, it also branches off, and really anneals over the same batches. The
method is by Tian et al. (2025), "WSM: Decay-Free Learning Rate Schedule via Checkpoint Merging".

The text is the source of Python's standard library, as installed. It is by the Python Software
Foundation and its contributors, under the PSF License. Every tenth file is held out.
"""

import argparse
import copy
import json
import math
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

from fsdp_ema import EMA, schedules

LENGTH, BATCH, WIDTH, DEPTH = 64, 32, 96, 2
CURVES = {"linear": lambda x: 1 - x, "1-sqrt": lambda x: 1 - math.sqrt(x)}
Losses = dict[str, dict[int, float]]  # for each kind of weights, by step


class Text:
    """Batches of bytes that depend on the step alone, so that a branch sees those of the run."""

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        held_out = files[::10]
        self.train = self._bytes([file for file in files if file not in held_out])
        self.held_out = self._rows(self._bytes(held_out), 512, seed=0)

    @staticmethod
    def _bytes(files: list[Path]) -> Tensor:
        return torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)

    @staticmethod
    def _rows(text: Tensor, count: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(text) - LENGTH, (count, 1), generator=generator)
        return text[starts + torch.arange(LENGTH + 1)].long()

    def batch(self, step: int) -> Tensor:
        return self._rows(self.train, BATCH, seed=step)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(DEPTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each next byte, in nats."""
        hidden = self.embed(rows[:, :-1]) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    model(rows).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def annealed(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    text: Text,
    steps: range,
    rate: Callable[[float], float],
) -> nn.Module:
    """A branch that goes on from a copy of the run, with the learning rate `rate(progress)`."""
    branch = copy.deepcopy(model)
    branch_optimizer = make_optimizer(branch)
    branch_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for done, step in enumerate(steps):
        train_step(branch, branch_optimizer, text.batch(step), rate(done / len(steps)))
    return branch


def run(args: argparse.Namespace) -> Losses:
    torch.manual_seed(args.seed)
    text, model = Text(), LanguageModel()
    optimizer = make_optimizer(model)
    windows = {name: EMA(model, schedules.Window(args.window, args.every, name)) for name in CURVES}
    for ema in windows.values():
        ema.attach(optimizer)
    losses: Losses = {}

    @torch.no_grad()
    def note(kind: str, step: int, weights: nn.Module) -> None:
        losses.setdefault(kind, {})[step] = weights(text.held_out).item()

    for step in trange(1, args.steps + 1, disable=None):
        train_step(model, optimizer, text.batch(step), args.lr * min(step / 100, 1))
        if step % (args.every // 10) == 0:
            note("live", step, model)
        end = step + args.window
        if end % args.every == 0 and end <= args.steps:
            for name, curve in CURVES.items():
                steps = range(step + 1, end + 1)
                branch = annealed(model, optimizer, text, steps, lambda x, f=curve: args.lr * f(x))
                note(f"annealed, {name}", end, branch)
        if step % args.every == 0:
            for name, ema in windows.items():
                with ema.apply_to_model():
                    note(f"window, {name}", step, model)
    return losses


def draw(losses: Losses, path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    first_end = min(losses["window, linear"])
    live = {step: loss for step, loss in losses["live"].items() if step >= first_end * 0.7}
    axes.plot(list(live), list(live.values()), color="0.4", label="live weights")
    for name, color in zip(CURVES, ("tab:blue", "tab:orange"), strict=True):
        for kind, style in (("window", "o-"), ("annealed", "x--")):
            found = losses[f"{kind}, {name}"]
            axes.plot(
                list(found),
                list(found.values()),
                style,
                color=color,
                mfc="none",
                lw=0.8,
                label=f"{kind}, {name}",
            )
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="for the plot and the losses")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--every", type=int, default=1000, help="steps between window ends")
    parser.add_argument("--window", type=int, default=300, help="steps in a window")
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0 < args.window < args.every <= args.steps or args.every % 10:
        parser.error("Give --window < --every <= --steps, with --every a multiple of 10.")
    losses = run(args)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "losses.json").write_text(json.dumps(losses, indent=1))
    draw(losses, args.out / "windows.png")
    for step in losses["window, linear"]:
        print(
            f"step {step}: "
            + "; ".join(f"{kind} {each[step]:.3f}" for kind, each in losses.items())
        )
    print(f"Drew {args.out / 'windows.png'}")


if __name__ == "__main__":
    main()
