import os
import shutil

import pytest

from dynamiccl.nccl.plugin import LIBRARY, Plugin


@pytest.fixture(autouse=True)
def _no_nccl_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def compiler():
    return shutil.which("cc") or pytest.skip("no C compiler")


@pytest.fixture
def plugin(request):
    if not LIBRARY.exists():
        request.getfixturevalue("compiler")  # With a compiler, a missing plugin is a failure.
    return Plugin()
