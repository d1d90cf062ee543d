"""Draws one collective call, from those whose result stock Gloo defines."""

FORMS = {
    "all_reduce": ["tensor"] * 4 + ["coalesced", "manager", "functional", "functional_coalesced"],
    "reduce": ["tensor"],
    "broadcast": ["tensor"] * 4 + ["functional"],
    "all_gather": ["tensor", "list"] * 2 + ["coalesced", "manager", "functional", "functional_coalesced"],
    "reduce_scatter": ["tensor"] * 3 + ["list", "list", "manager", "functional", "functional_coalesced"],
    "gather": ["list"],
    "scatter": ["list"],
    "all_to_all_single": ["tensor"],
}
TUNED = ["all_reduce"] * 4 + ["all_gather", "reduce_scatter", "broadcast"] * 2 + ["reduce"]
UNTUNED = ["gather", "scatter", "all_to_all_single"]
REDUCING = {"all_reduce", "reduce", "reduce_scatter"}
SEVERAL_TENSORS = {"coalesced", "manager", "functional_coalesced"}
FLOATS = ["float32"] * 4 + ["float64", "float16", "bfloat16"]
INTEGERS = ["int64", "int32", "int8", "uint8"]


def draw_call(rng, group, members, collectives=TUNED, form=None, large=False):
    """A synchronous call. `root` is a rank within the group, and every list of ranks is global."""
    collective = rng.choice(collectives)
    form = form or rng.choice(FORMS[collective])
    dtype = rng.choice([*FLOATS, *FLOATS, *INTEGERS, "bool", "bool", "complex64"])
    takes_complex = form in ("tensor", "list") and collective not in ("reduce_scatter", "gather")
    if dtype == "complex64" and not takes_complex:
        dtype = "float32"
    count = rng.randint(1, 3) if form in SEVERAL_TENSORS else 1
    call = {"do": "call", "group": group, "collective": collective, "form": form, "dtype": dtype}
    call["shapes"] = [_shape(rng, collective, form, len(members) * count, large) for _ in range(count)]
    call["root"] = rng.randrange(len(members))
    if collective in REDUCING:
        call["op"] = _op(rng, collective, dtype)
    if rng.random() < 0.4:
        call["view"] = rng.choice(_views(collective, form))
    elif collective in ("broadcast", "all_gather") and form in ("tensor", "list") and rng.random() < 0.2:
        call["as_bytes"] = some(rng, members)
    return call


def plain_call(group, numel, collective="all_reduce"):
    """A call that no rank can finish until every rank has made it."""
    call = {"do": "call", "group": group, "collective": collective, "form": "tensor", "dtype": "float32"}
    return call | {"shapes": [[numel]], "root": 0, "op": "SUM"}


def has_future(call):
    return call["collective"] != "reduce_scatter" and call["form"] in ("tensor", "list", "coalesced")


def copies_input(call):
    """Whether stock has read the input by the time that an asynchronous call returns."""
    functional = call["form"] == "functional" and call["collective"] != "all_gather"
    return (call["collective"] == "reduce_scatter" or functional) and call.get("view") != "aliased"


def some(rng, ranks):
    """At least one of the ranks, and not all."""
    return sorted(rng.sample(ranks, rng.randint(1, len(ranks) - 1)))


def _shape(rng, collective, form, parts, large):
    if large:
        numel = rng.randint(200_000, 800_000)
        return [numel // parts // 8, 8] if collective not in ("all_reduce", "broadcast") else [numel // 8, 8]
    chance = rng.random()
    # Stock cuts a tensor into one chunk for each rank, which fails for an empty one in other forms.
    if chance < 0.05 and (form == "list" or collective in ("all_reduce", "broadcast", "reduce")):
        return [0]
    numel = int(2 ** rng.uniform(0, 4 if chance < 0.3 else 14))
    if form in SEVERAL_TENSORS:
        numel += 1  # stock refuses to copy a coalesced view onto itself, as it would if a dimension were 1
    return [numel] if rng.random() < 0.5 else [numel // 3 + 2, rng.randint(2, 5)]


def _op(rng, collective, dtype):
    if dtype == "complex64" or rng.random() < 0.55:
        return "SUM"
    ops = ["MIN", "MAX", "PRODUCT"]
    if dtype in ("float32", "float64") and collective != "reduce":
        ops += ["AVG", "AVG"]
    return rng.choice(ops if dtype in FLOATS else [*ops, "BAND", "BOR", "BXOR"])


def _views(collective, form):
    """Gloo reads a tensor as if it were contiguous, so gaps are safe only where it makes a copy first."""
    if collective in UNTUNED:
        return ["offset"]
    if collective == "all_gather" or collective == "reduce_scatter":
        views = ["offset", "strided", "expanded"]
        if form in ("tensor", "list"):
            views += ["aliased", "aliased"]
        return views if (collective, form) == ("reduce_scatter", "list") else [*views, "transposed"]
    return ["offset", "transposed", "strided"] if form == "coalesced" else ["offset", "transposed"]
