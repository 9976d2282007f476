"""Writing the weights that a subcommand has put together, as its output flags ask."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress

from .._base import arguments, dtypes
from .._core.average.step_rule import Position
from .._export.file_names import is_folder
from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyWeights, Values
from .._export.writer import ExportWriter, write_alone
from .._process import report
from ..errors import EMAError
from .config_sandbox import describe_by_config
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
        self,
        each: Sequence[Values],
        step: int | None,
        recorded: Callable[[], ModelFolder | None],
        position: Position | None = None,
    ) -> str:
        """`each` has the values for each path. `recorded` gives what the input knows of the
        model's library. `position` is for the header, if the values are one average."""
        folder = ModelFolder()
        if self._like:
            folder = folder_like(self._like, LazyWeights(each[0], None).specs, self._partial)
        elif self._is_folder:
            folder = recorded() or folder
        float32 = self._kept_in_float32(folder, recorded, each[0])
        sources = [LazyWeights(values, self._dtype, float32) for values in each]
        specs = sources[0].specs
        outputs = [
            ExportWriter(path, specs, self._limit, folder, self._dtype, position)
            for path in self._paths
        ]
        write_alone(outputs, sources)
        for path in self._paths:
            report.done("Exported", path, step, outputs[0].nbytes, self._began)
        lines = [f"Wrote {len(outputs[0].specs)} tensors to {path}" for path in self._paths]
        if self._is_folder and not folder.files and not folder.metadata:
            lines.append(
                "It has no config, since none is stored for these weights. For one, pass --like "
                "with a folder of the same model."
            )
        return "\n".join(lines)

    def _kept_in_float32(
        self, folder: ModelFolder, recorded: Callable[[], ModelFolder | None], values: Values
    ) -> set[str]:
        if self._dtype is None or self._dtype.itemsize > 2:
            return set()
        if not self._is_folder:
            with suppress(EMAError):  # a file can do without the description of a folder
                folder = recorded() or folder
        if not folder.float32 and "config.json" in folder.files:
            # A model folder does not list them, but its config leads to the class that does.
            config = json.loads(folder.files["config.json"])
            folder = describe_by_config(config, LazyWeights(values, None).specs) or folder
        return set(folder.float32.get(dtypes.dtype_name(self._dtype), ()))
