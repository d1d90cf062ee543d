"""The plugin as C: under the sanitizers, against NCCL's headers, and built by an install."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "integrations/nccl"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_ranks_agree_under_a_sanitizer(compiler, tmp_path, sanitizer):
    build = [compiler, "-g", "-O1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    build += ["-Wall", "-Wextra", "-Werror", f"-I{SOURCE}"]
    run(*build, "-shared", "-fPIC", *SOURCE.glob("*.c"), "-o", tmp_path / "plugin.so")
    run(*build, HERE / "driver.c", "-ldl", "-o", tmp_path / "driver")

    def rank(rules):
        (tmp_path / "rules.csv").write_text(rules)
        environment = os.environ | {"NCCL_TUNER_CONFIG_FILE": str(tmp_path / "rules.csv")}
        return run(tmp_path / "driver", tmp_path / "plugin.so", env=environment).stdout.strip()

    rules = "".join(f"allreduce,{size},{size + 1},ring,ll,{size},-1,4\n" for size in range(0, 60, 3))
    first = rank(rules)
    assert re.fullmatch("[0-9a-f]{64}", first)
    assert rank(rules) == rank(rules) == first != rank("# none")
    assert rank(rules + "," * 50 + "x") == rank(rules + "allreduce,1") == "refused"


def test_declarations_match_nccl(tmp_path):
    tree = os.environ.get("DYNAMICCL_TEST_NCCL_SOURCE") or pytest.skip("set DYNAMICCL_TEST_NCCL_SOURCE")
    include = Path(tree) / "src/include"
    # The real nccl.h is generated and needs CUDA. The tuner's headers use only its result codes.
    template = (include.parent / "nccl.h.in").read_text()
    results = re.search(r"typedef enum\s*\{[^}]*\}\s*ncclResult_t;", template)[0]
    channels = re.search(r"#define MAXCHANNELS .*", (include / "device.h").read_text())[0]
    (tmp_path / "nccl.h").write_text(f"#pragma once\n#include <stdint.h>\n{results}\n{channels}\n")
    folders = [f"-I{folder}" for folder in (tmp_path, SOURCE, include, include / "plugin")]
    run("c++", "-std=c++17", "-fsyntax-only", *folders, HERE / "layout.cc")


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_install_builds_the_plugin_or_goes_without(compiler, tmp_path, hook, has_compiler):
    for name in "dynamiccl", "simulators/scenarios", "integrations/nccl":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    environment = os.environ | {"CC": compiler if has_compiler else str(tmp_path / "absent")}
    script = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    build = run(sys.executable, "-c", script, cwd=tmp_path, env=environment)
    installed = tmp_path
    if hook == "build_wheel":
        installed = tmp_path / "site"
        shutil.unpack_archive(next(tmp_path.glob("dist/*.whl")), installed, "zip")

    command = [sys.executable, "-m", "dynamiccl", "nccl", "plugin-path"]
    result = subprocess.run(command, cwd=installed, capture_output=True, text=True)
    if has_compiler:
        assert Path(result.stdout.strip()).parent == installed.resolve() / "dynamiccl/nccl"
    else:
        assert "NCCL tuning is off" in build.stderr
        assert (result.returncode, result.stdout) == (2, "")
        assert "install a C compiler" in result.stderr
