"""Drop-ins for the `EMA`, `Validator` and `CheckpointManager` of torchtitan 0.4.

The averages and their keys in a checkpoint are those of torchtitan's own `EMA`, so a run can change
from either one to the other.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .. import ema as core
from .._base import arguments
from .._base.arguments import StrPath
from .._base.locations import Location
from .._base.messages import listing, nearest
from .._comm import collective
from .._core.average import loading
from .._core.average.holder import average_of
from .._core.average.step_rule import Counters
from .._core.model.scan import Scan
from .._export.file_names import TOKENIZER_FILE
from .._storage import filesystem
from ..config import parse
from ..errors import EMAError
from . import _rehearsal

try:
    from torchtitan.components import checkpointer, validator
    from torchtitan.components.checkpointer.utils import canonical_fqn
    from torchtitan.components.optim import ema as theirs
except ImportError as error:
    raise ImportError(
        f"fsdp_ema.integrations.torchtitan needs torchtitan 0.4 ({error}). For 0.3, the manual has "
        "a recipe that needs no integration."
    ) from error

__all__ = ["EMA", "CheckpointManager", "Validator"]

# torchtitan gives its validator only the model, so that is how the validator finds the averages.
_by_first_part: "WeakValueDictionary[int, EMA]" = WeakValueDictionary()
# The checkpoint manager that has saved each `EMA`, by the identity of that.
_managers: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


@cache
def _watch_checkpoint_managers() -> None:
    """Fill `_managers`. A job may use torchtitan's own manager, to which nothing else leads us."""
    save = checkpointer.BaseCheckpointManager.save

    @wraps(save)
    def save_and_take_note(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(averages := manager.states.get(checkpointer.EMA), EMA):
            _managers[id(averages)] = manager
        return save(manager, *args, **kwargs)

    checkpointer.BaseCheckpointManager.save = save_and_take_note


@dataclass(frozen=True)
class _TheirDecay:
    """torchtitan's step rule, as a schedule of the trainer's step.

    Its decays are for each update and not for each step. And before `start_step` its average stands
    still at the initial weights, where ours follows the live ones.
    """

    decay: float | None
    half_life_fraction: float | None
    start_step: int
    every: int
    step_bias: int

    def __call__(self, n: int) -> float:
        updates, remainder = divmod(n - self.start_step, self.every)
        if updates <= 0 or remainder:
            return 1.0
        if self.half_life_fraction is None:
            return self.decay or 0.0
        return 2.0 ** (-1.0 / (self.half_life_fraction * (updates + self.step_bias)))


class EMA(theirs.EMA):
    """The averages of a torchtitan job. Set `config.optim.ema = EMA.Config(...)`.

    Args:
        config: torchtitan's settings, and `schedules`.
        model_parts: This rank's parts of the model.

    Attributes:
        averages: Each `fsdp_ema.EMA` by its key: "decay_0p999", "half_life_0p05", or a name in
            `schedules`.

    Raises:
        ValueError: `buffer_patterns` picks a buffer that cannot be averaged.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(theirs.EMA.Config):
        schedules: dict[str, Any] = field(default_factory=dict)
        """More averages by name, each with a schedule of `fsdp_ema.schedules` or the settings of
        one. `start_step` and `update_every_n_steps` mean for them what they mean in fsdp_ema."""

        def __post_init__(self) -> None:
            settings = {each.name: getattr(self, each.name) for each in fields(theirs.EMA.Config)}
            if self.schedules and not self.decays:
                settings["decays"] = [0.0]  # so that it does not ask for an average of its own kind
            theirs.EMA.Config(**settings)
            for name in self.schedules:
                if not re.fullmatch(r"(?!decay_|half_life_)\w+", name):
                    raise ValueError(
                        f"optim.ema.schedules has the name {name!r}. Use letters, digits and "
                        "underscores, and do not start with decay_ or half_life_."
                    )
                self.options_for(name)

        def options_for(self, name: str) -> dict[str, Any]:
            """The checked keywords of `fsdp_ema.EMA` for one of `schedules`."""
            timing = {"start_step": self.start_step, "update_every": self.update_every_n_steps}
            return parse({"decay": self.schedules[name], **timing}) or {}

    def __init__(self, config: Config, *, model_parts: list[nn.Module]) -> None:
        self.model_parts = model_parts
        self._start_step, self._update_every = config.start_step, config.update_every_n_steps
        self._own_keys = set(config.schedules)
        self.validated: str | None = None  # the key of the average that a Validator evaluates
        self._has_counters = False  # whether the schedules know at which step they are
        shared: dict[str, Any] = {
            "device": "cpu" if config.offload_to_cpu else None,
            "buffers": _buffer_filter(config.buffer_patterns, model_parts),
        }
        timing = config.start_step, config.update_every_n_steps, config.step_bias
        options: dict[str, dict[str, Any]] = {}
        for decay in config.decays:
            key = theirs.ema_key(theirs.FIXED_DECAY_KEY_PREFIX, decay)
            options[key] = {"decay": _TheirDecay(decay, None, *timing)}
        for fraction in config.half_life_fractions:
            key = theirs.ema_key(theirs.HALF_LIFE_KEY_PREFIX, fraction)
            options[key] = {"decay": _TheirDecay(None, fraction, *timing)}
        for name in config.schedules:
            options[name] = config.options_for(name)
        self.averages = {
            key: core.EMA(model_parts, **own, **shared) for key, own in options.items()
        }
        self.ema_keys = list(self.averages)
        self.optimizers: list[torch.optim.Optimizer] = []
        _by_first_part[id(model_parts[0])] = self
        _watch_checkpoint_managers()

    def __repr__(self) -> str:
        return f"EMA({self.averages})"

    def step(self, current_step: int) -> None:
        """Take in the trainer's step `current_step`. torchtitan calls this."""
        before = current_step - 1
        for key, ema in self.averages.items():
            if key not in self._own_keys:
                # torchtitan stores no counters. It goes by the trainer's step, and so do we.
                # Only updates that move the average count, since their noise is drawn in pairs.
                updates = max(before - self._start_step, 0) // self._update_every
                counters = average_of(ema).counters if ema.step == before else Counters(before)
                average_of(ema).set_counters(counters._replace(num_updates=updates))
            elif not self._has_counters and before:
                average_of(ema).set_counters(Counters(before, reset_step=before))
            ema.update()
        self._has_counters = True

    def applied(self, key: str | None, step: int) -> AbstractContextManager[object]:
        """The swap of one average, or of the first. Before its first update, the model stays."""
        ema = self.averages.get(key or self.ema_keys[0])
        if ema is None:
            raise ValueError(f"There is no average {key!r}. {nearest(key, self.averages)}")
        has_had_an_update = step >= self._start_step + self._update_every
        if not has_had_an_update:
            return nullcontext()
        # With pinned memory, a save returns while a thread still copies the live weights.
        if manager := _managers.get(id(self)):
            manager.maybe_wait_for_staging()
        return ema.apply_to_model()

    def _stored_names(self) -> dict[str, str]:
        """torchtitan's name for each tensor, by ours."""
        ours = {id(entry.tensor): entry.name for entry in Scan(self.model_parts).entries}
        names = {}
        for part in self.model_parts:
            for name, tensor in (*part.named_parameters(), *part.named_buffers()):
                if id(tensor) in ours:
                    names[ours[id(tensor)]] = canonical_fqn(name)
        return names

    def state_dict(self) -> dict[str, Tensor]:
        """The averages under torchtitan's keys, and the counters of `schedules`."""
        names, state = self._stored_names(), {}
        for key, ema in self.averages.items():
            for name, shard in ema.state_dict()["shadow"].items():
                if name in names:
                    state[_stored_key(names[name], key)] = shard
            if key in self._own_keys:
                now = average_of(ema).counters
                counters = now.step, now.reset_step, now.num_updates
                state[f"counters.{key}"] = torch.tensor(counters, device="cpu")
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load the averages. An empty state starts them from the model's weights."""
        self._has_counters = bool(state_dict)
        if not state_dict:
            theirs.logger.warning(
                f"No average was loaded, so {listing(self.averages)} start from the loaded "
                'weights. If "ema" is in checkpointer.exclude_from_loading, take it out after this '
                "start: with it, every restart discards the averages."
            )
            for ema in self.averages.values():
                ema.reset(0)
            return
        names, loads = self._stored_names(), []
        for key, ema in self.averages.items():
            keys = {name: _stored_key(stored, key) for name, stored in names.items()}
            shards = {name: state_dict[flat] for name, flat in keys.items() if flat in state_dict}
            # Any step will do for torchtitan's kind, since `step` sets it.
            counters = state_dict[f"counters.{key}"].tolist() if key in self._own_keys else [1]
            loads.append(loading.plan_tensors(average_of(ema), shards, Counters(*counters)))
        for load in loads:
            load()

    def export(self, folder: StrPath, adapter: Any = None, **options: Any) -> None:
        """Collective. Write each average to `folder/<key>`.

        Args:
            folder: A path or a URL.
            adapter: The model's state-dict adapter, for Hugging Face names.
            **options: Keywords of `fsdp_ema.EMA.export`.
        """
        root: Location = arguments.path("folder", folder)
        for key, ema in self.averages.items():
            ema.export(root / key, transform=adapter and adapter.to_hf, **options)
            if assets := getattr(adapter, "hf_assets_path", None):
                with collective.call("EMA.export", options.get("process_group")) as ranks:
                    copy = partial(
                        _copy_assets, arguments.path("hf_assets_path", assets), root / key
                    )
                    ranks.on_rank_zero(copy, "copy the config and the tokenizer")


def _copy_assets(assets: Location, folder: Location) -> None:
    """So that `from_pretrained` opens the folder by itself."""
    for name in filesystem.children(assets):
        is_config = name in ("config.json", "generation_config.json", "tokenizer.model")
        if is_config or TOKENIZER_FILE.fullmatch(name):
            filesystem.write(folder / name, filesystem.read(assets / name))


def _stored_key(name: str, average_key: str) -> str:
    return f"state.{name}.ema_params.{average_key}"


def _buffer_filter(
    patterns: Sequence[str], parts: list[nn.Module]
) -> Callable[[str, Tensor], bool] | None:
    def is_picked(name: str, tensor: Tensor) -> bool:
        return any(re.search(pattern, name) for pattern in patterns)

    picked = [e for e in Scan(parts).entries if e.is_buffer and is_picked(e.name, e.tensor)]
    for entry in picked:
        if not (entry.persistent and entry.tensor.is_floating_point()):
            raise ValueError(
                f"optim.ema.buffer_patterns matches {entry.name}, but only persistent "
                "floating-point buffers can be averaged. Make the pattern narrower."
            )
    if patterns and not picked:
        theirs.logger.warning(f"optim.ema.buffer_patterns={patterns} matches no buffer here.")
    return is_picked if patterns else None


class Validator(validator.Validator):
    """Validates an average in place of the live weights. Set `config.validator` to its `Config`."""

    @dataclass(kw_only=True, slots=True)
    class Config(validator.Validator.Config):
        average: str | None = None
        """The key of the average to validate. None is the first."""

    def __init__(self, config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # The trainer has just built its averages. A resumed run may end before it validates.
        for averages in list(_by_first_part.values())[-1:]:
            averages.validated = config.average or averages.ema_keys[0]

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        """As torchtitan's own, on the average."""
        averages = _by_first_part.get(id(model_parts[0]))
        if averages is None:
            raise EMAError(
                "This Validator needs an average of fsdp_ema. Set optim.ema to the EMA.Config of "
                "fsdp_ema.integrations.torchtitan, or use torchtitan's own Validator."
            )
        with averages.applied(self.config.average, step):
            super().validate(model_parts, step)


class CheckpointManager(checkpointer.CheckpointManager):
    """At the last step, also exports each average to `<folder>/ema/<key>`, in Hugging Face names
    and in `export_dtype`. If the last checkpoint has the model alone, that is the validated one."""

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        """torchtitan's own settings."""

    def load(self, step: int = -1) -> bool:
        """As torchtitan's own. It comes before the first step, so it also tries the last export."""
        averages = self.states.get(checkpointer.EMA)
        if isinstance(averages, EMA) and not self.load_only:
            with _rehearsal.rehearsing("the export at its last step") as ranks:
                for ema in averages.averages.values():
                    _rehearsal.try_reading(ranks, ema)
                _rehearsal.try_writing(ranks, self.folder)
        return super().load(step)

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """As torchtitan's own, with the export at the last step."""
        averages = self.states.get(checkpointer.EMA)
        if not (last_step and curr_step > 0 and isinstance(averages, EMA)):
            return super().save(curr_step, last_step)
        is_the_model = averages.validated and self.last_save_model_only
        with averages.applied(averages.validated, curr_step) if is_the_model else nullcontext():
            has_saved = super().save(curr_step, last_step)
        if has_saved:
            averages.export(f"{self.folder}/ema", self.sd_adapter, dtype=self.export_dtype)
        return has_saved
