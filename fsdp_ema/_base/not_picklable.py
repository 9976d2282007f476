"""A base class for sharded objects, which a pickle would cut down to one rank's part."""

from typing import NoReturn

from ..errors import EMAError


class NotPicklable:
    """An object that refuses to be pickled or copied.

    DCP would pickle a `Stateful` that is not at the top level of the state.
    """

    def __reduce__(self) -> NoReturn:
        raise EMAError(
            f"{type(self).__name__} cannot be pickled or copied: only one rank's shards would be "
            'kept. Make it a top-level value of the state, as in {"ema": ema}, or save its '
            "state_dict()."
        )
