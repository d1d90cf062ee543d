"""When the controller says that the network has changed."""

import random

from dynamiccl.bandit import Controller


def changes(throughputs, arms="a"):
    """The arms take turns."""
    controller = Controller(arms)
    return [n for n, value in enumerate(throughputs) if controller.observe(arms[n % len(arms)], value)]


def test_a_lasting_change_is_reported_at_its_third_measurement_and_two_spikes_are_not():
    assert changes([100] * 20 + [30, 20] + [100] * 10 + [65] * 10) == [34]


def test_a_slow_slide_is_a_change():
    assert changes([100 * 0.99**step for step in range(40)])


def test_a_change_is_found_when_no_arm_is_measured_twice_after_it():
    assert changes([100, 200, 300] * 10 + [50, 100, 150], "abc") == [32]


def test_noise_is_seldom_a_change():
    rng = random.Random(0)
    assert len(changes([rng.lognormvariate(0, 0.15) for _ in range(5000)])) < 5
