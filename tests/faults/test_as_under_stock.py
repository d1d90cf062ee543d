"""Programs that run under stock run the same from a cold start, even where dynamiccl itself fails."""

import textwrap

import pytest
from torch.distributed import ProcessGroup, distributed_c10d

from tests.jobs.launch import DYNAMICCL, METRICS, output_of, plans_measured, torchrun


def planned(job, rank=0):
    return any(job.heard(rank, "planned"))


@pytest.mark.parametrize(
    "program",
    [
        "cold.powersgd",
        "cold.wait_after_callback",
        "cold.reused_input",
        "cold.bytes_view",
        "cold.timeout_in_one_group",
        "cold.timeout_of_a_queued_call",
        "cold.destroys_a_group_that_it_holds",
        "cold.foreign_works",
        "cold.leaves_no_port_open",
        "cold.observing_takes_no_memory",
        "synchronous.its_work_is_whole",
        "synchronous.watchers_see_it",
        "synchronous.wrong_arguments_raise",
        "synchronous.a_subclass_keeps_torchs_method",
        "synchronous.handlers_stay_the_scripts",
    ],
)
def test_program(start, program):
    assert not start(program, size=2).succeeds().warnings()


@pytest.mark.parametrize("arm", [None, "stock", "ring"])
def test_a_callback_that_makes_calls(start, arm):
    start("cold.callback_calls_from_the_first_call", arm=arm).succeeds()


@pytest.mark.parametrize("queued", [0, 1, 4])
def test_a_monitored_barrier_keeps_its_timeout(start, queued):
    """The group's timeout is longer than the test's."""
    job = start("cold.own_timeout", size=2, queued=queued, kind="barrier")
    assert "Rank 1 failed to pass monitoredBarrier in 1000 ms" in job.heard(0, "error")
    job.succeeds()


@pytest.mark.parametrize("queued", [0, 1])
def test_a_collective_keeps_its_timeout(start, queued):
    job = start("cold.own_timeout", size=2, queued=queued, kind="all_reduce")
    assert "timed out" in job.heard(0, "error").lower()
    job.succeeds()


@pytest.mark.parametrize("collective", ["broadcast", "reduce"])
def test_a_rank_that_only_sends_still_notices_an_absent_peer(start, collective):
    assert start("cold.root_waits_for_its_receivers", size=2, collective=collective).heard(0, "failed") == 15


def test_a_large_call_does_not_hold_up_another_groups(testbed, start):
    start(
        "cold.small_call_beside_a_large_one", size=2, bed=testbed(hosts=2, host_rate="50 Mbit/s")
    ).succeeds()


def test_exit_abandons_the_call_of_a_daemon_thread(start):
    job = start("cold.exit_with_listener", size=2)
    assert (job.codes(), job.output()) == ([0, 3], "")


def test_a_caught_ctrl_c_leaves_the_group_usable(start):
    assert "most recent call first" in start("cold.catches_ctrl_c", size=2).succeeds().output(0)


@pytest.mark.parametrize(("late", "call"), [(3, 8), (3, 0), (0, 0)])
def test_a_late_rank(start, late, call):
    job = start("cold.late_rank", size=4, late=late, call=call).succeeds()
    assert planned(job) and not job.output()


def test_a_rank_that_is_slow_to_join(start):
    assert not start("cold.slow_to_join").succeeds().output()


@pytest.mark.parametrize("program", ["busy_store", "changed_interface", "no_boot_id"])
def test_tuning_goes_on(start, program):
    job = start(f"cold.{program}", size=2).succeeds()
    assert planned(job) and not job.output()
    assert program != "no_boot_id" or job.heard(0, "memory")


def test_groups_share_descriptors_and_memory(start):
    assert not start("cold.many_groups", size=4).succeeds().output()


@pytest.mark.parametrize(("victim", "call"), [(0, 1), (1, 3)])
def test_an_error_in_a_probe(start, victim, call):
    job = start("cold.failing_probe", victim=victim, call=call).succeeds()
    [warning] = job.warnings()
    assert f"OSError on rank {victim}: no luck" in warning and not planned(job)


@pytest.mark.parametrize("victims", [[0], [2], [0, 1, 2]])
def test_threads_that_cannot_start(start, victims):
    job = start("cold.no_threads", victims=victims).succeeds()
    [warning] = job.warnings()
    assert f"on rank {victims[0]}: can't start new thread" in warning and not planned(job)


@pytest.mark.parametrize("victim", [0, 1])
def test_descriptors_that_run_out(start, victim):
    job = start("cold.no_descriptors", victim=victim).succeeds()
    [warning] = job.warnings()
    assert f"on rank {victim}: [Errno 24]" in warning


@pytest.mark.parametrize("cold", [False, True])
def test_calls_in_an_exit_handler(start, cold):
    job = start("cold.calls_at_exit", cold=cold).succeeds()
    assert all(job.heard(rank, "ended") for rank in range(3)) and len(job.warnings()) <= 1


def test_another_backend_for_nccl_is_not_skipped_in_silence(start):
    [warning] = start("cold.other_nccl_backend", size=2).succeeds().warnings()
    assert "the backend nccl-other is not torch's ProcessGroupNCCL" in warning


def test_torchs_own_checks_see_every_call(start):
    job = start("cold.detail", size=2).succeeds()
    assert not planned(job)


@pytest.mark.parametrize("first", [True, False])
def test_files_beside_the_script_that_are_named_like_libraries(tmp_path, first):
    """The script gets its own, whether it imports them before torch or after, and we get the libraries."""
    names = ["secrets", "statistics", "hmac", "humanize", "prometheus_client", "pydantic"]
    for name in names:
        (tmp_path / f"{name}.py").write_text("OWN = True")
    own, theirs = f"import {', '.join(names)}", "import torch, torch.distributed as dist"
    script = f"""
        {own if first else theirs}
        {theirs if first else own}
        assert {" and ".join(f"{name}.OWN" for name in names)}
        dist.init_process_group("gloo")
        for _ in range(50):
            dist.all_reduce(torch.ones(1000))
        dist.destroy_process_group()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    (work := tmp_path / "work").mkdir()
    output = output_of([*DYNAMICCL, "run", METRICS, "--profile=p.json", *torchrun(), "../job.py"], work)
    assert plans_measured(work) and (work / "p.json").exists() and "dynamiccl: " not in output


@pytest.mark.skipif(not hasattr(ProcessGroup, "register_post_hook"), reason="needs a later torch")
@pytest.mark.parametrize("ranks", [[0, 1], [1]])
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_on_a_group_sees_its_calls(start, late, ranks):
    job = start("cold.hooked", size=2, late=late, ranks=ranks).succeeds()
    assert not any(job.heard(0, "planned"))
    # Rank 0 knows only that a peer with an early hook stays away.
    cause = "rank 1" if (ranks, late) == ([1], False) else "a hook"
    assert any(cause in warning for warning in job.warnings()), job.output()


@pytest.mark.skipif(not hasattr(distributed_c10d, "NanCheckHook"), reason="needs a later torch")
def test_torchs_check_for_nan_sees_every_call(start):
    (warning,) = start("synchronous.checks_for_nan", size=2).succeeds().warnings()
    assert "a hook" in warning


@pytest.mark.skipif(not hasattr(ProcessGroup, "reconfigure"), reason="needs a later torch")
def test_a_group_goes_on_with_fewer_ranks(start):
    (warning,) = start("cold.reconfigured").succeeds().warnings()
    assert "can be reconfigured" in warning
