"""Helpers for describing a folder: a model's library, and the text files that library writes."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def is_library_class(model: object, package: str, name: str) -> bool:
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.startswith(f"{package}.") for k in kinds)


def defined_by(model: object, method: str) -> str | None:
    """Return the class from which `model` has `method`, as "package.Class", or None."""
    for kind in type(model).__mro__:
        if method in vars(kind):
            return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    return None


def has_adapter(model: object) -> bool:
    return is_library_class(model, "peft", "PeftModel") or getattr(
        model, "_hf_peft_config_loaded", False
    )


def files_written_by(write: Callable[[str], object]) -> dict[str, str]:
    """The text files that a library's own code writes."""
    with TemporaryDirectory() as folder:
        write(folder)
        found = (file for file in sorted(Path(folder).iterdir()) if file.is_file())
        return {file.name: file.read_text(encoding="utf-8") for file in found}


def generation_config_file(model: Any) -> dict[str, str]:
    # Its save_pretrained() would refuse the whole export over an unused sampling flag.
    if not model.can_generate():
        return {}
    return {"generation_config.json": model.generation_config.to_json_string()}
