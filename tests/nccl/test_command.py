import pytest

from dynamiccl.cli import main
from dynamiccl.network.scenario import load_scenario
from dynamiccl.simulation import simulate
from dynamiccl.tuning.profile import GroupProfile, Learned, Profile, save_profile
from tests.nccl.caller import DEFAULT, Communicator
from tests.nccl.samples import FOOTER, SHARED, log, needs_shared

SIZES = (1024, 4096, 16384)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported(tmp_path):
    def imported(logs):
        for name, times in logs.items():
            text = times if isinstance(times, str) else log(dict(zip(SIZES, times, strict=True)))
            (tmp_path / f"{name}.txt").write_text(text)
        return main(["nccl", "import", ".", "-o", "replay.toml"])

    return imported


@pytest.fixture
def rows(capsys):
    def rows(*flags):
        assert main(["nccl", "export", "replay.toml", *flags]) == 0
        return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("#")]

    return rows


def test_import_moves_through_the_loads(imported):
    load = 'busy "1.5" é'
    logs = {"idle.default": (1, 2, 3), "idle.Tree-LL128-8": (4, 5, 6)}
    assert imported(logs | {f"{load}.default": (7, 8, 9), f"{load}.tree_ll128_8": (7, 8, 10)}) == 0
    scenario = load_scenario("replay.toml")
    assert scenario.replay.seconds["idle"] == {
        "stock": (1e-6, 2e-6, 3e-6),
        "tree/ll128/8": (4e-6, 5e-6, 6e-6),
    }
    assert (scenario.replay.sizes, scenario.replay.ranks, scenario.sizes()) == (SIZES, 2, (16384,))
    assert [scenario.load(0), scenario.load(scenario.workload.duration - 1)] == ["idle", load]


def test_a_short_run_is_named_and_limits_the_sizes(imported, capsys):
    assert imported({"default": (1, 2, 3), "ring": log({1024: 5}).removesuffix(FOOTER)}) == 0
    assert load_scenario("replay.toml").replay.sizes == (1024,)
    assert "ring.txt: the run was cut short" in capsys.readouterr().err


def test_a_long_sweep_is_thinned(imported):
    assert imported({"default": log({4 * i: i for i in range(1, 201)})}) == 0
    sizes = load_scenario("replay.toml").replay.sizes
    assert (len(sizes), sizes[0], sizes[-1]) == (64, 4, 800)


@pytest.mark.parametrize(
    ("logs", "cause"),
    [
        ({}, "no file ends in"),
        ({"a.default": log(), "a.ring": log(), "b.default": log()}, "'b' has no log for 'ring'"),
        ({"default": log(), "ring": log(hosts="aaa")}, "cannot be compared"),
        ({"default": log(), "ring": log({8: 1})}, "none of the sizes"),
        ({"default": log(), "stock": log()}, "are both"),
    ],
)
def test_logs_that_do_not_fit_together(imported, capsys, tmp_path, logs, cause):
    assert imported(logs) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "replay.toml").exists()


def test_a_file_is_replaced_only_by_force(imported, tmp_path, capsys):
    (tmp_path / "replay.toml").write_text("mine")
    assert imported({"default": log()}) == 2
    assert "--force" in capsys.readouterr().err
    assert main(["nccl", "import", "absent.txt", "-o", "replay.toml", "--force"]) == 2
    assert (tmp_path / "replay.toml").read_text() == "mine"
    assert main(["nccl", "import", "default.txt", "-o", "replay.toml", "--force"]) == 0
    assert load_scenario("replay.toml").replay.ranks == 2


def test_the_plugin_follows_an_export(imported, rows, plugin, monkeypatch):
    imported({"default": (10, 10, 10), "tree-simple-4": (5, 5, 9.9), "ring-simple": (6, 20, 20)})
    assert rows() == ["allreduce,1024,8192,tree,simple,4,2,2"]
    main(["nccl", "export", "replay.toml", "-o", "tuner.csv"])
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", "tuner.csv")
    communicator = Communicator(ranks=2, nodes=2)
    assert [communicator.ask(size) for size in SIZES] == [("tree/simple", 4), ("tree/simple", 4), DEFAULT]


def test_export_skips_an_arm_that_harms_under_some_load(imported, rows):
    stock = {"idle.default": (10, 10, 10), "busy.default": (20, 20, 20)}
    imported(stock | {"idle.tree-ll": (11, 10, 10), "busy.tree-ll": (5, 20, 20)})
    assert rows() == []
    assert rows("--load", "busy") == ["allreduce,1024,2048,tree,ll,0,2,2"]
    assert main(["nccl", "export", "replay.toml", "--load", "absent"]) == 2


def test_export_pairs_an_algorithm_and_a_protocol_measured_apart(imported, capsys):
    imported({"default": (10, 10, 10), "tree": (5, 5, 10), "ring": (9, 9, 10), "ll": (10, 30, 10)})
    main(["nccl", "export", "replay.toml"])
    assert capsys.readouterr().out.splitlines()[1:] == [
        "# tree and ll were measured apart, not as a pair",
        "allreduce,1024,2048,tree,ll,0,2,2",
    ]


def test_export_needs_the_default_to_compare_with(imported, capsys):
    assert imported({"ring": log(), "tree": log()}) == 0
    assert main(["nccl", "export", "replay.toml"]) == 2
    assert "no run of NCCL's default" in capsys.readouterr().err


def group(backend, hosts, best):
    learned = [Learned("all_gather", size, size, arm, {arm: 1.0}) for size, arm in best.items()]
    return GroupProfile("world", backend, tuple(range(len(hosts))), tuple(hosts), None, learned)


def test_export_of_a_profile_keeps_what_groups_of_one_shape_agree_on(capsys):
    best = {2048: "ring/ll/2", 1024: "ring/ll/2", 4096: "stock", 8192: "tree/ll"}
    groups = [group("nccl", "aabb", best), group("nccl", "ccdd", best | {8192: "stock"})]
    groups += [group("nccl", "aa", {8192: "pat/simple"}), group("gloo", "aabb", {1024: "star"})]
    save_profile(Profile(groups), "profile")
    assert main(["nccl", "export", "profile"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "allgather,4097,8192,pat,simple,0,1,2",
        "allgather,513,2048,ring,ll,2,2,4",
    ]


def test_export_refuses_a_gloo_profile(capsys):
    save_profile(Profile([group("gloo", "ab", {1024: "star"})]), "profile.json")
    assert main(["nccl", "export", "profile.json"]) == 2
    assert "no NCCL group" in capsys.readouterr().err


@needs_shared
def test_published_logs():
    assert main(["nccl", "import", str(SHARED / "l40s-4gpu"), "-o", "replay.toml"]) == 0
    seconds = load_scenario("replay.toml").replay.seconds
    assert list(seconds) == ["idle", "low", "medium", "high"]
    fastest = {load: min((row[-1], arm) for arm, row in rows.items()) for load, rows in seconds.items()}
    assert (fastest["idle"], fastest["high"]) == ((0.0130607, "ring"), (0.0234157, "tree"))
    assert seconds["high"]["stock"][-1] == 0.0248971


@needs_shared
def test_tuning_the_published_logs_costs_under_two_percent_at_128_mib():
    main(["nccl", "import", str(SHARED / "l40s-4gpu"), "-o", "replay.toml"])
    results = simulate("replay.toml", "adaptive", runs=2)
    assert results.seconds(results.policies[0]) < 1.02 * results.seconds(results.stock)
