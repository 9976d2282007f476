"""Running one subcommand, and turning its failure into one line."""

import sys
import warnings
from collections.abc import Sequence

from .._base.messages import cause
from .check import run_check
from .export import run_export
from .inspect import run_inspect
from .merge import run_merge
from .parser import make_parser
from .posthoc import run_posthoc
from .verify import run_verify

_COMMANDS = {
    "check": run_check,
    "export": run_export,
    "inspect": run_inspect,
    "merge": run_merge,
    "posthoc": run_posthoc,
    "verify": run_verify,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command.

    Args:
        argv: The arguments, without the program's name. None is those of the process.

    Returns:
        The exit status. A failure is printed as one line.

    Raises:
        SystemExit: The arguments cannot be parsed, or ask for help.
    """
    args = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(record=True) as caught:
            text, status = _COMMANDS[args.command](args)
    except Exception as error:  # an untrusted checkpoint can hold anything
        line = str(error) if type(error) is ValueError else cause(error)
        # A name from a file may have line breaks or a terminal's escape codes in it.
        line = "".join(letter if letter.isprintable() else " " for letter in line)
        print(f"fsdp-ema {args.command}: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for warning in caught:
        print(f"fsdp-ema {args.command}: warning: {warning.message}", file=sys.stderr)
    if text:
        print(text, flush=True)
    return status
