"""One call to a Gloo group, and what it takes to look the same as stock from outside."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.gloo.buffers import write
from dynamiccl.runtime.gloo.outcome import Outcome
from dynamiccl.runtime.gloo.plan_run import PlanRun
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.operators import Operator, device_type_of
from dynamiccl.runtime.torch_api import Boxed
from dynamiccl.transport.executor import Executor, Task
from dynamiccl.tuning.intervals import Batch, Sample

StandIns = tuple[tuple[Tensor, Tensor], ...]
"""Each of some outputs, and the tensor that is written in its place."""


class Call:
    arm = STOCK
    index = 0
    """Its place among the group's calls."""
    batch: Batch | None = None
    sample: Sample | None = None
    run: PlanRun | None = None
    task: Task | None = None
    executor: Executor
    drives = False
    """Its caller's thread runs the executor."""
    completion: torch_api.Completion | None = None
    """Of a call on stock that we must see end."""
    started = 0.0
    error: BaseException | None = None
    """Why it cannot start."""
    outcome: Outcome | None = None
    work: Boxed = None
    """Ours, if the job gets that in place of stock's."""
    earlier: Sequence[Outcome] = ()
    """Of a barrier: the calls of ours that it must wait for, since Gloo knows nothing of them."""
    owns_inputs = False
    stand_ins: StandIns = ()
    _sums_bools = False
    """Gloo adds them as bytes, and a 2 is not a valid bool."""
    modes: tuple[bool, bool] | None = None
    """If another thread is to start it: whether its caller was in inference mode, and had gradients on."""

    def __init__(self, size: int, operator: Operator, keys: Any, args: tuple) -> None:
        self.arrival = perf_counter()
        self.size, self.operator, self.keys, self.args = size, operator, keys, args
        message = operator.read(size, *args)
        self.message = self._given = message if message and message.inputs[0].is_cpu else None
        self.is_async = operator.is_async(args)
        # A CUDA call belongs to its thread's stream, so another thread cannot make it.
        self.can_be_held = self.is_async and device_type_of(args) == "cpu"

    @property
    def timeout_seconds(self) -> float | None:
        return self.operator.timeout_seconds(self.args)

    def understood(self) -> bool:
        """Whether plans can run it."""
        if not ((message := self.message) and message.understood()):
            return False
        if message.op == "SUM" and message.inputs[0].dtype is torch.bool:
            message.op, self._sums_bools = "MAX", True
        return True

    def detach(self) -> None:
        """Lets the caller go on before the call starts, and gives it a Work of ours.

        Stock has read its inputs by then, or is about to. It writes some outputs only when it is waited for.
        """
        outputs: list[tuple[Tensor, Tensor]] = []

        def stand_in(tensor: Tensor) -> Tensor:
            outputs.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)))
            return outputs[-1][1]

        if self.operator.has_inputs:
            self.replace(1, _each(self.args[1], lambda tensor: tensor.data.clone()))
            self.owns_inputs = True
        if self.operator.writes_at_wait:
            self.replace(0, _each(self.args[0], stand_in))
        if self.message and self.owns_inputs:
            op, self.message = self.message.op, self.operator.read(self.size, *self.args)
            assert self.message is not None
            self.message.op = op
        self.outcome = Outcome()
        self.work = self.outcome.as_work(partial(_write, tuple(outputs)) if outputs else None)

    def start_on_stock(self) -> Boxed:
        """Gloo reads a strided view as if it were contiguous, so it gets a copy that is."""
        args, message = self.args, self.message
        if message and message.inputs is not message.outputs:
            args = (_each(args[0], self._stand_in), _each(args[1], _contiguous), *args[2:])
        elif message and (
            self._sums_bools or len(message.inputs) > 1 or not message.inputs[0].is_contiguous()
        ):
            args = (_each(args[0], self._stand_in), *args[1:])
        if self.modes is None:
            return self.operator.work(self.keys, args)
        with torch.inference_mode(self.modes[0]), torch.set_grad_enabled(self.modes[1]):
            return self.operator.work(self.keys, args)

    def write_stand_ins(self) -> None:
        for _, stand_in in self.stand_ins if self._sums_bools else ():
            write(stand_in, stand_in.view(torch.uint8) != 0)
        _write(self.stand_ins)

    def result(self) -> Any:
        """What stock's future would hold."""
        message = self._given
        assert message is not None
        if message.collective == "all_gather" and len(message.outputs) == 1:
            return list(message.outputs[0].data.chunk(self.size))
        return message.result or list(message.outputs)

    def trace(self, future: Future) -> None:
        """Shows the call to the profiler under stock's name for it, which trace tools look for."""
        if message := self._given:
            name = "all_reduce" if message.collective == "reduce_scatter" else message.collective
            torch_api.trace_until(future, f"gloo:{name}", message.inputs)

    def replace(self, index: int, value: Any) -> None:
        self.args = (*self.args[:index], value, *self.args[index + 1 :])

    def _stand_in(self, tensor: Tensor) -> Tensor:
        copy = _contiguous(tensor)
        copy = tensor.data.clone() if copy is tensor and self._sums_bools else copy
        if copy is not tensor:
            self.stand_ins += ((tensor, copy),)
        return copy


def _each(tensors: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return [_each(each, function) for each in tensors] if type(tensors) is list else function(tensors)


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.data.contiguous()


def _write(stand_ins: StandIns) -> None:
    for output, stand_in in stand_ins:
        write(output, stand_in)


def is_plain(message: Message) -> bool:
    """Whether stock can take the message's tensors as they are."""
    for tensor in (
        message.inputs if message.inputs is message.outputs else (*message.inputs, *message.outputs)
    ):
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.dtype is torch.bool:
            return False
    return True
