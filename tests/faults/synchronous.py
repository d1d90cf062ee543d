"""Programs that look closely at a synchronous call, which may skip torch's dispatcher."""

import os
import signal
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllreduceOptions
from torch.utils._python_dispatch import TorchDispatchMode

from dynamiccl.runtime.torch_api import FinishedWork
from tests.faults.cold import begin
from tests.faults.ranks import rank, step, until_planned


def blocking():
    (options := AllreduceOptions()).asyncOp = False
    return options


def its_work_is_whole():
    size, _ = begin()
    works = []
    while FinishedWork not in map(type, works):
        works.append(work := dist.group.WORLD.allreduce([ones := torch.ones(9)], blocking()))
        for each in work, dist.Work.unbox(work.boxed()):
            assert each.wait() and each.get_future().value()[0].data_ptr() == ones.data_ptr()
        assert work.is_completed() and ones.eq(size).all()
    assert work.result()[0] is ones


def watchers_see_it():
    """On one rank alone, so its calls must also match those that take the other way."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    begin()
    until_planned()
    seen = []
    if rank() == 0:
        with Mode():
            step()
        with torch.profiler.profile() as profile:
            step()
        assert "c10d::allreduce_" in seen
        assert "c10d::allreduce_" in [event.name for event in profile.events()]
    else:
        step(), step()


def wrong_arguments_raise():
    begin()
    until_planned()
    for tensors in torch.ones(1), [[torch.ones(1)]], [None]:
        with pytest.raises(TypeError, match="incompatible function arguments"):
            dist.group.WORLD.allreduce(tensors, blocking())
    step()


def a_subclass_keeps_torchs_method():
    class Wrapper(dist.ProcessGroup):
        pass

    theirs = dist.ProcessGroup.allreduce
    begin()
    assert Wrapper(0, 1).allreduce.__func__ is theirs


def handlers_stay_the_scripts():
    seen = []
    earlier = partial(lambda label, *_: seen.append(label), "earlier")
    signal.signal(signal.SIGUSR1, earlier)
    begin()
    until_planned()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, later := lambda *_: seen.append("later")) is earlier
    step()
    signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is later
    step()
    signal.raise_signal(signal.SIGUSR1)
    assert seen == ["earlier", "later"]
    with pytest.raises(KeyboardInterrupt) as caught:
        signal.raise_signal(signal.SIGINT)
    assert len(traceback.extract_tb(caught.tb)) == 1


def checks_for_nan():
    os.environ["TORCH_DIST_NAN_CHECK"] = "1"
    begin()
    assert not any(step(number) for number in range(50))
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.full([1024], torch.nan))
