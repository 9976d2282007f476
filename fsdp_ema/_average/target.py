"""`target=`: a second module that is written after every update."""

import torch
from torch import Tensor, nn

from .._base import internals, memory, sharding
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
        self._plan()
        module.requires_grad_(False)
        self.load_hooks = LoadHooks([], self._take_loaded)
        self.follow_loads()

    def follow_loads(self) -> None:
        """Until `load_hooks.remove()`, weights that are loaded into the model reach the target."""
        self._copies: dict[Entry, list[Entry]] = {}
        for entry, origin in self._plan():
            self._copies.setdefault(origin, []).append(entry)
        self.load_hooks.remove()
        self.load_hooks = LoadHooks(list(self._copies), self._take_loaded)

    def _take_loaded(self, module: nn.Module, origins: list[Entry]) -> None:
        """Weights that are loaded before the first step must be there for its forward pass."""
        for origin, entry in ((o, e) for o in origins for e in self._copies[o]):
            if swap.over([module, *entry.owners]):
                continue
            self._scan.fsdp.reshard()
            own, live = entry.present, origin.present
            if own is not None and live is not None and sharded_alike(own, live):
                swap.write(self._scan, [(own, live)])

    def _plan(self) -> list[tuple[Entry, Entry]]:
        source, self._scan = self._shadow.rescan(), Scan(self._module)
        live_memory: memory.Register[Entry] = memory.Register()
        for entry in source.entries:
            live_memory.add(entry.tensor, entry)
        pairs, encoded, shared = [], [], []
        for entry, origin in pair_up(source, self._scan, "The target", self._follow_buffers):
            if not sharded_alike(entry.tensor, origin.tensor):
                raise EMAError(
                    f"The target has {entry.name} with {sharding.layout(entry.tensor)}, but the "
                    f"model's has {sharding.layout(origin.tensor)}. Shard the target as the model "
                    "is sharded, or fill it with copy_to() when you need it."
                )
            overlapped = live_memory.overlapping(entry.tensor)
            is_fixed = not origin.requires_grad and origin.name not in self._shadow.tensors
            if overlapped and is_fixed and memory.is_same(entry.tensor, origin.tensor):
                shared.append(origin)  # such as a frozen encoder that both use
            elif overlapped:
                raise EMAError(
                    f"The target's {entry.name} shares its memory with the model's "
                    f"{overlapped[0].name}, so the average would overwrite the training weights. "
                    "Give the target tensors of its own: load it without assign=True, and share "
                    "only layers that stay frozen."
                )
            elif sharding.is_encoded(entry.tensor):
                encoded.append((entry, origin))
            else:
                pairs.append((entry, origin))
        self._pairs = pairs
        self._watches = (
            Watch(self._scan, [entry for entry, _ in pairs]),
            Watch(source, [origin for _, origin in pairs], shared),
        )
        self._model_fsdp = source.fsdp
        # Quantized tensors are frozen, so once is enough.
        swap.write(self._scan, ((entry.tensor, origin.tensor) for entry, origin in encoded))
        return pairs + encoded

    def reshard_and_check(self) -> tuple[list[Tensor], list[Tensor]]:
        """Refuse a target that no longer fits. Returns its shards, and the model's."""
        swap.refuse_if_applied(self._scan.parts, "refresh the target")
        self._scan.fsdp.reshard()
        self._model_fsdp.reshard()
        own, live = (watch.shards() for watch in self._watches)
        if own is None or live is None:
            self._plan()
            own, live = (watch.shards() for watch in self._watches)
        assert own is not None and live is not None
        return own, live

    @torch.no_grad()
    def refresh(self, follows_live: bool, untracked_too: bool) -> None:
        own, live = self.reshard_and_check()
        self._shadow.finish()
        own_index, live_index = (watch.index for watch in self._watches)
        self._scan.prepare_to_overwrite(entry.tensor for entry, _ in self._pairs)
        into, values = [], []
        for entry, origin in self._pairs:
            held = None if follows_live else self._shadow.tensors.get(origin.name)
            if held is not None or untracked_too:
                into.append(own[own_index[entry.name]])
                values.append(
                    live[live_index[origin.name]] if held is None else sharding.local(held)
                )
        internals.foreach_copy(into, values)
