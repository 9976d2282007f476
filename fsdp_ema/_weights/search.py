"""The one search for the average among stored weights.

[Note: finding the average]

Every library stores its average under keys of its own choice, and often beside the live weights,
which have the same names and shapes. A wrong choice would give no error, so the search refuses
whenever the choice is unclear. The examples are of this state:

    {"model": {"fc.bias": t}, "trainer": {"ema": {"fc.bias": t, "decay": 0.9}}}

name
    What a model calls one of its tensors: `fc.bias`.
flat key
    The dotted place of one stored value: `trainer.ema.fc.bias`.
prefix
    The dotted start of flat keys. It names a container, such as `trainer.ema`, or a submodule
    inside a state dict, such as `model.fc`. `Stored.has` and `Stored.under` know only containers.
pattern
    The text that stands before and after each name in one set of flat keys, written with a star
    for the name: `trainer.ema.*`, or `ema.state.*.value`.
key
    The place of a set of weights, as `--key` takes it: a prefix, "." for the top level, or a
    pattern that has text after the star. Where the code looks at single tensors, as `key_patterns`
    does, a key is a flat key without wrappers such as `_orig_mod`.
copy
    The stored tensors whose flat keys are a model's names under one pattern, whatever their values.
    The state above has two copies. A copy may have only some of the model's tensors.
mark
    A word in a key, such as `ema`, `shadow` or `swa`, which says that the key holds an average.
our average
    A stored `ema.state_dict()`. It is known by its entries, and needs no mark. Any other average
    is *foreign*.
live model
    A stored state dict that is not known to be an average.
matrix
    A tensor with two or more dimensions. Weights have matrices, and a statistic such as an average
    of the loss usually has none.

The search has three steps.

1. `key_patterns` finds each copy of a model, from the model's names. `load_weights` and Lightning
   have the user's model, and take its names, in `for_a_model`. The command has no model, and takes
   the names of each stored live model, in `without_a_model`.
2. `Search.marked_patterns` keeps the copies that count as marked: our averages, Lightning's
   "state_dict" where a callback has put the average there, and the copies in whose keys `marks`
   finds a mark.
3. `Search.choose` picks one of the marked copies, by a fixed order of preference.

Some libraries store their average as a list of tensors, with no names. Only the user's model can
give the names, so only `for_a_model` takes such a list.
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
from .checkpoint_keys import STATE_DICT, TOP, child_key, is_at_or_under
from .key_patterns import Pattern
from .stored import Stored

# The keys under which the manual's training loop, and our trainers, store our average: "ema", or
# "fsdp_ema" with an optional number and an optional "state_dict.", as in "state_dict.fsdp_ema_1".
_OUR_USUAL_KEY = re.compile(r"ema|(state_dict\.)?fsdp_ema(_\d+)?")

# The shape of each of a model's tensors, by name.
Shapes = Mapping[str, tuple[int, ...]]


class Copy(NamedTuple):
    """One stored set of a model's weights. See [Note: finding the average]."""

    key: str
    flat_keys: dict[str, str]  # by the model's name for each tensor
    extra_keys: Sequence[str] = ()  # its other tensors, for which the model has no name
    # These two fields come from the copy's `Pattern`, which explains them.
    submodule_prefix: str = ""
    has_dots: bool = True


def is_at_a_usual_key(copy: Copy) -> bool:
    """Return whether `copy` is where most trainers, or older Lightning callbacks, put an EMA."""
    return is_at_or_under(copy.key, "ema") or "ema_shadow_params" in copy.key


class Search:
    """The tensors of stored weights, indexed for finding copies of a model among them.

    Attributes:
        tensors: The flat key of each tensor that is not in a list, by that flat key without
            wrappers: `{"ema.fc.bias": "ema._orig_mod.fc.bias"}`. Patterns are matched to the keys
            of this dict, and its values are for reading from `stored`.
        marked_lists: The flat keys in each list of tensors that has a mark, by the list's key. If
            the weights are themselves a list, that list counts as marked.
    """

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._our_average_keys = checkpoint_keys.our_average_keys(stored)
        self._state_dict_is_averaged = checkpoint_keys.state_dict_is_averaged(stored)

        self.tensors: dict[str, str] = {}
        lists: dict[str, list[str]] = {}
        for flat_key, path in stored.keys.items():
            if not stored.spec(flat_key):
                continue
            if isinstance(path[-1], int):
                list_key = tree.flat(path[:-1]) or TOP
                lists.setdefault(list_key, []).append(flat_key)
            else:
                self.tensors[without_wrappers(flat_key)] = flat_key

        def index_in_list(flat_key: str) -> str | int:
            return stored.keys[flat_key][-1]

        self.marked_lists: dict[str, list[str]] = {}
        for list_key, flat_keys in lists.items():
            if list_key == TOP or marks.is_marked(list_key):
                self.marked_lists[list_key] = sorted(flat_keys, key=index_in_list)

    @cached_property
    def _keys_that_may_affect_marks(self) -> set[str]:
        return {key for key in self.tensors if marks.may_affect_marks(key)}

    @cached_property
    def _has_averaged_matrix(self) -> bool:
        """Return whether any stored matrix has a key that mentions an average."""
        for flat_key in self.stored.keys:
            if len(self.shape(flat_key)) > 1 and marks.is_inside_an_average(flat_key):
                return True
        return False

    def shape(self, flat_key: str) -> tuple[int, ...]:
        """Return the shape of a stored value, which is () for a scalar and for a non-tensor."""
        spec = self.stored.spec(flat_key)
        return spec.shape if spec else ()

    def trainer_that_exchanges_weights(self) -> str | None:
        """Return the name of the trainer that wrote these weights, if its marks may mislead."""
        keys = list(self.stored.top_keys())
        for flat_key in self.stored.keys:
            # Where Composer's flag is False, the two copies are under their right keys.
            is_flag = flat_key.endswith(marks.COMPOSER_EXCHANGE_FLAG)
            if is_flag and self.stored.value(flat_key) is not False:
                keys.append(flat_key)
        return marks.trainer_that_exchanges_weights(keys)

    def _our_average_around(self, pattern: Pattern) -> str | None:
        """Return the key of our average whose "shadow" contains the copy under `pattern`."""
        for key in self._our_average_keys:
            if pattern.before.startswith(child_key(key, "shadow.")):
                return key
        return None

    def marked_patterns(self, patterns: Collection[Pattern]) -> list[Pattern]:
        """Return the `patterns` whose copies count as averages."""
        texts = [str(pattern) for pattern in patterns]
        is_marked = marks.mark_rule_for(texts, self._has_averaged_matrix)
        # Under "target", our average also stores some live tensors of its teacher.
        our_targets = tuple(child_key(key, "target.") for key in self._our_average_keys)

        def is_average(pattern: Pattern) -> bool:
            # In our average, and in Lightning's averaged "state_dict", the place decides and not
            # the words.
            if self._our_average_around(pattern):
                return True
            if self._state_dict_is_averaged and pattern.before.startswith(f"{STATE_DICT}."):
                return checkpoint_keys.LIGHTNING_LIVE not in pattern.before
            return is_marked(str(pattern)) and not pattern.before.startswith(our_targets)

        return [pattern for pattern in patterns if is_average(pattern)]

    def copy_under(self, pattern: Pattern, names: Iterable[str]) -> Copy:
        """Return the copy that is stored under `pattern`, for a model with these `names`."""
        name_by_key = {}
        for name in names:
            if name.startswith(pattern.submodule_prefix):
                name_by_key[pattern.key_for(name)] = name
        flat_keys = {}
        extra_keys = []
        for key, flat_key in self.tensors.items():
            if key in name_by_key:
                flat_keys[name_by_key[key]] = flat_key
            # An unknown scalar is a counter or a decay, and so does not count as extra.
            elif pattern.covers(key) and self.shape(flat_key):
                extra_keys.append(key)
        key = self._key_of_copy(pattern)
        return Copy(key, flat_keys, extra_keys, pattern.submodule_prefix, pattern.has_dots)

    def _key_of_copy(self, pattern: Pattern) -> str:
        """Return the key by which the user would name the copy under `pattern`."""
        prefix = pattern.before.removesuffix(".") or TOP
        key = str(pattern) if pattern.after else prefix
        # The whole of "ema.shadow" goes by the key of our average, "ema".
        our_key = self._our_average_around(pattern)
        if our_key and key == child_key(our_key, "shadow"):
            return our_key
        return key

    def resembles(self, copy: Copy, shapes: Shapes) -> bool:
        """Return whether at least one tensor of `copy` has the shape that it has in the model.

        This tells weights from statistics with the same names, such as the norm of each gradient.
        The model's scalars would match such statistics, so they count only if the copy has
        nothing else.
        """
        names = [name for name in copy.flat_keys if shapes[name]]
        if not names:
            names = list(copy.flat_keys)
        return any(self.shape(copy.flat_keys[name]) == shapes[name] for name in names)

    def averages_of_any_part(self, shapes: Shapes) -> list[Copy]:
        """Return the marked copies that have some or all of a model's tensors, and no others."""
        # A state dict may hold its own average, as latent diffusion's has "model_ema" beside
        # "model". Those names are left out, so that the rest share the live submodule's prefix.
        names = [name for name in shapes if not marks.mentions_an_average(name)]
        if not names:
            return []
        # Frozen tensors have no average, so no single name is sure to be in a copy. A few names
        # are tried, each by itself: the first eight, the middle one and the last.
        sample = [*names[:8], names[len(names) // 2], names[-1]]
        keys = self._keys_that_may_affect_marks
        submodule_prefixes = key_patterns.shared_starts([names])
        patterns: dict[Pattern, None] = {}  # as an ordered set
        for name in dict.fromkeys(sample):
            for pattern in key_patterns.find_patterns(keys, [[name]], submodule_prefixes):
                patterns[pattern] = None

        averages = []
        for pattern in self.marked_patterns(patterns):
            copy = self.copy_under(pattern, shapes)
            if not copy.extra_keys and self.resembles(copy, shapes):
                averages.append(copy)
        return averages

    def has_values_of(self, copy: Copy, other: Copy) -> bool:
        """Return whether `copy` has each tensor of `other`, after a cast to the dtype in `copy`.

        A DTensor in `copy` counts as different. Each rank could compare only its own shard, and
        the ranks might come to different answers.
        """
        for name, other_flat_key in other.flat_keys.items():
            if name not in copy.flat_keys:
                return False
            flat_key = copy.flat_keys[name]
            if self.shape(flat_key) != self.shape(other_flat_key):
                return False
            tensor = self.stored.value(flat_key)
            other_tensor = self.stored.value(other_flat_key)
            if dtensor.is_dtensor(tensor) or not comparing.has_values(tensor, other_tensor):
                return False
        return True

    def warn_if_module_held_other_weights(self, average: Copy) -> None:
        """Warn if a Lightning checkpoint from after training has a module that is not `average`.

        After training, other weights may have been loaded into the module.
        """
        is_ours = average.key in self._our_average_keys
        if not (is_ours and self.stored.has(checkpoint_keys.AFTER_TRAINING_KEY)):
            return
        module = Copy(STATE_DICT, checkpoint_keys.names_at(self.stored, STATE_DICT))
        shared = {}
        for name, flat_key in average.flat_keys.items():
            if name in module.flat_keys:
                shared[name] = flat_key
        if not self.has_values_of(module, Copy(average.key, shared)):
            warn(
                f"This takes the average {average.key!r} of {self.stored.path}. The module "
                f"held other weights when that was saved, which are under {STATE_DICT!r}."
            )

    def choose(self, averages: Sequence[Copy], advice: str) -> Copy:
        """Return the one of `averages` that is meant when the user names none.

        The first of these groups that is not empty decides:

        1. our averages at a key that we usually give them;
        2. Lightning's "state_dict", or its submodules, if that holds the average;
        3. the copies at a key that other trainers usually give an average;
        4. our other averages;
        5. all the rest.

        Within groups 2 to 5, several different averages are refused, with the `advice` at the end
        of the message.
        """
        averages = sorted(averages, key=lambda copy: copy.key)
        ours = [copy for copy in averages if copy.key in self._our_average_keys]
        in_state_dict = self._in_averaged_state_dict(averages)
        ours_at_usual_key = [copy for copy in ours if _OUR_USUAL_KEY.fullmatch(copy.key)]
        if ours_at_usual_key:
            return self._choose_among_ours(ours_at_usual_key, in_state_dict)

        at_usual_key = [copy for copy in averages if is_at_a_usual_key(copy)]
        groups = (in_state_dict, at_usual_key, ours, averages)
        candidates = next(group for group in groups if group)
        first, *others = candidates
        # A trainer may store one average twice.
        if all(self.has_values_of(first, other) for other in others):
            return first
        keys = listing([copy.key for copy in candidates], 20)
        raise EMAError(f"There are several averages in {self.stored.path}: {keys}. {advice}")

    def _in_averaged_state_dict(self, averages: Sequence[Copy]) -> list[Copy]:
        """Return the copies that are Lightning's averaged "state_dict", or submodules of it."""
        if not self._state_dict_is_averaged:
            return []
        inside = [copy for copy in averages if is_at_or_under(copy.key, STATE_DICT)]
        return [copy for copy in inside if copy.key not in self._our_average_keys]

    def _choose_among_ours(self, ours: Sequence[Copy], in_state_dict: Sequence[Copy]) -> Copy:
        """Return the one of `ours` whose values Lightning's "state_dict" has, or else the first.

        Of several callbacks, only the one whose average is validated writes it to "state_dict".
        """
        if in_state_dict and len(ours) > 1:
            for copy in ours:
                if self.has_values_of(in_state_dict[0], copy):
                    return copy
        return ours[0]
