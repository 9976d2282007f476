"""What a save will write: the state at one moment under flat keys, and the rank for each."""

import io
import pickle
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor

from ..._comm import agreement, mesh_collectives, replicas
from ..._comm.ranks import Ranks
from ..._comm.replicas import Claims, Held
from ..._core.average import stored_form
from ..._core.average.average import Average
from ..._core.model.scan import Entry, Scan
from ..._core.torch import aliasing, chunking, comparing, dtensor, layouts, pinned_memory
from ..._core.torch.chunking import Chunk
from ..._export.source import specs_of
from ..._storage import unpickler
from ..._storage.torch_save import torch_save
from ..._storage.unpickler import UnsafeClass
from ...errors import EMAError, warn
from .._format import tree
from .._format.manifest import Models
from .._format.tree import KeyPath, Node
from .model_descriptions import CapturedModel, StageModel, describe_models


class Role(Enum):
    """What a stored value is. That decides what happens if it differs by rank, or is not finite."""

    WEIGHT = "refused if it differs; must be finite"
    BUFFER = "rank 0's is stored, as BatchNorm's differ; must hold no NaN"
    SHARD_STATE = "an optimizer's, for a sharded parameter: refused if it differs"
    PLAIN = "each rank's is stored if it differs"
    UNCHECKED = "the lowest rank's is stored"


def role_of(entry: Entry) -> Role:
    """A buffer may be NaN on purpose. Only a normalization statistic shows divergence by that."""
    if not entry.is_buffer:
        return Role.WEIGHT
    return Role.BUFFER if entry.statistic_of else Role.UNCHECKED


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


def _warn_if_unsafe(key: str, archive: bytes) -> None:
    try:
        unpickler.load(io.BytesIO(archive), is_bounded=False)
    except UnsafeClass as name:
        warn(
            f"{key} is saved, but a load will refuse it by default. {unpickler.how_to_allow(name)}"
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
                return repr(sorted(map(repr, item))).encode()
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
        self._claims: dict[str, Claims] = {}
        self._held: dict[str, Held] = {}
        self._loadable: set[int] = set()  # the digests of the values that were tried
        self._roles: dict[str, Role] = {}
        self._averages: dict[str, tuple[Average, Scan]] = {}
        self._metas: dict[str, tuple[KeyPath, str]] = {}
        self._models: dict[str, CapturedModel] = {}

    def add(self, path: KeyPath, value: Any, role: Role) -> Node:
        """Add one value under one flat key, and return its leaf."""
        key = tree.flat(path)
        while key in self.paths:  # {1: ..., "1": ...}, which DCP would refuse
            if self.paths[key][0] != path[0]:
                raise ValueError(
                    f"state[{self.paths[key][0]!r}] and state[{path[0]!r}] would both be stored as "
                    f"{key!r}. Rename one of the two keys."
                )
            key, path = f"{key}~", (*path[:-1], f"{path[-1]}~")
        self.paths[key], self._roles[key] = path, role
        if role in (Role.WEIGHT, Role.BUFFER):
            self.may_be_infinite[key] = role is Role.BUFFER
        if not _is_dense(value):
            digest = _digest(key, value)
            self._claims[key] = Claims(None, {None: digest})
            self.pieces.append(Piece(key, None, archive := _archive(value)))
            if digest not in self._loadable:
                _warn_if_unsafe(key, archive)
                self._loadable.add(digest)
            return tree.LEAF, key, None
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
                    self._held[key] = Held(value, chunks, compare=True)
        return tree.LEAF, key, layouts.placements_text(value)

    def add_nested(self, path: KeyPath, value: object, role: Role, outline: bool = True) -> None:
        """Add any value, so that it can be loaded as it is."""

        roles = set()

        def store(inner: KeyPath, item: object, among_weights: bool) -> Node:
            # In a wrapper of the user's, a model's buffers cannot be told from its parameters.
            of_model = role is Role.PLAIN and (among_weights or dtensor.is_sharded(item))
            roles.add(own := Role.BUFFER if of_model and _is_dense(item) else role)
            return self.add(inner, item, own)

        node = tree.cut_up(value, path, store)
        if outline and node[0] != tree.LEAF:
            # Where there are weights, pipeline stages have different keys by right.
            is_plain = role is Role.PLAIN and Role.BUFFER not in roles
            self.add((tree.OUTLINES + tree.flat(path),), node, role if is_plain else Role.UNCHECKED)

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
        plain = self._judge(assignment.differing)

        def is_ours_to_write(piece: Piece) -> bool:
            if piece.key not in self._claims:
                return True
            # Pipeline stages have different containers. Without an outline, each loads its own.
            if piece.key.startswith(tree.OUTLINES) and piece.key in assignment.differing:
                return piece.key in plain and piece.chunk in assignment.own.get(piece.key, ())
            return piece.chunk in assignment.own.get(piece.key, ())

        ours = [piece for piece in self.pieces if piece.key in plain and ranks.rank]
        self.pieces = list(filter(is_ours_to_write, self.pieces))
        for piece in ours:
            key = tree.own_key(ranks.rank, piece.key)
            self.paths[key] = (key,)
            if piece.chunk:
                self.tensors[key] = self.tensors[piece.key]
            self.pieces.append(piece._replace(key=key))
        if plain and ranks.rank == 0:
            self.add((tree.DIFFERING,), (ranks.size, sorted(set(plain.values()))), Role.UNCHECKED)
        self._averages, self._models, self._claims, self._held = {}, {}, {}, {}

    def _judge(self, differing: dict[str, int]) -> dict[str, str]:
        """Collective. Refuse weights that differ by rank. Returns the plain values that do, each
        with its top-level key."""
        own = {
            key: (self._roles[key], self.paths[key][0]) for key in differing if key in self._roles
        }
        refused, plain = {}, {}
        for _, found in self.ranks.distinct(own):
            for key, (role, top_key) in found.items():
                if role in (Role.WEIGHT, Role.SHARD_STATE):
                    refused[key] = differing[key]
                elif role is Role.PLAIN:
                    plain[key] = str(top_key).removeprefix(tree.OUTLINES)
        replicas.refuse_differing(refused)
        return plain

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
