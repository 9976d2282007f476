"""`ModelParallelLoad`: loading a checkpoint into a sharded module, from shards or one file."""

from functools import partial
from typing import Any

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
from ...checkpoint._items.plan import LoadPlan
from .._waiting_weights import host_copies
from . import connector
from .keys import LIVE_KEY, NOT_IN_STATE_DICT_KEY
from .load_steps import LOADING, Load, Loaded
from .origins import StateDict


class ModelParallelLoad(Load):
    """Under `ModelParallelStrategy`, which loads "state_dict" before the hook and then drops it.

    So the hook can only change the module itself.
    """

    def __init__(self, trainer: Any, ranks: Ranks, validates: bool) -> None:
        self._reader = _open_shards(ranks, trainer.ckpt_path)
        super().__init__(trainer, ranks, validates)
        self._state_dict: StateDict = {}

    def has_live_weights(self) -> bool:
        return self._in_shards(LIVE_KEY) or LIVE_KEY in self.stored

    def _in_shards(self, key: str) -> bool:
        return self._reader is not None and self._reader.has(f"state_dict.{key}")

    def _load_from_shards(self, key: str, item: ModelState | AverageItem) -> None:
        assert self._reader
        plan = LoadPlan(self.ranks, self._reader, reset_missing=True)
        self.ranks.together(lambda: item.plan_load(f"state_dict.{key}", plan), LOADING)
        plan.run()

    def load_through_hook(self) -> Loaded:
        if self.is_from_weight_averaging or self.resumes_an_ending:
            self._state_dict = host_copies(self._persistent_entries())
        if not self.keeps_state_dict:
            self._load_live_weights()
        before = self._fingerprints() if self.has_hook else {}
        connector.restore_model(self.trainer)
        after = self._fingerprints() if self.has_hook else {}
        edited_here = sorted(name for name, _ in after.items() - before.items())
        edited = {name for _, names in self.ranks.distinct(edited_here) for name in names}
        not_loaded = set(map(without_wrappers, self.stored.get(NOT_IN_STATE_DICT_KEY, ())))
        entries = [e for e in self._persistent_entries() if not not_loaded.issuperset(e.names)]
        as_stored = {entry.name for entry in entries} - edited
        return Loaded(as_stored, final=as_stored, edited=edited)

    def _persistent_entries(self) -> list[Entry]:
        return [entry for entry in Scan(self.module).entries if entry.persistent]

    def _fingerprints(self) -> dict[str, int]:
        entries = self._persistent_entries()
        found = comparing.fingerprints([dtensor.local(entry.tensor) for entry in entries])
        return dict(zip((entry.name for entry in entries), found, strict=True))

    def load_remaining_live_weights(self) -> None:
        if self.keeps_state_dict:
            self._load_live_weights()

    def _load_live_weights(self) -> None:
        model = ModelState(self.module)
        if self._in_shards(LIVE_KEY):
            self._load_from_shards(LIVE_KEY, model)
        elif LIVE_KEY in self.stored:
            live = {without_wrappers(key): value for key, value in self.stored[LIVE_KEY].items()}
            # Lightning has refused any missing key already, unless the module allows that.
            state = {key: live.get(key, own) for key, own in model.state_dict().items()}
            self.ranks.together(partial(model.load_state_dict, state), LOADING)

    def load_our_average(self, key: str, average: Average) -> bool:
        if not self._in_shards(key):
            return super().load_our_average(key, average)
        self._load_from_shards(key, AverageItem(average))
        return True

    def stored_final_weights(self) -> StateDict:
        return self._state_dict


def _open_shards(ranks: Ranks, ckpt_path: object) -> Reader | None:
    """Collective. Return a reader of the checkpoint, if that is a DCP folder."""
    path = arguments.path("ckpt_path", ckpt_path)
    if not ranks.on_rank_zero(lambda: manifest.is_checkpoint(filesystem.children(path)), LOADING):
        return None
    return ranks.together(lambda: Reader(path), LOADING)
