"""The stored form of an average, which is the dict that `ema.state_dict()` gives.

Format 1 has these keys:

    "shadow"        the average of each tracked tensor, under each of its names
    "step"          the counter of that name, as a tensor
    "num_updates"   the counter of that name, as a tensor
    "meta"          JSON text with the fields of `Meta`
    "target"        the teacher's tensors that lag behind the model, by name; only if there are any

`Teacher.lagging` says which tensors lag.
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
# The keys that every stored form has.
REQUIRED_KEYS = ("shadow", "step", "num_updates", "meta")
# The keys whose values are dicts of tensors, by the model's names.
TENSOR_KEYS = ("shadow", "target")
# The fields of `Meta` that every release has stored.
_REQUIRED_META_FIELDS = (
    "tensors",
    "whole_model",
    "reset_step",
    "last_decay",
    "follows_live",
    "settings",
)


class Settings(TypedDict):
    """The settings that decide an average's values. `schedule` is the schedule's `repr`.

    `mode` and `device` do not affect the values, so they are not stored and may change freely.
    """

    schedule: str
    start_step: int
    update_every: int
    dtype: str


@dataclass(frozen=True)
class TensorInfo:
    """The description of one tensor of the model whose average is stored.

    Attributes:
        names: The tensor's names. A tied tensor has several.
        dtype: The dtype of the live tensor, or None if a checkpoint does not say.
        buffer: Whether the tensor is a buffer, as opposed to a parameter.
    """

    names: list[str]
    dtype: str | None
    buffer: bool


@dataclass(frozen=True)
class Meta:
    """The JSON under the key "meta". The names of the fields are its keys.

    The JSON also has the key "format". A format that is newer than `FORMAT` is refused.

    Attributes:
        tensors: A description of each tensor under "shadow".
        whole_model: Whether "shadow" has every parameter and persistent buffer of the model.
        reset_step: The counter of that name in `Counters`.
        last_decay: The counter of that name in `Counters`.
        follows_live: Whether averaging had yet to begin, so that "shadow" has the live weights.
        settings: The settings of the saved run. They are not loaded, but a load warns of a change,
            and keeps the saved run's default schedule if the user has chosen no decay.
        start_share: The counter of that name in `Counters`. None in a state of release 0.1, which
            did not store it.
        joining: The names of the tensors that were unfrozen since the last update. They were not
            tracked yet, so "shadow" has their live values.
        lagging: The names under "target".
    """

    tensors: list[TensorInfo]
    whole_model: bool
    reset_step: int
    last_decay: float | None
    follows_live: bool
    settings: Settings
    start_share: float | None
    joining: list[str]
    lagging: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: object) -> "Meta":
        """Parse the stored JSON. Raise if it is damaged, or has a newer format."""
        what = "The saved average's 'meta'"
        fields = parse_json(text, what, FORMAT, _REQUIRED_META_FIELDS)
        try:
            tensors = [
                TensorInfo(info["names"], info["dtype"], info["buffer"])
                for info in fields["tensors"]
            ]
        except (TypeError, KeyError) as error:
            raise Damaged(f"{what} is damaged ({error!r}). Use another copy.") from error
        return cls(
            tensors=tensors,
            whole_model=fields["whole_model"],
            reset_step=fields["reset_step"],
            last_decay=fields["last_decay"],
            follows_live=fields["follows_live"],
            settings=fields["settings"],
            start_share=fields.get("start_share"),
            joining=fields.get("joining", []),
            lagging=fields.get("lagging", []),
        )

    def counters(self, step: int, num_updates: int) -> Counters:
        """Return all counters of the saved average, given the two that are stored as tensors."""
        start_share = self.start_share
        if start_share is None:
            start_share = self._estimate_start_share(num_updates)
        return Counters(step, self.reset_step, num_updates, self.last_decay, start_share)

    def _estimate_start_share(self, num_updates: int) -> float:
        """Return the share of the starting weights, for a state that did not store it."""
        # Of the usual schedules, only a constant one keeps much of the start after an update.
        is_constant = self.settings["schedule"].startswith("Constant")
        if num_updates and not is_constant:
            return 0
        decay = self.last_decay or 0
        return decay**num_updates  # this is 1 if there was no update

    def position(self, step: int) -> Position:
        """Return the place of the saved average in its schedule, given its stored step."""
        return Position(step, origin=max(self.settings["start_step"], self.reset_step))

    def by_name(self) -> dict[str, TensorInfo]:
        """Return the description of each tensor, under each of its tied names."""
        return {name: info for info in self.tensors for name in info.names}


def settings(rule: StepRule, shadow: Shadow) -> Settings:
    """Return the present settings of an average, in the form in which they are stored."""
    dtype = torch.float32 if shadow.dtype is None else shadow.dtype
    return Settings(
        schedule=stable_repr(rule.schedule),
        start_step=rule.start_step,
        update_every=rule.update_every,
        dtype=dtype_name(dtype),
    )


def merge_metas(texts: Iterable[str]) -> str:
    """Merge the "meta" texts of a pipeline's stages into one text for the whole model.

    The counters and the settings are those of the first stage.
    """
    stages = [Meta.from_json(text) for text in texts]
    info_by_first_name = {}
    joining: set[str] = set()
    lagging: set[str] = set()
    for stage in stages:
        for info in stage.tensors:
            info_by_first_name[info.names[0]] = info
        joining.update(stage.joining)
        lagging.update(stage.lagging)
    merged = replace(
        stages[0],
        tensors=list(info_by_first_name.values()),
        whole_model=all(stage.whole_model for stage in stages),
        follows_live=all(stage.follows_live for stage in stages),
        joining=sorted(joining),
        lagging=sorted(lagging),
    )
    return merged.to_json()


def pack(
    averages: Mapping[str, Tensor],
    lagging: Mapping[str, Tensor],
    rule: StepRule,
    shadow: Shadow,
    is_live: bool,
    scan: Scan,
    copy_device: torch.device | None,
) -> dict[str, Any]:
    """Build the stored form.

    Args:
        averages: The average of each tracked or lost tensor, under each of its names.
        lagging: The tensors to store under "target".
        rule: Has the counters and the schedule.
        shadow: Describes the tensors, and has the filters.
        is_live: Whether averaging has yet to begin for every tracked tensor.
        scan: The model as it is now.
        copy_device: The device for the copies of tensors that are about to join. With None, each
            copy goes to the device that its shadow tensor would have.
    """
    stored_tensors = dict(averages)
    infos = []
    for record in (*shadow.records, *shadow.lost):
        live_dtype = dtype_name(record.live_dtype)
        infos.append(TensorInfo(list(record.names), live_dtype, record.is_buffer))

    # Store the live values of the tensors that will join at the next update. When the same program
    # resumes, it tracks those tensors from its start, and so asks the checkpoint for them.
    joining = []
    if copy_device is None:
        copy_device = shadow.device
    for entry in scan.entries:
        will_join = shadow.selection.picks(entry) and entry.name not in stored_tensors
        if will_join and not shadow.lost:
            live_copy = dtensor.clone(entry.tensor, shadow.dtype_for(entry), copy_device)
            stored_tensors.update(dict.fromkeys(entry.names, live_copy))
            infos.append(TensorInfo(entry.names, dtype_name(entry.tensor.dtype), entry.is_buffer))
            joining += entry.names

    persistent_names = [entry.name for entry in scan.entries if entry.persistent]
    meta = Meta(
        tensors=infos,
        whole_model=all(name in stored_tensors for name in persistent_names),
        reset_step=rule.reset_step,
        last_decay=rule.last_decay,
        follows_live=is_live,
        settings=settings(rule, shadow),
        start_share=rule.start_share,
        joining=joining,
        lagging=list(lagging),
    )
    state = {
        "shadow": stored_tensors,
        "step": torch.tensor(rule.step, device="cpu"),
        "num_updates": torch.tensor(rule.num_updates, device="cpu"),
        "meta": meta.to_json(),
    }
    if lagging:
        state["target"] = dict(lagging)
    return state


def tensor_names(state: Mapping[str, Any]) -> list[str]:
    """Return the name of each tensor under "shadow" and "target" in the stored form."""
    names: list[str] = []
    for key in TENSOR_KEYS:
        names.extend(state.get(key, ()))
    return names


def renamed(state: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the stored form with its tensors renamed. A name with no new name is left out."""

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
        renamed_tensors = {}
        for name, tensor in state[key].items():
            if name in new_names:
                renamed_tensors[new_names[name]] = tensor
        result[key] = renamed_tensors
    return result


def meta_of(state: object) -> Meta:
    """Return the parsed "meta" of `state`. Raise if `state` is not the stored form."""
    if isinstance(state, Mapping) and "meta" in state:
        # The meta is parsed before the keys are checked. A newer format may have other keys, and
        # should be refused as a newer format.
        meta = Meta.from_json(state["meta"])
        if all(key in state for key in REQUIRED_KEYS):
            return meta
    raise EMAError(
        f"This is not the state of an EMA, which has the keys {listing(REQUIRED_KEYS)}. "
        "For another library's average, use load_weights()."
    )
