"""What a save will write: the state at one moment under flat keys, and the rank for each."""

import io
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor

from ..._base.messages import cause
from ..._comm import agreement, mesh_collectives, replicas
from ..._comm.ranks import Ranks
from ..._comm.replicas import Claims, Held
from ..._core.average import stored_form
from ..._core.average.average import Average
from ..._core.model.scan import Scan
from ..._core.torch import aliasing, chunking, comparing, dtensor, layouts, pinned_memory
from ..._core.torch.chunking import Chunk
from ..._export.source import specs_of
from ..._storage import unpickler
from ..._storage.torch_save import torch_save
from ..._storage.unpickler import UnsafeClass
from ...errors import EMAError, warn
from .._format import by_rank, tree
from .._format.manifest import Models
from .._format.tree import KeyPath, Node
from .model_descriptions import CapturedModel, StageModel, describe_models
from .roles import Label, Role, judge, role_of


class Piece(NamedTuple):
    """What one rank writes under one flat key: a chunk of a tensor, or the bytes of an archive."""

    key: str
    chunk: Chunk | None
    value: Tensor | bytes


class _StageInfo(NamedTuple):
    """What a rank tells the others before a save. Only pipeline stages differ in it."""

    metas: dict[str, str]  # of each average
    models: dict[str, StageModel]


def _archive(value: object) -> bytes:
    stream = io.BytesIO()
    torch_save(value, stream)
    return stream.getvalue()


def _warn_unless_it_loads(key: str, archive: bytes) -> None:
    try:
        unpickler.load(io.BytesIO(archive), is_bounded=False)
    except UnsafeClass as names:
        warn(
            f"{key} is saved, but a load will refuse it by default. {unpickler.how_to_allow(names)}"
        )
    except Exception as error:  # the value's own code, or an instruction that is not allowed
        warn(
            f"{key} is saved, but a load will fail on it by default ({cause(error)}). Save plain "
            "data in its place, or try a load with weights_only=False."
        )


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _digest(key: str, value: Any) -> int:
    """A hash that equal values share across ranks. It refuses a DTensor, which would be cut."""
    digest = xxhash.xxh3_64()

    class Hasher(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if dtensor.is_sharded(item):
                raise EMAError(
                    f"{key} is a {type(value).__name__} with a DTensor inside, so only one rank's "
                    "shard would be stored. Keep DTensors in dicts and lists, outside any PerRank."
                )
            if _is_dense(item) and not dtensor.is_quantized(item) and not item.is_meta:
                return f"{item.shape}{item.dtype}{comparing.fingerprint(item.detach().cpu())}"
            # A set's order differs by process, and whether equal strings are one object may too.
            if isinstance(item, set | frozenset):
                return f"{type(item)}{sorted(_digest(key, each) for each in item)}"
            return item.encode(errors="surrogatepass") if type(item) is str else None

    Hasher(SimpleNamespace(write=digest.update)).dump(value)
    return digest.intdigest()


class Capture:
    """Items add their values, and then `settle` leaves this rank's `pieces`.

    Until `copy_to_host`, its tensors are those of the model and the averages.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.paths: dict[str, KeyPath] = {}
        self.tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.pieces: list[Piece] = []
        self.described_models = Models()  # filled on rank 0
        # The flat keys whose values show divergence, and whether each may be a mask.
        self.may_be_infinite: dict[str, bool] = {}
        self.has_values_by_rank = False
        self.optimizer_groups: dict[str, int] = {}  # a hash for each key, stored if it is split
        self._claims: dict[str, Claims] = {}
        self._held: dict[str, Held] = {}
        self._loadable: set[int | None] = set()  # the digests of the values that were tried
        self._labels: dict[str, Label] = {}
        # Outlines that say nothing new, and so are stored only if they differ by rank.
        self._spare_outlines: dict[str, Node] = {}
        self._averages: dict[str, tuple[Average, Scan]] = {}
        self._metas: dict[str, tuple[KeyPath, str]] = {}
        self._models: dict[str, CapturedModel] = {}

    def _new_key(self, path: KeyPath, label: Label) -> str:
        key = tree.flat(path)
        while key in self.paths:  # {1: ..., "1": ...}, which DCP would refuse
            if self.paths[key][0] != path[0]:
                raise ValueError(
                    f"state[{self.paths[key][0]!r}] and state[{path[0]!r}] would both be stored as "
                    f"{key!r}. Rename one of the two keys."
                )
            key, path = f"{key}~", (*path[:-1], f"{path[-1]}~")
        self.paths[key], self._labels[key] = path, label
        return key

    def _add_archive(self, key: str, value: object) -> None:
        self.pieces.append(Piece(key, None, archive := _archive(value)))
        digest = self._claims[key].chunks[None]
        if digest not in self._loadable:
            _warn_unless_it_loads(key, archive)
            self._loadable.add(digest)

    def add(self, path: KeyPath, value: Any, role: Role, owner: str | None = None) -> Node:
        """Add one value under one flat key, and return its leaf. `Label` explains `owner`."""
        key = self._new_key(path, Label(role, owner or tree.flat(path), dtensor.is_sharded(value)))
        if not _is_dense(value):
            self._claims[key] = Claims(None, {None: _digest(key, value)})
            self._add_archive(key, value)
            return tree.LEAF, key, None
        if role in (Role.WEIGHT, Role.BUFFER, Role.WEIGHT_OR_BUFFER):
            self.may_be_infinite[key] = role is not Role.WEIGHT
        if dtensor.local(value).is_meta:
            raise EMAError(f"{key} is on the meta device and has no values. Leave it out.")
        if layouts.is_held(value):
            value = mesh_collectives.reduced(value)
            chunks = dict(chunking.chunks(key, value))
            self.tensors[key] = tuple(value.shape), value.dtype
            # Buffers and plain values may differ between replicas, and the first one's count.
            takes_turns = role in (Role.WEIGHT, Role.SHARD_STATE)
            if (
                replicas.chosen_replica(key, value)
                if takes_turns
                else not layouts.replica(value)[0]
            ):
                self.pieces += [Piece(key, chunk, values) for chunk, values in chunks.items()]
                # If its mesh has all ranks, no other can claim these chunks, and none need ask.
                if layouts.mesh_size(value) != self.ranks.size:
                    self._claim(key, value, chunks)
        return tree.LEAF, key, layouts.placements_text(value)

    def _claim(self, key: str, value: Tensor, chunks: dict[Chunk, Tensor]) -> None:
        label = self._labels[key]
        is_own_state = label.role in (Role.PLAIN, Role.OPTIMIZER_STATE) and not label.is_sharded
        if is_own_state and hasattr(value, "__tensor_flatten__"):
            # Quantized replicas are not compared, but such state has to be: by its inner tensors.
            digest = hash(tuple(comparing.fingerprints(dtensor.memory_of(value))))
            self._claims[key] = Claims(self.tensors[key], dict.fromkeys(chunks, digest))
        else:
            self._held[key] = Held(value, chunks, compare=True)

    def add_nested(self, path: KeyPath, value: object, role: Role) -> None:
        """Add any value with its outline, so that it can be loaded as it is."""
        owner, weight_keys = tree.flat(path), []

        def store(inner: KeyPath, item: object, among_weights: bool) -> Node:
            # In a wrapper of the user's, a model's buffers cannot be told from its parameters.
            of_model = _is_dense(item) and (among_weights or dtensor.is_sharded(item))
            if role is Role.PLAIN and of_model:
                weight_keys.append(tree.flat(inner))
                return self.add(inner, item, Role.WEIGHT_OR_BUFFER, owner)
            return self.add(inner, item, role, owner)

        node = tree.cut_up(value, path, store)
        label = Label(role, owner, weight_keys=tuple(weight_keys))
        self._add_outline(path, node, label, is_spare=node[0] == tree.LEAF)

    def add_optimizer_state(self, path: KeyPath, state: dict[Any, Any], role: Role) -> None:
        """Add the state of one parameter. The first part of `path` is the optimizer's key."""
        owner = str(path[0])
        node = tree.cut_up(state, path, lambda inner, item, _: self.add(inner, item, role, owner))
        is_flat = all(isinstance(key, str) and child[0] == tree.LEAF for key, child in node[2])
        # The outline differs if only some ranks have state for this parameter. That is refused for
        # a DTensor with replicas, since the replica whose turn it is to write may lack it.
        has_replicas = any(
            dtensor.is_sharded(value) and layouts.is_held(value) and layouts.replica(value)[1] > 1
            for value in state.values()
        )
        label = Label(Role.OPTIMIZER_STATE, owner, is_sharded=has_replicas)
        self._add_outline(path, node, label, is_spare=is_flat)

    def _add_outline(self, path: KeyPath, node: Node, label: Label, is_spare: bool) -> None:
        key = self._new_key((tree.OUTLINES + tree.flat(path),), label)
        self._claims[key] = Claims(None, {None: _digest(key, node)})
        if is_spare:
            self._spare_outlines[key] = node
        else:
            self._add_archive(key, node)

    def add_average(
        self, path: KeyPath, average: Average, narrow: Callable[[str, Tensor], Tensor] | None = None
    ) -> Scan:
        """`narrow` gives what to store in place of a parameter's average."""
        scan = average.scan_live("save the average")
        state = average.state(scan)
        for name, shard in state["shadow"].items():
            role = role_of(scan.by_name[name])
            if narrow and role is Role.WEIGHT:
                shard = narrow(name, shard)
            self.add((*path, "shadow", name), shard, role)
        for name, tensor in state.get("target", {}).items():
            self.add((*path, "target", name), tensor, Role.UNCHECKED)
        for name in ("step", "num_updates"):
            self.add((*path, name), state[name], Role.UNCHECKED)
        self._averages[tree.flat(path)] = average, scan
        self._metas[tree.flat(path)] = path, state["meta"]
        return scan

    def describe_model(self, key: str, scan: Scan, tracked: frozenset[str]) -> dict[str, Any]:
        """Note what an export will need to know when it has no model. Returns the state dict."""
        same = [model.state for model in self._models.values() if model.scan.parts == scan.parts]
        self._models[key] = CapturedModel(scan, same[0] if same else scan.state_dict(), tracked)
        return self._models[key].state

    def settle(self) -> None:
        """Collective. Check that the ranks' values belong together, and share out the writing."""
        ranks = self.ranks
        agreement.require_one_average(ranks, self._averages)
        own = _StageInfo({key: meta for key, (_, meta) in self._metas.items()}, {})
        for key, (scan, state, _) in self._models.items():
            own.models[key] = StageModel(scan.sources(state), specs_of(state))
        stages = [stage for _, stage in ranks.distinct(own)]
        for key, (path, _) in self._metas.items():
            metas = [stage.metas[key] for stage in stages if key in stage.metas]
            self.add((*path, "meta"), stored_form.merge_metas(metas), Role.UNCHECKED)
        if ranks.rank == 0:
            scans = {key: scan for key, (_, scan) in self._averages.items()}
            by_stage = [stage.models for stage in stages]
            self.described_models = describe_models(self._models, scans, by_stage)
        self._claims |= ranks.together(lambda: replicas.claims(ranks, self._held), "hash the state")
        assignment = replicas.assign(ranks, self._claims, shares=True)
        for_each_rank, record = judge(ranks, self._labels, assignment.differing)
        for key in sorted(for_each_rank & self._spare_outlines.keys()):
            self._add_archive(key, self._spare_outlines[key])

        def is_ours_to_write(piece: Piece) -> bool:
            return piece.key not in self._claims or piece.chunk in assignment.own.get(piece.key, ())

        differing = [piece for piece in self.pieces if piece.key in for_each_rank]
        self.pieces = list(filter(is_ours_to_write, self.pieces))
        self.has_values_by_rank = bool(for_each_rank)
        for key in self.optimizer_groups.keys() & record.split_optimizers:
            path = (by_rank.groups_key(ranks.rank, key),)
            self.add(path, self.optimizer_groups[key], Role.UNCHECKED)
        if ranks.rank:
            self.pieces += map(self._under_own_key, differing)
        elif self.has_values_by_rank:
            self.add((by_rank.KEY,), tuple(record), Role.UNCHECKED)
        self._averages, self._models, self._claims, self._held = {}, {}, {}, {}

    def _under_own_key(self, piece: Piece) -> Piece:
        key = by_rank.own_key(self.ranks.rank, piece.key)
        self.paths[key] = (key,)
        if piece.chunk:
            self.tensors[key] = self.tensors[piece.key]
        if piece.key in self.may_be_infinite:
            self.may_be_infinite[key] = self.may_be_infinite[piece.key]
        return piece._replace(key=key)

    def copy_to_host(self) -> None:
        """Afterwards, training may go on."""
        self.pieces = on_host(self.pieces)


def on_host(pieces: list[Piece]) -> list[Piece]:
    """The pieces with copies of their values in host memory. Tied ones share their copy."""
    ties = [aliasing.view_of(piece.value) for piece in pieces]
    plain = {tie: cast(Tensor, piece.value) for tie, piece in zip(ties, pieces, strict=True) if tie}
    copies = dict(
        zip(plain, pinned_memory.host_copies([(t, t.dtype) for t in plain.values()]), strict=True)
    )
    copied = []
    for tie, piece in zip(ties, pieces, strict=True):
        if isinstance(piece.value, Tensor):
            piece = piece._replace(value=copies[tie] if tie else _archive(piece.value))
        copied.append(piece)
    return copied
