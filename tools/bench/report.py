"""The rows as a table, as JSON and as a plot."""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from .measure import Row

PEERS = "swa_utils", "ema-pytorch", "diffusers", "full_tensor()"


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cells(row: Row) -> list[str]:
    spread = "{} to {}".format(*map(_figure, row.spread)) if row.spread else ""
    bound = f"≤ {row.at_most:g}" if row.at_most is not None else f"≥ {row.at_least}"
    target = "" if row.met is None else f"{bound}: {'met' if row.met else '**missed**'}"
    ms = "" if row.ms is None else _figure(row.ms)
    return [row.what, f"{_figure(row.value)} {row.unit}", spread, ms, target]


def table(rows: list[Row]) -> str:
    lines = [["case", "what", "result", "quartiles", "ms", "target"], ["---"] * 6]
    for case, group in groupby(rows, lambda row: row.case):
        lines += [["" if index else case, *_cells(row)] for index, row in enumerate(group)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """The updates that have a limit to be compared with."""
    raced = [row for row in rows if row.unit.endswith("lerp_") and "simulation" not in row.case]
    groups = [list(group) for _, group in groupby(raced, lambda row: row.case)]
    if not groups:
        return
    from matplotlib.figure import Figure  # the cases of `make test-gpu` need no plot

    figure = Figure(figsize=(8, 1 + 0.3 * len(raced) + 0.4 * len(groups)), layout="constrained")
    heights = [len(group) for group in groups]
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, group in zip(panels, groups, strict=True):
        names, values = [row.what for row in group], [row.value for row in group]
        colors = ["silver" if name.startswith(PEERS) else "tab:blue" for name in names]
        below, above = zip(
            *((r.value - r.spread[0], r.spread[1] - r.value) for r in group), strict=True
        )
        bars = axes.barh(names, values, color=colors, xerr=[below, above], log=True)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
        axes.axvline(1, color="black", lw=0.8)
        axes.invert_yaxis()
        axes.set_title(f"{group[0].case} ({group[0].unit})", loc="left", fontsize=10)
    panels[-1].set_xlim(0.5, 2.2 * max(row.value for row in raced))
    panels[-1].set_xlabel("time of one update over its limit; fsdp_ema in blue")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)


def write(rows: list[Row], machine: dict[str, str], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    heading = ", ".join(f"{key} {value}" for key, value in machine.items())
    (out / "results.md").write_text(f"{heading}\n\n{table(rows)}\n", encoding="utf-8")
    results = [asdict(row) | {"met": row.met} for row in rows]
    (out / "results.json").write_text(json.dumps({"machine": machine, "rows": results}, indent=1))
    plot(rows, f"{machine['device']}, torch {machine['torch']}", out / "update.png")
