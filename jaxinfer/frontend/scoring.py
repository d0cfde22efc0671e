"""Reading what a model predicts along a given text."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.engine.encoder_inputs import TEXT
from jaxinfer.engine.request import Request
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.frontend import blocking
from jaxinfer.frontend.processor import Pipeline
from jaxinfer.frontend.prompts import Encoded, Prompt
from jaxinfer.multimodal.attachments import attached
from jaxinfer.platform.console import progress
from jaxinfer.results import Score
from jaxinfer.sampling.metadata import Ranking


def logits(pipeline: Pipeline, given: Prompt, adapter: str | None) -> NDArray[np.float32]:
    encoded = pipeline.encode(attached(given), {"chat": False})
    ids, scene, _ = pipeline.prompts.pose(encoded, 0)
    rows = np.empty((len(ids), pipeline.plan.model.vocabulary), np.float32)
    request = Request(ids, max_tokens=0, scores_from=0, keeps="logits", scene=scene)
    with closing(
        blocking.scored(pipeline, [_adapted(pipeline, request, encoded, adapter)])
    ) as results:
        for position, (_, picked) in enumerate(results):
            rows[position] = picked.kept
    return rows


def score(
    pipeline: Pipeline, pairs: Iterable[Any], *, chat: bool, adapter: str | None
) -> list[Score]:
    requests = [
        _request(pipeline, pair, chat, adapter)
        for pair in (pairs if isinstance(pairs, Iterable) else [pairs])
    ]
    rankings: list[list[Ranking]] = [[] for _ in requests]
    total = sum(len(request.prompt) - 1 - (request.scores_from or 0) for request in requests)
    with (
        progress("Scoring", total) as advance,
        closing(blocking.scored(pipeline, requests)) as results,
    ):
        for index, picked in results:
            assert picked.ranking
            rankings[index].append(picked.ranking)
            advance(1)
    return [
        Score(
            sum(r.chosen for r in ranked),
            [r.chosen for r in ranked],
            all(r.chosen >= r.likeliest[0][1] for r in ranked),
        )
        for ranked in rankings
    ]


def _adapted(pipeline: Pipeline, request: Request, encoded: Encoded, asked: str | None) -> Request:
    return replace(request, adapter=encoded.adapter_for(asked, pipeline.engine.adapters))


def _request(pipeline: Pipeline, pair: Any, chat: bool, adapter: str | None) -> Request:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise RequestError("score takes a list of pairs, each a context and a continuation")
    context, continuation = pair
    encoded = pipeline.encode(attached(context), {"chat": chat})
    before, scene, most = pipeline.prompts.pose(encoded, 0) if encoded.ids else ([], TEXT, 0)
    if isinstance(context, str) and isinstance(continuation, str) and not (chat or scene.lead):
        # Encoded as one text. A token that spans the two belongs to the continuation.
        ids = pipeline.tokenize(context + continuation, {"chat": False})
        before = [
            a for a, _ in takewhile(lambda two: two[0] == two[1], zip(before, ids, strict=False))
        ]
    else:
        if isinstance(continuation, str):
            pipeline.prompts.check_size(continuation)
            continuation = pipeline.prompts.require_tokenizer().encode(continuation)
        ids = before + pipeline.tokenize(continuation, {"chat": False})
    if not 0 < len(before) < len(ids):
        raise RequestError(
            "a context and its continuation each need at least one token of their own"
        )
    pipeline.prompts.check_length(ids, reply_tokens=0)
    if len(ids) > most:
        raise ContextLengthError(f"the continuation may have at most {most - len(before)} tokens")
    request = Request(ids, max_tokens=0, scores_from=len(before) - 1, scene=scene)
    return _adapted(pipeline, request, encoded, adapter)
