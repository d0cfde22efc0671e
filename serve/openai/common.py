"""What OpenAI's protocols have in common, with the extras of vLLM's and llama.cpp's clients."""

from typing import Any

import msgspec
from msgspec import Struct

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.results import Completion, Logprob
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.generation import Generation
from jaxinfer.serve.protocol import Option, OutputFormat, first
from jaxinfer.serve.wire import encoded, event

DONE = b"data: [DONE]\n\n"
UNLIMITED = (-1, -2)  # llama.cpp's `max_tokens` for no limit, and for that of the context
SYSTEM_ROLES = ("system", "developer")

_SAMPLERS = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature", "e": "penalties"}
_SAMPLER_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_LONGEST_SAMPLERS = 4096


class _StructuredOutputs(Struct):
    json: Fields | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class OpenAIRequest(Struct, dict=True):
    model: str | None = None
    stream: bool = False
    cache_salt: str | None = None

    temperature: Option[float] = None
    top_k: Option[int] = None
    top_p: Option[float] = None
    min_p: Option[float] = None
    seed: int | str | None = None
    presence_penalty: Option[float] = None
    frequency_penalty: Option[float] = None
    repetition_penalty: Option[float] = None
    no_repeat_ngram_size: Option[int] = None
    logit_bias: Fields | list[Any] | None = None  # llama.cpp's clients send a list of pairs

    n: Option[int] = None
    num_beams: Option[int] = None
    num_return_sequences: Option[int] = None
    length_penalty: Option[float] = None
    early_stopping: bool | str | None = None

    max_tokens: Option[int] = None
    max_completion_tokens: Option[int] = None
    min_tokens: Option[int] = None
    stop: str | list[str] | None = None
    reasoning_stop: str | list[str] | None = None
    stop_token_ids: Option[list[int]] = None
    ignore_eos: Option[bool] = None

    response_format: OutputFormat | None = None
    json_schema: Fields | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    # vLLM's
    structured_outputs: Fields = {}
    guided_json: Fields | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    logprobs_mode: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None

    # llama.cpp's
    n_predict: int | None = None
    n_cmpl: int | None = None
    repeat_penalty: Option[float] = None
    repeat_last_n: Option[int] = None
    samplers: str | list[str] = ""
    n_indent: int = 0
    t_max_predict_ms: int = 0

    @property
    def token_limit(self) -> Option[int]:
        limit = first(self.n_predict, self.max_completion_tokens, self.max_tokens)
        return None if limit in UNLIMITED else limit

    def with_truncation(self, options: Options) -> Options:
        return options.updated(
            truncate_prompt_tokens=self.truncate_prompt_tokens, truncation_side=self.truncation_side
        )

    def with_decoding(self, options: Options) -> Options:
        """Adds those for sampling, beams, stopping and structured output."""
        on, structured, format = self._samplers(), self._structured(), self.response_format
        repetition_penalty = first(self.repeat_penalty, self.repetition_penalty)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return self.with_truncation(options).updated(
            temperature=self.temperature if "temperature" in on else 1,
            top_k=self.top_k if "top_k" in on else 0,
            top_p=self.top_p if "top_p" in on else 1,
            min_p=self.min_p if "min_p" in on else 0,
            seed=None if self.seed == -1 else self.seed,
            presence_penalty=self.presence_penalty if "penalties" in on else 0,
            frequency_penalty=self.frequency_penalty if "penalties" in on else 0,
            repetition_penalty=repetition_penalty if "penalties" in on else 1,
            repeat_last_n=self.repeat_last_n,
            logprobs_mode=self.logprobs_mode,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            logit_bias=self._biases() or None,
            n=first(self.n_cmpl, self.n),
            num_beams=self.num_beams,
            num_return_sequences=self.num_return_sequences,
            length_penalty=self.length_penalty,
            early_stopping=self.early_stopping,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            stop=stops and [stop for stop in stops if stop],
            reasoning_stop=self.reasoning_stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            min_indent=max(self.n_indent, 0),
            line_timeout=max(self.t_max_predict_ms, 0),
            json_schema=first(
                format and format.required_schema("response_format"),
                structured.json,
                {"type": "object"} if structured.json_object else None,
                self.guided_json,
                self.json_schema,
            ),
            regex=first(structured.regex, self.guided_regex, self.regex),
            choice=first(structured.choice, self.guided_choice, self.choice),
            grammar=first(structured.grammar, first(self.guided_grammar, self.grammar) or None),
        )

    def _biases(self) -> Fields | dict[int, float] | None:
        if not isinstance(self.logit_bias, list):
            return self.logit_bias
        pairs = convert(self.logit_bias, list[tuple[int, float | bool]], "logit_bias")
        return {token: -100 if bias is False else bias for token, bias in pairs}

    def _samplers(self) -> set[str]:
        """The names of those that are on. llama.cpp also takes a letter for each."""
        if not (given := self.samplers):
            return set(_SAMPLERS.values())
        listed = given if isinstance(given, str) else ";".join(given)
        if len(listed) > _LONGEST_SAMPLERS:
            raise RequestError(f"samplers has more than {_LONGEST_SAMPLERS} characters")
        if isinstance(given, str) and ";" not in given:
            return {name for letter, name in _SAMPLERS.items() if letter in given}
        return {_SAMPLER_ALIASES.get(name, name) for name in listed.replace("-", "_").split(";")}

    def _structured(self) -> _StructuredOutputs:
        for name, value in self.structured_outputs.items():
            if value and name not in _StructuredOutputs.__struct_fields__:
                raise RequestError(f"structured_outputs.{name[:100]} is not supported")
        return convert(self.structured_outputs, _StructuredOutputs, "structured_outputs")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesRequest(OpenAIRequest):
    """Of Chat Completions or Completions, whose answer is a list of choices."""

    return_token_ids: bool | None = None  # vLLM's
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    best_of: int | None = None
    n_probs: int | None = None  # llama.cpp's

    def token_ids(self, **named: list[int]) -> Fields:
        return {name: encoded(ids) for name, ids in named.items() if self.return_token_ids}

    def check_best_of(self) -> None:
        if self.best_of not in (None, self.n_cmpl or self.n or 1):
            raise RequestError("best_of is not supported")


def with_purpose(messages: list[Fields], format: OutputFormat | None) -> list[Fields]:
    """A format's `description` is for the model to read, after the first system messages."""
    if not (text := format and format.purpose):
        return messages
    others = (i for i, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES)
    at = next(others, len(messages))
    return [*messages[:at], {"role": "system", "content": text}, *messages[at:]]


def usage(generation: Generation) -> Fields:
    prompt_tokens, replies = generation.prompt_tokens, generation.completions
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


def timings(done: Completion) -> Fields:
    """With llama.cpp's names."""
    usage, times = done.usage, done.timings
    prompt, tokens = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": prompt,
        "prompt_ms": 1000 * times.prefill,
        "prompt_per_second": prompt / times.prefill if times.prefill else 0,
        "predicted_n": tokens,
        "predicted_ms": 1000 * times.decode,
        "predicted_per_second": max(tokens - 1, 0) / times.decode if times.decode else 0,
        "draft_n": times.drafted_tokens,
        "draft_n_accepted": times.accepted_tokens,
    }


def described(logprob: Logprob) -> msgspec.Raw:
    def plain(entry: Logprob) -> Fields:
        return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}

    return encoded(plain(logprob) | {"top_logprobs": list(map(plain, logprob.top))})


def failure_event(failure: Failure) -> bytes:
    return event(failure.for_openai())
