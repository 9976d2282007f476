"""Choose the averaging length of a finished digits run, and export the best.

    python scripts/sweep_digits.py runs/demo

The run must have had --posthoc. One plain process reads its snapshots, whatever sharded them.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from digits import Digits, Flow, losses
from fsdp_ema import checkpoint
from fsdp_ema.posthoc import PostHocEMA

SIGMA_RELS = (0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25)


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
    parser.add_argument("--sigma-rels", type=float, nargs="+", default=SIGMA_RELS)
    args = parser.parse_args()
    if not (args.run / "snapshots").exists():
        parser.error(f"{args.run} has no snapshots. Run train_digits.py with --posthoc.")

    model, held_out = Flow(), Digits().held_out
    posthoc = PostHocEMA(model, args.run / "snapshots", snapshot_every=100)
    state = {"model": checkpoint.ModelState(model), "posthoc": posthoc}
    checkpoint.load(state, checkpoint.latest(args.run))

    found = {}
    for sigma_rel in tqdm(sorted(args.sigma_rels)):
        with posthoc.synthesize(sigma_rel).apply_to_model():
            found[sigma_rel] = losses(model, held_out).mean().item()
        tqdm.write(f"sigma_rel {sigma_rel:.3f}: held-out loss {found[sigma_rel]:.4f}")
    best = min(found, key=found.get)
    path = posthoc.synthesize(best).export(args.run / "best.safetensors")
    draw(found, losses(model, held_out).mean().item(), list(posthoc.emas), args.run / "sweep.png")
    size = sum(f.stat().st_size for f in (args.run / "snapshots").rglob("*") if f.is_file())
    print(f"Exported sigma_rel {best} to {path}, and drew {args.run / 'sweep.png'}")
    print(f"The snapshots take {size / 1e6:.1f} MB, and the export {path.stat().st_size / 1e6:.2f}")


if __name__ == "__main__":
    main()
