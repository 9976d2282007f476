"""The command's subcommands, flags and help texts."""

import argparse
from argparse import ArgumentParser
from typing import NoReturn

from .._base import annealing
from .._version import __version__

# Help texts that several subcommands share.
_CHECKPOINT_HELP = (
    "a DCP folder, a root whose latest is meant, or a trainer's checkpoint; a path or a URL"
)
_OUT_HELP = "a .safetensors, .pt, .pth or .bin file, or else a folder"
_KEY_HELP = "a dotted prefix, or . for the top level"


class _Parser(ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _comma_separated_numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip(", ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers such as 0.05,0.1") from None


def _add_model_key(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model-key",
        help="the model that holds what is not averaged (default: model, or the only one)",
    )


def _add_output_flags(parser: ArgumentParser) -> None:
    """Add the flags that `Destination` reads."""
    parser.add_argument("--dtype", metavar="D", help="such as bf16 (default: the model's)")
    parser.add_argument("--max-shard-size", default="5GB", metavar="S", help="default: 5GB")
    parser.add_argument("--tracked-only", action="store_true", help="only what is averaged")
    parser.add_argument(
        "--like",
        metavar="DIR",
        help="a model folder whose config, file names and keys the output folder is to have",
    )


def _add_check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        metavar="DIR_OR_URL",
        help="where it may write: a folder that all ranks share, or a URL (default: .)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help=_CHECKPOINT_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_verify_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a root for all checkpoints in it")


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help=_CHECKPOINT_HELP)
    parser.add_argument("out", help=_OUT_HELP)
    parser.add_argument("--key", help=f"the average: {_KEY_HELP} (default: ema, or the only one)")
    _add_model_key(parser)
    _add_output_flags(parser)


def _add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="checkpoint",
        help=f"{_CHECKPOINT_HELP}; or a weight file or model folder",
    )
    parser.add_argument("--out", required=True, help=_OUT_HELP)
    parser.add_argument("--key", help=f"a model or an average: {_KEY_HELP} (default: the model)")
    shares = parser.add_mutually_exclusive_group()
    shares.add_argument("--weights", nargs="+", type=float, metavar="W", help="one for each")
    shares.add_argument("--decay", type=float, metavar="B", help="an EMA over them, oldest first")
    shares.add_argument(
        "--steps", metavar="FIRST:LAST", help="anneal over this stretch of one root's checkpoints"
    )
    parser.add_argument(
        "--anneal",
        choices=list(annealing.CURVES),
        help="the curve for --steps (default: linear, the plain mean)",
    )
    _add_model_key(parser)
    _add_output_flags(parser)


def _add_posthoc_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="the directory of a PostHocEMA")
    parser.add_argument(
        "--sigma-rel",
        required=True,
        type=_comma_separated_numbers,
        metavar="S",
        help="its width, or several with commas between them",
    )
    parser.add_argument(
        "--out", required=True, help=f"{_OUT_HELP}; {{sigma_rel}} stands for the width"
    )
    parser.add_argument("--step", type=int, metavar="N", help="default: the last snapshot's")
    _add_output_flags(parser)


def make_parser() -> ArgumentParser:
    """Return the parser of the whole command. It stores the subcommand's name as `command`."""
    parser = _Parser(prog="fsdp-ema", description="Work on checkpoints, with no GPU or model code.")
    parser.add_argument("--version", action="version", version=f"fsdp-ema {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def subcommand(name: str, summary: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    check = subcommand("check", "run every path on this machine's devices; start it with torchrun")
    _add_check_arguments(check)
    inspect = subcommand("inspect", "show a checkpoint's models, averages and non-finite values")
    _add_inspect_arguments(inspect)
    verify = subcommand("verify", "check every checksum, and that the weights are finite")
    _add_verify_arguments(verify)
    export = subcommand("export", "write a checkpoint's average as whole weights")
    _add_export_arguments(export)
    merge = subcommand("merge", "average the weights of several checkpoints")
    _add_merge_arguments(merge)
    posthoc = subcommand("posthoc", "make an average of any length from post-hoc snapshots")
    _add_posthoc_arguments(posthoc)
    return parser
