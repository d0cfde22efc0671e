"""The other runtimes, in each of their modes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu.llama_bench_worker import has_flag
from benchmarks.cpu.worker import Work, Worker


class Model(NamedTuple):
    name: str
    path: Callable[[], Path]  # a GGUF, or a folder for transformers
    onnx: Callable[[], Path] | None = None  # its twin in int4
    arithmetic: str = "int8"  # of its products
    suits_openvino: bool = False  # which reads only some architectures and types of GGUF


class Peer(NamedTuple):
    name: str
    mode: str
    start: Callable[[], Worker]


def peers(
    model: Model, work: Work, threads: int, python: Path, programs: Sequence[Sequence[str]]
) -> Iterator[Peer]:
    """`python` has llama-cpp-python, and `programs` are the name and path of each `llama-bench`."""
    path = model.path()
    if path.is_dir():
        for dtype in ("bfloat16", "float32"):
            start = partial(Worker, "transformers_worker", path, threads, dtype)
            yield Peer("transformers", dtype, start)
        return
    for flash, repacks in product([False, True], repeat=2):
        start = partial(Worker, "llama_cpp_worker", path, threads, flash, repacks, python=python)
        yield Peer("llama.cpp", f"flash attention {flash:d}, repacking {repacks:d}", start)
    for name, program in programs if work.requests == 1 else ():
        flags = [flag for flag in ("-fa", "-rtr") if has_flag(program, flag)]
        for values in product("01", repeat=len(flags)):
            mode = [word for pair in zip(flags, values, strict=True) for word in pair]
            start = partial(Worker, "llama_bench_worker", path, threads, program, *mode)
            yield Peer(name, " ".join(mode), start)
    if model.suits_openvino:
        yield Peer("OpenVINO GenAI", "", partial(Worker, "openvino_worker", path, threads))
    if model.onnx:
        start = partial(Worker, "onnxruntime_worker", model.onnx(), threads)
        yield Peer("onnxruntime-genai", "", start)
