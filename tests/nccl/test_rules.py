import pytest

from tests.nccl.caller import COSTS, DEFAULT, Communicator

ROWS = "allreduce,0,4096,tree,simple,8,-1,-1\nallreduce,4097,18446744073709551615,ring,simple,-1,1,4\n"


@pytest.fixture
def load(plugin, tmp_path, monkeypatch):
    def load(text, **shape):
        (tmp_path / "tuner.csv").write_bytes(text.encode())
        monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(tmp_path / "tuner.csv"))
        return Communicator(**shape)

    return load


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.rstrip(),
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.upper().replace(",", " , "),
        ROWS.replace("tree", '"tree"').replace("\n", ",,\n,,,\n"),
        "# note\n\ncollective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\n" + ROWS,
    ],
)
def test_size_ranges_are_inclusive_however_the_file_was_saved(load, text):
    communicator = load(text)
    assert communicator.ask(0) == communicator.ask(4096) == ("tree/simple", 8)
    assert communicator.ask(4097) == communicator.ask(2**40) == ("ring/simple", 0)
    assert communicator.ask(collective="all_gather") == DEFAULT


def test_rows_for_another_shape_do_not_match(load):
    assert load(ROWS, ranks=8).ask(5000) == load(ROWS, nodes=2).ask(5000) == DEFAULT


def test_the_first_available_match_wins(load):
    communicator = load("allreduce,0,9999,ring,ll128,2,-1,-1\n" + ROWS + "allreduce,0,9999,tree,ll,1,-1,-1")
    assert communicator.ask() == ("tree/simple", 8)
    assert communicator.ask(costs=COSTS | {"ring/ll128": 99}) == ("ring/ll128", 2)


def test_optional_columns(load):
    communicator = load("allreduce,0,9999,tree,ll,0,-1,-1,2\nallreduce,0,9999,tree,simple,0,-1,-1,-1,1")
    assert communicator.ask() == DEFAULT
    assert communicator.ask(pipelined=2) == ("tree/ll", 0)
    assert communicator.ask(registered=1) == ("tree/simple", 0)


def test_no_channel_count_goes_where_nccl_would_not_bound_it(load):
    assert load("allreduce,0,9999,nvls,simple,64,-1,-1").ask() == ("nvls/simple", 0)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("allreduce;0;1;tree;ll;0;1;4", "commas"),
        ("alltoall,0,1,tree,ll,0,1,4", "collective"),
        ("allreduce,0,1E+06,tree,ll,0,1,4", "plain digits"),
        ("allreduce,0,18446744073709551616,tree,ll,0,1,4", "plain digits"),
        ("allreduce,2,1,tree,ll,0,1,4", "above"),
        ("allreduce,0,1,tre,ll,0,1,4", "algorithm"),
        ("allreduce,0,1,tree,,0,1,4", "protocol"),
        ("allreduce,0,1,tree,ll,128,1,4", "channels"),
        ("allreduce,0,1,tree,ll,0,1,four", "nRanks"),
        ("allreduce,0,1,tree,ll,0,1,4,1,2", "regBuff"),
    ],
)
def test_a_bad_row_stops_the_communicator_and_names_its_line(load, row, cause):
    with pytest.raises(RuntimeError, match=rf"tuner\.csv:3: .*{cause}"):
        load(ROWS.replace("\n", "\r\n") + row)


def test_a_file_that_cannot_be_read_stops_the_communicator(load, monkeypatch):
    with pytest.raises(RuntimeError, match="larger than 1 MiB"):
        load(ROWS * 20000)
    with pytest.raises(RuntimeError, match="empty"):
        load("")
    with pytest.raises(RuntimeError, match="not UTF-8"):
        load(ROWS.encode("utf-16-le").decode())
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", "absent.csv")
    with pytest.raises(RuntimeError, match=r"absent\.csv: No such file"):
        Communicator()
