from dynamiccl.runtime.nccl.candidates import NcclCandidates

MIB = 1 << 20


def arms(costs, nbytes=MIB, collective="all_reduce", favourite="stock"):
    source = NcclCandidates({("all_reduce", MIB): costs}, {("all_reduce", 1024): favourite}, has_room=True)
    return source.candidates(collective, nbytes)


def test_it_lists_close_pairs_and_channel_counts_and_predicts_nothing():
    costs = {"ring/simple": 10, "tree/simple": 25, "ring/ll": 31}
    assert list(arms(costs)) == ["stock", "tree/simple", "ring/simple/4", "ring/simple/8", "ring/simple/16"]
    assert {each.seconds for each in arms(costs).values()} == {None}
    assert list(arms(costs, 8)) == ["stock", "tree/simple"]
    assert list(arms(costs, collective="broadcast")) == ["stock"]


def test_nvls_gets_no_channel_count():
    assert list(arms({"nvls/simple": 1, "ring/ll": 2})) == ["stock", "ring/ll"]


def test_an_earlier_favourite_is_kept_only_if_it_is_offered():
    costs = {"ring/ll": 1, "tree/simple": 100}
    assert list(arms(costs, 8, favourite="tree/simple/2")) == ["stock", "tree/simple/2"]
    assert list(arms(costs, 8, favourite="nvls/simple")) == list(arms(costs, 8, favourite="?")) == ["stock"]
