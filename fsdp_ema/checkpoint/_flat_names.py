"""Programs may import the modules of the private folders as `fsdp_ema.checkpoint.<module>`."""

import sys
from importlib import import_module

_MODULES = {
    "_format": ["archives", "manifest", "dcp_metadata", "tree"],
    "_read": ["reader", "plan", "weights"],
    "_write": ["capture", "writer"],
    "_root": ["catalog", "commit", "retention"],
    "_items": [
        "item",
        "average",
        "values",
        "state",
        "model",
        "optimizer",
        "optimizer_fit",
        "per_rank",
    ],
}
_EARLIER_NAMES = {"dcp_metadata": "index"}


def register(package: str) -> None:
    for folder, names in _MODULES.items():
        for name in names:
            module = import_module(f"{package}.{folder}.{name}")
            flat_name = _EARLIER_NAMES.get(name, name)
            sys.modules[f"{package}.{flat_name}"] = module
            setattr(sys.modules[package], flat_name, module)
