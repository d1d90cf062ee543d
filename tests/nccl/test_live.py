"""The NCCL engine in real processes, on a stand-in that fails any call on which ranks choose differently."""

from collections import Counter
from statistics import median

import pytest

from dynamiccl.runtime.methods import METHODS
from dynamiccl.tuning.profile import load_profile
from tests.nccl import jobs
from tests.nccl.jobs import launch
from tests.nccl.stand_in import CONNECT_SECONDS, STOCK_CHOICE

pytestmark = [pytest.mark.alone, pytest.mark.usefixtures("plugin")]


def events(rank, kind):
    return [event for event in rank.events if event["kind"] == kind]


def durations(rank):
    return [seconds for event in events(rank, "Measured") for seconds in event["durations"]]


def counted(rank):
    return sum(event["calls"] for event in events(rank, "Measured"))


def commonest(choices):
    return Counter(choices).most_common(1)[0][0]


def test_by_default_it_only_counts_and_says_so_once(tmp_path):
    ranks = launch(tmp_path, jobs.untouched)
    assert [rank.printed.count("--mode tune") for rank in ranks] == [1, 0, 0]
    patched = ["_register_backend", "abort", "register_post_hook", "register_pre_hook", "shutdown"]
    assert [rank.value for rank in ranks] == [[0, sorted([*patched, *METHODS])]] * 3
    assert (counted(ranks[0]), durations(ranks[0])) == (80, [])


def test_observing_times_calls_and_loads_no_plugin(tmp_path):
    ranks = launch(tmp_path, jobs.plain, mode="observe")
    assert [rank.value for rank in ranks] == [None] * 3
    assert [(event["backend"], event["mode"]) for event in events(ranks[0], "Started")] == [
        ("nccl", "observe")
    ]
    assert counted(ranks[0]) == 80
    assert median(durations(ranks[0])) == pytest.approx(0.012, rel=0.25)
    assert max(durations(ranks[0])) < CONNECT_SECONDS


def test_ranks_choose_alike_while_the_best_arm_moves(tmp_path):
    first, *others = launch(tmp_path, jobs.drifting, mode="tune")
    assert all(rank.choices == first.choices for rank in others)
    assert commonest(first.choices[: first.value][-40:]) == "tree/simple"
    assert commonest(first.choices[-40:]) == "ring/simple"
    assert counted(first) == len(first.choices)


def test_a_profile_starts_a_job_on_its_arm_and_a_bad_one_is_left(tmp_path):
    options = {"size": 2, "mode": "tune", "profile": str(tmp_path / "profile.json")}
    launch(tmp_path, jobs.fast_tree, **options)
    (group,) = load_profile(options["profile"]).groups
    assert (group.backend, [each.best for each in group.learned]) == ("nccl", ["tree/simple"])
    choices = launch(tmp_path, jobs.slow_tree, **options)[0].choices
    assert choices[:2] == [STOCK_CHOICE, "tree/simple"]
    assert commonest(choices[-40:]) != "tree/simple"


def test_a_job_that_starts_from_its_own_profile_keeps_a_modest_gain(tmp_path):
    options = {"size": 2, "mode": "tune", "profile": str(tmp_path / "profile.json")}
    for _ in range(2):
        choices = launch(tmp_path, jobs.slightly_fast_tree, **options)[0].choices
    assert choices[1] == commonest(choices) == "tree/simple"


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (jobs.one_without_plugin, "on rank 1, the NCCL plugin was not built"),
        (jobs.one_with_another_tuner, "on rank 1, NCCL_TUNER_PLUGIN is already set to theirs"),
        (jobs.one_with_a_cta_policy, "on rank 1, its options set a CTA policy"),
        (jobs.one_never_asked, "on rank 1, NCCL does not consult the plugin"),
        (jobs.one_without_tree, "offers tree/simple to only some ranks"),
    ],
)
def test_one_rank_that_cannot_follow_means_that_nobody_tunes(tmp_path, job, reason):
    ranks = launch(tmp_path, job, mode="tune", arm="tree/simple")
    assert {choice for rank in ranks for choice in rank.choices} == {STOCK_CHOICE}
    assert ranks[0].printed.count(reason) >= 1
    assert counted(ranks[0]) == 80
    assert durations(ranks[0])


@pytest.mark.parametrize("job", [jobs.exploring_without_tree, jobs.one_short_of_memory])
def test_an_arm_that_one_rank_lacks_or_has_no_room_for_is_never_tried(tmp_path, job):
    ranks = launch(tmp_path, job, mode="tune")
    assert set(ranks[0].choices) == {STOCK_CHOICE, "ring/simple"}


def test_an_arm_that_did_not_run_gets_no_credit(tmp_path):
    first = launch(tmp_path, jobs.tree_withdrawn, mode="tune")[0]
    looks = [event for event in events(first, "Measured") if event["arm"] == "tree/simple"]
    assert looks and not any(event["durations"] for event in looks)


def test_timing_keeps_no_output_alive(tmp_path):
    assert [rank.value for rank in launch(tmp_path, jobs.passing_outputs, mode="observe")] == [0] * 3


def test_works_that_never_complete_do_not_stop_the_tuning(tmp_path):
    assert "tree/simple" in launch(tmp_path, jobs.works_never_complete, mode="tune")[0].choices


def test_no_call_waits_for_a_peers_gpu(tmp_path):
    first, *others = launch(tmp_path, jobs.one_gpu_behind, mode="tune")
    assert all(rank.choices == first.choices for rank in others)
    assert counted(first) == len(first.choices) and set(first.choices[100:]) != {STOCK_CHOICE}


def test_a_capture_is_not_counted_and_ends_the_tuning(tmp_path):
    first = launch(tmp_path, jobs.one_capturing, mode="tune", arm="ring/simple")[0]
    assert (first.choices[5], first.choices[-1]) == ("ring/simple", STOCK_CHOICE)
    assert "on rank 1, a CUDA graph" in first.printed
    assert counted(first) == 90


def test_a_pin_holds_in_every_group_except_for_open_groups_and_fp8(tmp_path):
    first = launch(tmp_path, jobs.mixed, mode="tune", arm="tree/simple/4")[0]
    pinned, rest = first.choices[: first.value], first.choices[first.value :]
    # The broadcast, and each group's first all-reduce, come before its ranks have met.
    assert [call for call, choice in enumerate(pinned) if choice != "tree/simple/4"] == [0, 1, 3]
    assert rest == [STOCK_CHOICE] * 2


def test_observing_never_waits_for_a_round_and_counts_the_calls_later(tmp_path):
    assert counted(launch(tmp_path, jobs.stalled_rounds)[0]) == 80


def test_observing_survives_a_rank_that_is_not_enabled(tmp_path):
    assert "rank 1 did not join" in launch(tmp_path, jobs.one_not_enabled)[0].printed


def test_a_fault_in_timing_leaves_the_job_on_stock(tmp_path):
    ranks = launch(tmp_path, jobs.broken_events, mode="tune")
    assert "counted but not timed" in ranks[1].printed
    assert set(ranks[0].choices) == {STOCK_CHOICE}
    assert (counted(ranks[0]), durations(ranks[0])) == (80, [])


def test_rounds_do_not_leave_the_gpu_idle(tmp_path):
    first = launch(tmp_path, jobs.long_steps, size=2, mode="tune")[0]
    assert sum(seconds > 0.05 for seconds in durations(first)) >= 3
    assert sum(first.value[-10:]) <= 2
