"""Imports torch and dynamiccl once, then forks a launcher for each folder named on its input."""

import gc
import json
import pkgutil
import signal
import sys
import warnings
from importlib import import_module

import torch

import dynamiccl.runtime
from tests.programs.launcher import fork, launch


def serve():
    """Returns in each launcher, with its folder."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # launchers answer on our output, so nobody waits for them
    for line in sys.stdin:
        if not fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return line.rstrip("\n")
    sys.exit()


if __name__ == "__main__":
    for module in pkgutil.walk_packages(dynamiccl.runtime.__path__, "dynamiccl.runtime."):
        import_module(module.name)
    # Programs use the names that every supported torch has, some of which are deprecated.
    warnings.simplefilter("ignore", FutureWarning)
    print(json.dumps({"torch": torch.__version__, "dynamiccl": dynamiccl.__path__[0]}), flush=True)
    gc.freeze()  # or each rank's collector would touch, and so copy, every page of torch's objects
    # Kept, as a script's globals are, until the interpreter shuts down.
    thread = launch(serve())
