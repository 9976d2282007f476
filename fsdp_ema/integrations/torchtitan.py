"""Replacements for the `EMA`, `Validator` and `CheckpointManager` of torchtitan 0.4.

The averages and their keys in a checkpoint are the same as with torchtitan's own `EMA`, so a run
can switch between the two classes in either direction.

A job can have two kinds of average. *torchtitan's kind* comes from `decays` and
`half_life_fractions` in the config, and follows torchtitan's step rule. The other kind comes from
`schedules`, follows our step rule, and stores its counters in the checkpoint.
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
    from torchtitan.components.optim import ema as titan_ema
except ImportError as error:
    raise ImportError(
        f"fsdp_ema.integrations.torchtitan needs torchtitan 0.4 ({error}). For 0.3, the manual has "
        "a recipe that needs no integration."
    ) from error

__all__ = ["EMA", "CheckpointManager", "Validator"]

# Each `EMA`, by the `id` of its first model part. torchtitan gives its validator only the model, so
# the validator looks the averages up here.
_emas_by_model_id: "WeakValueDictionary[int, EMA]" = WeakValueDictionary()
# The checkpoint manager that has saved an `EMA`, by the `id` of that `EMA`.
_managers_by_ema_id: "WeakValueDictionary[int, checkpointer.BaseCheckpointManager]" = (
    WeakValueDictionary()
)


@cache  # so that the method is wrapped only once
def _watch_checkpoint_managers() -> None:
    """Wrap the `save` of torchtitan's base manager, so that each save fills `_managers_by_ema_id`.

    A job may use torchtitan's own manager in place of our subclass, and an `EMA` has no other way
    to find that manager.
    """
    original_save = checkpointer.BaseCheckpointManager.save

    @wraps(original_save)
    def register_and_save(
        manager: checkpointer.BaseCheckpointManager, *args: object, **kwargs: object
    ) -> object:
        job_ema = manager.states.get(checkpointer.EMA)
        if isinstance(job_ema, EMA):
            _managers_by_ema_id[id(job_ema)] = manager
        return original_save(manager, *args, **kwargs)

    checkpointer.BaseCheckpointManager.save = register_and_save


# The `repr` of a schedule is a part of an average's stored settings, so keep these names.
@dataclass(frozen=True)
class _TheirDecay:
    """torchtitan's step rule, as a schedule of the trainer's step.

    The rule differs from our `start_step` and `update_every` in two ways. A decay of torchtitan's
    is for one update, where ours is for one step. And before `start_step` torchtitan's average
    keeps the initial weights, where ours follows the live weights.

    Attributes:
        decay: The fixed decay, or None if `half_life_fraction` is given.
        half_life_fraction: The half-life as a fraction of the number of updates, or None.
        start_step: The last step before averaging begins.
        every: The number of steps from one update to the next.
        step_bias: An offset that the half-life formula adds to the number of updates.
    """

    decay: float | None
    half_life_fraction: float | None
    start_step: int
    every: int
    step_bias: int

    def __call__(self, n: int) -> float:
        updates, remainder = divmod(n - self.start_step, self.every)
        is_an_update = updates > 0 and remainder == 0
        if not is_an_update:
            return 1.0  # which leaves the average as it is
        if self.half_life_fraction is None:
            return self.decay or 0.0
        half_life = self.half_life_fraction * (updates + self.step_bias)
        return 2.0 ** (-1.0 / half_life)


class EMA(titan_ema.EMA):
    """The averages of a torchtitan job. Set `config.optim.ema = EMA.Config(...)`.

    Args:
        config: The settings of torchtitan's own `EMA`, and `schedules`.
        model_parts: This rank's parts of the model, after they are sharded.

    Attributes:
        averages: Each `fsdp_ema.EMA` by its key: "decay_0p999", "half_life_0p05", or a name in
            `schedules`.
        validated: The key of the average that our `Validator` evaluates, or None if the job has no
            such validator.

    Raises:
        ValueError: `buffer_patterns` picks a buffer that cannot be averaged.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan_ema.EMA.Config):
        """The settings of torchtitan's own `EMA.Config`, and `schedules`."""

        schedules: dict[str, Any] = field(default_factory=dict)
        """More averages by name, each with a schedule of `fsdp_ema.schedules` or the settings of
        one. `start_step` and `update_every_n_steps` mean for them what they mean in fsdp_ema."""

        def __post_init__(self) -> None:
            # Let torchtitan check its own settings, by making a config of its class from them.
            titan_fields = fields(titan_ema.EMA.Config)
            settings = {each.name: getattr(self, each.name) for each in titan_fields}
            if self.schedules and not self.decays:
                # torchtitan refuses a config with no average of its kind, so show it a dummy.
                settings["decays"] = [0.0]
            titan_ema.EMA.Config(**settings)

            for name in self.schedules:
                if not re.fullmatch(r"(?!decay_|half_life_)\w+", name):
                    raise ValueError(
                        f"optim.ema.schedules has the name {name!r}. Use letters, digits and "
                        "underscores, and do not start with decay_ or half_life_."
                    )
                self.options_for(name)  # raises for a bad schedule

        def options_for(self, name: str) -> dict[str, Any]:
            """Return the checked keywords of `fsdp_ema.EMA` for the entry `name` of `schedules`."""
            settings = {
                "decay": self.schedules[name],
                "start_step": self.start_step,
                "update_every": self.update_every_n_steps,
            }
            return parse(settings) or {}

    def __init__(self, config: Config, *, model_parts: list[nn.Module]) -> None:
        # The base class's `__init__` is not called, because it would allocate its own averages.
        self.model_parts = model_parts
        self._start_step = config.start_step
        self._update_every = config.update_every_n_steps
        self._schedule_keys = set(config.schedules)
        self.validated: str | None = None
        # Whether the averages of `schedules` know the trainer's step, from a load or from `step`.
        self._has_counters = False

        common_options: dict[str, Any] = {
            "device": "cpu" if config.offload_to_cpu else None,
            "buffers": _buffer_filter(config.buffer_patterns, model_parts),
        }
        self.averages = {
            key: core.EMA(model_parts, **options, **common_options)
            for key, options in _options_by_key(config).items()
        }
        # Attributes that the base class has. This class keeps no tensors in optimizers.
        self.ema_keys = list(self.averages)
        self.optimizers: list[torch.optim.Optimizer] = []

        _emas_by_model_id[id(model_parts[0])] = self
        _watch_checkpoint_managers()

    def __repr__(self) -> str:
        return f"EMA({self.averages})"

    def step(self, current_step: int) -> None:
        """Update the averages. torchtitan calls this after each optimizer step.

        Args:
            current_step: The trainer's number of that step, counted from 1.
        """
        previous_step = current_step - 1
        for key, ema in self.averages.items():
            if key not in self._schedule_keys:
                self._sync_counters_with_trainer(ema, previous_step)
            elif not self._has_counters and previous_step:
                # The average was added to a running job, so its schedule counts from here.
                average_of(ema).set_counters(Counters(previous_step, reset_step=previous_step))
            ema.update()
        self._has_counters = True

    def _sync_counters_with_trainer(self, ema: core.EMA, steps_done: int) -> None:
        """Set the counters of an average of torchtitan's kind, from the trainer's step.

        torchtitan stores no counters. It derives them from the trainer's step, and so do we.
        """
        average = average_of(ema)
        # Count only the updates that move the average, because consecutive updates get noise that
        # cancels in pairs. See [Note: slow decays].
        num_updates = max(steps_done - self._start_step, 0) // self._update_every
        counters = average.counters if ema.step == steps_done else Counters(steps_done)
        average.set_counters(counters._replace(num_updates=num_updates))

    def applied(self, key: str | None, step: int) -> AbstractContextManager[object]:
        """Return a block in which the model holds one of the averages.

        Args:
            key: The average's key in `averages`. None is the first average.
            step: The trainer's step. If no update was due by this step, the model keeps the live
                weights inside the block.

        Raises:
            ValueError: There is no average with that key.
        """
        ema = self.averages.get(key or self.ema_keys[0])
        if ema is None:
            raise ValueError(f"There is no average {key!r}. {nearest(key, self.averages)}")
        has_had_an_update = step >= self._start_step + self._update_every
        if not has_had_an_update:
            return nullcontext()
        # With pinned memory, a save returns while a thread is still copying the live weights. Wait
        # for that copy, or the checkpoint would get a part of the average as its live weights.
        manager = _managers_by_ema_id.get(id(self))
        if manager:
            manager.maybe_wait_for_staging()
        return ema.apply_to_model()

    def _stored_names(self) -> dict[str, str]:
        """Return torchtitan's name for each tensor of the model, by our name for it."""
        our_names = {id(entry.tensor): entry.name for entry in Scan(self.model_parts).entries}
        stored_names = {}
        for part in self.model_parts:
            for name, tensor in (*part.named_parameters(), *part.named_buffers()):
                if id(tensor) in our_names:
                    stored_names[our_names[id(tensor)]] = canonical_fqn(name)
        return stored_names

    def state_dict(self) -> dict[str, Tensor]:
        """Return the averages under torchtitan's keys, and the counters of `schedules`."""
        stored_names = self._stored_names()
        state = {}
        for key, ema in self.averages.items():
            for name, shard in ema.state_dict()["shadow"].items():
                if name in stored_names:
                    state[_flat_key(stored_names[name], key)] = shard
            if key in self._schedule_keys:
                counters = average_of(ema).counters
                counts = (counters.step, counters.reset_step, counters.num_updates)
                state[f"counters.{key}"] = torch.tensor(counts, device="cpu")
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load the averages.

        Args:
            state_dict: A state with the keys that `state_dict()` gives. An empty state starts the
                averages from the model's weights, with a warning.
        """
        self._has_counters = bool(state_dict)
        if not state_dict:
            titan_ema.logger.warning(
                f"No average was loaded, so {listing(self.averages)} start from the loaded "
                'weights. If "ema" is in checkpointer.exclude_from_loading, take it out after this '
                "start: with it, every restart discards the averages."
            )
            for ema in self.averages.values():
                ema.reset(0)
            return

        # Check all averages before any of them changes.
        stored_names = self._stored_names()
        loads = []
        for key, ema in self.averages.items():
            shards = _shards_of_average(state_dict, key, stored_names)
            if key in self._schedule_keys:
                counters = Counters(*state_dict[f"counters.{key}"].tolist())
            else:
                counters = Counters(1)  # any step will do, since the next `step` sets the counters
            loads.append(loading.plan_tensors(average_of(ema), shards, counters))
        for load in loads:
            load()

    def export(self, folder: StrPath, adapter: Any = None, **options: Any) -> None:
        """Collective. Write each average to `folder/<key>`.

        Args:
            folder: A path or a URL.
            adapter: The model's state-dict adapter, which gives the tensors their Hugging Face
                names. If it has an `hf_assets_path`, the config and the tokenizer are copied from
                there. None keeps torchtitan's names.
            **options: Keywords of `fsdp_ema.EMA.export`.
        """
        root: Location = arguments.path("folder", folder)
        for key, ema in self.averages.items():
            destination = root / key
            transform = adapter and adapter.to_hf  # None without an adapter
            ema.export(destination, transform=transform, **options)
            assets = getattr(adapter, "hf_assets_path", None)
            if assets:
                with collective.call("EMA.export", options.get("process_group")) as ranks:
                    assets_folder = arguments.path("hf_assets_path", assets)
                    copy = partial(_copy_assets, assets_folder, destination)
                    ranks.on_rank_zero(copy, "copy the config and the tokenizer")


def _options_by_key(config: EMA.Config) -> dict[str, dict[str, Any]]:
    """Return the keywords of `fsdp_ema.EMA` that differ between the averages, by average."""
    titan_schedule = partial(
        _TheirDecay,
        start_step=config.start_step,
        every=config.update_every_n_steps,
        step_bias=config.step_bias,
    )
    options: dict[str, dict[str, Any]] = {}
    for decay in config.decays:
        key = titan_ema.ema_key(titan_ema.FIXED_DECAY_KEY_PREFIX, decay)
        options[key] = {"decay": titan_schedule(decay=decay, half_life_fraction=None)}
    for fraction in config.half_life_fractions:
        key = titan_ema.ema_key(titan_ema.HALF_LIFE_KEY_PREFIX, fraction)
        options[key] = {"decay": titan_schedule(decay=None, half_life_fraction=fraction)}
    for name in config.schedules:
        options[name] = config.options_for(name)
    return options


def _copy_assets(assets: Location, folder: Location) -> None:
    """Copy the config and tokenizer files, so that `from_pretrained` needs only `folder`."""
    for name in filesystem.children(assets):
        is_known_file = name in ("config.json", "generation_config.json", "tokenizer.model")
        if is_known_file or TOKENIZER_FILE.fullmatch(name):
            filesystem.write(folder / name, filesystem.read(assets / name))


def _flat_key(stored_name: str, average_key: str) -> str:
    """Return the key under which torchtitan's `EMA` stores one tensor of one average."""
    return f"state.{stored_name}.ema_params.{average_key}"


def _shards_of_average(
    state_dict: Mapping[str, Tensor], average_key: str, stored_names: Mapping[str, str]
) -> dict[str, Tensor]:
    """Return the tensors that `state_dict` has for one average, by our names for them."""
    shards = {}
    for name, stored_name in stored_names.items():
        flat_key = _flat_key(stored_name, average_key)
        if flat_key in state_dict:
            shards[name] = state_dict[flat_key]
    return shards


def _buffer_filter(
    patterns: Sequence[str], parts: list[nn.Module]
) -> Callable[[str, Tensor], bool] | None:
    """Check torchtitan's `buffer_patterns`, and return them as `buffers=` of `fsdp_ema.EMA`."""

    def is_picked(name: str, tensor: Tensor) -> bool:
        return any(re.search(pattern, name) for pattern in patterns)

    buffers = [entry for entry in Scan(parts).entries if entry.is_buffer]
    picked = [entry for entry in buffers if is_picked(entry.name, entry.tensor)]
    for entry in picked:
        if not (entry.persistent and entry.tensor.is_floating_point()):
            raise ValueError(
                f"optim.ema.buffer_patterns matches {entry.name}, but only persistent "
                "floating-point buffers can be averaged. Make the pattern narrower."
            )
    if not patterns:
        return None
    if not picked:
        titan_ema.logger.warning(f"optim.ema.buffer_patterns={patterns} matches no buffer here.")
    return is_picked


class Validator(validator.Validator):
    """A validator that evaluates an average. Set `config.validator = Validator.Config(...)`.

    Args:
        config: The settings of torchtitan's own `Validator`, and `average`.
        *args: Further arguments of torchtitan's `Validator`, passed on unchanged.
        **kwargs: Further keyword arguments of torchtitan's `Validator`, passed on unchanged.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(validator.Validator.Config):
        """The settings of torchtitan's own `Validator.Config`, and `average`."""

        average: str | None = None
        """The key of the average to validate. None is the first."""

    def __init__(self, config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Note the validated average now, for the last checkpoint: a resumed run may end before it
        # ever validates. The trainer has just built its `EMA`, so that is the newest one.
        emas = list(_emas_by_model_id.values())
        if emas:
            newest = emas[-1]
            newest.validated = config.average or newest.ema_keys[0]

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        """Run torchtitan's validation on the average, once the average has had an update.

        Args:
            model_parts: This rank's parts of the model.
            step: The trainer's step.

        Raises:
            EMAError: The model has no `EMA` of this module.
        """
        job_ema = _emas_by_model_id.get(id(model_parts[0]))
        if job_ema is None:
            raise EMAError(
                "This Validator needs an average of fsdp_ema. Set optim.ema to the EMA.Config of "
                "fsdp_ema.integrations.torchtitan, or use torchtitan's own Validator."
            )
        with job_ema.applied(self.config.average, step):
            super().validate(model_parts, step)


class CheckpointManager(checkpointer.CheckpointManager):
    """A checkpoint manager that also exports each average at the last step.

    Set `config.checkpointer = CheckpointManager.Config(...)`. Each export is in
    `<folder>/ema/<key>`, with Hugging Face names and in `export_dtype`. If the last checkpoint has
    the model alone, that model is the average which our `Validator` evaluates.

    The arguments are those of torchtitan's own `CheckpointManager`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        """torchtitan's own settings."""

    def load(self, step: int = -1) -> bool:
        """Check that the export at the last step can work, and then load as torchtitan does.

        The check is here because the trainer calls this method before its first step.

        Args:
            step: The step of the checkpoint to load. -1 is the latest checkpoint.

        Returns:
            Whether a checkpoint was loaded.
        """
        job_ema = self.states.get(checkpointer.EMA)
        if isinstance(job_ema, EMA) and not self.load_only:
            with _rehearsal.rehearsing("the export at its last step") as ranks:
                for ema in job_ema.averages.values():
                    _rehearsal.try_reading(ranks, ema)
                _rehearsal.try_writing(ranks, self.folder)
        return super().load(step)

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """Save as torchtitan does, and at the last step export the averages too.

        Args:
            curr_step: The trainer's step.
            last_step: Whether this is the last step of the run.

        Returns:
            Whether a checkpoint was saved.
        """
        job_ema = self.states.get(checkpointer.EMA)
        if not (last_step and curr_step > 0 and isinstance(job_ema, EMA)):
            return super().save(curr_step, last_step)
        if job_ema.validated and self.last_save_model_only:
            weights_to_save = job_ema.applied(job_ema.validated, curr_step)
        else:
            weights_to_save = nullcontext()  # the model keeps the live weights
        with weights_to_save:
            has_saved = super().save(curr_step, last_step)
        if has_saved:
            job_ema.export(f"{self.folder}/ema", self.sd_adapter, dtype=self.export_dtype)
        return has_saved
