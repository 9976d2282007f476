"""The one set of rules by which a saved average is matched with a model.

`checkpoint.load`, `load_state_dict`, `load_weights` and the trainers all plan their loads here.
"""

from collections.abc import Collection, Mapping

from torch import Tensor

from .._base import sharding, tensors
from .._model.filters import is_spectral_vector
from .._model.scan import Scan
from ..errors import EMAError, listing, warn
from .shadow import Shadow
from .stored_form import Meta


def refuse_unused(names: Collection[str]) -> None:
    if names:
        raise EMAError(
            f"The saved average has {listing(sorted(names))}, which this EMA does not track. Use "
            "the model and filters of the saved run."
        )


class Match:
    """Where each saved tensor goes. Making one changes nothing.

    - A tensor is found under any of its tied names.
    - One that is frozen now is taken on, unless the filters leave it out.
    - One that is tracked but was not saved is refused, or with `reset_missing` starts as a copy.
      A normalization statistic that is tracked by default always starts so.
    - Saved names that are not in `used` would be lost. The caller refuses them, since only it
      knows what the other pipeline stages use.
    """

    def __init__(
        self, shadow: Shadow, scan: Scan, saved: Collection[str], reset_missing: bool
    ) -> None:
        self._shadow = shadow
        self.used: set[str] = set()
        found = {}
        for entry in scan.entries:
            names = [name for name in entry.names if name in saved]
            if is_spectral_vector(entry):
                self.used.update(names)  # release 0.1 may have averaged it
            if names and (entry.name in shadow.tensors or shadow.selection.allows(entry)):
                found[names[0]] = entry
                self.used.update(entry.names)
        self._lacking = shadow.tensors.keys() - self.used
        refused = [
            name
            for name in sorted(self._lacking)
            if not shadow.selection.is_default_statistic(scan.by_name[name])
        ]
        if refused and not reset_missing:
            raise EMAError(
                f"The saved average lacks {listing(refused)}, which this EMA tracks. "
                'If they were unfrozen or added since, checkpoint.load(..., missing_ema="reset") '
                "starts them from the loaded weights. Otherwise this is another model's average."
            )
        self._fresh = [entry for entry in found.values() if entry.name not in shadow.tensors]
        self._made = shadow.new_tensors(self._fresh)
        held = shadow.tensors | {e.name: t for e, t in zip(self._fresh, self._made, strict=True)}
        self.into: dict[str, Tensor] = {name: held[entry.name] for name, entry in found.items()}

    def finish(self) -> None:
        """Call this once the tensors of `into` are filled, and the model is loaded."""
        self._shadow.add(self._fresh, self._made)
        if self._lacking:
            self._shadow.copy_live(self._shadow.rescan(), self._lacking)


def check_ties(meta: Meta, scan: Scan) -> None:
    """Refuse or warn of tensors that are tied in only one of the saved average and the model."""
    saved = meta.by_name()
    for entry in scan.entries:
        saved_as = {saved[name].names[0] for name in entry.names if name in saved}
        if len(saved_as) <= 1:
            continue
        problem = f"{listing(entry.names)} are one tensor in the model, but have separate averages"
        if len(set(map(id, entry.tensors))) == 1:
            raise EMAError(f"{problem}, so one would be lost. Untie them, as in the saved run.")
        # Parameters that only share their memory may have been saved one by one, with equal values.
        warn(f"{problem}. All go on from that of the first.")
    for tensor in meta.tensors:
        entries = {scan.by_name[name] for name in tensor.names if name in scan.by_name}
        if len(entries) > 1:
            warn(
                f"{listing(tensor.names)} had one saved average, but are separate tensors in the "
                "model. Each goes on from a copy of it."
            )


def warn_if_not_finite(weights: Mapping[str, Tensor], scan: Scan) -> None:
    diverged = []
    for name, tensor in weights.items():
        flaw = tensors.flaw(sharding.local(tensor))
        if tensors.shows_divergence(flaw, scan.by_name[name].is_buffer):
            diverged.append(name)
    if diverged:
        warn(
            f"The loaded average of {listing(diverged)} is not finite, and no update can "
            "repair it. Load an earlier one, or call reset()."
        )
