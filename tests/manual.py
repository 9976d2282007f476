"""Runs the examples in the README and in docs/, so that they cannot go stale."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def examples(page, heading=None):
    """The Python blocks of a page, or of one section of it."""
    text = (ROOT / page).read_text()
    if heading:
        text = re.split(r"\n##+ ", text.split(f"# {heading}\n")[1])[0]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run_example(page, heading, **names):
    """Runs a section's blocks with these names given, and returns all the names."""
    blocks = examples(page, heading)
    assert blocks
    for block in blocks:
        exec(compile(block, f"{page}: {heading}", "exec"), names)
    return names
