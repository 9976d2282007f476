"""`LoadPlan`: what a load will do on this rank.

[Note: planning a load]
A load that fails should leave the state as it was, on every rank. So a load has three phases, and
only the last one changes anything.

1. Plan. Each item compares the checkpoint with its present value, in `Item.plan_load`. It reads
   small values at once, with `read`. It names the tensor to fill for each stored tensor, with
   `read_later`. It appends a *step*, a function with no arguments, for anything else that has to
   change.
2. Check. `run` looks for stored keys that no rank has a place for, and reads and checks every byte
   that this rank needs. A failure on any rank raises on all ranks.
3. Change. `run` fills the tensors, and then calls the `steps` and the `last_steps`. A failure in
   this phase leaves the state partly loaded, and the error says so.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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

# A function that raises for the flat keys which no rank has a place for.
_Refusal = Callable[[list[str]], None]


def _lossy_casts(reader: Reader, destinations: Mapping[str, Tensor]) -> list[str]:
    """Describe each destination whose dtype may not keep every bit of the stored values."""
    descriptions = []
    for key, tensor in destinations.items():
        spec = reader.spec(key)
        if spec is None or spec.dtype == tensor.dtype:
            continue
        is_widened = spec.dtype.itemsize < tensor.itemsize and tensors.is_inexact(tensor.dtype)
        if not is_widened:
            descriptions.append(f"{key} ({dtype_name(spec.dtype)} to {dtype_name(tensor.dtype)})")
    return descriptions


class LoadPlan:
    """The reads and the steps of one load on one rank. See [Note: planning a load].

    Args:
        ranks: The ranks that load.
        reader: The checkpoint.
        reset_missing: Whether what the checkpoint lacks of an average starts from the loaded
            weights. Otherwise that is an error.
        finite_only: Whether to raise `NotFinite` for a model or an average that has diverged. This
            applies only if the manifest does not say. If it does, the caller goes by the manifest.

    Attributes:
        by_rank: The record of what differed between the ranks of the save. The caller sets it.
        destinations: The tensor to fill for each flat key.
        differences: Sentences on how the loaded state is going to differ from the saved state. A
            load that succeeds warns of them.
        steps: The functions to call once the tensors are filled.
        last_steps: The functions to call after all `steps`. Averages use these, since an average
            may start from the loaded weights, or hand its own weights to its teacher.
    """

    def __init__(
        self, ranks: Ranks, reader: Reader, reset_missing: bool, finite_only: bool = False
    ) -> None:
        self.ranks = ranks
        self.reader = reader
        self.reset_missing = reset_missing
        self.by_rank = ByRank(ranks.size)
        self.destinations: dict[str, Tensor] = {}
        self.differences: list[str] = []
        self.steps: list[Callable[[], object]] = []
        self.last_steps: list[Callable[[], object]] = []

        # Only format 1 and other tools' checkpoints do not say whether their values are finite.
        self._checks_divergence = finite_only and reader.finite is None
        # The flat keys to check for divergence, each with whether it may hold infinities.
        self._divergence_checks: dict[str, bool] = {}
        # The flat keys that this rank has a place for.
        self._used_keys: set[str] = set()
        # The prefixes under which unused keys are reported, each with its refusal if it has one.
        self._watched_prefixes: dict[str, _Refusal | None] = {}
        # The tensors and containers that this load is going to write into.
        self._reserved: MemoryIndex[None] = MemoryIndex()
        # The parts of `destinations` that were given to `fill_separately`.
        self._separate_fills: list[dict[str, Tensor]] = []
        # The check makes these: one for the main fill, and then one for each separate fill.
        self._fillings: list[Filling] = []

    @property
    def is_saved_world_size(self) -> bool:
        """True if each rank gets back its own version of the values that differed by rank.

        That is so at the world size of the save. See [Note: values that differ by rank].
        """
        return self.by_rank.world_size == self.ranks.size

    # Planning

    def read(self, key: str) -> Any:
        """Return the stored value at a flat key now, and mark the key as used."""
        self._used_keys.add(key)
        return self.reader.value(key)

    def read_later(self, key: str, tensor: Tensor, is_buffer: bool | None = None) -> None:
        """Plan to fill `tensor` from the stored tensor at `key`. Raise if their shapes differ.

        `is_buffer` is given for a tensor of a model or an average, which may then be checked for
        divergence. It is None for any other tensor.
        """
        self.reader.require_shape(key, tensor)
        self._used_keys.add(key)
        self.destinations[key] = tensor
        self._reserved.add(tensor, None)
        if is_buffer is not None and self._checks_divergence:
            self._divergence_checks[key] = is_buffer  # a buffer may be a mask

    def fill_separately(self, keys: Iterable[str]) -> Callable[[], None]:
        """Put off filling the tensors of these keys, which `read_later` has been given.

        They are left out of the *main fill*, which comes before all steps. Returns the function
        that fills them, for one of the steps to call.
        """
        self._separate_fills.append({key: self.destinations[key] for key in keys})
        index = len(self._separate_fills)  # in `_fillings`, where the main fill has index 0
        return lambda: self._fillings[index].run()

    def is_reserved(self, value: object) -> bool:
        """Return whether the load already writes into the memory of `value`, for another key."""
        return bool(self._reserved.overlapping(value))

    def reserve(self, value: object) -> bool:
        """Reserve a container or tensor of the state for filling. Return False if it is taken."""
        if self.is_reserved(value):
            return False
        self._reserved.add(value, None)
        return True

    def mark_used(self, keys: Iterable[str]) -> None:
        """Note that the state has a place for these flat keys, even if they are not read."""
        self._used_keys.update(keys)

    def report_unused_keys(self, prefix: str, refuse: _Refusal | None = None) -> None:
        """Have `run` look for stored keys under `prefix` that no rank has a place for.

        Such keys are handed to `refuse`, which raises. With no `refuse`, they become a warning.
        """
        self._watched_prefixes[prefix] = refuse

    def missing_error(self, what: str, advice: str) -> EMAError:
        """Return the error for a checkpoint that lacks `what`."""
        keys = listing(map(repr, self.reader.top_keys()), 20)
        return EMAError(f"{self.reader.path} lacks {what}; its top-level keys are {keys}. {advice}")

    # Running

    def run(self) -> None:
        """Collective. Check everything on every rank, and only then change anything."""
        unused_by_stage = [unused for _, unused in self.ranks.distinct(self._unused_keys())]
        main_fill = self._main_fill()
        uploader = Uploader()
        doing = f"load {self.reader.path}"
        self.ranks.together(lambda: self._check(unused_by_stage, main_fill, uploader), doing)
        try:
            self.ranks.together(lambda: self._change(main_fill, uploader), doing)
        except (EMAError, ValueError) as error:
            # Raise a plain `EMAError`. After a subclass such as `Damaged`, `resume` would go on to
            # an older checkpoint, as if nothing had changed.
            raise EMAError(f"{error} The state is now partly loaded.") from error
        if self.differences:
            differences = " ".join(self.differences)
            warn(f"{self.reader.path} was not loaded just as it was saved. {differences}")

    def _unused_keys(self) -> dict[str, list[str]]:
        """Return the stored keys that this rank has no place for, under each watched prefix."""
        unused = {}
        for prefix in self._watched_prefixes:
            keys = self.reader.under(prefix).values()
            unused[prefix] = [key for key in keys if key not in self._used_keys]
        return unused

    def _main_fill(self) -> dict[str, Tensor]:
        """Return the part of `destinations` that is filled before the steps."""
        separate_keys: set[str] = set()
        for fill in self._separate_fills:
            separate_keys.update(fill)
        return {
            key: tensor for key, tensor in self.destinations.items() if key not in separate_keys
        }

    def _check(
        self,
        unused_by_stage: Sequence[Mapping[str, list[str]]],
        main_fill: dict[str, Tensor],
        uploader: Uploader,
    ) -> None:
        """Raise for anything that would stop the load on this rank, and prepare the fills."""
        self._check_unused_keys(unused_by_stage)
        lossy_casts = _lossy_casts(self.reader, self.destinations)
        if lossy_casts:
            self.differences.append(
                f"Loading rounds {listing(lossy_casts, 3)}. The saved dtypes keep every bit."
            )
        for fill in (main_fill, *self._separate_fills):
            filling = Filling(self.reader, fill, uploader)
            self._fillings.append(filling)
            filling.check(self._divergence_checks)
        uploader.allocate()

    def _check_unused_keys(self, unused_by_stage: Sequence[Mapping[str, list[str]]]) -> None:
        """Refuse or note the stored keys that no rank has a place for.

        `unused_by_stage` has each distinct result of `_unused_keys` among the ranks.
        """
        for prefix, refuse in self._watched_prefixes.items():
            # A key that this rank has no place for may belong to another pipeline stage.
            unused_sets = [set(unused[prefix]) for unused in unused_by_stage if prefix in unused]
            unused_by_all = sorted(set.intersection(*unused_sets))
            if not unused_by_all:
                continue
            if refuse:
                refuse(unused_by_all)
            else:
                self.differences.append(
                    f"It has {listing(unused_by_all)}, which the state has no place for."
                )

    def _change(self, main_fill: dict[str, Tensor], uploader: Uploader) -> None:
        """Fill the tensors, and call the steps."""
        overwriting.prepare_to_overwrite(self.destinations.values())
        self._fillings[0].run()
        # The fill goes around torch's version counters, by which a teacher notices a load.
        version_counters.count_write(main_fill.values())
        for step in (*self.steps, *self.last_steps):
            step()
        uploader.finish()
