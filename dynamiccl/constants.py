"""Every number that steers tuning, with its reason. docs/architecture.md explains the terms."""

from dataclasses import dataclass


@dataclass(slots=True)
class Fitted:
    """The default policy's constants that `benchmarks.fit_adaptive` fits.

    A step is one measurement of any arm. Ratios of throughput are logarithms, so 0.1 is about 10%.
    """

    outlier_sigmas: float = 3.5
    """A measurement this far from its estimate is a spike or a change, and not noise."""
    drift_variance: float = 4e-4
    """What an unused arm gains each step. Past the noise's own, one new measurement beats the estimate."""
    recovery_rate: float = 0.15
    """An arm that has been slow for n steps recovers at this rate over (n + `recovery_steps`)."""
    recovery_steps: float = 150
    """About how long a slow spell is expected to last, before anything is known of it."""
    shared_odds: float = 3
    """The odds that it has recovered, for each unit of squared change seen in other arms."""
    benefit_steps: float = 10
    """The least time for which a recovered arm is expected to stay so."""
    routine_rate: float = 1.7e-4
    """Sets the share of time for looks at arms that may have improved unseen."""
    routine_fade_steps: float = 12000
    """That share has halved by this age of the job."""
    routine_fade_change: float = 18
    """And it falls with the best arm's squared changes, which prompt looks of their own."""
    shared_look: float = 0.35
    """How much a look that finds nothing new puts off the looks at other arms, which may share its links."""
    surprise_share: float = 0.52
    """An unused arm that beats its peak by this share of the outlier's distance has improved."""
    surprise_steps: float = 1400
    """Then the others are taken to have been unused for this much longer, for each unit of improvement."""


@dataclass(slots=True)
class Tuning:
    """Set by reasoning, or from the testbed. A share is of the job's time unless it says otherwise."""

    # The change detector and the default policy
    first_noise: float = 0.1
    """Until it has been measured: about what a busy host shows."""
    least_noise: float = 0.01
    """Or a change too small to matter would count as an outlier."""
    noise_memory: int = 60
    """Enough measurements to know the noise to a tenth."""
    fresh_steps: int = 10
    """An arm that was measured this recently has not drifted."""
    repeat_weight: float = 0.5
    """What a measurement adds to the next on the same side, so that a change near the limit is caught."""
    least_spike: float = 0.6
    """A stall about doubles a time. So two smaller outliers are a change, as are any three."""
    least_change_ratio: float = 1.15
    """Less is within a probe's error, and would not alter a plan."""
    prior_error: float = 0.3
    """The usual error of the cost model's figure."""
    second_look_steps: float = 0.05
    """The worth of checking an arm's only measurement: a spike's chance, times the gain that it may hide."""
    modelled_share: float = 0.5
    """Of its routine looks, what an arm with a prior needs. Whoever has a model also watches the network."""
    switch_sigmas: float = 1.3
    """The standard errors by which an arm must beat the best to replace it."""
    least_gain: float = 0.01
    """Equal arms, and stock and its rivals, would otherwise take turns as the best."""
    longest_skip_steps: int = 20
    """Weighing every arm is the slow part of a selection, so while nothing changes it is done this often."""

    # Candidates
    candidate_ratio: float = 1.5
    """A plan that the model thinks this much slower than the best is out of its error's reach."""
    candidate_seconds: float = 1e-3
    """Beside that ratio, because the model is rough where software and not the wire is the limit."""
    candidates_per_family: int = 2
    """A family's chunk sizes are close, and the model ranks them well."""
    wire_ratio: float = 1.04
    """Acknowledgements and a call's first and last chunks keep every arm this far from the wire's limit."""
    nccl_candidate_ratio: float = 3.0
    """NCCL's model is what we hope to correct, so it rules out only what it thinks far worse."""
    most_nccl_pairs: int = 4
    """Each algorithm that is tried takes GPU memory for its connections."""
    nccl_channels: tuple[int, ...] = (4, 8, 16)
    """Fewer channels than NCCL's own count leave more of the GPU to compute."""
    nccl_channels_from_nbytes: int = 256 << 10
    """NCCL gives a smaller message only a few channels as it is."""

    # The exploration budget. With the rounds, its shares keep the cost of tuning under 2%.
    budget_initial_seconds: float = 0.02
    """Lets a job of small calls try every arm at once."""
    budget_wall_share: float = 0.005
    """All that is spent where there is nothing to win."""
    budget_savings_share: float = 0.025
    """Of the time saved: a job that gains much can look harder."""
    budget_cap_seconds: float = 2.0
    """Quiet hours must not pay for a burst that a user would notice."""
    budget_cap_share: float = 0.001
    """In a long job, a larger burst goes unnoticed."""
    baseline_share: float = 0.5
    """The most of the budget that stock's second call may take. It tells the user the gain, and adds none."""
    unmeasured_loss_share: float = 0.25
    """Of the best arm's time: what a look at an arm that was never measured is expected to lose, at least."""

    # The step-time guard
    least_trials: int = 3
    """The fewest that give a usable standard error."""
    trials_kept: int = 20
    """Older ones may be of another phase of the job."""
    trial_share: float = 0.001
    """What trials lose once the answer is plain. They never stop, since the job can change."""
    recent_rounds: int = 4
    """The shortest step in this many rounds holds no stall, checkpoint or evaluation."""
    stock_doubt: float = 1.5
    """Stock's estimate can be this much too slow, when it is run seldom or beside plans."""

    # Intervals
    interval_seconds: float = 0.25
    """Short enough to follow a change within a second."""
    round_share: float = 0.003
    """Where rounds are dear, intervals lengthen until rounds take no more than this of the job's time on
    stock. So a job that gains more from its plans, and loses more to a stale one, is watched more closely."""
    stall_share: float = 0.01
    """If the round trip of a round is more of the timed calls than this, untimed calls run meanwhile."""
    interval_growth: float = 0.3
    """After anything new, an interval is this share of the time since, so measurements come soon."""
    timed_seconds: float = 0.02
    """Enough small calls to average the scheduler out. At least one step is timed."""
    most_timed_calls: int = 32
    """Bounds a report's size."""
    most_untimed_calls: int = 4096
    """Bounds a batch's memory, and how far one rank can be ahead of another."""
    gpu_untimed_ratio: int = 3
    """A round waits for the GPU to finish the timed calls. This many times more keep it busy meanwhile."""
    history_calls: int = 512
    """The step is sought in these, and must repeat twice."""
    aperiodic_calls: int = 4
    """Taken for a step where none is found: a few, so that one odd call does not stand for the job."""
    minor_call_ratio: int = 64
    """A call this much smaller than the largest, such as an occasional loss, is no part of a step."""
    minor_overlap_share: float = 0.2
    """A size with less of an overlap than this is not timed: its part would say more of the others."""
    stale_ratio: float = 2.0
    """After such a change, stock's old estimate is not compared with. Noise can move a small call by half."""

    # Probes
    test_seconds: float = 0.04
    """What one bandwidth test is expected to take, until a probe has been timed."""
    test_round_trips: float = 9
    """Or this many round trips, since TCP needs about six to fill a long link."""
    connect_seconds: float = 0.005
    """The same, for linking the hosts."""
    first_probe_share: float = 0.25
    """The first probe waits until collectives have taken this share of its cost, so a tiny job makes none."""
    uneven_probe_gap: float = 100
    """A routine probe finds a link that recovered unused. They are this many times their cost apart."""
    even_probe_gap: float = 1000
    """An even network has no slow link to recover."""
    most_probe_patience: int = 16
    """The gap grows this many times, while they find nothing new."""
    overdraft_seconds: float = 0.3
    """A probe after a change may overdraw the budget, since a stale plan costs more than it does."""
    changed_probe_gap: float = 10
    """Or it waits until collectives have taken this many times its cost since the last."""
    map_doubt_ratio: float = 1.5
    """Calls this far from what the map predicts are beyond the model's own error, so the map is checked."""
    least_telling_nbytes: int = 256 << 10
    """A smaller message's time shows the CPU's load, and not the links'."""
    host_change_ratio: float = 1.6
    """A fast host link is measured against the CPU's noise, so less than this is no change."""
    probe_wait_seconds: float = 2.0
    """A group holds its calls for this long while another probes, and then tries again later."""
    probe_lease_seconds: float = 15.0
    """Longer than a probe of 1,024 hosts. A group that has held the lock for longer is taken to be dead."""


FITTED, TUNING = Fitted(), Tuning()
