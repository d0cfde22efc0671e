"""Completions: bare text in and out, with the prompt's logprobs that evaluation harnesses need."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.exchange import Exchange
from jaxinfer.results import Completion, Delta, Logprob
from jaxinfer.serve.bodies import Fields, convert, refuse_unsupported
from jaxinfer.serve.call import Call
from jaxinfer.serve.openai import common
from jaxinfer.serve.wire import event, json_response, new_id
from jaxinfer.text.tokenizer import Tokenizer, token_bytes

MAX_REPLIES = 512  # prompts times `n`
_DEFAULT_TOKENS = 16  # as OpenAI's


class _Body(common.Streaming):
    prompt: str | list[Any] = msgspec.field(default_factory=list)
    echo: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    num_return_sequences: int = 1


def _width(entry: Logprob) -> int:
    """How many characters begin in the token."""
    return sum(byte >> 6 != 0b10 for byte in entry.bytes)


@dataclass
class _Choice:
    """Writes the pieces of one choice, and keeps count of the text for their offsets."""

    index: int
    has_logprobs: bool
    length: int = 0

    @staticmethod
    def echoing(index: int, body: _Body, text: str, logprobs: Sequence[Logprob]) -> "_Choice":
        """A prompt's tokens may begin with more than its text does, such as BOS."""
        return _Choice(
            index, body.logprobs is not None, min(0, len(text) - sum(map(_width, logprobs)))
        )

    def piece(self, text: str, logprobs: Sequence[Logprob], reason: str | None = None) -> Fields:
        piece = {"index": self.index, "text": text, "logprobs": None, "finish_reason": reason}
        if not self.has_logprobs:
            return piece
        *offsets, self.length = accumulate(map(_width, logprobs), initial=self.length)
        # The prompt's first token has no logprob, which is NaN here and null in JSON.
        tops = [
            {t.token: t.logprob for t in reversed([*e.top, e])} if e.logprob <= 0 else None
            for e in logprobs
        ]
        return piece | {
            "logprobs": {
                "tokens": [entry.token for entry in logprobs],
                "token_logprobs": [entry.logprob for entry in logprobs],
                "top_logprobs": tops,
                "text_offset": [max(offset, 0) for offset in offsets],
            }
        }


async def create(call: Call) -> Response:
    fields = await call.read()
    call.choose_model(fields.get("model"))
    body = convert(fields, _Body)
    refuse_unsupported(fields, {"suffix": [""], "best_of": [body.n], "add_special_tokens": [True]})
    prompts = _prompts(body)
    call.service.pipeline.prompts.require_tokenizer()
    options = {"chat": False, "logprobs": body.logprobs} | common.read_options(fields)
    options.setdefault("max_tokens", call.service.settings.generation.max_tokens or _DEFAULT_TOKENS)
    wanted = [
        n for n in (body.prompt_logprobs, body.logprobs if body.echo else None) if n is not None
    ]
    await call.start(prompts, options | {"prompt_logprobs": max(wanted, default=None)})

    head = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time())}
    head["model"] = call.model
    if body.stream:
        return call.stream(_chunks(call, body, prompts, head), common.failure_event)
    choices = []
    for index, (nth, done) in enumerate(await call.complete()):
        text, logprobs = _echo(call, body, prompts[nth], nth, done.index)
        choice = _Choice.echoing(index, body, text, logprobs)
        piece = choice.piece(text + done.text, logprobs + (done.logprobs or []), done.finish_reason)
        choices.append(piece | _prompt_logprobs(body, done))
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
    async for nth, update in call.updates():
        index = nth * len(call.exchanges[nth].replies) + update.index
        if index not in choices:
            echo = _echo(call, body, prompts[nth], nth, update.index)
            choices[index] = _Choice.echoing(index, body, *echo)
            if body.echo:
                yield event(head | {"choices": [choices[index].piece(*echo)]})
        if isinstance(update, Delta):
            piece = choices[index].piece(update.text, update.logprobs)
        else:
            piece = choices[index].piece("", [], update.finish_reason) | _prompt_logprobs(
                body, update
            )
        yield event(head | {"choices": [piece]})
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(call)})
    yield common.DONE


def _echo(call: Call, body: _Body, prompt: Any, nth: int, reply: int) -> tuple[str, list[Logprob]]:
    if not body.echo:
        return "", []
    tokenizer: Tokenizer = call.service.pipeline.prompts.require_tokenizer()
    exchange: Exchange = call.exchanges[nth]
    first = Logprob(exchange.prompt[0], token_bytes(tokenizer, exchange.prompt[0]), float("nan"))
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
    return text, [first, *exchange.replies[reply].prompt_logprobs]


def _prompt_logprobs(body: _Body, done: Completion) -> Fields:
    """vLLM's form: by token id."""
    if body.prompt_logprobs is None:
        return {}
    places = [
        {e.token_id: {"logprob": e.logprob, "decoded_token": e.token} for e in [entry, *entry.top]}
        for entry in done.prompt_logprobs or ()
    ]
    return {"prompt_logprobs": [None, *places]}


def _usage(call: Call) -> Fields:
    return common.usage(sum(len(exchange.prompt) for exchange in call.exchanges), call.completions)
