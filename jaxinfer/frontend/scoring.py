"""Reading what a model predicts along a given text."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import chain, takewhile
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.engine.request import Request
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.frontend import blocking
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.frontend.sharing import with_shared_prefixes
from jaxinfer.multimodal.attachments import attached
from jaxinfer.platform.console import progress
from jaxinfer.results import Score
from jaxinfer.sampling.metadata import Keepable, TopLogprobs


def logits(processor: Processor, given: Prompt, adapter: str | None) -> NDArray[np.float32]:
    return _kept(processor, given, adapter, "logits", slice(None))


def hidden_states(
    processor: Processor, given: Prompt, layers: Any, adapter: str | None
) -> NDArray[np.float32]:
    plan, depth = processor.plan, processor.plan.ranks.layers
    if plan.encoders.source or plan.model.streams > 1:
        raise RequestError(
            f"hidden_states needs a decoder with one residual stream, which "
            f"{plan.bundle.info.name} is not"
        )
    layers = layers.tolist() if hasattr(layers, "tolist") else layers  # any library's array
    chosen = list(layers) if isinstance(layers, Iterable) else []
    if not chosen or not all(isinstance(n, Integral) and ~depth <= int(n) <= depth for n in chosen):
        raise RequestError(f"layers must be a list of numbers from {~depth} to {depth}")
    by_token = _kept(processor, given, adapter, "hidden_states", np.array(chosen, int))
    return np.ascontiguousarray(by_token.swapaxes(0, 1))


def _kept(
    processor: Processor, given: Prompt, adapter: str | None, keeps: Keepable, index: Any
) -> NDArray[np.float32]:
    """For each token, that part of what it keeps."""
    encoded = processor.encode(attached(given), {"chat": False})
    longest = processor.prompts.longest_request(encoded, 0)
    lora = encoded.adapter_for(adapter, processor.engine.adapters)
    request = replace(longest, max_tokens=0, scores_from=0, keeps=keeps, adapter=lora)
    with closing(blocking.scored(processor, [request])) as results:
        rows = (output.kept[index] for _, output in results if output.kept is not None)
        first = next(rows)
        return np.fromiter(chain([first], rows), (np.float32, first.shape), len(longest.prompt))


def score(
    processor: Processor, pairs: Iterable[Any], *, chat: bool, adapter: str | None
) -> list[Score]:
    requests = [
        _request(processor, pair, chat, adapter)
        for pair in (pairs if isinstance(pairs, Iterable) else [pairs])
    ]
    requests = with_shared_prefixes(requests, processor.plan.short_context)
    rankings: list[list[TopLogprobs]] = [[] for _ in requests]
    total = sum(len(request.prompt) - 1 - (request.scores_from or 0) for request in requests)
    with (
        progress("Scoring", total) as advance,
        closing(blocking.scored(processor, requests)) as results,
    ):
        for index, output in results:
            assert output.ranking
            rankings[index].append(output.ranking)
            advance(1)
    return [
        Score(
            sum(r.chosen for r in ranked),
            [r.chosen for r in ranked],
            all(r.chosen >= r.likeliest[0][1] for r in ranked),
        )
        for ranked in rankings
    ]


def _request(processor: Processor, pair: Any, chat: bool, adapter: str | None) -> Request:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise RequestError("score takes a list of pairs, each a context and a continuation")
    context, continuation = pair
    encoded = processor.encode(attached(context), {"chat": chat})
    longest = processor.prompts.longest_request(encoded, 0) if encoded.ids else Request([], 0)
    before, most = list(longest.prompt), len(longest.prompt) + longest.max_tokens
    if (
        isinstance(context, str)
        and isinstance(continuation, str)
        and not (chat or longest.encoder_inputs.lead)
    ):
        # Encoded as one text. A token that spans the two belongs to the continuation.
        ids = processor.tokenize(context + continuation, {"chat": False})
        before = [
            a for a, _ in takewhile(lambda two: two[0] == two[1], zip(before, ids, strict=False))
        ]
    else:
        if isinstance(continuation, str):
            processor.prompts.check_size(continuation)
            continuation = processor.prompts.require_tokenizer().encode(continuation)
        ids = before + processor.tokenize(continuation, {"chat": False})
    if not 0 < len(before) < len(ids):
        raise RequestError(
            "a context and its continuation each need at least one token of their own"
        )
    processor.prompts.check_length(ids, reply_tokens=0)
    if len(ids) > most:
        raise ContextLengthError(f"the continuation may have at most {most - len(before)} tokens")
    lora = encoded.adapter_for(adapter, processor.engine.adapters)
    return replace(longest, prompt=ids, max_tokens=0, scores_from=len(before) - 1, adapter=lora)
