"""The only file that uses Lightning's private checkpoint connector and `Trainer._run_stage`.

We replace methods on the instances only. So Lightning's own code is still on the classes, and
`type(connector).method(connector)` calls it.
"""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

from .annotations import Trainer

# A Lightning checkpoint in memory. Hooks may add entries of any type.
Checkpoint = dict[str, Any]


def replace_dump_and_restore(
    trainer: Trainer, dump: Callable[..., Checkpoint], restore: Callable[[Trainer], None]
) -> None:
    """Replace the connector's methods that make a checkpoint and that load its weights.

    The trainer then calls `dump(trainer, weights_only)` in place of `dump_checkpoint`, and
    `restore(trainer)` in place of `restore_model`.
    """
    connector = trainer._checkpoint_connector
    connector.dump_checkpoint = partial(dump, trainer)
    connector.restore_model = partial(restore, trainer)


def call_after_the_loop(trainer: Trainer, call: Callable[[Trainer], None]) -> None:
    """Have the trainer make `call(trainer)` after its loop, and before any `on_fit_end` hook."""
    trainer._run_stage = partial(_run_stage_and_call, trainer, call)


def _run_stage_and_call(trainer: Trainer, call: Callable[[Trainer], None]) -> object:
    results = type(trainer)._run_stage(trainer)
    call(trainer)
    return results


def dump(trainer: Trainer, weights_only: bool) -> Checkpoint:
    """Make a checkpoint with Lightning's own code, which runs the hooks."""
    connector = trainer._checkpoint_connector
    return type(connector).dump_checkpoint(connector, weights_only)


def dump_full_with(trainer: Trainer, state_dict: Mapping[str, object]) -> Checkpoint:
    """Make a full checkpoint with Lightning's own code, with `state_dict` as the module's weights.

    The hooks get a shallow copy, so `state_dict` keeps its keys whatever they drop or rename.
    """
    connector = trainer._checkpoint_connector
    with patch.object(connector, "_get_lightning_module_state_dict", partial(copy, state_dict)):
        return dump(trainer, weights_only=False)


def checkpoint_being_loaded(trainer: Trainer) -> Checkpoint:
    """Return the dict that the load hooks will get. It is empty if there is no `ckpt_path`."""
    return trainer._checkpoint_connector._loaded_checkpoint


def restore_model(trainer: Trainer) -> None:
    """Call the module's `on_load_checkpoint` and load the weights, with Lightning's own code."""
    connector = trainer._checkpoint_connector
    type(connector).restore_model(connector)
