"""Each way of training ends with the weights that it has on stock."""

import pytest
import torch

from tests.jobs import training
from tests.jobs.launch import Checks
from tests.jobs.ranks import checks_of

ALL = checks_of(training)
SETTINGS = {
    "stock": {"size": 4, "mode": "off", "checks": ALL},
    "pinned": {"size": 4, "arm": "tree", "shared_memory": "off", "checks": ALL},
    "tuned": {"size": 4, "checks": ALL},
    "stock-alone": {"size": 1, "mode": "off", "checks": ["no_sync"]},
    "alone": {"size": 1, "checks": ["no_sync"]},
}


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return Checks(training, SETTINGS, tmp_path_factory.mktemp("training"))


@pytest.mark.parametrize("check", ALL)
@pytest.mark.parametrize("setting", ["pinned", "tuned"])
def test_matches_stock(checks, setting, check):
    atol = 1e-3 if check == "fp16_hook" else 1e-5
    torch.testing.assert_close(
        checks.values(setting, check), checks.values("stock", check), rtol=0, atol=atol
    )
    assert setting == "tuned" or checks.plans(setting, check)


def test_tuning_runs_plans(checks):
    assert sum(bool(checks.plans("tuned", check)) for check in ALL) > len(ALL) / 2


def test_a_world_of_one(checks):
    ours, stocks = checks.values("alone", "no_sync"), checks.values("stock-alone", "no_sync")
    torch.testing.assert_close(ours, stocks, rtol=0, atol=0)


def test_every_rank_exits_cleanly(checks):
    assert checks.exit_codes() == {0}, checks.output
