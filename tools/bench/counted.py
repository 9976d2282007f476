"""What a 7B model would cost on 8 and on 1,024 accelerators: counted, and not timed.

Only the planning is timed. It is work on the host, and the real code does it for all the ranks.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_ema import EMA, checkpoint
from fsdp_ema._core.torch.chunking import Chunk
from fsdp_ema._core.update import batching, dither, interface, kernels
from fsdp_ema._export import all_gather, batches
from fsdp_ema._export.source import Spec
from fsdp_ema.checkpoint._format import torch_internals, uploader
from fsdp_ema.checkpoint._format.filling import Filling
from fsdp_ema.checkpoint._format.reader import Reader
from fsdp_ema.checkpoint._root.commit import StagingFolder
from fsdp_ema.checkpoint._write import data_file, metadata_file

from . import shapes
from .measure import Row, Setup, seconds

WORLDS = 8, 1024
BRAIN, SINGLE = torch.bfloat16, torch.float32
# The weights' dtype, the shadow's, and the decay. A decay of 0.99999 is dithered.
UPDATES = [
    (SINGLE, SINGLE, 0.999),
    (SINGLE, SINGLE, 0.99999),
    (BRAIN, SINGLE, 0.999),
    (BRAIN, SINGLE, 0.99999),
    (BRAIN, BRAIN, 0.999),
]


def _case(world: int) -> str:
    return f"7B on {world:,} ranks (counted, not timed)"


def _shapes(setup: Setup) -> list[torch.Size]:
    blocks = nn.Sequential(*shapes.seven_b_blocks(max(32 // setup.shrink, 1)))
    return [parameter.shape for parameter in blocks.parameters()]


def _shard(shape: torch.Size, world: int, rank: int = 0) -> Chunk:
    rows = -(-shape[0] // world)
    first = min(rank * rows, shape[0])
    return Chunk((first, *[0] * len(shape[1:])), (min(rows, shape[0] - first), *shape[1:]))


class _Traffic(TorchDispatchMode):
    """Operations that are no views, and the bytes that they read and write."""

    launches = nbytes = collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.collectives += "c10d" in str(func)
        if not func.is_view:
            read = args[1:] if "copy_" in str(func) else args
            written = args[0] if result is None else result
            touched = [each for each in tree_leaves([read, written]) if isinstance(each, Tensor)]
            self.launches += 1
            self.nbytes += sum(each.nbytes for each in touched)
        return result


def updates(setup: Setup) -> Iterator[Row]:
    """On tensors with no memory, in the batches of an accelerator."""
    for world in WORLDS:
        sizes = [_shard(shape, world).sizes for shape in _shapes(setup)]
        for live, shadow, decay in UPDATES:
            lives, shadows = (
                [torch.empty(size, dtype=dtype, device="meta") for size in sizes]
                for dtype in (live, shadow)
            )
            scratch = batching.Scratch(torch.device("meta"))
            kernel = kernels.make(shadows, live, scratch, buffers=False, fused=False)
            with _Traffic() as seen:
                kernel(lives, interface.Move(1 - decay, dither.dither_gain(1 - decay, 1), ""))
            what = f"update of {shadow} from {live} at {decay}".replace("torch.", "")
            yield Row(
                _case(world), what, seen.nbytes / sum(map(Tensor.numel, lives)), "bytes a value"
            )
            yield Row(_case(world), what, seen.launches, "launches")
            # The Triton kernel has one load of each, and one store.
            fused = live.itemsize + 2 * shadow.itemsize
            yield Row(_case(world), f"{what}, fused", fused, "bytes a value")


def _calls(model: nn.Module, folder: Path) -> dict[str, Callable[[], object]]:
    ema = EMA(model, 0.01, backup_device="cpu")
    offloaded = EMA(model, 0.01, "cpu")
    ema.update()
    offloaded.update()
    offloaded.weights()  # waits for that update
    state = {"model": model, "ema": ema}

    def swap() -> None:
        with ema.apply_to_model():
            pass

    return {
        "update": ema.update,
        "swap with a CPU backup": swap,
        "health": ema.health,
        "save": partial(checkpoint.save, state, folder, step=1),
        "async_save": lambda: checkpoint.async_save(state, folder, step=2).result(),
        "resume": partial(checkpoint.resume, state, folder),
        "stream": lambda: list(ema.stream()),
        "stream of an offloaded shadow": lambda: list(offloaded.stream()),
    }


def host_waits(setup: Setup) -> Iterator[Row]:
    """A simulation: one rank's shards on the tests' device. For 8 ranks, the shards and the batches
    are both scaled down to those of 1,024."""
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    import simulated_device

    simulated_device.install()
    sizes = [_shard(shape, WORLDS[-1]).sizes for shape in _shapes(setup)]
    model = nn.ParameterList(map(torch.rand, sizes)).to(simulated_device.NAME)
    for world in WORLDS:
        batch = uploader.DEVICE_BATCH_BYTES * world // WORLDS[-1]
        stream_batch = all_gather.DEVICE_BATCH_BYTES // WORLDS[-1]  # of whole tensors
        with (
            patch.object(uploader, "DEVICE_BATCH_BYTES", batch),
            patch.object(all_gather, "DEVICE_BATCH_BYTES", stream_batch),
        ):
            for name, call in _calls(model, setup.folder / str(world)).items():
                before = simulated_device.State.host_waits
                call()
                yield Row(
                    _case(world), name, simulated_device.State.host_waits - before, "host waits"
                )


def collectives(setup: Setup) -> Iterator[Row]:
    """On 2 real ranks. Only rank 0's own sends and receives grow with the world."""
    case = "7B on any number of ranks (counted, not timed)"
    sizes = _shapes(setup)
    for name, call in _calls(shapes.linears(len(sizes), 4, setup.mesh), setup.folder).items():
        if name in ("update", "health", "save", "resume"):
            with _Traffic() as seen:
                call()
            yield Row(case, name, seen.collectives, "collectives and messages")
    specs = {str(at): Spec(str(at), tuple(shape), BRAIN) for at, shape in enumerate(sizes)}
    cut = batches.cut_into_batches(
        specs, list(specs), all_gather.DEVICE_BATCH_BYTES, all_gather.DEVICE_BATCH_BYTES
    )
    yield Row(case, "stream in bfloat16", 2 * len(cut), "collectives", at_most=len(sizes))


def _plans_of_dcp(state: dict[str, Tensor], world: int) -> list[SavePlan]:
    (planner := DefaultSavePlanner()).set_up_planner(state)
    items = planner.create_local_plan().items

    def on_rank(item: WriteItem, rank: int) -> WriteItem:
        data = item.tensor_data
        chunk = ChunkStorageMetadata(*map(torch.Size, _shard(data.size, world, rank)))
        index = MetadataIndex(item.index.fqn, chunk.offsets)
        return WriteItem(
            index, item.type, tensor_data=TensorWriteData(chunk, data.properties, data.size)
        )

    return [SavePlan([on_rank(i, rank) for i in items], planner_data={}) for rank in range(world)]


def planning(setup: Setup) -> Iterator[Row]:
    """Rank 0's work on what the ranks send it in a save, and each rank's before a load reads."""
    world, folder = setup.mesh.size(), setup.folder
    state = shapes.seven_b(max(32 // setup.shrink, 1), setup.mesh, is_empty=True).state_dict()
    rows = [
        [
            data_file.WrittenPiece(
                key, (key,), (tuple(t.shape), t.dtype), chunk, 4 * chunk.numel, 0, False, False
            )
            for key, t in state.items()
            if (chunk := _shard(t.shape, world, rank)).numel
        ]
        for rank in range(world)
    ]
    sent, theirs = (
        list(map(pickle.dumps, rows)),
        list(map(pickle.dumps, _plans_of_dcp(state, world))),
    )
    stored = {}

    def our_save() -> None:
        stored["ours"] = metadata_file.build_metadata(
            StagingFolder(""), list(map(pickle.loads, sent)), state
        )

    def dcp_save() -> None:
        (planner := DefaultSavePlanner()).set_up_planner(state)
        plans, metadata = planner.create_global_plan(list(map(pickle.loads, theirs)))
        place = torch_internals.dcp_byte_range_class()
        metadata.storage_data = {i.index: place("file", 0, 1) for p in plans for i in p.items}
        stored["theirs"] = pickle.dumps(metadata)

    def dcp_load() -> None:
        (planner := DefaultLoadPlanner()).set_up_planner(state, pickle.loads(stored["theirs"]))
        planner.create_local_plan()

    times = {"save": (seconds(our_save), seconds(dcp_save))}
    metadata, files = stored["ours"]
    (folder / ".metadata").write_bytes(metadata)
    for name, size in files.items():
        with (folder / name).open("wb") as file:
            file.truncate(size)  # a hole, which takes no room
    times["resume"] = seconds(lambda: Filling(Reader(folder), state)), seconds(dcp_load)
    for name, (ours, dcp) in times.items():
        case = f"planning for 7B on {world:,} ranks (simulation)"
        yield Row(case, name, ours / dcp, "x DCP's", ms=1e3 * ours, at_most=1)
