"""Completions: bare text in and out, with the prompt's logprobs that evaluation harnesses need."""

import codecs
import time
from collections.abc import AsyncIterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.request_state import RequestState
from jaxinfer.results import Completion, Delta, Logprob
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import COMPLETIONS
from jaxinfer.serve.generation import Generation
from jaxinfer.serve.openai import common
from jaxinfer.serve.wire import encoded, event, json_response, new_id
from jaxinfer.text.infill import Gap
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, token_bytes

MAX_REPLIES = 512  # prompts times `n`
_DEFAULT_TOKENS = 16  # as OpenAI's


class CompletionRequest(common.ChoicesRequest):
    prompt: str | list[Any] = msgspec.field(default_factory=list)
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    num_return_sequences: int | None = None

    def __post_init__(self) -> None:
        self.logprobs = self.n_probs or self.logprobs

    @cached_property
    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int))
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        each = max(self.n_cmpl or self.n, self.num_return_sequences or 1, 1)
        if not 0 < len(prompts) * each <= MAX_REPLIES:
            raise RequestError(
                f"prompt is needed, and with n may ask for up to {MAX_REPLIES} replies"
            )
        return convert(prompts, list[str | list[int]], "prompt")

    def gaps(self) -> list[Gap]:
        """Between each prompt and the suffix."""
        if self.echo or self.prompt_logprobs is not None:
            raise RequestError("suffix cannot be combined with echo or prompt_logprobs")
        return [Gap(prefix, self.suffix) for prefix in convert(self.prompts, list[str], "prompt")]

    def options(self, processor: Processor) -> Options:
        defaults = processor.defaults
        if self.n_predict not in common.UNLIMITED:
            defaults = defaults.updated(max_tokens=defaults.max_tokens or _DEFAULT_TOKENS)
        alternatives = self.prompt_logprobs, self.logprobs if self.echo else None
        return self.with_decoding(defaults).updated(
            chat=False,
            logprobs=self.logprobs,
            prompt_logprobs=max((n for n in alternatives if n is not None), default=None),
            cache_salt=self.cache_salt,
        )


class _Echo(NamedTuple):
    text: str
    logprobs: list[Logprob]


class _Offsets:
    """Gives each token the place of the character in which it begins."""

    def __init__(self, start: int) -> None:
        self._decoder, self.length = codecs.getincrementaldecoder("utf-8")("replace"), start

    def add(self, spelling: bytes) -> int:
        self.length += len(self._decoder.decode(spelling[:1]))
        is_whole = bool(spelling) and not self._decoder.getstate()[0]
        offset = self.length - is_whole
        self.length += len(self._decoder.decode(spelling[1:]))
        return max(offset, 0)


class _Choice:
    """Writes the pieces of one choice, which begins with the echo."""

    def __init__(
        self, index: int, body: CompletionRequest, tokenizer: Tokenizer, echo: _Echo
    ) -> None:
        self._index, self._has_logprobs = index, body.logprobs is not None
        self._added, self._echoed = added_tokens(tokenizer), len(echo.logprobs)
        # A prompt's tokens may begin with more than its text does, such as BOS.
        spelt = b"".join(entry.bytes for entry in echo.logprobs).decode(errors="replace")
        self._offsets = _Offsets(min(0, len(echo.text) - len(spelt)))

    def _offset(self, entry: Logprob) -> int:
        """A special token is in the text only if it is echoed."""
        self._echoed -= 1
        is_silent = (
            self._echoed < 0 and (token := self._added.get(entry.token_id)) and token.special
        )
        return self._offsets.add(b"" if is_silent else entry.bytes)

    def piece(self, text: str, logprobs: Sequence[Logprob], reason: str | None = None) -> Fields:
        piece = {"index": self._index, "text": text, "logprobs": None, "finish_reason": reason}
        if not self._has_logprobs:
            return piece
        # The prompt's first token has no logprob, which is NaN here and null in JSON.
        tops = [
            encoded({t.token: t.logprob for t in reversed([*e.top, e])}) if e.logprob <= 0 else None
            for e in logprobs
        ]
        return piece | {
            "logprobs": {
                "tokens": [entry.token for entry in logprobs],
                "token_logprobs": [entry.logprob for entry in logprobs],
                "top_logprobs": tops,
                "text_offset": list(map(self._offset, logprobs)),
            }
        }


async def create(call: Call) -> Response:
    body = await call.read(CompletionRequest, COMPLETIONS)
    await call.choose_model(body.model)
    body.check_best_of()
    tokenizer = call.processor.tokenizer
    prompts = body.gaps() if body.suffix else body.prompts
    generation = await Generation.start(call, prompts, body.options)

    head = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time())}
    head["model"] = call.model
    if body.stream:
        return call.stream(_chunks(generation, body, tokenizer, head), common.failure_event)

    def whole(index: int, nth: int, done: Completion) -> msgspec.Raw:
        text, logprobs = echo = _echo(body, tokenizer, nth, generation.states[nth])
        choice = _Choice(index, body, tokenizer, echo)
        piece = choice.piece(text + done.text, logprobs + (done.logprobs or []), done.finish_reason)
        piece |= body.token_ids(
            prompt_token_ids=generation.states[nth].prompt, token_ids=done.token_ids
        )
        return encoded(piece | _prompt_logprobs(body, done))

    replies = await generation.complete()
    choices = await generation.compose(lambda: [whole(i, *it) for i, it in enumerate(replies)])
    return json_response(head | {"choices": choices, "usage": common.usage(generation)})


async def _chunks(
    generation: Generation, body: CompletionRequest, tokenizer: Tokenizer, head: Fields
) -> AsyncIterator[bytes]:
    choices: dict[int, _Choice] = {}

    def begin(index: int, nth: int) -> Fields:
        echo = _echo(body, tokenizer, nth, generation.states[nth])
        choices[index] = _Choice(index, body, tokenizer, echo)
        return choices[index].piece(*echo)

    async for nth, update in generation.updates():
        index = nth * len(generation.states[nth].replies) + update.index
        ids = Fields()
        if index not in choices:
            ids = body.token_ids(prompt_token_ids=generation.states[nth].prompt)
            echoed = await generation.compose(partial(begin, index, nth))
            if body.echo:
                yield event(head | {"choices": [echoed]})
        if isinstance(update, Delta):
            piece = choices[index].piece(update.text, update.logprobs)
        else:
            piece = choices[index].piece("", [], update.finish_reason)
            piece |= await generation.compose(partial(_prompt_logprobs, body, update))
            ids |= body.token_ids(token_ids=update.token_ids)
        yield event(head | {"choices": [piece | ids]})
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": common.usage(generation)})
    yield common.DONE


def _echo(body: CompletionRequest, tokenizer: Tokenizer, nth: int, state: RequestState) -> _Echo:
    if not body.echo:
        return _Echo("", [])
    first = Logprob(state.prompt[0], token_bytes(tokenizer, state.prompt[0]), float("nan"))
    prompt = state.prompt if body.truncate_prompt_tokens else body.prompts[nth]
    is_text = isinstance(body.prompts[nth], str)  # whose BOS is not its own
    text = (
        prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=is_text)
    )
    return _Echo(text, [first, *state.replies[0].prompt_logprobs])


def _prompt_logprobs(body: CompletionRequest, done: Completion) -> Fields:
    """vLLM's form: by token id."""
    if body.prompt_logprobs is None:
        return {}

    def place(entry: Logprob) -> msgspec.Raw:
        ranked = [entry, *entry.top]
        return encoded(
            {e.token_id: {"logprob": e.logprob, "decoded_token": e.token} for e in ranked}
        )

    return {"prompt_logprobs": [None, *map(place, done.prompt_logprobs or ())]}
