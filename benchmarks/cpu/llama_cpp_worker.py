"""llama.cpp, in an environment with llama-cpp-python. Like llama-bench, it samples nothing."""

import platform
import random
import sys
import time
from functools import partial
from typing import Any

import llama_cpp as llama

from benchmarks.cpu.worker import Figures, Work, answer


def measure(model: Any, threads: int, flash_attention: bool, work: Work) -> Figures:
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows = range(work.requests)
    params = llama.llama_context_default_params()
    params.n_seq_max, params.n_ctx = len(rows), len(rows) * (work.prompt + work.tokens + 8)
    params.n_batch = max(work.prompt, len(rows))
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, params)
    batch = llama.llama_batch_init(params.n_batch, 0, 1)

    def run(slots: list[tuple[int, int]]) -> float:
        """Decodes a random token at each (sequence, position), with logits for each last one."""
        last = max(position for _, position in slots)
        batch.n_tokens = len(slots)
        for i, (row, position) in enumerate(slots):
            batch.token[i], batch.pos[i] = random.randrange(vocabulary), position
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, row, position == last
        began = time.perf_counter()
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        llama.llama_synchronize(context)
        return time.perf_counter() - began

    run([(0, at) for at in range(min(work.prompt, 32))])  # a new context's first call is slow
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    prefill = sum(run([(row, at) for at in range(work.prompt)]) for row in rows)
    decode = sum(run([(row, work.prompt + at) for row in rows]) for at in range(work.tokens))
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return {
        "prefill": len(rows) * work.prompt / prefill,
        "decode": len(rows) * work.tokens / decode,
    }


def main(path: str, threads: str, flash_attention: str, repacks: str) -> None:
    llama.llama_backend_init()
    build = llama.llama_print_system_info().decode().strip()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in build:
        sys.exit(f"This llama.cpp was not built for the machine: {build}")
    params = llama.llama_model_default_params()
    params.use_extra_bufts = repacks == "True"
    model = llama.llama_model_load_from_file(path.encode(), params)
    answer(
        f"llama-cpp-python {llama.__version__}, {build}",
        partial(measure, model, int(threads), flash_attention == "True"),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
