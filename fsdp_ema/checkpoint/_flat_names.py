"""Programs may import the modules of the private folders as `fsdp_ema.checkpoint.<module>`."""

import sys
from importlib import import_module

_MODULES = {
    "_format": ["archives", "manifest", "index", "tree"],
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


def register(package: str) -> None:
    for folder, names in _MODULES.items():
        for name in names:
            module = import_module(f"{package}.{folder}.{name}")
            sys.modules[f"{package}.{name}"] = module
            setattr(sys.modules[package], name, module)
