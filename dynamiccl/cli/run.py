"""`dynamiccl run`: torchrun itself, in this process, with dynamiccl enabled in its workers."""

import argparse

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

import dynamiccl
from dynamiccl.cli.exec import prepare_environment
from dynamiccl.options import Options


def configure(parser: argparse.ArgumentParser) -> None:
    Options.add_flags(parser)
    parser.conflict_handler = parser._optionals.conflict_handler = "resolve"  # both have --help
    ours = set(parser._actions)
    parser._add_container_actions(torchrun.get_args_parser())
    # Only torchrun's flags may be shortened, or a script's --metrics is refused as an ambiguous one of ours.
    matches = parser._get_option_tuples
    parser._get_option_tuples = lambda word: [each for each in matches(word) if each[0] not in ours]  # type: ignore[method-assign, assignment]


def main(args: argparse.Namespace) -> None:
    prepare_environment(args)
    if args.run_path and args.start_method == "fork":  # its workers start no new Python
        dynamiccl.enable()
    record(torchrun.run)(args)
