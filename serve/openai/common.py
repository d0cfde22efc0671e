"""What OpenAI's protocols have in common, with the extras of vLLM's and llama.cpp's clients."""

from collections.abc import Sequence
from typing import Any

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer.results import Completion, Logprob
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.wire import encoded, event

DONE = b"data: [DONE]\n\n"

_SAME_NAMES = """
    max_tokens min_tokens temperature top_k top_p min_p seed presence_penalty frequency_penalty
    repetition_penalty no_repeat_ngram_size logit_bias n num_beams length_penalty early_stopping
    stop reasoning_stop stop_token_ids ignore_eos
    num_return_sequences json_schema regex choice grammar cache_salt repeat_last_n
"""
_OPTIONS = {name: name for name in _SAME_NAMES.split()} | {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}

UNLIMITED = (-1, -2)  # llama.cpp's words for no limit, and for that of the context
_UNSET: dict[str, Any] = {
    "max_tokens": UNLIMITED,
    "seed": [-1],
    "grammar": [""],
    "logit_bias": [[]],
}

_SYSTEM = ("system", "developer")
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_LONGEST_SAMPLERS = 4096
_SAMPLERS = {  # llama.cpp's: the letter for each, and the options that turn it off
    "top_k": ("k", {"top_k": 0}),
    "top_p": ("p", {"top_p": 1}),
    "min_p": ("m", {"min_p": 0}),
    "temperature": ("t", {"temperature": 1}),
    "penalties": ("e", {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}),
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Streaming(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)


def read_options(fields: Fields) -> Fields:
    """Those for sampling, stopping and constraints. Unknown fields are ignored."""
    options = {option: fields[name] for name, option in _OPTIONS.items() if name in fields}
    for name, nones in _UNSET.items():
        if options.get(name) in nones:
            del options[name]
    options |= _samplers_off(fields.get("samplers"))
    if isinstance(stops := options.get("stop"), str | list):
        options["stop"] = [
            stop for stop in (stops if isinstance(stops, list) else [stops]) if stop != ""
        ]
    for name, value in convert(
        fields.get("structured_outputs", {}), Fields, "structured_outputs"
    ).items():
        if name in _STRUCTURED and value is not None:
            options[_STRUCTURED[name]] = value
        elif name == "json_object" and value:
            options["json_schema"] = {"type": "object"}
        elif value:
            raise RequestError(f"structured_outputs.{name[:100]} is not supported")
    return options | format_options(fields.get("response_format"), "response_format")


def _samplers_off(given: Any) -> Fields:
    """Those that llama.cpp's `samplers` leaves out."""
    if not given:
        return {}
    is_letters = isinstance(given, str) and ";" not in given
    listed = given if isinstance(given, str) else ";".join(convert(given, list[str], "samplers"))
    if len(listed) > _LONGEST_SAMPLERS:
        raise RequestError(f"samplers has more than {_LONGEST_SAMPLERS} characters")
    names = [_ALIASES.get(name, name) for name in listed.replace("-", "_").split(";")]
    return {
        option: value
        for name, (letter, off) in _SAMPLERS.items()
        if (letter not in listed if is_letters else name not in names)
        for option, value in off.items()
    }


def with_purpose(messages: list[Fields], format: Any) -> list[Fields]:
    """A format's `description` is for the model to read, after the first system messages."""
    match format:
        case {"json_schema": {"description": str(text)}} | {"description": str(text)} if text:
            others = (i for i, m in enumerate(messages) if m.get("role") not in _SYSTEM)
            at = next(others, len(messages))
            return [*messages[:at], {"role": "system", "content": text}, *messages[at:]]
    return messages


def format_options(format: Any, where: str) -> Fields:
    match format:
        case None | {"type": "text"}:
            return {}
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return {"json_schema": schema}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
    raise RequestError(f"{where} must be text, json_object, or json_schema with a schema")


def usage(prompt_tokens: int, replies: Sequence[Completion]) -> Fields:
    generated = sum(reply.usage.completion_tokens for reply in replies)
    cached = sum(reply.usage.cached_tokens for reply in replies if reply.index == 0)
    reasoning = sum(reply.usage.reasoning_tokens for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def described(logprob: Logprob) -> msgspec.Raw:
    def plain(entry: Logprob) -> Fields:
        return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}

    return encoded(plain(logprob) | {"top_logprobs": list(map(plain, logprob.top))})


def failure_event(failure: Failure) -> bytes:
    return event(failure.for_openai())
