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
    """Take the running statistics anew, for each reference that has had no update.

    An average starts from the model as it is at the first optimizer step. The weights have not
    moved by then, but forward passes have moved the statistics.
    """
    for reference in _references:
        if reference.n == 0 and isinstance(reference._model, torch.nn.Module):
            for name, value in reference._model.named_buffers():
                name = name.removeprefix("module.").replace("_orig_mod.", "")
                if name in reference.average:
                    reference.average[name] = value.detach().cpu().double()


register_optimizer_step_pre_hook(torch.compiler.disable(_start_statistics))


class Reference:
    """An independent average: the recurrence in float64, on whole copies of a model's tensors.

    Args:
        model: The model to follow.
        decay: A number, or a function of the count of updates.
        read: Returns whole copies of the model's tensors, by name.
        statistics: Average BatchNorm's running mean and variance too.
    """

    def __init__(self, model, decay, read=whole, statistics=True):
        self._model = model
        self._live = lambda: read(model)
        _references.add(self)
        self._decay = decay if callable(decay) else lambda n: decay
        self._not_averaged = ("num_batches_tracked",)
        if not statistics:
            self._not_averaged += ("running_mean", "running_var")
        self.restart()

    def restart(self):
        self.n = 0
        self.average = {
            name: value.double()
            for name, value in self._live().items()
            if not name.endswith(self._not_averaged)
        }

    def update(self, decay=None):
        self.n += 1
        decay = self._decay(self.n) if decay is None else decay
        live = self._live()
        for name, value in self.average.items():
            self.average[name] = decay * value + (1 - decay) * live[name].double()

    def state(self):
        """Return the model's state dict with the average in it."""
        return self._live() | self.average


def timm_ema(*args, **options):
    """Make timm's `ModelEmaV3` from its file, since importing timm would need torchvision."""
    file = Path(find_spec("timm").origin).parent / "utils/model_ema.py"
    return runpy.run_path(file)["ModelEmaV3"](*args, **options)


def assert_close(actual, expected, tolerance=2e-6):
    """Assert that two modules or mappings of tensors, sharded or not, have close values."""
    actual = whole(actual)
    expected = whole(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_same(actual, expected):
    """Assert that two modules or mappings of tensors have the same names, dtypes and values."""
    torch.testing.assert_close(whole(actual), whole(expected), rtol=0, atol=0, equal_nan=True)


def averaged_by_default(model):
    """Return the parameters of a plain model, and BatchNorm's statistics."""
    return {k: v for k, v in model.state_dict().items() if not k.endswith("num_batches_tracked")}


def pick(state, names):
    return {name: state[name] for name in names}


def files(folder):
    """Return the bytes of each file below `folder`, hidden ones too, and False for each folder."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def read_export(path):
    """Read an export of any form, without this package."""
    if path.suffix in (".pt", ".bin"):
        return torch.load(path, weights_only=True)
    index = path / "model.safetensors.index.json"
    if not index.exists():
        return load_file(path / "model.safetensors" if path.is_dir() else path)
    weight_map = json.loads(index.read_text())["weight_map"]
    shards = {name: load_file(path / name) for name in set(weight_map.values())}
    return {key: shards[name][key] for key, name in weight_map.items()}
