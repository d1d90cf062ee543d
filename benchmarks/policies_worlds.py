"""Worlds for comparing policies: arms that share links, and five ways in which the links change."""

from dataclasses import dataclass

import numpy as np

KINDS = ("steady", "abrupt", "silent", "drift", "periodic")
NOISE = 0.1
SPIKE_RATE = 0.02


@dataclass
class Network:
    """An arm's time is its latency plus the `norm` of its links' times: 1 adds them, ∞ takes the slowest."""

    loads: np.ndarray  # arms × links
    latencies: np.ndarray
    norm: float

    def seconds(self, slowdowns):
        return self.latencies + np.linalg.norm(slowdowns[..., None, :] * self.loads, self.norm, axis=-1)


def mesh(rng):
    """16 arms, each over two or three of 4 to 8 links."""
    links = rng.integers(4, 9)
    loads = np.zeros((16, links))
    for row in loads:
        used = rng.choice(links, rng.integers(2, 4), replace=False)
        row[used] = rng.dirichlet([3] * len(used)) * np.exp(rng.uniform(0, rng.uniform(0.7, 1.5)))
    return Network(loads, rng.uniform(0.05, 0.2, 16), rng.choice([1, np.inf])), 3000


def families(rng):
    """3 to 5 plans at 4 chunk sizes each. A plan's arms share its links; all arms share the hosts' own."""
    plans, links = rng.integers(3, 6), rng.integers(3, 7)
    used = rng.random((plans, links)) < 0.35
    used[np.arange(plans), rng.permutation(np.arange(plans) % links)] = True
    loads = np.column_stack([used * rng.lognormal(0, 0.35, used.shape), np.full(plans, 0.3)])
    loads = loads.repeat(4, axis=0) * rng.lognormal(0, 0.15, (4 * plans, 1))
    return Network(loads, rng.uniform(0.02, 0.3, 4 * plans), 3), rng.integers(2000, 5000)


def routes(rng):
    """12 to 20 arms, each as slow as the most congested of the one to three links that it uses."""
    arms, links = rng.integers(12, 21), rng.integers(4, 7)
    loads = np.zeros((arms, links))
    for row in loads:
        row[rng.choice(links, rng.integers(1, 4), replace=False)] = rng.uniform(1, 2.5)
    return Network(loads, np.zeros(arms), np.inf), rng.integers(2000, 5000)


SHAPES = {"mesh": mesh, "families": families, "routes": routes}


def steady(rng, network, steps):
    return network.seconds(np.ones((steps, network.loads.shape[1])))


def abrupt(rng, network, steps):
    """Every 300 to 900 steps, other links become congested by 2 to 5 times, and the rest recover."""
    slowdowns = np.ones((steps, network.loads.shape[1]))
    at = 0
    while (at := at + rng.integers(300, 900)) < steps:
        slowdowns[at:] = 1
        links = rng.choice(slowdowns.shape[1], rng.integers(1, 3), replace=False)
        slowdowns[at:, links] = rng.uniform(2, 5, len(links))
    return network.seconds(slowdowns)


def silent(rng, network, steps):
    """Once or twice, a random arm comes to take 60 to 85% of the best arm's time, which does not change.

    Links that the best arm does not use speed up where that is enough; otherwise the arm changes alone.
    """
    slowdowns = np.ones(network.loads.shape[1])
    own = np.ones(len(network.loads))
    seconds = steady(rng, network, steps)
    for at in np.sort(rng.integers(steps // 6, steps * 5 // 6, rng.integers(1, 3))):
        now = seconds[at]
        best, goal = now.argmin(), now.min() * rng.uniform(0.6, 0.85)
        for factor in np.geomspace(1, 0.25, 30):
            faster = np.where(network.loads[best] > 0, slowdowns, slowdowns * factor)
            if (own * network.seconds(faster)).min() <= goal:
                slowdowns = faster
                break
        else:
            arm = rng.choice(np.delete(np.arange(len(now)), best))
            own[arm] *= goal / now[arm]
        seconds[at:] = own * network.seconds(slowdowns)
    return seconds


def drift(rng, network, steps):
    """Each link's slowdown glides between random levels of 1 to 4, reached every 500 to 1,500 steps."""
    levels = []
    for _ in range(network.loads.shape[1]):
        knots = np.arange(0, steps + 1500, rng.integers(500, 1500))
        levels.append(np.interp(np.arange(steps), knots, rng.uniform(0, np.log(4), len(knots))))
    return network.seconds(np.exp(np.column_stack(levels)))


def periodic(rng, network, steps):
    """Another job loads the best arm's busiest link, and perhaps one more, every 200 to 800 steps."""
    slowdowns = np.ones((steps, network.loads.shape[1]))
    busiest = network.loads[network.seconds(slowdowns[0]).argmin()].argmax()
    wave = np.sin(2 * np.pi * (np.arange(steps) / rng.uniform(200, 800) + rng.random()))
    load = (wave > rng.uniform(-0.3, 0.5)) if rng.random() < 0.5 else (1 + wave) / 2
    for link in (busiest, rng.integers(slowdowns.shape[1]))[: rng.integers(1, 3)]:
        slowdowns[:, link] = 1 + rng.uniform(1, 3) * load
    return network.seconds(slowdowns)


@dataclass
class World:
    seconds: np.ndarray  # steps × arms, without noise
    noise: np.ndarray  # the factor on each step's measured time

    @classmethod
    def make(cls, shape, kind, seed):
        rng = np.random.default_rng([list(SHAPES).index(shape), KINDS.index(kind), seed])
        network, steps = SHAPES[shape](rng)
        change = {change.__name__: change for change in (steady, abrupt, silent, drift, periodic)}[kind]
        return cls.noisy(change(rng, network, steps), rng, NOISE)

    @classmethod
    def noisy(cls, seconds, rng, sigma):
        spikes = np.where(rng.random(len(seconds)) < SPIKE_RATE, rng.uniform(2, 6, len(seconds)), 1)
        return cls(seconds, rng.lognormal(0, sigma, len(seconds)) * spikes)

    def regret(self, select, update):
        """Time spent over the oracle's, as a fraction. Throughput is 1 at the best that any arm ever is."""
        chosen = []
        for row in (self.seconds.min() / self.seconds / self.noise[:, None]).tolist():
            arm = select()
            update(arm, row[arm])
            chosen.append(arm)
        return self.seconds[np.arange(len(chosen)), chosen].sum() / self.seconds.min(axis=1).sum() - 1
