"""`dynamiccl exec`: becomes any command, with dynamiccl enabled in every Python that it starts."""

import argparse
import os
import signal
from pathlib import Path

from dynamiccl.errors import InputError
from dynamiccl.imports import own_imports
from dynamiccl.options import Options

SITE = str(Path(__file__).with_name("site"))


def configure(parser: argparse.ArgumentParser) -> None:
    Options.add_flags(parser)
    parser.allow_abbrev = False  # or a flag of the command, such as --metrics, is taken for one of ours
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")


def prepare_environment(args: argparse.Namespace) -> None:
    with own_imports():
        from dynamiccl.runtime import check

    options = check(Options.from_flags(args))
    os.environ.update(options.variables())
    if options.mode != "off":
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("expected a command, such as: python train.py")
    prepare_environment(args)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
