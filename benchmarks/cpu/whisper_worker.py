"""jaxinfer's Whisper, from a file to timed segments. Nothing is reused from an earlier round."""

import sys
import time
from functools import partial

from benchmarks.cpu.worker import Figures, serve
from jaxinfer import LLM
from jaxinfer.bench.measure import without_shortcuts
from jaxinfer.cli.arguments import read_settings
from jaxinfer.loader.models import load_model
from jaxinfer.platform import machine

_SETTINGS = {"float32": "engine.precision=exact", "int8": "model.quantize=int8"}


def measure(llm: LLM, path: str, beams: int) -> Figures:
    began = time.perf_counter()
    text = llm.transcribe(path, language="en", timestamps="segment", num_beams=beams).text
    return {
        "seconds": time.perf_counter() - began,
        "words": len(text.split()),
        "peak memory": machine.peak_memory(),
    }


def main(path: str, kind: str, threads: str) -> None:
    settings = without_shortcuts(
        read_settings(path, [f"engine.threads={threads}", _SETTINGS[kind]])
    )
    llm = LLM(load_model(settings, compile_all=True))
    serve(f"jaxinfer {llm}", partial(measure, llm))


if __name__ == "__main__":
    main(*sys.argv[1:])
