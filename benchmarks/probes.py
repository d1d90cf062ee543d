"""How right a probe is on seeded networks: `python -m benchmarks.probes [FIRST LAST [SLOWER]]`"""

import sys
import tempfile
from itertools import permutations
from statistics import median

from pydantic import TypeAdapter

from benchmarks.harness import HERE, cluster, launch, show
from benchmarks.networks import cuts, draw
from dynamiccl.network.topology import Topology


def probe(network):
    with cluster(network) as bed, tempfile.TemporaryDirectory() as folder:
        result = launch(bed, [sys.executable, HERE / "probe_member.py", f"{folder}/entry"])
    return bed.topology, TypeAdapter(Topology).validate_python(result["topology"]), result["seconds"]


def bottleneck_error(truth, found):
    """The largest, over the paths that are within a tenth of the slowest."""
    rates = {pair: truth.path_rate(*pair) for pair in permutations(range(truth.hosts), 2)}
    slowest = [pair for pair, rate in rates.items() if rate < 1.1 * min(rates.values())]
    return max((found.path_rate(*pair) / rates[pair] - 1 for pair in slowest), key=abs)


if __name__ == "__main__":
    first, last, *slower = map(int, sys.argv[1:] or (1000, 1049))
    results = []
    for seed in range(first, last + 1):
        shape, network = draw(seed, *slower)
        truth, found, seconds = probe(network)
        results.append(
            (seed, shape, truth.hosts, cuts(found) == cuts(truth), bottleneck_error(truth, found), seconds)
        )
    rows = [(*start, f"{error:+.1%}", f"{seconds:.2f} s") for *start, error, seconds in results]
    show("Probes", ("seed", "shape", "hosts", "structure is right", "bottleneck's error", "time"), rows)
    *_, right, errors, seconds = zip(*results, strict=True)
    errors = sorted(map(abs, errors))
    within = sum(each <= 0.1 for each in errors)
    print(f"structure: right in {sum(right)} of {len(results)}")
    print(f"bottlenecks: within 10% in {within}, median error {median(errors):.1%}, worst {errors[-1]:.1%}")
    print(f"time: median {median(seconds):.2f} s, longest {max(seconds):.2f} s")
