"""A real Prometheus accepts the shipped files, scrapes a live job, and answers the dashboard's queries."""

import json
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest

from dynamiccl.observe import Observers
from dynamiccl.options import Options
from tests.observe.jobs import eventually, free_port, get, job

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)

FILES = Path(__file__).parents[2] / "integrations" / "prometheus"
TRAIN = Path(__file__).with_name("train.py")
QUERIES = [
    target["expr"].replace("$group", ".*").replace("$__rate_interval", "1m")
    for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]


@contextmanager
def running(command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def prometheus(directory, first_port):
    """Runs the shipped config, with our ports and a quicker pace. Yields a function that queries it."""
    config = (FILES / "prometheus.yml").read_text().replace("scrape_interval: 5s", "scrape_interval: 1s")
    config = config.replace(':9464"', f':{first_port}"').replace(':9465"', f':{first_port + 1}"')
    (directory / "prometheus.yml").write_text(config)
    shutil.copy(FILES / "alerts.yml", directory)
    port = free_port()

    def query(expression):
        answer = json.loads(get(port, "/api/v1/query?" + urlencode({"query": expression})))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    def ready():
        assert server.poll() is None
        try:
            return get(port, "/-/ready")
        except OSError:
            return False

    flags = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"]
    with running(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        eventually(ready)
        yield query


def test_config_and_alert_cases():
    subprocess.run(["promtool", "check", "config", FILES / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", FILES / "alerts_test.yml"], check=True)


def test_every_query_has_data_for_a_job_on_several_hosts(tmp_path):
    port, events = free_port(2), job(10**6)
    with (
        closing(Observers(Options(metrics_port=port))) as observers,
        closing(Observers(Options(metrics_port=port), rank=1, local_rank=1)),
        prometheus(tmp_path, port) as query,
    ):
        eventually(lambda: observers(next(events)) or query("rate(dynamiccl_calls_total[1m]) > 0"))
        eventually(lambda: query("count(rate(dynamiccl_nic_bytes_total[1m])) by (reporter)")[1:])
        assert [expression for expression in QUERIES if not query(expression)] == []


def test_scrapes_a_live_job(tmp_path):
    port = free_port(2)
    command = [sys.executable, "-m", "dynamiccl", "run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "--metrics-port", str(port), TRAIN, "100000"]
    with running(command) as training, prometheus(tmp_path, port) as query:
        eventually(lambda: training.poll() is not None or query("rate(dynamiccl_speedup_ratio[1m])"))
        assert training.poll() is None
        eventually(lambda: query("up") == [1, 1] and query("rate(dynamiccl_calls_total[1m]) > 0"))
        # One host has no links to measure.
        empty = [expression for expression in QUERIES if not query(expression)]
        assert empty == [expression for expression in QUERIES if "dynamiccl_link_" in expression]
        subprocess.run(["promtool", "check", "metrics"], input=get(port), text=True, check=True)
