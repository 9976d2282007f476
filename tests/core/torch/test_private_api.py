"""A private name of torch that is gone fails the feature that needs it, and nothing else."""

import ast
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem
from torch.distributed.fsdp import FSDPModule

import fsdp_ema
from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.update import compiled_kernel
from models import Net, adam, follow, sharded_net, train
from ranks import on_ranks


def test_no_private_name_of_torch_is_imported_with_the_package():
    for file in Path(fsdp_ema.__file__).parent.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [f"{getattr(node, 'module', '')}.{each.name}" for each in node.names]
                assert not [name for name in names if "torch" in name and "._" in name], file


@on_ranks(2)
def test_each_feature_names_what_it_misses(tmp_path):
    model, sharded = Net(), sharded_net()
    ema, optimizer, other = EMA(model), adam(model), dist.new_group()

    def attached_step():
        EMA(model).attach(optimizer)
        train(model, optimizer, [0])

    for holder, name, call in [
        (filesystem, "_StorageInfo", lambda: checkpoint.save({"ema": ema}, tmp_path, step=0)),
        (FSDPModule, "_get_fsdp_state", lambda: EMA(sharded)),
        (
            dist.distributed_c10d,
            "_get_process_group_store",
            lambda: ema.health(process_group=other),
        ),
        (torch._C, "_current_graph_task_id", attached_step),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(holder, name)
            with pytest.raises(EMAError, match=f"needs a private part of torch.*{name}"):
                call()
            follow(model, [0], ema)
    sys.modules["torch.fx.experimental._config"] = None
    large = torch.nn.ParameterList([torch.zeros(1 << 18, dtype=torch.bfloat16)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_kernel, "_compiled_lerp", lambda: None)
        with pytest.raises(EMAError, match="fused=True needs a private part"):
            EMA(large, fused=True).update()
