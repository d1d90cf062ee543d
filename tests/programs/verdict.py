"""Runs one program both ways, and decides whether a difference is stock's own doing."""

from dataclasses import dataclass

from tests.programs.compare import Difference, compare, wrong_ending
from tests.programs.runner import Outcome

STOCK_RERUNS = 4

# Everything that is ever excused. dynamiccl runs once, and only a run of stock can excuse its outcome.
STOCK_FAILED = "stock failed once, and a rerun of stock agrees with dynamiccl"
STOCK_VARIES = "stock varies: a rerun of stock gave dynamiccl's outcome"
STOCK_CRASHES = "stock varies: both crash with the same signal, and dynamiccl's results are all right"


@dataclass
class Verdict:
    stock: Outcome
    ours: Outcome
    difference: Difference | None = None
    excuse: str | None = None


def judge(runner, program, cache=None, enable=True):
    """With `enable` false, stock runs against stock, which shows whether programs are deterministic."""
    stock = (cache and cache.get(program)) or runner.run(program, enable=False)
    ours = runner.run(program, enable)
    verdict = decide(program, stock, ours, lambda: runner.run(program, enable=False))
    if cache and not wrong_ending(program, verdict.stock):
        cache.put(program, verdict.stock)
    return verdict


def decide(program, stock, ours, rerun_stock):
    runs = [stock]
    while wrong_ending(program, stock):
        if len(runs) > STOCK_RERUNS:
            text = f"the program fails under stock: {wrong_ending(program, stock).text}"
            return Verdict(stock, ours, Difference("invalid program", text))
        runs.append(stock := rerun_stock())
    if not (difference := compare(program, stock, ours)):
        return Verdict(stock, ours, excuse=STOCK_FAILED if len(runs) > 1 else None)

    runs += [rerun_stock() for _ in range(STOCK_RERUNS)]
    for run in runs:
        if _same(program, run, ours):
            return Verdict(stock, ours, difference, STOCK_VARIES)
        # Which rank crashes is chance. A crash of stock's excuses no wrong or missing result.
        crashes = _signals(program, ours)
        if crashes and crashes <= _signals(program, run) and _only_crashed(program, stock, ours):
            return Verdict(stock, ours, difference, STOCK_CRASHES)
    return Verdict(stock, ours, difference)


def _same(program, run, ours):
    if None in ours.exit_codes or wrong_ending(program, run):
        return (run.exit_codes, run.results) == (ours.exit_codes, ours.results)
    return not compare(program, run, ours)


def _signals(program, outcome):
    pairs = zip(outcome.exit_codes, program["exit_codes"] or outcome.exit_codes, strict=True)
    return {code for code, expected in pairs if code and code < 0 and code != expected}


def _only_crashed(program, stock, ours):
    pairs = zip(ours.exit_codes, program["exit_codes"], strict=True)
    return ours.results == stock.results and all(
        code == expected or (code or 0) < 0 for code, expected in pairs
    )
