"""`Capture`: the state that a save will write, under flat keys, and the rank for each piece."""

import io
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeGuard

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
from .._format.by_rank import ByRank
from .._format.manifest import Models
from .._format.tree import KeyPath, Node
from .model_descriptions import CapturedModel, StageModel, describe_models
from .roles import Label, Role, judge_differing_keys, role_of


class Piece(NamedTuple):
    """A chunk of a tensor, or any other value, that this rank may write under a flat key."""

    key: str
    chunk: Chunk | None  # None if the value is not stored as a tensor
    value: Tensor | bytes  # the chunk's values, or a finished `torch.save` archive


class _CapturedMeta(NamedTuple):
    """An average's `meta` on this rank, before it is merged with that of other pipeline stages."""

    path: KeyPath  # of the average
    json: str


class _StageInfo(NamedTuple):
    """A rank's message to the others before a save. It differs only between pipeline stages."""

    metas: dict[str, str]  # the `meta` of each average, by the average's flat key
    models: dict[str, StageModel]


def _to_archive(value: object) -> bytes:
    """Return the bytes that `torch.save` writes for `value`."""
    stream = io.BytesIO()
    torch_save(value, stream)
    return stream.getvalue()


def _warn_unless_it_loads(key: str, archive: bytes) -> None:
    """Unpickle `archive` as a load does by default, and warn if that fails."""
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


def _is_dense(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a tensor that is stored in chunks.

    Sparse tensors, and those of a dtype such as `torch.qint8`, are pickled whole. A tensor subclass
    that is quantized, in the sense of `dtensor.is_quantized`, is stored in chunks.
    """
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _digest(key: str, value: object) -> int:
    """Return a hash of `value` that is equal on all ranks that have an equal value.

    Raises if the value holds a DTensor, since a pickle would store only one rank's shard. `key` is
    for that message.
    """
    digest = xxhash.xxh3_64()

    class Hasher(pickle.Pickler):
        """A pickler that replaces each object whose pickle may differ between processes."""

        def persistent_id(self, item: object) -> str | bytes | None:
            """Return what to hash in place of `item`, or None to pickle `item` as usual."""
            if dtensor.is_dtensor(item):
                raise EMAError(
                    f"{key} is a {type(value).__name__} with a DTensor inside, so only one rank's "
                    "shard would be stored. Keep DTensors in dicts and lists, outside any PerRank."
                )
            if _is_dense(item) and not dtensor.is_quantized(item) and not item.is_meta:
                return f"{item.shape}{item.dtype}{comparing.fingerprint(item.detach().cpu())}"
            if isinstance(item, set | frozenset):
                # The order of a set's members differs by process.
                return f"{type(item)}{sorted(_digest(key, member) for member in item)}"
            if type(item) is str:
                # A pickle writes a repeated object as a reference, and whether two equal strings
                # are one object may differ by process. The encoded bytes are made anew each time.
                return item.encode(errors="surrogatepass")
            return None

    Hasher(SimpleNamespace(write=digest.update)).dump(value)
    return digest.intdigest()


def _has_replicas(value: object) -> bool:
    """Return whether `value` is a DTensor of which this rank and another hold the same shard."""
    if not isinstance(value, Tensor) or not dtensor.is_dtensor(value) or not layouts.is_held(value):
        return False
    return layouts.replica(value).total > 1


def _is_writing_replica(key: str, tensor: Tensor, role: Role) -> bool:
    """Return whether this rank writes its shard, of all ranks in the tensor's mesh that hold it."""
    if role in (Role.WEIGHT, Role.SHARD_STATE):
        return replicas.is_chosen_replica(key, tensor)  # the replicas are equal, and take turns
    # Buffers and plain values may differ between replicas, and the first replica's values count.
    return layouts.replica(tensor).number == 0


class Capture:
    """One rank's part of the state that a save is about to write.

    Each item adds its values with the `add` methods. Then all ranks call `settle`, which leaves in
    `pieces` only what this rank has to write. Until `copy_to_host` is called, the pieces are views
    of the tensors of the models and the averages, not copies.

    A rank makes a *claim* on a piece that other ranks may hold too. `settle` compares the claims of
    all ranks, and gives each claimed piece to one of them. A piece with no claim is simply written.
    See [Note: who writes a chunk].

    Attributes:
        paths: The path of each flat key.
        tensor_specs: The whole shape and the dtype of each tensor on this rank, by flat key.
        pieces: What this rank may write, and after `settle`, what it has to write.
        described_models: The manifest's record of the models. `settle` fills it on rank 0.
        divergence_checks: The flat keys to check for divergence, each with whether it may hold
            infinities, as a mask does. NaN always counts as divergence.
        has_values_by_rank: Whether `settle` found values that each rank has to store for itself.
        optimizer_groups: The hash of each optimizer item's classes and groups, by the item's key.
            It is stored only for a split optimizer. See [Note: split optimizers].
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.paths: dict[str, KeyPath] = {}
        self.tensor_specs: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.pieces: list[Piece] = []
        self.described_models = Models()
        self.divergence_checks: dict[str, bool] = {}
        self.has_values_by_rank = False
        self.optimizer_groups: dict[str, int] = {}

        self._labels: dict[str, Label] = {}
        self._claims: dict[str, Claims] = {}
        # Tensors whose claims `settle` has yet to make. It hashes them all at once.
        self._tensors_to_claim: dict[str, Held] = {}
        # The digests of the values whose archives have been tried with the unpickler.
        self._tried_digests: set[int | None] = set()
        # Outlines that say no more than the flat keys do. They are stored only if ranks differ.
        self._redundant_outlines: dict[str, Node] = {}
        self._averages: dict[str, tuple[Average, Scan]] = {}
        self._metas: dict[str, _CapturedMeta] = {}
        self._models: dict[str, CapturedModel] = {}

    # Adding values

    def _new_key(self, path: KeyPath, label: Label) -> str:
        """Register and return an unused flat key for `path`.

        Two paths can have the same flat key, as in `{1: ..., "1": ...}`, which DCP would refuse.
        Inside one item, the later key gets a "~" at its end. Between two items, this raises.
        """
        key = tree.flat(path)
        while key in self.paths:
            if self.paths[key][0] != path[0]:
                raise ValueError(
                    f"state[{self.paths[key][0]!r}] and state[{path[0]!r}] would both be stored as "
                    f"{key!r}. Rename one of the two keys."
                )
            key = f"{key}~"
            path = (*path[:-1], f"{path[-1]}~")
        self.paths[key] = path
        self._labels[key] = label
        return key

    def _claim_pickled(self, key: str, value: object) -> None:
        """Claim a value that is stored as one archive, with a hash to compare the ranks by."""
        self._claims[key] = Claims(None, {None: _digest(key, value)})

    def _add_archive(self, key: str, value: object) -> None:
        """Add a piece with the archive of a claimed value, and warn if a load would fail on it."""
        archive = _to_archive(value)
        self.pieces.append(Piece(key, None, archive))
        digest = self._claims[key].chunks[None]  # a pickled value has the one chunk None
        if digest not in self._tried_digests:  # equal values are tried only once
            _warn_unless_it_loads(key, archive)
            self._tried_digests.add(digest)

    def add(self, path: KeyPath, value: object, role: Role, owner: str | None = None) -> Node:
        """Add one value under one flat key, and return its leaf node for an outline.

        `owner` is as in `Label`. By default, the value is its own owner.
        """
        label = Label(role, owner or tree.flat(path), dtensor.is_dtensor(value))
        key = self._new_key(path, label)
        if not _is_dense(value):
            self._claim_pickled(key, value)
            self._add_archive(key, value)
            return tree.LEAF, key, None
        if role in (Role.WEIGHT, Role.STATISTIC, Role.WEIGHT_OR_BUFFER):
            self.divergence_checks[key] = role is not Role.WEIGHT
        if dtensor.local(value).is_meta:
            raise EMAError(f"{key} is on the meta device and has no values. Leave it out.")
        if layouts.is_held(value):
            value = mesh_collectives.reduced(value)
            self._add_chunks(key, value, role)
        return tree.LEAF, key, layouts.placements_text(value)

    def _add_chunks(self, key: str, tensor: Tensor, role: Role) -> None:
        """Add a piece for each chunk that this rank holds, unless another replica writes it."""
        chunks = dict(chunking.chunks(key, tensor))
        self.tensor_specs[key] = (tuple(tensor.shape), tensor.dtype)
        if not _is_writing_replica(key, tensor, role):
            return
        self.pieces += [Piece(key, chunk, values) for chunk, values in chunks.items()]
        # If the tensor's mesh has all ranks, no other rank writes these chunks, so they need no
        # claim. Otherwise, ranks outside the mesh may hold a tensor with the same key.
        if layouts.mesh_size(tensor) != self.ranks.size:
            self._claim_chunks(key, tensor, chunks)

    def _claim_chunks(self, key: str, tensor: Tensor, chunks: dict[Chunk, Tensor]) -> None:
        """Claim the chunks of a tensor, or leave it to `settle` to hash and claim them."""
        label = self._labels[key]
        may_differ = label.role in (Role.PLAIN, Role.OPTIMIZER_STATE) and not label.has_dtensor
        if may_differ and hasattr(tensor, "__tensor_flatten__"):
            # `replicas.claims` does not hash a quantized tensor. But this one is stored for each
            # rank if the ranks differ, so it has to be compared. Hash its inner tensors.
            digest = hash(tuple(comparing.fingerprints(dtensor.memory_of(tensor))))
            self._claims[key] = Claims(self.tensor_specs[key], dict.fromkeys(chunks, digest))
        else:
            self._tensors_to_claim[key] = Held(tensor, chunks, compare=True)

    def add_nested(self, path: KeyPath, value: object, role: Role) -> None:
        """Add each leaf of any value, and the value's outline. See [Note: outlines]."""
        owner = tree.flat(path)
        weight_keys = []

        def store_leaf(leaf_path: KeyPath, leaf: object, among_weights: bool) -> Node:
            """Add one leaf. In a plain value, a model's tensors get a role of their own."""
            belongs_to_model = _is_dense(leaf) and (among_weights or dtensor.is_dtensor(leaf))
            if role is Role.PLAIN and belongs_to_model:
                # In a user's wrapper, a model's buffers cannot be told from its parameters.
                weight_keys.append(tree.flat(leaf_path))
                return self.add(leaf_path, leaf, Role.WEIGHT_OR_BUFFER, owner)
            return self.add(leaf_path, leaf, role, owner)

        outline = tree.cut_up(value, path, store_leaf)
        label = Label(role, owner, weight_keys=tuple(weight_keys))
        self._add_outline(path, outline, label, is_redundant=tree.is_leaf(outline))

    def add_optimizer_state(self, path: KeyPath, state: dict[Any, object], role: Role) -> None:
        """Add the optimizer state of one parameter. `path` starts with the optimizer's key."""
        owner = str(path[0])

        def store_leaf(leaf_path: KeyPath, leaf: object, among_weights: bool) -> Node:
            return self.add(leaf_path, leaf, role, owner)

        outline = tree.cut_up(state, path, store_leaf)
        _, _, entries = outline
        is_flat = all(isinstance(name, str) and tree.is_leaf(node) for name, node in entries)
        # The outline differs by rank if only some ranks have state for this parameter. With
        # `has_dtensor`, the save refuses that. It has to for a DTensor with replicas, because the
        # replica whose turn it is to write may be one that has no state.
        has_replicas = any(_has_replicas(value) for value in state.values())
        label = Label(Role.OPTIMIZER_STATE, owner, has_dtensor=has_replicas)
        self._add_outline(path, outline, label, is_redundant=is_flat)

    def _add_outline(self, path: KeyPath, outline: Node, label: Label, is_redundant: bool) -> None:
        """Add the outline of the value at `path`.

        An outline `is_redundant` if the flat keys say as much. It is still compared across the
        ranks, but it is stored only if they differ.
        """
        key = self._new_key((tree.OUTLINES + tree.flat(path),), label)
        self._claim_pickled(key, outline)
        if is_redundant:
            self._redundant_outlines[key] = outline
        else:
            self._add_archive(key, outline)

    def add_average(
        self, path: KeyPath, average: Average, narrow: Callable[[str, Tensor], Tensor] | None = None
    ) -> Scan:
        """Add the stored form of an average, and return the scan of its model.

        `narrow` is called with the name and the average of each parameter, and returns the tensor
        to store in its place, such as a 16-bit copy.
        """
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
        self._averages[tree.flat(path)] = (average, scan)
        # `settle` adds the meta, once it has merged the metas of all pipeline stages.
        self._metas[tree.flat(path)] = _CapturedMeta(path, state["meta"])
        return scan

    def describe_model(self, key: str, scan: Scan, tracked: frozenset[str]) -> dict[str, Any]:
        """Note a model for the manifest's record, and return the model's state dict.

        The record lets an export work with no model code. `CapturedModel` explains `tracked`.
        """
        state = self._state_dict_of(scan)
        self._models[key] = CapturedModel(scan, state, tracked)
        return state

    def _state_dict_of(self, scan: Scan) -> dict[str, Any]:
        """Return a model's state dict. It is taken once, however many items share the model."""
        for model in self._models.values():
            if model.scan.parts == scan.parts:
                return model.state
        return scan.state_dict()

    # Agreeing with the other ranks

    def settle(self) -> None:
        """Collective. Check that the ranks' values belong together, and share out the writing."""
        agreement.require_one_average(self.ranks, self._averages)
        stages = self._exchange_stage_infos()
        self._add_merged_metas(stages)
        if self.ranks.rank == 0:
            scans = {key: scan for key, (_, scan) in self._averages.items()}
            models_by_stage = [stage.models for stage in stages]
            self.described_models = describe_models(self._models, scans, models_by_stage)
        self._share_out_pieces()
        # The write needs none of these, and may go on in the background for long.
        self._averages = {}
        self._models = {}
        self._claims = {}
        self._tensors_to_claim = {}

    def _exchange_stage_infos(self) -> list[_StageInfo]:
        """Collective. Return each distinct `_StageInfo` of the ranks: one per pipeline stage."""
        metas = {key: meta.json for key, meta in self._metas.items()}
        models = {}
        for key, model in self._models.items():
            models[key] = StageModel(
                model.scan.entry_names_by_key(model.state), specs_of(model.state)
            )
        return [stage for _, stage in self.ranks.distinct(_StageInfo(metas, models))]

    def _add_merged_metas(self, stages: Sequence[_StageInfo]) -> None:
        """Add each average's `meta`, merged so that it describes the tensors of all `stages`."""
        for key, meta in self._metas.items():
            stage_metas = [stage.metas[key] for stage in stages if key in stage.metas]
            self.add((*meta.path, "meta"), stored_form.merge_metas(stage_metas), Role.UNCHECKED)

    def _share_out_pieces(self) -> None:
        """Collective. Compare the ranks' claims, and keep only the pieces that this rank writes."""
        ranks = self.ranks
        self._claims |= ranks.together(
            lambda: replicas.claims(ranks, self._tensors_to_claim), "hash the state"
        )
        assignment = replicas.assign(ranks, self._claims, balanced=True)
        per_rank_keys, record = judge_differing_keys(ranks, self._labels, assignment.differing)
        for key in sorted(per_rank_keys & self._redundant_outlines.keys()):
            self._add_archive(key, self._redundant_outlines[key])

        # Set these aside first. This rank may have to store them under its own keys, even if a
        # lower rank writes them under the usual keys.
        per_rank_pieces = [piece for piece in self.pieces if piece.key in per_rank_keys]
        pieces_to_write = []
        for piece in self.pieces:
            is_claimed = piece.key in self._claims
            if not is_claimed or piece.chunk in assignment.own.get(piece.key, ()):
                pieces_to_write.append(piece)
        self.pieces = pieces_to_write
        self.has_values_by_rank = bool(per_rank_keys)
        self._add_values_by_rank(per_rank_pieces, record)

    def _add_values_by_rank(self, per_rank_pieces: list[Piece], record: ByRank) -> None:
        """Add the pieces and records that this rank stores because some values differ by rank.

        The claims have been settled by now, so this rank writes all that is added here. See
        [Note: values that differ by rank].
        """
        for key in self.optimizer_groups.keys() & record.split_optimizers:
            path = (by_rank.groups_key(self.ranks.rank, key),)
            self.add(path, self.optimizer_groups[key], Role.UNCHECKED)
        if self.ranks.rank != 0:
            for piece in per_rank_pieces:
                self._add_under_key_for_rank(piece)
        elif self.has_values_by_rank:
            self.add((by_rank.KEY,), tuple(record), Role.UNCHECKED)

    def _add_under_key_for_rank(self, piece: Piece) -> None:
        """Add `piece` again, under the flat key for this rank's value."""
        key = by_rank.key_for_rank(self.ranks.rank, piece.key)
        self.paths[key] = (key,)
        if piece.chunk:
            self.tensor_specs[key] = self.tensor_specs[piece.key]
        if piece.key in self.divergence_checks:
            self.divergence_checks[key] = self.divergence_checks[piece.key]
        self.pieces.append(piece._replace(key=key))

    def copy_to_host(self) -> None:
        """Replace each piece's tensor with a copy in host memory, so that training may go on."""
        self.pieces = copied_to_host(self.pieces)


def copied_to_host(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces with copies of their values in host memory.

    Tied pieces, which are views of the same memory, share one copy. A quantized tensor has no plain
    memory to copy, so it becomes the bytes of its archive.
    """
    views = [aliasing.view_of(piece.value) for piece in pieces]  # None if there is no plain memory
    tensor_by_view = {}
    for piece, view in zip(pieces, views, strict=True):
        if view and isinstance(piece.value, Tensor):
            tensor_by_view[view] = piece.value
    wanted = [(tensor, tensor.dtype) for tensor in tensor_by_view.values()]
    copy_by_view = dict(zip(tensor_by_view, pinned_memory.host_copies(wanted), strict=True))

    copied_pieces = []
    for piece, view in zip(pieces, views, strict=True):
        if view:
            piece = piece._replace(value=copy_by_view[view])
        elif isinstance(piece.value, Tensor):
            piece = piece._replace(value=_to_archive(piece.value))
        copied_pieces.append(piece)
    return copied_pieces
