"""Reading a text file as rows of tokens, for the scripts that fine-tune a language model."""

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase


def read_rows(
    path: Path, tokenizer: PreTrainedTokenizerBase, length: int, at_least: int
) -> torch.Tensor:
    """Cut a text into rows of `length` tokens. Exit unless it gives `at_least` so many rows."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < at_least * length:
        raise SystemExit(
            f"{path} has {len(tokens)} tokens, and {at_least * length} are needed. Give more text, "
            "or a smaller --length."
        )
    return tokens.unfold(0, length, length)
