"""What a load will do on this rank. Making a plan reads the checkpoint, and changes nothing."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ..._base.dtypes import dtype_name
from ..._base.messages import listing
from ..._comm.ranks import Ranks
from ..._core.torch import overwriting, tensors, version_counters
from ..._core.torch.aliasing import MemoryIndex
from ...errors import EMAError, warn
from .._format.by_rank import ByRank
from .._format.filling import Filling
from .._format.reader import Reader
from .._format.uploader import Uploader


def _rounded(reader: Reader, into: dict[str, Tensor]) -> list[str]:
    rounded = []
    for key, tensor in into.items():
        spec = reader.spec(key)
        if spec is None or spec.dtype == tensor.dtype:
            continue
        is_widened = spec.dtype.itemsize < tensor.itemsize and tensors.is_inexact(tensor.dtype)
        if not is_widened:
            rounded.append(f"{key} ({dtype_name(spec.dtype)} to {dtype_name(tensor.dtype)})")
    return rounded


class LoadPlan:
    """Items say what to read into where, and what to call afterwards."""

    def __init__(
        self, ranks: Ranks, reader: Reader, reset_missing: bool, finite_only: bool = False
    ) -> None:
        self.ranks, self.reader, self.reset_missing = ranks, reader, reset_missing
        self.by_rank = ByRank(ranks.size)  # what differed between the ranks of the save
        self.into: dict[str, Tensor] = {}
        # How the loaded state is going to differ from the saved one. A load that works says so.
        self.differences: list[str] = []
        self.steps: list[Callable[[], object]] = []
        # An average may start from the loaded weights, or hand them to its target.
        self.last_steps: list[Callable[[], object]] = []
        # A manifest says whether the values are finite, unless it is of format 1.
        self._looks_at_values = finite_only and reader.finite is None
        self._weights: dict[str, bool] = {}
        self._claimed: set[str] = set()
        self._apart: list[dict[str, Tensor]] = []
        self._fillings: list[Filling] = []
        self._filled: MemoryIndex[None] = MemoryIndex()
        self._watched: dict[str, Callable[[list[str]], None] | None] = {}

    @property
    def has_own_values(self) -> bool:
        """Whether this rank gets its own back of the values that differed by rank."""
        return self.by_rank.world_size == self.ranks.size

    def read(self, key: str) -> Any:
        self._claimed.add(key)
        return self.reader.value(key)

    def read_later(self, key: str, tensor: Tensor, is_buffer: bool | None = None) -> None:
        """`is_buffer` is given for the tensors of a model or an average."""
        self.reader.require_shape(key, tensor)
        self._claimed.add(key)
        self.into[key] = tensor
        self._filled.add(tensor, None)
        if is_buffer is not None and self._looks_at_values:
            self._weights[key] = is_buffer

    def read_apart(self, keys: Iterable[str]) -> Callable[[], None]:
        """Take keys of `read_later` out of the first fill. Returns the call that fills them."""
        self._apart.append({key: self.into[key] for key in keys})
        number = len(self._apart)
        return lambda: self._fillings[number].run()

    def is_filled(self, value: object) -> bool:
        """Whether the load writes into the memory of `value` already, under some other key."""
        return bool(self._filled.overlapping(value))

    def take(self, value: object) -> bool:
        """Reserve a container or tensor of the state to be filled. False if it is not free."""
        if self.is_filled(value):
            return False
        self._filled.add(value, None)
        return True

    def claim(self, keys: Iterable[str]) -> None:
        """These have a place, though they are not read."""
        self._claimed.update(keys)

    def watch(self, prefix: str, refuse: Callable[[list[str]], None] | None = None) -> None:
        """Keys under `prefix` that no rank has a place for are a difference, or go to `refuse`."""
        self._watched[prefix] = refuse

    def lacks(self, what: str, advice: str) -> EMAError:
        keys = listing(map(repr, self.reader.top_keys()), 20)
        return EMAError(f"{self.reader.path} lacks {what}; its top-level keys are {keys}. {advice}")

    def run(self) -> None:
        """Collective. Check everything on every rank, and only then change anything."""
        reader, doing = self.reader, f"load {self.reader.path}"
        unclaimed = {}
        for prefix in self._watched:
            keys = reader.under(prefix).values()
            unclaimed[prefix] = [key for key in keys if key not in self._claimed]
        stages = [found for _, found in self.ranks.distinct(unclaimed)]
        apart = {key for into in self._apart for key in into}
        first = {key: tensor for key, tensor in self.into.items() if key not in apart}
        uploader = Uploader()

        def check() -> None:
            for prefix, refuse in self._watched.items():
                # A key that this rank has no place for may belong to another pipeline stage.
                by_stage = [set(stage[prefix]) for stage in stages if prefix in stage]
                lost = sorted(set.intersection(*by_stage))
                if lost and refuse:
                    refuse(lost)
                elif lost:
                    self.differences.append(
                        f"It has {listing(lost)}, which the state has no place for."
                    )
            if rounded := _rounded(reader, self.into):
                self.differences.append(
                    f"Loading rounds {listing(rounded, 3)}. The saved dtypes keep every bit."
                )
            for into in (first, *self._apart):
                self._fillings.append(Filling(reader, into, uploader))
                self._fillings[-1].check(self._weights)
            uploader.allocate()

        def change() -> None:
            overwriting.prepare_to_overwrite(self.into.values())
            self._fillings[0].run()
            version_counters.count_write(first.values())
            for step in (*self.steps, *self.last_steps):
                step()
            uploader.finish()

        self.ranks.together(check, doing)
        try:
            self.ranks.together(change, doing)
        except (EMAError, ValueError) as error:
            # Of the plain class, so that `resume` does not go on as if nothing had changed.
            raise EMAError(f"{error} The state is now partly loaded.") from error
        if self.differences:
            warn(f"{reader.path} was not loaded just as it was saved. {' '.join(self.differences)}")
