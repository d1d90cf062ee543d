"""CPU time of one select plus one update with 16 arms, for each policy in each kind of world."""

import argparse
import time

from policies_worlds import KINDS, World

from dynamiccl.bandit import POLICIES, Controller

SEEDS = 5


def microseconds(spec, kind):
    seconds = steps = 0
    for seed in range(SEEDS):
        world = World.make("mesh", kind, seed)
        throughputs = (1 / world.seconds / world.noise[:, None]).tolist()
        controller = Controller(range(16), spec, seed=seed)
        start = time.process_time()
        for row in throughputs:
            arm = controller.select()
            controller.update(arm, row[arm])
        seconds += time.process_time() - start
        steps += len(throughputs)
    return 1e6 * seconds / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="default: all")
    print(f"| µs | {' | '.join(KINDS)} |\n{'|---' * (1 + len(KINDS))}|")
    for spec in parser.parse_args().policy or POLICIES:
        print(f"| {spec} | {' | '.join(f'{microseconds(spec, kind):.1f}' for kind in KINDS)} |")


if __name__ == "__main__":
    main()
