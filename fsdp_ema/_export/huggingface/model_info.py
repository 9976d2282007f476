"""Helpers for describing a folder: a model's library, and the text files that library writes."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def is_library_class(model: object, package: str, name: str) -> bool:
    """Return whether `model` is an instance of the class `name` from `package`.

    This compares names, so that the package need not be imported.
    """
    for cls in type(model).__mro__:
        if cls.__name__ == name and cls.__module__.startswith(f"{package}."):
            return True
    return False


def defined_by(model: object, method: str) -> str | None:
    """Return the class from which `model` has `method`, as "package.Class", or None."""
    for cls in type(model).__mro__:
        if method in vars(cls):
            package = cls.__module__.partition(".")[0]
            return f"{package}.{cls.__name__}"
    return None


def has_adapter(model: object) -> bool:
    """Return whether `model` is a `PeftModel`, or got an adapter from transformers or diffusers."""
    if is_library_class(model, "peft", "PeftModel"):
        return True
    return getattr(model, "_hf_peft_config_loaded", False)


def files_written_by(write: Callable[[str], object]) -> dict[str, str]:
    """Call `write` with a temporary folder, and return the text of each file it makes, by name."""
    with TemporaryDirectory() as folder:
        write(folder)
        texts = {}
        for file in sorted(Path(folder).iterdir()):
            if file.is_file():
                texts[file.name] = file.read_text(encoding="utf-8")
        return texts


def generation_config_file(model: Any, config: Any = None) -> dict[str, str]:
    """Return a transformers model's generation config by its file name, if the model generates.

    `config` is written in place of the model's own generation config.
    """
    if not model.can_generate():
        return {}
    if config is None:
        config = model.generation_config
    # The config's `save_pretrained()` would refuse the whole export over an unused sampling flag.
    return {"generation_config.json": config.to_json_string()}
