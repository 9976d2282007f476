"""The names of weight files and tokenizer files, and what a path's ending means."""

import re

from .._base.locations import Location

PICKLES = (".pt", ".pth", ".bin")


def is_folder(path: Location) -> bool:
    return path.suffix.lower() not in (".safetensors", *PICKLES)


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
