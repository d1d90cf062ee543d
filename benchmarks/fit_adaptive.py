"""Fits the default policy's constants, starting from those in `dynamiccl.constants.Fitted`.

Each generation plays random nudges of all constants, both ways, on new worlds, and steps against the mean
slope. Regret is noisy, so the result is the mean of the last third. It never sees the shape `families`, or
the seeds that `policies.py` reports on.
"""

import argparse
from dataclasses import asdict
from multiprocessing import Pool

import numpy as np
from policies_worlds import KINDS, SHAPES, World

from dynamiccl.bandit import Controller
from dynamiccl.constants import FITTED

START = asdict(FITTED)
FITTED_SHAPES = ("mesh", "routes")
SEEDS = 1000
# Unseen improvements are the hardest kind, and those that cost a job most.
WEIGHTS = np.array([1.6 if kind == "silent" else 1 for kind in KINDS])
# In logarithms. Regret is far more sensitive to the two thresholds than to the rest.
NUDGES = np.array([0.1 if name in ("outlier_sigmas", "surprise_share") else 0.45 for name in START])
PAIRS, WORLDS_OF_EACH_KIND, STEP = 40, 3, 1.0


def clearing(rng, network, steps):
    """Once or twice, a link that was congested from the start clears, and its arms gain together."""
    slowdowns = np.ones((steps, network.loads.shape[1]))
    for at in sorted(rng.integers(steps // 6, steps * 5 // 6, rng.integers(1, 3)), reverse=True):
        used = np.flatnonzero(network.loads[network.seconds(slowdowns[0]).argmin()])
        slowdowns[:at, rng.choice(used)] = rng.uniform(2, 5)
    return network.seconds(slowdowns)


def world(rng, kind):
    """Half are varied: in how far apart the arms are, in noise, and in how an arm improves unseen."""
    shape = rng.choice(FITTED_SHAPES)
    plain = World.make(shape, kind, rng.integers(SEEDS))
    if rng.random() < 0.5:
        return plain
    seconds = clearing(rng, *SHAPES[shape](rng)) if kind == "silent" and rng.random() < 0.5 else plain.seconds
    return World.noisy(seconds ** rng.uniform(0.8, 1.5), rng, rng.choice([0.04, 0.1, 0.1, 0.1, 0.15]))


def percent_lost(logs, worlds):
    for (name, value), log in zip(START.items(), logs, strict=True):
        setattr(FITTED, name, value * float(np.exp(log)))
    controllers = [Controller(range(each.seconds.shape[1])) for each in worlds]
    regrets = [
        each.regret(player.select, player.update) for each, player in zip(worlds, controllers, strict=True)
    ]
    return 100 * np.average(np.reshape(regrets, (len(KINDS), -1)).mean(axis=1), weights=WEIGHTS)


def slope(logs, seed):
    rng = np.random.default_rng(seed)
    worlds = [world(rng, kind) for kind in KINDS for _ in range(WORLDS_OF_EACH_KIND)]
    direction = rng.normal(size=len(START))
    up, down = (percent_lost(logs + sign * NUDGES * direction, worlds) for sign in (1, -1))
    return direction * np.clip(up - down, -2, 2) / 2, (up + down) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=400, help="each takes 30 s of CPU (default: 400)")
    generations, path = parser.parse_args().generations, [np.zeros(len(START))]
    with Pool() as pool:
        for generation in range(generations):
            slopes, losses = zip(
                *pool.starmap(slope, [(path[-1], [generation, n]) for n in range(PAIRS)]), strict=True
            )
            path.append(path[-1] - STEP * NUDGES * np.mean(slopes, axis=0))
            print(f"generation {generation}: {np.mean(losses):.2f}% lost", flush=True)
    for (name, value), log in zip(START.items(), np.mean(path[-1 - generations // 3 :], axis=0), strict=True):
        print(f"{name}: float = {value * np.exp(log):.2g}")


if __name__ == "__main__":
    main()
