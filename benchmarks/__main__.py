"""Times the contenders in turn, prints medians and ratios, and writes them as JSON and a chart."""

import argparse
import collections
import contextlib
import os
from pathlib import Path

import jax

from benchmarks import (
    dense,
    earlier,
    fused,
    gpu,
    habits,
    many_tables,
    muon,
    offload,
    precision,
    reinforcement,
    report,
    sparse,
)
from benchmarks.timing import Result
from jaxopt_kernels.__main__ import main as describe_machine

CPU_SUITES = {
    "dense": dense.optimizers,
    "large": dense.ten_times_larger,
    "wrappers": dense.wrappers,
    "habits": habits.steps,
    "fuse": fused.headline,
    "fuse-others": fused.others,
    "fuse-compile": fused.compilation,
    "muon": muon.on_a_cpu,
    "compile": dense.compilation,
    "train": dense.train_steps,
    "ppo": reinforcement.ppo,
    "precision": precision.modes,
    "sparse": sparse.tables,
    "tables": many_tables.steps,
    "offload": offload.to_disk,
}
GPU_SUITES = {
    "gpu": gpu.optimizers,
    "precision": gpu.precision_modes,
    "sparse": gpu.tables,
    "tables": many_tables.steps,
    "muon": muon.on_a_gpu,
    "small": gpu.small_leaves,
    "train": gpu.train_steps,
    "offload": offload.from_a_gpu,
}
SUITES = CPU_SUITES | GPU_SUITES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all that suit the machine)"
    )
    parser.add_argument("--rounds", type=int, default=31, help="timed runs of each contender")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        help="the folder for results.json and chart.png (default: %(default)s)",
    )
    parser.add_argument(
        "--beside", metavar="COMMIT", help="also time ours as it was at this commit, in each case"
    )
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)  # See earlier.py.
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite named {unknown.pop()!r}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    suitable = GPU_SUITES if jax.default_backend() == "gpu" or gpu.REHEARSAL else CPU_SUITES
    if unsuited := set(args.suites) - set(suitable):
        parser.error(f"the suite {unsuited.pop()!r} does not run on a {jax.default_backend()}")

    if args.serve is not None:
        with earlier.serving(args.serve):
            collections.deque(suitable[args.suites[0]](args.rounds), maxlen=0)
        return

    args.output.mkdir(parents=True, exist_ok=True)
    package = args.beside and earlier.installed(args.beside, args.output)
    describe_machine()
    print("\nOur median, then each other's median and its ratio to ours.")
    results: dict[str, list[Result]] = {}
    for suite in args.suites or suitable:
        with earlier.beside(package, suite, args.rounds) if package else contextlib.nullcontext():
            for result in suitable[suite](args.rounds):
                print(result, flush=True)
                results.setdefault(suite, []).append(result)
                report.write_json(args.output / "results.json", results, args.rounds)
    report.draw_chart(args.output / "chart.png", results)


if __name__ == "__main__":
    main()
