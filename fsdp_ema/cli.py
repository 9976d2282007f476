"""The `fsdp-ema` command: its arguments, and one line for each failure."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError

from . import arguments, inspection, offline, views
from .errors import cause


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fsdp-ema", description="Work on checkpoints, with no GPU or model code.")
    commands = parser.add_subparsers(dest="command", required=True)
    checkpoint = "a DCP folder, or a root whose latest checkpoint is meant"
    out = "a .safetensors, .pt, .pth or .bin file, or else a folder"

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    inspect = command("inspect", "show a checkpoint's averages, sizes and non-finite values")
    inspect.add_argument("checkpoint", help=checkpoint)
    inspect.add_argument("--json", action="store_true", help="print JSON")

    export = command("export", "write a checkpoint's average as whole weights")
    export.add_argument("checkpoint", help=checkpoint)
    export.add_argument("out", help=out)
    export.add_argument("--key", default="ema", help="the average's key (default: ema)")

    merge = command("merge", "average the weights of several checkpoints")
    merge.add_argument("checkpoints", nargs="+", metavar="checkpoint", help=checkpoint)
    merge.add_argument("--out", required=True, help=out)
    merge.add_argument("--key", default="model", help="a model or an average (default: model)")
    shares = merge.add_mutually_exclusive_group()
    shares.add_argument("--weights", nargs="+", type=float, metavar="W", help="one for each")
    shares.add_argument("--decay", type=float, metavar="B", help="an EMA over them, oldest first")

    posthoc = command("posthoc", "make an average of any length from post-hoc snapshots")
    posthoc.add_argument("directory", help="the directory of a PostHocEMA")
    posthoc.add_argument("--sigma-rel", required=True, type=float, metavar="S", help="its width")
    posthoc.add_argument("--out", required=True, help=out)
    posthoc.add_argument("--step", type=int, metavar="N", help="default: the last snapshot's")

    for each in (export, merge):
        text = "the model that holds what is not averaged (default: model)"
        each.add_argument("--model-key", default="model", help=text)
    for each in (export, merge, posthoc):
        each.add_argument("--dtype", metavar="D", help="such as bf16 (default: the model's)")
        each.add_argument("--max-shard-size", default="5GB", metavar="S", help="default: 5GB")
        each.add_argument("--tracked-only", action="store_true", help="only what is averaged")
    return parser


def _view(args: argparse.Namespace, checkpoint: str) -> tuple[Path, views.View]:
    reader = views.open_checkpoint(arguments.path("checkpoint", checkpoint))
    if args.command == "merge" and args.key not in views.averages(reader):
        return reader.path, views.model(reader, args.key)
    return reader.path, views.averaged_model(reader, args.key, args.model_key, args.tracked_only)


def _run(args: argparse.Namespace) -> str:
    if args.command == "inspect":
        reader = views.open_checkpoint(arguments.path("checkpoint", args.checkpoint))
        report = inspection.inspect(reader)
        return json.dumps(report, indent=2) if args.json else inspection.as_text(report)
    out, dtype = arguments.path("out", args.out), arguments.float_dtype(args.dtype)
    limit = arguments.byte_size("--max-shard-size", args.max_shard_size)
    if args.command == "export":
        _, view = _view(args, args.checkpoint)
    elif args.command == "merge":
        weights = offline.merge_weights(len(args.checkpoints), args.weights, args.decay)
        view = offline.merged([_view(args, path) for path in args.checkpoints], weights)
    else:
        directory = arguments.path("directory", args.directory)
        view = offline.synthesized(directory, args.sigma_rel, args.step, args.tracked_only)
    offline.write(view, out, dtype, limit)
    return f"Wrote {len(view)} tensors to {out}"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = _run(args)
    except (RuntimeError, ValueError, OSError, SafetensorError) as error:
        line = str(error) if isinstance(error, ValueError) else cause(error)
        print(f"fsdp-ema {args.command}: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for warning in caught:
        print(f"fsdp-ema {args.command}: warning: {warning.message}", file=sys.stderr)
    print(result)
    return 0
