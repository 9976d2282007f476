"""Draw how far back some schedules look, and each step's share in their final average.

python tools/plot_schedules.py schedules.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from fsdp_ema import schedules

STEPS = np.arange(1, 10_001)
SHOWN = {
    "0.999": schedules.Constant(0.999),
    "Warmup()": schedules.Warmup(),
    "Power(sigma_rel=0.05)": schedules.Power(sigma_rel=0.05),
    "Power(sigma_rel=0.2)": schedules.Power(sigma_rel=0.2),
    "HalfLife(100, rampup=0.05)": schedules.HalfLife(100, rampup=0.05),
    "Uniform()": schedules.Uniform(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="an image file")
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    length, share = figure.subplots(1, 2)
    for label, schedule in SHOWN.items():
        decays = np.array([schedule(n) for n in STEPS.tolist()])
        kept_after = np.append(decays[:0:-1].cumprod()[::-1], 1)
        length.loglog(STEPS, 1 / (1 - decays), label=label)
        share.semilogy(STEPS, (1 - decays) * kept_after)
    length.set(xlabel="n", ylabel="1 / (1 - decay)", title="Steps that it looks back")
    share.set(xlabel="step", ylim=(1e-6, 1e-2), title="Share in the average at step 10,000")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(parser.parse_args().out, dpi=100)


if __name__ == "__main__":
    main()
