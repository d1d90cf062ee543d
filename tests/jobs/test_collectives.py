"""The collectives' semantics on real ranks: on each plan, on stock, and while tuning."""

import pytest
import torch

from dynamiccl.plans import COLLECTIVES, FAMILIES
from tests.jobs import collectives
from tests.jobs.launch import Checks
from tests.jobs.ranks import checks_of

ALL = checks_of(collectives)
FEW = ["sizes", "average", "async_on_some_ranks", "inf_and_nan", "rounding"]
TCP = {"shared_memory": "off"}
SETTINGS = {
    "tuned": {"size": 3, "checks": ALL},
    "stock-arm": {"size": 3, "arm": "stock", "checks": ALL},
    "shm": {"size": 3, "arm": "shm", "checks": ALL},
    "ring": {"size": 3, "arm": "ring", **TCP, "checks": ALL},
    "ring-again": {"size": 3, "arm": "ring", **TCP, "checks": ["rounding"]},
    "connections": {"size": 3, "arm": "direct:16k:x4:paced", **TCP, "checks": ALL},
    "direct": {"size": 2, "arm": "direct:1m", **TCP, "checks": FEW},
    "star": {"size": 4, "arm": "star", "checks": FEW},
    "hier": {"size": 3, "arm": "hier:64k", **TCP, "checks": FEW},
    "leaders": {"size": 3, "arm": "leaders", **TCP, "checks": FEW},
    "tree": {"size": 5, "arm": "tree", **TCP, "checks": FEW},
    "observe": {"size": 3, "mode": "observe", "checks": ["views", "many_in_flight", "rounding"]},
    "off": {"size": 3, "mode": "off", "checks": ["sizes", "futures", "invalid_calls", "rounding"]},
    "alone": {"size": 1, "checks": ["sizes", "futures", "async_barrier"]},
}
PINNED = [name for name, setting in SETTINGS.items() if setting.get("arm", "stock") != "stock"]


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return Checks(collectives, SETTINGS, tmp_path_factory.mktemp("collectives"))


def assert_same_bits(ones, others):
    assert all(torch.equal(one, other) for one, other in zip(ones, others, strict=True))


@pytest.mark.parametrize(
    ("setting", "check"), [(name, check) for name, setting in SETTINGS.items() for check in setting["checks"]]
)
def test_check(checks, setting, check):
    plans = checks.plans(setting, check)
    if setting != "tuned":
        assert bool(plans) == (setting in PINNED)


def test_every_rank_exits_cleanly(checks):
    assert checks.exit_codes() == {0}, checks.output


def test_every_family_runs_every_collective(checks):
    assert {SETTINGS[name]["arm"].partition(":")[0] for name in PINNED} == set(FAMILIES)
    for name in set(PINNED) - {"ring-again"}:
        assert set(checks.plans(name, "sizes")) == set(COLLECTIVES)


def test_tuning_runs_plans_for_every_collective(checks):
    assert {plan for check in ALL for plan in checks.plans("tuned", check)} == set(COLLECTIVES)


@pytest.mark.parametrize("setting", ["tuned", *PINNED])
def test_ranks_get_the_same_bits(checks, setting):
    first, *others = checks.values(setting, "rounding")
    for other in others:
        assert_same_bits(first, other)


@pytest.mark.parametrize(("one", "other"), [("ring", "ring-again"), ("observe", "off"), ("stock-arm", "off")])
def test_runs_repeat_bit_for_bit(checks, one, other):
    assert_same_bits(checks.values(one, "rounding")[0], checks.values(other, "rounding")[0])


def test_deterministic_algorithms_send_reductions_to_stock(checks):
    assert set(checks.plans("tuned", "deterministic_algorithms")) <= {"all_gather", "broadcast"}


@pytest.mark.parametrize("setting", ["tuned", "ring"])
def test_invalid_calls_raise_stocks_errors(checks, setting):
    assert checks.values(setting, "invalid_calls") == checks.values("off", "invalid_calls")
