"""The cost model, which the simulator runs on, against each arm pinned on the testbed."""

from benchmarks.harness import DYNAMICCL, cluster, even, launch, racks, show
from dynamiccl.plans import STOCK, Planner
from dynamiccl.units import time_text

NBYTES = 4 << 20
ARMS = "direct", "ring", "hier"
NETWORKS = {
    "4 interleaved": racks([0, 1, 0, 1]),
    "5 over 3 racks": racks([0, 1, 2, 0, 1], "400 Mbit/s"),
    "one slow host": even(4, ["1 Gbit/s", "200 Mbit/s", "1 Gbit/s", "1 Gbit/s"]),
}


def measure(name, network):
    measured = {}
    with cluster(network) as bed:
        for arm in ARMS:
            (row,) = launch(
                bed, [*DYNAMICCL, "bench", "--json", "--seconds=0.1", f"--sizes={NBYTES}B", "--arm", arm]
            )
            measured |= {STOCK: row["stock"]["seconds"], arm: row["tuned"]["seconds"]}
    predicted = {arm: Planner(bed.topology).seconds(arm, "all_reduce", NBYTES) for arm in measured}
    cells = [
        f"{time_text(seconds)} ({predicted[arm] / seconds - 1:+.0%})" for arm, seconds in measured.items()
    ]
    return name, *cells, f"{min(measured, key=measured.get)}, {min(predicted, key=predicted.get)}"


if __name__ == "__main__":
    rows = [measure(name, network) for name, network in NETWORKS.items()]
    show("Testbed time (the model's error)", ["network", STOCK, *ARMS, "best: testbed, model"], rows)
