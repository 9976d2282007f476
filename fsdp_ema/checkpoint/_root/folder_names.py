"""The names of checkpoints, snapshots and markers in a root folder."""

import re

CHECKPOINT = r"step-(\d+)(?:\.replaced)?"
SNAPSHOT = r"step-(\d+)-[0-9a-f]{8}"
STEP_WORD = r"(?:step|checkpoint|iter)[-_=]?"  # what stands before the step in any tool's name
FROZEN = r"frozen-[0-9a-f]{8}"
# In a store, an empty object that says: the folder of this name may hold unfinished work.
UNFINISHED = ".unfinished-"
SUMMARY = ".catalog.json"


def step_in(name: str) -> int:
    """The step in any tool's name, such as step-800 or checkpoint-800.pt. -1 if it has none."""
    numbers = re.findall(rf"{STEP_WORD}(\d+)", name) or re.findall(r"\d+", name)[:1]
    return int(numbers[-1]) if numbers else -1
