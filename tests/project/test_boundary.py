"""The core stands by itself, and the layers around it go through the methods of `Average`."""

import ast

from torch import nn

from fsdp_ema import EMA
from fsdp_ema._core.average.holder import average_of
from manual import ROOT

PACKAGE = ROOT / "fsdp_ema"


def test_only_the_average_and_its_hooks_touch_its_parts():
    """ruff refuses access to the private attributes. This covers the others."""
    attributes = vars(average_of(EMA(nn.Linear(1, 1))))
    parts = {name for name in attributes if not name.startswith("_")}
    assert parts >= {"rule", "shadow", "teacher"}
    reaching = []
    for file in PACKAGE.rglob("*.py"):
        if file.parent not in (PACKAGE / "_core/average", PACKAGE / "_core/hooks"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Attribute) and node.attr in parts:
                    reaching.append(f"{file.name}: {ast.unparse(node)}")
    assert reaching == []
