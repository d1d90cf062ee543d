"""What a live job measures is the arm's own time, and it can say why it chose the arm."""

import pytest

pytestmark = pytest.mark.alone


@pytest.mark.parametrize("part", ["compile", "link"])
def test_an_arm_is_not_charged_for_what_is_done_once(start, part):
    durations = start("slow_to_start", part=part).succeeds().heard(0, "durations")
    assert durations and max(durations) < 1


def test_groups_with_no_rank_in_common_probe_one_at_a_time(start):
    job = start("pairs_probe", size=4).succeeds()
    first, second = sorted(job.heard(rank, "probed") for rank in (0, 1))
    assert first[1] <= second[0]


def test_debugging_shows_each_decision_and_each_error_that_was_overcome(start):
    output = start("debugs").succeeds().output(0)
    assert "world: all_reduce of 4096 bytes runs " in output
    assert "in <lambda>" in output and "Bad file descriptor" in output
