"""Writing the average into another module: once (`copy_to`) or after every update (`target=`)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from . import collective, kernels, sharding, swap
from .errors import EMAError, listing
from .shadow import Shadow
from .tracking import Entry, Scan, Watch, require_values


def _pair(source: Scan, other: Scan, what: str, buffers: bool = True) -> list[tuple[Entry, Entry]]:
    """Each tensor of `other` with the model's tensor of the same name."""
    pairs = []
    for entry in other.entries:
        if entry.is_buffer and not buffers:
            continue
        found = [source.by_name.get(name) for name in entry.names]
        origin = found[0]
        if not entry.persistent and (origin is None or origin.tensor.shape != entry.tensor.shape):
            continue  # a cache of its own
        if origin is None or None in found:
            raise EMAError(
                f"{what} has {entry.names[found.index(None)]}, which the model lacks. Give it the "
                f"model's names, which are: {listing(source.by_name)}."
            )
        if any(each is not origin for each in found):
            raise EMAError(
                f"{what} ties {listing(entry.names)}, which are separate in the model. Untie them."
            )
        require_values(entry)
        if origin.tensor.shape != entry.tensor.shape:
            raise EMAError(
                f"{what} has {entry.name} with shape {tuple(entry.tensor.shape)}, but the model's "
                f"has {tuple(origin.tensor.shape)}. Build the two alike."
            )
        pairs.append((entry, origin))
    return pairs


def _alike(first: Tensor, second: Tensor) -> bool:
    return sharding.layout(first) == sharding.layout(second)


def copy_into(module: nn.Module, source: Scan, values: Mapping[str, Tensor]) -> None:
    """Write `values` into `module`. Collective unless it is sharded as the model is."""
    other = Scan(module)

    def check() -> list[tuple[Entry, Entry]]:
        swap.refuse_if_applied(other.parts, "copy_to() that module")
        kept = (name for entry in source.entries if entry.persistent for name in entry.names)
        if missing := [name for name in kept if name not in other.by_name]:
            raise EMAError(
                f"The module lacks {listing(missing)}. copy_to() needs one with the model's "
                f"names; this one has: {listing(other.by_name)}."
            )
        return _pair(source, other, "The module")

    def sharded(scan: Scan) -> bool:
        return any(sharding.is_sharded(entry.tensor) for entry in scan.entries)

    gathers = any(
        sharding.is_sharded(origin.tensor) and not _alike(origin.tensor, other.by_name[name].tensor)
        for name, origin in source.by_name.items()
        if name in other.by_name
    ) or (sharded(source) and not sharded(other))
    for entry, origin in collective.together(check, "copy the average") if gathers else check():
        value = values[origin.name]
        if not _alike(value, entry.tensor):
            value = sharding.shard_of(entry.name, sharding.gather(value), entry.tensor)
        swap.write([(entry.tensor, value)])


class Target:
    """A second module that is kept equal to the average, with no communication."""

    def __init__(self, module: nn.Module, shadow: Shadow, follow_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"target must be an nn.Module, not a {type(module).__name__}.")
        self._module, self._shadow, self._follow_buffers = module, shadow, follow_buffers
        self._plan()
        module.requires_grad_(False)

    def _plan(self) -> None:
        source, self._scan = self._shadow.scan(), Scan(self._module)
        self._pairs = []
        for entry, origin in _pair(source, self._scan, "The target", self._follow_buffers):
            if not _alike(entry.tensor, origin.tensor):
                raise EMAError(
                    f"The target has {entry.name} with {sharding.layout(entry.tensor)}, but the "
                    f"model's has {sharding.layout(origin.tensor)}. Shard the target as the model "
                    "is sharded, or fill it with copy_to() when you need it."
                )
            if entry.tensor is not origin.tensor:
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

    def check(self) -> tuple[list[Tensor], list[Tensor]]:
        """Refuse a target that no longer fits. Returns its shards, and the model's."""
        swap.refuse_if_applied(self._scan.parts, "refresh the target")
        sharding.reshard([*self._scan.fsdp, *self._model_fsdp])
        own, live = (watch.shards() for watch in self._watches)
        if own is None or live is None:
            self._plan()
            own, live = (watch.shards() for watch in self._watches)
        assert own is not None and live is not None
        return own, live

    @torch.no_grad()
    def refresh(self, follows_live: bool, shadow_moved: bool = True) -> None:
        own, live = self.check()
        self._shadow.finish()
        own_index, live_index = (watch.index for watch in self._watches)
        into, values = [], []
        for entry, origin in self._pairs:
            held = None if follows_live else self._shadow.tensors.get(origin.name)
            if held is None or shadow_moved:
                into.append(own[own_index[entry.name]])
                values.append(
                    live[live_index[origin.name]] if held is None else sharding.local(held)
                )
        kernels.copy(into, values)
        torch.clear_autocast_cache()
