"""Every use of torch's private interfaces, so that a new torch release can break only this file."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import OpType, _create_work_from_future  # type: ignore[attr-defined]
from torch._C._dynamo import eval_frame
from torch.distributed.distributed_c10d import _world

Function = TypeVar("Function", bound=Callable[..., Any])
Boxed = Any
"""A ProcessGroup, Work or ReduceOp as the dispatcher passes it."""

_KEY = torch.DispatchKey.BackendSelect
_libraries: list[torch.library.Library] = []  # kernels last as long as their library

unbox_group = dist.ProcessGroup.unbox
unbox_work = dist.Work.unbox
is_profiling = torch.autograd._profiler_enabled

# Looked up now, so that a torch that lacks one is refused before the job starts and not in the middle of it.
attrgetter(
    *(
        f"ProcessGroup.{name}"
        for name in ("_device_types", "_get_backend", "get_group_store", "shutdown", "abort")
    ),
    *(f"Work.{name}" for name in ("_get_op_type", "boxed", "is_completed", "is_success", "result")),
    "ProcessGroupGloo.options",
    "ProcessGroupGloo._Options._timeout",
    "distributed_c10d._world.pg_group_ranks",
)(dist)
_begin_event = torch.autograd._record_function_with_args_enter
_end_event_with = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of a function that C++ calls, and out of all that it calls.

    `torch.compiler.disable` would do so too, but takes a second to import and adds to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def operators() -> dict[str, list[str]]:
    """The argument names of each c10d operator that takes a group."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    schemas = [getattr(torch.ops.c10d, name.removeprefix("c10d::")).default._schema for name in names]
    arguments = {
        schema.name.removeprefix("c10d::"): [each.name for each in schema.arguments] for schema in schemas
    }
    return {name: each for name, each in arguments.items() if "process_group" in each}


def returns_tensors(name: str) -> bool:
    """Whether the operator returns its first argument before its Work."""
    return len(getattr(torch.ops.c10d, name).default._schema.returns) == 2


def stock_of(name: str) -> Callable[[Any, tuple], Any]:
    """Calls the backend's own operator. It releases the GIL, which Gloo's threads may need."""
    redispatch = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed
    return lambda keys, args: redispatch(keys.remove(_KEY), *args)


def intercept(kernels: dict[str, Callable[..., Any]]) -> None:
    """Each kernel gets the dispatcher's key set, then the operator's arguments less trailing defaults."""
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, never_compiled(kernel), "BackendSelect", with_keyset=True)
    _libraries.append(library)


def before_shutdown(hook: Callable[[dist.ProcessGroup, bool], None]) -> None:
    """`destroy_process_group` shuts each group down. The hook's flag says that it is an abort instead."""

    def patch(name: str) -> None:
        original = getattr(dist.ProcessGroup, name)

        @wraps(original)
        def method(group: dist.ProcessGroup) -> None:
            hook(group, name == "abort")
            original(group)

        setattr(dist.ProcessGroup, name, method)

    patch("shutdown")
    patch("abort")


def global_ranks(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    """None for a group that torch.distributed did not make, or has destroyed."""
    ranks = _world.pg_group_ranks.get(group)
    return tuple(sorted(ranks, key=ranks.__getitem__)) if ranks and len(ranks) == group.size() else None


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    device = torch.device(device_type)
    if device not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # as under TORCH_DISTRIBUTED_DEBUG=DETAIL


def timeout_seconds(backend: Any) -> float:
    return backend.options._timeout.total_seconds()


def finished_work(result: Sequence[Any] = ()) -> Boxed:
    future: Any = torch._C.Future([])
    future.set_result(list(result))
    return _create_work_from_future(future).boxed()


def trace_until(future: torch.futures.Future, name: str, inputs: Sequence[torch.Tensor]) -> None:
    """Begins a profiler event, which ends with the future."""
    _end_event_with(_begin_event(name, *inputs), future)


class _Holder(dist.ProcessGroup):
    """A Python Work loses its methods once only C++ holds it. Returning it through a method of a Python
    ProcessGroup makes torch wrap it in a holder that keeps it alive. This group never communicates."""

    work: dist.Work

    @never_compiled
    def barrier(self, options: Any) -> dist.Work:  # type: ignore[override]
        return self.work


def box_work(work: dist.Work) -> Boxed:
    holder = _Holder(0, 1)  # type: ignore[call-arg]
    holder.work = work
    return dist.ProcessGroup.barrier(holder, dist.BarrierOptions()).boxed()


def complete_work_methods() -> None:
    """The holder forwards only `wait` and `get_future`, so the other methods answer from the future."""

    def patch(name: str, answer: Callable[[Any], Any]) -> None:
        original = getattr(dist.Work, name)

        @wraps(original)
        def method(work: Any) -> Any:
            if work._get_op_type() == int(OpType.UNKNOWN) and type(work) is dist.Work:
                try:
                    future = work.get_future()
                except RuntimeError:
                    return original(work)
                return answer(future)
            return original(work)

        setattr(dist.Work, name, method)

    def succeeded(future: Any) -> bool:
        try:
            return not future.done() or future.value() is not None
        except RuntimeError:
            return False

    patch("is_completed", lambda future: future.done())
    patch("is_success", succeeded)
    patch("result", lambda future: future.value())


class Work(dist.Work):
    """An asynchronous call that we finish ourselves."""

    def __init__(self, wait: Callable[[float | None], None]) -> None:
        super().__init__()
        self._wait = wait
        self._outcome: torch.futures.Future = torch.futures.Future()
        # `set_exception` is a Python-side wrapper that crashes DDP. Raising within `then` is a real error.
        self.future = self._outcome.then(_unwrap)

    def finish(self, outcome: Any) -> None:
        """`outcome` is the result or an exception. Users' callbacks run here."""
        self._outcome.set_result(str(outcome) if isinstance(outcome, BaseException) else outcome)

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait(timeout.total_seconds() if timeout else None)  # to torch, zero means no limit
        return True

    @never_compiled
    def get_future(self) -> torch.futures.Future:
        return self.future


def _unwrap(future: torch.futures.Future) -> Any:
    if isinstance(value := future.value(), str):
        raise RuntimeError(value)
    return value
