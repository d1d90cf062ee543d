"""All that needs a GPU, and the private interfaces of torch that only NCCL needs."""

import ctypes
import threading
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.runtime import torch_api
from dynamiccl.runtime.torch_api import Boxed

_CAPTURE_MODE_THREAD_LOCAL = 1
_UNDEFINED = -(2**31)
"""NCCL_CONFIG_UNDEF_INT"""


class _OpenGroups(threading.local):
    depth = 0


_open_groups = _OpenGroups()


def is_nccl(backend: Any) -> bool:
    """ROCm's builds have a class of the same name, for a different library."""
    return bool(torch.version.cuda) and isinstance(backend, getattr(dist, "ProcessGroupNCCL", ()))


@cache
def follow_groups() -> None:
    """Notes when torch opens one of NCCL's groups, which holds back the calls of the whole thread."""

    def patch(owner: Any, name: str, step: int) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def method(*args: Any, **keywords: Any) -> Any:
            # A group that fails to open is not open, and nor is one that fails to close.
            depth = max(0, _open_groups.depth + step)
            _open_groups.depth = min(depth, _open_groups.depth)
            result = original(*args, **keywords)
            _open_groups.depth = depth
            return result

        setattr(owner, name, method)

    nccl = getattr(dist, "ProcessGroupNCCL", None)
    for owner, start, end in (
        (dist.ProcessGroup, "_start_coalescing", "_end_coalescing"),
        (nccl, "_group_start", "_group_end"),
        (nccl, "_start_time_estimate", "_end_time_estimate"),
    ):
        if hasattr(owner, start):
            patch(owner, start, 1)
            patch(owner, end, -1)


def in_open_group() -> bool:
    return _open_groups.depth > 0


def capturing(device: torch.device) -> bool:
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def record_event(device: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def is_completed(boxed: Boxed) -> bool:
    """`Work.wait` would hand its tensors back to the allocator."""
    return torch_api.unbox_work(boxed).is_completed()


def free_nbytes(device: torch.device) -> int:
    """What is left outside torch's cache, which is where NCCL allocates."""
    return torch.cuda.mem_get_info(device)[0]


def has_cta_policy(backend: Any) -> bool:
    config = getattr(backend.options, "config", None)
    return getattr(config, "cta_policy", 0) not in (0, _UNDEFINED)


def prepare_reader(device: torch.device) -> None:
    """Lets this thread query events without making a context on GPU 0 or spoiling another's capture."""
    torch.cuda.set_device(device)
    if code := _driver().cuThreadExchangeStreamCaptureMode(
        ctypes.byref(ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL))
    ):
        raise RuntimeError(f"CUDA driver error {code} on setting the capture mode")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
