"""The generation defaults that a GGUF recommends."""

import re
from typing import Any

import msgspec

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.converters.gguf.header import Header
from jaxinfer.errors import ModelError


def read_generation(header: Header, ends: list[int]) -> GenerationDefaults:
    size = len(header.get("tokenizer.ggml.tokens", list, []))
    suppressed = header.get("tokenizer.ggml.suppress_tokens", list[int], [])
    tokens = {"eos_token_ids": ends, "banned_token_ids": [t for t in suppressed if 0 <= t < size]}
    try:
        return msgspec.convert(_sampling(header) | tokens, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"{header.path} has sampling settings that are not valid: {error}"
        ) from None


def _sampling(header: Header) -> dict[str, Any]:
    samplers = re.sub("[-_]", "", header.get("general.sampling.sequence", str, "").lower())

    def get(key: str, kind: Any, *names: str) -> Any:
        """A sampler that the file's sequence leaves out, under all of its names, does not run."""
        runs = not samplers or {key.replace("_", ""), *names} & set(samplers.split(";"))
        return header.get(f"general.sampling.{key}", kind, None) if runs else None

    top_k, top_p, min_p = get("top_k", int), get("top_p", float, "nucleus"), get("min_p", float)
    temperature = get("temp", float, "temperature")
    if temperature is None and ((top_k or 0) > 0 or top_p not in (None, 1) or min_p):
        temperature = 1.0  # a filter can only mean sampling
    lacking = {
        "mirostat": header.get("general.sampling.mirostat", int, 0),
        "xtc_probability": (get("xtc_threshold", float, "xtc") or 0) <= 0.5
        and get("xtc_probability", float, "xtc"),
    }
    return {
        "unsupported": [f"general.sampling.{key}" for key, is_on in lacking.items() if is_on],
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": get("penalty_repeat", float, "penalties"),
        "repeat_last_n": get("penalty_last_n", int, "penalties"),
    }
