"""The short form of benchmarks/soak.py. It is too short to judge memory, which the long form does."""

import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.parametrize(("seed", "shared_memory"), [("1", "on"), ("2", "off")])
def test_soak(seed, shared_memory):
    flags = ["--calls=1200", "--seed", seed, "--shared-memory", shared_memory, "--most-growth-mib=inf"]
    done = subprocess.run([sys.executable, SOAK, *flags], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
