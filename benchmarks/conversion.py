"""The time, peak memory and size of `jaxinfer convert`.

python -m benchmarks.conversion MODEL [RUNS]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxinfer.config.values import format_bytes
from jaxinfer.converters.contents import read_contents
from jaxinfer.converters.conversion import locate
from jaxinfer.platform.storage import folder_size

# In a process of its own, with the memory that imports alone take, and then the peak.
_CONVERT = """
import json, sys
import orbax.checkpoint
from jaxinfer.cli.app import app
from jaxinfer.platform.machine import peak_memory
idle = peak_memory()
app(["convert", *sys.argv[1:]], standalone_mode=False)
print(json.dumps([idle, peak_memory()]))
"""


def convert_once(source: Path) -> tuple[float, int, int, int]:
    """Seconds from the start of the process, idle and peak memory, and the checkpoint's size."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in memory
        out, began = Path(scratch) / "out", time.perf_counter()
        command = [sys.executable, "-c", _CONVERT, str(source), str(out)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        seconds = time.perf_counter() - began
        idle, peak = json.loads(printed.splitlines()[-1])
        return seconds, idle, peak, folder_size(out)


def main(model: str, runs: str = "3") -> None:
    source = locate(model)
    sizes = [tensor.bytes for tensor in read_contents(source, None).tensors]
    times, idles, peaks, outputs = zip(
        *(convert_once(source) for _ in range(int(runs))), strict=True
    )
    for label, figure in [
        ("source tensors", f"{format_bytes(sum(sizes))}, the largest {format_bytes(max(sizes))}"),
        ("time", f"{statistics.median(times):.1f} s (from {min(times):.1f} to {max(times):.1f})"),
        (
            "peak memory",
            f"{format_bytes(max(peaks))}, of which {format_bytes(max(idles))} is imports",
        ),
        (
            "checkpoint",
            f"{format_bytes(max(outputs))}, {max(outputs) / sum(sizes):.3f} of the source",
        ),
    ]:
        print(f"{label:<16}{figure}")


if __name__ == "__main__":
    main(*sys.argv[1:])
