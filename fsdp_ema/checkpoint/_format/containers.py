"""Reading and filling the user's lists and mappings, which may be configs, or frozen."""

import sys
from contextlib import suppress
from typing import Any


def is_config(value: object) -> bool:
    """Tell whether `value` is a mapping or a list of OmegaConf, as Hydra's configs are."""
    return "omegaconf" in sys.modules and isinstance(value, sys.modules["omegaconf"].Container)


def as_plain_data(value: Any) -> Any:
    """Return a config of OmegaConf as dicts and lists. Any other value stays as it is.

    Its own lists would be pickled with the whole config, and reading a missing value would raise.
    """
    if not is_config(value):
        return value
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:  # an interpolation that this run cannot resolve
        return omegaconf.OmegaConf.to_container(value, resolve=False)


def _refill(container: Any, values: Any) -> None:
    if isinstance(container, list):
        container[:] = values
        return
    # A config may take new values, and yet refuse to give up a key.
    if isinstance(container, dict) or list(container) != list(values):
        container.clear()
    for key, value in values.items():  # Counter.update would add
        container[key] = value


def filled(container: Any, values: Any, kind: type | None = None) -> Any:
    """Return a container with exactly the `values` of a list or a dict. This never fails.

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
