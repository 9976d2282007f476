"""`EMA`, the class that users see.

This file and all that it imports at the top are the core, which has no code for files, pickles or
connections. A method that needs such code imports `_outer_calls` when it is called.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from ._base import arguments
from ._base.arguments import Group, StrPath, Transform
from ._base.locations import Location
from ._core.average import loading
from ._core.average.average import Average, Use
from ._core.average.holder import HasAverage
from ._core.average.step_rule import FORGETTING, LASTING, StepRule
from ._core.hooks.attach import Handle
from ._core.hooks.global_hook import watch_all_optimizers
from ._core.model.filters import Filter, Selection
from ._core.model.scan import Model, parts_of
from ._core.model.swap import Swap
from ._core.shadow.shadow import Shadow
from ._core.teacher.pairing import Pairing, TargetNames
from ._core.teacher.teacher import TeacherSettings
from ._core.torch import dtensor
from .config import parse
from .schedules import Schedule

# `stream` is annotated with "fsdp_ema.WeightStream". With the package under that name here,
# `typing.get_type_hints` can resolve it, and the export code is still not imported before its use.
if TYPE_CHECKING:
    import fsdp_ema
else:
    fsdp_ema = import_module(__package__)  # a vendored copy has another name


class EMA(HasAverage, Stateful):
    """An exponential moving average of a model's weights, sharded as the model is.

    Every rank must call a method that is marked "Collective". Such a method checks that the ranks
    *hold one average*: that they agree on the settings, the counters and the averaged names.

    Args:
        model: The model, after `fully_shard`; or a list of this rank's pipeline parts.
        decay: A number, or a schedule from `fsdp_ema.schedules`. None means `Rational(0.9999)`,
            which warms up. With a target, or after `load_weights` with no step, None means a
            constant 0.9999, since a warm-up would erase the weights that the average starts from.
        device: The device that holds the average. None means the device of each parameter.
        mode: Whether `weights()` and `state_dict()` return this rank's shards ("local_shard") or
            whole CPU tensors ("full").
        dtype: The average's dtype. None means float32, or the tensor's own dtype if that is wider.
        start_step: The step after which averaging starts. Up to it, the average is the live model.
        update_every: Update the average only once in so many steps. The decay is adjusted, so the
            average covers as many steps as with 1.
        include: Globs, or a function of a name and a tensor, that pick the parameters to average.
            None means the parameters that require grad.
        exclude: Globs or a function that pick tensors to leave out.
        buffers: Globs or a function that pick buffers to average too. Other buffers are read from
            the live model. None means the running statistics of the normalization layers that are
            averaged; with a target, None means no buffer.
        target: A second module, sharded as the model is, to keep equal to the average.
        target_buffers: Whether the target's buffers are copied from the model ("follow") or left
            alone ("own").
        fused: Update in one pass over the memory. On CUDA this uses a Triton kernel. Elsewhere it
            uses a `torch.compile` kernel, for 16-bit weights only.
        store_in_target: Use the target's own shards as the average, so that there is no second
            copy. None does so for each tensor that has the average's dtype and device.
        target_names: How to get a tensor's name in the target from its name in the model: a mapping
            of parts of names to replace, or a function. With this argument, the target may be the
            model itself or a part of it.
        backup_device: The device that keeps the live weights while the average is applied to the
            model. None means `device`.
        start_from: Whose weights the average starts from. With "model", making the average
            overwrites the target. With "target", the target keeps the weights that it has.

    Attributes:
        validation: Whether a trainer should evaluate the average, and not the live weights. It is
            True unless a config says False or "both".

    Raises:
        ValueError: An argument is bad, or a glob matches nothing.
        EMAError: The model has no values yet, is sharded by FSDP1 or ZeRO-3, has a quantized
            tensor among those to average, or does not fit `target`.
    """

    validation: bool | Literal["both"] = True

    def __init__(
        self,
        model: Model,
        decay: float | Schedule | None = None,
        device: torch.device | str | None = None,
        *,
        mode: Literal["local_shard", "full"] = "local_shard",
        dtype: torch.dtype | None = None,
        start_step: int = 0,
        update_every: int = 1,
        include: Filter | None = None,
        exclude: Filter | None = None,
        buffers: Filter | None = None,
        target: nn.Module | None = None,
        target_buffers: Literal["follow", "own"] = "follow",
        fused: bool = False,
        store_in_target: bool | None = None,
        target_names: TargetNames | None = None,
        backup_device: torch.device | str | None = None,
        start_from: Literal["model", "target"] = "model",
    ) -> None:
        # One module that stands for the model, for `apply_to_model` to yield.
        self._model = model if isinstance(model, nn.Module) else nn.ModuleList(parts_of(model))
        self._mode = arguments.choice("mode", mode, "local_shard", "full")
        arguments.choice("target_buffers", target_buffers, "follow", "own")
        default_schedule = FORGETTING if target is None else LASTING
        rule = StepRule.checked(decay, start_step, update_every, default_schedule)
        shadow = Shadow(
            model,
            Selection(include, exclude, buffers, has_teacher=target is not None),
            arguments.device(device),
            arguments.float_dtype(dtype),
            arguments.choice("fused", fused, False, True),
        )
        self._backup_device = arguments.device(backup_device, "backup_device") or shadow.device
        arguments.choice("store_in_target", store_in_target, None, False, True)
        arguments.choice("start_from", start_from, "model", "target")

        from_target = start_from == "target"
        teacher_settings = None
        if target is not None:
            buffers_follow = target_buffers == "follow"
            pairing = Pairing(target, target_names, buffers_follow)
            teacher_settings = TeacherSettings(pairing, store_in_target, from_target)
        elif store_in_target or target_names is not None or from_target:
            raise ValueError(
                'store_in_target, target_names and start_from="target" are for a target. Pass '
                "target= too."
            )
        self._average = Average(rule, shadow, teacher_settings)
        watch_all_optimizers()
        self._applied: Swap | None = None  # the swap that `apply_shadow` has opened

    def __setattr__(self, name: str, value: object) -> None:
        """Refuse an assignment such as `ema.update_every = 4`, which would have no effect."""
        # Subclasses are not checked, since they may have attributes of their own.
        if type(self) is EMA and not name.startswith("_") and not hasattr(EMA, name):
            raise AttributeError(
                f"EMA has no attribute {name!r}, so assigning it would have no effect. Only decay "
                "and validation can be assigned; pass other settings to the constructor."
            )
        super().__setattr__(name, value)

    @classmethod
    def from_config(cls, model: Model, config: object, **overrides: object) -> "EMA | None":
        """Build an average from settings as YAML, JSON or a command line gives them.

        Args:
            model: The model, after `fully_shard`; or a list of this rank's pipeline parts.
            config: A mapping, dataclass or namespace with the constructor's keywords, `enabled`
                and `validation`; or a boolean, or None.
            **overrides: Keywords that replace those of `config`.

        Returns:
            The average, or None for None, False and `enabled: false`.

        Raises:
            ValueError: A key is unknown or a value is bad. All unknown keys are listed.
            EMAError: The constructor has refused the model or the target.
        """
        options = parse(config, **overrides)
        if options is None:
            return None
        validation = options.pop("validation", True)
        ema = cls(model, **options)
        ema.validation = validation
        return ema

    @property
    def decay(self) -> Schedule:
        """The schedule. Assign a number or a schedule to use it from the next update on."""
        return self._average.schedule

    @decay.setter
    def decay(self, decay: float | Schedule) -> None:
        self._average.set_decay(decay)

    @property
    def step(self) -> int:
        """The number of optimizer steps that the average has counted."""
        return self._average.counters.step

    @property
    def num_updates(self) -> int:
        """The number of updates since the start or the last reset. Skipped steps do not count."""
        return self._average.counters.num_updates

    @property
    def last_decay(self) -> float | None:
        """The decay of the latest update, or None if none is known, as after a reset."""
        return self._average.counters.last_decay

    def metrics(self) -> dict[str, float]:
        """Return the counters, for a logger. This reads no tensor, so it is cheap.

        Returns:
            "ema/step", "ema/update_count"; "ema/decay", which is 0 until there has been an update;
            and "ema/start_share", the share of its starting weights that the average still has.
        """
        return {
            "ema/step": float(self.step),
            "ema/update_count": float(self.num_updates),
            "ema/decay": float(self.last_decay or 0),
            "ema/start_share": float(self._average.counters.start_share),
        }

    def health(self, *, process_group: Group = None) -> dict[str, float]:
        """Collective. Measure the average against the live weights, also from inside a swap.

        Args:
            process_group: The ranks that make the call. None means all.

        Returns:
            "ema/distance", the norm of `average - live` over that of `live`, for all tracked
            values; and "ema/finite", 1.0 unless the average holds NaN or infinity.

        Raises:
            EMAError: The ranks do not hold one average.
        """
        from . import _outer_calls

        return _outer_calls.health(self._average, process_group)

    def __repr__(self) -> str:
        # A tied tensor has several names, and is counted once.
        distinct = {id(tensor): tensor for tensor in self._average.tensors.values()}
        shards = [dtensor.local(tensor) for tensor in distinct.values()]
        nbytes = sum(shard.nbytes for shard in shards)
        device_names = sorted({str(shard.device) for shard in shards})
        devices = ", ".join(device_names) or "no device"
        schedule = self._average.settings["schedule"]
        return (
            f"EMA({schedule}, mode={self._mode!r}, "
            f"step={self.step}, {len(shards)} tensors, {nbytes:,} bytes on "
            f"this rank, on {devices})"
        )

    # Updating

    def update(
        self, model: Model | None = None, step: int | None = None, decay: float | None = None
    ) -> None:
        """Update the average after one optimizer step. This never communicates.

        Args:
            model: If given, it must be the model of this average.
            step: The caller's own count of optimizer steps. None means one more than the last. A
                second call with the same step does nothing, and a jump ahead is at most one update.
            decay: A decay to use in place of the schedule's, if this step makes an update.

        Raises:
            ValueError: `step` goes back, `decay` is not between 0 and 1, or `model` is another.
            EMAError: The average is attached, an average is applied to the model, the model's
                sharding or tensors have changed (see `reset_changed`), the schedule gives no number
                between 0 and 1, or a CUDA graph is being captured.
        """
        self._average.require_manual_update(model)
        if decay is not None:
            decay = arguments.fraction("decay", decay)
        self._average.advance(step, decay)

    def attach(self, *optimizers: Optimizer | Sequence[Optimizer], overlap: bool = False) -> Handle:
        """Update the average automatically, after each step of the last of `optimizers`.

        A step that `GradScaler` skips does not count. If the optimizers step during a backward
        pass, the update comes at the end of that pass.

        Args:
            *optimizers: Optimizers, lists of them, or containers with a list `optimizers`.
            overlap: Run an offloaded update beside the next forward and backward pass. Only these
                optimizers may then write the weights.

        Returns:
            A handle whose `remove()` does what `detach()` does.

        Raises:
            ValueError: There is no optimizer, one is listed twice, or none holds an averaged
                parameter. If they train master copies, call `update()` in place of this.
            EMAError: The average is attached already.
        """
        return Handle([self._average], optimizers, overlap)

    def detach(self) -> None:
        """Undo `attach()`. If the average is not attached, do nothing.

        Raises:
            EMAError: A trainer is stepping the average.
        """
        self._average.detach()

    def reset(self, step: int | None = None) -> None:
        """Start the average and its schedule again from the live weights. It overwrites a target.

        Args:
            step: The step count to go on from. None keeps the present count.

        Raises:
            ValueError: `step` is not an integer of at least 0.
            EMAError: An average is applied to the model.
        """
        if step is not None:
            step = arguments.integer("step", step)
            self._average.warn_if_reset_loses_teacher()
        self._average.reset(self.step if step is None else step)

    def reset_changed(self) -> list[str]:
        """Give up the averages of tensors that were removed or resized, and keep all the others.

        Updates, swaps and exports refuse such a model until this call. A resized or new tensor
        starts as a copy. The counters and the schedule go on.

        Returns:
            The names whose averages were given up.

        Raises:
            EMAError: An average is applied to the model.
        """
        return self._average.reset_changed()

    # Reading

    @contextmanager
    def apply_to_model(self, model: Model | None = None) -> Iterator[nn.Module]:
        """Put the average into the model; on exit, restore its weights and buffers bit for bit.

        It does not communicate, but a sharded forward pass does, so enter it on every rank.

        Args:
            model: If given, it must be the model of this average.

        Yields:
            The model.

        Raises:
            ValueError: `model` is another.
            EMAError: The model is in a forward pass, or its sharding or tensors have changed.
        """
        self._average.require_same_model(model)
        applied = self._average.swap_in(self._backup_device)
        try:
            yield model if isinstance(model, nn.Module) else self._model
        finally:
            applied.restore()

    def apply_shadow(self) -> None:
        """Put the average into the model until `restore()`. A second call does nothing.

        Raises:
            EMAError: The model is in a forward pass, or its sharding or tensors have changed.
        """
        if self._applied and self._applied.is_open and not self._applied.is_ending:
            return
        self.restore()  # an interrupt may have left an earlier swap half restored
        self._applied = self._average.swap_in(self._backup_device)

    def restore(self) -> None:
        """Put the live weights back after `apply_shadow()`.

        This also finishes a restore that was interrupted. If neither is needed, it does nothing.

        Raises:
            EMAError: A later swap is still open.
        """
        self._average.finish_interrupted_swaps()
        if self._applied and self._applied.is_open:
            self._applied.require_innermost()
            self._applied.restore()
        self._applied = None

    def weights(self, *, process_group: Group = None) -> dict[str, Tensor]:
        """Return the average, without touching the model. Collective in mode "full".

        Args:
            process_group: In mode "full", the ranks that make the call. None means all.

        Returns:
            The average of each tracked tensor, under all its names. In mode "local_shard" these
            are no copies once averaging has begun, so later updates change them.

        Raises:
            EMAError: The model's sharding has changed, or the ranks do not hold one average.
        """
        if self._mode == "full":
            from . import _outer_calls

            return _outer_calls.whole_weights(self._average, process_group)
        scan = self._average.scan(allow_lost=True)
        self._average.warn_if_changed_without_updates(scan)
        return self._average.shards(scan, Use.KEEP)

    def copy_to(self, module: nn.Module | None, *, process_group: Group = None) -> None:
        """Write the averaged model into `module`.

        The call is collective, unless `module` is sharded as the model is.

        Args:
            module: Any module with the model's names, also the model itself. A rank that wants
                no copy passes None, and only helps the others gather theirs.
            process_group: If it is collective, the ranks that make the call. None means all.

        Raises:
            ValueError: `module` is neither a module nor None.
            EMAError: `module` does not fit or has an average applied to it, or the ranks do not
                hold one average.
        """
        from . import _outer_calls

        _outer_calls.copy_to(self._average, module, process_group)

    def export(
        self,
        path: StrPath,
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        tracked_only: bool = False,
        transform: Transform | None = None,
        process_group: Group = None,
    ) -> Location:
        """Collective. Write the averaged model as unsharded tensors, from rank 0.

        The export appears complete or not at all.

        Args:
            path: A `.safetensors`, `.pt`, `.pth` or `.bin` file, or else a folder for
                `from_pretrained`. It may be a URL.
            dtype: Casts the floating-point tensors. None means the model's own dtypes.
            max_shard_size: The most bytes in one file of a folder, such as "5GB".
            tracked_only: Leave out what is not averaged.
            transform: Gets a copy of the averaged state dict, still sharded and in the dtypes to
                write, and returns the one to write. It runs on every rank.
            process_group: The ranks that make the call. None means all.

        Returns:
            `path`, as a `Path` or a URL.

        Raises:
            ValueError: An argument is bad, or differs between ranks.
            EMAError: The average is not finite or overflows `dtype`, the ranks do not hold one
                average, or the write failed. An earlier export stays whole.
        """
        from . import _outer_calls

        options = _outer_calls.ExportOptions(dtype, tracked_only, transform)
        return _outer_calls.export(self._average, path, max_shard_size, options, process_group)

    def async_export(
        self,
        path: StrPath,
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        tracked_only: bool = False,
        transform: Transform | None = None,
        process_group: Group = None,
    ) -> Future[Location]:
        """Collective. Copy this rank's shards to host memory, and export them in the background.

        The arguments are those of `export`. `transform` runs before this call returns.

        Returns:
            A future of the path, which will have the average as it is at this call. If the write
            fails, its `result()` raises `EMAError` on every rank. That includes a destination or a
            file format that cannot take the weights, and a `process_group` that lacks some shards.

        Raises:
            ValueError: An argument is bad, or differs between ranks.
            EMAError: The average is not finite or overflows `dtype`, the ranks do not hold one
                average, `transform` failed, or gloo cannot connect the ranks.
        """
        from . import _outer_calls

        options = _outer_calls.ExportOptions(dtype, tracked_only, transform)
        return _outer_calls.async_export(
            self._average, path, max_shard_size, options, process_group
        )

    def stream(
        self,
        *,
        dtype: torch.dtype | None = None,
        tracked_only: bool = False,
        transform: Transform | None = None,
        rank0_only: bool = False,
        process_group: Group = None,
    ) -> "fsdp_ema.WeightStream":
        """Collective. Give the keys and values of a folder export as whole tensors, one at a time.

        Args:
            dtype: Casts the floating-point tensors. None means the model's own dtypes.
            tracked_only: Leave out what is not averaged.
            transform: Gets a copy of the averaged state dict, still sharded and in the dtypes to
                stream, and returns the one to stream. It runs on every rank: now, and again for
                each iteration.
            rank0_only: Only rank 0 receives tensors. The other ranks iterate too, and get no item.
            process_group: The ranks that make the call. None means all.

        Returns:
            A stream of `(name, tensor)` on the model's device, with its `specs`. Iterating is
            collective, can be done again, and gives the average of that moment.

        Raises:
            ValueError: An argument is bad, or differs between ranks.
            EMAError: The ranks do not hold one average. Iterating also refuses what `export` does.
        """
        from . import _outer_calls

        options = _outer_calls.ExportOptions(dtype, tracked_only, transform)
        return _outer_calls.WeightStream(self._average, options, rank0_only, process_group)

    # State

    def state_dict(self, *, process_group: Group = None) -> dict[str, Any]:
        """Return the average and its counters. Collective in mode "full".

        Args:
            process_group: In mode "full", the ranks that make the call. None means all.

        Returns:
            "shadow" as `weights()` gives it, "step", "num_updates" and "meta".

        Raises:
            EMAError: An average is applied to the model, the model's sharding has changed, or the
                ranks do not hold one average.
        """
        if self._mode == "full":
            from . import _outer_calls

            return _outer_calls.whole_state(self._average, process_group)
        scan = self._average.scan_live("take the EMA's state_dict()", allow_lost=True)
        self._average.warn_if_changed_without_updates(scan)
        return self._average.state(scan, Use.FILL)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load an average. The settings stay those of the code, with a warning if they differ.

        Args:
            state: What `state_dict()` gave, in either mode.

        Raises:
            EMAError: `state` does not fit, or an average is applied. Nothing has changed.
        """
        load = loading.plan_state(self._average, state)  # checks everything, and changes nothing
        load()

    def load_weights(
        self,
        weights: Mapping[str, Any] | Sequence[Tensor] | StrPath,
        *,
        step: int | Literal["saved"] | None = None,
    ) -> None:
        """Continue from an average that was kept elsewhere.

        Args:
            weights: Names with tensors; tensors in the order of `parameters()`; what another
                library or trainer saved, in which one set of weights is marked as the average; or
                the path of a weights file, a model folder, a checkpoint or a root of checkpoints.
            step: How many optimizer steps that average has seen. "saved" takes the count that is
                stored with the weights, such as in the header of a safetensors export. None takes
                the count of a checkpoint of ours or of diffusers' `EMAModel`, and otherwise leaves
                this average's counters as they are.

        Raises:
            ValueError: An argument is none of these, or `weights` has no count for "saved" or would
                be erased by the next update.
            EMAError: The path cannot be read, or an average is applied to the model. Or no set of
                weights fits, several do, or the one that fits may be the live model. Nothing has
                changed.
        """
        from . import _outer_calls

        load = _outer_calls.plan_load(self._average, weights, step)
        load()
