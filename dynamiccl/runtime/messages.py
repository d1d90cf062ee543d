"""Reads each c10d operator's arguments as a message, or as None for a call that is left to stock.

Only what is the same on every rank counts: kinds, types and shapes. A call that stock would refuse is
left to stock, so that the user gets stock's error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dynamiccl.plans import COLLECTIVES
from dynamiccl.runtime.torch_api import Boxed, reduction_of

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64})
_CODES = {collective: code for code, collective in enumerate(COLLECTIVES)}
_DTYPES = FLOATS | INTEGERS
# These only move bytes, so stock lets each rank give them a type of its own.
_MOVING = frozenset({"broadcast", "all_gather"})
_MOVABLE = _DTYPES | {torch.complex64, torch.complex128}
_OPS = {
    int(getattr(dist.ReduceOp, name)): (name, dtypes)
    for names, dtypes in (("SUM PRODUCT MIN MAX", _DTYPES), ("AVG", FLOATS), ("BAND BOR BXOR", INTEGERS))
    for name in names.split()
}


@dataclass(slots=True)
class Message:
    """Inputs and outputs are each in the order in which they lie in the flat message."""

    collective: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nbytes: int
    reduce_op: Any = None
    """A ReduceOp, boxed or not."""
    root: int = 0
    result: Any = None
    """What the call's future holds, if not the outputs."""
    op: str | None = None
    """Set by `understood`."""

    @property
    def itemsize(self) -> int:
        return 1 if self.reduce_op is None else self.inputs[0].itemsize

    @property
    def signature(self) -> int:
        """Equal on all ranks, unless their calls do not match."""
        return (self.nbytes << 32) + (self.root << 8) + (self.itemsize << 3) + _CODES[self.collective]

    def understood(self) -> bool:
        """Whether Gloo has this reduction for this type. Asking torch for it is slow, so this is put off."""
        if self.reduce_op is None:
            return True
        self.op, dtypes = _OPS.get(reduction_of(self.reduce_op), (None, ()))
        return self.inputs[0].dtype in dtypes


def _message(
    collective: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: Boxed = None, root: int = 0
) -> Message | None:
    if not inputs:
        return None
    first = inputs[0]
    dtype = first.dtype
    if dtype not in (_MOVABLE if collective in _MOVING else _DTYPES):
        return None
    if inputs is outputs and len(inputs) == 1:  # the usual call, kept cheap
        nbytes = first.nbytes if first.layout is torch.strided else 0
        return Message(collective, inputs, outputs, nbytes, op, root) if nbytes else None
    device = first.device
    for tensor in inputs if inputs is outputs else (*inputs, *outputs):
        if tensor.dtype is not dtype or tensor.layout is not torch.strided or tensor.device != device:
            return None
    nbytes = 0
    for tensor in outputs if collective == "all_gather" else inputs:
        nbytes += tensor.nbytes
    return Message(collective, inputs, outputs, nbytes, op, root) if nbytes else None


def _shards(size: int, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> list[list[Tensor]] | None:
    """For each rank, its piece of each whole, provided that the pieces are shaped like `parts`."""
    if len(wholes) != len(parts) or not all(_stacks(size, *pair) for pair in zip(wholes, parts, strict=True)):
        return None
    return [list(pieces) for pieces in zip(*(whole.data.chunk(size) for whole in wholes), strict=True)]


def _stacks(size: int, whole: Tensor, part: Tensor) -> bool:
    shape = part.shape
    return (
        whole.layout is torch.strided
        and bool(shape and shape[0])
        and whole.shape == (size * shape[0], *shape[1:])
    )


def _alike(size: int, lists: Sequence[Sequence[Tensor]], parts: Sequence[Tensor]) -> bool:
    if len(lists) != 1 or len(parts) != 1 or len(lists[0]) != size:
        return False
    return all(tensor.shape == parts[0].shape for tensor in lists[0])


def allreduce_(size: int, tensors: list[Tensor], group: Boxed, op: Boxed, *_: Any) -> Message | None:
    return _message("all_reduce", tensors, tensors, op) if len(tensors) == 1 else None


def allreduce_coalesced_(
    size: int, tensors: list[Tensor], group: Boxed, op: Boxed, *_: Any
) -> Message | None:
    return _message("all_reduce", tensors, tensors, op)


def broadcast_(
    size: int, tensors: list[Tensor], group: Boxed, root: int, index: int, *_: Any
) -> Message | None:
    valid = len(tensors) == 1 and index == 0 and 0 <= root < size
    return _message("broadcast", tensors, tensors, None, root) if valid else None


def reduce_(
    size: int, tensors: list[Tensor], group: Boxed, op: Boxed, root: int, index: int, *_: Any
) -> Message | None:
    valid = len(tensors) == 1 and index == 0 and 0 <= root < size
    return _message("reduce", tensors, tensors, op, root) if valid else None


def allgather_(size: int, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> Message | None:
    return _message("all_gather", inputs, outputs[0]) if _alike(size, outputs, inputs) else None


def _allgather_base_(size: int, output: Tensor, part: Tensor, *_: Any) -> Message | None:
    return _message("all_gather", [part], [output]) if _stacks(size, output, part) else None


def allgather_coalesced_(
    size: int, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any
) -> Message | None:
    shapes = [tensor.shape for tensor in inputs]
    if len(outputs) != size or any([tensor.shape for tensor in each] != shapes for each in outputs):
        return None
    if message := _message("all_gather", inputs, [tensor for each in outputs for tensor in each]):
        message.result = outputs
    return message


def allgather_into_tensor_coalesced_(
    size: int, outputs: list[Tensor], inputs: list[Tensor], *_: Any
) -> Message | None:
    if len(outputs) == len(inputs) == 1:
        return _allgather_base_(size, outputs[0], inputs[0])
    shards = _shards(size, outputs, inputs)
    return allgather_coalesced_(size, shards, inputs) if shards else None


def reduce_scatter_(
    size: int, outputs: list[Tensor], inputs: list[list[Tensor]], group: Boxed, op: Boxed, *_: Any
) -> Message | None:
    return _message("reduce_scatter", inputs[0], outputs, op) if _alike(size, inputs, outputs) else None


def _reduce_scatter_base_(
    size: int, part: Tensor, whole: Tensor, group: Boxed, op: Boxed, *_: Any
) -> Message | None:
    return _message("reduce_scatter", [whole], [part], op) if _stacks(size, whole, part) else None


def reduce_scatter_tensor_coalesced_(
    size: int, outputs: list[Tensor], inputs: list[Tensor], group: Boxed, op: Boxed, *_: Any
) -> Message | None:
    if len(outputs) == len(inputs) == 1:
        return _reduce_scatter_base_(size, outputs[0], inputs[0], group, op)
    shards = _shards(size, inputs, outputs)
    return (
        _message("reduce_scatter", [each for row in shards for each in row], outputs, op) if shards else None
    )


def _flat(tensors: Any) -> list[Tensor]:
    return [each for item in tensors for each in _flat(item)] if type(tensors) is list else [tensors]


def impossible(size: int, name: str, args: tuple) -> bool:
    """Whether stock is certain to refuse the call before giving it a place in the group's order."""
    if name in ("broadcast_", "reduce_"):
        return not 0 <= args[2 if name == "broadcast_" else 3] < size
    if name == "allreduce_coalesced_":
        return len({tensor.dtype for tensor in args[0]}) > 1
    if name not in ("allgather_", "_allgather_base_", "_reduce_scatter_base_"):
        return name == "reduce_scatter_" and [len(each) for each in args[1]] != [size]
    outputs, inputs = _flat(args[0]), _flat(args[1])
    whole, part = (inputs, outputs) if name == "_reduce_scatter_base_" else (outputs, inputs)
    return len(part) == 1 and (
        sum(tensor.numel() for tensor in whole) != size * part[0].numel()
        or any(tensor.dtype != part[0].dtype for tensor in whole)
    )


READERS: dict[str, tuple[Callable[..., Message | None], str]] = {
    "allreduce_": (allreduce_, "tensors process_group reduce_op"),
    "allreduce_coalesced_": (allreduce_coalesced_, "tensors process_group reduce_op"),
    "broadcast_": (broadcast_, "tensors process_group root_rank root_tensor"),
    "reduce_": (reduce_, "tensors process_group reduce_op root_rank root_tensor"),
    "allgather_": (allgather_, "output_tensors input_tensors"),
    "_allgather_base_": (_allgather_base_, "output_tensor input_tensor"),
    "allgather_coalesced_": (allgather_coalesced_, "output_lists input_list"),
    "allgather_into_tensor_coalesced_": (allgather_into_tensor_coalesced_, "outputs inputs"),
    "reduce_scatter_": (reduce_scatter_, "output_tensors input_tensors process_group reduce_op"),
    "_reduce_scatter_base_": (_reduce_scatter_base_, "output_tensor input_tensor process_group reduce_op"),
    "reduce_scatter_tensor_coalesced_": (
        reduce_scatter_tensor_coalesced_,
        "outputs inputs process_group reduce_op",
    ),
}
"""Each operator's reader, and the arguments that it expects to come first."""
