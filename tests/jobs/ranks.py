"""Runs a module's checks on real ranks: `python -m tests.jobs.ranks MODULE FOLDER SETTINGS [CHECK...]`.

Ranks are forked, so that torch is imported once for all settings. Each check starts cold, in new processes.
"""

import faulthandler
import json
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import dynamiccl
import dynamiccl.runtime.process
from dynamiccl.runtime.gloo.plan_run import PlanRun

TIMEOUT = timedelta(seconds=60)
plans = []
"""The collective of each plan that has run during this check."""


def checks_of(module):
    return [name.removeprefix("check_") for name in vars(module) if name.startswith("check_")]


def count_plans():
    init = PlanRun.__init__

    def counted(run, context, arm, message, *rest):
        plans.append(message.collective)
        init(run, context, arm, message, *rest)

    PlanRun.__init__ = counted


def run_rank(module, name, folder, rank, size, options):
    global world
    torch.set_num_threads(1)
    count_plans()
    dynamiccl.enable(summary="off", **options)
    faulthandler.dump_traceback_later(2 * TIMEOUT.seconds, exit=True)
    store = dist.FileStore(str(folder / f"{name}.store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    # Kept, because stock aborts if a hook on one of Gloo's threads drops the last reference to its group.
    world = dist.group.WORLD
    try:
        result = {"value": getattr(module, f"check_{name}")(rank, size)}
    except Exception:
        result = {"error": traceback.format_exc()}
    torch.save(result | {"plans": plans}, folder / f"{name}.{rank}")
    dist.destroy_process_group()


def main(module_name, folder, settings, *only):
    module = import_module(module_name)
    for setting, options in json.loads(settings).items():
        size, names = options.pop("size"), options.pop("checks", None) or checks_of(module)
        place = Path(folder, setting)
        place.mkdir()
        os.chdir(place)
        codes = []
        for name in only or names:
            ranks = [
                multiprocessing.get_context("fork").Process(
                    target=run_rank, args=(module, name, place, rank, size, options)
                )
                for rank in range(size)
            ]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
            codes += [rank.exitcode for rank in ranks]
        (place / "exits").write_text(json.dumps(codes))


if __name__ == "__main__":
    # By its name, so that the checks share its list of plans.
    import_module("tests.jobs.ranks").main(*sys.argv[1:])
