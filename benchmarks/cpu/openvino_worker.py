"""OpenVINO GenAI, which reads the GGUF itself, decoding greedily."""

import sys
from functools import partial
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.cpu.worker import Figures, Work, answer


def measure(pipeline: Any, work: Work) -> Figures:
    ids = np.random.default_rng().integers(100, 40_000, (work.requests, work.prompt))
    given = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    config = genai.GenerationConfig(max_new_tokens=work.tokens + 1, ignore_eos=True)
    metrics = pipeline.generate(given, config).perf_metrics
    first = metrics.get_ttft().mean / 1e3
    rest = metrics.get_generate_duration().mean / 1e3 - first
    return {"prefill": ids.size / first, "decode": work.requests * work.tokens / rest}


def main(path: str, threads: str) -> None:
    pipeline = genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=int(threads))
    answer(f"OpenVINO GenAI {genai.__version__}", partial(measure, pipeline))


if __name__ == "__main__":
    main(*sys.argv[1:])
