"""Which kernels a GPU ran, and for how long."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Launch(NamedTuple):
    start: float  # microseconds
    duration: float
    name: str


def record(work: Callable[[], Any]) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return sorted(
        Launch(event.start_ns / 1e3, event.duration_ns / 1e3, event.name)
        for plane in trace.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )


def summary(launches: list[Launch], steps: int, most: int = 12) -> str:
    """Kernels may overlap, so each counts from the end of those before it."""
    times, end = defaultdict[str, list[float]](list), 0.0
    for start, duration, name in launches:
        kind = re.sub(r"(_+\d+)+$", "", name)[:48]
        times[kind].append(max(0, start + duration - max(start, end)))
        end = max(end, start + duration)
    busy = sum(map(sum, times.values()))
    lines = [f"    {busy / steps:8.0f} us in {len(launches) / steps:.0f} launches a step"]
    for kind, each in sorted(times.items(), key=lambda pair: -sum(pair[1]))[:most]:
        lines.append(f"    {sum(each) / steps:8.0f} us in {len(each) / steps:4.0f} of {kind}")
    return "\n".join(lines)
