"""Draws the steps of a loop's body.

No program can deadlock under stock, because its steps are in one order for all ranks, and a rank blocks
only for a step that is not later than its own.
"""

from itertools import count

from tests.programs.generator.calls import TUNED, UNTUNED, copies_input, draw_call, has_future, some

RAISE_IN_THE_CALL = ["root", "list_length", "output_dtype", "output_size", "input_size", "mixed", "complex"]
RAISE_ON_THE_WORKER = ["bitwise_float", "int16"]


class Steps:
    """Each method that FEATURES names returns a list of steps, for ranks that are all in `group`."""

    def __init__(self, rng, size):
        self.rng, self.world = rng, list(range(size))
        self.groups = {"world": self.world}
        self.numbers = count(1)
        # A barrier raises the error of an earlier Work if Gloo's worker has yet to let go of that Work.
        # That is a race, so a group gets barriers or calls that fail on the worker, and never both.
        self._has_barriers = {}

    def new_group(self, size=None):
        ranks = sorted(self.rng.sample(self.world, size or self.rng.randint(2, len(self.world))))
        name = f"group{next(self.numbers)}"
        self.groups[name] = ranks
        return {"do": "new_group", "name": name, "ranks": ranks}

    def destroy_group(self, group):
        del self.groups[group]
        return {"do": "destroy_group", "group": group}

    def call(self, group, **keywords):
        return draw_call(self.rng, group, self.groups[group], **keywords)

    def started(self, group, **keywords):
        return self.call(group, **keywords) | {"async": self.groups[group]}

    def finish(self, group):
        how = self.rng.choice(["wait", "wait", "reversed", "poll", "future", "timeout", "barrier"])
        if how == "barrier" and not self._has_barriers.setdefault(group, True):
            how = "wait"
        return {"do": "finish", "how": how, "barrier_group": group}

    def late(self, group, seconds):
        return {"do": "sleep", "on": [self.rng.choice(self.groups[group])], "seconds": seconds}

    def synchronous(self, group):
        return [self.call(group)]

    def asynchronous(self, group):
        return [self.started(group)]

    def partly_asynchronous(self, group):
        return [self.call(group) | {"async": some(self.rng, self.groups[group])}]

    def many_in_flight(self, group):
        repeat = {"do": "repeat", "times": self.rng.randint(3, 12), "steps": [self.started(group)]}
        return [repeat, self.finish(group)]

    def untuned(self, group):
        return [self.rng.choice([self.call, self.started])(group, collectives=UNTUNED)]

    def objects(self, group):
        kind = self.rng.choice(["all_gather", "broadcast", "gather", "scatter"])
        return [{"do": "objects", "group": group, "kind": kind, "root": self.rng.choice(self.groups[group])}]

    def callbacks(self, group):
        call = self._with_future(group)
        chains = [["then"], ["then"], ["then", "then"]]
        if call["form"] != "coalesced":  # which returns a future alone, so nothing could wait for these
            chains += [["add_done_callback"], ["then", "add_done_callback"]]
        call["callbacks"] = self.rng.choice(chains)
        # A late peer lets the others attach their callbacks before the call ends.
        return [self.late(group, 0.003), call, self.finish(group)]

    def hook(self, group):
        """Callbacks that start collectives and wait for them, as the PowerSGD hook's do."""
        within = [name for name, ranks in self.groups.items() if set(ranks) <= set(self.groups[group])]
        inner_group = group if self.rng.random() < 0.8 else self.rng.choice(within)
        draw = self.rng.choice([self.call, self.started, self._with_future])
        inner = [draw(inner_group) for _ in range(self.rng.randint(1, 2))]
        hook = {"do": "hook", "group": group, "call": self._with_future(group), "inner": inner}
        return [self.late(group, 0.003), hook | {"how": self.rng.choice(["future", "wait"])}]

    def reused_input(self, group):
        call = self.started(group, collectives=["reduce_scatter"] * 3 + ["all_reduce"])
        return [call | {"reuse": self.rng.choice(["overwrite", "free"])} if copies_input(call) else call]

    def any_order(self, group):
        """Each rank starts its calls on several groups in an order of its own."""
        names = self.rng.sample(list(self.groups), min(3, len(self.groups)))
        blocks = [[self.started(name) for _ in range(self.rng.randint(1, 2))] for name in names]
        orders = [self.rng.sample(range(len(names)), len(names)) for _ in self.world]
        return [{"do": "any_order", "blocks": blocks, "orders": orders}, self.finish(group)]

    def send_recv(self, group):
        source, target = self.rng.sample(self.groups[group], 2)
        kind = self.rng.choice(["blocking", "asynchronous", "any_source"])
        return [self._message(group, source, target) | {"kind": kind}]

    def barrier(self, group):
        if self.rng.random() < 0.3 or not self._has_barriers.setdefault(group, True):
            return [{"do": "monitored_barrier", "group": group, "seconds": 200}]
        call = {"do": "call", "group": group, "collective": "barrier", "form": "tensor"}
        return [call | {"async": self.rng.choice([[], self.groups[group]])}]

    def peers_follow(self, group):
        """Peers make their calls only after one rank has started all of its own, and has told them so."""
        first, *others = self.rng.sample(self.groups[group], len(self.groups[group]))
        calls = [self.call(group) | {"async": [first]} for _ in range(self.rng.randint(1, 3))]
        key = f"key{next(self.numbers)}"
        if self.rng.random() < 0.3:
            message = self._message(group, first, others[0])
            return [message | {"on": others[:1]}, *calls, message | {"on": [first]}]
        steps = [{"do": "store_wait", "on": others, "key": key}, *calls]
        steps.append({"do": "store_set", "on": [first], "key": key})
        if self.rng.random() < 0.5:  # the first rank's calls must go on while it blocks its store client
            steps.append({"do": "store_set", "on": others[:1], "key": f"{key} done"})
            steps.append({"do": "store_wait", "on": [first], "key": f"{key} done"})
        return steps

    def invalid(self, group):
        kind = self.rng.choice(RAISE_IN_THE_CALL + 2 * RAISE_ON_THE_WORKER)
        if kind in RAISE_ON_THE_WORKER and self._has_barriers.setdefault(group, False):
            kind = self.rng.choice(RAISE_IN_THE_CALL)
        return [{"do": "invalid", "group": group, "kind": kind, "async_op": self.rng.random() < 0.5}]

    def _with_future(self, group):
        while not has_future(call := self.started(group, collectives=TUNED)):
            pass
        return call

    def _message(self, group, source, target):
        step = {"do": "send_recv", "group": group, "source": source, "target": target, "kind": "blocking"}
        return step | {"numel": self.rng.choice([1, 100, 20_000]), "tag": 100_000 + next(self.numbers)}


FEATURES = [
    Steps.asynchronous,
    Steps.partly_asynchronous,
    Steps.many_in_flight,
    Steps.untuned,
    Steps.objects,
    Steps.callbacks,
    Steps.hook,
    Steps.reused_input,
    Steps.any_order,
    Steps.send_recv,
    Steps.barrier,
    Steps.peers_follow,
    Steps.invalid,
]
ON_ONE_GROUP = [Steps.synchronous, Steps.asynchronous, Steps.callbacks, Steps.reused_input, Steps.barrier]
"""What a thread may do: these touch no other group, and do not block the store's client."""
