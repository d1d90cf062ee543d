"""Draws throughput and the chosen arm over time, as an SVG image."""

import io
from collections import Counter
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dynamiccl.observe.history import Series
from dynamiccl.observe.wording import printable

MAX_POINTS = 600
MAX_LANES = 8
MAX_LABEL_CHARACTERS = 24
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}
BLUE, GREY, RED = "#1f63b5", "#777777", "#c2410c"


def chart(series: Series, change_times: list[float], start: float, seconds: float) -> bytes:
    picks = _thinned(len(series.times))
    unit, unit_seconds = ("hours", 3600) if seconds > 10_800 else ("seconds", 1)
    times = (np.array([series.times[i] for i in picks]) - start) / unit_seconds
    arms = [series.arms[i] for i in picks]
    lanes = [arm for arm, _ in Counter(arms).most_common(MAX_LANES)]
    labels = [printable(arm)[:MAX_LABEL_CHARACTERS] for arm in lanes] + ["other"] * (set(arms) > set(lanes))

    with matplotlib.rc_context(STYLE):
        heights = [2.0, 0.15 + 0.2 * len(labels)]
        figure = Figure(figsize=(9.5, sum(heights) + 0.9), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=heights)
        for values, label, color, line in (
            (series.throughputs, "arm in use", BLUE, "-"),
            (series.stock_throughputs, "stock, as last measured", GREY, "--"),
        ):
            bits = 8 * np.array([values[i] for i in picks])
            top.plot(times, bits, line, color=color, label=label, marker="." if len(picks) < 60 else "")
        if change_times:
            marks = (np.array(change_times)[_thinned(len(change_times))] - start) / unit_seconds
            where = top.get_xaxis_transform()
            top.plot(marks, [0.97] * len(marks), "v", color=RED, transform=where, label="detected change")
        top.set_ylim(0, 1.1 * max(top.get_ylim()[1], 1))
        top.yaxis.set_major_formatter(EngFormatter("bit/s"))
        top.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        rows = [lanes.index(arm) if arm in lanes else len(lanes) for arm in arms]
        bottom.plot(times, rows, "s", color=BLUE, markersize=4)
        bottom.set_yticks(range(len(labels)), labels)
        bottom.set_ylim(len(labels) - 0.4, -0.6)
        bottom.set_xlim(0, 1.01 * max(seconds, 1e-3) / unit_seconds)
        bottom.set_xlabel(f"{unit} into the run")
        for axes in top, bottom:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _thinned(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)
