"""The ways in: `dynamiccl run`, `dynamiccl exec` and `dynamiccl.enable()`."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from torch.distributed import run as stock_run

from dynamiccl.cli import Parser, run
from tests.jobs.launch import (
    DYNAMICCL,
    EXAMPLES,
    METRICS,
    finished,
    output_of,
    plans_measured,
    started,
    torchrun,
)

JOB = Path(__file__).with_name("job.py")
LIKE_OURS = ["--mode", "train", "--policy=x", "--metrics", "loss", "--a", "-h", "--", "two words"]


def facts(folder):
    return json.loads((folder / "facts1.json").read_text())


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    "words",
    [
        ["train.py", *LIKE_OURS],
        ["--nproc_per_node", "2", "--nnodes=1:4", "--log-dir", "logs", "-m", "package.train", "--arm", "x"],
        ["--nproc-per", "2", "--mod", "train", "--po", "1"],
        ["--no-python", "-r", "3", "--max-restarts", "2", "./train.sh", "--summary"],
    ],
)
def test_run_reads_arguments_as_torchrun_does(words):
    run.configure(parser := Parser())
    ours, stocks = vars(parser.parse_args(["--alpha", "0.5", *words])), vars(stock_run.parse_args(words))
    assert {name: value for name, value in ours.items() if value is not None or name in stocks} == stocks | {
        "alpha": "0.5"
    }


def test_run_tunes_a_module_and_passes_its_flags(tmp_path):
    command = [*DYNAMICCL, "run", METRICS, "--arm=star", *torchrun(), "-m", "job", *LIKE_OURS]
    output = output_of(command, tmp_path, PYTHONPATH=str(JOB.parent))
    assert facts(tmp_path) == {"arguments": LIKE_OURS, "backend": "gloo", "ours": True}
    assert plans_measured(tmp_path) == {"star"}
    assert ": star at " in output


def test_run_tunes_forked_workers(tmp_path):
    output_of([*DYNAMICCL, "run", METRICS, *torchrun(), "--run-path", "--start-method=fork", JOB], tmp_path)
    assert plans_measured(tmp_path)


def test_run_fails_as_torchrun_does(tmp_path):
    output = output_of(
        [*DYNAMICCL, "run", *torchrun(), "--no-python", "sh", "-c", "exit 7"], tmp_path, code=1
    )
    assert "ChildFailedError" in output
    assert "exitcode  : 7" in output


def test_run_passes_signals_on(tmp_path):
    program(tmp_path / "worker", "trap 'touch heard; exit' TERM; echo ready $$; while :; do sleep 0.1; done")
    with started([*DYNAMICCL, "run", *torchrun(1), "--no-python", "./worker"], tmp_path) as process:
        worker = next(int(line.split()[1]) for line in process.stdout if line.startswith("ready"))
        process.terminate()
        assert "SignalException" in finished(process, code=1)
    assert (tmp_path / "heard").exists()
    assert not psutil.pid_exists(worker)


def test_exec_tunes_spawned_ranks(tmp_path):
    output = output_of([*DYNAMICCL, "exec", METRICS, sys.executable, JOB, "spawn"], tmp_path)
    assert plans_measured(tmp_path)
    assert output.count("dynamiccl (tune)") == 1


@pytest.fixture
def slurm(tmp_path):
    """The variables for a stand-in whose `srun` starts two tasks on this host."""
    program(tmp_path / "srun", 'SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!')
    program(tmp_path / "scontrol", "echo 127.0.0.1; echo 127.0.0.1")
    program(tmp_path / "dynamiccl", f'exec "{sys.executable}" -m dynamiccl "$@"')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1"}
    return job | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": port}


def test_exec_observes_the_tasks_of_srun(tmp_path, slurm):
    command = [*DYNAMICCL, "exec", METRICS, "--mode=observe", "srun", sys.executable, JOB]
    assert "dynamiccl (observe): 2 ranks" in output_of(command, tmp_path, **slurm)
    assert not plans_measured(tmp_path)


def test_the_slurm_script(tmp_path, slurm):
    output_of(
        [EXAMPLES / "slurm.sh", METRICS, "--local-addr=127.0.0.1", EXAMPLES / "ddp.py"], tmp_path, **slurm
    )
    assert plans_measured(tmp_path)


def test_exec_keeps_arguments_exit_code_and_signals(tmp_path):
    command = [*DYNAMICCL, "exec", "sh", "-c", 'printf "%s\\n" "$@"; exit 7', "sh", *LIKE_OURS]
    assert output_of(command, tmp_path, code=7).splitlines() == LIKE_OURS
    output_of([*DYNAMICCL, "exec", "--", "sh", "-c", "kill -PIPE $$"], tmp_path, code=-signal.SIGPIPE)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "expected a command"),
        (["./absent"], "cannot run ./absent"),
        (["--arm=rung", "true"], "unknown arm"),
    ],
)
def test_exec_refuses_in_one_line(tmp_path, words, text):
    (line,) = output_of([*DYNAMICCL, "exec", *words], tmp_path, code=2).splitlines()
    assert text in line


def test_exec_leaves_other_pythons_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    code = "import sys; print({'torch', 'dynamiccl'} & set(sys.modules))"
    output = output_of([*DYNAMICCL, "exec", sys.executable, "-c", code], tmp_path, PYTHONPATH=str(tmp_path))
    assert output.splitlines() == ["their own", "their own", "set()"]


@pytest.mark.parametrize("debug", ["on", "off"])
def test_a_failure_to_enable_shows_its_traceback_only_when_debugging(tmp_path, debug):
    code = "import os; os.environ['DYNAMICCL_ALPHA'] = '7'; import torch; print('went on')"
    output = output_of([*DYNAMICCL, "exec", "--debug", debug, sys.executable, "-c", code], tmp_path)
    assert "running on stock, because of InputError" in output and "went on" in output
    assert ("Traceback" in output) == (debug == "on")


def test_mode_off_adds_nothing_to_the_job(tmp_path):
    command = [*DYNAMICCL, "exec", "--mode=off", "printenv", "PYTHONPATH"]
    assert output_of(command, tmp_path, PYTHONPATH="theirs") == "theirs\n"


@pytest.mark.parametrize(
    "change",
    [
        "del torch.distributed.ProcessGroup.abort",
        "import dynamiccl.runtime.torch_api as api; api.operators = lambda: {'allreduce_': ['other']}",
    ],
    ids=["method", "operator"],
)
def test_an_unknown_torch_runs_on_stock_with_one_warning(tmp_path, change):
    code = f"""
import dynamiccl, job, torch
{change}
dynamiccl.enable(metrics_textfile="job.prom")
dynamiccl.enable(metrics_textfile="job.prom")
torch.multiprocessing.start_processes(job.work, (2,), nprocs=2, start_method="fork")
"""
    output = output_of([sys.executable, "-c", code], tmp_path, PYTHONPATH=str(JOB.parent))
    assert output.count("dynamiccl") == output.count("running on stock") == 1, output
    assert facts(tmp_path)["backend"] == "gloo"
    assert not (tmp_path / "job.prom").exists()
