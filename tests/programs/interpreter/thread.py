"""Runs a list of steps on one thread of a rank. Each `do` is a method here."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from tests.programs.interpreter.invalid import start_invalid
from tests.programs.interpreter.pending import Pending
from tests.programs.interpreter.tensors import Tensors, digest

# Far beyond the launcher's patience, so that waiting for it counts as a hang.
GROUP_TIMEOUT = timedelta(seconds=300)
# Stock aborts if a Gloo worker still needs the GIL, to drop its last tensors, as the interpreter shuts down.
SETTLE_SECONDS = 0.05


class Thread:
    """`where` is a step's place: `2#5.1` is step 1 in repetition 5 of step 2."""

    def __init__(self, rank, store, groups, records):
        self.rank, self.store, self.groups, self.records = rank, store, groups, records
        self.pending, self.repetition = [], 0

    def run(self, steps, prefix=""):
        for index, step in enumerate(steps):
            if self.rank in step.get("on", [self.rank]) and (
                "group" not in step or step["group"] in self.groups
            ):
                getattr(self, step["do"])(step, f"{prefix}{index}")

    def repeat(self, step, where):
        outer = self.repetition
        for self.repetition in range(step["times"]):
            self.run(step["steps"], f"{where}#{self.repetition}.")
        self.repetition = outer

    def any_order(self, step, where):
        for index in step["orders"][self.rank]:
            self.run(step["blocks"][index], f"{where}.{index}.")

    def threads(self, step, where):
        with ThreadPoolExecutor(len(step["threads"])) as pool:
            for done in [
                pool.submit(self._another().run, steps, f"{where}.{index}.")
                for index, steps in enumerate(step["threads"])
            ]:
                done.result()

    def daemon(self, step, where):
        threading.Thread(target=self._another().run, args=(step["steps"], f"{where}."), daemon=True).start()
        time.sleep(0.2)  # for the thread to block in its call

    def call(self, step, where):
        self.records.count_calls(1)
        with self._recording_errors(step, where):
            pending = Pending(step, where, self.groups[step["group"]])
            if pending.is_async:
                self.pending.append(pending)
            else:
                self._finish(pending, "wait")

    def finish(self, step, where):
        how, barrier_group = step["how"], step.get("barrier_group")
        if how == "barrier" and barrier_group in self.groups:
            dist.barrier(self.groups[barrier_group])
        while self.pending:
            pending = self.pending.pop(-1 if how == "reversed" else 0)
            covered = how == "barrier" and pending.step["group"] == barrier_group
            self._finish(pending, "after barrier" if covered else how)

    def wait_briefly(self, step, where):
        with self._recording_errors({"fails": True}, where):
            self.pending[-1].handle.wait(timedelta(seconds=step["seconds"]))
        self.records.result(f"{where}.is_completed", self.pending[-1].handle.is_completed())

    def hook(self, step, where):
        def callback(index, done):
            inner = self._another()
            inner.run([step["inner"][index], {"do": "finish", "how": "future"}], f"{where}.{index}.")
            return done.value()

        self.call(step["call"], where)
        pending = self.pending.pop()
        for index in range(len(step["inner"])):
            pending.future = pending.future.then(partial(callback, index))
        # At once, since a later call from this thread would race with the callbacks' for its place in order.
        self._finish(pending, step["how"])
        self.records.result(f"{where}.done", pending.future.done())
        pending.future.wait()

    def invalid(self, step, where):
        stage = "call"
        try:
            work = start_invalid(step["kind"], self.groups[step["group"]], step["async_op"])
            stage = "wait"
            if work:
                work.wait()
            self.records.result(where, "no error")
        except (RuntimeError, ValueError, TypeError) as error:
            text = re.sub(r"\[F\d+ [\d:.]+ ", "[", str(error))  # a failed C++ check tells the time
            self.records.result(where, f"{stage} raised {type(error).__name__}: {text}")

    def objects(self, step, where):
        group, root = self.groups[step["group"]], step["root"]
        mine, size = {"rank": self.rank, "text": where * (1 + 9 * self.rank)}, group.size()
        got = [None] * size
        self.records.count_calls(2)  # the sizes, and then the data
        match step["kind"]:
            case "all_gather":
                dist.all_gather_object(got, mine, group)
            case "broadcast":
                dist.broadcast_object_list(got := [mine, self.rank], root, group)
            case "gather":
                dist.gather_object(mine, got if self.rank == root else None, root, group)
            case "scatter":
                dist.scatter_object_list(got, [(mine, each) for each in range(size)], root, group)
        self.records.result(where, repr(got))

    def send_recv(self, step, where):
        tensor = Tensors("float32", f"{where} {self.rank}").input([step["numel"]])
        keywords, is_async = (
            {"group": self.groups[step["group"]], "tag": step["tag"]},
            step["kind"] == "asynchronous",
        )
        if self.rank == step["source"]:
            work = (dist.isend if is_async else dist.send)(tensor, step["target"], **keywords)
        elif self.rank == step["target"]:
            source = None if step["kind"] == "any_source" else step["source"]
            work = (dist.irecv if is_async else dist.recv)(tensor, source, **keywords)
        else:
            return
        self.records.result(where, [work.wait() if is_async else work, digest([tensor])])

    def monitored_barrier(self, step, where):
        with self._recording_errors(step, where):
            dist.monitored_barrier(self.groups[step["group"]], timedelta(seconds=step["seconds"]))
            self.records.result(where, "no error")

    def new_group(self, step, where):
        group = dist.new_group(step["ranks"], GROUP_TIMEOUT)
        if self.rank in step["ranks"]:
            self.groups[step["name"]] = group

    def destroy_group(self, step, where):
        dist.destroy_process_group(self.groups.pop(step["group"]))

    def set_timeout(self, step, where):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=step["seconds"]), self.groups[step["group"]])

    def store_set(self, step, where):
        self.store.set(f"{step['key']} {self.repetition}", "set")

    def store_wait(self, step, where):
        self.store.wait([f"{step['key']} {self.repetition}"])

    def sleep(self, step, where):
        if step.get("at", self.repetition) == self.repetition:
            time.sleep(step["seconds"])

    def await_exit(self, step, where):
        while not Path(f"{step['rank']}.exited").exists():
            time.sleep(0.01)

    def exit(self, step, where):
        """After `destroy` and `return` the rank has no more steps, so the script ends."""
        self.records.result(where, step["how"])
        match step["how"]:
            case "os._exit":
                os._exit(0)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "destroy":
                self.pending.clear()
                dist.destroy_process_group()
                self.groups.clear()
                return
        time.sleep(SETTLE_SECONDS)
        if step["how"] == "sys.exit":
            sys.exit(3)
        if step["how"] == "raise":
            raise ValueError("the program's own exception")

    def _another(self):
        return Thread(self.rank, self.store, self.groups, self.records)

    def _finish(self, pending, how):
        with self._recording_errors(pending.step, pending.where):
            result = pending.result(how)
            if not pending.step.get("undefined"):
                self.records.result(pending.where, "no error" if pending.step.get("fails") else result)

    @contextmanager
    def _recording_errors(self, step, where):
        """The program goes on only after an error that it expects. Those have no fixed text or subclass."""
        try:
            yield
        except Exception as error:
            if step.get("fails") and isinstance(error, RuntimeError):
                self.records.result(where, "raised RuntimeError")
                return
            if not step.get("undefined"):
                self.records.result(where, f"raised {type(error).__name__}: {error}")
            raise
