"""The mapping from the GPU's clock to the host's, and the watch on NCCL's groups."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dynamiccl.runtime.nccl import gpu, timing
from dynamiccl.runtime.nccl.timing import Mark, Reader, Timing
from tests.nccl import stand_in
from tests.nccl.stand_in import Event, Stream

DEVICE = torch.device("cpu")


@pytest.fixture
def stream(monkeypatch):
    """Time passes only in a sleep."""
    stream, clock = Stream(), SimpleNamespace(now=1.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(stand_in, "time", clock)
    monkeypatch.setattr(timing, "perf_counter", clock.perf_counter)
    monkeypatch.setattr(timing, "sleep", lambda seconds: setattr(clock, "now", clock.now + seconds))
    monkeypatch.setattr(gpu, "record_event", lambda device: Event(stream))
    monkeypatch.setattr(gpu, "prepare_reader", lambda device: None)
    return stream


def test_a_call_is_placed_where_the_gpu_ran_it_and_not_where_it_was_made(stream, monkeypatch):
    monkeypatch.setattr(timing, "ANCHOR_SECONDS", 0.03)
    reader = Reader(lambda: False)
    reader.read(Timing(DEVICE, Mark(DEVICE), Mark(DEVICE)))  # an idle GPU pins the offset
    for _ in range(3):
        stream.free_at = timing.perf_counter() + 0.05
        before = Mark(DEVICE)
        stream.free_at += 0.002
        _, start, finish = reader.read(Timing(DEVICE, before, Mark(DEVICE)))
        assert start == pytest.approx(before.event.time, abs=1e-4)
        assert finish - start == pytest.approx(0.002, abs=1e-5)


def test_a_cancelled_reader_gives_up_on_a_gpu_that_hangs(stream):
    stream.free_at, answers = float("inf"), iter([False, False, True])
    assert Reader(lambda: next(answers)).read(Timing(DEVICE, Mark(DEVICE), Mark(DEVICE))) is None


def test_a_group_is_open_between_torchs_two_calls_unless_one_fails(monkeypatch):
    for name in "_start_coalescing", "_end_coalescing":
        monkeypatch.setattr(dist.ProcessGroup, name, lambda divisor: 1 / divisor)
    monkeypatch.delattr(dist, "ProcessGroupNCCL", raising=False)
    gpu.follow_groups.__wrapped__()
    with pytest.raises(ZeroDivisionError):
        dist.ProcessGroup._start_coalescing(0)
    assert not gpu.in_open_group()
    dist.ProcessGroup._start_coalescing(1)
    assert gpu.in_open_group()
    with pytest.raises(ZeroDivisionError):
        dist.ProcessGroup._end_coalescing(0)
    assert not gpu.in_open_group()
