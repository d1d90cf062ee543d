import os
import subprocess
import sys

import pytest

from dynamiccl.nccl.plugin import plugin_path

SCRIPT = """
import os, pathlib
from dynamiccl.nccl import environment
environment.SYSTEM_CONF = pathlib.Path.home() / "system.conf"
print(environment.prepare_environment(), os.environ.get("NCCL_TUNER_PLUGIN"), sep="\\n")
"""


@pytest.fixture
def prepare(plugin, tmp_path):
    def prepare(**variables):
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)} | variables
        return subprocess.check_output(
            [sys.executable, "-c", SCRIPT], env=environment, text=True
        ).splitlines()

    return prepare


@pytest.fixture
def library(compiler, tmp_path):
    def library(name, symbol, *flags):
        command = [compiler, "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-", *flags]
        subprocess.run(command, input=f"int {symbol};", text=True, check=True)

    return library


def test_ours_is_set_when_there_is_no_other(prepare, library, tmp_path):
    ours = ["None", str(plugin_path())]
    (tmp_path / ".nccl.conf").write_text("#NCCL_TUNER_PLUGIN=old\nNCCL_DEBUG=WARN\n")
    library("libnccl-net.so", "ncclNetPlugin_v10")
    assert prepare() == prepare(NCCL_TUNER_PLUGIN=ours[1]) == prepare(NCCL_NET_PLUGIN="absent") == ours


@pytest.mark.parametrize("value", ["ofi", "none", "/opt/tuner.so"])
def test_a_named_tuner_stays(prepare, value):
    assert prepare(NCCL_TUNER_PLUGIN=value) == [f"NCCL_TUNER_PLUGIN is already set to {value}", value]


@pytest.mark.parametrize("name", [".nccl.conf", "system.conf", "named.conf"])
def test_a_tuner_in_a_conf_file_stays(prepare, tmp_path, name):
    (tmp_path / name).write_bytes(b"NCCL_TUNER_PLUGIN=cloud\r\n")
    named = {"NCCL_CONF_FILE": str(tmp_path / name)} if name == "named.conf" else {}
    assert prepare(**named) == ["NCCL_TUNER_PLUGIN is already set to cloud", "None"]


@pytest.mark.parametrize(
    ("name", "symbol", "variables", "cause"),
    [
        ("libnccl-tuner.so", "ncclTunerPlugin_v4", {}, "libnccl-tuner.so"),
        ("libnccl-net.so", "ncclTunerPlugin_v3", {}, "its own tuner"),
        ("libnccl-net-ofi.so", "ncclTunerPlugin_v6", {"NCCL_NET_PLUGIN": "absent,ofi"}, "ofi has its own"),
        ("libnccl-env.so", "ncclEnvPlugin_v1", {}, "environment plugin"),
    ],
)
def test_a_tuner_that_nccl_finds_by_itself_stays(prepare, library, name, symbol, variables, cause):
    library(name, symbol)
    reason, value = prepare(**variables)
    assert cause in reason
    assert value == "None"


def test_a_plugin_that_lacks_a_dependency_may_hold_a_tuner(prepare, library, tmp_path):
    library("libneeded.so", "needed")
    library("libnccl-net.so", "ncclTunerPlugin_v5", f"-L{tmp_path}", "-Wl,--no-as-needed", "-lneeded")
    (tmp_path / "libneeded.so").unlink()
    reason, value = prepare()
    assert "could not be inspected" in reason
    assert value == "None"
    assert prepare(NCCL_NET_PLUGIN="none")[0] == "None"


@pytest.mark.parametrize("name", ["NCCL_TUNER_CONFIG_FILE", "NCCL_CTA_POLICY"])
def test_settings_that_loading_the_plugin_would_affect(prepare, name):
    reason, value = prepare(**{name: "1"})
    assert name in reason
    assert value == "None"
