"""`dynamiccl bench`: launches the benchmark as a job, or runs one rank of it."""

import argparse
import os
import sys

from dynamiccl.errors import InputError
from dynamiccl.network.quantities import parse_size
from dynamiccl.options import Options
from dynamiccl.plans import COLLECTIVES

LARGEST_NBYTES = 4 << 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", default="4KiB,64KiB,1MiB,16MiB", help="default: %(default)s")
    parser.add_argument("--collective", choices=COLLECTIVES, default="all_reduce")
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each size, each way (default: 2)")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    Options.add_flags(parser)
    parser.epilog = "Other arguments, such as --nnodes and --nproc-per-node, go to torchrun."
    parser.allow_abbrev = False
    parser.set_defaults(passed_on=[])


def main(args: argparse.Namespace) -> None:
    from dynamiccl.runtime import check

    try:
        sizes = [parse_size(size) for size in args.sizes.split(",")]
    except ValueError as error:
        raise InputError(f"--sizes: {error}") from None
    if not all(0 < size <= LARGEST_NBYTES for size in sizes) or not 0 < args.seconds <= 3600:
        raise InputError("expected sizes from 1 byte to 4 GiB, and at most 3600 seconds")
    options = check(Options.from_flags(args))
    if "RANK" in os.environ and not args.passed_on:
        from dynamiccl.runtime.bench import run

        return run(options, args.collective, sizes, args.seconds, args.json)

    from torch.distributed import run as torchrun

    os.environ.update(options.variables())
    own = [f"--sizes={args.sizes}", f"--collective={args.collective}", f"--seconds={args.seconds}"]
    sys.argv[0] = "dynamiccl bench"
    torchrun.main([*args.passed_on, "-m", "dynamiccl", "bench", *own, *["--json"] * args.json])
