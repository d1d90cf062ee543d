"""Times the installed plugin's per-collective call from C, and Python's bracket around a collective."""

import subprocess
import tempfile
import timeit
from pathlib import Path

from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.plugin import Plugin, plugin_path


def main() -> None:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        program, rules = Path(folder, "nccl_call"), Path(folder, "rules.csv")
        rules.write_text("".join(f"allreduce,{2**i},{2 ** (i + 1) - 1},ring,ll,4,1,4\n" for i in range(28)))
        include = source.resolve().parents[1] / "integrations/nccl"
        subprocess.run(["cc", "-O2", f"-I{include}", source, "-ldl", "-o", program], check=True)
        subprocess.run([program, plugin_path(), rules], check=True)

    plugin, arm = Plugin(), Arm("tree", "simple", 8)
    rounds = timeit.repeat(lambda: (plugin.decide(arm, 1, "all_reduce", 8), plugin.finish()), number=20_000)
    print(f"{'Python: decide and finish, no offer':36} {sorted(rounds)[2] / 20_000 * 1e9:7.1f} ns")


if __name__ == "__main__":
    main()
