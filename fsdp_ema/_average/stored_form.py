"""The stored form of an average: format 1.

{"shadow": {name: tensor}, "step": tensor, "num_updates": tensor, "meta": JSON text}
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.arguments import dtype_name
from .._model.scan import Scan
from ..errors import Damaged, EMAError, NewerFormat, listing
from .shadow import Shadow
from .step_rule import StepRule

FORMAT = 1
KEYS = ("shadow", "step", "num_updates", "meta")


def settings(rule: StepRule, shadow: Shadow) -> dict[str, Any]:
    """What decides the average's values. Mode and device do not, and may change freely."""
    return {**rule.settings(), "dtype": dtype_name(shadow.dtype or torch.float32)}


def merge_metas(texts: Iterable[str]) -> str:
    """One 'meta' for all the stages of a pipeline."""
    metas = [json.loads(text) for text in texts]
    tensors = {item["names"][0]: item for meta in metas for item in meta["tensors"]}
    whole = all(meta["whole_model"] for meta in metas)
    return json.dumps({**metas[0], "tensors": list(tensors.values()), "whole_model": whole})


def pack(
    tensors: Mapping[str, Tensor], rule: StepRule, shadow: Shadow, scan: Scan, follows_live: bool
) -> dict[str, Any]:
    meta = {
        "format": FORMAT,
        "tensors": [
            {"names": each.names, "dtype": dtype_name(each.live_dtype), "buffer": each.is_buffer}
            for each in (*shadow.records, *shadow.lost)
        ],
        "whole_model": all(e.name in tensors for e in scan.entries if e.persistent),
        "reset_step": rule.reset_step,
        "last_decay": rule.last_decay,
        "follows_live": follows_live,
        "settings": settings(rule, shadow),
        "schedule_digest": rule.schedule_digest,
    }
    return {
        "shadow": dict(tensors),
        "step": torch.tensor(rule.step, device="cpu"),
        "num_updates": torch.tensor(rule.num_updates, device="cpu"),
        "meta": json.dumps(meta),
    }


def parse_json(text: Any, what: str, newest: int, keys: Collection[str]) -> dict[str, Any]:
    """A versioned JSON record, checked for its format and its keys."""
    try:
        record = json.loads(text)
        if record["format"] > newest:
            raise NewerFormat(
                f"{what} has format {record['format']}, but this release reads up to format "
                f"{newest}. Upgrade fsdp_ema."
            )
        for key in keys:
            record[key]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(
            f"{what} is damaged or was not written by fsdp_ema ({error!r}). Use another copy."
        ) from error
    return record


def parse_meta(text: Any) -> dict[str, Any]:
    keys = "tensors", "whole_model", "reset_step", "last_decay", "follows_live", "settings"
    return parse_json(text, "The saved average's 'meta'", FORMAT, keys)


def meta_of(state: Any) -> dict[str, Any]:
    # The meta comes first: a newer format may have other keys.
    meta = parse_meta(state["meta"]) if isinstance(state, Mapping) and "meta" in state else None
    if meta is None or any(key not in state for key in KEYS):
        raise EMAError(
            f"This is not the state of an EMA, which has the keys {listing(KEYS)}. "
            "For another library's average, use load_weights()."
        )
    return meta
