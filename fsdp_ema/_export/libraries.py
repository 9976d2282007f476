"""Model folders, as transformers, diffusers and peft expect them."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._base import fsdp, internals
from .._base.arguments import dtype_name
from ..errors import EMAError, listing
from . import conversion
from .weights import Spec

# What a library expects to find in a folder, as data that a checkpoint can record.


STEMS = "model", "diffusion_pytorch_model", "adapter_model", "pytorch_lora_weights"
_WEIGHTS = re.compile(
    rf"(?:new-[0-9a-f]{{8}}-)?({'|'.join(STEMS)})(?:-\d{{5}}-of-\d{{5}})?\.safetensors(?:\.index\.json)?"
)
# The text files of a tokenizer or a processor.
TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|\w*processor_config)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)"
)


def stem_of(name: str) -> str | None:
    """For the name of a weight file or an index: whose it is."""
    match = _WEIGHTS.fullmatch(name)
    return match[1] if match else None


@dataclass
class Folder:
    stem: str = "model"
    can_shard: bool = True
    files: dict[str, str] = field(default_factory=dict)  # the configs and code, by name
    conversion: dict[str, Any] | None = None  # see `conversion`
    metadata: dict[str, str] = field(default_factory=dict)  # for each weight file
    index: dict[str, Any] = field(default_factory=dict)  # for the index of the shards
    config_has_dtype: bool = False
    left_out: list[str] = field(default_factory=list)  # averaged, but no part of an adapter
    # The model's keys that stay in float32, by the name of the dtype that is asked.
    float32: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # It may come from a stranger's checkpoint, and must not lead out of the folder.
        if self.stem not in STEMS or not all(re.fullmatch(r"\w[\w.+ -]*", n) for n in self.files):
            raise EMAError(f"A model's folder cannot have {[self.stem, *self.files]}. Pass --like.")

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def sources(self) -> set[str] | None:
        """The keys of the model that go into the files, or None for all."""
        steps = self.conversion["steps"] if self.conversion else ()
        return {step for step in steps if isinstance(step, str)} or None

    def texts(self, dtype: torch.dtype | None) -> dict[str, str]:
        """`files`, for weights that are cast to `dtype`."""
        if not (dtype and self.config_has_dtype):
            return self.files
        config = json.loads(self.files["config.json"])
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype_name(dtype)
        return self.files | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}

    def rivals(self, present: Iterable[str]) -> list[str]:
        """The files among `present` that a library would load in place of ours, or over them."""
        if not self.can_shard:
            return []  # an adapter may lie beside its base
        # diffusers loads LoRA weights only when it is asked to.
        fine = (self.stem, None, *["pytorch_lora_weights"] * (self.stem != "model"))
        older = ["diffusion_pytorch_model.bin"] * (self.stem == "model") + ["adapter_model.bin"]
        return sorted(name for name in present if stem_of(name) not in fine or name in older)


# The folders that transformers, diffusers and peft open: their keys, file names and configs.
#
# None of these packages is imported unless the model comes from it. This file also holds the
# private names of theirs that we use.


# How transformers converts each model's keys, with the specs that this was worked out for. For a
# mixture of experts that takes seconds, and each save needs it.
_conversions: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any]]] = WeakKeyDictionary()


def _is_a(model: object, package: str, name: str) -> bool:
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.startswith(f"{package}.") for k in kinds)


def has_adapter(model: object) -> bool:
    return _is_a(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False)


def _written_by(write: Callable[[str], object]) -> dict[str, str]:
    """The text files that a library's own code writes."""
    with TemporaryDirectory() as folder:
        write(folder)
        found = (file for file in sorted(Path(folder).iterdir()) if file.is_file())
        return {file.name: file.read_text(encoding="utf-8") for file in found}


def kept_in_float32(model: nn.Module, keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys that `from_pretrained` loads in float32, by the name of the dtype that is asked."""
    patterns: dict[str, list[str]] = {"float16": [], "bfloat16": []}
    for path, module in model.named_modules():
        always = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        usually = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if not always and not usually:
            continue
        if _is_a(module, "diffusers", "ModelMixin"):  # its names are whole words, for any dtype
            always, usually = [rf"(?<![^.]){re.escape(name)}(?![^.])" for name in usually], []
        start = re.escape(internals.without_wrappers(path))
        for dtype, globs in (("float16", always + usually), ("bfloat16", always)):
            patterns[dtype] += [f"{start}.*{glob.replace('*', '.*')}" for glob in globs]
    matchers = {dtype: re.compile("|".join(each)) for dtype, each in patterns.items() if each}
    keys = list(keys)
    return {dtype: list(filter(matcher.match, keys)) for dtype, matcher in matchers.items()}


def describe(model: Any, specs: Mapping[str, Spec] | None, tracked: Collection[str]) -> Folder:
    """How `model`'s own library stores a state dict with these `specs`.

    With None, the keys are the caller's affair, and only the config is the library's.
    """
    with fsdp.own_classes(model):
        folder = _describe(model, specs, tracked)
    folder.float32 = kept_in_float32(model, specs or ())
    return folder


def _describe(model: Any, specs: Mapping[str, Spec] | None, tracked: Collection[str]) -> Folder:
    if has_adapter(model) and specs is not None:
        return _adapter(model, _adapter_name(model, tracked), specs, tracked)
    if _is_a(model, "peft", "PeftModel"):
        model = model.get_base_model()
    if _is_a(model, "transformers", "PreTrainedModel"):
        return _transformers(model, specs)
    if _is_a(model, "diffusers", "ModelMixin"):
        files = {model.config_name: model.to_json_string()}
        return Folder("diffusion_pytorch_model", files=files)
    config: Any = getattr(model, "config", None)
    if hasattr(config, "save_pretrained"):
        return Folder(files=_written_by(config.save_pretrained))
    if is_dataclass(config) and not isinstance(config, type):
        config = asdict(config)
    if isinstance(config, Mapping):
        return Folder(files={"config.json": json.dumps(dict(config), indent=2, default=str) + "\n"})
    return Folder()


def _generation_config(model: Any) -> dict[str, str]:
    # Its save_pretrained() would refuse the whole export over an unused sampling flag.
    if not model.can_generate():
        return {}
    return {"generation_config.json": model.generation_config.to_json_string()}


def _without_ties(model: Any, specs: Mapping[str, Spec]) -> list[str]:
    """`from_pretrained` makes again the ties that the model declares."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    dropped = {
        key
        for key, source in declared
        if key in specs and source in specs and specs[key].source == specs[source].source
    }
    dropped.update(model._keys_to_ignore_on_save or ())
    return [key for key in specs if key not in dropped]


def _transformers(model: Any, specs: Mapping[str, Spec] | None) -> Folder:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.dynamic_module_utils import custom_object_save

    kind, config = type(model), copy.deepcopy(model.config)
    config.architectures, config.dtype = [kind.__name__], dtype_name(model.dtype)

    def write(folder: str) -> None:
        if getattr(kind, "_auto_class", None):
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)

    folder = Folder(
        files=_written_by(write) | _generation_config(model),
        index={"total_parameters": model.num_parameters()},
        config_has_dtype=True,
    )
    if specs is not None:
        kept = {key: specs[key] for key in _without_ties(model, specs)}
        if model not in _conversions or _conversions[model][0] != kept:
            notes = conversion.record(partial(revert_weight_conversion, model), kept)
            _conversions[model] = kept, notes
        folder.conversion = _conversions[model][1]
    return folder


def _has_new_vocabulary(model: Any, base_name: str | None) -> bool:
    """Whether the embeddings were resized. The base's config is in its folder or the cache."""
    if not base_name:
        return False
    try:
        base = type(model.config).from_pretrained(base_name, local_files_only=True)
        return bool(base.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    except (OSError, ValueError, TypeError, AttributeError):  # no base, or no language model
        return False


def _adapter_name(model: Any, tracked: Collection[str]) -> str:
    words = {word for name in tracked for word in name.split(".")}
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


def adapter_keys(model: Any, specs: Mapping[str, Spec], tracked: Collection[str]) -> set[str]:
    """The keys that go into the folder of any of the model's adapters."""
    with fsdp.own_classes(model):
        folders = [_adapter(model, name, specs, tracked) for name in model.peft_config]
    return {key for folder in folders for key in folder.sources() or ()}


def _adapter(model: Any, name: str, specs: Mapping[str, Spec], tracked: Collection[str]) -> Folder:
    from peft import get_peft_model_state_dict

    is_peft, is_diffusers = (
        _is_a(model, "peft", "PeftModel"),
        _is_a(model, "diffusers", "ModelMixin"),
    )
    prefix = "" if is_peft or is_diffusers else "base_model.model."

    def pick(embeddings: bool | str) -> dict[str, Any]:
        def convert(state: dict[str, Any]) -> dict[str, Any]:
            picked = get_peft_model_state_dict(model, state, name, save_embedding_layers=embeddings)
            return {prefix + key: value for key, value in picked.items()}

        return conversion.record(convert, specs)

    # A deep copy would change the order in which peft writes the config's sets.
    config = copy.copy(model.peft_config[name])
    # peft would ask the hub whether the vocabulary has grown, if it knew the base model's name.
    with patch.object(model.peft_config[name], "base_model_name_or_path", None):
        notes = pick(_has_new_vocabulary(model, config.base_model_name_or_path) or "auto")
    kept = {specs[step].source for step in notes["steps"] if isinstance(step, str)}
    folder = Folder("adapter_model", can_shard=False, conversion=notes)
    folder.left_out = [
        key
        for key in tracked
        if key in specs
        and specs[key].source not in kept
        and set(key.split(".")).isdisjoint(model.peft_config)
    ]
    if is_diffusers:
        folder.stem = "pytorch_lora_weights"
        folder.metadata = {"lora_adapter_metadata": json.dumps(config.to_dict(), default=sorted)}
        return folder
    if not is_peft:
        folder.files = _written_by(config.save_pretrained) | _generation_config(model)
        return folder
    base = model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or (
        vars(base).get("name_or_path") or None
    )
    mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}

    def write(path: str) -> None:
        model.create_or_update_model_card(path)
        config.save_pretrained(path, auto_mapping_dict=None if config.task_type else mapping)

    folder.files = _written_by(write)
    return folder
