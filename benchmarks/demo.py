"""Trains a small transformer with DDP, on stock and then tuned, and prints both times."""

from rich.progress import Progress

from benchmarks.harness import cluster, racks, train
from simulators.testbed import available

STEPS = 80


def main():
    if available():
        network = racks([0, 1, 0, 1])
        print("Four hosts with 4 Gbit/s links, placed alternately in two racks with 250 Mbit/s uplinks.")
    else:
        network = 4
        print("Network namespaces are unavailable here, so four ranks run on loopback, with less to win.")
    results = {}
    with cluster(network) as where:
        for name, flags in ("stock", None), ("tuned", ""):
            with Progress(transient=True) as progress:
                task = progress.add_task(name, total=STEPS)
                results[name] = result = train(
                    where, f"--steps {STEPS}", flags, lambda _, task=task: progress.advance(task)
                )
            print(
                f"{name}: {STEPS} steps in {result['seconds']:.1f} s, final loss {result['loss']:.5f}",
                flush=True,
            )
    print(f"speed-up: {results['stock']['seconds'] / results['tuned']['seconds']:.2f}x")


if __name__ == "__main__":
    main()
