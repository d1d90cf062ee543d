"""Runs the timeouts of the calls in our hands as Gloo would, had it been given them at once."""

from collections.abc import Iterable
from functools import partial
from time import perf_counter

from dynamiccl.control.roll_call import ANSWER_SECONDS
from dynamiccl.control.watchdog import Wait
from dynamiccl.runtime.gloo.call import Call
from dynamiccl.runtime.torch_api import Boxed

GLOO_THREADS = 2
"""Gloo starts this many of a group's calls at a time, and a call's timeout runs from its start."""


def collective_waits(
    pending: Iterable[tuple[int, Call]], progress: float, group_seconds: float, suspects: list[int]
) -> list[Wait]:
    """`pending` are the first calls, by index. A barrier's timeout runs only once it is alone."""
    return [
        Wait(
            index,
            max(call.arrival, progress),
            call.timeout_seconds or group_seconds,
            suspects,
            index + 1 - GLOO_THREADS,
        )
        for index, call in pending
        if call.operator.returns_work and not call.operator.is_barrier
    ]


def monitored_barrier_wait(index: int, call: Call, rank: int, group_seconds: float) -> Wait:
    """It waits for no earlier call. Only the first rank applies its timeout, so as to name the absent."""
    if rank:
        return Wait(index, call.arrival, group_seconds, [])
    seconds = call.timeout_seconds or group_seconds
    return Wait(
        index, call.arrival, seconds, [], describe=partial(_describe, seconds, wait_all_ranks=call.args[-1])
    )


def run_monitored_barrier(call: Call) -> Boxed:
    """Gloo gets what is left of the timeout, and its error still gives the whole."""
    seconds = call.timeout_seconds or 0.0
    left = round(1000 * max(seconds - (perf_counter() - call.arrival), min(seconds, ANSWER_SECONDS)))
    whole = round(1000 * seconds)
    if left != whole:
        call.replace(call.operator.timeout_index, left)
    try:
        return call.start_on_stock()
    except RuntimeError as error:
        error.args = (str(error).replace(f" {left} ms", f" {whole} ms"),)
        raise


def _describe(seconds: float, absent: list[int], wait_all_ranks: bool) -> str:
    """In Gloo's words, which scripts look for."""
    ranks = f"Ranks {', '.join(map(str, absent))}" if wait_all_ranks else f"Rank {min(absent, default=0)}"
    return f"[Rank 0]: {ranks} failed to pass monitoredBarrier in {round(1000 * seconds)} ms"
