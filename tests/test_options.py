"""Each option is a keyword, a flag and a variable, and the command line fails in one line."""

import argparse
import subprocess
import sys

import pytest

from dynamiccl.errors import InputError
from dynamiccl.options import Options


def test_a_keyword_beats_a_variable_and_a_variable_the_default(monkeypatch):
    monkeypatch.setenv("DYNAMICCL_ALPHA", "0.5")
    monkeypatch.setenv("DYNAMICCL_MODE", "observe")
    options = Options.load({"alpha": 0.25})
    assert (options.alpha, options.mode, options.policy) == (0.25, "observe", "adaptive")


def test_flags_reach_a_child_through_variables(monkeypatch):
    parser = argparse.ArgumentParser()
    Options.add_flags(parser)
    options = Options.from_flags(
        parser.parse_args(["--metrics-port", "9400", "--log", "logs", "--alpha", "1"])
    )
    for name, value in options.variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir("/")
    assert Options.load({}) == options


def test_switches_take_booleans():
    assert Options.load({"summary": False, "shared_memory": True}) == Options.load({"summary": "off"})


@pytest.mark.parametrize(
    "bad", [{"alpha": 0}, {"alpha": "nan"}, {"mode": "on"}, {"metrics_port": 0}, {"alfa": 1}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Options.load(bad)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "walk",
        "exec",
        "exec --alpha 2 true",
        "exec --policy best true",
        "exec --arm rink true",
        "bench --sizes big",
    ],
)
def test_a_usage_error_is_one_line(words):
    done = subprocess.run([sys.executable, "-m", "dynamiccl", *words.split()], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_the_controller_and_the_help_need_no_torch():
    code = "import sys, dynamiccl, dynamiccl.cli; dynamiccl.Controller('ab').select()"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
