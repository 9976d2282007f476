"""Choose the averaging length of a finished digits run, and export the best.

    python scripts/sweep_digits.py runs/demo

The run must have had --posthoc. One plain process reads its snapshots, whatever sharded them.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from digits import Digits, Flow, losses
from fsdp_ema import checkpoint
from fsdp_ema.posthoc import PostHocEMA


def draw(found: dict[float, float], live: float, kept: list[float], path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(live, color="tab:orange", label="live weights")
    axes.plot(list(found), list(found.values()), ".-", label="made after the run")
    kept = [width for width in kept if width in found]
    axes.plot(kept, [found[width] for width in kept], "ko", mfc="none", label="kept in the run")
    axes.set(xlabel="sigma_rel", ylabel="held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the --out of train_digits.py")
    parser.add_argument("--sigma-rels", type=float, nargs="+", help="default: a search")
    args = parser.parse_args()
    if not (args.run / "snapshots").exists():
        parser.error(f"{args.run} has no snapshots. Run train_digits.py with --posthoc.")

    model, held_out = Flow(), Digits().held_out
    posthoc = PostHocEMA(model, args.run / "snapshots", snapshot_every=100)
    state = {"model": checkpoint.ModelState(model), "posthoc": posthoc}
    checkpoint.load(state, checkpoint.latest(args.run))

    search = posthoc.search(lambda: losses(model, held_out).mean().item(), args.sigma_rels)
    found, best = search.losses, search.sigma_rel
    for sigma_rel, loss in found.items():
        print(f"sigma_rel {sigma_rel:.4f}: held-out loss {loss:.4f}")
    path = search.ema.export(args.run / "best.safetensors")
    draw(found, losses(model, held_out).mean().item(), list(posthoc.emas), args.run / "sweep.png")
    size = sum(f.stat().st_size for f in (args.run / "snapshots").rglob("*") if f.is_file())
    print(f"Exported sigma_rel {best} to {path}, and drew {args.run / 'sweep.png'}")
    print(f"The snapshots take {size / 1e6:.1f} MB, and the export {path.stat().st_size / 1e6:.2f}")


if __name__ == "__main__":
    main()
