"""Checks the compiled CUDA kernels: none spills, and their accesses are 128 bits wide.

Usage: check_cuda.py BUILD_FOLDER LOG. They are the folder and the output of a build that had
CUDAFLAGS="--keep -Xptxas=-v", which leaves the PTX in the one and ptxas's report in the other.
"""

import re
import sys
from pathlib import Path

# For each kernel: the fewest 128-bit loads and stores that its main path must have.
WIDE_ACCESSES = {
    "dense_kernel": (2, 2),
    "precise_kernel": (2, 2),
    "sum_squares_kernel": (4, 0),
    "sum_parts_kernel": (4, 0),
}


def check_report(report):
    pattern = (
        r"entry function '(\S+)' for '(\w+)'.*?(\d+) bytes stack.*?(\d+) bytes spill.*?Used (\d+)"
    )
    kernels = re.findall(pattern, report, re.DOTALL)
    assert kernels, report
    for name, architecture, stack, spilled, _ in kernels:
        assert stack == spilled == "0", f"{name} uses local memory on {architecture}"
    architectures = " ".join(sorted({kernel[1] for kernel in kernels}))
    return f"at most {max(int(kernel[4]) for kernel in kernels)} registers on {architectures}"


def check_ptx(ptx):
    checked = set()
    for body in ptx.split(".entry ")[1:]:
        name = body.partition("(")[0]
        for kernel, wanted in WIDE_ACCESSES.items():
            if kernel in name:
                found = [
                    len(re.findall(rf"\b{op}(?:\.global)?(?:\.nc)?\.v4\.[fub]32", body))
                    for op in ("ld", "st")
                ]
                assert all(f >= w for f, w in zip(found, wanted, strict=True)), (name, found)
                checked.add(kernel)
    return checked


def main():
    folder, log = map(Path, sys.argv[1:])
    print(f"No spills, and {check_report(log.read_text())}")
    checked = {kernel for path in folder.glob("*.ptx") for kernel in check_ptx(path.read_text())}
    assert checked == set(WIDE_ACCESSES), checked


if __name__ == "__main__":
    main()
