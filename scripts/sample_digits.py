"""Load a finished digits run in one plain process, and draw its losses and samples.

python scripts/sample_digits.py runs/digits
"""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

from digits import Digits, Flow, losses, sample
from fsdp_ema import checkpoint


def draw_curves(axes, curves: list[list[float]]) -> None:
    steps, live, averaged, _ = zip(*curves, strict=True)
    axes.plot(steps, live, label="live", color="tab:orange")
    axes.plot(steps, averaged, label="averaged", color="tab:blue")
    for (step, *_, before), (*_, after) in pairwise(curves):
        if before != after:
            axes.axvline(step, color="gray", ls=":", label=f"resumed: {before} ranks to {after}")
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend(loc="upper center", framealpha=1)


def draw_samples(axes, model: Flow, title: str) -> None:
    images = sample(model, torch.arange(10).repeat(8))
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1), value=-1)
    sheet = framed.view(8, 10, 10, 10).transpose(1, 2).reshape(80, 100)
    axes.imshow(sheet, cmap="gray_r", vmin=-1, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the --out of train_digits.py")
    run = parser.parse_args().run
    if not (run / "ema.safetensors").exists():
        parser.error(f"{run} has no ema.safetensors. Run train_digits.py to its end first.")

    models = {"live": Flow(), "averaged": Flow()}
    models["averaged"].load_state_dict(load_file(run / "ema.safetensors"), strict=True)
    state = {"model": checkpoint.ModelState(models["live"]), "curves": []}
    checkpoint.load(state, checkpoint.latest(run))

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    curves, *sheets = figure.subplots(1, 3)
    draw_curves(curves, state["curves"])
    held_out = Digits().held_out
    for axes, (name, model) in zip(sheets, models.items(), strict=True):
        title = f"{name} weights: held-out loss {losses(model, held_out).mean():.4f}"
        draw_samples(axes, model, title)
        print(title)
    figure.savefig(run / "demo.png", dpi=100)
    print(f"Drew {run / 'demo.png'}")


if __name__ == "__main__":
    main()
