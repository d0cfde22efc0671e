"""Completions: bare text in and out, with the prompt's logprobs that evaluation harnesses need."""

import codecs
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.frontend.request_state import RequestState
from jaxinfer.results import Completion, Delta, Logprob
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import COMPLETIONS, only, refuse_unsupported
from jaxinfer.serve.openai import common
from jaxinfer.serve.wire import encoded, event, json_response, new_id
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, token_bytes

MAX_REPLIES = 512  # prompts times `n`
_DEFAULT_TOKENS = 16  # as OpenAI's
_LLAMA_CPP = {"n_probs": "logprobs", "n_cmpl": "n"}


class _Body(common.Streaming):
    prompt: str | list[Any] = msgspec.field(default_factory=list)
    echo: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    num_return_sequences: int = 1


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

    def __init__(self, index: int, body: _Body, tokenizer: Tokenizer, echo: _Echo) -> None:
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
    fields = await call.read()
    call.choose_model(fields.get("model"))
    ours = {option: fields[name] for name, option in _LLAMA_CPP.items() if fields.get(name)}
    body = convert(fields | ours, _Body)
    refuse_unsupported(fields, COMPLETIONS | {"best_of": only(body.n)})
    prompts = _prompts(body)
    call.service.processor.prompts.require_tokenizer()
    options = {"chat": False, "logprobs": body.logprobs} | common.read_options(fields)
    if fields.get("n_predict") not in common.UNLIMITED:
        options.setdefault(
            "max_tokens", call.service.settings.generation.max_tokens or _DEFAULT_TOKENS
        )
    wanted = [
        n for n in (body.prompt_logprobs, body.logprobs if body.echo else None) if n is not None
    ]
    await call.start(prompts, options | {"prompt_logprobs": max(wanted, default=None)})

    head = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time())}
    head["model"] = call.model
    if body.stream:
        return call.stream(_chunks(call, body, prompts, head), common.failure_event)

    def whole(index: int, nth: int, done: Completion) -> msgspec.Raw:
        text, logprobs = echo = _echo(call, body, prompts[nth], nth, done.index)
        choice = _Choice(index, body, call.service.processor.tokenizer, echo)
        piece = choice.piece(text + done.text, logprobs + (done.logprobs or []), done.finish_reason)
        return encoded(piece | _prompt_logprobs(body, done))

    replies = await call.complete()
    choices = await call.compose(lambda: [whole(i, *reply) for i, reply in enumerate(replies)])
    return json_response(head | {"choices": choices, "usage": _usage(call)})


def _prompts(body: _Body) -> list[Any]:
    is_one = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
    prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
    if not 0 < len(prompts) * max(body.n, body.num_return_sequences, 1) <= MAX_REPLIES:
        raise RequestError(f"prompt is needed, and with n may ask for up to {MAX_REPLIES} replies")
    return convert(prompts, list[str | list[int]], "prompt")


async def _chunks(
    call: Call, body: _Body, prompts: list[Any], head: Fields
) -> AsyncIterator[bytes]:
    choices: dict[int, _Choice] = {}

    def begin(index: int, nth: int, reply: int) -> Fields:
        echo = _echo(call, body, prompts[nth], nth, reply)
        choices[index] = _Choice(index, body, call.service.processor.tokenizer, echo)
        return choices[index].piece(*echo)

    async for nth, update in call.updates():
        index = nth * len(call.request_states[nth].replies) + update.index
        if index not in choices:
            echoed = await call.compose(partial(begin, index, nth, update.index))
            if body.echo:
                yield event(head | {"choices": [echoed]})
        if isinstance(update, Delta):
            piece = choices[index].piece(update.text, update.logprobs)
        else:
            piece = choices[index].piece("", [], update.finish_reason)
            piece |= await call.compose(partial(_prompt_logprobs, body, update))
        yield event(head | {"choices": [piece]})
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(call)})
    yield common.DONE


def _echo(call: Call, body: _Body, prompt: Any, nth: int, reply: int) -> _Echo:
    if not body.echo:
        return _Echo("", [])
    tokenizer: Tokenizer = call.service.processor.prompts.require_tokenizer()
    request_state: RequestState = call.request_states[nth]
    first = Logprob(
        request_state.prompt[0], token_bytes(tokenizer, request_state.prompt[0]), float("nan")
    )
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
    return _Echo(text, [first, *request_state.replies[reply].prompt_logprobs])


def _prompt_logprobs(body: _Body, done: Completion) -> Fields:
    """vLLM's form: by token id."""
    if body.prompt_logprobs is None:
        return {}

    def place(entry: Logprob) -> msgspec.Raw:
        ranked = [entry, *entry.top]
        return encoded(
            {e.token_id: {"logprob": e.logprob, "decoded_token": e.token} for e in ranked}
        )

    return {"prompt_logprobs": [None, *map(place, done.prompt_logprobs or ())]}


def _usage(call: Call) -> Fields:
    return common.usage(
        sum(len(request_state.prompt) for request_state in call.request_states), call.completions
    )
