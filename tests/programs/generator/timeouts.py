"""Draws a stretch of a program in which a call times out, on a new group that has had time to reach plans."""

from tests.programs.generator.calls import plain_call

SECONDS = 0.2
FINISH = {"do": "finish", "how": "wait"}


def draw_timeout(steps):
    rng = steps.rng
    scenario = rng.choice([_own_timeout, _group_timeout, _wait_timeout, _monitored_barrier])
    # In a larger group, a rank may be left waiting for a neighbour that has failed but is still connected.
    new = steps.new_group(
        rng.randint(2, min(3, len(steps.world))) if scenario is _monitored_barrier else None
    )
    group, members = new["name"], new["ranks"]
    call = plain_call(group, rng.choice([8, 1000, 20_000]))
    absent = rng.choice(members[1:] if scenario is _monitored_barrier else members)
    present = [rank for rank in members if rank != absent]
    return [
        FINISH,
        new,
        {"do": "repeat", "times": rng.choice([1, 2, 12, 25]), "steps": [call]},
        # No rank is still in an earlier call when a timeout closes the group's connections.
        plain_call("world", 8),
        *scenario(rng, call, present, absent),
        # Another group must still work. This also keeps the absent rank connected until the others raise.
        plain_call("world", 8),
        steps.destroy_group(group) | {"on": [absent]},
        FINISH,
        {"do": "destroy_group", "group": group, "on": present},
    ]


def _own_timeout(rng, call, present, absent):
    failing = call | {"on": present, "timeout": SECONDS, "fails": True, "async": rng.choice([[], present])}
    return [failing, FINISH]


def _group_timeout(rng, call, present, absent):
    # Set only now, because on a busy machine the calls so far could take longer than this.
    shorten = {"do": "set_timeout", "group": call["group"], "seconds": SECONDS}
    return [shorten, call | {"on": present, "fails": True, "async": rng.choice([[], present])}, FINISH]


def _wait_timeout(rng, call, present, absent):
    """`wait(timeout)` raises and leaves the call running, so it ends once the last rank comes."""
    key = f"{call['group']} timed out"
    return [
        {"do": "store_wait", "on": [absent], "key": key},
        call | {"async": present},
        {"do": "wait_briefly", "on": present[:1], "seconds": SECONDS / 4},
        {"do": "store_set", "on": present[:1], "key": key},
        FINISH,
        call,
    ]


def _monitored_barrier(rng, call, present, absent):
    queued = [call | {"on": present, "async": present, "fails": True}] * rng.randint(0, 3)
    barrier = {"do": "monitored_barrier", "group": call["group"], "seconds": SECONDS}
    return [*queued, barrier | {"on": present, "fails": True}]
