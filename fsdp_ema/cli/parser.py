"""The command's subcommands, flags and help texts."""

import argparse
from typing import NoReturn

from .._base import annealing
from .._version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip(", ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers such as 0.05,0.1") from None


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fsdp-ema", description="Work on checkpoints, with no GPU or model code.")
    parser.add_argument("--version", action="version", version=f"fsdp-ema {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    checkpoint = (
        "a DCP folder, a root whose latest is meant, or a trainer's checkpoint; a path or a URL"
    )
    out = "a .safetensors, .pt, .pth or .bin file, or else a folder"
    key = "a dotted prefix, or . for the top level"

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    check = command("check", "run every path on this machine's devices; start it with torchrun")
    text = "where it may write: a folder that all ranks share, or a URL (default: .)"
    check.add_argument("--folder", metavar="DIR_OR_URL", help=text)
    check.add_argument("--json", action="store_true", help="print JSON")

    inspect = command("inspect", "show a checkpoint's models, averages and non-finite values")
    inspect.add_argument("checkpoint", help=checkpoint)
    inspect.add_argument("--json", action="store_true", help="print JSON")

    verify = command("verify", "check every checksum, and that the weights are finite")
    verify.add_argument("checkpoint", help="a checkpoint, or a root for all checkpoints in it")

    export = command("export", "write a checkpoint's average as whole weights")
    export.add_argument("checkpoint", help=checkpoint)
    export.add_argument("out", help=out)
    export.add_argument("--key", help=f"the average: {key} (default: ema, or the only one)")

    merge = command("merge", "average the weights of several checkpoints")
    text = f"{checkpoint}; or a weight file or model folder"
    merge.add_argument("checkpoints", nargs="+", metavar="checkpoint", help=text)
    merge.add_argument("--out", required=True, help=out)
    merge.add_argument("--key", help=f"a model or an average: {key} (default: the model)")
    shares = merge.add_mutually_exclusive_group()
    shares.add_argument("--weights", nargs="+", type=float, metavar="W", help="one for each")
    shares.add_argument("--decay", type=float, metavar="B", help="an EMA over them, oldest first")
    text = "anneal over this stretch of one root's checkpoints"
    shares.add_argument("--steps", metavar="FIRST:LAST", help=text)
    text = "the curve for --steps (default: linear, the plain mean)"
    merge.add_argument("--anneal", choices=list(annealing.CURVES), help=text)

    posthoc = command("posthoc", "make an average of any length from post-hoc snapshots")
    posthoc.add_argument("directory", help="the directory of a PostHocEMA")
    text = "its width, or several with commas between them"
    posthoc.add_argument("--sigma-rel", required=True, type=_numbers, metavar="S", help=text)
    posthoc.add_argument("--out", required=True, help=f"{out}; {{sigma_rel}} stands for the width")
    posthoc.add_argument("--step", type=int, metavar="N", help="default: the last snapshot's")

    for each in (export, merge):
        text = "the model that holds what is not averaged (default: model, or the only one)"
        each.add_argument("--model-key", help=text)
    for each in (export, merge, posthoc):
        each.add_argument("--dtype", metavar="D", help="such as bf16 (default: the model's)")
        each.add_argument("--max-shard-size", default="5GB", metavar="S", help="default: 5GB")
        each.add_argument("--tracked-only", action="store_true", help="only what is averaged")
        text = "a model folder whose config, file names and keys the output folder is to have"
        each.add_argument("--like", metavar="DIR", help=text)
    return parser
