"""`ModelParallelLoad`: loading a checkpoint into a sharded module, from shards or from one file.

See [Note: loading a Lightning checkpoint].
"""

from functools import partial

from ..._base import arguments
from ..._comm.ranks import Ranks
from ..._core.average.average import Average
from ..._core.model.scan import Entry, Scan
from ..._core.torch import comparing, dtensor
from ..._core.torch.module_internals import without_wrappers
from ..._storage import filesystem
from ...checkpoint import ModelState
from ...checkpoint._format import manifest
from ...checkpoint._format.reader import Reader
from ...checkpoint._items.average_item import AverageItem
from ...checkpoint._items.item import Item
from ...checkpoint._items.plan import LoadPlan
from .._posthoc import TrainerPostHoc
from .._waiting_weights import host_copies
from . import connector
from .annotations import Trainer
from .keys import LIVE_KEY, NOT_IN_STATE_DICT_KEY
from .load_steps import LOADING, Load, LoadedNames
from .origins import StateDict


class ModelParallelLoad(Load):
    """A load under `ModelParallelStrategy`, where the hook finds the weights in the module.

    That strategy loads "state_dict" into the module while it reads the checkpoint, and then drops
    the entry. So the hook gets no "state_dict", and can edit weights only in the module itself.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, validates: bool) -> None:
        # None if the checkpoint is one file. The base class's `__init__` needs the reader already.
        self._reader = _open_shards(ranks, trainer.ckpt_path)
        super().__init__(trainer, ranks, validates)
        # Host copies of the stored "state_dict", made only if a later step needs them.
        self._final_weights: StateDict = {}

    def has_entry(self, key: str) -> bool:
        return self._in_shards(key) or super().has_entry(key)

    def _in_shards(self, key: str) -> bool:
        """Return whether the checkpoint is a DCP folder that has our entry `key`."""
        # A sharded save puts our entries inside "state_dict".
        return self._reader is not None and self._reader.has(f"state_dict.{key}")

    def _load_from_shards(self, key: str, item: Item) -> None:
        """Collective. Load our entry `key` of the DCP folder into `item`."""
        assert self._reader
        plan = LoadPlan(self.ranks, self._reader, reset_missing=True)
        self.ranks.together(lambda: item.plan_load(f"state_dict.{key}", plan), LOADING)
        plan.run()

    def load_through_hook(self) -> LoadedNames:
        """Collective. Put the weights for the hook into the module, and run the hook."""
        # The module holds the stored "state_dict" now.
        if self.is_from_weight_averaging or self.resumes_an_ending:
            self._final_weights = host_copies(self._persistent_entries())
        if not self.hook_gets_final_weights:
            self._load_live_weights()
        edited = self._run_hook_and_find_edits()

        # The strategy has not loaded the weights that a save hook took out of "state_dict".
        absent_keys = self.stored.get(NOT_IN_STATE_DICT_KEY, ())
        not_loaded = {without_wrappers(key) for key in absent_keys}
        as_stored = set()
        for entry in self._persistent_entries():
            was_loaded = not not_loaded.issuperset(entry.names)
            if was_loaded and entry.name not in edited:
                as_stored.add(entry.name)
        return LoadedNames(as_stored, final=as_stored, edited=edited)

    def _run_hook_and_find_edits(self) -> set[str]:
        """Collective. Run the hook. Return the names of the tensors that it changes on any rank."""
        before = self._fingerprints() if self.has_hook else {}
        connector.restore_model(self.trainer)
        after = self._fingerprints() if self.has_hook else {}
        edited_here = sorted(name for name in after if after[name] != before.get(name))
        edited: set[str] = set()
        for _, names in self.ranks.distinct(edited_here):
            edited.update(names)
        return edited

    def _persistent_entries(self) -> list[Entry]:
        return [entry for entry in Scan(self.module).entries if entry.persistent]

    def _fingerprints(self) -> dict[str, int]:
        """Return a hash of this rank's shard of each persistent tensor, by name."""
        entries = self._persistent_entries()
        names = [entry.name for entry in entries]
        hashes = comparing.fingerprints([dtensor.local(entry.tensor) for entry in entries])
        return dict(zip(names, hashes, strict=True))

    def load_remaining_live_weights(self) -> None:
        """Collective. Load the live weights, unless they were loaded before the hook."""
        if self.hook_gets_final_weights:
            self._load_live_weights()

    def _load_live_weights(self) -> None:
        """Collective. Load the live weights, if the checkpoint has them apart from "state_dict"."""
        model = ModelState(self.module)
        if self._in_shards(LIVE_KEY):
            self._load_from_shards(LIVE_KEY, model)
        elif LIVE_KEY in self.stored:
            live = {without_wrappers(key): value for key, value in self.stored[LIVE_KEY].items()}
            # A key with no live weight keeps the module's value. Lightning has already refused any
            # missing key, unless the module allows missing keys.
            state = {key: live.get(key, current) for key, current in model.state_dict().items()}
            self.ranks.together(partial(model.load_state_dict, state), LOADING)

    def load_our_average(self, key: str, average: Average) -> None:
        """Collective. Load the average under `key`, from the DCP folder if that has it."""
        if self._in_shards(key):
            self._load_from_shards(key, AverageItem(average))
        else:
            super().load_our_average(key, average)

    def load_our_posthoc(self, key: str, posthoc: TrainerPostHoc) -> None:
        """Collective. Load the post-hoc averages under `key`, from a DCP folder that has them."""
        if self._in_shards(key):
            self._load_from_shards(key, posthoc)
        else:
            super().load_our_posthoc(key, posthoc)

    def stored_final_weights(self) -> StateDict:
        return self._final_weights


def _open_shards(ranks: Ranks, ckpt_path: object) -> Reader | None:
    """Collective. Return a reader of the checkpoint if it is a DCP folder, and else None."""
    path = arguments.path("ckpt_path", ckpt_path)

    def is_dcp_folder() -> bool:
        return manifest.is_checkpoint(filesystem.children(path))

    if not ranks.on_rank_zero(is_dcp_folder, LOADING):
        return None
    return ranks.together(lambda: Reader(path), LOADING)
