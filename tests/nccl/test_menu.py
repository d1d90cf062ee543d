from dynamiccl.runtime.nccl.menu import Menu

MIB = 1 << 20


def menu_of(costs, size=MIB):
    menu = Menu()
    menu.has_room = True
    menu.costs["all_reduce", size] = costs
    return menu


def test_it_lists_close_pairs_and_channel_counts_and_predicts_nothing():
    menu = menu_of({"ring/simple": 10, "tree/simple": 25, "ring/ll": 31})
    arms = menu.arms("all_reduce", MIB)
    assert list(arms) == ["stock", "tree/simple", "ring/simple/4", "ring/simple/8", "ring/simple/16"]
    assert set(arms.values()) == {0}
    assert list(menu.arms("all_reduce", 8)) == ["stock", "tree/simple"]
    assert list(menu.arms("broadcast", MIB)) == ["stock"]


def test_nvls_gets_no_channel_count():
    assert list(menu_of({"nvls/simple": 1, "ring/ll": 2}).arms("all_reduce", MIB)) == ["stock", "ring/ll"]


def test_an_earlier_favourite_is_kept_only_if_it_is_offered():
    menu = menu_of({"ring/ll": 1, "tree/simple": 100}, size=1024)
    menu.favourites["all_reduce", 1024] = "tree/simple/2"
    assert list(menu.arms("all_reduce", 8)) == ["stock", "tree/simple/2"]
    menu.favourites["all_reduce", 1024] = "nvls/simple"
    assert list(menu.arms("all_reduce", 8)) == ["stock"]
