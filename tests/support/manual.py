"""Runs the examples in the README and in docs/, so that they cannot go stale."""

import os
import re
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from reference import Reference

ROOT = Path(__file__).parents[2]


def examples(page, heading, language="python"):
    """Return the code blocks between `heading` and the next heading."""
    text = (ROOT / page).read_text()
    _, after_heading = re.split(rf"^#+ {re.escape(heading)}\n", text, flags=re.MULTILINE)
    section = re.split(r"\n##+ ", after_heading)[0]
    blocks = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    assert blocks
    return blocks


def run_example(page, heading, **names):
    """Run the Python blocks under `heading` with `names` as their globals, and return those."""
    for block in examples(page, heading):
        exec(compile(block, f"{page}: {heading}", "exec"), names)
    return names


def run_script(script, find_model, decay):
    """Run a whole script, which is given nothing. Return its globals and a reference average.

    The reference follows `find_model(globals)` through each step of any optimizer.
    """
    names = {"__name__": "__main__"}
    reference = None

    def before_step(*_):
        nonlocal reference
        reference = reference or Reference(find_model(names), decay)

    def after_step(*_):
        reference.update()

    with (
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(after_step),
    ):
        exec(compile(script, "train.py", "exec"), names)
    return names, reference


def as_under_torchrun():
    """Leave the test's process group, and set this rank up for good as torchrun would.

    Return the store that stands for torchrun's. Keep it until the script has ended.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    port = [store.port]
    dist.broadcast_object_list(port)  # all ranks use the store of rank 0
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port[0]))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    return store
