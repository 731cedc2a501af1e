"""The command line."""

import argparse
from pathlib import Path

from . import ExportError, convert


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lockstep_export")
    command = parser.add_subparsers(required=True).add_parser("convert", help="from torch.save to safetensors")
    command.add_argument("source", type=Path)
    command.add_argument("target", type=Path)
    command.add_argument("--key", help="the entry of a training checkpoint that holds the weights")
    arguments = parser.parse_args()
    if arguments.target.exists() and arguments.source.exists() and arguments.target.samefile(arguments.source):
        parser.error("the result would overwrite the source")
    try:
        convert(arguments.source, arguments.target, arguments.key)
    except (ExportError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    _main()
