"""Long, deep and multi-homed networks, against the wire: `python -m benchmarks.wire [CASE]...`"""

from functools import partial
from itertools import accumulate
from statistics import fmean, median
from threading import Timer

import psutil

from benchmarks.harness import both, chosen, cluster, even, racks, sites, train
from benchmarks.open_mpi import best_of_open_mpi
from dynamiccl.plans import wire_limit_seconds
from dynamiccl.units import time_text

CONNECTIONS = 8


def calls(bed, flags, tuned, **options):
    return train(bed, flags, tuned, script="calls.py", **options)


def settled_seconds(steps):
    """Over the second half. Sites take turns to end first, so steps are averaged in pairs."""
    late = steps[len(steps) // 2 :]
    return median(map(fmean, zip(late[::2], late[1::2], strict=False)))


def settled(network, nbytes, steps, collective="all_reduce"):
    flags = f"--collective {collective} --nbytes"
    with cluster(network) as bed:
        wire, busy = wire_limit_seconds(bed.topology, nbytes, collective), []
        tuned = calls(
            bed,
            f"{flags} {nbytes} --steps {steps}",
            "--summary off",
            on_line=lambda _: busy.append(psutil.cpu_percent()),
        )
        own = settled_seconds(tuned["steps"])
        text = f"wire {time_text(wire)}, tuned {time_text(own)} ({own / wire - 1:+.1%})"
        text += f", cores {median(busy):.0f}% busy"
        stock = calls(bed, f"{flags} {nbytes} --steps 4", None)
        # Gloo gives each call one connection, so the message is cut into a call for each.
        names = ",".join(
            [bed.environment(0)["GLOO_SOCKET_IFNAME"]] * (CONNECTIONS // bed.topology.interfaces)
        )
        cut = f"{flags} {nbytes / CONNECTIONS} --buckets {CONNECTIONS} --steps 8"
        several = calls(bed, cut, None, prefix=["env", f"GLOO_SOCKET_IFNAME={names}"])
        mpi, settings = best_of_open_mpi(bed, int(nbytes), collective)
    assert stock["checksum"] == tuned["checksum"], "the results differ"
    others = {
        "stock": settled_seconds(stock["steps"]),
        f"stock with {CONNECTIONS} connections": settled_seconds(several["steps"]),
        f"Open MPI ({settings})": mpi,
    }
    return "; ".join(
        [text, *(f"{name} {time_text(seconds)} ({seconds / own:.2f}x)" for name, seconds in others.items())]
    )


def whole(network, flags, script="calls.py", drop_at=None):
    """With `drop_at`, the first uplink drops for 5 s after that step."""

    def on_line(line):
        if line == str(drop_at):
            bed.cut(uplink=0)
            Timer(5, bed.restore).start()

    with cluster(network) as bed:
        stock, tuned = both(bed, script, flags, on_line)
    assert stock.get("checksum") == tuned.get("checksum"), "the results differ"
    assert abs(stock.get("loss", 0) - tuned.get("loss", 0)) < 1e-4, "the losses differ"
    gains = accumulate(theirs - ours for theirs, ours in zip(stock["steps"], tuned["steps"], strict=True))
    behind = [step for step, gain in enumerate(gains, 1) if gain < 0]
    ratio, last = stock["seconds"] / tuned["seconds"], max(behind, default=0)
    times = f"stock {stock['seconds']:.1f} s, tuned {tuned['seconds']:.1f} s"
    return f"{times}: {ratio:.2f}x; last behind at step {last}"


TWO_INTERFACES = even(2, "400 Mbit/s", interfaces=2)
EIGHT_BUCKETS = "--model mlp --width 1000 --layers 7 --bucket-mb 3"
CASES = {
    "2-sites": partial(settled, sites(2, 70), 60e6, 40),
    "2-sites-of-2": partial(settled, sites(4, 50), 32e6, 70),
    "2-sites-of-2-slower": partial(settled, sites(4, 50, "500 Mbit/s"), 16e6, 70),
    "three-tier": partial(settled, "three-tier", 8e6, 40),
    "2-interfaces": partial(settled, TWO_INTERFACES, 32e6, 24),
    "fast-uplinks": partial(settled, racks([0, 1, 0, 1], "2 Gbit/s"), 25e6, 100),
    "fast-uplinks-slower": partial(settled, racks([0, 1, 0, 1], "1 Gbit/s"), 25e6, 60),
    "all-gather": partial(settled, even(2), 32e6, 60, "all_gather"),
    "slow-host": partial(settled, even(5, ["2 Gbit/s"] * 3 + ["200 Mbit/s", "2 Gbit/s"]), 8 << 20, 40),
    "ten-calls": partial(whole, sites(2, 70), "--nbytes 60e6 --steps 10"),
    "ddp-20ms": partial(whole, sites(2, 20), "--steps 30", "train.py"),
    "ddp-2-interfaces": partial(whole, TWO_INTERFACES, f"{EIGHT_BUCKETS} --steps 40", "train.py"),
    "by-hand": partial(whole, racks([0, 1, 0, 1]), "--nbytes 8e6 --steps 30 --torchft"),
    "loss-far": partial(whole, sites(2, 20, "200 Mbit/s", cross_loss=0.01), "--nbytes 8e6 --steps 20"),
    "loss-near": partial(whole, racks([0, 1, 0, 1], cross_loss=0.01), "--nbytes 4e6 --steps 30"),
    "loss-even": partial(whole, even(2, "200 Mbit/s", loss=0.01), "--nbytes 4e6 --steps 80"),
    "drop-far": partial(whole, sites(2, 20, "400 Mbit/s"), "--nbytes 8e6 --steps 30", drop_at=10),
    "drop-near": partial(whole, racks([0, 1, 0, 1]), "--nbytes 4e6 --steps 30", drop_at=10),
}

if __name__ == "__main__":
    for name, case in chosen(CASES).items():
        print(f"{name}: {case()}", flush=True)
