"""`torch.save`, such that Ctrl-C stays a `KeyboardInterrupt`."""

import sys
from typing import IO

import torch


def torch_save(value: object, stream: IO[bytes]) -> None:
    """Call `torch.save`, and pass on an interrupt or an exit that arrives in the middle.

    After any exception torch still tries to finish its archive, which fails with a `RuntimeError`.
    That error would hide the interrupt, and a caller that survives failed saves would run on.
    """
    already_handled = sys.exc_info()[1]  # a caller may save because of an interrupt
    try:
        torch.save(value, stream)
    except RuntimeError as error:
        hidden = error.__context__
        if isinstance(hidden, KeyboardInterrupt | SystemExit) and hidden is not already_handled:
            raise hidden from None
        raise
