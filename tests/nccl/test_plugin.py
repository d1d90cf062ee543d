import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import Arm
from tests.nccl.caller import CELLS, COSTS, DEFAULT, Communicator

TREE = Arm("tree", "simple", 8)


def test_watching_changes_nothing_and_reports_the_offer(plugin):
    communicator = Communicator(2**63 + 5, ranks=16, nodes=2)
    assert communicator.ask() == DEFAULT
    plugin.watch()
    assert communicator.ask(2**33, "all_gather") == DEFAULT
    offer = plugin.finish()
    assert (offer.communicator, offer.ranks, offer.nodes) == (2**63 + 5, 16, 2)
    assert (offer.collective, offer.nbytes, offer.applied) == ("all_gather", 2**33, False)
    predicted = {arm.name: seconds * 1e6 for arm, seconds in offer.predicted_seconds.items()}
    assert predicted == pytest.approx(COSTS)


@pytest.mark.parametrize("name", CELLS)
def test_a_decision_lasts_until_finish(plugin, name):
    communicator, costs = Communicator(), dict.fromkeys(CELLS, 5)
    plugin.decide(Arm.parse(name), 1, "all_reduce", 4096)
    assert communicator.ask(costs=costs) == (name, 0)
    offer = plugin.finish()
    assert offer.applied
    assert offer.predicted_seconds[Arm.parse(name)] == pytest.approx(5e-6)
    assert communicator.ask() == DEFAULT
    assert plugin.finish() is None


@pytest.mark.parametrize("unavailable", [-1, -1024])
def test_an_unavailable_arm_is_not_forced(plugin, unavailable):
    plugin.decide(TREE, 1, "all_reduce", 4096)
    assert Communicator().ask(costs=COSTS | {"tree/simple": unavailable}) == DEFAULT
    assert not plugin.finish().applied


def test_a_decision_reaches_no_other_communicator_call_or_thread(plugin):
    ours, other = Communicator(1), Communicator(2)
    plugin.decide(TREE, 1, "all_reduce", 4096)
    assert other.ask() == ours.ask(8192) == ours.ask(collective="reduce") == DEFAULT
    with ThreadPoolExecutor() as pool:
        assert pool.submit(ours.ask).result() == DEFAULT
    assert ours.ask() == ("tree/simple", 8)
    plugin.finish()


def test_a_call_that_nccl_plans_on_its_own_thread_gives_no_offer(plugin):
    plugin.decide(TREE, 1, "all_reduce", 4096)
    with ThreadPoolExecutor() as pool:
        pool.submit(Communicator().ask).result()
    assert plugin.finish() is None


def test_an_offer_outlives_the_next_call(plugin):
    offers = []
    for nbytes in 1, 2:
        plugin.watch()
        Communicator().ask(nbytes)
        offers.append(plugin.finish())
    assert [offer.nbytes for offer in offers] == [1, 2]


def test_live_communicators_are_counted(plugin):
    before, communicator = plugin.communicators, Communicator()
    assert plugin.communicators == before + 1
    communicator.close()
    assert plugin.communicators == before


def schedule():
    draw = random.Random(0)
    arms = [None, TREE, Arm("ring", "simple"), Arm("tree", "ll", 2), Arm("ring", "ll128", 4)]
    return [(draw.choice([1, 2]), 2 ** draw.randrange(30), draw.choice(arms)) for _ in range(3000)]


def run_rank(rank):
    from dynamiccl.nccl.plugin import Plugin

    plugin, local = Plugin(), random.Random(rank)
    # Ranks create their communicators in different orders, and use private ones at different times.
    communicators = {number: Communicator(number) for number in local.sample([1, 2, 10 + rank], 3)}
    choices = []
    for number, nbytes, arm in schedule():
        plugin.decide(arm, number, "all_reduce", nbytes) if arm else plugin.watch()
        if local.random() < 0.3:
            assert communicators[10 + rank].ask(nbytes) == DEFAULT
        choices.append(communicators[number].ask(nbytes))
        plugin.finish()
    return choices


def test_all_ranks_choose_alike_while_decisions_change(plugin):
    forced = {TREE: ("tree/simple", 8), Arm("ring", "simple"): ("ring/simple", 0)}
    forced[Arm("tree", "ll", 2)] = ("tree/ll", 2)
    expected = [forced.get(arm, DEFAULT) for _, _, arm in schedule()]
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        assert list(pool.map(run_rank, range(4))) == [expected] * 4


def test_arm_names():
    assert Arm.parse("stock") is None
    assert Arm.parse(" Tree/LL128/8") == Arm("tree", "ll128", 8)
    assert [Arm.parse(name).name for name in ("ring/simple", "pat/ll/64")] == ["ring/simple", "pat/ll/64"]


@pytest.mark.parametrize(
    "name", ["", "ring", "star/ll", "ring/x", "ring/ll/65", "ring/ll/-1", "nvls/simple/4"]
)
def test_bad_arm_names(name):
    with pytest.raises(InputError, match="arm '"):
        Arm.parse(name)
