"""The Messages routes."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.results import Completion, Delta, ToolCall, Usage
from jaxinfer.serve.anthropic.conversation import Conversation, signature
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import MESSAGES, refuse_unsupported
from jaxinfer.serve.openai.common import format_options
from jaxinfer.serve.wire import json_response, new_id, typed_event

_SAME_NAMES = ["temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos", "preserve_thinking"]
_SAME_NAMES += ["cache_salt"]


class _Body(Conversation, kw_only=True):
    max_tokens: int
    model: str = ""
    stop_sequences: list[str] = []
    stream: bool = False


async def create(call: Call) -> Response:
    fields = await call.read()
    refuse_unsupported(fields, MESSAGES)
    body = convert(fields, _Body)
    messages, options = body.read()
    if (options["thinking_budget"] or 0) >= body.max_tokens > 0:
        raise RequestError("thinking.budget_tokens must be less than max_tokens")
    options |= {name: fields.get(name) for name in _SAME_NAMES}
    options |= {
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "num_return_sequences": 1,
    }
    format = body.output_config.get("format") or fields.get("output_format")
    if body.model in call.service.settings.adapters:  # any other label stands for the model
        call.choose_model(body.model)
    await call.start([messages], options | format_options(format, "output_config.format"))

    message: Fields = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.model or call.service.model_id,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage(len(call.request_states[0].prompt), call.cached_tokens, 0, 0)),
    }
    if body.stream:
        events = (typed_event(event) async for event in _events(call, body, message))
        return call.stream(events, lambda failure: typed_event(failure.for_anthropic()))
    ((_, done),) = await call.complete()
    return json_response(
        message
        | {"content": _content(done, body), "usage": _usage(done.usage)}
        | _ending(done, body)
    )


async def count_tokens(call: Call) -> Response:
    fields = await call.read()
    ids = await call.tokenize(*convert(fields, Conversation).read(), fields.get("cache_salt"))
    return json_response({"input_tokens": len(ids)})


def _content(done: Completion, body: _Body) -> list[Fields]:
    shown, hidden = ("", done.reasoning) if body.omits_thinking else (done.reasoning, "")
    thinking = [{"type": "thinking", "thinking": shown, "signature": signature(hidden)}]
    text = [{"type": "text", "text": done.text}]
    return (
        thinking * bool(done.reasoning) + text * bool(done.text) + list(map(_use, done.tool_calls))
    )


def _use(call: ToolCall) -> Fields:
    given: Fields = {}
    with suppress(msgspec.DecodeError, RecursionError):  # as when max_tokens has cut it short
        given = msgspec.json.decode(call.arguments, type=Fields)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": given}


def _ending(done: Completion, body: _Body) -> Fields:
    reason = "stop_sequence" if done.stop_string else "end_turn"
    if done.finish_reason == "tool_calls":
        reason = "tool_use"
    elif done.finish_reason == "length":
        is_cut = done.usage.completion_tokens < body.max_tokens
        reason = "model_context_window_exceeded" if is_cut else "max_tokens"
    return {"stop_reason": reason, "stop_sequence": done.stop_string}


def _usage(usage: Usage) -> Fields:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


async def _events(call: Call, body: _Body, message: Fields) -> AsyncIterator[Fields]:
    yield {"type": "message_start", "message": message}
    blocks = _Blocks(omits_thinking=body.omits_thinking)
    async for _, update in call.updates():
        for event in blocks.add(update) if isinstance(update, Delta) else blocks.close():
            yield event
        if isinstance(update, Completion):
            yield {
                "type": "message_delta",
                "delta": _ending(update, body),
                "usage": _usage(update.usage),
            }
    yield {"type": "message_stop"}


class _Blocks:
    """Opens and closes content blocks as the deltas change their kind."""

    def __init__(self, *, omits_thinking: bool) -> None:
        self._index, self._kind = -1, ""
        self._omits_thinking, self._hidden = omits_thinking, ""

    def add(self, delta: Delta) -> Iterator[Fields]:
        if delta.reasoning:
            if self._kind != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            if self._omits_thinking:
                self._hidden += delta.reasoning
            else:
                yield self._delta("thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if self._kind != "text":
                yield from self._open({"type": "text", "text": ""})
            yield self._delta("text_delta", text=delta.text)
        for call in delta.tool_calls:
            if call.arguments:
                yield self._delta("input_json_delta", partial_json=call.arguments)
            else:
                yield from self._open(_use(call))

    def close(self) -> Iterator[Fields]:
        if self._kind == "thinking":
            yield self._delta("signature_delta", signature=signature(self._hidden))
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _open(self, block: Fields) -> Iterator[Fields]:
        yield from self.close()
        self._index, self._kind = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **facts: Any) -> Fields:
        return {
            "type": "content_block_delta",
            "index": self._index,
            "delta": {"type": kind} | facts,
        }
