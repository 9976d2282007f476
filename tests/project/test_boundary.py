"""The core stands by itself, and the layers around it go through the methods of `Average`."""

import ast
import json
import shutil
import subprocess
import sys
import typing

import pytest
from safetensors.torch import load_file
from torch import nn

import fsdp_ema
from fsdp_ema import EMA
from fsdp_ema._core.average.holder import average_of
from manual import ROOT

PACKAGE = ROOT / "fsdp_ema"
CORE = {"ema", "config", "schedules", "errors", "_version", "_base", "_core"}

# It prints the modules that it needed beyond those of the same loop with no average.
LOOP = """
import json, sys, torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = dist.init_device_mesh("cpu", (1,))
model, teacher = (fully_shard(torch.nn.Linear(2, 2), mesh=mesh) for _ in range(2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train():
    model(torch.ones(2)).sum().backward()
    optimizer.step()

train()
without_an_average = set(sys.modules)

import fsdp_ema
ema = fsdp_ema.EMA.from_config(model, {"decay": 0.5}, target=teacher)
handle = ema.attach(optimizer)
train()
with ema.apply_to_model(), torch.no_grad():
    model(torch.ones(2))
ema.load_state_dict(ema.state_dict())
handle.remove()
ema.update(), ema.weights(), ema.metrics(), repr(ema), ema.reset()
print(json.dumps(sorted(set(sys.modules) - without_an_average)))
dist.destroy_process_group()
"""


def test_a_training_loop_loads_only_the_core():
    printed = subprocess.check_output([sys.executable, "-c", LOOP])
    loaded = json.loads(printed.splitlines()[-1])  # in some versions of torch, gloo prints too
    ours = {name.split(".")[1] for name in loaded if name.startswith("fsdp_ema.")}
    assert ours == CORE
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"fsdp_ema", "torch", "xxhash"}


# Each public name is first used in a handler that runs while Python shuts down.
AT_EXIT = """
import atexit, sys, torch, fsdp_ema

ema = fsdp_ema.EMA(torch.nn.ParameterList([torch.ones(2)]), 0.0)
ema.update()
assert set(fsdp_ema.__all__) <= set(dir(fsdp_ema))

@atexit.register
def finish():
    fsdp_ema.checkpoint.save({"ema": ema}, sys.argv[1], step=1)
    for name in fsdp_ema.__all__:
        getattr(fsdp_ema, name)
    ema.export(f"{sys.argv[1]}/ema.safetensors")
"""


def test_each_public_name_loads_at_its_first_use_even_while_python_exits(tmp_path):
    subprocess.check_call([sys.executable, "-c", AT_EXIT, tmp_path])
    assert fsdp_ema.checkpoint.latest(tmp_path) == tmp_path / "step-1"
    assert load_file(tmp_path / "ema.safetensors")["0"].tolist() == [1, 1]


# The package is a vendored copy, whose files go away in mid-run.
VENDORED = """
import shutil, sys, torch
sys.modules["fsdp_ema"] = None  # as if it were not installed
from project.fsdp_ema import EMA, checkpoint

shutil.rmtree("project")
ema = EMA(torch.nn.ParameterList([torch.ones(2)]), 0.0)
ema.update()
checkpoint.save({"ema": ema}, "run", step=1)
ema.health(), list(ema.stream())
ema.load_weights(ema.export("ema.safetensors"), step="saved")
"""


def test_a_job_that_has_imported_checkpoint_needs_no_more_of_the_packages_files(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "project/fsdp_ema")
    subprocess.check_call([sys.executable, "-c", VENDORED], cwd=tmp_path)
    assert load_file(tmp_path / "ema.safetensors")["0"].tolist() == [1, 1]


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'fsdp_ema' has no attribute 'checkpoints'"):
        _ = fsdp_ema.checkpoints


def test_type_checkers_find_each_public_name():
    """They do not run `__getattr__`, so each name needs an import statement."""
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    imported = {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    assert set(fsdp_ema.__all__) <= imported


def test_the_annotations_of_each_method_resolve_at_run_time():
    methods = {name: each for name, each in vars(EMA).items() if callable(each)}
    hints = {name: typing.get_type_hints(method) for name, method in methods.items()}
    assert hints["stream"]["return"] is fsdp_ema.WeightStream


def test_only_the_average_and_its_hooks_touch_its_parts():
    """ruff refuses access to the private attributes. This covers the others."""
    attributes = vars(average_of(EMA(nn.Linear(1, 1))))
    parts = {name for name in attributes if not name.startswith("_")}
    assert parts >= {"rule", "shadow", "tracker"}
    reaching = []
    for file in PACKAGE.rglob("*.py"):
        if file.parent not in (PACKAGE / "_core/average", PACKAGE / "_core/hooks"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Attribute) and node.attr in parts:
                    reaching.append(f"{file.name}: {ast.unparse(node)}")
    assert reaching == []
