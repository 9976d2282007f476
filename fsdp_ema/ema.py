"""The class that users see."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from . import arguments, collective, foreign, internals, mirror, sharding, swap
from . import state as stored
from .attachment import Handle
from .clock import Clock
from .config import parse
from .errors import EMAError
from .export import export
from .schedules import Schedule
from .shadow import Shadow
from .tracking import Filter, Model, Scan, Selection, parts_of


class TopLevelOnly:
    """Refuses pickling, which is what DCP does to a `Stateful` that is not at the top level."""

    def __reduce__(self) -> NoReturn:
        raise EMAError(
            f"{type(self).__name__} cannot be pickled or copied: only one rank's shards would be "
            'kept. Make it a top-level value of the state, as in {"ema": ema}, or save its '
            "state_dict()."
        )


class EMA(TopLevelOnly, Stateful):
    """An exponential moving average of a model's weights, sharded as the model is.

    Args:
        model: The model, after `fully_shard`; or a list of this rank's pipeline parts.
        decay: A number, or a schedule from `fsdp_ema.schedules`.
        device: Where the average lives. None is beside each parameter.
        mode: What `weights()` and `state_dict()` give: shards, or whole CPU tensors.
        dtype: The average's dtype. None is float32, or the tensor's own if that is wider.
        start_step: Until this step, the average is the live model.
        update_every: Average at every such step only, with the decays in between multiplied.
        include: Globs or a function that pick parameters. None is those that require grad.
        exclude: Tensors to leave out.
        buffers: Buffers to average too. The others are read live.
        target: A second module, sharded alike, to keep equal to the average.
        target_buffers: Whether the target's buffers follow the model's or are its own.
        fused: Cast and average 16-bit weights in one `torch.compile` kernel.
    """

    def __init__(
        self,
        model: Model,
        decay: float | Schedule = 0.9999,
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
    ) -> None:
        self._model = model if isinstance(model, nn.Module) else nn.ModuleList(parts_of(model))
        self._mode = arguments.choice("mode", mode, "local_shard", "full")
        follow = arguments.choice("target_buffers", target_buffers, "follow", "own") == "follow"
        self._clock = Clock.checked(decay, start_step, update_every)
        self._shadow = Shadow(
            model,
            Selection(include, exclude, buffers),
            arguments.device(device),
            arguments.float_dtype(dtype),
            arguments.choice("fused", fused, False, True),
        )
        self._handle: Handle | None = None
        self._applied: swap.Swap | None = None
        scan = self._scan_to("create an EMA")
        if not self._shadow.is_pipeline:
            self._shadow.selection.require_matches(scan)
        self._shadow.join(scan)
        self._target = None if target is None else mirror.Target(target, self._shadow, follow)
        self._refresh_target()
        if any(map(internals.has_spectral_norm, scan.modules)):
            warnings.warn(
                "The model uses spectral norm, whose vectors do not fit averaged weights. To "
                "recalibrate them, run some batches in train mode inside apply_to_model(), and "
                "evaluate or export there.",
                stacklevel=2,
            )

    @classmethod
    def from_config(
        cls, model: Model, config: Mapping[str, Any] | bool | None, **overrides: Any
    ) -> "EMA | None":
        """Build from the constructor's keywords as YAML or JSON gives them, plus `enabled`.

        None, False and `enabled: false` give None.
        """
        options = parse(config, **overrides)
        return None if options is None else cls(model, **options)

    @property
    def step(self) -> int:
        """Optimizer steps seen."""
        return self._clock.step

    @property
    def num_updates(self) -> int:
        """Times the shadow was averaged since the start or the last reset."""
        return self._clock.num_updates

    @property
    def last_decay(self) -> float | None:
        """The decay of the latest of those."""
        return self._clock.last_decay

    def metrics(self) -> dict[str, float]:
        """The counters, for a logger. The decay is 0 until there has been one."""
        return {
            "ema/step": float(self.step),
            "ema/update_count": float(self.num_updates),
            "ema/decay": float(self.last_decay or 0),
        }

    def __repr__(self) -> str:
        shards = [
            sharding.local(t) for t in {id(t): t for t in self._shadow.tensors.values()}.values()
        ]
        devices = ", ".join(sorted({str(shard.device) for shard in shards})) or "no device"
        return (
            f"EMA({self._clock.settings()['schedule']}, mode={self._mode!r}, step={self.step}, "
            f"{len(shards)} tensors, {sum(s.nbytes for s in shards):,} bytes on this rank, "
            f"on {devices})"
        )

    # Updating

    def update(
        self, model: Model | None = None, step: int | None = None, decay: float | None = None
    ) -> None:
        """Take in one optimizer step. It never communicates.

        `step` is the caller's own count, and `decay` replaces the schedule's for this call.
        """
        self._require_own(model)
        if self._handle:
            raise EMAError(
                "This EMA is attached to an optimizer, so update() would count the step twice. "
                "Drop the call, or detach with remove() on the handle that attach() returned."
            )
        self._advance(step, None if decay is None else arguments.fraction("decay", decay))

    def attach(self, *optimizers: Optimizer, overlap: bool = False) -> Handle:
        """Update after each real step of the last of `optimizers`.

        With `overlap`, an offloaded update runs beside the next forward and backward pass. Only
        these optimizers may then write the weights.
        """
        return Handle([self], optimizers, overlap)

    def reset(self, step: int | None = None) -> None:
        """Start the average and its schedule again from the live weights."""
        step = self.step if step is None else arguments.integer("step", step)
        self._scan_to("reset the average")
        self._shadow.restart()
        self._clock.set(step, reset_step=step)
        self._refresh_target()

    def _advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        swap.refuse_if_applied(self._shadow.parts, "update the average")
        step = self._clock.next_step(step)
        if step == self.step:
            return
        decay = self._clock.decay_for(step, decay)
        busy = decay is not None or self._target
        with torch.profiler.record_function("fsdp_ema.update") if busy else nullcontext():
            if self._target:
                self._target.check()
            if decay is not None:
                self._shadow.average(decay, step, overlap)
            moved = decay is not None or self._clock.follows_live
            self._clock.move(step, decay)
            self._refresh_target(moved)

    def _refresh_target(self, shadow_moved: bool = True) -> None:
        if self._target:
            self._target.refresh(self._clock.follows_live, shadow_moved)

    def _require_own(self, model: Model | None) -> None:
        if model is None or model is self._model:
            return
        if list(map(id, parts_of(model))) != list(map(id, self._shadow.parts)):
            raise ValueError(
                f"This {type(model).__name__} is not the model that the EMA was made for. Leave "
                "the argument out; to fill another module, use copy_to()."
            )

    def _scan_to(self, action: str) -> Scan:
        """Scan the model for an action that needs its training weights in place."""
        swap.refuse_if_applied(self._shadow.parts, action)
        return self._shadow.scan()

    # Readers

    def _values(self, scan: Scan) -> dict[str, Tensor]:
        """Every tensor of the averaged model, under its first name."""
        values = swap.unswapped(scan, self)
        if not self._clock.follows_live:
            applied = swap.applied_by(scan) is self
            for entry in self._shadow.tracked(scan):
                if not (applied and entry.is_buffer):
                    values[entry.name] = self._shadow.tensors[entry.name]
        return values

    def _swap_in(self) -> swap.Swap:
        scan = self._shadow.scan()
        return swap.Swap(self, scan, self._values(scan), self._shadow.tensors, self._shadow.device)

    @contextmanager
    def apply_to_model(self, model: Model | None = None) -> Iterator[nn.Module]:
        """Put the average into the model; on exit, restore its weights and buffers bit for bit.

        It does not communicate, but a sharded forward pass does, so enter it on every rank.
        """
        self._require_own(model)
        applied = self._swap_in()
        try:
            yield model if isinstance(model, nn.Module) else self._model
        finally:
            if applied.is_open:
                applied.restore()

    def apply_shadow(self) -> None:
        """Enter `apply_to_model()` until `restore()`. A second call does nothing."""
        if not (self._applied and self._applied.is_open):
            self._applied = self._swap_in()

    def restore(self) -> None:
        """Undo `apply_shadow()`. With nothing applied it does nothing."""
        if self._applied and self._applied.is_open:
            self._applied.require_innermost()
            self._applied.restore()
        self._applied = None

    def weights(self) -> dict[str, Tensor]:
        """The average of each tracked tensor, under all its names. Collective in mode "full".

        In mode "local_shard" these are the shadow's own tensors, and later updates change them.
        """
        return self._hand_out(self._begin_reading(self._shadow.scan))

    def _begin_reading(self, scan: Callable[[], Scan]) -> Scan:
        return collective.together(scan, "read the average") if self._mode == "full" else scan()

    def _hand_out(self, scan: Scan) -> dict[str, Tensor]:
        shards = self._shards(scan)
        if self._mode == "local_shard":
            return shards
        whole = {}
        for entry in self._shadow.tracked(scan):
            tensor = sharding.gather(shards[entry.name]).to("cpu", copy=True)
            whole.update(dict.fromkeys(entry.names, tensor))
        return whole

    def _shards(self, scan: Scan) -> dict[str, Tensor]:
        shards = dict(self._shadow.tensors)
        if not self._clock.follows_live:
            return shards
        values = swap.unswapped(scan, None)
        for entry in self._shadow.tracked(scan):
            held = sharding.local(shards[entry.name])
            live = sharding.local(values[entry.name]).detach()
            if self._clock.waiting:
                held.copy_(live)
            elif not torch.equal(held, live := live.to(held)):
                # The first update starts from the copy made at construction. Reading must not
                # change that, or an evaluation would change the run.
                fresh = sharding.clone(values[entry.name], held.dtype, held.device)
                shards.update(dict.fromkeys(entry.names, fresh))
        return shards

    def copy_to(self, module: nn.Module) -> None:
        """Write the averaged model into `module`. Collective unless that is sharded alike."""
        scan = self._shadow.scan()
        mirror.copy_into(module, scan, self._values(scan))

    def export(
        self,
        path: arguments.StrPath,
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        tracked_only: bool = False,
    ) -> Path:
        """Collective. Write the averaged model as whole tensors, from rank 0, whole or not at all.

        `path` is a `.safetensors`, `.pt`, `.pth` or `.bin` file, or else a folder for
        `from_pretrained`. `dtype` casts floating-point tensors. `tracked_only` leaves out what is
        not averaged.
        """
        scan = collective.together(self._shadow.scan, "export the average")
        tracked = self._shadow.tracked(scan)
        return export(scan, self._values(scan), tracked, path, dtype, max_shard_size, tracked_only)

    # State

    def state_dict(self) -> dict[str, Any]:
        """The average and its counters. Collective in mode "full"."""
        scan = self._begin_reading(lambda: self._scan_to("take the EMA's state_dict()"))
        return stored.pack(self._hand_out(scan), self._clock, self._shadow, scan)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict()` gave, in either mode. Settings stay those of the code."""
        self._load_state(state, lenient=False)

    def _load_state(self, state: Mapping[str, Any], lenient: bool) -> None:
        """`lenient` allows for layers that were frozen or unfrozen since the state was saved."""
        scan = self._scan_to("load an average")
        meta, given = stored.meta_of(state), state["shadow"]
        wanted = self._shadow.selection.allows if lenient else self._shadow.selection.picks
        tracked = set() if lenient else self._shadow.tensors.keys()
        entries = [
            entry
            for entry in scan.entries
            if entry.name in tracked
            or (entry.name in given and (entry.name in self._shadow.tensors or wanted(entry)))
        ]
        names = {name for entry in entries for name in entry.names}
        # DCP drops what it was not asked for, so only the meta knows all the saved names.
        saved = {*given, *(name for item in meta["tensors"] for name in item["names"])}
        extra = saved & scan.by_name.keys() if self._shadow.is_pipeline else saved
        stored.refuse_names(names - given.keys(), extra - names)
        stored.check_ties(meta, scan)
        counts = [arguments.integer(key, state[key]) for key in ("step", "num_updates")]
        shards = self._cut(scan, {entry.name: given[entry.name] for entry in entries})
        stored.warn_of_settings(meta, self._clock, self._shadow)
        self._store(scan, shards)
        self._resume(meta, *counts)

    def load_weights(self, weights: Mapping[str, Any] | Sequence[Tensor], *, step: int) -> None:
        """Continue from an average kept elsewhere, which has seen `step` optimizer steps.

        `weights` maps names to tensors, lists them in the order of `parameters()`, or is the
        `state_dict()` of swa_utils, timm, ema-pytorch, diffusers or torch_ema.
        """
        step = arguments.integer("step", step)
        if step < self._clock.start_step:
            raise ValueError(
                f"step={step} is before start_step={self._clock.start_step}, where the loaded "
                "average would be replaced by the live weights. Lower start_step."
            )
        scan = self._scan_to("load an average")
        entries = [
            entry
            for entry in scan.entries
            if entry.name in self._shadow.tensors or self._shadow.selection.picks(entry)
        ]
        shards = self._cut(scan, foreign.match(weights, scan, entries, self._shadow.is_pipeline))
        self._store(scan, shards)
        self._clock.set(step, 0, (step - self._clock.start_step) // self._clock.update_every)
        self._refresh_target()

    def _cut(self, scan: Scan, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """This rank's part of each given tensor. All refusals come before anything is stored."""
        if self._target:
            self._target.check()
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor) or tensor.is_meta:
                raise EMAError(f"The given {name} is not a tensor with values. Load it first.")
        return {
            name: sharding.shard_of(name, tensor, scan.by_name[name].tensor)
            for name, tensor in given.items()
        }

    def _store(self, scan: Scan, shards: Mapping[str, Tensor]) -> None:
        """Take these shards as the average. What they leave out starts from the live weights."""
        self._shadow.copy_live(scan, self._shadow.tensors.keys() - shards.keys())
        for name, shard in shards.items():
            if name not in self._shadow.tensors:
                self._shadow.add(scan.by_name[name], self._shadow.new_tensor(scan.by_name[name]))
            sharding.local(self._shadow.tensors[name]).copy_(shard)

    def _resume(self, meta: Mapping[str, Any], step: int, num_updates: int) -> None:
        self._clock.set(step, meta["reset_step"], num_updates, meta["last_decay"])
        self._refresh_target()
