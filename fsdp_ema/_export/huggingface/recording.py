"""Recording what a library does to a state dict when it saves. See [Note: conversions]."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..source import Spec
from . import torch_internals
from .conversion import (
    CONSTANT_TYPES,
    OPERATIONS,
    Recipe,
    Step,
    operation_name,
    unsupported_operation,
)


class _Recorder:
    """Turns the operations that torch reports into the steps of a recipe.

    `placeholders` has the objects that the library's code gets in place of the sources, by key.
    """

    def __init__(self, placeholders: Mapping[str, object]) -> None:
        self.steps: list[Step] = []
        # Both dicts go by the id of a value. Python reuses the id of a freed object, so every
        # recorded value is kept alive until the end.
        self._source_keys = {id(value): key for key, value in placeholders.items()}
        self._step_numbers: dict[int, int] = {}
        self._kept_alive: list[object] = []

    def _add_step(self, value: object, step: Step) -> None:
        self._step_numbers[id(value)] = len(self.steps)
        self.steps.append(step)
        self._kept_alive.append(value)

    def step_of(self, value: Tensor) -> int:
        """Return the number of the step for `value`. A source or constant gets one at first use."""
        if id(value) not in self._step_numbers:
            if id(value) in self._source_keys:
                self._add_step(value, self._source_keys[id(value)])
            else:
                # A small constant, such as an order of rows. Its values go into the recipe.
                kwargs = {"dtype": self._encode(value.dtype)}
                self._add_step(value, ["tensor", [value.tolist()], kwargs, None])
        return self._step_numbers[id(value)]

    def _encode(self, argument: object) -> object:
        """Return an operation's argument in the JSON form that a recipe has."""
        if isinstance(argument, Tensor):
            return {"step": self.step_of(argument)}
        if isinstance(argument, list | tuple):
            return list(map(self._encode, argument))
        if isinstance(argument, CONSTANT_TYPES):
            return {"torch": str(argument).removeprefix("torch.")}
        if isinstance(argument, torch.device):
            return None  # a replay chooses its own device
        return argument

    def add_operation(
        self, operation: object, args: object, kwargs: Mapping[str, object], result: object
    ) -> None:
        """Add a step for each tensor that an operation has returned. Raise if it is not allowed."""
        if isinstance(result, list | tuple):
            has_many_results = True
            tensors = [value for value in result if isinstance(value, Tensor)]
        else:
            has_many_results = False
            tensors = [result] if isinstance(result, Tensor) else []
        if not any(tensor.is_meta for tensor in tensors):
            # Whatever is made from a source is a meta tensor, so this result is not. If a later
            # operation uses it, `step_of` records it as a constant.
            return

        name = operation_name(operation)
        if name not in OPERATIONS:
            raise unsupported_operation(operation)
        encoded_args = self._encode(args)
        encoded_kwargs = {key: self._encode(value) for key, value in kwargs.items()}
        for index, tensor in enumerate(tensors):
            result_index = index if has_many_results else None
            self._add_step(tensor, [name, encoded_args, encoded_kwargs, result_index])


def record(
    convert: Callable[[dict[str, object]], Mapping[str, Tensor]], specs: Mapping[str, Spec]
) -> Recipe:
    """Return the recipe of what `convert` does to a state dict with these `specs`."""
    placeholders: dict[str, object] = {}
    for key, (_, shape, dtype) in specs.items():
        if dtype is None:
            placeholders[key] = object()
        else:
            placeholders[key] = torch.empty(shape, dtype=dtype, device="meta")

    recorder = _Recorder(placeholders)
    with torch_internals.watching_operations(recorder.add_operation):
        converted = convert(dict(placeholders))
    keys = {key: recorder.step_of(value) for key, value in converted.items()}
    return {"keys": keys, "steps": recorder.steps}
