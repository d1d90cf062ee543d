"""Tensors as flat bytes, and the arithmetic that combines chunks of them."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_MEMORY = _from_memory(1, sys.maxsize, _WRITABLE)
"""Every address but the null one. A slice of it costs far less than a call through ctypes."""


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor, which the caller keeps alive.

    `Tensor.numpy` would forbid resizing its storage for good, and FSDP resizes. Writing here also leaves
    the version that autograd checks alone, as stock does.
    """
    start = tensor.data_ptr() - 1
    return _MEMORY[start : start + tensor.nbytes]


def is_flat(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 1 and tensors[0].is_contiguous()


def scratch(nbytes: int) -> memoryview:
    return np.empty(nbytes, np.uint8).data


def pack(tensors: Sequence[Tensor], flat: memoryview) -> memoryview:
    for tensor, piece in _pieces(tensors, flat):
        if tensor.is_contiguous():
            piece[:] = bytes_of(tensor)
        else:
            torch.frombuffer(piece, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.data)
    return flat


def unpack(flat: memoryview, tensors: Sequence[Tensor]) -> None:
    for tensor, piece in _pieces(tensors, flat):
        if tensor.is_contiguous():
            bytes_of(tensor)[:] = piece
        else:
            write(tensor, torch.frombuffer(piece, dtype=tensor.dtype).view(tensor.shape))


def write(tensor: Tensor, values: Tensor) -> None:
    """Works on tensors that need gradients or were made for inference, whatever this thread's mode."""
    with torch.inference_mode():
        tensor = tensor.data
        for dim, stride in enumerate(tensor.stride()):
            if not stride and tensor.shape[dim]:  # expanded, so all along it are one element
                tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        tensor.copy_(values)


def _pieces(tensors: Sequence[Tensor], flat: memoryview) -> list[tuple[Tensor, memoryview]]:
    pieces, start = [], 0
    for tensor in tensors:
        if nbytes := tensor.nbytes:
            pieces.append((tensor, flat[start : start + nbytes]))
            start += nbytes
    return pieces


QUIET = Context()
"""Arithmetic runs in a copy of this, because inf and NaN are results, as they are under stock."""
QUIET.run(np.seterr, all="ignore")


class Arithmetic(NamedTuple):
    typed: Callable[[memoryview], Any]
    combine: Callable[..., Any]
    """Takes two typed chunks and `out`."""
    divide: Callable[..., Any] | None
    """For an average."""


_FUNCTIONS = {
    "SUM": "add",
    "AVG": "add",
    "PRODUCT": "multiply",
    "MIN": "minimum",
    "MAX": "maximum",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}


@cache
def arithmetic(dtype: torch.dtype, op: str) -> Arithmetic:
    """numpy is quicker to call, but has no bfloat16 and a slow float16. Gloo treats bool as uint8."""
    library: Any = torch if dtype in (torch.float16, torch.bfloat16) else np
    name = "uint8" if dtype is torch.bool else str(dtype).removeprefix("torch.")
    frombuffer, own_dtype = library.frombuffer, dtype if library is torch else np.dtype(name)
    return Arithmetic(
        lambda chunk: frombuffer(chunk, dtype=own_dtype),
        getattr(library, _FUNCTIONS[op]),
        library.divide if op == "AVG" else None,
    )
