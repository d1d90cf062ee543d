"""`dynamiccl simulate`: compare policies on a simulated network."""

import argparse
import json
from pathlib import Path

from dynamiccl.debug import set_debug
from dynamiccl.errors import InputError
from dynamiccl.options import Options

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scenario",
        nargs="?",
        metavar="SCENARIO",
        help="a TOML file or a shipped name (default: moving-uplink)",
    )
    add("--list", action="store_true", help="list the shipped scenarios and the policies, and stop")
    add("--policy", action="append", dest="policies", metavar="NAME", help="repeat it to compare several")
    add("--alpha", dest="alphas", action="extend", type=numbers, metavar="A,A...", help="sweep the EWMA step")
    add("--epsilon", dest="epsilons", action="extend", type=numbers, metavar="E,E...", help="sweep epsilon")
    add("--seed", type=int, metavar="N", help="the same seed gives the same results (default: 0)")
    add("--runs", type=int, metavar="N", help="runs of each policy (default: 5)")
    add("--model-error", type=float, metavar="E", help="how far the cost model errs (default: 0.1)")
    add("--profile", type=Path, metavar="FILE", help="use the network that a job measured and saved here")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", type=Path, metavar="FILE", help=f"draw them too ({', '.join(PLOT_SUFFIXES)})")
    add = parser.add_argument_group("watching the first policy's first run").add_argument
    add("--log", type=Path, metavar="DIR", help="record it for 'dynamiccl report'")
    add("--metrics-port", type=int, metavar="PORT", help="serve its Prometheus metrics on 127.0.0.1")
    add("--pace", type=float, metavar="X", help="simulated seconds per real one (default with a port: 1)")


def main(args: argparse.Namespace) -> None:
    if args.list:
        _list()
        return
    if args.plot and (args.plot.suffix.lower() not in PLOT_SUFFIXES or not args.plot.parent.is_dir()):
        raise InputError(
            f"--plot {args.plot}: expected a {'/'.join(PLOT_SUFFIXES)} file in an existing folder"
        )

    from rich.console import Console
    from rich.progress import Progress

    from dynamiccl.simulation import simulate
    from dynamiccl.simulation.table import print_results

    set_debug(Options.load({}).debug == "on")
    given = {key: value for key, value in vars(args).items() if value is not None}
    keywords = {key: given[key] for key in given.keys() - {"list", "json", "plot"}}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Simulating", total=1)
        results = simulate(**keywords, progress=lambda share: bar.update(task, completed=share))
    if args.json:
        print(json.dumps(results.as_dict(), indent=2))
    else:
        print_results(results)
    if args.plot:
        from dynamiccl.simulation.plot import save_plot

        save_plot(results, args.plot)


def _list() -> None:
    from dynamiccl.bandit import POLICIES
    from dynamiccl.network.scenario import load_scenario, shipped_scenarios

    for name, path in shipped_scenarios().items():
        print(f"{name:16} {load_scenario(path).description}")
    print(f"\nPolicies: {', '.join(POLICIES)}")
