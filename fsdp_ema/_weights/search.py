"""The one search for the average among stored weights.

`key_patterns` finds each copy of a model, and `marks` tells from a copy's keys whether it is an
average. `load_weights` and Lightning search with the names of the user's model. The command has no
model, and takes the names of the stored live weights.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from .._base.messages import listing
from .._core.torch import comparing, dtensor
from .._core.torch.module_internals import without_wrappers
from ..checkpoint._format import tree
from ..errors import EMAError, warn
from . import checkpoint_keys, key_patterns, marks
from .checkpoint_keys import STATE_DICT, TOP, inside, is_at_or_under
from .key_patterns import Pattern
from .stored import Stored

# Where the loop of the manual, and our trainers, put an average.
_USUAL_KEY = re.compile(r"ema|(state_dict\.)?fsdp_ema(_\d+)?")

Shapes = Mapping[str, tuple[int, ...]]  # of a model's tensors, by name


class Copy(NamedTuple):
    """One stored set of a model's weights, which may be only some of them."""

    key: str  # as `--key` takes it
    keys: dict[str, str]  # the flat key of each of the model's names
    extra: Sequence[str] = ()  # its tensors for which the model has no name
    outer: str = ""  # for the copy of a submodule, the start that all its names have in the model
    has_dots: bool = True


def is_at_a_usual_key(copy: Copy) -> bool:
    """Tell whether `copy` is where most trainers, or older Lightning callbacks, put an average."""
    return is_at_or_under(copy.key, "ema") or "ema_shadow_params" in copy.key


class Search:
    """The tensors of stored weights, sorted for finding copies of a model among them.

    Attributes:
        tensors: The flat key of each tensor that has a name, by that key without wrappers.
        marked_lists: The flat keys in each list of tensors that is marked as an average.
    """

    def __init__(self, stored: Stored) -> None:
        self.stored, self._ours = stored, checkpoint_keys.averages(stored)
        self._state_dict_is_averaged = checkpoint_keys.state_dict_is_averaged(stored)
        self.tensors: dict[str, str] = {}
        lists: dict[str, list[str]] = {}
        for flat, path in stored.keys.items():
            if stored.spec(flat) and isinstance(path[-1], int):
                lists.setdefault(tree.flat(path[:-1]) or TOP, []).append(flat)
            elif stored.spec(flat):
                self.tensors[without_wrappers(flat)] = flat
        self.marked_lists = {
            key: sorted(flats, key=lambda flat: stored.keys[flat][-1])
            for key, flats in lists.items()
            if key == TOP or marks.is_marked(key)
        }

    @cached_property
    def _keys_that_may_matter(self) -> set[str]:
        return set(filter(marks.may_matter, self.tensors))

    @cached_property
    def _has_averaged_matrix(self) -> bool:
        matrices = (flat for flat in self.stored.keys if len(self.shape(flat)) > 1)
        return any(map(marks.is_inside_an_average, matrices))

    def shape(self, flat: str) -> tuple[int, ...]:
        spec = self.stored.spec(flat)
        return spec.shape if spec else ()

    def exchanging_trainer(self) -> str | None:
        """Return the name of the trainer that wrote these weights, if its marks may mislead."""
        keys = [*self.stored.top_keys()]
        for key in self.stored.keys:
            if key.endswith(marks.WEIGHTS_ARE_EXCHANGED) and self.stored.value(key) is not False:
                keys.append(key)
        return marks.may_be_exchanged(keys)

    def _own_average_around(self, pattern: Pattern) -> str | None:
        around = (key for key in self._ours if pattern.before.startswith(inside(key, "shadow.")))
        return next(around, None)

    def marked(self, patterns: Collection[Pattern]) -> list[Pattern]:
        """Return those of the copies with these `patterns` that are averages."""
        is_marked = marks.marks_among(list(map(str, patterns)), self._has_averaged_matrix)
        # An average of ours also stores some live tensors of its target.
        targets = tuple(inside(key, "target.") for key in self._ours)

        def is_average(pattern: Pattern) -> bool:
            if self._own_average_around(pattern):
                return True
            if self._state_dict_is_averaged and pattern.before.startswith(f"{STATE_DICT}."):
                return checkpoint_keys.LIGHTNINGS_LIVE not in pattern.before
            return is_marked(str(pattern)) and not pattern.before.startswith(targets)

        return list(filter(is_average, patterns))

    def copy(self, pattern: Pattern, names: Iterable[str]) -> Copy:
        """Return what is stored under `pattern` for a model with these `names`."""
        name_of = {pattern.key(name): name for name in names if name.startswith(pattern.outer)}
        keys, extra = {}, []
        for key, flat in self.tensors.items():
            if key in name_of:
                keys[name_of[key]] = flat
            elif pattern.covers(key) and self.shape(flat):  # a scalar is a counter or a decay
                extra.append(key)
        key = str(pattern) if pattern.after else pattern.before.removesuffix(".") or TOP
        own = self._own_average_around(pattern)
        is_all_of_it = own is not None and key == inside(own, "shadow")
        key = own if own and is_all_of_it else key
        return Copy(key, keys, extra, pattern.outer, pattern.dots)

    def resembles(self, copy: Copy, shapes: Shapes) -> bool:
        """Tell weights from figures with the same names, such as the norm of each gradient."""
        names = [name for name in copy.keys if shapes[name]] or copy.keys
        return any(self.shape(copy.keys[name]) == shapes[name] for name in names)

    def averages_of_part(self, shapes: Shapes) -> list[Copy]:
        """Return the averages that have some of a model's tensors, and no others."""
        plain = [name for name in shapes if not marks.mentions_an_average(name)]
        # Frozen tensors have no average, so a few of the names are tried, each by itself.
        sample = [*plain[:8], plain[len(plain) // 2], plain[-1]] if plain else []
        keys, outers = self._keys_that_may_matter, key_patterns.shared_starts([plain])
        patterns: dict[Pattern, None] = {}  # as an ordered set
        for name in dict.fromkeys(sample):
            patterns |= dict.fromkeys(key_patterns.copies(keys, [[name]], outers))
        copies = [self.copy(pattern, shapes) for pattern in self.marked(patterns)]
        return [copy for copy in copies if not copy.extra and self.resembles(copy, shapes)]

    def has_values_of(self, copy: Copy, other: Copy) -> bool:
        """Tell whether `copy` has each value of `other`, in its own dtype."""
        for name, flat in other.keys.items():
            if name not in copy.keys or self.shape(copy.keys[name]) != self.shape(flat):
                return False
            own, others = self.stored.value(copy.keys[name]), self.stored.value(flat)
            # Shards are not compared, since the ranks might come to different answers.
            if dtensor.is_sharded(own) or not comparing.has_values(own, others):
                return False
        return True

    def warn_if_the_module_ended_otherwise(self, average: Copy) -> None:
        """After training under Lightning, other weights may have been loaded into the module."""
        if average.key in self._ours and self.stored.has(checkpoint_keys.AFTER_TRAINING_KEY):
            names = checkpoint_keys.names_at(self.stored, STATE_DICT)
            shared = {name: flat for name, flat in average.keys.items() if name in names}
            if not self.has_values_of(Copy(STATE_DICT, names), Copy(average.key, shared)):
                warn(
                    f"This takes the average {average.key!r} of {self.stored.path}. The module "
                    f"held other weights when that was saved, which are under {STATE_DICT!r}."
                )

    def _validated(self, averages: Sequence[Copy]) -> list[Copy]:
        """Return Lightning's "state_dict", or its modules, if that holds the average."""
        if not self._state_dict_is_averaged:
            return []
        inside_it = [copy for copy in averages if is_at_or_under(copy.key, STATE_DICT)]
        return [copy for copy in inside_it if copy.key not in self._ours]

    def _of_our_trainers(self, usual: Sequence[Copy], validated: Sequence[Copy]) -> Copy:
        """Of several callbacks in Lightning, take the one that has made the validated weights."""
        if validated and len(usual) > 1:
            for copy in usual:
                if self.has_values_of(validated[0], copy):
                    return copy
        return usual[0]

    def choose(self, averages: Sequence[Copy], advice: str) -> Copy:
        """Return the average that is meant when none is named. `advice` is for a refusal."""
        averages = sorted(averages, key=lambda copy: copy.key)
        ours, validated = [c for c in averages if c.key in self._ours], self._validated(averages)
        if usual := [copy for copy in ours if _USUAL_KEY.fullmatch(copy.key)]:
            return self._of_our_trainers(usual, validated)
        at_usual_key = [copy for copy in averages if is_at_a_usual_key(copy)]
        by_preference = (validated, at_usual_key, ours, averages)
        first, *others = next(filter(None, by_preference))
        # A trainer may store one average twice.
        if all(self.has_values_of(first, each) for each in others):
            return first
        keys = listing([copy.key for copy in (first, *others)], 20)
        raise EMAError(f"There are several averages in {self.stored.path}: {keys}. {advice}")
