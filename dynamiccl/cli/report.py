"""`dynamiccl report`: diagnose a run from its log, and write an HTML page."""

import argparse
from pathlib import Path

from dynamiccl.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", type=Path, metavar="DIR", help="the directory given to --log, or one file of it"
    )
    parser.add_argument("--list", action="store_true", help="list the runs in the directory, and stop")
    parser.add_argument("--run", type=int, metavar="N", help="a run's number in --list (default: the latest)")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the page (default: beside the log, named after it)"
    )


def main(args: argparse.Namespace) -> None:
    from dynamiccl.observe.diagnosis import diagnose
    from dynamiccl.observe.history import History
    from dynamiccl.observe.runs import find_runs
    from dynamiccl.observe.wording import count_text, few_text, printable

    runs = find_runs(args.log)
    if args.list:
        for number, run in enumerate(runs, 1):
            print(printable(f"{number:3}  {run.started_text}  {few_text([p.name for _, p in run.files], 1)}"))
        return
    number = len(runs) if args.run is None else args.run
    if not 1 <= number <= len(runs):
        raise InputError(f"--run {number}: {args.log} holds {count_text(len(runs), 'run')}, numbered from 1")
    if args.output and args.output.suffix == ".jsonl":
        raise InputError(f"--output {args.output}: that is a log's name; the page is HTML")

    run = runs[number - 1]
    history = History(run)
    diagnosis = diagnose(history)
    print("\n".join(map(printable, diagnosis.lines())), end="\n\n", flush=True)
    if len(runs) > 1:
        print(f"This is run {number} of {len(runs)}. Choose another with --list and --run.")

    from dynamiccl.observe.page import render

    output = args.output or run.files[0][1].with_suffix(".html")
    output.write_text(render(history, diagnosis), encoding="utf-8")
    print(f"Wrote {output}")
