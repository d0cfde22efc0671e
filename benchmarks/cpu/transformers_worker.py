"""transformers on torch, decoding greedily."""

import sys
import time
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.cpu.worker import Figures, Work, answer


def measure(model: Any, work: Work) -> Figures:
    ids, cache = torch.randint(model.config.vocab_size, (work.requests, work.prompt)), None
    times = [time.perf_counter()]
    with torch.inference_mode():
        for _ in range(1 + work.tokens):
            out = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.past_key_values
            times.append(time.perf_counter())
    return {
        "prefill": work.requests * work.prompt / (times[1] - times[0]),
        "decode": work.requests * work.tokens / (times[-1] - times[1]),
    }


def main(path: str, threads: str, dtype: str) -> None:
    torch.set_num_threads(int(threads))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, dtype))
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    answer(versions, partial(measure, model))


if __name__ == "__main__":
    main(*sys.argv[1:])
