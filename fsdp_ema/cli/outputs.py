"""Writing what a command has put together."""

import time
from argparse import Namespace
from collections.abc import Callable

from .._base import arguments, report
from .._export.folder import Folder
from .._export.output import write_alone
from .._export.placing import is_folder
from .._export.weights import LazyWeights, Values
from .like import folder_like


class Destination:
    """The output of a command. Making one checks the flags, before any long work."""

    def __init__(self, args: Namespace) -> None:
        self._began, self._partial = time.perf_counter(), args.tracked_only
        self._path, self._dtype = arguments.path("out", args.out), arguments.float_dtype(args.dtype)
        self._limit = arguments.byte_size("--max-shard-size", args.max_shard_size)
        self.like = arguments.path("--like", args.like) if args.like else None
        if self.like and not is_folder(self._path):
            raise ValueError(f"--like is for a folder, but {self._path} names a file.")

    def write(
        self, values: Values, step: int | None, recorded: Callable[[], Folder | None]
    ) -> tuple[str, int]:
        """`recorded` gives what the input knows of the model's library."""
        weights, folder = LazyWeights(values, self._dtype), None
        if self.like:
            folder = folder_like(self.like, weights.specs, self._partial)
        elif is_folder(self._path):
            folder = recorded()
        output = write_alone(weights, self._path, self._limit, folder or Folder(), self._dtype)
        report.done("Exported", self._path, step, output.nbytes, self._began)
        return f"Wrote {len(output.specs)} tensors to {self._path}", 0
