"""Making a Lightning checkpoint that has the final weights, the live weights and the averages.

This code cannot run in a callback's hook. Lightning reads the weights before it calls any hook. It
calls the module's hook after the hooks of all callbacks, and for `save_weights_only` it calls no
callback at all. So this code wraps `dump_checkpoint`, the one method that makes every checkpoint.

For the words used here, see [Note: when training ends] and [Note: checkpoint hooks].
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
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
from ..._core.model.scan import Scan
from ..._core.torch import aliasing, chunking, dtensor, layouts
from ..._core.torch.module_internals import without_wrappers
from ..._weights.checkpoint_keys import AFTER_TRAINING_KEY, MODEL_IS_AVERAGE
from .._run import Run, tracked_by_any
from . import connector
from .annotations import Trainer
from .connector import Checkpoint
from .keys import LIVE_KEY, NOT_IN_STATE_DICT_KEY, POSTHOC_ENDING
from .nested import tensors_in, with_copies, with_tensors_replaced
from .origins import Origins, StateDict, find_origins, follow_names
from .strategies import on_any_rank, ranks_of, saves_shards

# Lightning's entries that are not searched for moved weights.
_TRAINING_ENTRIES = ("state_dict", "optimizer_states", "lr_schedulers", "loops")
# Lightning's entries into which a hook may move weights. We search them but never change them,
# because they also hold other objects' tensors, such as a callback's own copy of a weight.
_READ_ONLY_ENTRIES = ("callbacks", "hyper_parameters", "datamodule_hyper_parameters")


class _Weights(NamedTuple):
    """The module's state dict before the hooks, once with each set of weights."""

    final: StateDict
    live: StateDict


class _HookEdits(NamedTuple):
    """The changes that the save hooks have made in "state_dict". See [Note: checkpoint hooks].

    Attributes:
        origins: The origin of each key that "state_dict" has after the hooks.
        moved: The old key of each moved weight, by the `id` of the tensor in its new place.
        moved_or_rewritten: The old keys that the live weights and the averages keep as the model
            has them.
    """

    origins: Origins
    moved: dict[int, str]
    moved_or_rewritten: list[str]


def _validated_run(runs: Mapping[str, Run]) -> Run | None:
    """Return the run whose average the trainer evaluates and saves as the model, or None."""
    for run in runs.values():
        if run.decides_final_weights:
            return run
    return None


def dump_weights_only(trainer: Trainer, runs: Mapping[str, Run]) -> Checkpoint:
    """Return a checkpoint that has the final weights alone."""
    run = _validated_run(runs)
    if run is None or not run.has_separate_live_weights:
        return connector.dump(trainer, weights_only=True)
    run.warn_if_final_is_mostly_the_start()
    with run.showing_final():
        checkpoint = connector.dump(trainer, weights_only=True)
        if not run.has_ended:
            _detach_from_the_module(checkpoint, run)
    return checkpoint | {MODEL_IS_AVERAGE: True}


def _detach_from_the_module(checkpoint: Checkpoint, run: Run) -> None:
    """Replace all that shares the module's memory in `checkpoint` by copies.

    The module gets the live weights back before Lightning writes the file.
    """
    entries = _entries_added_by_hooks(checkpoint)
    if "state_dict" in checkpoint:
        entries["state_dict"] = checkpoint["state_dict"]
    checkpoint.update(_copy_swappable_to_host(entries, run))

    # A hook may also have kept the module's memory in a NumPy array, or in an object of its own.
    # `deepcopy` copies those, and the memo makes it skip the tensors that were dealt with above.
    entries = _entries_added_by_hooks(checkpoint)
    memo = {id(tensor): tensor for tensor in tensors_in(entries)}
    checkpoint.update(deepcopy(entries, memo=memo))


def dump_full(trainer: Trainer, runs: Mapping[str, Run], state_key: str | None) -> Checkpoint:
    """Collective. Return a checkpoint to resume from.

    Args:
        trainer: The trainer.
        runs: The run of each callback, by the key of its average in the checkpoint.
        state_key: The `state_key` of the callback that validates, or None if no callback does.
    """
    if not runs:
        return connector.dump(trainer, weights_only=False)
    validated = _validated_run(runs)
    is_sharded = saves_shards(trainer.strategy)
    in_validation = validated is not None and average_of(validated.ema).is_applied

    # Let the hooks find in the module what they would find with no callback. During training that
    # is the live weights, even if this save comes inside a validation.
    if validated and not validated.has_ended:
        weights_for_hooks: AbstractContextManager[None] = validated.showing_live()
    else:
        weights_for_hooks = nullcontext()
    with weights_for_hooks:
        weights = _read_weights(trainer, validated, in_validation)
        stored_averages = _stored_averages(trainer, runs, is_sharded)
        checkpoint = connector.dump_full_with(trainer, weights.final)
        after_hooks = checkpoint.get("state_dict") or {}
        edits = _find_hook_edits(checkpoint, after_hooks, weights, runs)
        if validated and edits.moved:
            _give_final_values(checkpoint, edits.moved, weights.final)
    if is_sharded:
        edits = _edits_of_rank_zero(trainer, edits)

    # In a sharded checkpoint only "state_dict" goes through DCP, and rank 0 pickles the rest. So
    # our sharded entries must go inside "state_dict".
    container = checkpoint["state_dict"] if is_sharded else checkpoint
    if validated:
        live = _as_hooks_would_leave(weights.live, after_hooks, edits.origins)
        for key in edits.moved_or_rewritten:
            live[key] = weights.live[key]
        # A hook may have filled "state_dict" from the module, which held the live weights. So write
        # the final weights into `after_hooks`, which is the checkpoint's own "state_dict".
        after_hooks.update(_as_hooks_would_leave(weights.final, after_hooks, edits.origins))
        container[LIVE_KEY] = live
        absent_keys = [key for key in edits.moved_or_rewritten if key not in after_hooks]
        if absent_keys:
            checkpoint[NOT_IN_STATE_DICT_KEY] = absent_keys
        if validated.has_ended:
            checkpoint[AFTER_TRAINING_KEY] = True
        # This entry makes Lightning warn anyone who resumes without the callback.
        checkpoint.setdefault("callbacks", {})[state_key] = {MODEL_IS_AVERAGE: True}

    def stored_form_of(average: Average) -> dict[str, Any]:
        return _renamed_as_by_hooks(stored_averages[average], weights.live, edits)

    for key, run in runs.items():
        container[key] = stored_form_of(average_of(run.ema))
        if run.posthoc:
            container[key + POSTHOC_ENDING] = run.posthoc.state_with(stored_form_of)
    return checkpoint


def _read_weights(trainer: Trainer, run: Run | None, in_validation: bool) -> _Weights:
    """Collective. Read the module's state dict with each set of weights.

    A set is copied to the host if the module will hold the other set when Lightning writes the
    file.

    Args:
        trainer: The trainer.
        run: The validated run. With None, the two sets are one.
        in_validation: Whether the save was called inside a validation, so that the module will
            hold the average again.
    """
    read_state_dict = trainer.strategy.lightning_module_state_dict
    if run is None:
        state = read_state_dict()
        return _Weights(final=state, live=state)
    if run.has_ended:
        with run.showing_weights_to_resume_from(partial(on_any_rank, trainer)):
            live = _copy_swappable_to_host(read_state_dict(), run)
        return _Weights(final=read_state_dict(), live=live)
    with run.showing_final():
        final = _copy_swappable_to_host(read_state_dict(), run)
    live = read_state_dict()
    if in_validation:
        live = _copy_swappable_to_host(live, run)
    return _Weights(final, live)


def _copy_swappable_to_host(state: StateDict, run: Run) -> StateDict:
    """Return `state` with host copies of the tensors that a change of weights may overwrite.

    The end of a `Run.showing_*` block may overwrite the module's tracked tensors and its buffers.
    """
    average = average_of(run.ema)
    swappable = aliasing.MemoryIndex[str]()
    for entry in average.scan().entries:
        if entry.is_buffer or entry.name in average.tensors:
            swappable.add(entry.tensor, entry.name)

    def is_swappable(tensor: Tensor) -> bool:
        # A hook may have cut a tensor into views, so any overlap counts.
        return bool(swappable.overlapping(tensor))

    return with_copies(state, partial(dtensor.clone, device="cpu"), is_swappable)


def _stored_averages(
    trainer: Trainer, runs: Mapping[str, Run], is_sharded: bool
) -> dict[Average, dict[str, Any]]:
    """Collective. Return the stored form of each of the runs' averages, post-hoc ones included."""
    averages = []
    for run in runs.values():
        averages.append(average_of(run.ema))
        if run.posthoc:
            averages += run.posthoc.averages.values()
    with ranks_of(trainer, "Trainer.save_checkpoint") as ranks:
        return {average: _stored_average(ranks, average, is_sharded) for average in averages}


def _stored_average(ranks: Ranks, average: Average, is_sharded: bool) -> dict[str, Any]:
    """Collective. Return the stored form of `average`, as shards or else whole on rank 0."""
    scan = agreement.scan_together(ranks, average, "save the average", live=True)
    state = average.state(scan, Use.KEEP)
    _refuse_differing_replicas(ranks, scan, state["shadow"])
    if not is_sharded:
        state = mesh_collectives.whole_state(state, keep=ranks.rank == 0)
    metas = (meta for _, meta in ranks.distinct(state["meta"]))
    return state | {"meta": stored_form.merge_metas(metas)}


def _refuse_differing_replicas(ranks: Ranks, scan: Scan, shards: Mapping[str, Tensor]) -> None:
    """Collective. Raise if ranks hold different averages of one chunk of a parameter.

    Only one rank's values would be stored. torch keeps the replicas within one mesh equal, so only
    parameters whose mesh does not span all ranks are compared.
    """
    to_compare = {}
    for name, shard in shards.items():
        if not scan.by_name[name].is_buffer and layouts.mesh_size(shard) < ranks.size:
            to_compare[name] = Held(shard, dict(chunking.chunks(name, shard)), compare=True)
    assignment = replicas.assign(ranks, replicas.claims(ranks, to_compare))
    replicas.refuse_differing(assignment.differing)


def _entries_added_by_hooks(checkpoint: Checkpoint) -> Checkpoint:
    """Return the entries of `checkpoint` that we may change, as a new dict.

    Apart from what hooks have added, these include Lightning's small entries, such as "epoch".
    """
    left_out = _TRAINING_ENTRIES + _READ_ONLY_ENTRIES
    return {key: value for key, value in checkpoint.items() if key not in left_out}


def _find_hook_edits(
    checkpoint: Checkpoint, after_hooks: StateDict, weights: _Weights, runs: Mapping[str, Run]
) -> _HookEdits:
    """Compare `after_hooks`, the "state_dict" that the hooks have left, with `weights`."""
    # A hook gets the final weights in "state_dict", and can read the live weights from the module.
    both_sets = [weights.final, weights.live]
    origins = find_origins(after_hooks, before=both_sets, seen_by_hooks=both_sets)
    averaged_keys = _averaged_keys(weights.live, runs)
    gone_keys = averaged_keys - set(origins.values())
    moved = _find_moved_weights(checkpoint, gone_keys, weights)

    # In two cases, no key that is gone counts as dropped. If every averaged weight is gone, a hook
    # must have put them into a file of its own. And if a hook has computed tensors, any weight that
    # is gone may have been rewritten into those tensors.
    if gone_keys == averaged_keys or _has_computed_tensors(after_hooks, origins):
        moved_or_rewritten = gone_keys
    else:
        moved_or_rewritten = set(moved.values())
    return _HookEdits(origins, moved, sorted(moved_or_rewritten))


def _edits_of_rank_zero(trainer: Trainer, edits: _HookEdits) -> _HookEdits:
    """Collective. Return `edits` with the keys that rank 0 has found.

    All ranks must store the same keys. But a rank may find other origins, because an empty shard
    is equal to any other empty shard.
    """
    origins, keys = trainer.strategy.broadcast((edits.origins, edits.moved_or_rewritten))
    return edits._replace(origins=origins, moved_or_rewritten=keys)


def _averaged_keys(state: StateDict, runs: Mapping[str, Run]) -> set[str]:
    """Return the keys of `state` whose tensors are tracked by any of the runs."""
    tracked_names = tracked_by_any(runs.values())
    return {key for key in state if without_wrappers(key) in tracked_names}


def _has_computed_tensors(after_hooks: StateDict, origins: Origins) -> bool:
    computed_keys = after_hooks.keys() - origins
    return any(isinstance(after_hooks[key], Tensor) for key in computed_keys)


def _find_moved_weights(
    checkpoint: Checkpoint, gone_keys: set[str], weights: _Weights
) -> dict[int, str]:
    """Search the other entries of the checkpoint for the weights that are gone from "state_dict".

    Returns:
        The old key of each weight that was found, by the `id` of the tensor in its new place.
    """
    if not gone_keys:
        return {}
    gone_weights = []
    for state in (weights.final, weights.live):
        gone_weights.append({key: value for key, value in state.items() if key in gone_keys})
    searched: list[object] = [_entries_added_by_hooks(checkpoint)]
    searched.extend(checkpoint.get(key) for key in _READ_ONLY_ENTRIES)
    # `find_origins` takes a state dict, so each tensor gets its `id` as a key.
    tensors_by_id = {str(id(tensor)): tensor for tensor in tensors_in(searched)}
    origins = find_origins(tensors_by_id, before=gone_weights, seen_by_hooks=gone_weights)
    return {int(tensor_id): old_key for tensor_id, old_key in origins.items()}


def _give_final_values(checkpoint: Checkpoint, moved: Mapping[int, str], final: StateDict) -> None:
    """Replace each moved weight by its final value, in the entries that hooks have added.

    A hook may have read the weight from the module, which holds the live value. Without this step,
    `load_from_checkpoint` would make one model of live and averaged weights.
    """

    def final_value(tensor: Tensor) -> Tensor:
        old_key = moved.get(id(tensor))
        if old_key is None:
            return tensor
        return final[old_key].to(tensor.dtype)

    checkpoint.update(with_tensors_replaced(_entries_added_by_hooks(checkpoint), final_value))


def _as_hooks_would_leave(
    state: StateDict, after_hooks: dict[str, Any], origins: Origins
) -> dict[str, Any]:
    """Return `state` with the renames, drops and casts that the hooks have made in `after_hooks`.

    A computed key has no origin in `state`, so it keeps its value from `after_hooks`.
    """
    result = copy(after_hooks)  # `copy` keeps the state dict's `_metadata`, the modules' versions
    for key, origin in origins.items():
        value = state[origin]
        if isinstance(value, Tensor):
            value = value.to(after_hooks[key].dtype)
        result[key] = value
    return result


def _renamed_as_by_hooks(
    stored_average: Mapping[str, Any], before_hooks: StateDict, edits: _HookEdits
) -> dict[str, Any]:
    """Return an average's stored form with the renames and drops that the hooks have made."""
    origins = edits.origins | {key: key for key in edits.moved_or_rewritten}
    names = set(stored_form.tensor_names(stored_average))
    return stored_form.renamed(stored_average, follow_names(names, before_hooks, origins))
