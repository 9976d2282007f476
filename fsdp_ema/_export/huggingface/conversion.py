"""How a library turns a model's tensors into those of its files, as data.

transformers splits and renames tensors when it saves, and peft picks and renames them. Their code
is run once on tensors without values, and each operation is noted. The notes are JSON, so a
checkpoint can keep them, and they are replayed on one gathered tensor at a time.

    {"steps": [a source key, or [operation, args, kwargs, index of the result]],
     "keys": {key: its step}}
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._storage import limits
from ...errors import EMAError
from ..source import Spec

aten = torch.ops.aten
# All that is ever replayed, since the notes may come from an untrusted checkpoint.
OPERATIONS = {
    str(operation).removeprefix("aten."): operation
    for operation in (
        *(aten._unsafe_view.default, aten.view.default, aten.view.dtype),  # noqa: SLF001
        *(aten.alias.default, aten.detach.default, aten.lift_fresh.default),
        *(aten.clone.default, aten._to_copy.default),  # noqa: SLF001
        *(aten.expand.default, aten.repeat.default, aten.flip.default),
        *(aten.permute.default, aten.t.default, aten.transpose.int),
        *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
        *(aten.cat.default, aten.stack.default, aten.unbind.int),
        *(aten.split.Tensor, aten.split_with_sizes.default, aten.select.int, aten.slice.Tensor),
        *(aten.index.Tensor, aten.index_select.default),
        *(aten.arange.default, aten.arange.start, aten.arange.start_step),
        *(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.neg.default),
        *(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode),
    )
}
# No step may make more than so many times the values of its sources.
_GROWTH = 4
CONSTANT_TYPES = torch.dtype, torch.memory_format, torch.layout

Step = str | list[Any]
# A source tensor under its key, and the result of a call under the number of its first step.
Known = dict[str | int, Any]


def unsupported_operation(operation: object) -> EMAError:
    return EMAError(
        f"The model's library converts its weights with {operation}, which an export cannot do "
        "piece by piece. Export to a .safetensors file, load that into an unsharded model, and "
        "call its save_pretrained()."
    )


def renaming(sources: Mapping[str, str]) -> dict[str, Any]:
    """The notes that write each key from its source key, unchanged."""
    return {"steps": list(sources.values()), "keys": {key: n for n, key in enumerate(sources)}}


def _steps_in(arguments: object) -> Iterator[int]:
    """The numbers of the steps whose results are among these encoded arguments."""
    if isinstance(arguments, list):
        for each in arguments:
            yield from _steps_in(each)
    elif isinstance(arguments, dict) and "step" in arguments:
        yield arguments["step"]


class Conversion:
    """Replays notes. With none, each key is written as it is."""

    def __init__(self, notes: Mapping[str, Any] | None, given: Mapping[str, Spec]) -> None:
        notes = notes or renaming({key: key for key in given})
        self._steps: list[Step] = notes["steps"]
        self._given = given
        self._needs: list[tuple[str, ...]] = []  # the source keys behind each step
        for step in self._steps:
            self._needs.append(self._needed_by(step))
        self._keys: dict[str, int] = {}
        for key, number in notes["keys"].items():
            # What is made from a tensor that is left out, as by tracked_only, is left out too.
            if all(source in given for source in self._needs[number]):
                self._keys[key] = number
        without_values: Known = {}
        self.specs = {key: self._spec(key, without_values) for key in self._keys}

    def _needed_by(self, step: Step) -> tuple[str, ...]:
        if isinstance(step, str):
            return (step,)
        _, args, kwargs, _ = step
        sources: list[str] = []
        for number in _steps_in([args, list(kwargs.values())]):
            sources += self._needs[number]
        return tuple(dict.fromkeys(sources))

    def _spec(self, key: str, shapes: Known) -> Spec:
        if source := self.unchanged_from(key):
            return self._given[source]
        for name in self.sources(key):
            if name not in shapes:
                _, shape, dtype = self._given[name]
                shapes[name] = torch.empty(shape, dtype=dtype, device="meta")
        result = self.compute(key, shapes, "meta")
        return Spec(key, tuple(result.shape), result.dtype)

    def unchanged_from(self, key: str) -> str | None:
        """The source key, if `key` is at most a new name for it."""
        step = self._steps[self._keys[key]]
        return step if isinstance(step, str) else None

    def sources(self, key: str) -> tuple[str, ...]:
        return self._needs[self._keys[key]]

    def grouped_by_sources(self, keys: Sequence[str]) -> list[str]:
        """`keys` in their order, but with those together that are made from the same tensors."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for key in keys:
            groups.setdefault(self.sources(key), []).append(key)
        return [key for group in groups.values() for key in group]

    def reading_plan(self, keys: Iterable[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each key with the sources to read for it: none if those of the key before still serve."""
        at_hand: tuple[str, ...] = ()
        for key in keys:
            sources = self.sources(key)
            if self.unchanged_from(key):
                at_hand = ()
                yield key, sources
            else:
                yield key, () if sources == at_hand else sources
                at_hand = sources

    def compute(self, key: str, known: Known, device: str = "cpu") -> Tensor:
        """`known` has the whole `sources`, and keeps the steps that other keys may share."""
        source_values = sum(math.prod(self._given[name].shape) for name in self.sources(key))
        most_values = max(_GROWTH * source_values, limits.SMALL_TENSOR)

        def decode(value: object) -> Any:
            if isinstance(value, list):
                return list(map(decode, value))
            if not isinstance(value, dict):
                return value
            if "step" in value:
                return run(value["step"])
            constant = vars(torch).get(value["torch"])
            if not isinstance(constant, CONSTANT_TYPES):
                raise unsupported_operation(value["torch"])
            return constant

        def call(name: str, args: Any, kwargs: Any) -> Any:
            options = {key: decode(value) for key, value in kwargs.items() if key != "device"}
            if name == "tensor":
                return torch.tensor(args[0], dtype=options["dtype"], device=device)
            if name not in OPERATIONS:
                raise unsupported_operation(name)
            if name.startswith("arange."):
                options["device"] = device
            result = OPERATIONS[name](*decode(args), **options)
            # The first run is on tensors without values, where any size is free.
            if isinstance(result, Tensor) and result.numel() > most_values:
                raise unsupported_operation(f"{name}, to {result.numel():,} values")
            return result

        def run(number: int) -> Any:
            step = self._steps[number]
            if isinstance(step, str):
                return known[step]
            name, args, kwargs, index = step
            # The results of one call are steps in a row, and the first stands for the call.
            first = number - (index or 0)
            if first not in known:
                known[first] = call(name, args, kwargs)
            return known[first] if index is None else known[first][index]

        result = run(self._keys[key])
        known.pop(self._keys[key], None)  # it is written now, and would only take up room
        return result
