"""Embedding, reranking and classifying, for Python, the CLI and the server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from jaxinfer.config.schema import Pooling
from jaxinfer.errors import RequestError
from jaxinfer.models.task import Use, pooling_use, wrong_use
from jaxinfer.pooling.engine import PoolingEngine, Vectors
from jaxinfer.pooling.texts import Given, TextEncoder
from jaxinfer.runtime.encoders.pooling import Text

T = TypeVar("T")


@dataclass(frozen=True)
class Work(Generic[T]):
    """Texts that have been checked, and what makes the answer of their vectors."""

    texts: Sequence[Text]
    finish: Callable[[Vectors], T]

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)


class PoolingProcessor:
    def __init__(self, engine: PoolingEngine, encoder: TextEncoder, settings: Pooling) -> None:
        self.engine, self.encoder, self._settings = engine, encoder, settings
        self._pooling, self._name = engine.plan.pooling, engine.plan.placement.bundle.info.name
        self.labels = self._pooling.labels
        self.use = pooling_use(self.labels)

    def within(self, tokens: int) -> "PoolingProcessor":
        """One that takes texts of at most so many."""
        twin = copy(self)
        twin.encoder = copy(self.encoder)
        twin.encoder.longest = min(tokens, self.encoder.longest)
        return twin

    def run(self, work: Work[T]) -> T:
        return work.finish(self.engine.run(work.texts))

    def embed(
        self,
        texts: Iterable[str],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> Work[Vectors]:
        self._require("embed", not self.labels)
        finish = self._finishing(dimensions)
        return Work(self._encode(_listed(texts, "texts"), prompt_name, truncate), finish)

    def embed_ids(self, texts: Sequence[Sequence[int]], dimensions: int | None) -> Work[Vectors]:
        """They are taken as they are, so they must have the model's special tokens."""
        self._require("embed", not self.labels)
        if not self._settings.allow_token_ids:
            raise RequestError(
                "input has token ids, which are often another tokenizer's and would spell other "
                "text. Send strings: in LangChain, with check_embedding_ctx_length=False. "
                "pooling.allow_token_ids lets the server take the model's own ids"
            )
        size = self.engine.plan.placement.bundle.info.config["vocab_size"]
        if not all(0 <= id < size for ids in texts for id in ids):
            raise RequestError(f"input has a number that is not a token id below {size}")
        for index, ids in enumerate(texts):
            if not 0 < len(ids) <= (most := self.encoder.longest):
                raise RequestError(
                    f"text {index} has {len(ids)} ids, which are never cut, and not 1 to {most}"
                )
        return Work(list(map(Text, texts)), self._finishing(dimensions))

    def rerank(
        self, query: str, documents: Iterable[str], truncate: bool | None = None
    ) -> Work[Vectors]:
        self._require("rerank", len(self.labels) == 1)
        if not isinstance(query, str):
            raise RequestError("the query must be a string")
        if self._cuts(truncate) and self._pooling.template_variables:  # not for each document
            query = self.encoder.start_of(query, 2 * self.encoder.longest)
        pairs = [(query, document) for document in _listed(documents, "documents")]
        is_squashed = self._pooling.scores_by_sigmoid
        return Work(
            self._encode(pairs, None, truncate),
            lambda logits: _sigmoid(logits[:, 0]) if is_squashed else logits[:, 0],
        )

    def classify(self, texts: Iterable[Given], truncate: bool | None = None) -> Work[Vectors]:
        """Gives the probability of each of `labels`."""
        self._require("classify", bool(self.labels))
        are_apart = self._pooling.is_multi_label or len(self.labels) == 1
        encoded = self._encode(_listed(texts, "texts", pairs=True), None, truncate)
        return Work(encoded, _sigmoid if are_apart else _softmax)

    def _require(self, use: Use, is_able: bool) -> None:
        if not is_able:
            raise wrong_use(self._name, self.use, use)

    def _encode(
        self, texts: Sequence[Given], prompt_name: str | None, truncate: bool | None
    ) -> list[Text]:
        if not isinstance(prompt_name, str | None):
            raise RequestError("prompt_name must be a string")
        return self.encoder.encode(texts, prompt_name, truncate=self._cuts(truncate))

    def _cuts(self, truncate: bool | None) -> bool:
        return self._settings.truncate if truncate is None else bool(truncate)

    def _finishing(self, dimensions: Any) -> Callable[[Vectors], Vectors]:
        width = self.engine.plan.network.pooler.width
        if dimensions is not None and not (
            isinstance(dimensions, Integral) and 0 < int(dimensions) <= width
        ):
            raise RequestError(f"dimensions must be a whole number from 1 to {width}")

        def finish(vectors: Vectors) -> Vectors:
            kept = np.ascontiguousarray(vectors[:, : dimensions or self._pooling.dimensions])
            if not self._pooling.normalizes:
                return kept
            return kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)

        return finish


def _listed(given: Any, name: str, *, pairs: bool = False) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError(f"{name} must be a list of strings, not {type(given).__name__}")
    for index, text in enumerate(texts := list(given)):
        match text:
            case str():
                pass
            case [str(), str()] if pairs:
                pass
            case _:
                raise RequestError(
                    f"{name}[{index}] must be a string{' or a pair of them' * pairs}"
                )
    return texts


def _sigmoid(logits: Vectors) -> Vectors:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: Vectors) -> Vectors:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
