"""Embeddings as in OpenAI's API, reranking as in Cohere's and Jina's, and vLLM's `/classify`."""

import asyncio
import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.models.task import Use
from jaxinfer.pooling.engine import Vectors
from jaxinfer.pooling.processor import PoolingProcessor, Work
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import CLASSIFY, EMBEDDINGS, RERANK
from jaxinfer.serve.wire import encoded, json_response, new_id

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Inputs = str | Annotated[list[Any], Meta(min_length=1)]

_MOST_INPUTS, _MOST_DOCUMENTS = 2048, 10_000  # as OpenAI's and Cohere's
_BRIEF_CHARACTERS, _BRIEF_VALUES = 2000, 8192  # which take less time than waking a thread


class _Request(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncation: bool | None = None  # Jina's and Voyage's name for it
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's

    @property
    def cuts(self) -> bool | None:
        if self.truncate_prompt_tokens is not None:
            return True
        return self.truncation if self.truncate is None else self.truncate


class EmbeddingRequest(_Request, kw_only=True):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    prompt_name: str | None = None


class _Document(Struct):
    text: str


class RerankRequest(_Request, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(max_length=_MOST_DOCUMENTS)]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None


class ClassifyRequest(_Request, kw_only=True):
    input: Inputs


async def embed(call: Call) -> Response:
    body = await call.read(EmbeddingRequest, EMBEDDINGS)
    is_of_ids = isinstance(body.input, list) and isinstance(body.input[0], int)
    inputs = _listed([body.input] if is_of_ids else body.input)

    def prepare(pooler: PoolingProcessor) -> Work[Vectors]:
        if isinstance(inputs[0], list):
            return pooler.embed_ids(convert(inputs, list[list[int]], "input"), body.dimensions)
        texts = convert(inputs, list[str], "input")
        return pooler.embed(texts, body.dimensions, body.prompt_name, body.cuts)

    def shown(vector: Vectors) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return encoded(vector.tolist())

    def answer(vectors: Vectors) -> Fields:
        rows = enumerate(map(shown, vectors))
        data = [{"object": "embedding", "index": n, "embedding": its} for n, its in rows]
        return {"object": "list", "data": data}

    return await _run(call, body, "embed", inputs, prepare, answer)


async def rerank(call: Call) -> Response:
    body = await call.read(RerankRequest, RERANK)
    texts = [its if isinstance(its, str) else its.text for its in body.documents]

    def prepare(pooler: PoolingProcessor) -> Work[Vectors]:
        most = body.max_tokens_per_doc
        kept = [pooler.encoder.start_of(text, most) for text in texts] if most else texts
        return pooler.rerank(body.query, kept, True if most and body.cuts is None else body.cuts)

    def answer(scores: Vectors) -> Fields:
        results = [
            {"index": n, "relevance_score": scores[n].item()}
            | ({"document": {"text": texts[n]}} if body.return_documents else {})
            for n in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
        ]
        meta = {"tokens": {"input_tokens": call.pooled_tokens}}
        return {"id": new_id("rerank-"), "object": "list", "results": results, "meta": meta}

    return await _run(call, body, "rerank", [body.query, *texts], prepare, answer)


async def classify(call: Call) -> Response:
    inputs = _listed((body := await call.read(ClassifyRequest, CLASSIFY)).input)

    def answer(rows: Vectors) -> Fields:
        labels = call.served.loaded.pooler("classify").labels
        common = {"num_classes": len(labels), "labels": labels}
        data = [
            {"index": n, "label": labels[row.argmax()], "probs": row.tolist()} | common
            for n, row in enumerate(rows)
        ]
        return {"id": new_id("classify-"), "object": "list", "data": data}

    def prepare(pooler: PoolingProcessor) -> Work[Vectors]:
        return pooler.classify(convert(inputs, list[str | tuple[str, str]], "input"), body.cuts)

    return await _run(call, body, "classify", inputs, prepare, answer)


def _listed(given: str | list[Any]) -> list[Any]:
    if len(inputs := [given] if isinstance(given, str) else given) > _MOST_INPUTS:
        raise RequestError(f"input has {len(inputs)} items, and the most is {_MOST_INPUTS}")
    return inputs


async def _run(
    call: Call,
    body: _Request,
    use: Use,
    inputs: list[Any],
    prepare: Callable[[PoolingProcessor], Work[Vectors]],
    answer: Callable[[Vectors], Fields],
) -> Response:
    await call.choose_model(body.model, use)
    pooler = call.served.loaded.pooler(use)
    if (most := body.truncate_prompt_tokens) == 0:
        raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit")
    pooler = pooler.within(most) if most and most > 0 else pooler
    await call.unless_left(call.served.take_turn(call.work))
    is_brief = len(inputs) < 3 and all(isinstance(its, str) for its in inputs)
    if is_brief and sum(map(len, inputs)) < _BRIEF_CHARACTERS:
        work = prepare(pooler)
    else:
        work = await call.in_thread(lambda: prepare(pooler))
    call.pooled_tokens = tokens = work.tokens
    call.note("request_start", prompt_tokens=tokens)
    vectors = await call.unless_left(asyncio.wrap_future(pooler.engine.submit(work.texts)))
    call.work.close()

    def respond() -> Response:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response(answer(work.finish(vectors)) | {"model": call.model, "usage": usage})

    if vectors.size + 16 * len(vectors) < _BRIEF_VALUES:
        return respond()
    return await call.in_thread(respond, call.service.composers)
