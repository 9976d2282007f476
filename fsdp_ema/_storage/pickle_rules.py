"""What becomes of a name that a pickle may not use."""

from ..errors import EMAError


class UnsafeClass(EMAError):
    """A stored value needs a class or a function that is not allowed. That is no damage."""


class Ignored:
    """Stands in for an object that is not needed. It takes anything, and keeps nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__
