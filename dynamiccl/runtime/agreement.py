"""One round, as every rank runs it: report the window, serve the first rank, receive its decision."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch

from dynamiccl.runtime.clocks import machine
from dynamiccl.runtime.control import Control
from dynamiccl.runtime.epochs import Window
from dynamiccl.runtime.job import Job, Trouble
from dynamiccl.tuning.messages import Decision, Span

if TYPE_CHECKING:
    from dynamiccl.runtime.leader import Leader


class Supplier(Protocol):
    """A backend's part in a round: it finds out which arms there are. All that it sends is JSON."""

    def note(self) -> Any:
        """What this rank adds to its report."""

    def serve(self, request: Any) -> Any:
        """This rank's answer to a request that `review` made through `leader.ask`."""

    def review(self, leader: "Leader", notes: list[Any], quiet: bool) -> tuple[Any, bool]:
        """On the first rank, before it decides: offers the tuner new arms, if there are any.

        Returns the news for every rank, and whether the next round must be a quiet one.
        """

    def adopt(self, news: Any) -> Any:
        """Returns the context in which the next epoch's arms run."""


def run_round(
    job: Job, control: Control, supplier: Supplier, leader: "Leader | None", window: Window
) -> tuple[Decision, Any] | None:
    """The next epoch and its context, or None if the group is to run on stock from there on."""
    report = {
        "times": [(sample.arrival, sample.start, sample.finish) for sample in window.samples],
        "clock": machine("time"),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "stopped": os.path.exists(job.options.stop_file),  # noqa: PTH110 - Path raises where it may not look
        "trouble": job.trouble,
        "note": supplier.note(),
    }
    if leader:
        message = leader.lead(window, report)
    else:
        control.send([0], report)
        while "decision" not in (message := dict(control.receive([0]))[0]):
            with control.away():
                answer = time.perf_counter() if "clock" in message else supplier.serve(message["request"])
            control.send([0], {"answer": answer})
    if message["decision"] is None:
        job.trouble = Trouble(*message["trouble"])
        return None
    return _decode(message["decision"]), supplier.adopt(message["news"])


def encode(decision: Decision) -> dict:
    arms = [[*key, arm, decision.best[key]] for key, arm in decision.arms.items()]
    return {"window": decision.window, "tail": decision.tail, "arms": arms, "default": decision.default}


def _decode(data: Mapping[str, Any]) -> Decision:
    arms = {(collective, size): arm for collective, size, arm, _ in data["arms"]}
    best = {(collective, size): arm for collective, size, _, arm in data["arms"]}
    return Decision(Span(*data["window"]), Span(*data["tail"]), arms, best, data["default"])
