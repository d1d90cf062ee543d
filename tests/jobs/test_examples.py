"""Each example is tuned, and ends with the weights that it has on stock."""

import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

from tests.jobs.launch import DYNAMICCL, EXAMPLES, METRICS, finished, plans_measured, started, torchrun

NEEDS = {
    "ddp": "torch",
    "fsdp2": "torch",
    "with_lightning": "lightning",
    "with_accelerate": "accelerate",
    "with_trainer": "transformers",
}


def test_no_example_is_left_out():
    """torchft's needs two sites, and is run by tests/faults/test_built_by_hand.py."""
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*NEEDS, "with_torchft"}


@pytest.mark.parametrize("name", NEEDS)
def test_example(name, tmp_path):
    if not find_spec(NEEDS[name]):
        pytest.skip(f"needs {NEEDS[name]}")
    script = EXAMPLES / f"{name}.py"
    commands = {
        "stock": [sys.executable, "-m", "torch.distributed.run", *torchrun(), script],
        "run": [*DYNAMICCL, "run", METRICS, *torchrun(), script],
    }
    if name == "with_lightning":  # its own launcher
        commands["stock"] = [sys.executable, script]
        commands["exec"] = [*DYNAMICCL, "exec", METRICS, sys.executable, script]
    # Stock can abort if Gloo's thread lets go of a call's tensors just as Python shuts down.
    (tmp_path / "sitecustomize.py").write_text("import atexit, time; atexit.register(time.sleep, 0.2)")
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)}
    with ExitStack() as stack:
        jobs = []
        for way, command in commands.items():
            (tmp_path / way).mkdir()
            jobs.append(stack.enter_context(started(command, tmp_path / way, **variables)))
        _, *outputs = map(finished, jobs)

    stocks = torch.load(tmp_path / "stock" / "weights.pt")
    for way, output in zip(list(commands)[1:], outputs, strict=True):
        assert output.count("dynamiccl (tune): 2 ranks on one host") == 1, output
        assert plans_measured(tmp_path / way), output
        torch.testing.assert_close(torch.load(tmp_path / way / "weights.pt"), stocks)
