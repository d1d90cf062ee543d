"""One call to a Gloo group, and what it takes to look the same as stock from outside."""

from time import perf_counter
from typing import Any

from torch import Tensor
from torch.futures import Future

from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.epochs import Sample, Window
from dynamiccl.runtime.gloo.executor import Executor
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.operators import Operator
from dynamiccl.runtime.torch_api import Boxed


class Call:
    arm = STOCK
    window: Window | None = None
    sample: Sample | None = None
    executor: Executor | None = None
    stand_ins: tuple[tuple[Tensor, Tensor], ...] = ()
    """Each output that is a strided view, and the copy that stock writes in its place."""

    def __init__(self, operator: Operator, keys: Any, args: tuple, message: Message | None) -> None:
        self.operator, self.keys, self.args, self.message = operator, keys, args, message
        self.arrival = perf_counter()

    def start_on_stock(self) -> Boxed:
        """Gloo reads a strided view as if it were contiguous, so it gets a copy that is."""
        args, message = self.args, self.message
        if message and message.inputs is message.outputs:
            if (
                len(message.inputs) > 1 or not message.inputs[0].is_contiguous()
            ):  # kept cheap for the usual call
                args = (self._contiguous(args[0], written=True), *args[1:])
        elif message:
            args = (
                self._contiguous(args[0], written=True),
                self._contiguous(args[1], written=False),
                *args[2:],
            )
        return self.operator.work(self.keys, args)

    def _contiguous(self, tensors: Any, written: bool) -> Any:
        if type(tensors) is list:
            return [self._contiguous(each, written) for each in tensors]
        if tensors.is_contiguous():
            return tensors
        copy = tensors.data.contiguous()
        if written:
            self.stand_ins += ((tensors, copy),)
        return copy

    def result(self, size: int) -> Any:
        """What stock's future would hold."""
        message = self.message
        assert message is not None
        if message.collective == "all_gather" and len(message.outputs) == 1:
            return list(message.outputs[0].data.chunk(size))
        return message.result or list(message.outputs)

    def trace(self, future: Future) -> None:
        """Shows the call to the profiler under stock's name for it, which trace tools look for."""
        if message := self.message:
            name = "all_reduce" if message.collective == "reduce_scatter" else message.collective
            torch_api.trace_until(future, f"gloo:{name}", message.inputs)
