"""`target=`: a second module that is written after every update."""

import torch
from torch import Tensor, nn

from .._base import fsdp, internals, sharding
from .._model import swap
from .._model.copying import pair_up, sharded_alike
from .._model.load_hooks import LoadHooks
from .._model.scan import Entry, Scan
from .._model.watch import Watch
from ..errors import EMAError
from .shadow import Shadow


class Target:
    """A second module that is kept equal to the average, with no communication."""

    def __init__(self, module: nn.Module, shadow: Shadow, follow_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"target must be an nn.Module, not a {type(module).__name__}.")
        self._module, self._shadow, self._follow_buffers = module, shadow, follow_buffers
        pairs = self._plan()
        module.requires_grad_(False)
        self._copies: dict[Entry, list[Entry]] = {}
        for entry, origin in pairs:
            self._copies.setdefault(origin, []).append(entry)
        self._sharded_by: dict[nn.Module, list[nn.Module]] = {}
        for sharded in self._scan.fsdp:
            for inner in sharded.modules():
                self._sharded_by.setdefault(inner, []).append(sharded)
        self.load_hooks = LoadHooks(list(self._copies), self._take_loaded)

    def _take_loaded(self, module: nn.Module, origins: list[Entry]) -> None:
        """Weights that are loaded before the first step must be there for its forward pass."""
        for origin, entry in ((o, e) for o in origins for e in self._copies[o]):
            if swap.over([module, *entry.owners]):
                continue
            fsdp.reshard([each for o in entry.owners for each in self._sharded_by.get(o, ())])
            own, live = entry.present, origin.present
            if own is not None and live is not None and sharded_alike(own, live):
                swap.write([(own, live)])

    def _plan(self) -> list[tuple[Entry, Entry]]:
        source, self._scan = self._shadow.rescan(), Scan(self._module)
        self._pairs, encoded = [], []
        for entry, origin in pair_up(source, self._scan, "The target", self._follow_buffers):
            if not sharded_alike(entry.tensor, origin.tensor):
                raise EMAError(
                    f"The target has {entry.name} with {sharding.layout(entry.tensor)}, but the "
                    f"model's has {sharding.layout(origin.tensor)}. Shard the target as the model "
                    "is sharded, or fill it with copy_to() when you need it."
                )
            if entry.tensor is not origin.tensor and sharding.is_encoded(entry.tensor):
                encoded.append((entry, origin))
            elif entry.tensor is not origin.tensor:
                self._pairs.append((entry, origin))
            elif origin.tensor.requires_grad or origin.name in self._shadow.tensors:
                raise EMAError(
                    f"The target shares {entry.name} with the model, so the average would "
                    "overwrite the training weights. Build the target as a separate module."
                )
        self._watches = (
            Watch(self._scan, [entry for entry, _ in self._pairs]),
            Watch(source, [origin for _, origin in self._pairs]),
        )
        self._model_fsdp = source.fsdp
        # Quantized tensors are frozen, so once is enough.
        swap.write((entry.tensor, origin.tensor) for entry, origin in encoded)
        return self._pairs + encoded

    def reshard_and_check(self) -> tuple[list[Tensor], list[Tensor]]:
        """Refuse a target that no longer fits. Returns its shards, and the model's."""
        swap.refuse_if_applied(self._scan.parts, "refresh the target")
        fsdp.reshard([*self._scan.fsdp, *self._model_fsdp])
        own, live = (watch.shards() for watch in self._watches)
        if own is None or live is None:
            self._plan()
            own, live = (watch.shards() for watch in self._watches)
        assert own is not None and live is not None
        return own, live

    @torch.no_grad()
    def refresh(self, follows_live: bool, shadow_moved: bool = True) -> None:
        own, live = self.reshard_and_check()
        self._shadow.finish()
        own_index, live_index = (watch.index for watch in self._watches)
        sharding.prepare_to_overwrite(entry.tensor for entry, _ in self._pairs)
        into, values = [], []
        for entry, origin in self._pairs:
            held = None if follows_live else self._shadow.tensors.get(origin.name)
            if held is None or shadow_moved:
                into.append(own[own_index[entry.name]])
                values.append(
                    live[live_index[origin.name]] if held is None else sharding.local(held)
                )
        internals.foreach_copy(into, values)
        torch.clear_autocast_cache()
