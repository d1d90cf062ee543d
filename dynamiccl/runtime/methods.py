"""Takes a synchronous call on plain CPU tensors straight from its ProcessGroup method to its engine.

The way through torch's dispatcher and back is a large part of a small call's time. It is skipped only where
nothing on it would look at the call. A call whose arm is stock goes on from where our kernel would be.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from dynamiccl.runtime import torch_api
from dynamiccl.runtime.operators import Engine, Operator
from dynamiccl.runtime.torch_api import FinishedWork

METHODS = {
    "allreduce": ("allreduce_", "AllreduceOptions"),
    "broadcast": ("broadcast_", "BroadcastOptions"),
    "reduce": ("reduce_", "ReduceOptions"),
    "allgather": ("allgather_", "AllgatherOptions"),
    "all_gather_single": ("_allgather_base_", "AllgatherOptions"),
    "_allgather_base": ("_allgather_base_", "AllgatherOptions"),
    "reduce_scatter": ("reduce_scatter_", "ReduceScatterOptions"),
    "reduce_scatter_single": ("_reduce_scatter_base_", "ReduceScatterOptions"),
    "_reduce_scatter_base": ("_reduce_scatter_base_", "ReduceScatterOptions"),
}
"""Each one's operator, and the class of its options. Not every torch has both names of a method."""
_GETTERS: dict[str, Callable[[Any], Any]] = {
    "reduce_op": attrgetter("reduceOp"),
    "root_rank": attrgetter("rootRank"),
    "root_tensor": attrgetter("rootTensor"),
    "sparse_indices": lambda _: None,
}


class UnboxedOperator(Operator):
    """Its group and its reduction are Python's own objects, which are boxed only if stock needs them."""

    finished_work = FinishedWork

    def __init__(self, name: str, arguments: list[str]) -> None:
        super().__init__(name, arguments)
        self._unboxed = [
            index for index, each in enumerate(arguments) if each in ("process_group", "reduce_op")
        ]

    def work(self, keys: Any, args: tuple) -> torch_api.Boxed:
        boxed = list(args)
        for index in self._unboxed:
            boxed[index] = args[index].boxed()
        return super().work(keys, tuple(boxed))


def install(engine_of: Callable[[dist.ProcessGroup], Engine | None]) -> None:
    """`engine_of` gives a group's engine only if that is likely to run a plan. Stock gains nothing here."""

    def patch(name: str, operator: Operator, options_type: Any, getters: list[Callable]) -> None:
        original, no_timeout = getattr(dist.ProcessGroup, name), options_type().timeout
        depths = torch_api.list_depths(operator.name)[: operator.group_index]

        def method(group: dist.ProcessGroup, /, *given: Any, **keywords: Any) -> Any:
            if (
                not (engine := engine_of(group))
                or keywords
                or len(given) != len(depths) + 1
                or type(given[-1]) is not options_type
                or (options := given[-1]).asyncOp
                or options.timeout != no_timeout
                or getattr(options, "config", None) is not None
                or torch_api.is_watched(given, depths)
            ):
                return original(group, *given, **keywords)
            args = (*given[:-1], group, *[getter(options) for getter in getters], False)
            work = engine.call(operator, torch_api.CPU_KEYS, args)
            return work if type(work) is FinishedWork else torch_api.unbox_work(work)

        torch_api.replace_method(name, method)

    schemas = torch_api.operators()
    for method, (name, options) in METHODS.items():
        arguments = schemas[name]
        fields = arguments[arguments.index("process_group") + 1 : arguments.index("async_op")]
        if hasattr(dist.ProcessGroup, method) and _GETTERS.keys() >= set(fields):
            getters = [_GETTERS[field] for field in fields]
            patch(method, UnboxedOperator(name, arguments), getattr(distributed_c10d, options), getters)
