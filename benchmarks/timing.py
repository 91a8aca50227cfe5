"""Times contenders in turn, so that a drift in the machine's speed reaches all alike."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from benchmarks.device_time import busy_seconds

OURS = "jaxopt_kernels"

Contender = Callable[[], object]  # Does the work once, and returns when it is finished.


class Elapsed(float):
    """What a contender returns if only these seconds of its run should count."""

    steps = 1  # If it is the mean of several.


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    milliseconds: dict[str, float]  # Each contender's median.
    remark: str = ""
    # On a GPU: the time in which the device is busy, without dispatch or waiting for the host.
    device_milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        if self.device_milliseconds:
            on_device = Result("  on the device", self.device_milliseconds)
            return f"{dataclasses.replace(self, device_milliseconds={})}\n{on_device}"
        ours = self.milliseconds[OURS]
        others = [
            f"{name} {median:.4g} ms ({median / ours:.2f}x)"
            for name, median in self.milliseconds.items()
            if name != OURS
        ]
        return f"{self.case:<40}{ours:8.4g} ms | " + " | ".join(
            filter(None, [*others, self.remark])
        )


def seconds(contender: Contender) -> float:
    start = time.perf_counter()
    result = contender()
    return result if isinstance(result, Elapsed) else time.perf_counter() - start


def in_turn(case: str, contenders: Mapping[str, Contender], rounds: int, warmups: int) -> Result:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmups + rounds):
        for name, contender in contenders.items():
            times[name].append(1e3 * seconds(contender))
    medians = {name: statistics.median(runs[warmups:]) for name, runs in times.items()}
    busy = {}
    if jax.default_backend() == "gpu":
        busy = {name: _device_milliseconds(contender) for name, contender in contenders.items()}
    # Without CUPTI, the profiler sees nothing.
    return Result(case, medians, device_milliseconds=busy if all(busy.values()) else {})


_ways_to_race: list[Callable[..., Result]] = [in_turn]


def race(case: str, contenders: Mapping[str, Contender], rounds: int, warmups: int = 3) -> Result:
    return _ways_to_race[-1](case, contenders, rounds, warmups)


@contextlib.contextmanager
def racing_with(way: Callable[..., Result]) -> Iterator[None]:
    """For a while, `race` calls this in the place of `in_turn`."""
    _ways_to_race.append(way)
    try:
        yield
    finally:
        _ways_to_race.pop()


def _device_milliseconds(contender: Contender) -> float:
    results = []
    busy = busy_seconds(lambda: results.append(contender()))
    return 1e3 * busy / getattr(results[0], "steps", 1)


def back_to_back(start: Callable[[], Any], wait: Callable[[Any], Any]) -> Contender:
    """On a GPU, the mean of several steps. As in training, each is dispatched while the last runs."""
    steps = 8 if jax.default_backend() == "gpu" else 1

    def run() -> Elapsed:
        began = time.perf_counter()
        for _ in range(steps):
            result = start()
        wait(result)
        mean = Elapsed((time.perf_counter() - began) / steps)
        mean.steps = steps
        return mean

    return run


def looping(step: Callable[..., Any], carry: Any, *constants: Any) -> Contender:
    """Runs `carry = step(carry, *constants)`."""

    def start() -> Any:
        nonlocal carry
        carry = step(carry, *constants)
        return carry

    return back_to_back(start, jax.block_until_ready)
