"""All that knows DTensor or another tensor subclass: a rank's shard, and its place in the whole."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from ..errors import EMAError
from . import internals

# For `map` over many DTensors. It raises AttributeError on a plain tensor.
shard_of_dtensor = attrgetter("_local_tensor")

# torchao's float8 weights keep a scale that was worked out from their values.
_SCALE = "_precomputed_scale"
# With these attributes, a plain tensor tells DCP (from torch 2.16) that it is only a shard.
_CHECKPOINTABLE = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


class Layout(NamedTuple):
    """Two tensors of equal layout have shards that match element for element."""

    shape: tuple[int, ...]
    mesh: Any = None
    placements: tuple[Any, ...] = ()
    checkpointable: tuple[object, ...] | None = None

    def __str__(self) -> str:
        if self.checkpointable:
            whole, offsets, *_ = self.checkpointable
            return f"shape {self.shape}, as a shard of {whole} at {offsets}"
        if self.mesh is None:
            return f"shape {self.shape}, not sharded"
        return f"shape {self.shape}, placed as {self.placements} on a {self.mesh.shape} mesh"


class Chunk(NamedTuple):
    """A box within a whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Chunk":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def overlap(self, other: "Chunk") -> "Chunk | None":
        offsets, sizes = [], []
        for a, m, b, n in zip(*self, *other, strict=True):
            start, end = max(a, b), min(a + m, b + n)
            if end <= start:
                return None
            offsets.append(start)
            sizes.append(end - start)
        return Chunk(tuple(offsets), tuple(sizes))

    def cut(self, values: Tensor, outer: "Chunk") -> Tensor:
        """This chunk's view of `values`, which are those of the chunk `outer` around it."""
        for dim, (at, size, start, full) in enumerate(zip(*self, *outer, strict=True)):
            if size != full:
                values = values.narrow(dim, at - start, size)
        return values


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def _shard(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    try:
        return tensor._local_tensor
    except AttributeError:  # a `with` around every call would cost more than the call
        with internals.needed_for("Reading a DTensor's shard"):
            raise


def _dispatches(shard: Tensor) -> bool:
    return type(shard).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local(tensor: Tensor) -> Tensor:
    """The memory of this rank's part of `tensor`, as a plain tensor unless `is_encoded`."""
    shard: Any = _shard(tensor)
    if type(shard) is Tensor or type(shard) is nn.Parameter:
        return shard
    if not _dispatches(shard):
        return shard if isinstance(shard, nn.Parameter) else shard.as_subclass(Tensor)
    if hasattr(shard, "trigger_wait"):  # the result of a collective that may still be running
        return shard.trigger_wait()
    if hasattr(shard, _SCALE):  # its __tensor_flatten__ makes the host wait
        return shard._tensor
    names: Any = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else ()
    inner: Any = getattr(shard, names[0]) if len(names) == 1 else None
    wraps = inner is not None and (inner.shape, inner.dtype) == (shard.shape, shard.dtype)
    return local(inner) if wraps else shard


def with_versions(tensor: Tensor) -> list[Tensor]:
    """The tensors whose version counters count the writes to `tensor`.

    A write through a DTensor counts on the DTensor, and one through its shard on the shard. A
    tensor that was made in inference mode has no counter.
    """
    return [] if tensor.is_inference() else [tensor, _shard(tensor)]


def share_version(detached: object, parameter: Tensor | None) -> None:
    """`DTensor.detach()` gives its shard a new version counter. Give it the parameter's again."""
    if isinstance(detached, DTensor) and isinstance(parameter, DTensor):
        shard = parameter._local_tensor
        if detached is not parameter and _shard(detached).shape == shard.shape:
            detached._local_tensor = shard.detach()


def count_write(tensors: Iterable[Tensor]) -> None:
    """Our writes go around the version counters. This is how a target learns of one."""
    shards = map(_shard, tensors)
    torch.autograd.graph.increment_version([each for each in shards if not each.is_inference()])


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a subclass other than DTensor stands between `tensor` and its memory."""
    return local(tensor) is not _shard(tensor)


def is_encoded(tensor: Tensor) -> bool:
    """Whether the values are kept in another form, as a quantized tensor's are."""
    return _dispatches(local(tensor))


def memory_of(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold this rank's part of `tensor`, in whatever form."""
    shard: Any = local(tensor)
    if not _dispatches(shard):
        return [shard]
    return [
        part for name in shard.__tensor_flatten__()[0] for part in memory_of(getattr(shard, name))
    ]


class Average(Protocol):
    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once they have been read."""


# All averages of the process. An overlapped update still reads a model's weights after it has
# returned. Every write of this package waits for all of them, since it may come from another one.
averages: WeakSet[Average] = WeakSet()


def prepare_to_overwrite(tensors: Iterable[Tensor]) -> None:
    """Call this before writing into the `local` memory of a model's tensors."""
    for average in list(averages):
        average.release_weights()
    uploading = set()
    for tensor in tensors:
        shard = _shard(tensor)
        if getattr(shard, _SCALE, None) is not None:
            setattr(shard, _SCALE, None)  # torchao then works it out at each gather
        if isinstance(tensor, DTensor) and shard.is_cpu:
            uploading.add(tensor.device_mesh.device_type)
    # Under CPUOffloadPolicy, a queued forward pass is yet to read the host shards.
    for kind in uploading - {"cpu"}:
        torch.get_device_module(kind).synchronize()


def needs_care_before_a_write(tensor: Tensor) -> bool:
    """False if `prepare_to_overwrite` may be given a list without this tensor."""
    shard = _shard(tensor)
    on_accelerator = isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu"
    return hasattr(shard, _SCALE) or (on_accelerator and shard.is_cpu)


def scale_of(tensor: Tensor) -> Tensor | None:
    """What `prepare_to_overwrite` drops, for one who will put the old values back."""
    return getattr(_shard(tensor), _SCALE, None)


def set_scale(tensor: Tensor, scale: Tensor | None) -> None:
    if hasattr(_shard(tensor), _SCALE):
        setattr(_shard(tensor), _SCALE, scale)


def layout(tensor: Tensor) -> Layout:
    if isinstance(tensor, DTensor):
        return Layout(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    return Layout(tuple(tensor.shape), checkpointable=_checkpointable(tensor))


def _checkpointable(tensor: Tensor) -> tuple[object, ...] | None:
    """The attributes of a `CheckpointableTensor`, unless they only say that it is whole."""
    if not hasattr(tensor, "global_shape") or not all(hasattr(tensor, n) for n in _CHECKPOINTABLE):
        return None
    found = tuple(getattr(tensor, name) for name in _CHECKPOINTABLE)
    shape, zeros = tuple(tensor.shape), (0,) * tensor.dim()
    return None if found == (shape, (zeros,), (zeros,), (shape,)) else found


def require_known_sharding(name: str, tensor: Tensor) -> None:
    """Refuse a shard that would otherwise be taken for the whole tensor."""
    if found := _checkpointable(tensor):
        raise EMAError(
            f"{name} is a CheckpointableTensor: only a shard of a tensor of shape {found[0]}, "
            "which this call cannot put together. Make it a DTensor, or save and load the EMA with "
            "torch.distributed.checkpoint itself."
        )


def placed(tensor: Tensor) -> str | None:
    """A DTensor's placements as text, which is the same at every world size."""
    return str(tensor.placements) if isinstance(tensor, DTensor) else None


def is_held(value: object) -> bool:
    """False for a DTensor whose mesh leaves this rank out."""
    return not isinstance(value, DTensor) or value.device_mesh.get_coordinate() is not None


def _places(tensor: Tensor) -> list[tuple[Any, int, int]]:
    """For each dimension of the mesh: the placement, the number of ranks, and this one's index."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    return list(zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False))


def home_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where a model with these tensors computes. Offloaded shards count for their mesh's device."""
    for tensor in tensors:
        if isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu":
            return torch.empty(0, device=tensor.device_mesh.device_type).device
        if not local(tensor).is_cpu and not local(tensor).is_meta:
            return local(tensor).device
    return torch.device("cpu")


def mesh_size(tensor: Tensor) -> int:
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def shard_count(tensor: Tensor) -> int:
    """How many different shards the tensor has."""
    return prod(count for placement, count, _ in _places(tensor) if not placement.is_replicate())


def position(tensor: Tensor) -> Hashable:
    """Which shard of `tensor` this rank holds. Ranks at the same position hold replicas."""
    return tuple(at for placement, _, at in _places(tensor) if not placement.is_replicate())


def replica(tensor: Tensor) -> tuple[int, int]:
    """Which of the replicas of its shard this rank holds, and how many its mesh has."""
    index, count = 0, 1
    for placement, size, at in _places(tensor):
        if placement.is_replicate():
            index, count = index * size + at, count * size
    return index, count


def _chunk_bounds(length: int, count: int, index: int) -> tuple[int, int]:
    """Where `torch.chunk` starts and ends its `index`-th piece."""
    size = -(-length // count)
    return min(size * index, length), min(size * (index + 1), length)


def _pick(spans: list[range], start: int, end: int) -> list[range]:
    """Positions `start` to `end` of the indices in `spans`."""
    picked = []
    for span in spans:
        picked += [part] if (part := span[max(start, 0) : max(end, 0)]) else []
        start, end = start - len(span), end - len(span)
    return picked


def _spans(length: int, cuts: list[tuple[int, int, int]]) -> list[range]:
    """The indices that this rank holds of one dimension, after each (stride, ranks, index) cut."""
    if cuts and cuts[0][0] > 1 and cuts[0][0] == prod(count for _, count, _ in cuts[1:]):
        # FSDP over tensor parallel: the stride only says that FSDP's cut came last.
        cuts = [*cuts[1:], (1, *cuts[0][1:])]
        return _spans(length, cuts)
    spans = [range(length)]
    for stride, count, index in cuts:
        groups = (_chunk_bounds(sum(map(len, spans)), stride, group) for group in range(stride))
        own = [(start, _chunk_bounds(end - start, count, index)) for start, end in groups]
        spans = [span for at, (start, end) in own for span in _pick(spans, at + start, at + end)]
    return spans


@lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]
) -> tuple[Chunk, list[tuple[Chunk, Chunk]]]:
    """The shard that these (dimension, stride, ranks, index) cuts leave, and its boxes.

    Each box is given twice: within the whole tensor, and within the shard.
    """
    spans = [_spans(n, [cut[1:] for cut in cuts if cut[0] == dim]) for dim, n in enumerate(shape)]
    found = []
    for picks in product(*map(enumerate, spans)):
        sizes = tuple(len(span) for _, span in picks)
        inside = tuple(sum(map(len, own[:n])) for own, (n, _) in zip(spans, picks, strict=True))
        found.append((Chunk(tuple(span.start for _, span in picks), sizes), Chunk(inside, sizes)))
    return Chunk.whole([sum(map(len, own)) for own in spans]), found


def chunks(name: str, tensor: Tensor) -> list[tuple[Chunk, Tensor]]:
    """Each box of the whole tensor that this rank holds, with a view of its values.

    That is one box, or none for an empty shard, or several for interleaved shards.
    """
    require_known_sharding(name, tensor)
    shard, shape = local(tensor).detach(), tuple(tensor.shape)
    if not isinstance(tensor, DTensor) or 0 in shape:
        return [(Chunk.whole(shape), shard)]
    cuts = []
    for placement, count, index in _places(tensor):
        if hasattr(placement, "dim"):
            cuts.append((placement.dim, int(getattr(placement, "split_factor", 1)), count, index))
        elif not placement.is_replicate():
            raise EMAError(f"{name} has {layout(tensor)}. Redistribute it to Shard or Replicate.")
    expected, found = _geometry(shape, tuple(cuts))
    if expected.sizes != shard.shape and (expected.numel or shard.numel()):
        raise EMAError(
            f"{name} has {layout(tensor)}, which gives this rank {expected.sizes}, but its shard "
            f"is {tuple(shard.shape)}. Cut uneven shards as torch.chunk does."
        )
    return [(chunk, inside.cut(shard, expected)) for chunk, inside in found]


def reduced(tensor: Tensor) -> Tensor:
    """`tensor` with no pending sum in its placements. Collective on its mesh if it has one."""
    if not isinstance(tensor, DTensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.redistribute(placements=placements)


def wrap(shard: Tensor, like: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor laid out as `like`, on the device it is on."""
    if not isinstance(like, DTensor):
        if found := _checkpointable(like):
            vars(shard).update(zip(_CHECKPOINTABLE, found, strict=True))
        return shard
    # DTensor.from_local would move a host shard to the mesh's device.
    with internals.needed_for("Making a sharded average"):
        spec: Any = like._spec
        if spec.tensor_meta.dtype != shard.dtype:
            spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
        return DTensor(shard, spec, requires_grad=False)


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    # Made in a trainer's validation, an inference tensor could never be updated afterwards.
    with torch.inference_mode(False):
        return wrap(torch.empty_like(local(tensor), dtype=dtype, device=device), tensor)


def clone(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    copy = empty_like(tensor, dtype, device)
    local(copy).copy_(local(tensor).detach())
    return copy


def gather(name: str, tensor: Tensor) -> Tensor:
    """Collective on the tensor's mesh. The whole tensor; it may share memory with `tensor`."""
    require_known_sharding(name, tensor)
    if not isinstance(tensor, DTensor):
        return local(tensor).detach()
    # NCCL cannot gather host tensors.
    staged = local(tensor).detach().to(tensor.device_mesh.device_type).contiguous()
    return wrap(staged, tensor).full_tensor()  # type: ignore[attr-defined]


def shard_of(name: str, given: Tensor, like: Tensor) -> Tensor:
    """The part of `given`, whole or sharded alike, that matches this rank's part of `like`."""
    if _checkpointable(given) and layout(given) == layout(like):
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
