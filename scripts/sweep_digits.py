"""Choose the averaging length of a finished digits run, and export the best.

    python scripts/sweep_digits.py runs/demo

The run must have had --posthoc. One plain process reads its snapshots, whatever sharded them.
The length of an average is given as its width, `sigma_rel`, which is a share of the run.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from digits import Digits, Flow, losses
from fsdp_ema import checkpoint
from fsdp_ema.posthoc import PostHocEMA


def draw(
    loss_by_width: dict[float, float], live_loss: float, tracked_widths: list[float], path: Path
) -> None:
    """Plot the held-out loss against `sigma_rel`, and circle the widths that the run tracked."""
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(live_loss, color="tab:orange", label="live weights")
    axes.plot(list(loss_by_width), list(loss_by_width.values()), ".-", label="made after the run")
    circled = [width for width in tracked_widths if width in loss_by_width]
    circled_losses = [loss_by_width[width] for width in circled]
    axes.plot(circled, circled_losses, "ko", mfc="none", label="kept in the run")
    axes.set(xlabel="sigma_rel", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@torch.no_grad()
def main() -> None:
    """Try averages of several lengths, export the best, and draw sweep.png."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the --out of train_digits.py")
    parser.add_argument("--sigma-rels", type=float, nargs="+", help="default: a search")
    args = parser.parse_args()
    snapshots = args.run / "snapshots"
    if not snapshots.exists():
        parser.error(f"{args.run} has no snapshots. Run train_digits.py with --posthoc.")

    model = Flow()
    held_out = Digits().held_out

    def held_out_loss() -> float:
        """Return the loss of the weights that the model holds now."""
        return losses(model, held_out).mean().item()

    # Make a `PostHocEMA` on the run's snapshots, and load it with the live weights from the last
    # checkpoint. Nothing is trained here, so no new snapshot is written.
    posthoc = PostHocEMA(model, snapshots, snapshot_every=100)
    state = {"model": checkpoint.ModelState(model), "posthoc": posthoc}
    checkpoint.load(state, checkpoint.latest(args.run))

    # For each width, `search` makes an average from the snapshots, puts it into the model, and
    # calls our function. With no widths given, it tries a coarse range and then closer to the best.
    search = posthoc.search(held_out_loss, args.sigma_rels)
    for sigma_rel, loss in search.losses.items():
        print(f"sigma_rel {sigma_rel:.4f}: held-out loss {loss:.4f}")
    # `search.ema` is the best of those averages, as an `EMA` that can be exported.
    path = search.ema.export(args.run / "best.safetensors")

    # The model holds the live weights again. `posthoc.emas` has the two averages that the run kept.
    plot = args.run / "sweep.png"
    draw(search.losses, held_out_loss(), list(posthoc.emas), plot)
    snapshots_mb = folder_bytes(snapshots) / 1e6
    export_mb = path.stat().st_size / 1e6
    print(f"Exported sigma_rel {search.sigma_rel} to {path}, and drew {plot}")
    print(f"The snapshots take {snapshots_mb:.1f} MB, and the export {export_mb:.2f}")


if __name__ == "__main__":
    main()
