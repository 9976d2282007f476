"""The recurrence in float64 on whole copies of the weights, and comparisons with it."""

import json
import runpy
import weakref
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from models import whole

_references = weakref.WeakSet()


def _start_statistics(optimizer, *_):
    """Unlike weights, statistics move before the first optimizer step, where an average starts."""
    for reference in _references:
        if reference.n == 0 and isinstance(reference._model, torch.nn.Module):
            for name, value in reference._model.named_buffers():
                name = name.removeprefix("module.").replace("_orig_mod.", "")
                if name in reference.average:
                    reference.average[name] = value.detach().cpu().double()


register_optimizer_step_pre_hook(torch.compiler.disable(_start_statistics))


class Reference:
    """With `statistics`, BatchNorm's are averaged too."""

    def __init__(self, model, decay, read=whole, statistics=True):
        self._model, self._live = model, lambda: read(model)
        _references.add(self)
        self._decay = decay if callable(decay) else lambda n: decay
        self._buffers = ("num_batches_tracked", *["running_mean", "running_var"] * (not statistics))
        self.restart()

    def restart(self):
        self.n = 0
        self.average = {
            name: value.double()
            for name, value in self._live().items()
            if not name.endswith(self._buffers)
        }

    def update(self, decay=None):
        self.n += 1
        decay = self._decay(self.n) if decay is None else decay
        live = self._live()
        for name, value in self.average.items():
            self.average[name] = decay * value + (1 - decay) * live[name].double()

    def state(self):
        """The model's state dict with the average in it."""
        return self._live() | self.average


def timm_ema(*args, **options):
    """timm's `ModelEmaV3`. Importing timm as a package would need torchvision."""
    file = Path(find_spec("timm").origin).parent / "utils/model_ema.py"
    return runpy.run_path(file)["ModelEmaV3"](*args, **options)


def assert_close(actual, expected, tolerance=2e-6):
    actual, expected = whole(actual), whole(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_same(actual, expected):
    """The same names, dtypes and bits."""
    torch.testing.assert_close(whole(actual), whole(expected), rtol=0, atol=0, equal_nan=True)


def averaged_by_default(model):
    """The parameters of a plain model, and BatchNorm's statistics."""
    return {k: v for k, v in model.state_dict().items() if not k.endswith("num_batches_tracked")}


def pick(state, names):
    return {name: state[name] for name in names}


def files(folder):
    """All that is in a folder, hidden things too."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def read_export(path):
    """An export of any form, opened without this package."""
    if path.suffix in (".pt", ".bin"):
        return torch.load(path, weights_only=True)
    if not (index := path / "model.safetensors.index.json").exists():
        return load_file(path / "model.safetensors" if path.is_dir() else path)
    weight_map = json.loads(index.read_text())["weight_map"]
    shards = {name: load_file(path / name) for name in set(weight_map.values())}
    return {key: shards[name][key] for key, name in weight_map.items()}
