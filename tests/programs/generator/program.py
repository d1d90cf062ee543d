"""Makes a whole program, as plain data, from a seed.

A step is a dict whose `do` names a method of the interpreter. A rank skips a step if it is not in the
step's `group`, or if the step has a list `on` that leaves it out.
"""

from random import Random

from tests.programs.generator.calls import plain_call
from tests.programs.generator.endings import draw_ending
from tests.programs.generator.steps import FEATURES, ON_ONE_GROUP, Steps
from tests.programs.generator.timeouts import FINISH, draw_timeout


def generate(seed):
    rng = Random(seed)
    size = rng.choice([2, 2, 2, 3, 3, 3, 4, 4, 5])
    store = rng.choice(["rank 0", "rank 0", "launcher", "launcher", "launcher", "file"])
    steps = Steps(rng, size)
    # A few features in each program, so that one fault does not hide the others in all of them.
    features = [Steps.synchronous, *rng.sample(FEATURES, rng.randint(1, 5))]
    body = [steps.new_group() for _ in range(rng.choice([0, 0, 1, 2]) + (Steps.any_order in features))]
    for index in range(rng.choice([1, 1, 2])):
        if index:
            body += _change_groups(steps)
        body += _threads(steps) if rng.random() < 0.12 else _loop(steps, features)
        if rng.random() < 0.12:
            body += draw_timeout(steps)
    # Past this call no rank needs the store, whose host may then exit.
    body += [FINISH, plain_call("world", 8)]
    ending = draw_ending(steps)
    # Few programs let torch unregister its operators at exit, which costs more than all of their calls.
    program = {"size": size, "store": store, "unloads_torch": rng.random() < 0.1}
    return program | ending | {"steps": body + ending["steps"]}


def _loop(steps, features):
    rng = steps.rng
    groups = rng.sample(list(steps.groups), min(len(steps.groups), rng.randint(1, 2)))
    parts = [rng.choice(features)(steps, rng.choice(groups)) for _ in range(rng.randint(1, 3))]
    parts.append(features[-1](steps, groups[0]))
    if is_large := rng.random() < 0.06:
        parts.append([rng.choice([steps.call, steps.started])(groups[0], large=True)])
    rng.shuffle(parts)
    body = [step for part in parts for step in part]
    times = rng.randint(6, 9) if is_large else rng.choice([8, 10, 12, 16, 16, 40 if len(body) < 5 else 20])
    for _ in range(rng.choice([0, 1, 1, 2])):
        seconds = 1.3 if rng.random() < 0.04 else rng.choice([0.01, 0.03, 0.08])
        # Often at the start, while dynamiccl is still connecting.
        late = steps.late(groups[0], seconds) | {"at": rng.choice([0, 1, 2, rng.randrange(times)])}
        body.insert(rng.randrange(len(body)), late)
    if rng.random() < 0.85:  # otherwise calls stay in flight from one repetition to the next
        body.append(steps.finish(groups[0]))
    return [{"do": "repeat", "times": times, "steps": body}]


def _threads(steps):
    rng = steps.rng
    new = [steps.new_group() for _ in range(max(0, 2 - len(steps.groups)) + (rng.random() < 0.3))]
    threads = []
    for group in rng.sample(list(steps.groups), min(3, len(steps.groups))):
        body = [step for _ in range(rng.randint(1, 2)) for step in rng.choice(ON_ONE_GROUP)(steps, group)]
        threads.append([{"do": "repeat", "times": rng.randint(8, 16), "steps": [*body, steps.finish(group)]}])
    return [*new, {"do": "threads", "threads": threads}]


def _change_groups(steps):
    rng, change = steps.rng, []
    if len(steps.groups) > 1 and rng.random() < 0.5:
        group = rng.choice(list(steps.groups)[1:])
        # The call shows that every member has finished connecting, which a closed socket would fail.
        change += [FINISH, plain_call(group, 8), steps.destroy_group(group)]
    if rng.random() < 0.7:
        # `new_group` blocks the store's client, here with calls in flight that some peers wait for first.
        change += [
            *steps.partly_asynchronous("world"),
            *steps.partly_asynchronous("world"),
            steps.new_group(),
        ]
    return change
