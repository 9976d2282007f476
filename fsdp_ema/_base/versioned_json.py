"""Parsing a stored JSON record, with an error if it is damaged or of a newer format."""

import json
from collections.abc import Collection
from typing import Any

from ..errors import Damaged, NewerFormat


def parse_json(text: Any, what: str, newest: int, keys: Collection[str]) -> dict[str, Any]:
    """Return the record that the JSON `text` holds, after checking its format and its keys.

    Args:
        text: The stored value. Anything but JSON text or bytes counts as damage.
        what: The name of the record, which begins an error's sentence.
        newest: The highest "format" number that this release reads.
        keys: The keys that the record must have.
    """
    try:
        record = json.loads(text)
        if record["format"] > newest:
            raise NewerFormat(
                f"{what} has format {record['format']}, but this release reads up to format "
                f"{newest}. Upgrade fsdp_ema."
            )
        for key in keys:
            record[key]  # raises KeyError if the key is missing
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(
            f"{what} is damaged or was not written by fsdp_ema ({error!r}). Use another copy."
        ) from error
    return record
