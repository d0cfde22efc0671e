"""Sampling and beam parameters from a request's options and the model's generation config."""

import secrets
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.config import Options
from jaxinfer.config.schema import MAX_BEAMS
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.sampling.metadata import BANNED, MAX_RANKED, Stage
from jaxinfer.sampling.params import BeamParams, Biases, SamplingParams

T = TypeVar("T")


def with_model_defaults(
    options: Options, model: GenerationDefaults, ends: Collection[int], *, is_guided: bool
) -> Options:
    """With the model's beams and stop strings, which yield to a request that they cannot serve."""
    if model.unsupported and options.temperature is None and options.max_tokens != 0:
        raise RequestError(
            f"the model's generation settings have {' and '.join(model.unsupported)}, which is "
            "not supported: give a temperature to decode without"
        )
    needs_one_sequence = (
        _first(options.temperature, model.temperature, default=0.0) > 0
        or _filters(options)
        or is_guided
        or options.alternatives is not None
        or options.prompt_logprobs is not None
        or options.thinking_budget is not None
        or options.thinking is False
    )
    fits = reply_count(options) <= model.num_beams <= min(MAX_BEAMS, MAX_RANKED - len(ends))
    beams = model.num_beams if fits and not needs_one_sequence else 1
    stop = options.stop or (() if is_guided else model.stop_strings)
    return structs.replace(options, num_beams=options.num_beams or beams, stop=stop)


def reply_limit(options: Options, model: GenerationDefaults, prompt: int, max_context: int) -> int:
    if options.max_tokens is not None or model.max_new_tokens is not None:
        return min(
            _first(options.max_tokens, model.max_new_tokens, default=0), max_context - prompt
        )
    if model.max_length and prompt >= model.max_length:
        raise ContextLengthError(
            f"the prompt has {prompt} tokens, and the model's max_length is "
            f"{model.max_length}: give max_tokens to go past it",
            prompt,
            model.max_length - 1,
        )
    usual = model.usual_length if (model.usual_length or 0) > prompt else None
    return min(model.max_length or usual or max_context, max_context) - prompt


def limit_name(options: Options, max_tokens: int, room: int) -> str:
    """Of what gave the reply its `max_tokens`, where the context has `room` for so many."""
    if max_tokens == options.max_tokens:
        return "max_tokens"
    return "engine.max_context" if max_tokens == room else "the model's default for max_tokens"


def forced_end(options: Options, model: GenerationDefaults, prompt: int, limit: int) -> int | None:
    """The token that closes a reply at its limit, if that is the model's own."""
    is_own = options.max_tokens is None and limit == reply_limit(
        options, model, prompt, sys.maxsize
    )
    return model.forced_eos_token_id if is_own else None


def sampling_params(options: Options, model: GenerationDefaults, prompt: int) -> SamplingParams:
    # Asking a greedy model for a filter or for several replies can only mean sampling.
    wants_sampling = _filters(options) or reply_count(options) > 1
    implied = _first(model.sampling_temperature, default=1.0) if wants_sampling else 0.0
    least = _first(model.min_new_tokens, default=(model.min_length or 0) - prompt)
    return SamplingParams(
        temperature=_first(options.temperature, model.temperature, default=implied),
        top_k=max(0, _first(options.top_k, model.top_k, default=0)),
        top_p=_first(options.top_p, model.top_p, default=1.0),
        min_p=_first(options.min_p, model.min_p, default=0.0),
        seed=_first(options.seed, default=secrets.randbits(64)),
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        repetition_penalty=_first(
            options.repetition_penalty, model.repetition_penalty, default=1.0
        ),
        repeat_last_n=_first(options.repeat_last_n, default=model.repeat_last_n),
        no_repeat_ngram_size=max(
            0, _first(options.no_repeat_ngram_size, model.no_repeat_ngram_size, default=0)
        ),
        min_tokens=_first(options.min_tokens, default=max(0, least)),
    )


def logit_biases(options: Options, model: GenerationDefaults, vocabulary: int) -> Biases:
    banned = (token for token in model.banned_token_ids if 0 <= token < vocabulary)
    return Biases(dict.fromkeys(banned, BANNED) | options.logit_bias)


def with_biases(
    params: SamplingParams,
    biases: Biases,
    model: GenerationDefaults,
    prompt: Sequence[int],
    vocabulary: int,
) -> SamplingParams:
    """`prompt` is an encoder-decoder's source. A request's bias replaces the model's."""

    def is_left(token: int) -> bool:
        return 0 <= token < vocabulary and token not in biases

    def banned(tokens: Iterable[int]) -> dict[int, float]:
        return dict.fromkeys(filter(is_left, tokens), BANNED)

    first = model.banned_first_token_ids
    if (forced := model.forced_bos_token_id) is not None and len(prompt) == 1:
        first = tuple(token for token in range(vocabulary) if token != forced)
    size, favour = model.encoder_no_repeat_ngram_size, model.encoder_repetition_penalty
    ngrams = zip(*(prompt[start:] for start in range(min(size, len(prompt) + 1))), strict=False)
    others = dict(model.sequence_bias) | dict.fromkeys([*model.banned_sequences, *ngrams], BANNED)
    return replace(
        params,
        logit_bias=biases,
        first_bias=banned(first),
        sequence_bias={tokens: bias for tokens, bias in others.items() if is_left(tokens[-1])},
        token_penalties={} if favour == 1 else dict.fromkeys(prompt, 1 / favour),
    )


def beam_params(
    options: Options, ends: Collection[int], model: GenerationDefaults
) -> BeamParams | None:
    if (width := options.num_beams or 1) == 1:
        return None
    if width + len(ends) > MAX_RANKED:
        raise RequestError(f"num_beams and the stop tokens together may number {MAX_RANKED}")
    if reply_count(options) > width:
        raise RequestError("n and num_return_sequences cannot exceed num_beams")
    scoring = options.beam_scoring or model.beam_scoring
    early_stopping = (
        model.early_stopping if options.early_stopping is None else options.early_stopping
    )
    return BeamParams(
        width,
        _first(options.length_penalty, default=model.length_penalty),
        scoring != "transformers" if early_stopping is None else early_stopping,
        scoring,
        renormalizes=model.renormalize_logits,
        forced_tokens=len(model.opening_token_ids[1:]),
        forces_end=model.forced_eos_token_id is not None,
    )


def check_token_ids(options: Options, vocabulary: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(options, name), default=0)) >= vocabulary:
            raise RequestError(f"{name}: {token} is not a token id below {vocabulary}")


def check_combination(options: Options, *, is_guided: bool) -> None:
    if options.max_tokens is not None and (options.min_tokens or 0) > options.max_tokens:
        raise RequestError("min_tokens cannot exceed max_tokens")
    if is_guided:
        _refuse(options, ["ignore_eos", "continue_final_message"], "a constraint")
    if options.constraint:  # they would cut the answer short, and call that a clean stop
        _refuse(
            options, ["stop", "stop_token_ids", "min_indent", "line_timeout"], options.constraint
        )
    if (options.num_beams or 1) > 1:
        _refuse(options, ["temperature", "thinking_budget"], "num_beams")
        if _filters(options):
            raise RequestError("top_k, top_p and min_p cannot be combined with num_beams")
        if is_guided or options.alternatives is not None or options.prompt_logprobs is not None:
            raise RequestError("num_beams cannot be combined with a constraint or with logprobs")


def reply_count(options: Options) -> int:
    return max(options.n, options.num_return_sequences)


def _filters(options: Options) -> bool:
    return (options.top_k or 0) > 0 or options.top_p not in (None, 1) or bool(options.min_p)


def _refuse(options: Options, names: list[str], other: str) -> None:
    for name in names:
        if getattr(options, name):
            raise RequestError(f"{name} cannot be combined with {other}")


def _first(*values: T | None, default: T) -> T:
    return next((value for value in values if value is not None), default)


def ranked_stage(options: Options) -> Stage | None:
    """Of the logits that a reply's logprobs come from."""
    stages: dict[str, Stage] = {"tempered_logprobs": "tempered", "processed_logprobs": "sampled"}
    return None if options.alternatives is None else stages.get(options.logprobs_mode, "before")
