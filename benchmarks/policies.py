"""Time lost against an oracle, in simulation, by our policies and by peers tuned in hindsight."""

import argparse
import contextlib
import hashlib
import io
import shelve
from pathlib import Path

import numpy as np
from policies_worlds import KINDS, SHAPES, World

from dynamiccl.bandit import POLICIES, Controller

HERE = Path(__file__).parent
# `fit_adaptive.py` uses the seeds below this.
FIRST_SEED = 1000
SCREENING_SEEDS = 3
FINALISTS = 6


def regrets(play, seeds):
    """An array of shapes × kinds × seeds."""
    return np.array([[[play(shape, kind, seed) for seed in seeds] for kind in KINDS] for shape in SHAPES])


def ours(spec):
    def play(shape, kind, seed):
        world = World.make(shape, kind, seed)
        controller = Controller(range(world.seconds.shape[1]), spec, seed=seed)
        return world.regret(controller.select, controller.update)

    return play


def tuned_peers(seeds, cache):
    """Each peer at its best setting. All settings play the first seeds; the most promising play the rest."""
    from policies_peers import PEERS, grid

    def run(peer, settings, seeds):
        def play(shape, kind, seed):
            if (key := repr((peer, settings, shape, kind, seed))) not in cache:
                world = World.make(shape, kind, seed)
                steps, arms = world.seconds.shape
                with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
                    cache[key] = world.regret(*PEERS[peer][0](arms, steps, seed, **settings))
            return cache[key]

        return regrets(play, seeds)

    entries = [(peer, settings) for peer in PEERS for settings in grid(peer)]
    entries.sort(key=lambda entry: run(*entry, seeds[:SCREENING_SEEDS]).mean())
    for peer in PEERS:
        own = [entry for entry in entries if entry[0] == peer]
        finalists = [entry for entry in own if entry is own[0] or entry in entries[:FINALISTS]]
        results = [(settings, run(peer, settings, seeds)) for _, settings in finalists]
        settings, result = min(results, key=lambda pair: pair[1].mean())
        yield f"{peer} ({', '.join(f'{key}={value}' for key, value in settings.items())})", result


def row(name, result):
    by_seed = result.mean(axis=(0, 1))
    margin = 1.96 * by_seed.std(ddof=1) / np.sqrt(len(by_seed))
    cells = [f"{100 * value:.1f}" for value in (*result.mean(axis=(0, 2)), *result.mean(axis=(1, 2)))]
    print(f"| {name} | {' | '.join(cells)} | {100 * result.mean():.1f} ± {100 * margin:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="a policy of ours (default: all)")
    parser.add_argument("--seeds", type=int, default=20, help="worlds of each shape and kind (default: 20)")
    parser.add_argument("--no-peers", action="store_true", help="run without river and SMPyBandits")
    args = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
    columns = ["% over the oracle", *KINDS, *SHAPES, "mean"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = {}
    for spec in args.policy or POLICIES:
        results[spec] = regrets(ours(spec), seeds)
        row(spec, results[spec])
    if args.no_peers:
        return
    sources = ("policies_worlds.py", "policies_peers.py", "policies_requirements.txt")
    digest = hashlib.sha256(b"".join((HERE / name).read_bytes() for name in sources)).hexdigest()[:12]
    (HERE.parent / "build").mkdir(exist_ok=True)
    with shelve.open(str(HERE.parent / "build" / f"peers-{digest}")) as cache:
        peers = sorted(tuned_peers(seeds, cache), key=lambda pair: pair[1].mean())
    for name, result in peers:
        row(name, result)
    spec = min(results, key=lambda spec: results[spec].mean())
    print(f"\n{spec} loses {results[spec].mean() / peers[0][1].mean():.2f} of what the best peer loses")


if __name__ == "__main__":
    main()
