"""Settling what a request leaves to the model, and refusing options that cannot go together."""

import secrets
from collections.abc import Collection
from typing import TypeVar

from jaxinfer.checkpoint import GenerationDefaults
from jaxinfer.config import Options
from jaxinfer.decoding.params import BeamParams, SamplingParams
from jaxinfer.decoding.picks import BANNED, MAX_RANKED
from jaxinfer.errors import ContextLengthError, RequestError

T = TypeVar("T")


def reply_limit(options: Options, model: GenerationDefaults, prompt: int, max_context: int) -> int:
    if options.max_tokens is not None:
        return min(options.max_tokens, max_context - prompt)
    if model.max_length and prompt >= model.max_length:
        raise ContextLengthError(
            f"the prompt has {prompt} tokens, and the model's max_length is "
            f"{model.max_length}: give max_tokens to go past it"
        )
    return min(model.max_length or max_context, max_context) - prompt


def sampling_params(options: Options, model: GenerationDefaults, prompt: int) -> SamplingParams:
    # Asking a greedy model for a filter or for several replies can only mean sampling.
    wants_sampling = _filters(options) or max(options.n, options.num_return_sequences) > 1
    return SamplingParams(
        temperature=_first(options.temperature, model.temperature, default=float(wants_sampling)),
        top_k=max(0, _first(options.top_k, model.top_k, default=0)),
        top_p=_first(options.top_p, model.top_p, default=1.0),
        min_p=_first(options.min_p, model.min_p, default=0.0),
        seed=_first(options.seed, default=secrets.randbits(64)),
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        repetition_penalty=_first(
            options.repetition_penalty, model.repetition_penalty, default=1.0
        ),
        no_repeat_ngram_size=max(
            0, _first(options.no_repeat_ngram_size, model.no_repeat_ngram_size, default=0)
        ),
        min_tokens=_first(options.min_tokens, default=max(0, (model.min_length or 0) - prompt)),
        logit_bias=dict.fromkeys(model.banned_token_ids, BANNED) | options.logit_bias,
    )


def beam_params(options: Options, ends: Collection[int]) -> BeamParams | None:
    if options.num_beams == 1:
        return None
    if options.num_beams + len(ends) > MAX_RANKED:
        raise RequestError(f"num_beams and the stop tokens together may number {MAX_RANKED}")
    if max(options.n, options.num_return_sequences) > options.num_beams:
        raise RequestError("n and num_return_sequences cannot exceed num_beams")
    return BeamParams(options.num_beams, options.length_penalty, options.early_stopping)


def check_combination(options: Options, vocabulary: int, *, is_guided: bool) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(options, name), default=0)) >= vocabulary:
            raise RequestError(f"{name}: {token} is not a token id below {vocabulary}")
    if options.max_tokens is not None and (options.min_tokens or 0) > options.max_tokens:
        raise RequestError("min_tokens cannot exceed max_tokens")
    if is_guided:
        _refuse(options, ["ignore_eos", "continue_final_message"], "a constraint")
    if options.constraint:  # they would cut the answer short, and call that a clean stop
        _refuse(options, ["stop", "stop_token_ids"], options.constraint)
    if options.num_beams > 1:
        _refuse(options, ["temperature", "thinking_budget"], "num_beams")
        if _filters(options):
            raise RequestError("top_k, top_p and min_p cannot be combined with num_beams")
        if is_guided or options.alternatives is not None or options.prompt_logprobs is not None:
            raise RequestError("num_beams cannot be combined with a constraint or with logprobs")


def _filters(options: Options) -> bool:
    return (options.top_k or 0) > 0 or options.top_p not in (None, 1) or bool(options.min_p)


def _refuse(options: Options, names: list[str], other: str) -> None:
    for name in names:
        if getattr(options, name):
            raise RequestError(f"{name} cannot be combined with {other}")


def _first(*values: T | None, default: T) -> T:
    return next((value for value in values if value is not None), default)
