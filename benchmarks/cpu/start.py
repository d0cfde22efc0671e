"""Whole processes, with everything cached, up to the first token."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.cpu.worker import with_range

_JAX = "import jax; jax.devices(); print()"
_LLAMA_CPP = """
import sys, llama_cpp
path, threads, repacks = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1"
usual = llama_cpp.llama_cpp.llama_model_default_params
def params():
    (given := usual()).use_extra_bufts = repacks
    return given
llama_cpp.llama_cpp.llama_model_default_params = params
llm = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
print(next(llm.generate(llm.tokenize(b"Once upon a time"))), flush=True)
"""


def seconds(command: Sequence[object]) -> float:
    began, pipes = time.perf_counter(), {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        first = time.perf_counter()
        process.stdout.read()
    if process.returncode:
        sys.exit(f"{command} has failed")
    return first - began


def table(models: Mapping[str, Path], threads: int, peer: Path, rounds: int) -> Iterator[str]:
    """`peer` is a Python that has llama-cpp-python."""
    ours = sys.executable, "-m", "jaxinfer"
    commands: dict[str, Sequence[object]] = {
        "Starting JAX and nothing else": [sys.executable, "-u", "-c", _JAX],
        "`jaxinfer --help`": [*ours, "--help"],
    }
    for name, path in models.items():
        asked = "Once upon a time", "--no-chat", "--max-tokens=8", f"--threads={threads}"
        commands[name] = [*ours, "run", path, *asked]
        for repacks, mode in enumerate(["without", "with"]):
            command = [peer, "-c", _LLAMA_CPP, path, threads, repacks]
            commands[f"The same in llama.cpp, {mode} repacking, for {name}"] = command
    times = [list(map(seconds, commands.values())) for _ in range(1 + rounds)][1:]  # warm by then
    yield from ("| Process | Seconds | Over the start of JAX |", "|---" * 3 + "|")
    for n, name in enumerate(commands):
        median, ratios = statistics.median(t[n] for t in times), [t[n] / t[0] for t in times]
        yield f"| {name.partition(', for ')[0]} | {median:.2f} | {with_range(ratios)} |"
