"""The same shape in transformers, in bfloat16 with a static cache, decoding under torch.compile."""

import time
from typing import Any

import torch
import transformers

from benchmarks.gpu.sizes import Sizes


@torch.inference_mode()
def measure(sizes: Sizes) -> dict[str, Any]:
    library: Any = transformers
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = library.AutoConfig.for_model(**sizes.config)
    with torch.device(device):
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # With a static cache, `generate` compiles the decode step, and captures it in a CUDA graph.
    options = {"cache_implementation": "static", "do_sample": False, "pad_token_id": 0}

    def seconds(prompt: int, tokens: int, **options: Any) -> float:
        ids = torch.randint(config.vocab_size, (1, prompt), device=device)
        began = time.perf_counter()
        model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **options).cpu()
        return time.perf_counter() - began

    decode = min(seconds(1, sizes.decoded, **options) for _ in range(4))
    prefill = min(seconds(sizes.prompt, 1, pad_token_id=0) for _ in range(3))
    return {
        "kernels": "static cache and torch.compile",
        "decode_tokens_per_s": sizes.decoded / decode,
        "prefill_tokens_per_s": sizes.prompt / prefill,
    }
