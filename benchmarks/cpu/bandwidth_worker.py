"""A bare loop that reads memory, which no decoder can beat."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cpu.worker import answer


def main(threads: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("read_bandwidth.cc"), Path(scratch, "read")
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        command = [str(program), threads]
        answer("a read loop", lambda _: {"bytes a second": float(subprocess.check_output(command))})


if __name__ == "__main__":
    main(*sys.argv[1:])
