"""Files that were changed or made to do harm are read rightly, or refused in one line."""

import io
import json
import pickle
import random
import shutil
import sys
import zipfile
from contextlib import redirect_stderr, redirect_stdout

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load, load_file, save
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.checkpoint._format import manifest
from huggingface import llama
from models import follow
from pickles import bound_time_and_memory
from ranks import on_ranks
from reference import assert_same

WEIGHTS = {"a": torch.tensor([1.0, 2, 3, 4]), "b": torch.arange(6.0).view(2, 3)}


def command(*words):
    """The error line, or None after a success."""
    with redirect_stderr(io.StringIO()) as errors, redirect_stdout(io.StringIO()):
        status = cli.main(list(map(str, words)))
    if status == 0:
        return None
    (line,) = errors.getvalue().splitlines()
    assert "MemoryError" not in line
    return line


def mutated(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    kind = rng.choice(["bit", "bit", "byte", "digit", "cut", "drop", "repeat"])
    if kind == "bit":
        data[at] ^= 1 << rng.randrange(8)
    elif kind == "byte":
        data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, ord("r")])
    elif kind == "digit" and (digits := [n for n, byte in enumerate(data) if 48 <= byte < 58]):
        data[rng.choice(digits)] = rng.randrange(48, 58)
    elif kind == "cut":
        del data[at:]
    else:
        data[at : at + 4] = b"" if kind == "drop" else data[at : at + 4] * 2
    return bytes(data)


@pytest.mark.parametrize("place", ["disk", "store"])
@on_ranks(0)
def test_a_changed_safetensors_file_is_read_as_its_library_reads_it(place, tmp_path):
    bound_time_and_memory()
    file = f"{tmp_path}/in.safetensors" if place == "disk" else "memory://files/in.safetensors"
    rng, out, refused = random.Random(0), tmp_path / "out.safetensors", 0
    for _ in range(300):
        with fsspec.open(file, "wb") as stream:
            stream.write(data := mutated(save(WEIGHTS), rng))
        if error := command("merge", file, "--out", out):
            assert "in.safetensors" in error or "not finite" in error
            refused += 1
        else:
            assert_same(load_file(out), load(data))
    assert 150 < refused < 300


def json_mutated(record, rng):
    """One value, at any depth, replaced by another kind."""
    if isinstance(record, dict | list) and record and rng.random() < 0.85:
        slot = rng.choice(list(record) if isinstance(record, dict) else range(len(record)))
        record[slot] = json_mutated(record[slot], rng)
        return record
    return rng.choice([None, -1, 10**12, "../x", "", [], {}, [[]], {"a": 1}, True, 0.5])


@pytest.mark.parametrize("writer", ["ours", "ours, with a new checksum", "dcp"])
@on_ranks(0)
def test_a_changed_checkpoint_is_read_rightly_or_refused(writer, tmp_path):
    bound_time_and_memory()
    model, out = nn.ParameterDict(WEIGHTS), tmp_path / "out.safetensors"
    if writer == "dcp":
        dcp.save({"model": model.state_dict()}, checkpoint_id=(folder := tmp_path / "dcp"))
    else:
        folder = checkpoint.save({"model": model}, tmp_path, step=1)
    rng, refused = random.Random(0), 0
    for _ in range(300):
        file = rng.choice(sorted(folder.iterdir()))
        if "new checksum" in writer:
            file = folder / manifest.NAME
        before = file.read_bytes()
        if "new checksum" in writer:
            record = {k: v for k, v in json.loads(before).items() if k not in ("format", "crc32")}
            key = rng.choice(list(record))
            file.write_bytes(manifest.encode(record | {key: json_mutated(record[key], rng)}))
        else:
            file.write_bytes(mutated(before, rng))
        if command("merge", folder, "--out", out):
            refused += 1
        else:
            # DCP's own index has no checksum, so a changed name cannot be told from a real one.
            read = load_file(out)
            assert read and all(
                torch.equal(value, WEIGHTS[name]) for name, value in read.items() if name in WEIGHTS
            )
            assert writer == "dcp" or read.keys() == WEIGHTS.keys()
        file.write_bytes(before)
    assert refused > 100


def shared_levels(wrap):
    value = torch.ones(1)
    for _ in range(30):
        value = wrap(value)
    return value


def cyclic():
    value = {}
    value["again"] = value
    return value


BOMBS = {
    "shared": lambda: shared_levels(lambda inner: {"a": inner, "b": inner}),
    "cyclic": cyclic,
    "tuples": lambda: {"a": shared_levels(lambda inner: (inner, inner))},
    "expanded": lambda: {"a": torch.ones(1).expand(10**12)},
}


@on_ranks(0)
def test_a_small_pickle_of_a_huge_value_is_refused_with_its_name(tmp_path):
    bound_time_and_memory()
    ema, file = EMA(nn.Linear(2, 2)), tmp_path / "bomb.pt"
    for name, make in BOMBS.items():
        torch.save(make(), file)
        assert "bomb.pt is no file of plain weights (" in command(
            "merge", file, "--out", tmp_path / "a.pt"
        )
        with pytest.raises(EMAError, match=r"bomb\.pt"):
            ema.load_weights(file)
        if name != "expanded":
            with pytest.raises(ValueError, match="cannot be searched"):
                ema.load_weights(make())


@on_ranks(0)
def test_an_index_that_asks_for_too_much_is_refused_with_its_name(tmp_path):
    bound_time_and_memory()
    dcp.save({"model": WEIGHTS}, checkpoint_id=tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    item = index.state_dict_metadata["model.a"]
    item.size = item.chunks[0].sizes = torch.Size([10**12])
    for data in (pickle.dumps(index), b"\x80\x02Nr\xff\xff\xff\x7f."):
        (tmp_path / ".metadata").write_bytes(data)
        assert ".metadata is damaged" in command("merge", tmp_path, "--out", tmp_path / "a.pt")


def test_a_compressed_pickle_and_an_index_without_a_map_are_refused_with_their_names(tmp_path):
    torch.save(WEIGHTS, plain := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for member in (source := zipfile.ZipFile(plain)).namelist():
            packed.writestr(member, source.read(member))
    assert "a.pt is no file" in command("merge", tmp_path / "a.pt", "--out", tmp_path / "b.pt")
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert "index.json has no 'weight_map'" in command(
        "merge", tmp_path, "--out", tmp_path / "b.pt"
    )


@pytest.mark.parametrize(
    "step",
    [
        ["add.__setattr__", ["a", 1], {}, None],
        ["add.out", [{"step": 0}, {"step": 0}], {"out": {"step": 0}}, None],
        ["repeat.default", [{"step": 0}, [10**6, 10**6]], {}, None],
    ],
    ids=lambda step: step[0],
)
def test_a_manifest_cannot_choose_what_an_export_calls(step, tmp_path):
    follow(model := nn.Linear(2, 2), [0], ema := EMA(model))
    file = checkpoint.save({"model": model, "ema": ema}, tmp_path, step=1) / manifest.NAME
    record = json.loads(file.read_text())
    del record["format"], record["crc32"]
    record["libraries"] = {"ema": {"conversion": {"steps": ["weight", step], "keys": {"w": 1}}}}
    file.write_bytes(manifest.encode(record))
    assert f"converts its weights with {step[0]}" in command("export", tmp_path, tmp_path / "out")


@on_ranks(0)
def test_a_config_neither_runs_the_folders_code_nor_reaches_for_the_network(tmp_path):
    bound_time_and_memory()
    reached = []

    def watch(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise SystemExit(reached.append(arguments))  # before anything is sent

    folder, ran = tmp_path / "base", tmp_path / "ran"
    llama().save_pretrained(folder)
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    plain = json.loads((folder / "config.json").read_text())
    remote = {"auto_map": {"AutoConfig": "own.Config"}, "trust_remote_code": True}
    detector = {"architectures": ["DetrForObjectDetection"], "use_timm_backbone": False}
    sys.addaudithook(watch)
    assert transformers.DetrForObjectDetection
    for changes in (
        remote,
        remote | detector | {"backbone": str(folder), "backbone_kwargs": remote},
        detector | {"backbone": "nobody/nothing", "use_pretrained_backbone": True},
        {"attn_implementation": "nobody/kernel"},
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 10**5},
    ):
        (folder / "config.json").write_text(json.dumps(plain | changes))
        for flags in ([], ["--like", folder]):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            assert command("merge", folder, "--out", tmp_path / "out", *flags) is None
    assert not ran.exists() and not reached


@pytest.mark.parametrize(
    ("key", "shape"), [("a", [0, 2**64]), ("a", [2**40, 2**40, 0]), ("\ud800", [0])], ids=ascii
)
def test_an_empty_tensor_that_safetensors_would_refuse_is_refused(key, shape, tmp_path):
    header = json.dumps({key: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (file := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "no sound safetensors file" in command("inspect", file)
