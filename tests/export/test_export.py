"""`export` and `async_export`: what the files hold, and what a failure leaves."""

import io
import json
import math
import os
import resource
import time
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import safetensors
import torch
from packaging.version import Version
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._comm.ranks import Ranks
from fsdp_ema._export import batches, safetensors_header
from fsdp_ema._export.gather import GatheredWeights
from fsdp_ema._process import report
from fsdp_ema._storage import disk
from layouts import LAYOUTS
from models import Net, adam, follow, outputs, shard, sharded_net, train, whole
from ranks import barrier, on_ranks, on_shared_ranks, rank
from reference import Reference, assert_close, assert_same, files, pick, read_export
from spies import held_writes


def averaged(model=None, **options):
    model = shard(Net() if model is None else model)
    ema = EMA(model, 0.5, **options)
    follow(model, range(2), ema)
    return model, ema


@pytest.mark.parametrize("name", ["ema.safetensors", "ema.pt", "ema.bin", "new/folder"])
@on_shared_ranks(0, 3)
def test_an_export_is_the_whole_model_with_its_current_buffers(name, tmp_path):
    model = sharded_net()
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    train(model, adam(model), range(3), ema.update, reference.update)
    outputs(model)
    assert ema.export(str(tmp_path / name)) == tmp_path / name
    plain = Net(seed=1)
    plain.load_state_dict(read_export(tmp_path / name), strict=True)
    assert_close(plain, reference.state())
    assert not list(tmp_path.rglob(".*"))


@on_shared_ranks(2)
def test_tensors_have_the_models_dtype_unless_one_is_asked_for(tmp_path):
    model, ema = averaged(Net().bfloat16())
    exact = whole(model) | whole(ema.weights())
    for asked, dtype in ((None, torch.bfloat16), (torch.float32, torch.float32)):
        expected = {k: v.to(dtype) if v.is_floating_point() else v for k, v in exact.items()}
        assert_same(load_file(ema.export(tmp_path / "a.safetensors", dtype=asked)), expected)


def test_tracked_only_leaves_out_the_rest(tmp_path):
    _, ema = averaged(include=["gate.*", "embed.*"])
    assert_same(load_file(ema.export(tmp_path / "a.safetensors", tracked_only=True)), ema.weights())


def test_a_folder_keeps_other_files_and_no_stale_shard(tmp_path):
    model, ema = averaged()
    model.config = {"width": 8}
    (tmp_path / "tokenizer.json").write_text("{}")
    counts = []
    for step, size in enumerate([400, 400, "1KB", "5GB", "0.5 KiB"]):
        follow(model, [step + 5], ema)
        ema.export(tmp_path, max_shard_size=size)
        assert_same(read_export(tmp_path), whole(model) | ema.weights())
        index = tmp_path / "model.safetensors.index.json"
        expected = {"model.safetensors"}
        if size != "5GB":
            expected = {index.name, *json.loads(index.read_text())["weight_map"].values()}
        assert files(tmp_path).keys() == expected | {"tokenizer.json", "config.json"}
        counts.append(len(expected))
    assert counts[0] > counts[2] > counts[3]
    assert json.loads((tmp_path / "config.json").read_text()) == model.config


def test_files_get_the_permissions_of_the_umask(tmp_path):
    (tmp_path / "ordinary").touch()
    path = averaged()[1].export(tmp_path / "a.safetensors")
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@on_ranks(2)
def test_state_dict_hooks_are_honoured(tmp_path):
    def hook(module, state, prefix, _):
        state["kernel"] = state.pop("weight")
        state["doubled"] = 2 * state.pop("bias")

    model, ema = averaged(nn.Linear(3, 5))
    model.register_state_dict_post_hook(hook)
    weights = whole(ema.weights())
    expected = {"kernel": weights["weight"], "doubled": 2 * weights["bias"]}
    assert_same(load_file(ema.export(tmp_path / "a.safetensors")), expected)


class WithExtraState(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


@on_shared_ranks(2)
def test_extra_state_goes_into_a_pickle_and_is_refused_for_safetensors(tmp_path):
    model, ema = averaged(WithExtraState(2, 3))
    model.note = "kept"
    assert read_export(ema.export(tmp_path / "a.pt"))["_extra_state"] == {"note": "kept"}
    with pytest.raises(EMAError, match=r"_extra_state is not a tensor.*\.pt"):
        ema.export(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [(math.nan, None, "not finite"), (math.inf, None, "not finite"), (1e6, "fp16", "overflows")],
)
@on_shared_ranks(2)
def test_a_bad_value_on_one_rank_is_refused_on_all(value, dtype, words, tmp_path):
    _, ema = averaged()
    ema.export(tmp_path / "a.safetensors")
    before = files(tmp_path)
    if rank() == 1:
        ema.weights()["blocks.1.up.bias"].to_local()[0] = value
    with pytest.raises(EMAError, match=rf"blocks\.1\.up\.bias .*{words}.*rank 1"):
        ema.export(tmp_path / "a.safetensors", dtype=dtype)
    assert files(tmp_path) == before


@on_shared_ranks(2)
def test_plain_experts_that_differ_by_rank_are_refused_by_name(tmp_path):
    model = nn.ModuleDict({"dense": shard(nn.Linear(2, 2)), "expert": nn.Linear(2, 2, bias=False)})
    nn.init.constant_(model["expert"].weight, rank())
    ema = EMA(model)
    with pytest.raises(EMAError, match=r"different values.*expert\.weight"):
        ema.export(tmp_path / "a.safetensors")
    for state in ({"ema": ema}, {"model": model}):
        with pytest.raises(EMAError, match=r"different values.*expert\.weight"):
            checkpoint.save(state, tmp_path, step=0)
    assert not files(tmp_path)


@on_ranks(2)
def test_no_rank_returns_before_a_slow_write_is_complete(tmp_path):
    _, ema = averaged()
    publish = disk.publish
    patch.object(disk, "publish", lambda *a: (time.sleep(0.3), publish(*a))).start()
    found = load_file(ema.export(tmp_path / "a.safetensors"))
    assert_same(pick(found, ema.weights()), ema.weights())


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "folder"])
@on_ranks(2)
def test_a_failed_write_raises_on_every_rank_and_keeps_the_earlier_export(name, tmp_path):
    model, ema = averaged()
    ema.export(tmp_path / name)
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    follow(model, [9], ema)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(EMAError, match="File too large"):
        ema.export(tmp_path / name)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == before
    train(model, adam(model), [0], ema.update)
    assert_same(read_export(ema.export(tmp_path / name)), whole(model) | whole(ema.weights()))


@on_shared_ranks(2)
def test_bad_arguments_raise_on_every_rank(tmp_path):
    _, ema = averaged()
    os.chdir(tmp_path)
    (tmp_path / "file").touch()
    barrier()
    for options, kind, words in [
        ({"path": f"rank{rank()}.pt"}, ValueError, "same arguments"),
        ({"path": "a.pt", "dtype": torch.int8 if rank() else None}, ValueError, "dtype.*rank 1"),
        ({"path": "a", "max_shard_size": "big"}, ValueError, "max_shard_size"),
        ({"path": "memory://bucket/*.pt"}, ValueError, "URL"),
        ({"path": "file"}, EMAError, "is a file"),
        ({"path": "file/a.pt"}, EMAError, "Not a directory"),
    ]:
        with pytest.raises(kind, match=words):
            ema.export(**options)
    assert list(files(tmp_path)) == ["file"]


@on_ranks(0, 2)
def test_a_background_export_has_the_average_at_the_call(tmp_path):
    model, ema = averaged()
    expected, gate = whole(model) | whole(ema.weights()), held_writes()
    future = ema.async_export(tmp_path / "a.safetensors")
    train(model, adam(model), range(2), ema.update)
    assert not future.done()
    gate.set()
    assert_same(load_file(future.result()), expected)
    with pytest.raises(EMAError, match="Not a directory"):
        ema.async_export(tmp_path / "a.safetensors/b.pt").result()


@on_shared_ranks(2)
def test_a_transform_gets_shards_and_cannot_harm_the_average(tmp_path):
    _, ema = averaged(Net().bfloat16())
    before = whole(ema.weights())

    def transform(state):
        assert isinstance(state["gate.weight"], DTensor) and state["norm.running_var"].shape == (8,)
        return {
            "doubled": state["norm.bias"].mul_(2),
            "turned": state["embed.weight"].T,
            "summed": state["blocks.0.up.weight"].float().sum(0),
        }

    narrow = {name: value.bfloat16() for name, value in before.items()}
    exported = load_file(ema.export(tmp_path / "a.safetensors", transform=transform))
    expected = {"doubled": 2 * narrow["norm.bias"], "turned": narrow["embed.weight"].T}
    assert_same(pick(exported, expected), expected)
    torch.testing.assert_close(exported["summed"], narrow["blocks.0.up.weight"].float().sum(0))
    assert_same(ema.weights(), before)
    with pytest.raises(ValueError, match="transform must return"):
        ema.export(tmp_path / "a.safetensors", transform=lambda state: None)


def with_buffers_of(dtype_names):
    model = nn.Linear(1, 1)
    for name in dtype_names:
        for shape in ((3,), (), (0, 2)):
            values = torch.ones(shape).to(getattr(torch, name))
            model.register_buffer(f"{name}_é{len(shape)}", values)
    return model


def test_an_export_with_any_dtype_loads_whichever_safetensors_is_installed(tmp_path):
    model = with_buffers_of(safetensors_header._CODES)
    loaded = EMA(with_buffers_of(safetensors_header._CODES))
    loaded.load_weights(EMA(model).export(tmp_path / "a.safetensors"), step=0)
    assert_same(loaded.weights(), dict(model.named_parameters()))


def test_the_librarys_reader_opens_every_dtype_and_shape_that_the_header_can_have(tmp_path):
    names = list(safetensors_header._CODES)
    if Version(safetensors.__version__) < Version("0.8"):  # which first knew all of these
        newer = ("complex", "uint16", "uint32", "uint64", "float8_e8")
        names = [name for name in names if not name.startswith(newer) and "fnuz" not in name]
    model = with_buffers_of(names)
    exported = load_file(EMA(model).export(tmp_path / "a.safetensors"))
    assert str(sorted(exported.items())) == str(sorted(model.state_dict().items()))
    with pytest.raises(EMAError, match=r"complex128, which safetensors lacks.*\.pt"):
        EMA(nn.Linear(1, 1, dtype=torch.complex128)).export(tmp_path / "a.safetensors")


@on_ranks(4)
def test_each_shard_travels_once_and_a_failure_half_way_stops_the_senders(tmp_path):
    model = LAYOUTS["hsdp"](nn.Linear(64, 64))
    ema, sent, send = EMA(model), [], Ranks.send
    patch.object(batches, "BATCH_BYTES", 1024).start()
    serve = GatheredWeights.serve

    def counting(ranks, tensor, to):
        sent.append(tensor.nbytes)
        return send(ranks, tensor, to)

    def serve_and_count(weights):
        with patch.object(Ranks, "send", counting):
            serve(weights)

    patch.object(GatheredWeights, "serve", serve_and_count).start()
    ema.export(tmp_path / "a.safetensors")
    assert sum(sent) == (65 * 64 * 4 // 2 if rank() == 1 else 0)
    sent.clear()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    with pytest.raises(EMAError, match="File too large"):
        ema.export(tmp_path / "a.safetensors")
    assert sum(sent) < 65 * 64 * 4 // 2 and ema.health()["ema/finite"]


@on_shared_ranks(0)
def test_a_long_export_shows_a_bar_on_a_terminal_only(tmp_path):
    class Terminal(io.StringIO):
        isatty = staticmethod(lambda: True)

    patch.object(report, "DELAY", 0).start()
    for kind in (Terminal, io.StringIO):
        with redirect_stderr(kind()) as shown:
            averaged()[1].export(tmp_path / "a.safetensors")
        assert ("a.safetensors:   0%" in shown.getvalue()) == (kind is Terminal)
