"""The folders that transformers, diffusers and peft open: their keys, file names and configs.

None of these packages is imported unless the model comes from it.
"""

import copy
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import collective, sharding
from .arguments import dtype_name
from .errors import EMAError, listing
from .tracking import Entry
from .weightfiles import FolderFormat


def _is_a(model: object, package: str, name: str) -> bool:
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.startswith(f"{package}.") for k in kinds)


def arrange(
    model: nn.Module, state: dict[str, Any], tracked: Sequence[Entry], dtype: torch.dtype | None
) -> tuple[dict[str, Any], FolderFormat]:
    """Collective. What `model`'s own library would store of `state`, and how."""
    has_adapter = _is_a(model, "peft", "PeftModel") or getattr(
        model, "_hf_peft_config_loaded", False
    )
    # peft asks the hub whether the vocabulary was resized. One rank asks, so that all agree.
    embeddings = collective.on_rank_zero(
        lambda: has_adapter and _saves_embeddings(model, state, tracked), "find the adapter"
    )

    def choose() -> tuple[dict[str, Any], FolderFormat]:
        if has_adapter:
            return _adapter(model, state, tracked, embeddings)
        if _is_a(model, "transformers", "PreTrainedModel"):
            write = partial(_write_transformers_config, model, dtype)
            return _without_ties(model, state), FolderFormat(write_config=write)
        if _is_a(model, "diffusers", "ModelMixin"):
            write = partial(_write_diffusers_config, model)
            return state, FolderFormat("diffusion_pytorch_model", write_config=write)
        return state, FolderFormat(write_config=partial(_write_own_config, model))

    return collective.together(choose, "arrange the export for the model's library")


def _write_own_config(model: nn.Module, folder: Path) -> None:
    config: Any = getattr(model, "config", None)
    if is_dataclass(config) and not hasattr(config, "save_pretrained"):
        config = asdict(config)  # type: ignore[arg-type]
    if hasattr(config, "save_pretrained"):
        config.save_pretrained(folder)
    elif isinstance(config, Mapping):
        (folder / "config.json").write_text(json.dumps(dict(config), indent=2, default=str) + "\n")


def _without_ties(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`from_pretrained` makes again the ties that the model declares."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    dropped = {key for key, source in declared if state.get(key) is state.get(source)}
    dropped.update(model._keys_to_ignore_on_save or ())
    return {key: value for key, value in state.items() if key not in dropped}


def _write_transformers_config(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [sharding.own_class(model).__name__]
    config.dtype = dtype_name(dtype or model.dtype)
    config.save_pretrained(folder)
    if model.can_generate():
        # save_pretrained() would refuse the whole export over an unused sampling flag.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _write_diffusers_config(model: Any, folder: Path) -> None:
    config = json.loads(model.to_json_string())
    config["_class_name"] = sharding.own_class(model).__name__
    (folder / model.config_name).write_text(json.dumps(config, indent=2) + "\n")


def _adapter_name(model: Any, tracked: Sequence[Entry]) -> str:
    words = {word for entry in tracked for word in entry.name.split(".")}
    names = [name for name in model.peft_config if name in words] or list(model.peft_config)
    if len(names) > 1:
        active = model.active_adapters
        active = active() if callable(active) else active
        if len(chosen := [name for name in names if name in active]) != 1:
            raise EMAError(
                f"The EMA averages the adapters {listing(names)}, and a folder holds one. "
                "Choose it with set_adapter() before each export."
            )
        names = chosen
    return names[0]


def _adapter_state(
    model: Any, state: dict[str, Any], name: str, embeddings: bool | str
) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    # Given DTensors, peft would gather them all at once, and fail on host shards.
    stand_ins = {
        key: torch.empty(value.shape, device="meta") if sharding.is_sharded(value) else value
        for key, value in state.items()
    }
    real = {id(stand_ins[key]): value for key, value in state.items()}
    picked = get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=embeddings)
    picked = {key: real.get(id(value), value) for key, value in picked.items()}
    if computed := [key for key, v in picked.items() if isinstance(v, Tensor) and v.is_meta]:
        raise EMAError(
            f"peft computes {listing(computed)} from sharded weights. Export to a .safetensors "
            "file, load that into an unsharded model, and call its save_pretrained()."
        )
    return picked


def _saves_embeddings(model: Any, state: dict[str, Any], tracked: Sequence[Entry]) -> bool:
    pick = partial(_adapter_state, model, state, _adapter_name(model, tracked))
    return pick("auto").keys() != pick(False).keys()


def _adapter(
    model: Any, state: dict[str, Any], tracked: Sequence[Entry], embeddings: bool
) -> tuple[dict[str, Any], FolderFormat]:
    name = _adapter_name(model, tracked)
    picked = _adapter_state(model, state, name, embeddings)
    config = copy.deepcopy(model.peft_config[name])
    kept = set(map(id, picked.values()))
    outside = [
        entry.name
        for entry in tracked
        if id(entry.tensor) not in kept and set(entry.name.split(".")).isdisjoint(model.peft_config)
    ]
    if outside:
        warnings.warn(
            f"An adapter's folder leaves out the averages of {listing(outside)}, which belong to "
            "the base model. To keep them, export to a .safetensors file.",
            stacklevel=2,
        )
    if _is_a(model, "diffusers", "ModelMixin"):
        settings = {"lora_adapter_metadata": json.dumps(config.to_dict(), default=sorted)}
        return picked, FolderFormat("pytorch_lora_weights", can_shard=False, metadata=settings)
    if _is_a(model, "peft", "PeftModel"):
        base = model.get_base_model()
    else:
        base, picked = model, {f"base_model.model.{key}": value for key, value in picked.items()}
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or (
        vars(base).get("name_or_path") or None
    )
    kind = sharding.own_class(base)
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    write = partial(config.save_pretrained, auto_mapping_dict=None if config.task_type else mapping)
    return picked, FolderFormat("adapter_model", can_shard=False, write_config=write)
