"""`dynamiccl run`: torchrun itself, in this process, with dynamiccl enabled in its workers."""

import argparse

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

from dynamiccl.cli.exec import prepare_environment
from dynamiccl.options import Options


def configure(parser: argparse.ArgumentParser) -> None:
    Options.add_flags(parser)
    parser.conflict_handler = parser._optionals.conflict_handler = "resolve"  # both have --help
    parser._add_container_actions(torchrun.get_args_parser())


def main(args: argparse.Namespace) -> None:
    prepare_environment(args)
    record(torchrun.run)(args)
