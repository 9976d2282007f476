"""Load a finished digits run in one plain process, and draw its losses and samples.

python scripts/sample_digits.py runs/digits
"""

import argparse
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from safetensors.torch import load_file

from digits import Digits, Flow, losses, sample
from fsdp_ema import checkpoint


def draw_curves(axes: Axes, curves: list[list[float]]) -> None:
    """Plot the held-out losses over the run, and mark where the number of ranks changed.

    Each point of `curves` is [step, live loss, averaged loss, number of ranks].
    """
    steps, live_losses, averaged_losses, world_sizes = zip(*curves, strict=True)
    axes.plot(steps, live_losses, label="live", color="tab:orange")
    axes.plot(steps, averaged_losses, label="averaged", color="tab:blue")
    for step, (before, after) in zip(steps[:-1], pairwise(world_sizes), strict=True):
        if before != after:
            axes.axvline(step, color="gray", ls=":", label=f"resumed: {before} ranks to {after}")
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend(loc="upper center", framealpha=1)


def draw_samples(axes: Axes, model: Flow, title: str) -> None:
    """Show 8 rows of samples, each with the digits 0 to 9."""
    images = sample(model, torch.arange(10).repeat(8))
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1), value=-1)  # now 10x10 pixels each
    sheet = framed.view(8, 10, 10, 10).transpose(1, 2).reshape(80, 100)
    axes.imshow(sheet, cmap="gray_r", vmin=-1, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])


@torch.no_grad()
def main() -> None:
    """Load the live and the averaged weights of a run, and compare them in demo.png."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the --out of train_digits.py")
    run = parser.parse_args().run
    if not (run / "ema.safetensors").exists():
        parser.error(f"{run} has no ema.safetensors. Run train_digits.py to its end first.")

    models = {"live": Flow(), "averaged": Flow()}
    # The exported average is an ordinary state dict, so loading it needs nothing from fsdp_ema.
    models["averaged"].load_state_dict(load_file(run / "ema.safetensors"), strict=True)
    # The live weights are in the last checkpoint. One process can load what several ranks saved,
    # and `state` names only the parts that are wanted.
    state = {"model": checkpoint.ModelState(models["live"]), "curves": []}
    checkpoint.load(state, checkpoint.latest(run))

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    curve_axes, *sample_axes = figure.subplots(1, 3)
    draw_curves(curve_axes, state["curves"])
    held_out = Digits().held_out
    for axes, (name, model) in zip(sample_axes, models.items(), strict=True):
        loss = losses(model, held_out).mean()
        title = f"{name} weights: held-out loss {loss:.4f}"
        draw_samples(axes, model, title)
        print(title)
    figure.savefig(run / "demo.png", dpi=100)
    print(f"Drew {run / 'demo.png'}")


if __name__ == "__main__":
    main()
