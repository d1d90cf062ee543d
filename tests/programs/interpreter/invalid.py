"""Calls that raise on every rank before any data moves, so that the group still works afterwards."""

import torch
import torch.distributed as dist

NUMEL = 1000


def start_invalid(kind, group, async_op):
    size, keywords = group.size(), {"group": group, "async_op": async_op}
    part, whole = torch.ones(NUMEL), torch.ones(NUMEL * size)
    match kind:
        case "root":
            options = dist.BroadcastOptions()
            options.rootRank, options.asyncOp = size, async_op
            return group.broadcast([part], options)
        case "list_length":
            return dist.all_gather([torch.ones(NUMEL) for _ in range(size + 1)], part, **keywords)
        case "output_dtype":
            return dist.all_gather_into_tensor(whole.int(), part, **keywords)
        case "output_size":
            return dist.all_gather_into_tensor(whole[size:], part, **keywords)
        case "input_size":
            return dist.reduce_scatter_tensor(part, whole[size:], **keywords)
        case "mixed":
            return group.allreduce_coalesced([part, part.int()])
        case "complex":
            return dist.all_reduce(part.cfloat(), dist.ReduceOp.MAX, **keywords)
        case "bitwise_float":
            return dist.all_reduce(part, dist.ReduceOp.BAND, **keywords)
        case "int16":
            return dist.all_reduce(part.short(), **keywords)
    raise KeyError(kind)
