"""Runs a script on stock and then tuned, each in a fork, so that torch is imported once. The arguments are
the script's command line."""

import os
import runpy
import sys

import torch  # noqa: F401

sys.argv = sys.argv[1:]
for number, tuned in enumerate([False, True]):
    if not (pid := os.fork()):
        os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1000 * number)
        if tuned:
            import dynamiccl

            dynamiccl.enable(summary=os.environ.get("DYNAMICCL_SUMMARY", "off"))
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    if os.waitpid(pid, 0)[1]:
        sys.exit(1)
