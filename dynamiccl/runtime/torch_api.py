"""Every use of torch's private interfaces, so that a new torch release can break only this file."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache, reduce, wraps
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input as _registers_works
from torch._C._distributed_c10d import _create_work_from_future
from torch._C._dynamo import eval_frame
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import _world

from dynamiccl.debug import ignored

Boxed = Any
"""A ProcessGroup, Work or ReduceOp as the dispatcher passes it."""

_KEY = torch.DispatchKey.BackendSelect
CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_UNUSUAL_KEYS = ~reduce(
    torch.DispatchKeySet.add,
    attrgetter("AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect")(torch.DispatchKey),
    CPU_KEYS,
).raw_repr()
_keys_of, _thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_WORK_METHODS = ("is_completed", "is_success", "result")
_UNUSED_TAG = 2**31 - 2**16
"""Nothing is ever sent with it."""
_libraries: list[torch.library.Library] = []  # kernels last as long as their library

unbox_group = dist.ProcessGroup.unbox
unbox_work = dist.Work.unbox
is_profiling = torch.autograd._profiler_enabled

# Looked up now, so that a torch that lacks one is refused before the job starts and not in the middle of it.
attrgetter(
    *(
        f"ProcessGroup.{name}"
        for name in ("_device_types", "_get_backend", "_register_backend", "shutdown", "abort")
    ),
    *(f"Work.{name}" for name in ("boxed", *_WORK_METHODS)),
    "Store.clone",
    "distributed_c10d._update_default_pg",
    "ProcessGroupGloo.options",
    "ProcessGroupGloo._Options._timeout",
    "ProcessGroupGloo._Options._threads",
    "distributed_c10d._world.pg_group_ranks",
)(dist)
_begin_event = torch.autograd._record_function_with_args_enter
_end_event_with = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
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


def list_depths(name: str) -> list[int]:
    """How many lists deep each of the operator's arguments is."""
    return [str(each.type).count("List") for each in getattr(torch.ops.c10d, name).default._schema.arguments]


def is_watched(values: Sequence[Any], depths: Sequence[int]) -> bool:
    """Whether the dispatcher would do more with a call on these tensors than give it to the CPU's backend.

    A dispatch mode, a transform, a trace and every unusual tensor each have a key of their own.
    """
    for index, depth in enumerate(depths):
        tensors = [values[index]]
        for _ in range(depth):
            if len(tensors) != 1 or type(tensors := tensors[0]) is not list or not tensors:
                return True
        for tensor in tensors:
            if (
                type(tensor) is not torch.Tensor
                or _keys_of(tensor).raw_repr() & _UNUSUAL_KEYS
                or tensor.requires_grad
            ):
                return True
    return bool(
        _thread_keys().raw_repr() & _UNUSUAL_KEYS
        or profiler._is_profiler_enabled
        or is_profiling()
        or _registers_works()
    )


def reduction_of(op: Any) -> int:
    kind = op.op
    return int(kind) if type(op) is dist.ReduceOp else kind()


def replace_method(name: str, method: Callable[..., Any]) -> None:
    """Of ProcessGroup alone. In a subclass, pybind11 would take it for an override, and call it back."""
    ours, theirs = never_compiled(method).__get__, vars(dist.ProcessGroup)[name].__get__

    class Method:
        @never_compiled
        def __get__(self, group: Any, owner: type | None = None) -> Any:
            return (ours if type(group) is dist.ProcessGroup else theirs)(group, owner)

    setattr(dist.ProcessGroup, name, Method())


def _after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """The hook gets the function's arguments, once that has returned."""
    original = getattr(owner, name)

    @wraps(original)
    def function(*args: Any, **keywords: Any) -> None:
        original(*args, **keywords)
        hook(*args, **keywords)

    setattr(owner, name, function)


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


def after_new_backend(hook: Callable[[dist.ProcessGroup, Any], None]) -> None:
    """The hook runs when a group has been given a backend, and before NCCL would connect it."""
    _after(
        dist.ProcessGroup,
        "_register_backend",
        lambda group, device, backend_type, backend=None: hook(group, backend),
    )


def after_new_gloo(hook: Callable[[Any, dist.Store], None]) -> None:
    """The hook gets each ProcessGroupGloo, and the store through which its ranks met."""
    _after(dist.ProcessGroupGloo, "__init__", lambda backend, store, *_, **__: hook(backend, store))


def after_new_hook(hook: Callable[[dist.ProcessGroup], None]) -> None:
    """For the script's own hooks on a group's calls. torch runs those in the operators that a plan skips."""
    for name in {"register_pre_hook", "register_post_hook"}.intersection(dir(dist.ProcessGroup)):
        _after(dist.ProcessGroup, name, lambda group, /, *_, **__: hook(group))


def after_new_world(hook: Callable[[dist.ProcessGroup | None], None]) -> None:
    """The hook gets the default group from `init_process_group`, and None from `destroy_process_group`."""
    _after(distributed_c10d, "_update_default_pg", lambda pg: hook(pg))


def checks_for_nan() -> bool:
    """Whether torch gives each group a hook of its own, which looks at every input."""
    return hasattr(distributed_c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def global_ranks(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    """None for a group that was built by hand, or that torch.distributed has destroyed."""
    ranks = _world.pg_group_ranks.get(group)
    return tuple(sorted(ranks, key=ranks.__getitem__)) if ranks and len(ranks) == group.size() else None


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    device = torch.device(device_type)
    if device not in group._device_types:
        return None
    return group._get_backend(device)


def is_checked(backend: Any) -> bool:
    """Whether torch compares every call between ranks, as under TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    return hasattr(backend, "wrapped_pg") or dist.get_debug_level() == dist.DebugLevel.DETAIL


def is_reconfigurable(backend: Any) -> bool:
    """Whether `ProcessGroup.reconfigure` may give it other ranks."""
    return getattr(getattr(backend, "options", None), "enable_reconfigure", False)


def timeout_seconds(backend: Any) -> float:
    return backend.options._timeout.total_seconds()


def threads(backend: Any) -> int:
    return backend.options._threads


def disconnected_peers(backend: Any, peers: Sequence[int]) -> list[int]:
    """Those whose Gloo connection has closed: it refuses a receive at once. One that it takes stays idle."""
    closed = []
    # A connection that has yet to be made would be waited for.
    for peer in () if os.environ.get("TORCH_GLOO_LAZY_INIT") else peers:
        try:
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
        except RuntimeError:
            closed.append(peer)
    return closed


def disconnect(backend: Any) -> None:
    """Fails the Gloo group's calls, here and on peers. A receive that times out closes every connection."""
    for device in range(len(backend.options._devices)):
        with ignored(RuntimeError):
            backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG + device).wait(
                timedelta(milliseconds=1)
            )


class Completion:
    """Waits for a call of Gloo's but not for its callbacks, and needs no GIL on Gloo's thread.

    Another thread can interrupt it. One that was still waiting in C++ could abort the process as it exits.
    """

    def __init__(self, work: dist.Work, is_async: bool) -> None:
        self._work = work
        self._future: Any = None
        if is_async:  # or the job has had no chance to add a callback, and its own thread waits
            with suppress(RuntimeError):  # a reduce-scatter has no future, and so no callbacks
                self._future = torch.futures.collect_all([work.get_future()])

    def wait(self) -> Any:
        """Returns what the call's future holds, if it has one."""
        if self._future is None:
            with torch.inference_mode():
                self._work.wait()
            return []
        _create_work_from_future(self._future).wait()  # its own `wait` would go on to the call's future
        return self._work.get_future().value()

    def interrupt(self) -> None:
        if self._future is not None and not self._future.done():
            with ignored(RuntimeError):
                self._future.set_result([])


def _finished_future(result: Sequence[Any]) -> Any:
    future: Any = torch._C.Future([])
    future.set_result(list(result))
    return future


def finished_work(result: Sequence[Any] = ()) -> Boxed:
    return _create_work_from_future(_finished_future(result)).boxed()


class FinishedWork(dist.Work):
    """The same for a caller in Python, who seldom does more than wait for it."""

    def __init__(self, result: Sequence[Any]) -> None:
        dist.Work.__init__(self)
        self._result = result

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        return list(self._result)

    def get_future(self) -> torch.futures.Future:
        return _finished_future(self._result)

    def boxed(self) -> Boxed:
        """C++ may keep it for longer than Python keeps these methods."""
        return finished_work(self._result)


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


class _Work(dist.Work):
    """Only the holder refers to it, so the two end together."""

    def __init__(self, call: Any) -> None:
        super().__init__()
        self.call = call

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        self.call.wait(timeout.total_seconds() if timeout else None)  # to torch, zero means no limit
        return True

    @never_compiled
    def get_future(self) -> torch.futures.Future:
        return self.call.get_future()


_own_works: weakref.WeakValueDictionary[int | None, _Work] = weakref.WeakValueDictionary()


def _address(work: dist.Work) -> int | None:
    """Of the C++ object, which outlasts its Python ones. pybind11 keeps it first in each of those."""
    return ctypes.c_void_p.from_address(id(work) + object.__basicsize__).value


def box_work(call: Any) -> Boxed:
    """A Work whose `wait(seconds)`, `get_future`, `is_completed`, `is_success` and `result` are `call`'s."""
    _forward_work_methods()
    holder = _Holder(0, 1)
    holder.work = _Work(call)
    held = dist.ProcessGroup.barrier(holder, dist.BarrierOptions())
    _own_works[_address(held)] = holder.work
    return held.boxed()


@cache
def _forward_work_methods() -> None:
    """The holder forwards only `wait` and `get_future`. Works that are not ours answer as they always did."""

    def patch(name: str) -> None:
        original = getattr(dist.Work, name)

        def method(work: dist.Work) -> Any:
            own = _own_works.get(_address(work)) if type(work) is dist.Work else None
            return getattr(own.call, name)() if own else original(work)

        # pybind11 takes it for an override, and would call it again unless it runs under the method's name.
        method.__code__ = method.__code__.replace(co_name=name)
        setattr(dist.Work, name, wraps(original)(method))

    for name in _WORK_METHODS:
        patch(name)


def check_addresses() -> None:
    """Raises on a torch in which `_address` does not tell Works apart."""
    boxes = finished_work(), finished_work()
    first, second, again = (_address(unbox_work(boxed)) for boxed in (*boxes, boxes[0]))
    if first != again or first == second:
        raise TypeError("its Works cannot be told apart")
