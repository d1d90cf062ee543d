"""Prints results for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dynamiccl.observe.wording import count_text, few_text, printable
from dynamiccl.simulation.results import Results, Score
from dynamiccl.units import time_text

MOST_ARMS = 4


def print_results(results: Results) -> None:
    # Names come from the user's files, so none of rich's markup applies.
    console = Console(markup=False, emoji=False, highlight=False)
    steps = count_text(len(results.step_nbytes), "step")
    console.print(printable(f"{results.scenario}: {results.description}"), soft_wrap=True)
    console.print(
        f"Simulated: {steps}, {count_text(results.runs, 'run')} of each policy, seed {results.seed}"
    )

    numbers = [Column(title, justify="right") for title in ("job time", "± 95%", "vs stock", "regret")]
    times = Table(Column("policy", overflow="fold"), *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    for outcome in results.stock, *results.ranked, results.best_fixed, results.oracle:
        margin, regret = outcome.margin_seconds, outcome.regret_seconds
        fixed = f" ({few_text(list(outcome.arms), 2)})" if outcome is results.best_fixed else ""
        times.add_row(
            printable(outcome.name + fixed),
            _seconds_text(results.seconds(outcome)),
            "" if margin is None else _seconds_text(margin),
            f"{results.speedup(outcome):.2f}x",
            f"{_seconds_text(regret)} {regret / results.oracle_seconds:7.1%}",
        )
    console.print(times)

    split = Table(
        Column("policy", overflow="fold"), "regret by arm (calls)", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for outcome in results.ranked:
        split.add_row(printable(outcome.name), printable(_split_text(outcome)))
    console.print(split)
    console.print(printable(_verdict(results)), soft_wrap=True)
    console.print(printable(f"  dynamiccl run {results.flags} train.py"), soft_wrap=True)


def _seconds_text(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 100 else time_text(round(seconds, 9))


def _split_text(outcome: Score) -> str:
    parts = [
        f"{arm} {_seconds_text(use.regret_seconds)} ({use.calls:,.0f})" for arm, use in outcome.arms.items()
    ]
    probing = f"; probing {_seconds_text(outcome.probing_seconds)}" if outcome.probing_seconds else ""
    return few_text(parts, MOST_ARMS) + probing


def _verdict(results: Results) -> str:
    chosen = results.recommended
    if chosen is results.stock:
        return "No policy beat stock here, so measure without tuning:"
    if chosen.regret_seconds > min(other.regret_seconds for other in (*results.policies, results.stock)):
        return "Nothing was clearly faster than the default policy:"
    return f"{chosen.name} lost the least time:"
