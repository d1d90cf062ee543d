"""The `dynamiccl` command. Each subcommand is a module with `configure(parser)` and `main(args)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from dynamiccl import __version__
from dynamiccl.errors import InputError
from dynamiccl.imports import own_imports

COMMANDS = {
    "run": "launch a training script as torchrun does, with its collectives tuned",
    "exec": "run any other launcher or command with its collectives tuned",
    "bench": "time stock and tuned collectives on your own cluster",
    "simulate": "compare policies on a simulated network",
    "report": "diagnose a run from its log and write an HTML page",
    "nccl": "import nccl-tests output, export tuner files, locate the plugin",
}


class Parser(argparse.ArgumentParser):
    """Reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see '{self.prog} --help')\n")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale has no ± or μ
    words = list(sys.argv[1:] if argv is None else argv)
    top = Parser(prog="dynamiccl", description="Tunes PyTorch's collectives to the network, live.")
    top.add_argument("--version", action="version", version=f"dynamiccl {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = top.parse_args(words[:1]).command

    # Only the chosen command is imported: some of them need torch or matplotlib.
    with own_imports():
        command = import_module(f"dynamiccl.cli.{name}")
    parser = Parser(prog=f"dynamiccl {name}", description=COMMANDS[name])
    command.configure(parser)
    args, unknown = parser.parse_known_args(words[1:])
    if unknown and "passed_on" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if unknown:
        args.passed_on = unknown
    try:
        return command.main(args) or 0
    except (InputError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
