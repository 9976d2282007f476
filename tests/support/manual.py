"""Runs the examples in the README and in docs/, so that they cannot go stale."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_example(page, heading, **names):
    """Run the Python blocks under `heading` with `names` as their globals, and return those."""
    after_heading = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    section = re.split(r"\n##+ ", after_heading)[0]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(compile(block, f"{page}: {heading}", "exec"), names)
    return names
