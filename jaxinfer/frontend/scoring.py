"""Reading what a model predicts along a given text."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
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
from jaxinfer.sampling.metadata import TopLogprobs


def logits(processor: Processor, given: Prompt, adapter: str | None) -> NDArray[np.float32]:
    encoded = processor.encode(attached(given), {"chat": False})
    longest = processor.prompts.longest_request(encoded, 0)
    rows = np.empty((len(longest.prompt), processor.plan.vocabulary), np.float32)
    lora = encoded.adapter_for(adapter, processor.engine.adapters)
    request = replace(longest, max_tokens=0, scores_from=0, keeps="logits", adapter=lora)
    with closing(blocking.scored(processor, [request])) as results:
        for position, (_, output) in enumerate(results):
            rows[position] = output.kept
    return rows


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
