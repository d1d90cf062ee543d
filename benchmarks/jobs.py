"""Whole jobs, stock and tuned, from `init_process_group` on: `python -m benchmarks.jobs [CASE]...`"""

import tempfile
from functools import partial
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, median, stdev

from matplotlib.figure import Figure

from benchmarks.harness import chosen, cluster, even, racks, train

PAIRS, T_95 = 4, 3.182


def compare(network, flags):
    with cluster(network) as where:
        stock, tuned = train(where, flags, None), train(where, flags, "")
    return _versus(stock, tuned)


def _versus(stock, tuned):
    return (
        f"{stock['nbytes'] / 1e6:.1f} MB of gradients; "
        f"stock {stock['seconds']:.1f} s, tuned {tuned['seconds']:.1f} s: "
        f"{stock['seconds'] / tuned['seconds']:.2f}x; final loss {stock['loss']:.6f} and {tuned['loss']:.6f}"
    )


def moving_uplink(steps_each=35):
    """The best plan for each stretch is what a job settles on when it starts on that network."""
    flags = "--model mlp --width 500"

    def slow_down(bed, slow):
        for rack in range(3):
            bed.set_uplink(rack, "200 Mbit/s" if rack == slow else "1 Gbit/s")

    def run(bed, tuned):
        def on_line(line):
            if line in (str(steps_each), str(2 * steps_each)):
                slow_down(bed, int(line) // steps_each)

        slow_down(bed, 0)
        return train(bed, f"{flags} --steps {3 * steps_each}", tuned, on_line)

    with cluster(racks([0, 1, 2, 0, 2, 1])) as bed:
        stock, tuned = run(bed, None), run(bed, "")
        _plot(stock, tuned, steps_each)
        ratios = []
        for slow in 1, 2:
            slow_down(bed, slow)
            best = median(train(bed, f"{flags} --steps 30", "--summary off")["steps"][15:])
            ratios.append(median(tuned["steps"][slow * steps_each + 9 :][:5]) / best)
    after = " and ".join(f"{ratio:.2f}" for ratio in ratios)
    return f"{_versus(stock, tuned)}; steps 10 to 14 after each change take {after} of the best plan's"


def _plot(stock, tuned, steps_each):
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    axes = figure.subplots()
    for name, run, colour in ("stock", stock, "grey"), ("dynamiccl", tuned, "tab:blue"):
        axes.plot(range(1, len(run["steps"]) + 1), run["steps"], color=colour, label=name)
    for change in 1, 2:
        axes.axvline(
            change * steps_each, color="tab:red", linestyle=":", label="the slow uplink moves" * (change == 1)
        )
    axes.set(
        xlabel="step", ylabel="seconds", ylim=0, title="DDP on the testbed: 6 ranks scattered over 3 racks"
    )
    axes.legend(ncols=3, loc="lower center", frameon=False, borderpad=0)
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/drift.png", dpi=110)


def no_harm(network, flags):
    logs = []
    with cluster(network) as where:
        for pair in range(PAIRS):
            order = [None, "--summary off"][:: 1 if pair % 2 else -1]
            seconds = {tuned: train(where, flags, tuned)["seconds"] for tuned in order}
            logs.append(log(seconds[None] / seconds["--summary off"]))
    mean, error = fmean(logs), T_95 * stdev(logs) / sqrt(PAIRS)
    interval = f"{exp(mean - error):.3f} to {exp(mean + error):.3f}"
    return f"stock {seconds[None]:.0f} s; {exp(mean):.3f}x, 95% interval {interval}"


def warm_start():
    with cluster(racks([0, 1, 0, 1])) as bed, tempfile.TemporaryDirectory() as folder:
        cold, warm = (
            train(bed, "--steps 25", f"--summary off --profile {folder}/p.json")["steps"] for _ in range(2)
        )
    return "; ".join(
        f"{name}: steps 1 to 3 take {[round(step / median(cold[12:]), 2) for step in steps[:3]]} of settled"
        for name, steps in (("cold", cold), ("warm", warm))
    )


CASES = {
    "ddp": partial(compare, racks([0, 1, 0, 1]), "--steps 120"),
    "ddp-contiguous": partial(compare, racks([0, 0, 1, 1]), "--steps 50"),
    "ddp-5": partial(compare, racks([0, 1, 1, 0, 1]), "--model mlp --width 555 --steps 50"),
    "ddp-6": partial(compare, racks([0, 1, 2, 1, 0, 2]), "--model mlp --width 555 --steps 50"),
    "fsdp": partial(compare, racks([0, 1, 0, 1]), "--fsdp --steps 40"),
    "fsdp-5": partial(compare, racks([0, 1, 1, 0, 1]), "--fsdp --model mlp --width 555 --steps 30"),
    "moving-uplink": moving_uplink,
    "warm-start": warm_start,
    "even": partial(no_harm, even(4), "--steps 310"),
    "compute-bound": partial(no_harm, 2, "--batch 48 --steps 310"),
}

if __name__ == "__main__":
    for name, case in chosen(CASES).items():
        print(f"{name}: {case()}", flush=True)
