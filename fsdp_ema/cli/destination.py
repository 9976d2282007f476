"""Writing the weights that a subcommand has put together, as its output flags ask."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress

from .._base import arguments, dtypes
from .._core.average.step_rule import Position
from .._export.file_names import names_a_folder
from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyValues, LazyWeights
from .._export.writer import ExportWriter, write_in_one_process
from .._process import report
from ..errors import EMAError
from .config_sandbox import describe_by_config
from .like import folder_like

# Returns the model folder that a command's input describes, or None if it describes none. It is
# called only if that is needed, since it may read files or raise.
InputFolder = Callable[[], ModelFolder | None]


class Destination:
    """The output of a subcommand. Making one checks the output flags, before any long work.

    If `paths` are given, there is an output of the same model at each, in place of `args.out`.
    """

    def __init__(self, args: Namespace, paths: Sequence[str] = ()) -> None:
        self._began = time.perf_counter()
        self._tracked_only = args.tracked_only
        if not paths:
            paths = [args.out]
        self._paths = [arguments.path("out", path) for path in paths]
        self._dtype = arguments.float_dtype(args.dtype)
        self._max_shard_bytes = arguments.byte_size("--max-shard-size", args.max_shard_size)
        self._is_folder = names_a_folder(self._paths[0])
        self._like = arguments.path("--like", args.like) if args.like else None
        if self._like and not self._is_folder:
            raise ValueError(f"--like is for a folder, but {self._paths[0]} names a file.")

    def write(
        self,
        values_by_path: Sequence[LazyValues],
        step: int | None,
        input_folder: InputFolder,
        position: Position | None = None,
    ) -> str:
        """Write the outputs, and return the lines that tell the user so.

        Args:
            values_by_path: The weights for each path, all with the same keys and shapes.
            step: The step of the weights, for the log.
            input_folder: Gives the config, file names and keys, unless `--like` does.
            position: The step count for the header, if the weights are one average.
        """
        folder = self._output_folder(input_folder, values_by_path[0])
        float32_keys = self._keys_kept_in_float32(folder, input_folder, values_by_path[0])
        sources = [LazyWeights(values, self._dtype, float32_keys) for values in values_by_path]
        specs = sources[0].specs
        writers = [
            ExportWriter(path, specs, self._max_shard_bytes, folder, self._dtype, position)
            for path in self._paths
        ]
        write_in_one_process(writers, sources)

        for path in self._paths:
            report.log_done("Exported", path, step, writers[0].nbytes, self._began)
        lines = [f"Wrote {len(writers[0].specs)} tensors to {path}" for path in self._paths]
        if self._is_folder and not folder.files and not folder.metadata:
            lines.append(
                "It has no config, since none is stored for these weights. For one, pass --like "
                "with a folder of the same model."
            )
        return "\n".join(lines)

    def _output_folder(self, input_folder: InputFolder, values: LazyValues) -> ModelFolder:
        """Return the config, file names and keys of the output. A single file gets the defaults."""
        if self._like:
            specs = LazyWeights(values, None).specs
            recorded = None
            # `--like` is also the cure for an input whose own folder cannot be read.
            with suppress(EMAError, OSError, ValueError):
                recorded = input_folder()
            return folder_like(
                self._like, specs, may_lack_keys=self._tracked_only, recorded=recorded
            )
        folder = input_folder() if self._is_folder else None
        return ModelFolder() if folder is None else folder

    def _keys_kept_in_float32(
        self, folder: ModelFolder, input_folder: InputFolder, values: LazyValues
    ) -> set[str]:
        """Return the keys that the model's library keeps in float32 under a narrow `--dtype`."""
        if self._dtype is None or self._dtype.itemsize > 2:
            return set()
        if not self._is_folder:
            # The input's folder also names those keys for a file, but a file can do without it.
            with suppress(EMAError):
                folder = input_folder() or folder
        if not folder.float32 and "config.json" in folder.files:
            # A model folder does not list those keys, but its config leads to the class that does.
            config = json.loads(folder.files["config.json"])
            described = describe_by_config(config, LazyWeights(values, None).specs)
            if described is not None:
                folder = described
        return set(folder.float32.get(dtypes.dtype_name(self._dtype), ()))
