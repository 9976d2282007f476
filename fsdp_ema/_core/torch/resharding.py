"""Cutting this rank's shard out of a given tensor, which is whole or sharded alike."""

from torch import Tensor

from ...errors import EMAError
from .chunking import Chunk, chunks
from .dtensor import empty_like, local
from .layouts import checkpointable_attributes, layout, position, require_known_sharding


def shard_of(name: str, given: Tensor, like: Tensor) -> Tensor:
    """The part of `given`, whole or sharded alike, that matches this rank's part of `like`."""
    if checkpointable_attributes(given) and layout(given) == layout(like):
        return local(given).detach()
    require_known_sharding(name, given)
    require_known_sharding(name, like)
    if given.shape != like.shape:
        raise EMAError(
            f"{name} has shape {tuple(given.shape)} in the given weights, but "
            f"{tuple(like.shape)} in the model. Load weights of the same model."
        )
    values = local(given).detach()
    if values.shape != given.shape:
        if layout(given) != layout(like):
            raise EMAError(
                f"{name} is given with {layout(given)}, but the model's has {layout(like)}. "
                "Pass whole tensors, or go through fsdp_ema.checkpoint, which reshards."
            )
        if position(given) != position(like):
            raise EMAError(
                f"{name} is given as another rank's shard: one rank pickled a sharded state. "
                'Save through fsdp_ema.checkpoint, or use mode="full" with torch.save.'
            )
        return values
    everything, own = Chunk.whole(like.shape), chunks(name, like)
    if len(own) == 1:
        return own[0][0].cut(values, everything)
    joined = empty_like(like, values.dtype, values.device)
    for chunk, into in chunks(name, joined):
        into.copy_(chunk.cut(values, everything))
    return local(joined)
