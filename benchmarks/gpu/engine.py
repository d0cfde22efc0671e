"""Tiny models generate through the whole engine, and the reference judges each of their tokens."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.sizes import TINY_MODELS
from benchmarks.gpu.subjects import planning, settings_of, values_for
from jaxinfer.api import LLM
from jaxinfer.loader.models import TextModel

_PROMPTS, _TOKENS, _TOP_K = (150, 70, 5, 33), 12, 5
_SAMPLED = {"temperature": 1.0, "top_k": _TOP_K, "top_p": 0.95, "seed": 1}
# In standard deviations of the logits. A wrong kernel gives about 1.
_LIMIT, _FP8_LIMIT = 0.1, 0.3


def try_model(name: str, folder: Path) -> dict[str, Any]:
    """Tokens need not be the reference's own, as random weights give near ties."""
    config, weights, kv_dtype = TINY_MODELS[name]
    sizes = {"max_concurrency": len(_PROMPTS), "max_context": 256, "prefill_chunk": 128}
    values = values_for(config, weights, folder, kv_dtype=kv_dtype, **sizes)
    random = np.random.default_rng(0)
    prompts = [random.integers(config["vocab_size"], size=n).tolist() for n in _PROMPTS]

    replies = {}
    with planning(tiled=False):
        processor = TextModel(settings_of(values), compile_all=True)
    with LLM(processor) as llm:
        for how, sampling in [("greedy", {"temperature": 0.0}), ("sampled", _SAMPLED)]:
            options: dict[str, Any] = {"max_tokens": _TOKENS, "logprobs": True, **sampling}
            replies[how, "alone"] = [llm.generate(prompt, **options) for prompt in prompts[:2]]
            replies[how, "batched"] = llm.generate_batch(prompts, **options)

    values["engine"] |= {"kernels": "reference", "precision": "exact", "activations": "auto"}
    kernels, errors = processor.plan.ops.describe(), {}
    with planning(lambda buckets: buckets.every()[-1:], tiled=False):
        processor = TextModel(settings_of(values), compile_all=False)
    with LLM(processor) as llm:
        for (how, way), outs in replies.items():
            each = [
                _errors(out, llm.logits(prompt + out.token_ids)[len(prompt) - 1 : -1], how)
                for prompt, out in zip(prompts, outs, strict=False)
            ]
            # Rounding sends a few tokens to other experts.
            errors[f"{how}, {way}"] = float(np.quantile(np.concatenate(each), 0.9))

    limit = _FP8_LIMIT if weights == "fp8" else _LIMIT
    if wrong := {case: error for case, error in errors.items() if not error <= limit}:
        raise AssertionError(f"{kernels} differs from the reference by more than {limit}: {wrong}")
    greedy, sampled = (replies[how, "batched"] for how in ("greedy", "sampled"))
    if any(a.token_ids == b.token_ids for a, b in zip(greedy, sampled, strict=True)):
        raise AssertionError("a sampled reply is the greedy one")
    return {"kernels": kernels, "error": max(errors.values()), "limit": limit}


def _errors(out: Any, logits: NDArray[np.float32], how: str) -> NDArray[Any]:
    """Of each token: its logprob's, or how far it is from those that may be chosen."""
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    expected = logprobs[np.arange(_TOKENS), out.token_ids]
    least = np.sort(logprobs, axis=1)[:, -1 if how == "greedy" else -_TOP_K]
    reported = np.array([its.logprob for its in out.logprobs])
    return np.maximum(abs(reported - expected), least - expected) / logits.std()
