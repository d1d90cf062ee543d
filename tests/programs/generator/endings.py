"""Draws how a program exits.

Each ending gives its last `steps`, and may give `exit_codes` (None if only some failure is certain),
`rank_fails` and `at_exit`.
"""

import signal

from tests.programs.generator.calls import plain_call, some

EXIT_CODES = {"destroy": 0, "return": 0, "sys.exit": 3, "raise": 1, "os._exit": 0, "kill": -signal.SIGKILL}


def draw_ending(steps):
    endings = [_together] * 8 + [_rank_leaves] * 3 + [_unwaited, _at_exit, _sizes_differ] * 2 + [_daemon]
    ending = {"exit_codes": [0] * len(steps.world), "rank_fails": False, "at_exit": None}
    return ending | steps.rng.choice(endings)(steps)


def _together(steps):
    rng = steps.rng
    ways = ["destroy"] * 3 + ["return", "return", "sys.exit", "raise", "os._exit"]
    hows = (
        [rng.choice(ways) for _ in steps.world]
        if rng.random() < 0.3
        else [rng.choice(ways)] * len(steps.world)
    )
    # The last call may be one that some ranks finish, and so exit, well before the others.
    last = _repeat(rng.choice([1, 8]), steps.call(rng.choice(list(steps.groups))))
    return {
        "steps": [last, *(_exit(how, [rank]) for rank, how in enumerate(hows))],
        "exit_codes": [EXIT_CODES[how] for how in hows],
        "rank_fails": "raise" in hows,
    }


def _rank_leaves(steps):
    """Each survivor exits once it has raised, because under stock some notice only a neighbour's exit."""
    rng, call = steps.rng, _world_call(steps)
    leaver, how = rng.choice(steps.world), rng.choice(list(EXIT_CODES))
    survivors, their_how = [rank for rank in steps.world if rank != leaver], rng.choice(["raise", "os._exit"])
    return {
        "steps": [
            _repeat(rng.choice([1, 12]), call),
            {"do": "sleep", "on": rng.choice([[leaver], survivors]), "seconds": 0.03},
            _exit(how, [leaver]),
            call | {"on": survivors, "fails": True, "async": rng.choice([[], survivors])},
            {"do": "finish", "on": survivors, "how": "wait"},
            _exit(their_how, survivors),
        ],
        "exit_codes": [EXIT_CODES[how if rank == leaver else their_how] for rank in steps.world],
        "rank_fails": True,
    }


def _unwaited(steps):
    """Some ranks destroy the group with calls in flight. That finishes them, so the peers get results."""
    rng, call = steps.rng, _world_call(steps, ["all_reduce", "all_gather"])
    hasty = rng.choice([steps.world, some(rng, steps.world)])
    last = [_repeat(rng.choice([1, 12]), call), _repeat(rng.randint(1, 4), call | {"async": hasty})]
    if rng.random() < 0.5:
        return {"steps": [*last, _exit("destroy", steps.world)]}
    # Stock aborts if its worker finishes a call while the interpreter shuts down, so here the calls are over.
    return {"steps": [*last, plain_call("world", 8), _exit("return", steps.world)]}


def _at_exit(steps):
    rng = steps.rng
    calls = _repeat(rng.choice([1, 10]), steps.call(rng.choice(list(steps.groups))))
    handler = [calls, _exit(rng.choice(["destroy", "return"]), steps.world)]
    return {"steps": [], "at_exit": {"steps": handler, "before_enable": rng.random() < 0.5}}


def _sizes_differ(steps):
    rng, call = steps.rng, _world_call(steps)
    odd = some(rng, steps.world)
    numel = call["shapes"][0][0]
    other = call | {"shapes": [[rng.choice([numel // 4, numel * 2, numel + 30_000])]]}
    warm = rng.choice([[], [_repeat(12, call)], [_repeat(12, call, other)]])
    usual = [rank for rank in steps.world if rank not in odd]
    last = [other | {"on": odd, "undefined": True}, call | {"on": usual, "undefined": True}]
    return {"steps": [*warm, *last], "exit_codes": None, "rank_fails": True}


def _daemon(steps):
    """The peers outlive the rank, because stock aborts if the blocked call wakes during shutdown."""
    rng, new = steps.rng, steps.new_group()
    rank, how = rng.choice(new["ranks"]), rng.choice(["return", "sys.exit", "raise"])
    call = plain_call(new["name"], 100, rng.choice(["all_reduce", "all_gather"]))
    peers = [each for each in steps.world if each != rank]
    return {
        "steps": [
            new,
            _repeat(rng.choice([1, 20]), call),
            plain_call("world", 8),
            {"do": "daemon", "on": [rank], "steps": [call]},
            _exit(how, [rank]),
            {"do": "await_exit", "on": peers, "rank": rank},
            _exit("destroy", peers),
        ],
        "exit_codes": [EXIT_CODES[how] if each == rank else 0 for each in steps.world],
        "rank_fails": True,
    }


def _world_call(steps, collectives=("all_reduce", "all_reduce", "all_gather", "reduce_scatter")):
    return plain_call("world", steps.rng.choice([64, 1000, 10_000]), steps.rng.choice(collectives))


def _repeat(times, *steps):
    return {"do": "repeat", "times": times, "steps": list(steps)}


def _exit(how, ranks):
    return {"do": "exit", "on": ranks, "how": how}
