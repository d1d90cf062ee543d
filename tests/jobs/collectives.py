"""Checks of the collectives against arithmetic. Each runs on every rank."""

import gc
import threading
import time
import weakref
from datetime import timedelta
from functools import partial, reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.tensor  # torch imports it on first use, which is slow, so before the ranks fork
from torch.distributed import ReduceOp

from tests.jobs.ranks import plans

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
OPS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True, check_stride=False)


def parts(size, *shape, dtype=torch.float32):
    """What each rank gives: small whole numbers, so that every order of summation is exact."""
    generator = torch.Generator().manual_seed(sum(shape))
    return [torch.randint(-2, 4, shape, generator=generator).to(dtype) for _ in range(size)]


def plain(tensor):
    return tensor.clone()


def transposed(tensor):
    return tensor.mT.contiguous().mT


def column(tensor):
    """A view with a 7 beside each element."""
    view, neighbour = torch.stack([tensor, torch.full_like(tensor, 7)], -1).unbind(-1)
    view.neighbour = neighbour
    return view


def offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def forms(rank, size, shape, dtype=torch.float32, layout=plain, op="SUM", combine=torch.add, **keywords):
    """Starts each collective in each form. Yields what it returned, its outputs, and what they must be."""
    small, big = parts(size, *shape, dtype=dtype), parts(size, size * shape[0], *shape[1:], dtype=dtype)
    total, share = reduce(combine, small), reduce(combine, big).tensor_split(size)[rank]
    if op == "AVG":
        total, share = total / size, share / size
    reducing = keywords | {"op": getattr(ReduceOp, op)}
    root = size - 1

    def mine():
        return layout(small[rank])

    def blank(like):
        return layout(torch.zeros_like(like))

    yield dist.all_reduce(out := mine(), **reducing), [out], [total]
    work = dist.all_reduce_coalesced(outs := [mine(), mine()], **reducing)
    yield work, outs, [total, total]
    work = dist.reduce(out := mine(), group_dst=root, **reducing)
    yield work, [out][: rank == root], [total][: rank == root]
    work = dist.reduce_scatter_tensor(out := blank(share), whole := layout(big[rank]), **reducing)
    yield work, [out, whole], [share, big[rank]]
    pieces = [layout(piece) for piece in big[rank].tensor_split(size)]
    yield dist.reduce_scatter(out := blank(share), pieces, **reducing), [out], [share]
    if op != "SUM":
        return
    yield dist.broadcast(out := mine(), group_src=root, **keywords), [out], [small[root]]
    yield dist.all_gather(outs := [blank(each) for each in small], mine(), **keywords), outs, small
    yield dist.all_gather_into_tensor(out := blank(big[0]), mine(), **keywords), [out], [torch.cat(small)]
    rows = [[blank(each), blank(each)] for each in small]
    work = dist.all_gather_coalesced(rows, [mine(), mine()], **keywords)
    yield work, [row[1] for row in rows], small


def verify(calls):
    for work, outputs, expected in calls:
        if work is not None:
            work.wait()
        same(outputs, expected)
        for output in outputs:
            assert (getattr(output, "neighbour", torch.tensor(7)) == 7).all()


def check_sizes(rank, size):
    for count in 1, size + 1, 1001, 70_001:
        verify(forms(rank, size, (count,)))
    big = parts(size, 1_100_003)
    dist.all_reduce(out := big[rank].clone())
    same(out, sum(big))


def check_dtypes_and_ops(rank, size):
    for dtypes, ops in (FLOATS + INTEGERS, OPS), ((*INTEGERS, torch.bool), BITWISE):
        for dtype in dtypes:
            for op, combine in ops.items():
                verify(forms(rank, size, (11,), dtype, op=op, combine=combine))
    for op, combine in ("MAX", torch.logical_or), ("MIN", torch.logical_and), ("PRODUCT", torch.logical_and):
        verify(forms(rank, size, (11,), torch.bool, op=op, combine=combine))
    for _, outputs, _ in forms(rank, size, (11,), torch.bool):
        assert all(output.view(torch.uint8).max() <= 1 for output in outputs)
    verify(forms(rank, size, (11,), torch.bool, combine=torch.logical_or, async_op=True))
    values = [each + 1j * each.flip(0) for each in parts(size, 5)]
    dist.all_reduce(out := values[rank].clone())
    same(out, sum(values))


def check_average(rank, size):
    for dtype in FLOATS:
        for _, outputs, expected in forms(rank, size, (11,), dtype, op="AVG"):
            torch.testing.assert_close(outputs, expected)


def check_empty_and_scalar(rank, size):
    verify(forms(rank, size, (2, 0)))
    dist.all_reduce(out := torch.tensor(rank + 1.0))
    assert out == size * (size + 1) / 2
    dist.all_reduce_coalesced([torch.empty(0), out := torch.ones(3)])
    assert (out == size).all()


def check_views(rank, size):
    layouts = [transposed, column, offset, plain]
    for async_op in False, True:
        for turn in range(len(layouts)):
            for layout in layouts[turn], layouts[(turn + rank) % len(layouts)]:
                verify(forms(rank, size, (3, 5), layout=layout, async_op=async_op))


def check_expanded_tensors(rank, size):
    for async_op in False, True:
        keywords, total = {"async_op": async_op}, torch.full((3, 4), size * (size + 1) / 2)

        def mine(rows=3):
            return torch.full((4,), rank + 1.0).expand(rows, 4)

        verify([(dist.all_reduce(out := mine(), **keywords), [out], [total])])
        verify([(dist.broadcast(out := mine(), 0, **keywords), [out], [total * 0 + 1])])
        verify([(dist.reduce_scatter_tensor(out := total * 0, mine(3 * size), **keywords), [out], [total])])
        work = dist.all_gather(outs := [total * 0 for _ in range(size)], mine(), **keywords)
        verify([(work, outs, [total * 0 + 1 + each for each in range(size)])])


def check_bytes_of_any_type(rank, size):
    dtype = (torch.uint8, torch.float64, torch.int32)[rank % 3]
    for root in [*range(size)] * 4:
        dist.broadcast((out := torch.full([70_002], rank + 1.0)).view(dtype), root)
        assert (out == root + 1).all()
    for _ in range(2):
        dist.all_gather_into_tensor(
            (out := torch.zeros(2 * size)).view(dtype), torch.full([2], rank * 1.0).view(dtype)
        )
        same(out, torch.arange(size).repeat_interleave(2) * 1.0)


def check_reduce_scatter_reads_at_once_and_writes_at_the_wait(rank, size):
    for _ in range(10):
        time.sleep(0.005 * rank)
        whole = torch.ones(size, 1000)
        work = dist.reduce_scatter_tensor(out := whole[rank : rank + 1], whole, async_op=True)
        time.sleep(0.02 * (rank == 1))
        whole.zero_()
        verify([(work, [out], [torch.full((1, 1000), size * 1.0)])])
        work = dist.reduce_scatter(out := torch.zeros(1000), list(whole.fill_(1)), async_op=True)
        whole.untyped_storage().resize_(0)
        verify([(work, [out], [torch.full([1000], size * 1.0)])])


def check_barrier_waits_for_callbacks(rank, size):
    """Also for those of other ranks, and for one that makes a call of its own on another group."""
    store, other = dist.group.WORLD.get_group_store().clone(), dist.new_group()

    def callback(_):
        dist.all_reduce(torch.ones(5), group=other)
        time.sleep(0.02)
        store.add("callbacks", 1)

    for turn in range(1, 9):
        dist.all_reduce(torch.ones(5), async_op=True).get_future().then(callback)
        dist.barrier()
        assert store.add("callbacks", 0) >= turn * size


def check_aliased_input_and_output(rank, size):
    whole = parts(size, 4 * size)
    out = whole[rank].clone()
    dist.reduce_scatter_tensor(out.chunk(size)[rank], out)
    dist.all_gather_into_tensor(out, out.chunk(size)[rank])
    same(out, sum(whole))


def check_autograd_and_inference_tensors(rank, size):
    for layout in plain, transposed:
        weight = layout(torch.ones(2, 3)).requires_grad_()
        loss = weight.square().sum()
        dist.all_reduce(weight, async_op=True).wait()
        loss.backward()  # raises if the weight's version has changed
        assert (weight == size).all()
        for mode in torch.inference_mode, torch.no_grad:
            with mode():  # a new group's calls queue up behind its first round, and start on another thread
                needy = lambda tensor, layout=layout: layout(tensor).requires_grad_()  # noqa: E731
                verify(list(forms(rank, size, (2, 3), layout=needy, group=dist.new_group(), async_op=True)))


def check_coalescing_manager(rank, size):
    small = [parts(size, count, 2) for count in (3, 5)]
    big = [parts(size, size * count, 2) for count in (3, 5)]
    for layout in plain, transposed if rank else plain:
        gathered, shares = ([layout(each[0] * 0) for each in group] for group in (big, small))
        with dist._coalescing_manager():
            for out, each in zip(gathered, small, strict=True):
                dist.all_gather_into_tensor(out, layout(each[rank]))
        with dist._coalescing_manager(async_ops=True) as manager:
            for out, each in zip(shares, big, strict=True):
                dist.reduce_scatter_tensor(out, layout(each[rank]))
        manager.wait()
        same(gathered, [torch.cat(each) for each in small])
        same(shares, [sum(each).chunk(size)[rank] for each in big])


def check_functional(rank, size):
    values, world = parts(size, 2 * size, 3), dist.group.WORLD
    mine, total, share = values[rank], sum(values), sum(values).chunk(size)[rank]
    calls = [
        ([functional.all_reduce(mine, "sum", world)], total),
        ([functional.broadcast(mine, 1, world)], values[1]),
        ([functional.all_gather_tensor(mine, 0, world)], torch.cat(values)),
        ([functional.all_gather_tensor(mine, 1, world)], torch.cat(values, 1)),
        ([functional.reduce_scatter_tensor(mine, "sum", 0, world)], share),
        (functional.all_reduce_coalesced([mine, mine], "sum", world), total),
        (functional.all_gather_into_tensor_coalesced([mine, mine], world), torch.cat(values)),
        (functional.reduce_scatter_tensor_coalesced([mine, mine], "sum", [0, 0], world), share),
    ]
    for outputs, expected in calls:
        for output in outputs:
            same(output + 0, expected)


def check_many_in_flight(rank, size):
    calls = [call for count in range(1, 13) for call in forms(rank, size, (count**3,), async_op=True)]
    verify(reversed(calls))


def check_async_on_some_ranks(rank, size):
    for turn in range(6):
        verify(list(forms(rank, size, (500,), async_op=(rank + turn) % 2 == 0)))


def check_futures(rank, size):
    for turn in range(20):
        values = parts(size, 2, turn + 1)
        work = dist.all_reduce((transposed if turn % 2 else plain)(values[rank]), async_op=True)
        same(work.get_future().then(lambda future: future.value()[0] * 2).wait(), 2 * sum(values))
        assert work.wait() and work.wait() and work.is_completed()
        same(work.result(), [sum(values)])
        work = dist.all_gather([values[0] * 0 for _ in values], values[rank], async_op=True)
        same(work.get_future().wait(), values)


def check_work_of_a_synchronous_call(rank, size):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for _ in range(2):  # on stock, then on the arm
        work = dist.group.WORLD.allreduce([torch.ones(3)], options)
        assert work.wait() and work.is_completed()
        same(work.get_future().wait(), [torch.full([3], float(size))])


def check_async_call_does_not_wait_for_peers(rank, size):
    store = dist.group.WORLD.get_group_store()
    if rank:
        store.wait(["issued"])
    calls = [call for _ in range(5) for call in forms(rank, size, (9,), async_op=True)]
    if rank == 0:
        assert not calls[0][0].is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            calls[0][0].wait(timedelta(milliseconds=10))
        store.set("issued", "")
    verify(calls[1:])


def check_dropped_works(rank, size):
    """Nothing waits, so the barrier must. Afterwards nothing of ours keeps the tensors."""
    time.sleep(0.05 * rank)
    tensors = [torch.ones(300_000) for _ in range(8)]
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert all((tensor == size).all() for tensor in tensors)
    first = weakref.ref(tensors[0].untyped_storage())
    del tensors
    gc.disable()
    try:
        deadline = time.monotonic() + 10
        while first() is not None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        gc.enable()


def check_async_barrier(rank, size):
    for _ in range(2):
        dist.all_reduce(out := torch.ones(1_000_000), async_op=True)
        dist.barrier(async_op=True).wait()
        assert (out == size).all()
    dist.monitored_barrier()


def check_groups_in_different_orders(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    for _ in range(4):
        order = groups[:: 1 if rank % 2 else -1]
        verify([call for group in order for call in forms(rank, size, (50,), group=group, async_op=True)])


def check_groups_on_threads(rank, size):
    done = []

    def use(group):
        for _ in range(3):
            verify(forms(rank, size, (50,), group=group))
        done.append(group)

    threads = [threading.Thread(target=use, args=[dist.new_group()]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 2


def check_subgroups(rank, size):
    for members in [0, size - 1], [*range(1, size)], [0]:
        group = dist.new_group(members)
        if rank in members:
            assert dist.get_backend(group) == "gloo"
            verify(forms(members.index(rank), len(members), (7,), group=group))


def check_other_calls_between_plans(rank, size):
    for _ in range(3):
        calls = list(forms(rank, size, (5,), async_op=True))
        mine = torch.full([size], float(rank))
        calls.append(
            (dist.all_to_all_single(out := mine * 0, mine, async_op=True), [out], [torch.arange(size) * 1.0])
        )
        pieces = [torch.full([size], float(each)) for each in range(size)]
        work = dist.scatter(out := mine * 0, None if rank else pieces, src=0, async_op=True)
        verify([*calls, (work, [out], [mine])])


def check_invalid_calls(rank, size):
    """Returns the errors. The group must work afterwards."""
    one, world = torch.ones(4), dist.group.WORLD
    calls = [
        partial(dist.all_reduce, one, ReduceOp.BAND),
        partial(dist.all_reduce, one.short()),
        partial(dist.all_reduce_coalesced, [one, one.double()]),
        partial(dist.all_gather, [one] * (size + 1), one),
        partial(dist.all_gather, [torch.ones(5)] * size, one),
        partial(dist.all_gather_into_tensor, torch.ones(4 * size + 1), one),
        partial(dist.all_gather_into_tensor, torch.ones(4 * size).double(), one),
        partial(dist.reduce_scatter_tensor, one, torch.ones(4 * size + 1)),
        partial(dist.reduce_scatter, one, [one] * (size - 1)),
        lambda: world.broadcast(one, size).wait(),
        lambda: world.reduce(one, -1).wait(),
        lambda: world.allreduce([one, torch.ones(5)]).wait(),
    ]
    errors = []
    for call in calls:
        with pytest.raises((RuntimeError, ValueError)) as caught:
            call()
        text = str(caught.value).splitlines()[0].rpartition("] ")[2]  # less the time that some begin with
        errors.append(f"{caught.type.__name__}: {text}")
        verify([next(forms(rank, size, (3,)))])
    # An asynchronous call is refused at once too, even behind calls that wait for a peer.
    time.sleep(0.1 * rank)
    pending = list(forms(rank, size, (7777,), async_op=True))
    for call in calls[2:9]:
        with pytest.raises((RuntimeError, ValueError)):
            call(async_op=True)
    verify(pending)
    return errors


def check_inf_and_nan(rank, size):
    for dtype in FLOATS:
        values = [torch.ones(4, dtype=dtype) for _ in range(size)]
        values[0][:2], values[-1][1:3] = torch.inf, torch.tensor([-torch.inf, torch.nan])
        dist.all_reduce(out := values[rank].clone())
        same(out, sum(values))


def check_rounding(rank, size):
    """Returns sums that depend on the order of summation."""
    sums = []
    for dtype in FLOATS:
        torch.manual_seed(0)
        values = torch.randn(size, 30_001, dtype=torch.float64).to(dtype)
        for _ in range(5):
            dist.all_reduce(out := values[rank].clone())
            error = (out.double() - values.double().sum(0)).abs()
            assert (error <= size * torch.finfo(dtype).eps * values.double().abs().sum(0)).all()
            sums.append(out)
    return sums


def check_deterministic_algorithms(rank, size):
    """The flag is set on one rank only, and after the group has begun to run plans."""
    check_rounding(rank, size)
    torch.use_deterministic_algorithms(rank == 1)
    try:
        group = dist.new_group()
        plans.clear()
        for _ in range(30):
            verify(forms(rank, size, (100,), group=group))
    finally:
        torch.use_deterministic_algorithms(False)
