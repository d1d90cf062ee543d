"""Plots throughput, the chosen arm and regret over a simulation's steps."""

import os

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from dynamiccl.observe.wording import printable
from dynamiccl.simulation.results import Results, Score, margin

# As many as there are colours. Of a longer sweep, those with the least regret are drawn.
MOST_POLICIES = 10
# Regret is drawn to this multiple of the worst policy's, and a baseline may run off the top.
HEADROOM = 1.5


def save_plot(results: Results, path: str | os.PathLike[str]) -> None:
    """The file's suffix picks the format, as in matplotlib."""
    policies = results.ranked[:MOST_POLICIES]
    lines = [(outcome, {"color": f"C{number}"}) for number, outcome in enumerate(policies)]
    lines += [
        (results.stock, {"color": "0.55", "linestyle": "-."}),
        (results.best_fixed, {"color": "0.35", "linestyle": ":"}),
        (results.oracle, {"color": "black", "linestyle": "--"}),
    ]
    with matplotlib.rc_context({"text.parse_math": False, "lines.linewidth": 1.2}):
        figure = Figure(figsize=(11, 9), layout="constrained")
        throughput, arms, regret = figure.subplots(3, sharex=True)
        figure.suptitle(printable(f"{results.scenario} (simulated)"))
        handles = []
        for outcome, style in lines:
            handles += throughput.plot(results.points, _bits_per_second(results, outcome), **style)
            mean = outcome.regret.mean(axis=0)
            regret.plot(results.points, mean, **style)
            if len(outcome.regret) > 1:
                spread = margin(outcome.regret)
                regret.fill_between(results.points, mean - spread, mean + spread, alpha=0.15, lw=0, **style)
        throughput.set(title="Throughput in the first run, without noise", ylim=(0, None))
        throughput.yaxis.set_major_formatter(EngFormatter("bit/s"))
        _draw_arms(arms, policies)
        top = HEADROOM * policies[-1].regret_seconds
        regret.set(title="Cumulative regret, with 95% intervals", xlabel="step", ylim=(0, top or None))
        regret.yaxis.set_major_formatter(EngFormatter("s"))
        names = [printable(outcome.name) for outcome, _ in lines]
        figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path)


def _bits_per_second(results: Results, outcome: Score) -> NDArray:
    """Over the steps from each point to the next."""
    starts = np.concatenate([[0], results.points[:-1]])
    return 8 * np.add.reduceat(results.step_nbytes, starts) / np.add.reduceat(outcome.step_seconds, starts)


def _draw_arms(axes: Axes, policies: list[Score]) -> None:
    """A row for each arm, and within it a lane for each policy."""
    names = sorted({arm for outcome in policies for arm in outcome.step_arms})
    rows = {arm: row for row, arm in enumerate(names)}
    lane = 0.8 / len(policies)
    for number, outcome in enumerate(policies):
        chosen = np.array([rows[arm] for arm in outcome.step_arms])
        starts = np.flatnonzero(np.diff(chosen, prepend=-1))
        lengths = np.diff(starts, append=len(chosen))
        for row in np.unique(chosen):
            spells = np.column_stack([starts + 0.5, lengths])[chosen[starts] == row].tolist()
            # The edge keeps a single step visible in a long run.
            axes.broken_barh(
                spells, (row - 0.4 + number * lane, lane), color=f"C{number}", lw=0.4, snap=False
            )
    axes.set_yticks(range(len(names)), [printable(name) for name in names])
    axes.hlines(np.arange(len(names) - 1) + 0.5, 0, len(chosen), color="0.9", lw=0.8)
    axes.set(title="Arm of each step's largest call, in the first run", ylim=(len(names) - 0.5, -0.5))
