"""`dynamiccl nccl`: locate the tuner plugin, import nccl-tests output, export a tuner file."""

import argparse
import sys
from pathlib import Path

from dynamiccl.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("plugin-path", help="print the path to give NCCL_TUNER_PLUGIN")

    importer = actions.add_parser("import", help="turn nccl-tests output into a scenario to simulate")
    importer.add_argument(
        "logs", nargs="+", type=Path, metavar="LOG", help="files named LOAD.CONFIG.txt, or their folder"
    )
    exporter = actions.add_parser("export", help="write the best arms as a tuner's CSV file")
    exporter.add_argument("source", type=Path, metavar="FILE", help="an import, or a profile")
    exporter.add_argument("--load", help="choose for this load of an import alone (default: for all at once)")
    for action in importer, exporter:
        action.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
        action.add_argument("--force", action="store_true", help="replace the output file if it exists")


def main(args: argparse.Namespace) -> None:
    if args.action == "plugin-path":
        from dynamiccl.nccl.plugin import plugin_path

        print(plugin_path())
    elif args.action == "import":
        from dynamiccl.nccl.replay import import_logs

        _write(import_logs(args.logs, _note), args)
    else:
        _export(args)


def _export(args: argparse.Namespace) -> None:
    from dynamiccl.nccl.export import read_rules, tuner_csv

    rules = read_rules(args.source, args.load)
    _write(tuner_csv(rules), args)
    if not rules:
        _note("the file has no rows: no algorithm and protocol clearly beat NCCL's default")
    if any(rule.inferred for rule in rules):
        _note("some rows pair an algorithm and a protocol that were measured apart; the file marks them")


def _note(text: str) -> None:
    print(f"dynamiccl nccl: {text}", file=sys.stderr)


def _write(text: str, args: argparse.Namespace) -> None:
    if args.output is None:
        sys.stdout.write(text)
        return
    try:
        with args.output.open("w" if args.force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{args.output} exists; add --force to replace it") from None
