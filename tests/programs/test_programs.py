"""A quick share of the generated programs, and proof that the comparison notices what it should."""

import json
import signal
from dataclasses import replace

import pytest

from tests.programs.compare import compare
from tests.programs.generator.calls import plain_call
from tests.programs.generator.program import generate
from tests.programs.report import describe
from tests.programs.runner import Outcome, Runner
from tests.programs.sweep import sweep
from tests.programs.verdict import STOCK_CRASHES, STOCK_FAILED, STOCK_VARIES, decide

QUICK_SEEDS = range(80)
CALL = plain_call("world", 100)
INVALID = {"do": "invalid", "group": "world", "kind": "list_length", "async_op": False}


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


def program_of(*steps):
    program = {"size": 2, "store": "launcher", "exit_codes": [0, 0], "rank_fails": False, "at_exit": None}
    return program | {"steps": [*steps, {"do": "exit", "how": "destroy"}]}


def test_generated_programs_run_as_under_stock(runner):
    totals = sweep(runner, QUICK_SEEDS, jobs=4)
    assert not totals.differences, str(totals)
    assert totals.programs_with_plans > totals.programs / 2, str(totals)
    assert totals.plans > totals.calls / 10, str(totals)


def test_a_program_is_plain_data_that_its_seed_fixes():
    for seed in range(500):
        assert json.loads(json.dumps(generate(seed))) == generate(seed)


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "said"),
    [
        (CALL, CALL | {"op": "MAX"}, "value", "at step 1"),
        (INVALID, CALL, "error", "invalid output tensor list"),
        (CALL, {"do": "store_wait", "key": "never set"}, "hang", "in store_wait"),
    ],
    ids=["wrong value", "missing error", "hang"],
)
def test_the_comparison_notices(runner, right, wrong, kind, said):
    program = program_of(CALL, right)
    ours = runner.run(program_of(CALL, wrong), enable=False, stall_seconds=3)
    stock = runner.run(program, enable=False)
    verdict = decide(program, stock, ours, lambda: stock)
    assert (verdict.difference.kind, verdict.excuse) == (kind, None)
    assert said in describe(0, program, verdict)


GOOD = Outcome([0, 0], [{"0": "right"}] * 2, ["", ""], calls=2, plans=0)
WRONG = replace(GOOD, results=[{"0": "right"}, {"0": "wrong"}])
ABORTED = replace(GOOD, exit_codes=[0, -signal.SIGABRT])
OTHER_ABORTED = replace(GOOD, exit_codes=[-signal.SIGABRT, 0])


@pytest.mark.parametrize(
    ("stock", "ours", "rerun", "excuse"),
    [
        (GOOD, WRONG, WRONG, STOCK_VARIES),
        (GOOD, ABORTED, OTHER_ABORTED, STOCK_CRASHES),
        (ABORTED, GOOD, GOOD, STOCK_FAILED),
        (GOOD, ABORTED, GOOD, None),
        (GOOD, WRONG, ABORTED, None),
        (ABORTED, WRONG, GOOD, None),
        (GOOD, replace(WRONG, exit_codes=ABORTED.exit_codes), ABORTED, None),
        (ABORTED, GOOD, ABORTED, None),
    ],
)
def test_only_stock_s_own_outcomes_excuse_a_difference(stock, ours, rerun, excuse):
    verdict = decide(program_of(CALL), stock, ours, lambda: rerun)
    assert verdict.excuse == excuse
    assert excuse or verdict.difference


def test_a_warning_is_a_difference_unless_a_rank_fails():
    warned = replace(GOOD, outputs=["dynamiccl: running on stock", ""])
    assert compare(program_of(CALL), GOOD, warned).kind == "output"
    assert not compare(program_of(CALL) | {"rank_fails": True}, GOOD, warned)
