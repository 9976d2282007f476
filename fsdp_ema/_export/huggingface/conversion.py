"""Replaying how a library turns a model's tensors into the tensors of its files.

[Note: conversions]
transformers splits and renames tensors when it saves, and peft picks and renames them. We call that
a *conversion*. A *source* is a tensor of the model's state dict that goes into a conversion.

An export does not have the whole model in memory to give to the library's code. So `recording.py`
runs that code once on meta tensors, which have no values, and records each tensor operation. The
record is a *recipe*. A recipe is JSON, so a checkpoint can keep it:

    {"steps": [step, ...], "keys": {key in the files: the number of the step that makes it}}

A *step* stands for one tensor, and its number is its index in the list. A step is either the key of
a source, or `[operation, args, kwargs, result index]`.
- The operation is a name in `OPERATIONS`, or "tensor" for a constant whose values are in `args`.
- As an argument, `{"step": 3}` is the tensor of step 3, and `{"torch": "int64"}` is `torch.int64`.
- The result index is None if the operation returns one tensor. An operation that returns several,
  such as a split, has one step for each. Those steps are in a row, with the indices 0, 1, ...

`Conversion` replays a recipe for one key at a time, which needs only that key's sources in memory.
A recipe may come from an untrusted checkpoint, so the operations and their sizes are limited.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._storage import limits
from ...errors import EMAError
from ..source import Spec

aten = torch.ops.aten
# The only operations that are ever replayed, since a recipe may come from an untrusted checkpoint.
_ALLOWED_OPERATIONS = (
    # Views and copies
    aten._unsafe_view.default,  # noqa: SLF001
    aten.view.default,
    aten.view.dtype,
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh.default,
    aten.clone.default,
    aten._to_copy.default,  # noqa: SLF001
    # Repeating, reordering and reshaping
    aten.expand.default,
    aten.repeat.default,
    aten.flip.default,
    aten.permute.default,
    aten.t.default,
    aten.transpose.int,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    # Joining, splitting and indexing
    aten.cat.default,
    aten.stack.default,
    aten.unbind.int,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.index.Tensor,
    aten.index_select.default,
    # Ranges and arithmetic
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.add.Tensor,
    aten.add.Scalar,
    aten.sub.Tensor,
    aten.sub.Scalar,
    aten.neg.default,
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
    aten.div.Tensor_mode,
)


def operation_name(operation: object) -> str:
    """Return the name that a recipe has for one of torch's operations, such as "cat.default"."""
    return str(operation).removeprefix("aten.")


OPERATIONS = {operation_name(operation): operation for operation in _ALLOWED_OPERATIONS}
# The attributes of `torch` that an argument may name are of these types.
CONSTANT_TYPES = (torch.dtype, torch.memory_format, torch.layout)
# A step's result may have at most this many times the values of the key's sources, unless the
# result is small anyway.
_MAX_GROWTH = 4

# A recipe and one of its steps, as JSON. See [Note: conversions].
Recipe = dict[str, Any]
Step = str | list[Any]
# What a replay has in memory: each source under its key, and each operation's result (a tensor, or
# several) under the number of the operation's first step.
ReplayValues = dict[str | int, Any]


class PlannedKey(NamedTuple):
    """A key to write or stream, and the sources that have to be read just before it."""

    key: str
    to_read: tuple[str, ...]


def unsupported_operation(operation: object) -> EMAError:
    """Return the error for a conversion that uses `operation`, which cannot be replayed."""
    return EMAError(
        f"The model's library converts its weights with {operation}, which an export cannot do "
        "piece by piece. Export to a .safetensors file, load that into an unsharded model, and "
        "call its save_pretrained()."
    )


def renaming_recipe(sources: Mapping[str, str]) -> Recipe:
    """Return a recipe that only renames. `sources` maps each key in the files to its source."""
    return {
        "steps": list(sources.values()),
        "keys": {key: number for number, key in enumerate(sources)},
    }


def _steps_in(arguments: object) -> Iterator[int]:
    """Yield the numbers of the steps that these encoded arguments refer to."""
    if isinstance(arguments, list):
        for argument in arguments:
            yield from _steps_in(argument)
    elif isinstance(arguments, dict) and "step" in arguments:
        yield arguments["step"]


class Conversion:
    """A recipe applied to a set of sources. See [Note: conversions].

    Args:
        recipe: With None, each source is written as it is, under its own key.
        source_specs: The sources that are available.

    Attributes:
        specs: The spec of each key that can be made from those sources.
    """

    def __init__(self, recipe: Mapping[str, Any] | None, source_specs: Mapping[str, Spec]) -> None:
        if not recipe:
            recipe = renaming_recipe({key: key for key in source_specs})
        self._steps: list[Step] = recipe["steps"]
        self._source_specs = source_specs

        self._sources_by_step: list[tuple[str, ...]] = []
        for step in self._steps:
            self._sources_by_step.append(self._find_sources(step))

        # If a source is left out, as by `tracked_only`, the keys made from it are left out too.
        self._step_by_key: dict[str, int] = {}
        for key, number in recipe["keys"].items():
            if all(source in source_specs for source in self._sources_by_step[number]):
                self._step_by_key[key] = number

        meta_tensors: ReplayValues = {}
        self.specs = {key: self._infer_spec(key, meta_tensors) for key in self._step_by_key}

    def _find_sources(self, step: Step) -> tuple[str, ...]:
        """Return the sources that `step` depends on, given those of all earlier steps."""
        if isinstance(step, str):
            return (step,)
        _, args, kwargs, _ = step
        sources: list[str] = []
        for number in _steps_in([args, list(kwargs.values())]):
            sources += self._sources_by_step[number]
        return tuple(dict.fromkeys(sources))  # each source once, in order

    def _infer_spec(self, key: str, meta_tensors: ReplayValues) -> Spec:
        """Return the spec of `key`. Unless it is only renamed, replay its steps on meta tensors."""
        if renamed_source := self.unchanged_from(key):
            return self._source_specs[renamed_source]
        for source in self.sources(key):
            if source not in meta_tensors:
                _, shape, dtype = self._source_specs[source]
                meta_tensors[source] = torch.empty(shape, dtype=dtype, device="meta")
        result = self.compute(key, meta_tensors, "meta")
        return Spec(key, tuple(result.shape), result.dtype)

    def unchanged_from(self, key: str) -> str | None:
        """Return the source of `key` if the conversion at most renames it, and otherwise None."""
        step = self._steps[self._step_by_key[key]]
        return step if isinstance(step, str) else None

    def sources(self, key: str) -> tuple[str, ...]:
        """Return the keys of the sources that `key` is made from."""
        return self._sources_by_step[self._step_by_key[key]]

    def grouped_by_sources(self, keys: Sequence[str]) -> list[str]:
        """Return `keys` in order, except that keys with the same sources are brought together."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for key in keys:
            groups.setdefault(self.sources(key), []).append(key)
        grouped: list[str] = []
        for group in groups.values():
            grouped += group
        return grouped

    def reading_plan(self, keys: Iterable[str]) -> Iterator[PlannedKey]:
        """Yield each key with the sources to read for it.

        A computed key reads nothing if the key before it was computed from the same sources. A key
        that is only renamed always reads its source, which is passed on and not kept.
        """
        in_memory: tuple[str, ...] = ()
        for key in keys:
            sources = self.sources(key)
            if self.unchanged_from(key):
                in_memory = ()
                yield PlannedKey(key, sources)
            elif sources == in_memory:
                yield PlannedKey(key, ())
            else:
                in_memory = sources
                yield PlannedKey(key, sources)

    def compute(self, key: str, known: ReplayValues, device: str = "cpu") -> Tensor:
        """Replay the steps that make `key`, and return its tensor.

        Args:
            known: Must have the whole tensor of each of `sources(key)`. The results of the steps on
                the way are added to it, because other keys may share them.
            device: Where the recipe's constants and ranges are made.
        """
        source_values = sum(math.prod(self._source_specs[name].shape) for name in self.sources(key))
        max_values = max(_MAX_GROWTH * source_values, limits.SMALL_TENSOR)
        number = self._step_by_key[key]
        result = _Replay(self._steps, known, device, max_values).run_step(number)
        known.pop(number, None)  # the caller now writes this result, so it would only take up room
        return result


class _Replay:
    """The evaluation of one key's steps.

    `max_values` limits the size of the result of each of `OPERATIONS` that returns one tensor.
    """

    def __init__(
        self, steps: Sequence[Step], known: ReplayValues, device: str, max_values: int
    ) -> None:
        self._steps = steps
        self._known = known
        self._device = device
        self._max_values = max_values

    def run_step(self, number: int) -> Tensor:
        """Return the tensor of a step. Its operation runs only if the result is not yet known."""
        step = self._steps[number]
        if isinstance(step, str):
            return self._known[step]
        name, args, kwargs, result_index = step
        # The results of one operation are steps in a row, and are all kept under the first step.
        first_step = number - (result_index or 0)
        if first_step not in self._known:
            self._known[first_step] = self._run_operation(name, args, kwargs)
        if result_index is None:
            return self._known[first_step]
        return self._known[first_step][result_index]

    def _run_operation(self, name: str, args: list[Any], kwargs: dict[str, object]) -> object:
        """Run one operation on its encoded arguments. Raise if it is not allowed, or too large."""
        options = {key: self._decode(value) for key, value in kwargs.items() if key != "device"}
        if name == "tensor":
            return torch.tensor(args[0], dtype=options["dtype"], device=self._device)
        if name not in OPERATIONS:
            raise unsupported_operation(name)
        if name.startswith("arange."):
            options["device"] = self._device
        result = OPERATIONS[name](*self._decode(args), **options)
        # Checking the size afterwards is safe: `Conversion` first replays every key on meta
        # tensors, where a result of any size takes no memory.
        if isinstance(result, Tensor) and result.numel() > self._max_values:
            raise unsupported_operation(f"{name}, to {result.numel():,} values")
        return result

    def _decode(self, argument: object) -> Any:
        """Return the value that an encoded argument stands for."""
        if isinstance(argument, list):
            return list(map(self._decode, argument))
        if not isinstance(argument, dict):
            return argument
        if "step" in argument:
            return self.run_step(argument["step"])
        constant = vars(torch).get(argument["torch"])
        if not isinstance(constant, CONSTANT_TYPES):
            raise unsupported_operation(argument["torch"])
        return constant
