"""Times the package as it was at an earlier commit, in turn with the other contenders.

Two versions cannot share a process, since their kernels have the same names. So a second process
imports the earlier package, runs the present suite in step with this one, and times our contender of
each case whenever it is asked to.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from benchmarks import peers, timing
from benchmarks.timing import OURS, Contender, Elapsed, Result

_CHECKOUT = Path(__file__).parents[1]


def installed(commit: str, folder: Path) -> Path:
    """Builds the commit into a folder of its own in this one, unless an earlier run did."""
    git = ["git", "-C", _CHECKOUT]
    name = subprocess.check_output(
        [*git, "rev-parse", "--verify", "--short", "--end-of-options", f"{commit}^{{commit}}"],
        text=True,
    ).strip()
    package = (folder / name).resolve()
    if not package.exists():
        print(f"Building {name}, which takes a few minutes.", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "source.tar.gz")
            subprocess.run([*git, "archive", "--prefix=source/", "-o", archive, name], check=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", package, archive], check=True)
    return package


@contextlib.contextmanager
def beside(package: Path, suite: str, rounds: int) -> Iterator[None]:
    """Every race of the suite gets one more contender, named for the package's commit."""
    here, there = Pipe()
    arguments = [suite, f"--rounds={rounds}", f"--serve={there.fileno()}"]
    path = os.pathsep.join(map(str, (package, _CHECKOUT)))
    # -P keeps the working directory, which holds the present package, from coming first on the path.
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", "benchmarks", *arguments],
        env=os.environ | {"PYTHONPATH": path},
        pass_fds=[there.fileno()],
    )
    there.close()

    def run_once() -> Elapsed:
        here.send(True)
        return Elapsed(here.recv())

    def race(case: str, contenders: Mapping[str, Contender], *counts: int) -> Result:
        try:
            is_ready = here.recv() == case
        except EOFError:  # It has printed why, such as a function that the commit lacks.
            is_ready = False
        if not is_ready:
            return timing.in_turn(case, contenders, *counts)
        result = timing.in_turn(case, {**contenders, package.name: run_once}, *counts)
        here.send(False)
        return result

    try:
        with timing.racing_with(race):
            yield
    finally:
        server.kill()
        server.wait()
        here.close()


@contextlib.contextmanager
def serving(descriptor: int) -> Iterator[None]:
    """In the second process: every race runs our contender as often as the first process asks."""
    asker = Connection(descriptor)
    package = Path(sys.modules[OURS].__path__[0])
    if package.is_relative_to(sys.prefix) or package.parent == _CHECKOUT:
        raise SystemExit(f"An editable install hides the earlier commit: this is {package}")
    peers.is_wanted = False

    def race(case: str, contenders: Mapping[str, Contender], *_: int) -> Result:
        asker.send(case)
        while asker.recv():
            asker.send(float(timing.seconds(contenders[OURS])))
        return Result(case, {})

    with timing.racing_with(race):
        yield
