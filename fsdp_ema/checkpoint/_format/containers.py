"""Filling the user's lists and mappings, which may be of any class, and may be frozen."""

from contextlib import suppress
from typing import Any


def _refill(container: Any, values: Any) -> None:
    """Replace the contents of a list or a mapping with `values`."""
    container.clear()
    if isinstance(container, list):
        container.extend(values)
    else:
        for key, value in values.items():  # not `update`, because `Counter.update` adds
            container[key] = value


def filled(container: object, values: list[Any] | dict[Any, Any], kind: type | None = None) -> Any:
    """Return a container with exactly the `values`.

    The result is the first of these that works:
    1. `container` itself, refilled. This fails if it is frozen or None.
    2. A new container made from `values`, of the class `kind`, or else of `container`'s class.
    3. `values` itself.
    """
    if container is not None:
        with suppress(Exception):  # a user's class can raise anything
            _refill(container, values)
            return container
    with suppress(Exception):
        container_class: type = kind or type(container)
        new_container = container_class(values)
        # The class may have taken its argument for something other than its contents.
        if len(new_container) == len(values):
            return new_container
    return values
