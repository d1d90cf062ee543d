"""Keeps a monitored barrier's timeout and its report of absent ranks while it is held behind other calls."""

from functools import partial
from time import perf_counter

from dynamiccl.runtime.gloo.call import Call
from dynamiccl.runtime.roll_call import ANSWER_SECONDS
from dynamiccl.runtime.torch_api import Boxed
from dynamiccl.runtime.watchdog import Wait

NAME = "monitored_barrier_"


def wait_of(call: Call, index: int, rank: int, group_seconds: float) -> Wait:
    """Only the first rank applies the barrier's own timeout, so that it is the one to name the absent."""
    if rank:
        return Wait(index, call.arrival, group_seconds, [])
    seconds = call.operator.timeout_seconds(call.args) or group_seconds
    return Wait(index, call.arrival, seconds, [], partial(_describe, seconds, wait_all_ranks=call.args[-1]))


def run(call: Call) -> Boxed:
    """Gloo gets what is left of the timeout, and its error still gives the whole."""
    seconds = call.operator.timeout_seconds(call.args) or 0.0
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
