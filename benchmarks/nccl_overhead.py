"""Times all-reduce on real NCCL: plain, observed and tuned: `python -m benchmarks.nccl_overhead`."""

import argparse
import tempfile
from statistics import median

import torch

from dynamiccl.units import size_text
from tests.nccl.gpu_jobs import launch, speeds

MODES = ("off", "observe", "tune")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    runs: dict[str, list[dict[str, float]]] = {mode: [] for mode in MODES}
    for mode in MODES * args.repeats:
        with tempfile.TemporaryDirectory() as folder:
            runs[mode].append(launch(folder, speeds, f"--mode={mode}", size=args.ranks, logged=False)[0])
    print(f"{args.ranks} ranks on {torch.cuda.device_count()} × {torch.cuda.get_device_name()}")
    for nbytes in runs["off"][0]:
        seconds = {mode: median(run[nbytes] for run in runs[mode]) for mode in MODES}
        cells = (
            f"{mode} {each * 1e6:.1f} µs ({each / seconds['off'] - 1:+.1%})" for mode, each in seconds.items()
        )
        print(f"{size_text(int(nbytes)):>8}", *cells, sep="   ")


if __name__ == "__main__":
    main()
