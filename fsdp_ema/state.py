"""The stored form of an average: format 1.

{"shadow": {name: tensor}, "step": tensor, "num_updates": tensor, "meta": JSON text}
"""

import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .arguments import dtype_name
from .clock import Clock
from .errors import EMAError, NewerFormat, listing
from .shadow import Shadow
from .tracking import Scan

FORMAT = 1
KEYS = ("shadow", "step", "num_updates", "meta")


def settings(clock: Clock, shadow: Shadow) -> dict[str, Any]:
    """What decides the average's values. Mode and device do not, and may change freely."""
    return {**clock.settings(), "dtype": dtype_name(shadow.dtype or torch.float32)}


def merge_metas(texts: Iterable[str]) -> str:
    """One 'meta' for all the stages of a pipeline."""
    metas = [json.loads(text) for text in texts]
    tensors = {item["names"][0]: item for meta in metas for item in meta["tensors"]}
    whole = all(meta["whole_model"] for meta in metas)
    return json.dumps({**metas[0], "tensors": list(tensors.values()), "whole_model": whole})


def pack(tensors: Mapping[str, Tensor], clock: Clock, shadow: Shadow, scan: Scan) -> dict[str, Any]:
    meta = {
        "format": FORMAT,
        "tensors": [
            {"names": e.names, "dtype": dtype_name(e.tensor.dtype), "buffer": e.is_buffer}
            for e in shadow.tracked(scan)
        ],
        "whole_model": all(e.name in tensors for e in scan.entries if e.persistent),
        "reset_step": clock.reset_step,
        "last_decay": clock.last_decay,
        "follows_live": clock.follows_live,
        "settings": settings(clock, shadow),
    }
    return {
        "shadow": dict(tensors),
        "step": torch.tensor(clock.step, device="cpu"),
        "num_updates": torch.tensor(clock.num_updates, device="cpu"),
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
    except (ValueError, TypeError, KeyError) as error:
        raise EMAError(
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


def refuse_names(missing: Collection[str], extra: Collection[str]) -> None:
    if missing:
        raise EMAError(
            f"The saved average lacks {listing(sorted(missing))}, which this EMA tracks. If they "
            'were unfrozen or added since, checkpoint.load(..., missing_ema="reset") starts them '
            "from the loaded weights. Otherwise this is another model's average."
        )
    if extra:
        raise EMAError(
            f"The saved average has {listing(sorted(extra))}, which this EMA does not track. Use "
            "the model and filters of the saved run. If they are only frozen now, "
            "checkpoint.load() takes them on."
        )


def require_same_steps(first: Mapping[str, int], other: Mapping[str, int]) -> None:
    for key in first.keys() & other.keys():
        if first[key] != other[key]:
            raise EMAError(
                f"The average {key!r} is at step {first[key]} on rank 0 but at {other[key]} on "
                "another rank, so its shards do not belong together. Call update() on every rank."
            )


def check_ties(meta: Mapping[str, Any], scan: Scan) -> None:
    saved = {name: index for index, item in enumerate(meta["tensors"]) for name in item["names"]}
    for entry in scan.entries:
        if len({saved[name] for name in entry.names if name in saved}) > 1:
            raise EMAError(
                f"{listing(entry.names)} are one tensor in the model, but have separate saved "
                "averages, so one would be lost. Untie them, as in the saved run."
            )


def warn_of_settings(meta: Mapping[str, Any], clock: Clock, shadow: Shadow) -> None:
    if meta["settings"] != (current := settings(clock, shadow)):
        warnings.warn(
            f"The average was saved with {meta['settings']}, and continues with the settings in "
            f"the code: {current}.",
            stacklevel=3,
        )
