"""The fields of a request that would change the answer, and that nothing here acts on.

Each comes with a test for its neutral values, and any other value is refused by name. A dotted
name leads through objects and lists.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxinfer.errors import RequestError

Neutral = Callable[[Any], bool]
Unsupported = Mapping[str, Neutral]


def only(*values: Any) -> Neutral:
    return lambda value: value in values


def _but(*values: Any) -> Neutral:
    return lambda value: value not in values


def _up_to(most: float) -> Neutral:
    return lambda value: isinstance(value, int | float) and value <= most


_LLAMA_CPP = {
    **dict.fromkeys(["mirostat", "dry_multiplier"], only(0)),
    **dict.fromkeys(["xtc_probability", "dynatemp_range", "top_n_sigma"], _up_to(0)),
    **dict.fromkeys(["grammar_lazy", "post_sampling_probs"], only(False)),
    "adaptive_target": _up_to(-1e-9),
    "lora.scale": only(0),
    "min_keep": _up_to(1),
    "reasoning_budget_message": only(""),
    "typical_p": only(1),
}
_VLLM = {
    "chat_template": only(),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "documents"], only([])),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], only(False)),
    "skip_special_tokens": only(True),
}
_OPENAI = {
    **_LLAMA_CPP,
    **_VLLM,
    **dict.fromkeys(["audio", "web_search_options"], only()),
    "function_call": only("auto", "none"),
    "functions": only([]),
    "modalities": only(["text"]),
    "moderation.policy.input.mode": _but("block"),
    "moderation.policy.output.mode": _but("block"),
}

CHAT = _OPENAI | {"echo": only(False), "prompt_logprobs": only(), "messages.audio": only()}
COMPLETIONS = _OPENAI | {
    "add_special_tokens": only(True),
    # llama.cpp's. For a chat, it takes these from the template instead.
    **dict.fromkeys(["generation_prompt", "reasoning_budget_start_tag"], only("")),
    "preserved_tokens": only([]),
}
RESPONSES = _OPENAI | {
    **dict.fromkeys(["conversation", "prompt"], only()),
    **dict.fromkeys(["n", "n_cmpl"], only(1)),
    "background": only(False),
}
MESSAGES = {
    **dict.fromkeys(["container", "compaction", "thread.previous_message_id"], only()),
    "mcp_servers": only([]),
    "messages.content.transformations.oversized_image": _but("error"),
    "messages.content.content.transformations.oversized_image": _but("error"),
}
_POOLING = {
    **dict.fromkeys(["messages", "instruction"], only()),
    **dict.fromkeys(["add_special_tokens", "use_activation"], only(True)),
    **dict.fromkeys(["truncation_side", "truncation_direction"], only("right", "Right")),
}
EMBEDDINGS = _POOLING | {
    **dict.fromkeys(["normalize", "normalized", "embd_normalize", "task", "input_type"], only()),
    **dict.fromkeys(["embedding_type", "output_dtype"], only("float")),
    **dict.fromkeys(["late_chunking", "return_multivector"], only(False)),
    "embed_dtype": only("float32"),
    "endianness": only("native", "little"),
    "output_dimension": only(),
}
RERANK = _POOLING | {
    **dict.fromkeys(["raw_scores", "return_embeddings"], only(False)),
    "rank_fields": only([], ["text"]),
    "max_chunks_per_doc": only(1),
    "top_k": only(),
}
CLASSIFY = _POOLING | {"labels": only()}
AUDIO = dict.fromkeys(["include", "keywords", "languages", "vad", "top_p", "max_tokens"], only())
AUDIO |= dict.fromkeys(["known_speaker_names", "known_speaker_references"], only())


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Unsupported) -> None:
    for name, is_neutral in unsupported.items():
        path = name.split(".")
        if path[0] in fields and not all(map(is_neutral, _values(fields, path))):
            raise RequestError(f"{name} is not supported")


def _values(given: Any, path: list[str]) -> Iterator[Any]:
    if not path:
        yield given
    elif isinstance(given, list):
        for item in given:
            yield from _values(item, path)
    elif isinstance(given, dict) and given.get(path[0]) is not None:
        yield from _values(given[path[0]], path[1:])
