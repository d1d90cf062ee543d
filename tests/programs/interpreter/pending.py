"""A call that has started: its callbacks, the ways to wait for it, and what it left in its tensors."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.programs.generator.calls import has_future
from tests.programs.interpreter.collectives import Call, functional
from tests.programs.interpreter.tensors import Tensors, digest, flatten


class Pending:
    def __init__(self, step, where, group):
        self.step, self.where = step, where
        self.is_async = dist.get_rank() in step.get("async", ())
        self._tensors = Tensors(step.get("dtype", "float32"), f"{where} {dist.get_rank()}")
        self._divisor = group.size() if step.get("op") == "AVG" else None
        is_root = group.rank() == step.get("root")
        self._defined = not step.get("undefined") and (step["collective"] != "reduce" or is_root)
        self.handle = Call(step, group, self._tensors, self.is_async).start()
        self.future = None
        """The last of the chain, if waiting for it is enough."""
        if self.is_async and has_future(step):
            self.future = self.handle.get_future() if isinstance(self.handle, dist.Work) else self.handle
        if self.is_async:
            self._reuse_inputs(step.get("reuse"))
            for method in step.get("callbacks", ()):
                self.future = getattr(self.future, method)(_change)

    def result(self, how):
        """Waits in that way if stock defines it for this call, and otherwise with `wait()`."""
        # Gloo's reduce-scatter returns a Work on which nothing but `wait()` has any effect.
        is_work = self.is_async and isinstance(self.handle, dist.Work) and has_future(self.step)
        values = []
        if isinstance(self.handle, list):
            values = [functional.wait_tensor(each) for each in self.handle]
        elif self.future and (how == "future" or not is_work):
            values = flatten(self.future.wait())
        elif is_work and how == "poll":
            while not self.handle.is_completed():
                time.sleep(0.001)
        elif is_work and how == "timeout":
            assert self.handle.wait(timedelta(seconds=200))
        elif self.handle and not (is_work and how == "after barrier"):
            self.handle.wait()
        return digest(self._tensors.bases + values, self._divisor) if self._defined else None

    def _reuse_inputs(self, reuse):
        for base in self._tensors.input_bases if reuse else ():
            if reuse == "free":  # as FSDP does
                self._tensors.bases = [each for each in self._tensors.bases if each is not base]
                base.untyped_storage().resize_(0)
            else:
                base.fill_(1)


def _change(done):
    time.sleep(0.002)  # long enough that a `wait()` which does not wait for callbacks returns first
    for tensor in flatten(done.value()):
        tensor.logical_not_() if tensor.dtype == torch.bool else tensor.mul_(2).add_(1)
    return done.value()
