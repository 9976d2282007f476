"""Loading a Lightning checkpoint's weights and averages, around the module's own hook.

Lightning calls `on_load_checkpoint` of the module before that of any callback. So this code does
not run in a hook. It wraps `restore_model`, which calls the module's hook and loads the weights.
See [Note: checkpoint hooks].
"""

from collections.abc import Callable, Mapping
from typing import Any

from .._run import Run
from .model_parallel_load import ModelParallelLoad
from .strategies import (
    is_model_parallel,
    ranks_of,
)
from .whole_load import WholeLoad


def load_checkpoint(
    trainer: Any, get_runs: Callable[[], Mapping[str, Run]], validates: bool
) -> None:
    """Collective. Load the checkpoint that the trainer has read.

    For `fit`, the module then holds the live weights. Otherwise it is as if training had ended.

    Args:
        trainer: The trainer.
        get_runs: Gives each callback's run by its key. It is called once the weights are loaded.
        validates: Whether a callback has the trainer evaluate its average.
    """
    kind = ModelParallelLoad if is_model_parallel(trainer.strategy) else WholeLoad
    with ranks_of(trainer, "loading ckpt_path") as ranks:
        kind(trainer, ranks, validates).run(get_runs)
