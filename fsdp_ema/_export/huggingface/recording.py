"""Recording what a library does to a state dict when it saves, as the notes of a conversion."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..source import Spec
from . import torch_internals
from .conversion import CONSTANT_TYPES, OPERATIONS, Step, unsupported_operation


class _Recorder:
    """Turns the operations that torch reports into steps."""

    def __init__(self, stand_ins: Mapping[str, object]) -> None:
        self.steps: list[Step] = []
        # Both go by the identity of a value, so every value is kept alive until the end.
        self._source_keys = {id(value): key for key, value in stand_ins.items()}
        self._numbers: dict[int, int] = {}
        self._alive: list[object] = []

    def _add(self, value: object, step: Step) -> None:
        self._numbers[id(value)] = len(self.steps)
        self.steps.append(step)
        self._alive.append(value)

    def step_of(self, value: Tensor) -> int:
        if id(value) not in self._numbers:
            if id(value) in self._source_keys:
                self._add(value, self._source_keys[id(value)])
            else:  # a small constant, such as an order of rows
                options = {"dtype": self._encode(value.dtype)}
                self._add(value, ["tensor", [value.tolist()], options, None])
        return self._numbers[id(value)]

    def _encode(self, value: object) -> object:
        if isinstance(value, Tensor):
            return {"step": self.step_of(value)}
        if isinstance(value, list | tuple):
            return list(map(self._encode, value))
        if isinstance(value, CONSTANT_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return None  # the replay has its own
        return value

    def note(
        self, operation: object, args: object, kwargs: Mapping[str, object], result: Any
    ) -> None:
        has_many_results = isinstance(result, list | tuple)
        results = result if has_many_results else [result]
        results = [each for each in results if isinstance(each, Tensor)]
        if not any(each.is_meta for each in results):
            return  # it has nothing to do with the weights
        name = str(operation).removeprefix("aten.")
        if name not in OPERATIONS:
            raise unsupported_operation(operation)
        arguments = self._encode(args)
        options = {key: self._encode(value) for key, value in kwargs.items()}
        for index, each in enumerate(results):
            self._add(each, [name, arguments, options, index if has_many_results else None])


def record(
    convert: Callable[[dict[str, Any]], Mapping[str, Tensor]], specs: Mapping[str, Spec]
) -> dict[str, Any]:
    """The notes on what `convert` does to a state dict with these `specs`."""
    stand_ins: dict[str, object] = {}
    for key, (_, shape, dtype) in specs.items():
        stand_ins[key] = torch.empty(shape, dtype=dtype, device="meta") if dtype else object()
    recorder = _Recorder(stand_ins)
    with torch_internals.watching_operations(recorder.note):
        converted = convert(dict(stand_ins))
    keys = {key: recorder.step_of(value) for key, value in converted.items()}
    return {"keys": keys, "steps": recorder.steps}
