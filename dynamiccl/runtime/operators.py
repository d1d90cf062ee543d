"""Sends each collective call that reaches torch's dispatcher to its group's engine."""

from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist

from dynamiccl.runtime import torch_api
from dynamiccl.runtime.messages import READERS, Message
from dynamiccl.runtime.torch_api import Boxed

# These take no place in a group's order of collectives.
POINT_TO_POINT = frozenset({"send", "recv_", "recv_any_source_"})


class UnknownTorchError(Exception):
    """This torch's operators are not the ones that we know."""


class Operator:
    finished_work: Callable[[Any], Any] = staticmethod(torch_api.finished_work)
    """What a synchronous call returns, given its result."""

    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name = name
        self.group_index = arguments.index("process_group")
        self.returns_tensors = torch_api.returns_tensors(name)
        self.returns_work = name != "monitored_barrier_"
        self.is_barrier = name == "barrier"
        self.has_inputs = self.group_index == 2
        """Its second argument is its inputs, and its first its outputs."""
        self.writes_at_wait = name in ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
        """Gloo writes the output only in `wait`."""
        self.stock = torch_api.stock_of(name)
        self.read: Callable[..., Message | None] = READERS[name][0] if name in READERS else lambda *_: None
        # An index past the end stands for an argument that the operator lacks.
        self._async_index = arguments.index("async_op") if "async_op" in arguments else len(arguments)
        self.timeout_index = arguments.index("timeout") if "timeout" in arguments else len(arguments)

    def work(self, keys: Any, args: tuple) -> Boxed:
        """Starts the call on stock."""
        result = self.stock(keys, args)
        return result[1] if self.returns_tensors else result

    def is_async(self, args: tuple) -> bool:
        return args[self._async_index] if self._async_index < len(args) else self.returns_work

    def timeout_seconds(self, args: tuple) -> float | None:
        given = self.timeout_index < len(args) and args[self.timeout_index] > 0
        return args[self.timeout_index] / 1000 if given else None


def device_type_of(args: tuple) -> str:
    tensor = args[0]
    while type(tensor) is list and tensor:
        tensor = tensor[0]
    return "cpu" if type(tensor) is list or tensor.is_cpu else tensor.device.type


class Engine(Protocol):
    takes_fast_path: Callable[[Operator, tuple], bool]
    """See `Group.takes_fast_path`."""

    def call(self, operator: Operator, keys: Any, args: tuple) -> Boxed:
        """Runs or starts the call, and returns its Work."""


def install(engine_of: Callable[[dist.ProcessGroup, str], Engine | None]) -> None:
    """Every collective passes through us, tuned or not, because a group's calls must stay in order."""
    schemas = torch_api.operators()
    for name, (_, expected) in READERS.items():
        if schemas.get(name, [])[: len(expected.split())] != expected.split():
            raise UnknownTorchError(f"c10d::{name} takes {schemas.get(name)}")

    def kernel_for(operator: Operator) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any) -> Any:
            engine = engine_of(torch_api.unbox_group(args[operator.group_index]), device_type_of(args))
            if engine is None or engine.takes_fast_path(operator, args):
                return operator.stock(keys, args)
            work = engine.call(operator, keys, args)
            return (args[0], work) if operator.returns_tensors else work

        return kernel

    collectives = {name: arguments for name, arguments in schemas.items() if name not in POINT_TO_POINT}
    torch_api.intercept(
        {name: kernel_for(Operator(name, arguments)) for name, arguments in collectives.items()}
    )
