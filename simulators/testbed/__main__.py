"""`python -m simulators.testbed SCENARIO -- COMMAND...` runs a command on every host of a scenario."""

import signal
import sys

from dynamiccl.cli import Parser
from dynamiccl.errors import InputError
from simulators.testbed import Testbed, TestbedError

# As with env and timeout, a code that commands seldom use tells our failure from theirs.
OWN_FAILURE = 125


def main() -> int:
    parser = Parser(prog="python -m simulators.testbed", description="Run a command on a scenario's network.")
    parser.add_argument(
        "--per-rank", action="store_true", help="start one process per rank, as torchrun would"
    )
    parser.add_argument("scenario", metavar="SCENARIO", help="a TOML file, or a shipped scenario's name")
    parser.add_argument("command", metavar="-- COMMAND", help="runs once on each host")
    parser.add_argument("arguments", nargs="...", metavar="ARGUMENT")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Testbed(args.scenario) as bed:
            bed.play()
            code = bed.run([args.command, *args.arguments], args.per_rank).returncode
    except (InputError, TestbedError, OSError) as error:
        print(f"testbed: {error}", file=sys.stderr)
        return OWN_FAILURE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main())
