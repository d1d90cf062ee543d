"""Runs `dynamiccl report` as a user does."""

import pytest

from dynamiccl.cli import main


@pytest.fixture
def report(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        result = main(["report", *map(str, words)])
        out, err = capsys.readouterr()
        assert result == code, err
        return err if code else out

    return run
