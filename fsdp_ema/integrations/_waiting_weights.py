"""`WaitingWeights`: the live weights on the host, while a trained model holds the average.

This is no swap. The core takes the model for an ordinary one, so the user may load, merge, cast or
move it. Tensors are therefore looked up by name each time, and may turn out not to fit any more.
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
    """Return a host copy of this rank's shard of each tensor, under all its tied names."""
    copies: dict[str, Tensor] = {}
    for entry in entries:
        copies.update(dict.fromkeys(entry.names, dtensor.clone(entry.tensor, device="cpu")))
    return copies


def write_into(scan: Scan, values: Mapping[str, Tensor]) -> None:
    """Overwrite the model's tensors of these names with this rank's shards of `values`."""
    if misfits := _misfits(scan, values):
        raise EMAError(f"{listing(misfits, 3)} no longer fit the model.")
    by_entry = {scan.by_name[name]: value for name, value in values.items()}
    with scan.rewriting(entry.tensor for entry in by_entry):
        _write_all(by_entry)


def _misfits(scan: Scan, values: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in values.items() if not _fits(scan.by_name.get(name), value)]


def _fits(entry: Entry | None, values: Tensor) -> bool:
    tensor = entry.present if entry else None
    if tensor is None or dtensor.is_quantized(tensor):
        return False
    return layouts.layout(tensor) == layouts.layout(values)


def _write_all(values: Mapping[Entry, Tensor]) -> None:
    overwriting.overwrite_all(
        (dtensor.local(entry.tensor), dtensor.local(value)) for entry, value in values.items()
    )


def _without_rounding(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `now`, with the value from `before` wherever a cast model has only rounded that."""
    exact = dict(now)
    for name, value in now.items():
        was_cast = value.dtype != before[name].dtype
        if was_cast and comparing.has_values(dtensor.local(value), dtensor.local(before[name])):
            exact[name] = before[name]
    return exact


class WaitingWeights:
    """A trained model's live weights, on the host. Making one writes `final` into the model.

    Args:
        parts: The model.
        final: The values that the model is to hold, by name.
        optimizers: Those that trained the live weights. The `eval()` of a schedule-free one would
            move whatever the model holds, so such calls wait along with the live weights.
    """

    def __init__(
        self, parts: Sequence[nn.Module], final: Mapping[str, Tensor], optimizers: Sequence[object]
    ) -> None:
        self._parts, self.optimizers = parts, optimizers
        self._on_host = final
        self._host_has_live = False  # and not the final weights
        self._held_switches = HeldModeSwitches(())
        self._exchange()
        self._fingerprints: dict[str, int] = {}
        # A loop of the user's own may go on with such an optimizer, and then needs its modes.
        self._step_hooks = [
            optimizer.register_step_pre_hook(self._release_switches)
            for optimizer in self._held_switches.optimizers
            if unwrap_optimizer(optimizer) is optimizer
        ]

    def _release_switches(self, *_: object) -> None:
        self._held_switches.release()

    def obstacle(self) -> str | None:
        """Say why the live weights cannot go into the model now, or return None if they can."""
        return self._obstacle_in(Scan(self._parts))

    def _obstacle_in(self, scan: Scan) -> str | None:
        if swap.over(scan.modules):
            return "an average is applied to the model. Leave apply_to_model(), or call restore()."
        return self._misfit(scan)

    def _misfit(self, scan: Scan) -> str | None:
        """Say what was done to the model, if the values on the host no longer belong in it."""
        if misfits := _misfits(scan, self._on_host):
            return (
                f"{listing(misfits, 3)} were removed, merged, resized or resharded after training. "
                "Make such changes on a copy of the model, or take the live weights from a "
                "checkpoint."
            )
        owner_ids = {id(owner) for name in self._on_host for owner in scan.by_name[name].owners}
        if adapters.merged_layers_around(scan.modules, owner_ids):
            return (
                "a peft adapter is merged into the base weights, which would not change with it. "
                "Call unmerge_adapter() first."
            )
        return None

    def _parameter_fingerprints(self, scan: Scan) -> dict[str, int]:
        entries = {scan.by_name[name] for name in self._on_host}
        fingerprints: dict[str, int] = {}
        for entry in entries:
            if not entry.is_buffer:
                fingerprint = comparing.value_fingerprint(dtensor.local(entry.tensor))
                fingerprints.update(dict.fromkeys(entry.names, fingerprint))
        return fingerprints

    def remember_model(self) -> None:
        """Hash the model's parameters, for `model_has_changed`.

        This takes seconds. If it were a part of `__init__`, a Ctrl-C would lose the live weights.
        """
        self._fingerprints = self._parameter_fingerprints(Scan(self._parts))

    def model_has_changed(self) -> bool:
        """Tell whether this rank's shard of any parameter is no longer what was written into it."""
        scan = Scan(self._parts)
        if self._misfit(scan):
            return True
        return not self._fingerprints.items() <= self._parameter_fingerprints(scan).items()

    def _exchange(self) -> None:
        """Exchange the model's values with those on the host, for all tensors or for none."""
        scan = Scan(self._parts)
        if obstacle := self._obstacle_in(scan):
            coming = "live weights" if self._host_has_live else "average"
            raise EMAError(f"Cannot put the {coming} into the model: {obstacle}")
        incoming = {scan.by_name[name]: values for name, values in self._on_host.items()}
        with scan.rewriting(entry.tensor for entry in incoming):
            outgoing = host_copies(list(incoming))
            try:
                _write_all(incoming)
            except BaseException:  # such as Ctrl-C, which must not leave a mix of the two
                _write_all({entry: outgoing[entry.name] for entry in incoming})
                raise
            self._on_host, self._host_has_live = outgoing, not self._host_has_live
        if self._host_has_live:
            self._held_switches = HeldModeSwitches(self.optimizers)
        else:
            self._held_switches.release()

    @contextmanager
    def model_holding(self, live: bool) -> Iterator[None]:
        """Let the model hold the live weights inside the block, or else the final ones."""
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
        """Write the live weights into the model for good. Return the values that they replace."""
        self._exchange()
        self.give_up()
        return self._on_host

    def give_up(self) -> None:
        """Leave the model as it stands for good."""
        self._held_switches.discard()
        for hook in self._step_hooks:
            hook.remove()
