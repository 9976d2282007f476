"""The stored form of an average: format 1.

{"shadow": {name: tensor}, "step": tensor, "num_updates": tensor, "meta": JSON text}

If a teacher has tensors that lag behind the model, they are under a further key, "target".
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..._base.dtypes import dtype_name
from ..._base.messages import listing, stable_repr
from ..._base.versioned_json import parse_json
from ...errors import Damaged, EMAError
from ..model.scan import Scan
from ..shadow.shadow import Shadow
from ..torch import dtensor
from .step_rule import Counters, Position, StepRule

FORMAT = 1
KEYS = ("shadow", "step", "num_updates", "meta")
TENSOR_KEYS = ("shadow", "target")


class Settings(TypedDict):
    """What decides the average's values. Mode and device do not, and may change freely."""

    schedule: str
    start_step: int
    update_every: int
    dtype: str


@dataclass(frozen=True)
class TensorInfo:
    """One tracked tensor of the model."""

    names: list[str]  # several if it is tied
    dtype: str | None  # the model's; None if a checkpoint does not say
    buffer: bool


@dataclass(frozen=True)
class Meta:
    """The JSON under the key "meta". It also has "format"; a newer one is refused."""

    tensors: list[TensorInfo]
    whole_model: bool  # whether every tensor of the model is tracked
    reset_step: int
    last_decay: float | None
    follows_live: bool  # whether averaging is yet to begin
    settings: Settings  # only to warn of a change
    start_share: float | None  # release 0.1 did not store it
    joining: list[str]  # unfrozen since the last update: stored live, and not tracked yet
    lagging: list[str]  # the names under "target"

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: object) -> "Meta":
        what = "The saved average's 'meta'"
        keys = "tensors", "whole_model", "reset_step", "last_decay", "follows_live", "settings"
        fields = parse_json(text, what, FORMAT, keys)
        known = {key: fields[key] for key in keys}
        try:
            known["tensors"] = [
                TensorInfo(each["names"], each["dtype"], each["buffer"])
                for each in fields["tensors"]
            ]
        except (TypeError, KeyError) as error:
            raise Damaged(f"{what} is damaged ({error!r}). Use another copy.") from error
        lists = {key: fields.get(key, []) for key in ("joining", "lagging")}
        return cls(**known, **lists, start_share=fields.get("start_share"))

    def counters(self, step: int, num_updates: int) -> Counters:
        share = self.start_share
        if share is None:  # of the usual schedules, only a constant one keeps much of the start
            is_constant = self.settings["schedule"].startswith("Constant")
            share = (self.last_decay or 0) ** num_updates if is_constant or not num_updates else 0
        return Counters(step, self.reset_step, num_updates, self.last_decay, share)

    def position(self, step: int) -> Position:
        return Position(step, max(self.settings["start_step"], self.reset_step))

    def by_name(self) -> dict[str, TensorInfo]:
        """Each tensor under all of its tied names."""
        return {name: tensor for tensor in self.tensors for name in tensor.names}


def settings(rule: StepRule, shadow: Shadow) -> Settings:
    return Settings(
        schedule=stable_repr(rule.schedule),
        start_step=rule.start_step,
        update_every=rule.update_every,
        dtype=dtype_name(shadow.dtype or torch.float32),
    )


def merge_metas(texts: Iterable[str]) -> str:
    """One 'meta' for all the stages of a pipeline."""
    stages = [Meta.from_json(text) for text in texts]
    tensors = {}
    for stage in stages:
        for tensor in stage.tensors:
            tensors[tensor.names[0]] = tensor
    merged = replace(
        stages[0],
        tensors=list(tensors.values()),
        whole_model=all(stage.whole_model for stage in stages),
        follows_live=all(stage.follows_live for stage in stages),
        joining=sorted({name for stage in stages for name in stage.joining}),
        lagging=sorted({name for stage in stages for name in stage.lagging}),
    )
    return merged.to_json()


def pack(
    shadow_tensors: Mapping[str, Tensor],
    lagging: Mapping[str, Tensor],
    rule: StepRule,
    shadow: Shadow,
    is_live: bool,
    scan: Scan,
    copy_device: torch.device | None,
) -> dict[str, Any]:
    """Build the stored form. Any copy goes to `copy_device`, or with None where a shadow would."""
    shadow_tensors, tensors, joining = dict(shadow_tensors), [], []
    for record in (*shadow.records, *shadow.lost):
        tensors.append(
            TensorInfo(list(record.names), dtype_name(record.live_dtype), record.is_buffer)
        )
    # The same program will track these from its start when it resumes, and so will ask for them.
    for entry in filter(shadow.selection.picks, scan.entries):
        if entry.name not in shadow_tensors and not shadow.lost:
            live = dtensor.clone(
                entry.tensor, shadow.dtype_for(entry), copy_device or shadow.device
            )
            shadow_tensors.update(dict.fromkeys(entry.names, live))
            tensors.append(TensorInfo(entry.names, dtype_name(entry.tensor.dtype), entry.is_buffer))
            joining += entry.names
    meta = Meta(
        tensors=tensors,
        whole_model=all(entry.name in shadow_tensors for entry in scan.entries if entry.persistent),
        reset_step=rule.reset_step,
        last_decay=rule.last_decay,
        follows_live=is_live,
        settings=settings(rule, shadow),
        start_share=rule.start_share,
        joining=joining,
        lagging=list(lagging),
    )
    state = {
        "shadow": shadow_tensors,
        "step": torch.tensor(rule.step, device="cpu"),
        "num_updates": torch.tensor(rule.num_updates, device="cpu"),
        "meta": meta.to_json(),
    }
    return state | {"target": dict(lagging)} if lagging else state


def tensor_names(state: Mapping[str, Any]) -> list[str]:
    """Return the name of each tensor that the stored form has."""
    return [name for key in TENSOR_KEYS for name in state.get(key, ())]


def renamed(state: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the stored form with the `new_names` of its tensors. One that has none is left out."""

    def rename(names: Iterable[str]) -> list[str]:
        return [new_names[name] for name in names if name in new_names]

    meta = meta_of(state)
    infos = [replace(info, names=rename(info.names)) for info in meta.tensors]
    meta = replace(
        meta,
        tensors=[info for info in infos if info.names],
        joining=rename(meta.joining),
        lagging=rename(meta.lagging),
    )
    result = {**state, "meta": meta.to_json()}
    for key in state.keys() & TENSOR_KEYS:
        tensors = state[key].items()
        result[key] = {new_names[name]: tensor for name, tensor in tensors if name in new_names}
    return result


def meta_of(state: object) -> Meta:
    if isinstance(state, Mapping) and "meta" in state:
        # The meta is read first, since a newer format may have other keys.
        meta = Meta.from_json(state["meta"])
        if all(key in state for key in KEYS):
            return meta
    raise EMAError(
        f"This is not the state of an EMA, which has the keys {listing(KEYS)}. "
        "For another library's average, use load_weights()."
    )
