"""`EMA.export()`: writing the average of a running job to a file or a folder."""

import time

from .._base import arguments
from .._base.arguments import StrPath
from .._comm.ranks import Ranks
from .._core.average.average import Average
from .._core.torch import pinned_memory
from .._process import report
from ..errors import EMAError
from .averaged_state import AveragedState, ExportOptions, ModelValues, averaged_values
from .file_names import names_a_folder
from .gather import GatheredWeights
from .huggingface.folder import ModelFolder
from .writer import ExportWriter


class Export:
    """One rank's part in one export.

    The constructor is collective. It checks the arguments and the values, and runs the transform.
    Then `write` checks the destination and that the file format can hold each value, and makes the
    files. An export in the background calls `copy_to_host` in between, and only the errors of
    `write` go to its future.

    Args:
        subject: What to export: an average, or for a trainer's `save_model`, a model with the
            values that it has.
    """

    def __init__(
        self,
        ranks: Ranks,
        subject: Average | ModelValues,
        path: StrPath,
        max_shard_size: int | str,
        options: ExportOptions,
    ) -> None:
        self._start_time = time.perf_counter()

        def read_arguments() -> dict[str, object]:
            return {
                "path": arguments.path("path", path),
                "max_shard_size": arguments.byte_size("max_shard_size", max_shard_size),
                **options.checked(),
            }

        # The values come back in the order of that dict, where `dtype` is the first of the options.
        self.path, self._max_shard_size, self._dtype, *_ = ranks.agree_on(read_arguments)
        self._absolute_path = self.path.absolute()
        self._doing = f"export to {self.path}"

        self._position = None  # the step count for the files' headers; only an average has one
        if isinstance(subject, Average):
            self._position = subject.position
            model = averaged_values(ranks, subject, self._doing)
            subject.warn_if_mostly_the_start()
        else:
            model = subject

        state = AveragedState(ranks, model, options, self._doing)
        self._folder = state.describe_folder() if names_a_folder(self.path) else ModelFolder()
        # Only rank 0 has the folder's description, so it tells the others which keys are needed.
        state.select(ranks.broadcast(self._folder.sources()))
        self._shards = state.assign_shards()

    def copy_to_host(self) -> None:
        """Replace the shards that this rank sends with host copies, so that training may go on."""
        to_send = self._shards.to_send
        places = []
        originals = []  # the values at each place, with the dtype to write
        for key, chunks in to_send.items():
            dtype = self._shards.specs[key].dtype
            assert dtype
            for chunk, values in chunks.items():
                places.append((key, chunk))
                originals.append((values, dtype))
        copies = pinned_memory.host_copies(originals)
        for (key, chunk), copy in zip(places, copies, strict=True):
            to_send[key][chunk] = copy

    def write(self, ranks: Ranks) -> None:
        """Collective. Send the shards to rank 0, which writes and commits the files.

        See [Note: gathering on rank 0] and [Note: committing an export].
        """
        weights = GatheredWeights(ranks, self._shards)
        del self._shards  # so that `weights.release()` frees the shards
        # Rank 0's one writer, from `begin` until `discard`. The list is empty on the other ranks.
        writers: list[ExportWriter] = []

        def begin() -> list[str]:
            """Prepare the destination, and return the keys in the order in which they are read."""
            writer = ExportWriter(
                self._absolute_path,
                weights.specs,
                self._max_shard_size,
                self._folder,
                self._dtype,
                self._position,
            )
            writers.append(writer)
            writer.begin()
            return writer.keys_to_read()

        def transfer() -> None:
            """Write the files on rank 0, while the other ranks send their shards."""
            if ranks.rank != 0:
                weights.serve()
                return
            try:
                writers[0].write(weights)
            finally:
                weights.stop()

        def discard() -> None:
            """Clear away what is not committed, and unlock. A second call does nothing."""
            while writers:
                writers.pop().discard()

        def commit() -> None:
            writers[0].commit()
            nbytes = writers[0].nbytes
            discard()
            step = self._position.step if self._position else None
            report.log_done("Exported", self.path, step, nbytes, self._start_time)

        try:
            keys = ranks.on_rank_zero(begin, self._doing)
            ranks.together(lambda: weights.prepare(keys), self._doing)
            ranks.together(transfer, self._doing)
            ranks.on_rank_zero(commit, self._doing)
        except EMAError as error:
            ranks.clean_up_after(error, discard)
            raise
        finally:
            discard()
            weights.release()
