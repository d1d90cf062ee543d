"""Starts the jobs that these tests look at."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
DYNAMICCL = [sys.executable, "-m", "dynamiccl"]
METRICS = "--metrics-textfile=job.prom"
EXAMPLES = ROOT / "integrations" / "examples"
PATIENCE_SECONDS = 900


@contextmanager
def started(command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DYNAMICCL_")}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=inherited | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(command, folder, code=0, **variables):
    with started(command, folder, **variables) as process:
        return finished(process, code)


def finished(process, code=0):
    output = process.communicate(timeout=PATIENCE_SECONDS)[0]
    assert process.returncode == code, output
    return output


class Checks:
    """The results of a module's checks. A setting is a `size`, options, and perhaps a list of `checks`."""

    def __init__(self, module, settings, folder):
        self.settings, self.folder = settings, folder
        command = [sys.executable, "-m", "tests.jobs.ranks", module.__name__, folder, json.dumps(settings)]
        self.output = output_of(command, folder, PYTHONPATH=str(ROOT))

    def results(self, setting, check):
        """Each rank's result. Fails if the check failed on any rank."""
        files = [self.folder / setting / f"{check}.{rank}" for rank in range(self.settings[setting]["size"])]
        results = [torch.load(file) for file in files if file.exists()]
        errors = [result["error"] for result in results if "error" in result]
        assert not errors, "\n".join(errors)
        assert len(results) == len(files), self.output
        return results

    def values(self, setting, check):
        return [result["value"] for result in self.results(setting, check)]

    def plans(self, setting, check):
        return self.results(setting, check)[0]["plans"]

    def exit_codes(self):
        return {
            code for each in self.settings for code in json.loads((self.folder / each / "exits").read_text())
        }


def torchrun(ranks=2):
    return [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def plans_measured(folder):
    """The arms other than stock that ran, by the metrics of a job that was started with `METRICS`."""
    families = text_string_to_metric_families((folder / "job.prom").read_text())
    (pulls,) = (family for family in families if family.name == "dynamiccl_arm_pulls")
    return {sample.labels["arm"] for sample in pulls.samples if sample.value} - {"stock"}
