"""Filling the user's lists and mappings, which may be frozen."""

from contextlib import suppress
from typing import Any


def _refill(container: Any, values: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(values)
    else:
        for key, value in values.items():  # Counter.update would add
            container[key] = value


def filled(container: Any, values: Any, kind: type | None = None) -> Any:
    """Return a container with exactly the `values` of a list or a dict.

    It is `container` itself, unless that is frozen or None. Then it is a new one of its class, or
    of `kind`. If that class cannot be made from plain values either, it is `values`.
    """
    if container is not None:
        with suppress(Exception):  # a container of any class
            _refill(container, values)
            return container
    with suppress(Exception):
        made = (kind or type(container))(values)
        if len(made) == len(values):
            return made
    return values
