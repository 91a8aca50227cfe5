"""Counts the sm_90 instructions that AdamW takes for an element, and holds each mode to its limit.

Usage: count_instructions.py FILE, which is the built `_cuda` module or anything else that holds the
kernels. It needs `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`.

A count is the longest way through the kernel that calls no slow routine, with its loop taken for
every turn, over the elements that a thread steps. An instruction whose predicate is false counts.
"""

import functools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import nvidia

LIMITS = {
    "Float32": 55,
    "Bfloat16": 55,
    "Master": 75,
    "Stochastic": 90,
    "EightBit": 125,
    "FourBit": 130,
}
MOST_REGISTERS = 64
TURNS, ELEMENTS_PER_TURN = 8, 8  # Of a large step: see cuda/fixed.cuh.


def dump(path, option):
    folders = [folder for root in nvidia.__path__ for folder in Path(root).glob("cu*/bin")]
    return subprocess.run(
        ["cuobjdump", option, "-arch", "sm_90", path],
        env=os.environ | {"PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]])},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def instructions_of(listing):
    """Each one's predicate, operation, and the index of the instruction that it jumps to."""
    pattern = r"/\*[0-9a-f]{4,}\*/\s+(@\S+)?\s*([\w.]+)([^;]*);"
    return [
        (predicate or "," in rest, name, int(rest.split()[-1], 16) // 16 if "BRA" in name else None)
        for predicate, name, rest in re.findall(pattern, listing)
    ]


def count(code, single_words):
    loops = [(to, at) for at, (_, _, to) in enumerate(code) if to is not None and to < at]
    first, last = next(
        (to, at) for to, at in loops if any(name.startswith("STG") for _, name, _ in code[to:at])
    )

    @functools.cache
    def longest(at, end):
        conditional, name, to = code[at]
        if at == end:
            return 1
        if at > end or name.startswith("CALL") or (name == "EXIT" and not conditional):
            return -math.inf
        ways = [to] if to is not None and to > at else []
        ways += [at + 1] if to is None or conditional or to < at else []
        return 1 + max(longest(way, end) for way in ways)

    names = [name for _, name, _ in code[first:last]]
    assert not any("LDG" in name for name in names[names.index("MUFU.RSQ") :]), "A load comes late"
    assert names.count("STG.E") <= single_words, "A store of a whole run was split"
    return (longest(0, first) + TURNS * longest(first, last)) / (TURNS * ELEMENTS_PER_TURN)


def main():
    sys.setrecursionlimit(20_000)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", dump(sys.argv[1], "-res-usage")))
    problems = set(LIMITS)
    for listing in dump(sys.argv[1], "-sass").split("Function : ")[1:]:
        name = listing.split()[0]
        if found := re.search(rf"fixed_kernel.*Adam.*?\d({'|'.join(LIMITS)})ELi", name):
            # The two scales are single words, and so is a lane's run of each 4-bit slot.
            each = count(instructions_of(listing), 4 if found[1] == "FourBit" else 2)
            print(f"{found[1]:<12}{each:6.1f} instructions, {registers[name]} registers")
            if each <= LIMITS[found[1]] and int(registers[name]) <= MOST_REGISTERS:
                problems.remove(found[1])
    if problems:
        sys.exit(f"Missing, or over its limit: {', '.join(problems)}")


if __name__ == "__main__":
    main()
