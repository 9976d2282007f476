"""`WaitingWeights`: the live weights on the host, while a trained model holds the average.

This is not a swap. The core treats the model as an ordinary model, so the user may load, merge,
cast or move it. Its tensors are therefore looked up by name for each use, and the waiting weights
may turn out not to fit them any more. See [Note: when training ends].
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from .._base.messages import listing
from .._core.hooks.optimizers import unwrap_optimizer
from .._core.model import adapters, swap
from .._core.model.optimizer_modes import HeldModeSwitches
from .._core.model.scan import Entry, Scan
from .._core.torch import comparing, dtensor, layouts, overwriting
from ..errors import EMAError


def host_copies(entries: Sequence[Entry]) -> dict[str, Tensor]:
    """Return a host copy of this rank's shard of each entry, under all of its tied names."""
    copies: dict[str, Tensor] = {}
    for entry in entries:
        on_host = dtensor.clone(entry.tensor, device="cpu")
        for name in entry.names:
            copies[name] = on_host
    return copies


def write_into(scan: Scan, values: Mapping[str, Tensor]) -> None:
    """Overwrite the model's tensors with this rank's shards of `values`, which are by name."""
    misfit_names = _names_that_do_not_fit(scan, values)
    if misfit_names:
        raise EMAError(f"{listing(misfit_names, 3)} no longer fit the model.")
    by_entry = {scan.by_name[name]: value for name, value in values.items()}
    with scan.rewriting(entry.tensor for entry in by_entry):
        _write_all(by_entry)


def _names_that_do_not_fit(scan: Scan, values: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in values.items() if not _fits(scan.by_name.get(name), value)]


def _fits(entry: Entry | None, value: Tensor) -> bool:
    """Return whether `entry` has a tensor that is not quantized and has the layout of `value`."""
    if entry is None:
        return False
    tensor = entry.tensor_or_none
    if tensor is None or dtensor.is_quantized(tensor):
        return False
    return layouts.layout(tensor) == layouts.layout(value)


def _write_all(values: Mapping[Entry, Tensor]) -> None:
    """Copy each value's shard into its entry's shard. Call this inside `Scan.rewriting`."""
    overwriting.overwrite_all(
        (dtensor.local(entry.tensor), dtensor.local(value)) for entry, value in values.items()
    )


def _without_rounding(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo the rounding of values that have passed through a model of another dtype.

    Args:
        now: The values after they were written into the model and copied out again.
        before: The values before that.

    Returns:
        `now`, with the value from `before` wherever the two differ only by a cast.
    """
    exact = dict(now)
    for name, value in now.items():
        original = before[name]
        was_cast = value.dtype != original.dtype
        if was_cast and comparing.has_values(dtensor.local(value), dtensor.local(original)):
            exact[name] = original
    return exact


class WaitingWeights:
    """A trained model's live weights, kept on the host while the model holds the final weights.

    Making this object moves the live weights to the host, and writes `final` into the model.

    Args:
        parts: The model, as `Average.model_parts` gives it.
        final: The values that the model is to hold, by name.
        optimizers: The optimizers that trained the live weights, with their proxies. The `eval()`
            and `train()` of a schedule-free optimizer move whatever weights the model holds. So
            those calls are held back until the live weights are in the model again.
    """

    def __init__(
        self, parts: Sequence[nn.Module], final: Mapping[str, Tensor], optimizers: Sequence[object]
    ) -> None:
        self._parts = parts
        self.optimizers = optimizers
        # The set of weights that is not in the model, and whether that set is the live weights.
        self._on_host = final
        self._host_has_live = False
        self._held_switches = HeldModeSwitches(())
        self._exchange()
        self._fingerprints: dict[str, int] = {}  # set by `remember_model`
        # The user's own loop may go on training with a schedule-free optimizer, which then needs
        # its `train()` and `eval()` again. So its next step releases the calls that were held back.
        self._step_hooks = []
        for optimizer in self._held_switches.optimizers:
            is_proxy = unwrap_optimizer(optimizer) is not optimizer
            if not is_proxy:
                self._step_hooks.append(optimizer.register_step_pre_hook(self._release_switches))

    def _release_switches(self, *_: object) -> None:
        self._held_switches.release()

    def obstacle(self) -> str | None:
        """Return the reason why the live weights cannot go into the model now, or None."""
        return self._obstacle_in(Scan(self._parts))

    def _obstacle_in(self, scan: Scan) -> str | None:
        if swap.open_swaps_on(scan.modules):
            return "an average is applied to the model. Leave apply_to_model(), or call restore()."
        return self._describe_misfit(scan)

    def _describe_misfit(self, scan: Scan) -> str | None:
        """Return what was done to the model if the values on the host no longer fit, else None."""
        misfit_names = _names_that_do_not_fit(scan, self._on_host)
        if misfit_names:
            return (
                f"{listing(misfit_names, 3)} were removed, merged, resized or resharded after "
                "training. Make such changes on a copy of the model, or take the live weights from "
                "a checkpoint."
            )
        owner_ids: set[int] = set()
        for name in self._on_host:
            owner_ids.update(id(module) for module in scan.by_name[name].owners)
        if adapters.merged_layers_around(scan.modules, owner_ids):
            return (
                "a peft adapter is merged into the base weights, which would not change with it. "
                "Call unmerge_adapter() first."
            )
        return None

    def _parameter_fingerprints(self, scan: Scan) -> dict[str, int]:
        """Return a hash of this rank's shard of each model parameter that has a waiting value."""
        entries = {scan.by_name[name] for name in self._on_host}
        fingerprints: dict[str, int] = {}
        for entry in entries:
            if entry.is_buffer:
                continue
            fingerprint = comparing.value_fingerprint(dtensor.local(entry.tensor))
            for name in entry.names:
                fingerprints[name] = fingerprint
        return fingerprints

    def remember_model(self) -> None:
        """Hash the model's parameters, so that `model_has_changed` can compare them later.

        This takes seconds, so it is not a part of `__init__`. A Ctrl-C in there would lose this
        object, and with it the live weights.
        """
        self._fingerprints = self._parameter_fingerprints(Scan(self._parts))

    def model_has_changed(self) -> bool:
        """Return whether this rank's shard of a parameter differs from what was written into it."""
        scan = Scan(self._parts)
        if self._describe_misfit(scan):
            return True
        current = self._parameter_fingerprints(scan)
        return any(current.get(name) != old for name, old in self._fingerprints.items())

    def _exchange(self) -> None:
        """Exchange the model's values with the values on the host, for all tensors or for none."""
        scan = Scan(self._parts)
        obstacle = self._obstacle_in(scan)
        if obstacle:
            incoming_set = "live weights" if self._host_has_live else "average"
            raise EMAError(f"Cannot put the {incoming_set} into the model: {obstacle}")
        incoming = {scan.by_name[name]: value for name, value in self._on_host.items()}
        with scan.rewriting(entry.tensor for entry in incoming):
            outgoing = host_copies(list(incoming))
            try:
                _write_all(incoming)
            except BaseException:
                # Write the old values back, so that not even Ctrl-C leaves a mix of the two sets.
                _write_all({entry: outgoing[entry.name] for entry in incoming})
                raise
            # The flag describes the values, so the two change together.
            self._on_host, self._host_has_live = outgoing, not self._host_has_live
        if self._host_has_live:
            self._held_switches = HeldModeSwitches(self.optimizers)
        else:
            self._held_switches.release()

    @contextmanager
    def model_holding(self, live: bool) -> Iterator[None]:
        """Let the model hold one set inside the block: the live weights, or the final weights."""
        model_has_live = not self._host_has_live
        if model_has_live == live:
            yield
            return
        before = self._on_host
        self._exchange()
        try:
            yield
        finally:
            self._exchange()
            self._on_host = _without_rounding(self._on_host, before)

    def put_back(self) -> Mapping[str, Tensor]:
        """Write the live weights into the model to stay. Return the values that they replace."""
        self._exchange()
        self.give_up()
        return self._on_host

    def give_up(self) -> None:
        """Release the optimizers, and leave the model as it stands.

        Calls of `eval()` and `train()` that are still held back are never made.
        """
        self._held_switches.discard()
        for hook in self._step_hooks:
            hook.remove()
