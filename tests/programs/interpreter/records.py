"""What a rank leaves for the comparison, written unbuffered so that it survives any kind of exit."""

import json
import os
from functools import wraps
from importlib import import_module
from importlib.util import find_spec


class Records:
    def __init__(self, rank):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._results, self._counts = os.open(f"{rank}.results", flags), os.open(f"{rank}.counts", flags)

    def result(self, where, value):
        os.write(self._results, f"{json.dumps([where, value])}\n".encode())

    def count_calls(self, count):
        os.write(self._counts, b"c" * count)

    def count_plans(self):
        """The only use of dynamiccl's internals: without it, a run that never left stock would pass."""
        if find_spec("dynamiccl.runtime.gloo.plan_run"):
            owner, name = import_module("dynamiccl.runtime.gloo.plan_run").PlanRun, "__init__"
        else:
            owner, name = import_module("dynamiccl.runtime.gloo.executor").Executor, "run"
        method = getattr(owner, name)

        @wraps(method)
        def counted(*args, **keywords):
            os.write(self._counts, b"p")
            return method(*args, **keywords)

        setattr(owner, name, counted)
