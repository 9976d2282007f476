"""Making a Lightning checkpoint that has the final weights, the live ones and the averages.

Lightning reads the weights before it calls any hook, calls the module's hook after those of all
callbacks, and for `save_weights_only` calls no callback at all. So this code does not run in a
hook. It wraps `dump_checkpoint`, the one method that makes every checkpoint.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._comm import agreement, mesh_collectives, replicas
from ..._comm.ranks import Ranks
from ..._comm.replicas import Held
from ..._core.average import stored_form
from ..._core.average.average import Average, Use
from ..._core.average.holder import average_of
from ..._core.torch import aliasing, chunking, dtensor, layouts
from ..._core.torch.module_internals import without_wrappers
from ..._weights.checkpoint_keys import AFTER_TRAINING_KEY, MODEL_IS_AVERAGE
from .._run import Run
from . import connector
from .connector import Checkpoint
from .keys import LIVE_KEY, NOT_IN_STATE_DICT_KEY
from .nested import tensors_in, with_copies, with_tensors_replaced
from .origins import Origins, StateDict, find_origins, follow_names
from .strategies import (
    on_any_rank,
    ranks_of,
    saves_shards,
)

# Entries that are not searched for moved weights.
_TRAINING_STATE = ("state_dict", "optimizer_states", "lr_schedulers", "loops")
# A hook may put weights into these. But they also have tensors of others, so we change none.
_OTHERS_STATE = ("callbacks", "hyper_parameters", "datamodule_hyper_parameters")


class _Weights(NamedTuple):
    """The module's state dict, once with each set of weights."""

    final: StateDict
    live: StateDict


def _validated(runs: Mapping[str, Run]) -> Run | None:
    return next((run for run in runs.values() if run.decides_final_weights), None)


def dump_weights_only(trainer: Any, runs: Mapping[str, Run]) -> Checkpoint:
    """Return a checkpoint that has the final weights alone."""
    run = _validated(runs)
    if run is None or not run.has_two_sets:
        return connector.dump(trainer, weights_only=True)
    run.warn_if_final_is_mostly_the_start()
    with run.showing_final():
        checkpoint = connector.dump(trainer, weights_only=True)
        if not run.has_ended:
            _detach_from_the_module(checkpoint, run)
    return checkpoint | {MODEL_IS_AVERAGE: True}


def _detach_from_the_module(checkpoint: Checkpoint, run: Run) -> None:
    """Copy whatever shares the module's memory, which is about to get the live weights back."""
    entries = _entries_from_hooks(checkpoint)
    if "state_dict" in checkpoint:
        entries["state_dict"] = checkpoint["state_dict"]
    checkpoint.update(_outlasting_the_block(entries, run))
    # A hook may also keep that memory in a NumPy array, or in an object of its own.
    entries = _entries_from_hooks(checkpoint)
    checkpoint.update(deepcopy(entries, memo={id(each): each for each in tensors_in(entries)}))


def dump_full(trainer: Any, runs: Mapping[str, Run], state_key: str | None) -> Checkpoint:
    """Collective. Return a checkpoint to resume from.

    Args:
        trainer: The trainer.
        runs: The run of each callback, by its key in a checkpoint.
        state_key: The `state_key` of the callback that validates.
    """
    if not runs:
        return connector.dump(trainer, weights_only=False)
    run, is_sharded = _validated(runs), saves_shards(trainer.strategy)
    in_validation = run is not None and average_of(run.ema).is_applied
    # Hooks find in the module what they would find with no callback.
    with run.showing_live() if run and not run.has_ended else nullcontext():
        weights = _read_weights(trainer, run, in_validation)
        with ranks_of(trainer, "Trainer.save_checkpoint") as ranks:
            states = {
                key: _stored_state(ranks, average_of(each.ema), is_sharded)
                for key, each in runs.items()
            }
        checkpoint = connector.dump_full_with(trainer, weights.final)
        after_hooks = checkpoint.get("state_dict") or {}
        both = [weights.final, weights.live]
        origins = find_origins(after_hooks, before=both, seen_by_hooks=both)
        averaged_keys = _averaged_keys(weights.live, runs)
        gone_keys = averaged_keys - set(origins.values())  # dropped, moved or rewritten
        moved = _find_moved_weights(checkpoint, gone_keys, weights)
        # `stored_otherwise` has the keys that hooks have moved or rewritten. We cannot do that to
        # the live weights and the average, so both keep these keys as the model has them. If every
        # trained weight is gone, a hook must have put them into a file of its own.
        keeps_all = gone_keys == averaged_keys or _has_computed_tensors(after_hooks, origins)
        stored_otherwise = sorted(gone_keys if keeps_all else set(moved.values()))
        if run and moved:
            _give_final_values(checkpoint, moved, weights.final)
    if is_sharded:  # an empty shard equals any other, and all ranks must store the same keys
        origins, stored_otherwise = trainer.strategy.broadcast((origins, stored_otherwise))

    kept = origins | {key: key for key in stored_otherwise}
    # Only the state dict goes through DCP. The rest is pickled by rank 0.
    holder = checkpoint["state_dict"] if is_sharded else checkpoint
    if run:
        live = _as_hooks_would_leave(weights.live, after_hooks, origins)
        live.update({key: weights.live[key] for key in stored_otherwise})
        after_hooks.update(_as_hooks_would_leave(weights.final, after_hooks, origins))
        holder[LIVE_KEY] = live
        if absent := [key for key in stored_otherwise if key not in after_hooks]:
            checkpoint[NOT_IN_STATE_DICT_KEY] = absent
        if run.has_ended:
            checkpoint[AFTER_TRAINING_KEY] = True
        # With an entry here, Lightning warns whoever resumes without this callback.
        checkpoint.setdefault("callbacks", {})[state_key] = {MODEL_IS_AVERAGE: True}
    for key, state in states.items():
        new_names = follow_names(set(stored_form.tensor_names(state)), weights.live, kept)
        holder[key] = stored_form.renamed(state, new_names)
    return checkpoint


def _read_weights(trainer: Any, run: Run | None, in_validation: bool) -> _Weights:
    """Collective. Read the module's state dict with each set of weights.

    A set is copied to the host if the module will hold the other when Lightning writes the file.
    """
    read = trainer.strategy.lightning_module_state_dict
    if run is None:
        state = read()
        return _Weights(final=state, live=state)
    if run.has_ended:
        with run.showing_start_of_training(partial(on_any_rank, trainer)):
            live = _outlasting_the_block(read(), run)
        return _Weights(final=read(), live=live)
    with run.showing_final():
        final = _outlasting_the_block(read(), run)
    return _Weights(final, live=_outlasting_the_block(read(), run) if in_validation else read())


def _outlasting_the_block(state: Any, run: Run) -> dict[str, Any]:
    """Return `state` with host copies of what the end of a `showing_*` block may overwrite."""
    average = average_of(run.ema)
    changing = aliasing.MemoryIndex[str]()
    for entry in average.scan().entries:
        if entry.is_buffer or entry.name in average.tensors:
            changing.add(entry.tensor, entry.name)
    clone_to_host = partial(dtensor.clone, device="cpu")
    # A hook may have cut a tensor into views, so any overlap counts.
    return with_copies(state, clone_to_host, lambda value: bool(changing.overlapping(value)))


def _stored_state(ranks: Ranks, average: Average, is_sharded: bool) -> dict[str, Any]:
    """Collective. Return the stored form of `average`, as shards or whole on rank 0."""
    scan = agreement.scan_together(ranks, average, "save the average", live=True)
    state = average.state(scan, Use.KEEP)
    held = {
        name: Held(shard, dict(chunking.chunks(name, shard)), compare=True)
        for name, shard in state["shadow"].items()
        if not scan.by_name[name].is_buffer and layouts.mesh_size(shard) < ranks.size
    }
    replicas.refuse_differing(replicas.assign(ranks, replicas.claims(ranks, held)).differing)
    if not is_sharded:
        state = mesh_collectives.whole_state(state, keep=ranks.rank == 0)
    metas = (meta for _, meta in ranks.distinct(state["meta"]))
    return state | {"meta": stored_form.merge_metas(metas)}


def _entries_from_hooks(checkpoint: Checkpoint) -> Checkpoint:
    lightnings_own = _TRAINING_STATE + _OTHERS_STATE
    return {key: value for key, value in checkpoint.items() if key not in lightnings_own}


def _averaged_keys(state: StateDict, runs: Mapping[str, Run]) -> set[str]:
    averaged = {name for run in runs.values() for name in average_of(run.ema).tensors}
    return {key for key in state if without_wrappers(key) in averaged}


def _find_moved_weights(
    checkpoint: Checkpoint, gone_keys: set[str], weights: _Weights
) -> dict[int, str]:
    """Find the weights that are gone from "state_dict" in the other entries of the checkpoint.

    Returns:
        The key that each had in "state_dict", by the `id` of the tensor where it is now.
    """
    if not gone_keys:
        return {}
    gone = [{key: value for key, value in state.items() if key in gone_keys} for state in weights]
    entries = [_entries_from_hooks(checkpoint), *map(checkpoint.get, _OTHERS_STATE)]
    elsewhere = {str(id(each)): each for each in tensors_in(entries)}
    return {int(label): key for label, key in find_origins(elsewhere, gone, gone).items()}


def _give_final_values(checkpoint: Checkpoint, moved: Mapping[int, str], final: StateDict) -> None:
    """Store the final value of each moved weight, where a hook has read the module's live one.

    Otherwise `load_from_checkpoint` would make one model of live and averaged weights.
    """

    def final_value(tensor: Tensor) -> Tensor:
        key = moved.get(id(tensor))
        return tensor if key is None else final[key].to(tensor.dtype)

    checkpoint.update(with_tensors_replaced(_entries_from_hooks(checkpoint), final_value))


def _has_computed_tensors(after_hooks: StateDict, origins: Origins) -> bool:
    return any(isinstance(after_hooks[key], Tensor) for key in after_hooks.keys() - origins)


def _as_hooks_would_leave(state: StateDict, after_hooks: Any, origins: Origins) -> dict[str, Any]:
    """Return `after_hooks`, with the value that `state` has for each key with an origin."""
    result = copy(after_hooks)  # which keeps the modules' versions in `_metadata`
    for key, origin in origins.items():
        value = state[origin]
        result[key] = value.to(after_hooks[key].dtype) if isinstance(value, Tensor) else value
    return result
