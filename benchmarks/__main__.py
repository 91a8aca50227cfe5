"""Times the contenders in turn, and prints medians and ratios."""

import argparse

from benchmarks import dense
from jaxopt_kernels.__main__ import main as describe_machine

SUITES = {"dense": dense.optimizers, "compile": dense.compilation, "train": dense.train_steps}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=31, help="timed runs of each contender")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite named {unknown.pop()!r}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    describe_machine()
    print("\nOur median, then each other's median and its ratio to ours.")
    for suite in args.suites or SUITES:
        for result in SUITES[suite](args.rounds):
            print(result, flush=True)


if __name__ == "__main__":
    main()
