"""How long a GPU is busy with some work, by the profiler. It sees PyTorch's kernels too."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import jax


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def busy_seconds(
    work: Callable[[], object], plane: str = "/device:GPU", line: str = "Stream"
) -> float:
    """`work` must wait for its results. The others are how the profile's names start."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    lines = (track for p in profile.planes if p.name.startswith(plane) for track in p.lines)
    events = (event for track in lines if track.name.startswith(line) for event in track.events)
    return covered((event.start_ns, event.start_ns + event.duration_ns) for event in events) / 1e9
