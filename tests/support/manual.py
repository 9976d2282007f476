"""Runs the examples in the README and in docs/, so that they cannot go stale."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_example(page, heading, **names):
    """Runs a section's blocks with these names given, and returns all the names."""
    section = re.split(r"\n##+ ", (ROOT / page).read_text().split(f"# {heading}\n")[1])[0]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(compile(block, f"{page}: {heading}", "exec"), names)
    return names
