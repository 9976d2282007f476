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

LENGTH = 64  # bytes that the model sees at once
BATCH = 32
WIDTH = 96
DEPTH = 2
# The annealing curves, under the names that `schedules.Window` has for them. Each gives the share
# of the learning rate that is left at the progress x, which goes from 0 to 1.
CURVES = {"linear": lambda x: 1 - x, "1-sqrt": lambda x: 1 - math.sqrt(x)}

# Held-out losses, by the kind of weights (such as "live" or "window, linear") and then by step.
Losses = dict[str, dict[int, float]]


class Text:
    """The data set, as training batches and one fixed batch `held_out` for evaluation.

    A batch depends on the step alone, so that a branch sees the same batches as the main run.
    """

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        held_out_files = files[::10]
        train_files = [file for file in files if file not in held_out_files]
        self.train = self._read_bytes(train_files)
        self.held_out = self._random_rows(self._read_bytes(held_out_files), 512, seed=0)

    @staticmethod
    def _read_bytes(files: list[Path]) -> Tensor:
        joined = bytearray().join(file.read_bytes() for file in files)
        return torch.frombuffer(joined, dtype=torch.uint8)

    @staticmethod
    def _random_rows(text: Tensor, count: int, seed: int) -> Tensor:
        """Return `count` stretches of `text`, each of `LENGTH` bytes and the byte after them."""
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(text) - LENGTH, (count, 1), generator=generator)
        return text[starts + torch.arange(LENGTH + 1)].long()

    def batch(self, step: int) -> Tensor:
        return self._random_rows(self.train, BATCH, seed=step)


class LanguageModel(nn.Module):
    """A small causal transformer over bytes."""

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
        """Return the mean loss of predicting each next byte, in nats."""
        hidden = self.embed(rows[:, :-1]) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(hidden)
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor, lr: float) -> None:
    """Take one optimizer step, which also updates any average that is attached to `optimizer`."""
    optimizer.param_groups[0]["lr"] = lr
    model(rows).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def train_annealed_branch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    text: Text,
    steps: range,
    peak_lr: float,
    curve: Callable[[float], float],
) -> nn.Module:
    """Return a copy of `model`, trained over `steps` as the learning rate falls along `curve`."""
    branch = copy.deepcopy(model)
    # The branch has its own optimizer, so its steps do not update the main run's averages.
    branch_optimizer = make_optimizer(branch)
    branch_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for done, step in enumerate(steps):
        lr = peak_lr * curve(done / len(steps))
        train_step(branch, branch_optimizer, text.batch(step), lr)
    return branch


def run(args: argparse.Namespace) -> Losses:
    """Train, and return the held-out losses of the live weights, the windows and the branches.

    `main` has checked that `args.every` is a multiple of 10, and is greater than `args.window`.
    """
    torch.manual_seed(args.seed)
    text = Text()
    model = LanguageModel()
    optimizer = make_optimizer(model)

    # Keep one average for each curve. A `Window` merges the weights of the last `window` steps
    # before each multiple of `every`, with shares that imitate annealing along that curve.
    averages = {}
    for name in CURVES:
        averages[name] = EMA(model, schedules.Window(args.window, args.every, name))
    # Several averages can follow one optimizer. Each `optimizer.step()` now updates them all.
    for ema in averages.values():
        ema.attach(optimizer)

    losses: Losses = {}

    @torch.no_grad()
    def record_loss(kind: str, step: int, network: nn.Module) -> None:
        losses.setdefault(kind, {})[step] = network(text.held_out).item()

    for step in trange(1, args.steps + 1, disable=None):
        warm_up = min(step / 100, 1)
        train_step(model, optimizer, text.batch(step), args.lr * warm_up)
        if step % (args.every // 10) == 0:
            record_loss("live", step, model)

        # If a window starts with the next step, really anneal over its batches, for comparison.
        window_end = step + args.window
        if window_end % args.every == 0 and window_end <= args.steps:
            window_steps = range(step + 1, window_end + 1)
            for name, curve in CURVES.items():
                branch = train_annealed_branch(model, optimizer, text, window_steps, args.lr, curve)
                record_loss(f"annealed, {name}", window_end, branch)

        # If a window has just ended, each average is the finished merge of that window.
        if step % args.every == 0:
            for name, ema in averages.items():
                # Inside this block the model holds the average. Then the live weights come back.
                with ema.apply_to_model():
                    record_loss(f"window, {name}", step, model)
    return losses


def draw(losses: Losses, path: Path) -> None:
    """Plot all losses, with the live ones from shortly before the first window's end."""
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    first_end = min(losses["window, linear"])
    live = {step: loss for step, loss in losses["live"].items() if step >= first_end * 0.7}
    axes.plot(list(live), list(live.values()), color="0.4", label="live weights")
    for name, color in zip(CURVES, ("tab:blue", "tab:orange"), strict=True):
        for method, style in (("window", "o-"), ("annealed", "x--")):
            kind = f"{method}, {name}"
            steps = list(losses[kind])
            values = list(losses[kind].values())
            axes.plot(steps, values, style, color=color, mfc="none", lw=0.8, label=kind)
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    """Run the experiment, and write its losses as JSON, as a plot, and to the terminal."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="for the plot and the losses")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--every", type=int, default=1000, help="steps between window ends")
    parser.add_argument("--window", type=int, default=300, help="steps in a window")
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0 < args.window < args.every <= args.steps or args.every % 10 != 0:
        parser.error("Give --window < --every <= --steps, with --every a multiple of 10.")

    losses = run(args)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "losses.json").write_text(json.dumps(losses, indent=1))
    draw(losses, args.out / "windows.png")
    for step in losses["window, linear"]:
        results = [f"{kind} {by_step[step]:.3f}" for kind, by_step in losses.items()]
        print(f"step {step}: " + "; ".join(results))
    print(f"Drew {args.out / 'windows.png'}")


if __name__ == "__main__":
    main()
