"""`EMA.export()`: writing the average of a running job to a file or a folder."""

import time
from typing import cast

import torch

from .._base import arguments
from .._base.arguments import StrPath
from .._comm.ranks import Ranks
from .._core.average.average import Average
from .._core.torch import pinned_memory
from .._process import report
from ..errors import EMAError
from .averaged_state import AveragedState, ExportOptions, ModelValues, averaged_values
from .file_names import is_folder
from .gather import GatheredWeights
from .huggingface.folder import ModelFolder
from .writer import ExportWriter


class Export:
    """Making one is collective, and checks all that can be checked before a file is touched.

    `source` is an average, or for a trainer's `save_model`, a model with the values that it has.
    """

    def __init__(
        self,
        ranks: Ranks,
        source: Average | ModelValues,
        path: StrPath,
        max_shard_size: int | str,
        options: ExportOptions,
    ) -> None:
        self._began = time.perf_counter()

        def read() -> dict[str, object]:
            return {
                "path": arguments.path("path", path),
                "max_shard_size": arguments.byte_size("max_shard_size", max_shard_size),
                **options.checked(),
            }

        self.path, self._limit, self._dtype, *_ = ranks.agree_on(read)
        self._where, self._doing = self.path.absolute(), f"export to {self.path}"
        self._position = None
        if isinstance(source, Average):
            average, self._position = source, source.position
            source = averaged_values(ranks, average, self._doing)
            average.warn_if_mostly_the_start()
        state = AveragedState(ranks, source, options, self._doing)
        self._folder = state.describe_folder() if is_folder(self.path) else ModelFolder()
        state.select(ranks.broadcast(self._folder.sources()))
        self._shards = state.share_out()

    def copy_to_host(self) -> None:
        """Afterwards, training may go on."""
        own, specs = self._shards.own, self._shards.specs
        held = [(key, chunk) for key in own for chunk in own[key]]
        copies = pinned_memory.host_copies(
            [(own[key][c], cast(torch.dtype, specs[key].dtype)) for key, c in held]
        )
        for (key, chunk), copy in zip(held, copies, strict=True):
            own[key][chunk] = copy

    def write(self, ranks: Ranks) -> None:
        """Collective."""
        weights = GatheredWeights(ranks, self._shards)
        del self._shards  # so that `weights.release()` frees them
        outputs: list[ExportWriter] = []  # on rank 0

        def begin() -> list[str]:
            outputs.append(
                ExportWriter(
                    self._where,
                    weights.specs,
                    self._limit,
                    self._folder,
                    self._dtype,
                    self._position,
                )
            )
            outputs[0].begin()
            return outputs[0].reads

        def stream() -> None:
            try:
                outputs[0].write(weights)
            finally:
                weights.stop()

        def discard() -> None:
            while outputs:
                outputs.pop().discard()

        def commit() -> None:
            outputs[0].commit()
            size = outputs[0].nbytes
            discard()
            step = self._position.step if self._position else None
            report.done("Exported", self.path, step, size, self._began)

        try:
            reads = ranks.on_rank_zero(begin, self._doing)
            ranks.together(lambda: weights.prepare(reads), self._doing)
            ranks.together(weights.serve if ranks.rank else stream, self._doing)
            ranks.on_rank_zero(commit, self._doing)
        except EMAError as error:
            ranks.clean_up_after(error, discard)
            raise
        finally:
            discard()
            weights.release()
