import pytest

from dynamiccl.errors import InputError
from dynamiccl.nccl.logs import read_run
from tests.nccl.samples import FOOTER, SHARED, TIMES, log, needs_shared

INFO = "node-a:70:71 [0] NCCL INFO 8 2 coll channels\n"
SECONDS = {size: time / 1e6 for size, time in TIMES.items()}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "run.txt").write_bytes(text.encode())
        return read_run(tmp_path / "run.txt")

    return read


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


FORMS = {
    "plain": log(),
    "older": log(old=True),
    "bom and crlf": "\ufeff" + log().replace("\n", "\r\n"),
    "cr": log().replace("\n", "\r"),
    "mpirun": prefixed("[1,0]<stdout>:", log(old=True)),
    "colours": prefixed("\x1b[1;32m", log()),
    "srun": prefixed(" 0: ", log()),
    "info between rows": log().replace("\n", "\n" + INFO),
    "info before the times": log().replace("-1  ", f"-1{INFO}  "),
    "info between the halves": prefixed("[1,0]<stdout>:", log().replace("0.12  0", f"0.12  0{INFO}")),
    "unchecked": log().replace("2  0", "2  N/A"),
    "no in-place run": log().replace("21.5  0.21  0.22  0", "N/A  N/A  N/A  N/A"),
    "command and markdown": f"# Results\n1 2 nodes\n```\n$ ./all_reduce_perf -b 1K\n{log(old=True)}```\n",
    "empty message": log({0: 0.1} | TIMES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_run(read, form):
    run = read(FORMS[form])
    assert (run.collective, run.ranks, run.nodes, run.complete) == ("all_reduce", 2, 2, True)
    assert run.seconds == SECONDS


def test_a_run_cut_anywhere_keeps_only_true_times(read):
    text = log().removesuffix(FOOTER)
    for end in range(text.index("  4096  1024"), len(text)):
        run = read(text[:end])
        assert not run.complete
        assert 1024 in run.seconds
        assert run.seconds.items() <= SECONDS.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no nccl-tests table"),
        (log().encode("utf-16-le").decode(), "not UTF-8"),
        (log({}), "nothing was measured"),
        (log(hosts=()), "number of ranks"),
        (log(hosts=["a"]), "no communication"),
        (log(hosts=["a"]) * 3, "3 separate runs"),
        (log() * 2, "several runs"),
        (log().replace("0.22  0", "0.22  7", 1), "line 6: .*wrong values at 1 KiB"),
        (log(old=True).replace("2e-07", "4e+00", 1).removesuffix(FOOTER), "wrong values"),
        (log().replace("0 OK", "2 FAILED"), "wrong values"),
        (log().replace("20.5", "20,5"), "line 6"),
        (log().replace("20.5", "nan"), "not a time"),
        (log().replace("20.5", ""), "line 6: .*fewer cells"),
        (log().replace("12000", ""), "line 8: .*fewer cells"),
        (log().replace("float", "half", 1), "several types"),
        (log().replace("time", "cputime"), "-C"),
        (log(program="alltoall"), "does not tune alltoall"),
        (log(old=True).replace("sum", "none"), "not named"),
    ],
)
def test_refusals_name_the_cause(read, text, cause):
    with pytest.raises(InputError, match=rf"run\.txt: .*{cause}"):
        read(text)


@needs_shared
def test_published_logs():
    ring = read_run(SHARED / "l40s-4gpu/idle.ring.txt")
    assert (len(ring.seconds), ring.ranks, ring.nodes) == (25, 4, 1)
    assert ring.seconds[2**20] == pytest.approx(129.80e-6)
    assert read_run(SHARED / "other/a100-8gpu.txt").ranks == 8
    with pytest.raises(InputError, match=r"3 separate runs.*no communication"):
        read_run(SHARED / "other/three-separate-runs.txt")
