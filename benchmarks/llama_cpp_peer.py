"""`jaxinfer bench --json`'s workload on llama.cpp. Runs in an environment with llama-cpp-python.

It calls `llama_decode` directly and samples nothing, as llama-bench does.
"""

import json
import platform
import random
import sys
import time
from typing import Any

import llama_cpp as llama


def measure(path: str, work: dict[str, Any]) -> dict[str, Any]:
    llama.llama_backend_init()
    build = llama.llama_print_system_info().decode()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in build:
        sys.exit(f"This llama.cpp was not built for the machine: {build}")
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    prompt, tokens, depth, rows = (
        work[k] for k in ("prompt_tokens", "tokens", "depth", "requests")
    )

    params = llama.llama_context_default_params()
    params.n_seq_max, params.n_ctx = rows, rows * (max(prompt, depth + tokens) + 8)
    params.n_batch = max(prompt, depth, rows)
    params.n_threads = params.n_threads_batch = work["threads"]
    params.flash_attn_type = int(work["flash_attention"])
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

    def prefill(length: int, sequences: int) -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return sum(run([(row, at) for at in range(length)]) for row in range(sequences))

    prefill(min(prompt, 64), 1)  # brings the weights into memory
    prefill_time = prefill(prompt, 1)
    prefill(depth, rows)
    decode_time = sum(run([(row, depth + at) for row in range(rows)]) for at in range(tokens))
    return {
        "build": f"llama-cpp-python {llama.__version__}, {build.strip()}",
        "prefill_tokens_per_s": prompt / prefill_time,
        "decode_tokens_per_s": rows * tokens / decode_time,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], json.loads(sys.argv[2]))))
