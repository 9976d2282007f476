"""Finding the patterns under which stored keys spell a model's names.

This module compares only text. See [Note: finding the average] for *copy* and *pattern*.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

# For each tensor of a model, all of its names. A tied tensor has several.
TiedNames = Sequence[Sequence[str]]


class Pattern(NamedTuple):
    """The rule by which the keys of one copy are made from the model's names.

    These patterns give these keys for the name "net.fc.bias":

        Pattern("ema.")                               ema.net.fc.bias
        Pattern("ema.state.", ".value")               ema.state.net.fc.bias.value
        Pattern("model_ema.", has_dots=False)         model_ema.netfcbias
        Pattern("ema.", submodule_prefix="net.")      ema.fc.bias
    """

    before: str  # the text before each name
    after: str = ""  # the text after each name
    has_dots: bool = True  # latent diffusion drops the dots inside each name
    submodule_prefix: str = ""  # the start of the model's names that a copy of a submodule lacks

    def key_for(self, name: str) -> str:
        """Return the key that this pattern makes from one of the model's names."""
        name = name.removeprefix(self.submodule_prefix)
        if not self.has_dots:
            name = name.replace(".", "")
        return self.before + name + self.after

    def covers(self, key: str) -> bool:
        """Return whether `key` has this pattern's text around any name at all."""
        return key.startswith(self.before) and key.endswith(self.after)

    def __str__(self) -> str:
        return f"{self.before}*{self.after}"


def shared_starts(tied_names: TiedNames) -> list[str]:
    """Return the prefix of each module that contains all of the names, from the outermost.

    For names that all start with "net.encoder.", these are "", "net." and "net.encoder.".
    """
    module_paths = []
    for names in tied_names:
        module_paths += [name.split(".")[:-1] for name in names]
    starts = [""]
    for words_at_depth in zip(*module_paths, strict=False):
        if len(set(words_at_depth)) > 1:
            break
        starts.append(f"{starts[-1]}{words_at_depth[0]}.")
    return starts


def _candidates(
    keys: Collection[str], names: Sequence[str], spelling: Pattern
) -> Iterator[Pattern]:
    """Yield a pattern for each key that contains one of a tensor's `names`.

    `spelling` says how a name is written, and has no text around the name. Each result is
    `spelling` with the text that one key has before and after the name.
    """
    for name in names:
        spelled = spelling.key_for(name)
        for key in keys:
            # With the added dots, "fc.bias" is found only as whole parts, and not in "my_fc.bias".
            start = f".{key}.".rfind(f".{spelled}.")
            if start >= 0:
                yield spelling._replace(before=key[:start], after=key[start + len(spelled) :])


def _keys_of_copy(
    keys: Collection[str], tied_names: TiedNames, pattern: Pattern
) -> frozenset[str] | None:
    """Return the `keys` that `pattern` makes from the names, or None if a tensor has no key."""
    keys_of_copy = []
    for names in tied_names:
        present = [key for key in map(pattern.key_for, names) if key in keys]
        if not present:
            return None
        keys_of_copy += present
    return frozenset(keys_of_copy)


def find_patterns(
    keys: Collection[str], tied_names: TiedNames, submodule_prefixes: Sequence[str] = ("",)
) -> list[Pattern]:
    """Return the pattern of each copy in `keys` that has every tensor, by any one of its names.

    The first tensor's names suggest the patterns, which are then tried on all the other names.
    `submodule_prefixes` are the starts of the names that a copy of a submodule may lack.
    """
    # Patterns that lead to the same keys are one copy, for which the first pattern is kept.
    patterns: dict[frozenset[str], Pattern] = {}
    for submodule_prefix in submodule_prefixes:
        for has_dots in (True, False):
            spelling = Pattern("", "", has_dots, submodule_prefix)
            for pattern in _candidates(keys, tied_names[0], spelling):
                keys_of_copy = _keys_of_copy(keys, tied_names, pattern)
                if keys_of_copy is not None:
                    patterns.setdefault(keys_of_copy, pattern)
    return list(patterns.values())
