"""Judges many seeds, several at a time, and prints each difference as soon as it is found."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from tests.programs.generator.program import generate
from tests.programs.report import describe
from tests.programs.verdict import judge


@dataclass
class Totals:
    programs: int = 0
    programs_with_plans: int = 0
    calls: int = 0
    plans: int = 0
    differences: dict = field(default_factory=dict)
    """Each kind's seeds."""
    excused: Counter = field(default_factory=Counter)

    def add(self, seed, verdict):
        self.programs += 1
        self.programs_with_plans += verdict.ours.plans > 0
        self.calls += verdict.ours.calls
        self.plans += verdict.ours.plans
        if verdict.excuse:
            self.excused[verdict.excuse] += 1
        elif verdict.difference:
            self.differences.setdefault(verdict.difference.kind, []).append(seed)

    def __str__(self):
        lines = [
            f"{self.programs} programs, {self.programs_with_plans} of them with plans",
            f"{self.calls} calls, {self.plans} on plans (summed over the ranks)",
            f"{sum(map(len, self.differences.values()))} differences",
            *(f"  {kind}: seeds {sorted(seeds)}" for kind, seeds in self.differences.items()),
            f"{self.excused.total()} excused",
            *(f"  {count} because {excuse}" for excuse, count in self.excused.items()),
        ]
        return "\n".join(lines)


def sweep(runner, seeds, jobs, cache=None, enable=True):
    def one(seed):
        program = generate(seed)
        return seed, program, judge(runner, program, cache, enable)

    totals, pool = Totals(), ThreadPoolExecutor(jobs)
    try:
        for done in as_completed(pool.submit(one, seed) for seed in seeds):
            seed, program, verdict = done.result()
            totals.add(seed, verdict)
            if verdict.difference or verdict.excuse:
                print(describe(seed, program, verdict), flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return totals
