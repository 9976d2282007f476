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
_INTERRUPTED = 130  # the shell's exit status for Ctrl-C


def _as_one_line(error: Exception) -> str:
    """Return the text of `error` with a space in place of each character that is not printable.

    A name from a file may have line breaks or a terminal's escape codes in it.
    """
    # A plain ValueError refuses an argument, and its message needs no class name before it.
    text = str(error) if type(error) is ValueError else cause(error)
    return "".join(character if character.isprintable() else " " for character in text)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `fsdp-ema` command.

    Args:
        argv: The arguments, without the program's name. With None, `sys.argv` is used.

    Returns:
        The exit status. A failure is printed as one line.

    Raises:
        SystemExit: The arguments cannot be parsed, or ask for help.
    """
    args = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = _COMMANDS[args.command](args)
    except Exception as error:  # an untrusted checkpoint can cause any kind of error
        print(f"fsdp-ema {args.command}: {_as_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    for warning in caught:
        print(f"fsdp-ema {args.command}: warning: {warning.message}", file=sys.stderr)
    if result.text:
        print(result.text, flush=True)
    return result.status
