"""A wrapper of `torch.save` in which Ctrl-C stays a `KeyboardInterrupt`."""

import sys
from typing import IO

import torch


def torch_save(value: object, stream: IO[bytes]) -> None:
    """Call `torch.save`, and pass on an interrupt or an exit that arrives in the middle.

    After any exception torch still tries to finish its archive, which fails with a `RuntimeError`.
    That error would hide the interrupt, and a caller that survives failed saves would run on.
    """
    # The caller may be saving because of an earlier interrupt, which must not be raised again.
    earlier_error = sys.exc_info()[1]
    try:
        torch.save(value, stream)
    except RuntimeError as error:
        hidden = error.__context__
        if isinstance(hidden, KeyboardInterrupt | SystemExit) and hidden is not earlier_error:
            raise hidden from None
        raise
