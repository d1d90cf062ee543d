"""Ranks that differ in version or settings all stay on stock. Those whose calls differ get an error."""

import pytest


@pytest.mark.parametrize(
    ("odd", "difference", "expected"),
    [
        (2, {"version": "9.9"}, "rank 2 has '9.9' as dynamiccl's version, but rank 0 has '"),
        (1, {"alpha": 0.5}, "rank 1 has 0.5 as dynamiccl's alpha, but rank 0 has 0.1"),
        (2, {"enabled": False}, "rank 2 did not join"),
        (1, {"mode": "off"}, "rank 1 did not join"),
        (0, {"enabled": False}, "rank 0 did not join"),
    ],
)
def test_start_up(start, odd, difference, expected):
    job = start("odd_one_out", odd=odd, **difference).succeeds()
    [warning] = job.warnings()
    assert f"running on stock, because {expected}" in warning
    assert not any(planned for rank in range(3) for planned in job.heard(rank, "planned"))


@pytest.mark.parametrize("shared_memory", ["on", "off"])
@pytest.mark.parametrize("numel", [1000, 1 << 20])
def test_different_sizes(start, numel, shared_memory):
    job = start("mismatched_call", arm="ring", numel=numel, shared_memory=shared_memory)
    errors = [job.heard(rank, "error")["text"] for rank in range(3)]
    assert any("made a different collective call" in error for error in errors), errors
    job.succeeds()


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("numel", [0, 1 << 20])
def test_sizes_so_different_that_one_rank_runs_stock(start, odd, numel):
    """The group's timeout is longer than the test's."""
    job = start("mismatched_call", odd=odd, numel=numel)
    errors = [job.heard(rank, "error")["text"] for rank in range(3)]
    assert any("made a different collective call" in error for error in errors), errors
    job.succeeds()
