"""The names of weight files and tokenizer files, and what a path's ending means."""

import re

from .._base.locations import Location

# An export to a path with one of these endings is written with `torch.save`.
PICKLE_SUFFIXES = (".pt", ".pth", ".bin")

# A *stem* is the name that a library gives its weight files, before the shard number and ending.
STEMS = (
    "model",  # transformers, and any other module
    "diffusion_pytorch_model",  # diffusers
    "adapter_model",  # peft
    "pytorch_lora_weights",  # an adapter of diffusers
)
_WEIGHT_FILE = re.compile(
    r"(?:new-[0-9a-f]{8}-)?"  # an interim file; see [Note: committing an export]
    rf"({'|'.join(STEMS)})"
    r"(?:-\d{5}-of-\d{5})?"  # one of several shard files
    r"\.safetensors"
    r"(?:\.index\.json)?"  # the index of those files
)
# The text files of a tokenizer or a processor.
TOKENIZER_FILE = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|\w*processor_config)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)"
)


def names_a_folder(path: Location) -> bool:
    """Return whether an export to `path` is a folder. Only the path's ending decides that."""
    return path.suffix.lower() not in (".safetensors", *PICKLE_SUFFIXES)


def stem_of(name: str) -> str | None:
    """Return the stem in the name of a safetensors file or its index. Other names give None."""
    match = _WEIGHT_FILE.fullmatch(name)
    return match[1] if match else None
