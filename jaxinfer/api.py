"""The Python front: `load`, `generate` and `LLM`."""

import asyncio
import os
import threading
from collections.abc import (
    AsyncGenerator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, aclosing, closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from jaxinfer.config import Layer
from jaxinfer.config.values import expanded
from jaxinfer.converters.watching import Watch, watching
from jaxinfer.errors import RequestError
from jaxinfer.frontend import awaiting, blocking, scoring
from jaxinfer.frontend.batches import Batch, Errors, Outcome
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.frontend.request_state import RequestState
from jaxinfer.loader.models import LoadedModel, for_text, load_model
from jaxinfer.loader.settings import configure
from jaxinfer.platform import forks, interrupts, shortages
from jaxinfer.platform.device import own_semantics
from jaxinfer.results import Completion, Delta, Score
from jaxinfer.speech.transcript import Transcript, joined
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.frontend.updates import Updater

T = TypeVar("T")
_OwnOptions = Iterable[Mapping[str, Any] | None] | None  # for each prompt


@contextmanager
def _call() -> Iterator[None]:
    """Around all that a user calls, so that it neither hangs nor fails obscurely."""
    forks.refuse_child()
    with interrupts.insisting(), shortages.explained():
        yield


class LLM:
    """A loaded model, from `load`. Calls from several threads share batches."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded

    @property
    def _processor(self) -> Processor:
        return for_text(self._loaded)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    @_call()
    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Answers a string (one user turn), a list of messages or a list of token ids."""
        return blocking.complete(self._processor, [self._prepare(prompt, options)])[0]

    @_call()
    def stream(self, prompt: Prompt, **options: Any) -> Generator[Delta, None, None]:
        """Like `generate`, piece by piece. Closing the iterator cancels the request."""
        return self._streamed(self._deltas(self._prepare(prompt, options)))

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate`, for asyncio. Cancelling its task cancels the request."""
        state = await asyncio.to_thread(_call()(self._prepare), prompt, options)
        updates = awaiting.updates(self._processor, state, Completion)
        return blocking.gathered([its async for its in updates if isinstance(its, Completion)])

    async def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Delta, None]:
        """`stream`, for asyncio."""
        state = await asyncio.to_thread(_call()(self._prepare), prompt, options)
        async with aclosing(awaiting.updates(self._processor, state, Delta)) as updates:
            async for update in updates:
                if isinstance(update, Delta):
                    yield update

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Literal["raise"] = "raise",
        **common: Any,
    ) -> list[Completion]: ...

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Errors,
        **common: Any,
    ) -> list[Outcome]: ...

    @_call()
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Errors = "raise",
        **common: Any,
    ) -> list[Any]:
        """Answers all prompts, in order. They are all checked before any runs.

        `options` has each prompt's own, which win over the keywords. With `errors="return"`, a bad
        prompt has its `Error` in its place, and the others finish.
        """
        return Batch(self._processor, prompts, options, common, errors).in_order()

    @overload
    def as_completed(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Literal["raise"] = "raise",
        **common: Any,
    ) -> Generator[tuple[int, Completion], None, None]: ...

    @overload
    def as_completed(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Errors,
        **common: Any,
    ) -> Generator[tuple[int, Outcome], None, None]: ...

    @_call()
    def as_completed(
        self,
        prompts: Iterable[Prompt],
        options: _OwnOptions = None,
        *,
        errors: Errors = "raise",
        **common: Any,
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Like `generate_batch`, but it gives each completion as it ends, with its prompt's index.

        It reads prompts only a little ahead of the model. Closing the iterator cancels those.
        """
        batch, loaded = Batch(self._processor, prompts, options, common, errors), self._loaded
        running = loaded.max_concurrency * loaded.settings.distributed.parallel.dp
        return self._streamed(batch.as_completed(ahead=2 * running))

    @_call()
    def score(
        self,
        pairs: Iterable[tuple[Prompt, str | Sequence[int]]],
        *,
        chat: bool = False,
        adapter: str | None = None,
    ) -> list[Score]:
        """How likely each continuation is after its context. All pairs run in shared batches."""
        return scoring.score(self._processor, interrupts.exempt(pairs), chat=chat, adapter=adapter)

    @_call()
    def logits(self, ids: Prompt, *, adapter: str | None = None) -> NDArray[np.float32]:
        """The logits after each token of ids or of messages, as [tokens, vocabulary]."""
        return scoring.logits(self._processor, ids, adapter)

    @_call()
    def hidden_states(
        self, ids: Prompt, layers: Iterable[int] = (-1,), *, adapter: str | None = None
    ) -> NDArray[np.float32]:
        """As [layers, tokens, width]. Layer 0 is the embeddings, and the last is normed."""
        return scoring.hidden_states(self._processor, ids, layers, adapter)

    @_call()
    def transcribe(self, audio: Any, **options: Any) -> Transcript:
        """Takes a path, a file's bytes, an open file, or an array of samples."""
        return joined(self._loaded.transcriber.transcribe(audio, options))

    @_call()
    def transcribe_stream(self, chunks: Any, **options: Any) -> Generator[Transcript, None, None]:
        """Takes samples as they arrive, or all that `transcribe` does, and gives what is new."""
        pieces = self._loaded.transcriber.transcribe_stream(interrupts.exempt(chunks), options)
        return self._streamed(piece for piece in pieces if piece.text or piece.segments)

    @_call()
    def embed(
        self,
        texts: Iterable[str],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
    ) -> NDArray[np.float32]:
        """A vector for each text, as [texts, width]."""
        pooler = self._loaded.pooler("embed")
        return pooler.run(pooler.embed(texts, dimensions, prompt_name, truncate))

    @_call()
    def rerank(
        self, query: str, documents: Iterable[str], truncate: bool | None = None
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. Higher is more relevant."""
        pooler = self._loaded.pooler("rerank")
        return pooler.run(pooler.rerank(query, documents, truncate))

    @_call()
    def classify(
        self, texts: Iterable[str | tuple[str, str]], truncate: bool | None = None
    ) -> list[dict[str, float]]:
        """For each text, or pair of texts, the probability of each label."""
        pooler = self._loaded.pooler("classify")
        rows = pooler.run(pooler.classify(texts, truncate)).tolist()
        return [dict(zip(pooler.labels, row, strict=True)) for row in rows]

    @property
    def adapters(self) -> list[str]:
        """The names of those that are loaded."""
        return self._loaded.adapters

    @_call()
    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Loads a PEFT LoRA folder, for requests with `adapter=name`."""
        self._processor.load_adapter(name, expanded(folder))

    @_call()
    def unload_adapter(self, name: str) -> None:
        """Fails while a request uses it."""
        self._processor.engine.unload_adapter(name)

    @_call()
    def update_weights(
        self, weights: Any, *, adapter: str | None = None, lora_alpha: float | None = None
    ) -> None:
        """Takes all or some of the model's weights, or of an adapter's, as JAX or NumPy arrays.

        Requests in progress end on the old ones, and it waits for that.
        """
        self._updater.update(weights, adapter, lora_alpha)

    @property
    def _changeable(self) -> Processor:
        if not isinstance(loaded := self._loaded, Processor):
            raise RequestError(
                f"only a model that generates text updates or sleeps, and {loaded.name} does not"
            )
        return loaded

    @cached_property
    def _updater(self) -> "Updater":
        from jaxinfer.frontend.updates import Updater  # with Flax and every family

        return Updater(self._changeable)

    @_call()
    def sleep(self) -> None:
        """Frees the KV cache and a GPU's weights until `wake`, once the requests have ended."""
        self._changeable.engine.set_asleep(True)

    @_call()
    def wake(self) -> None:
        self._changeable.engine.set_asleep(False)

    def _prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> RequestState:
        return self._processor.together([self._processor.building(options)(prompt)])[0]

    def _deltas(self, state: RequestState) -> Generator[Delta, None, None]:
        with closing(blocking.updates(self._processor, [state])) as updates:
            yield from (update for _, update in updates if isinstance(update, Delta))

    def _streamed(self, pieces: Generator[T, None, None]) -> Generator[T, None, None]:
        """It holds this, so the model stays open even if nothing else does."""
        step = _call()(next)
        with closing(pieces):
            while (piece := step(pieces, None)) is not None:
                yield piece

    def close(self) -> None:
        """Frees the model's memory. Requests in progress fail."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._loaded.description}>"


@_call()
def load(
    model: str | os.PathLike[str], /, *, weights: Any = None, **sections: Mapping[str, Any]
) -> LLM:
    """Loads a hub id, `hub/id:file.gguf`, a folder, a `.gguf`, a checkpoint or a `.toml`.

    Each keyword is a section of the config file, as in `engine={"max_context": 2048}`.
    With `weights`, which are arrays by name, the model gives only its config and tokenizer.
    """
    shortages.require_spare_files()
    config = configure(os.fspath(model), Layer("load()", sections), log_level="warning")
    with ExitStack() as lent:
        if weights is not None:
            from jaxinfer.loader.arrays import with_weights

            lent.enter_context(with_weights(config.settings, weights))
        with own_semantics():
            return LLM(load_model(config.settings, compile_all=False))


@_call()
def read_weights(model: str | os.PathLike[str]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Any source's values, one array at a time, under the names of the model's safetensors."""
    from jaxinfer.loader import arrays

    return arrays.read_weights(configure(os.fspath(model), log_level="warning").settings.model)


_kept: dict[str, tuple[LLM, Watch]] = {}
_keeping = threading.Lock()


@_call()
def generate(model: str | os.PathLike[str], prompt: Prompt, **options: Any) -> Completion:
    """`load(model).generate(...)`, keeping the model until it changes or another is named."""
    name = os.fspath(model)
    key = os.path.realpath(name) if os.access(name, os.F_OK) else name
    with _keeping:
        if key not in _kept or _kept[key][0]._loaded.stopped or _kept[key][1].changed():
            _kept.clear()  # it is freed as soon as no other thread is using it
            with watching() as files:
                _kept[key] = load(name), files
        llm, _ = _kept[key]
    return llm.generate(prompt, **options)
