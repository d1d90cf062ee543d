"""Finds the first way in which one outcome of a program differs from stock's."""

from typing import NamedTuple


class Difference(NamedTuple):
    kind: str
    text: str
    where: str | None = None


def compare(program, stock, ours):
    """The cause comes before its effects: a wrong result, then a hang or an exit, then what is missing."""
    return (
        _wrong_result(stock, ours)
        or wrong_ending(program, ours)
        or _missing_result(stock, ours)
        or _wrong_output(program, stock, ours)
    )


def wrong_ending(program, outcome):
    """Every program says how it ends under stock, so this also shows when stock's own run went wrong."""
    codes, expected = outcome.exit_codes, program["exit_codes"]
    if None in codes:
        rank = codes.index(None)
        last = next(reversed(outcome.results[rank]), None)
        return Difference("hang", f"rank {rank} hung after step {last}; exit codes {codes}", last)
    if expected is None:
        return None if any(codes) else Difference("error", "the ranks' sizes differ, and no rank failed")
    return None if codes == expected else Difference("exit", f"exit codes {codes}, and not {expected}")


def _wrong_result(stock, ours):
    wrong = []
    for rank, (expected, got) in enumerate(zip(stock.results, ours.results, strict=True)):
        for position, (where, value) in enumerate(got.items()):
            if where not in expected or value != expected[where]:
                wrong.append((position, rank, where, expected.get(where, "nothing"), value))
                break
    if not wrong:
        return None
    _, rank, where, expected, value = min(wrong)
    kind = "error" if "raised " in f"{expected} {value}" else "value"
    return Difference(kind, f"rank {rank} at step {where}\n  stock: {expected}\n  ours:  {value}", where)


def _missing_result(stock, ours):
    for rank, (expected, got) in enumerate(zip(stock.results, ours.results, strict=True)):
        for where in expected:
            if where not in got:
                return Difference("missing", f"rank {rank} never finished step {where}", where)
    return None


def _wrong_output(program, stock, ours):
    if program["rank_fails"]:
        return None
    for rank, (expected, got) in enumerate(zip(stock.outputs, ours.outputs, strict=True)):
        for mark in "dynamiccl:", "Traceback (most recent call last)":
            if got.count(mark) > expected.count(mark):
                return Difference("output", f"rank {rank} printed {mark!r}, which stock does not")
    return None
