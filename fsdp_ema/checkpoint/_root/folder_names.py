"""The names of checkpoints, snapshots and markers in a root folder."""

import re

# The first four are regular expressions.

# A checkpoint. On a disk, an old checkpoint has the suffix `.replaced` while a new one takes its
# name. See [Note: committing a checkpoint].
CHECKPOINT = r"step-(\d+)(?:\.replaced)?"
# A snapshot of post-hoc averages.
SNAPSHOT = r"step-(\d+)-[0-9a-f]{8}"
# The word that stands before the step in any tool's name for a checkpoint.
STEP_WORD = r"(?:step|checkpoint|iter)[-_=]?"
# A folder with the frozen parameters that post-hoc snapshots refer to.
FROZEN = r"frozen-[0-9a-f]{8}"

# The prefix of a marker in an object store. The empty object `.unfinished-step-5` says that the
# folder `step-5` may hold unfinished work.
UNFINISHED = ".unfinished-"
# The file that sums up the manifests of a root in an object store. See `catalog.py`.
SUMMARY = ".catalog.json"


def step_in(name: str) -> int:
    """Return the step in any tool's name, such as `step-800` or `checkpoint-800.pt`.

    The step is the last number that follows a `STEP_WORD`, or else the first number in the name.
    Return -1 if the name has no number.
    """
    labelled_numbers = re.findall(rf"{STEP_WORD}(\d+)", name)
    if labelled_numbers:
        return int(labelled_numbers[-1])
    numbers = re.findall(r"\d+", name)
    if numbers:
        return int(numbers[0])
    return -1
