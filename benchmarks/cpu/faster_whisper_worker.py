"""faster-whisper, with no retries and no earlier text as a prompt: both would slow it."""

import ctypes
import os
import sys
import time
from functools import partial
from typing import Any

from benchmarks.cpu.worker import Figures, serve

# M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. It would spend a fifth of its time in page faults.
_KEEP_FREED_MEMORY = {-1: 2**31 - 1, -4: 0, -8: 1}


def measure(model: Any, path: str, beams: int) -> Figures:
    began = time.perf_counter()
    segments, _ = model.transcribe(
        path, language="en", beam_size=beams, temperature=0, condition_on_previous_text=False
    )
    words = sum(len(segment.text.split()) for segment in segments)
    return {"seconds": time.perf_counter() - began, "words": words}


def main(path: str, kind: str, threads: str) -> None:
    for parameter, value in _KEEP_FREED_MEMORY.items():
        ctypes.CDLL(None).mallopt(parameter, value)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's would spin beside its own
    sys.modules["torch"] = None  # type: ignore[assignment]  # it would bring another OpenMP
    import ctranslate2
    import faster_whisper

    model = faster_whisper.WhisperModel(path, "cpu", compute_type=kind, cpu_threads=int(threads))
    versions = f"faster-whisper {faster_whisper.__version__}, CTranslate2 {ctranslate2.__version__}"
    serve(versions, partial(measure, model))


if __name__ == "__main__":
    main(*sys.argv[1:])
