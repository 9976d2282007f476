"""Writing what a command has put together."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence

from .._base import arguments, report
from .._export.folder import Folder
from .._export.output import Output, write_alone
from .._export.placing import is_folder
from .._export.weights import LazyWeights, Values
from .like import folder_like


class Destination:
    """The output of a command. Making one checks the flags, before any long work."""

    def __init__(self, args: Namespace, paths: Sequence[str] = ()) -> None:
        """With `paths`, there are several outputs of one model in place of `args.out`."""
        self._began, self._partial = time.perf_counter(), args.tracked_only
        self._paths = [arguments.path("out", path) for path in paths or [args.out]]
        self._dtype = arguments.float_dtype(args.dtype)
        self._limit = arguments.byte_size("--max-shard-size", args.max_shard_size)
        self._is_folder = is_folder(self._paths[0])
        self._like = arguments.path("--like", args.like) if args.like else None
        if self._like and not self._is_folder:
            raise ValueError(f"--like is for a folder, but {self._paths[0]} names a file.")

    def write(
        self, each: Sequence[Values], step: int | None, recorded: Callable[[], Folder | None]
    ) -> str:
        """`each` has the values for each path. `recorded` gives what the input knows of the
        model's library."""
        sources = [LazyWeights(values, self._dtype) for values in each]
        specs, folder = sources[0].specs, None
        if self._like:
            folder = folder_like(self._like, specs, self._partial)
        elif self._is_folder:
            folder = recorded()
        folder = folder or Folder()
        outputs = [Output(path, specs, self._limit, folder, self._dtype) for path in self._paths]
        write_alone(outputs, sources)
        for path in self._paths:
            report.done("Exported", path, step, outputs[0].nbytes, self._began)
        return "\n".join(f"Wrote {len(outputs[0].specs)} tensors to {path}" for path in self._paths)
