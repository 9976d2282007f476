"""Writing one DCP folder with all ranks, whole or not at all."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from .. import collective
from ..errors import EMAError, cause
from . import catalog, manifest


class _Files(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except Exception as error:
            # DCP pickles the error for the other ranks, which drops the OSError behind it.
            raise EMAError(cause(error)) from None


def write(
    state: dict[str, Any],
    path: Path,
    fields: Callable[[], dict[str, Any]],
    group: collective.Group = None,
) -> None:
    """Collective. Store `state` at `path`, with the manifest `fields` that rank 0 gives."""
    doing = f"save {path}"
    known, stage = collective.on_rank_zero(lambda: (fields(), catalog.begin(path)), doing, group)
    try:
        _write_shards(state, stage, doing, group)
        collective.on_rank_zero(lambda: _finish(stage, path, known), doing, group)
    except EMAError:  # raised on every rank; after anything else, the next save clears up
        collective.on_rank_zero(lambda: shutil.rmtree(stage, ignore_errors=True), doing, group)
        raise


def _write_shards(state: dict[str, Any], stage: Path, doing: str, group: collective.Group) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)
    try:
        dcp.save(
            state,
            # Copying ahead would use a CUDA stream, from a thread that has no device set.
            storage_writer=_Files(stage, per_thread_copy_ahead=0),
            # Buffers such as BatchNorm's differ by rank. Export takes rank 0's too.
            planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
            process_group=group,
        )
    except dcp.CheckpointException as error:
        rank, (failure, _) = min(error.failures.items())
        raise EMAError(
            f"Could not {doing}: {cause(failure)} (on rank {rank}). "
            "Earlier checkpoints are untouched; mend the cause and save again."
        ) from error


def _finish(stage: Path, path: Path, fields: dict[str, Any]) -> None:
    places = dcp.FileSystemReader(stage).read_metadata().storage_data.values()
    for name in {place.relative_path for place in places}:
        if not (stage / name).is_file():
            raise EMAError(
                f"Rank 0 cannot see {name}, which another rank wrote for {path}. Save to a file "
                "system that all ranks share."
            )
    manifest.write(stage, **fields)
    catalog.commit(stage, path)
