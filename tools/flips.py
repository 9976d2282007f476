"""Flip each bit of a small checkpoint and of a snapshot once, and check what comes of reading it.

    python tools/flips.py [--sample 1000]

Each read must give what was stored, or be refused with nothing changed.
"""

import argparse
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from tqdm import tqdm

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._storage import filesystem
from fsdp_ema.posthoc import PostHocEMA

# Reads, and gives "right" or "refused". It fails an assertion for anything else.
Trial = Callable[[], str]


def _model(value: float) -> nn.Module:
    return nn.ParameterList([torch.full((3,), value)])


def checkpoint_trial(folder: Path) -> tuple[Path, Trial]:
    def state(value: float) -> dict:
        model = _model(value)
        return {"model": model, "ema": EMA(model), "log": {1: value}}

    def seen(loaded: dict) -> list:
        tensors = loaded["model"][0], loaded["ema"].weights()["0"]
        return [*(tensor.tolist() for tensor in tensors), loaded["log"], loaded["ema"].step]

    saved = state(1.0)
    saved["ema"].reset(7)
    path = checkpoint.save(saved, folder, step=7)

    def trial() -> str:
        loaded = state(2.0)
        try:
            step = checkpoint.resume(loaded, folder)
        except EMAError:
            assert seen(loaded) == seen(state(2.0)), "a refused load changed the state"
            return "refused"
        assert (step, seen(loaded)) == (7, seen(saved)), "a load gave other values"
        return "right"

    return path, trial


def snapshot_trial(folder: Path) -> tuple[Path, Trial]:
    model = _model(0.0)
    posthoc = PostHocEMA(model, folder, snapshot_every=2, sigma_rels=[0.1])
    for step in range(3):
        model[0].data.fill_(step * step)
        posthoc.update()
    expected = posthoc.synthesize(0.2).weights()["0"]

    def trial() -> str:
        try:
            found = posthoc.synthesize(0.2).weights()["0"]
        except EMAError:
            return "refused"
        assert torch.equal(found, expected), "a snapshot gave other values"
        return "right"

    return next(folder.iterdir()), trial


def flips(folder: Path, sample: int | None) -> list[tuple[Path, int]]:
    """Each bit of each file, or a seeded sample with as many from each file."""
    found = []
    for file in sorted(folder.iterdir()):
        bits = range(8 * file.stat().st_size)
        count = min(sample or len(bits), len(bits))
        found += [(file, bit) for bit in random.Random(0).sample(bits, count)]
    return found


def outcomes(bits: list[tuple[Path, int]], trial: Trial) -> Iterator[str]:
    for file, bit in bits:
        with file.open("r+b", buffering=0) as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stream.seek(bit // 8)
            (byte,) = stream.read(1)
            try:
                stream.seek(bit // 8)
                stream.write(bytes([byte ^ 1 << bit % 8]))
                yield trial()
            except Exception as error:
                raise AssertionError(f"Bit {bit} of {file.name}: {error!r}") from error
            finally:
                stream.seek(bit // 8)
                stream.write(bytes([byte]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, help="so many bits of each file, and not all")
    sample = parser.parse_args().sample
    patch.object(filesystem, "RETRY_DELAY_SECONDS", 0).start()  # this damage will not go away
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The fit for")
    for name, make in (("checkpoint", checkpoint_trial), ("snapshot", snapshot_trial)):
        with tempfile.TemporaryDirectory() as folder:
            path, trial = make(Path(folder))
            bits = flips(path, sample)
            counts = Counter(tqdm(outcomes(bits, trial), name, len(bits), disable=None))
        print(
            f"{name}: {len(bits):,} flips, {counts['refused']:,} refused, {counts['right']:,} right"
        )


if __name__ == "__main__":
    main()
