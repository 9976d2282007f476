"""Loading a Lightning checkpoint's weights and averages, around the module's own hook.

This code cannot run in a callback's hook, because Lightning calls the module's `on_load_checkpoint`
before that of any callback. So it wraps `restore_model`, the method that calls the module's hook
and loads the weights. See [Note: loading a Lightning checkpoint].
"""

from collections.abc import Callable, Mapping

from .._run import Run
from .annotations import Trainer
from .model_parallel_load import ModelParallelLoad
from .strategies import is_model_parallel, ranks_of
from .whole_load import WholeLoad


def load_checkpoint(
    trainer: Trainer, get_runs: Callable[[], Mapping[str, Run]], validates: bool
) -> None:
    """Collective. Load the checkpoint that the trainer has read.

    For `fit`, the module then holds the live weights. For an evaluation, the module and the runs
    are left as if training had ended at that checkpoint.

    Args:
        trainer: The trainer.
        get_runs: Returns each callback's run, by the key of its average in a checkpoint. It may
            make new averages, so it is called only after the module's weights are loaded.
        validates: Whether the trainer evaluates the average of one of the callbacks.
    """
    load_class = ModelParallelLoad if is_model_parallel(trainer.strategy) else WholeLoad
    with ranks_of(trainer, "loading ckpt_path") as ranks:
        load_class(trainer, ranks, validates).execute(get_runs)
