"""onnxruntime-genai, decoding greedily."""

import json
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from benchmarks.cpu.worker import Figures, Work, answer


def measure(model: Any, work: Work) -> Figures:
    params, length = genai.GeneratorParams(model), work.prompt + work.tokens + 2
    params.set_search_options(
        max_length=length, min_length=length, batch_size=work.requests, do_sample=False
    )
    generator = genai.Generator(model, params)
    ids = np.random.default_rng(0).integers(100, 40_000, (work.requests, work.prompt), np.int32)
    began = time.perf_counter()
    generator.append_tokens(ids)
    generator.generate_next_token()
    prefilled = time.perf_counter()
    for _ in range(work.tokens):
        generator.generate_next_token()
    return {
        "prefill": ids.size / (prefilled - began),
        "decode": work.requests * work.tokens / (time.perf_counter() - prefilled),
    }


def main(path: str, threads: str) -> None:
    config = genai.Config(path)
    options = {"session_options": {"intra_op_num_threads": int(threads)}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    answer(f"onnxruntime-genai {genai.__version__}", partial(measure, genai.Model(config)))


if __name__ == "__main__":
    main(*sys.argv[1:])
