"""The Messages routes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.results import Completion, Delta, Logprob, ToolCall, Usage
from jaxinfer.serve.anthropic.conversation import Conversation, signature
from jaxinfer.serve.blocks import BlockStream, Events, Kind
from jaxinfer.serve.bodies import Fields
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import MESSAGES
from jaxinfer.serve.generation import Generation, prompt_ids
from jaxinfer.serve.protocol import Option, OutputFormat
from jaxinfer.serve.wire import json_response, new_id, typed_event


class MessagesRequest(Conversation, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] = []
    output_format: OutputFormat | None = None
    temperature: Option[float] = None
    top_k: Option[int] = None
    top_p: Option[float] = None
    min_p: Option[float] = None
    seed: int | str | None = None
    ignore_eos: Option[bool] = None

    def options(self, processor: Processor) -> Options:
        if (self.thinking_budget or 0) >= self.max_tokens > 0:
            raise RequestError("thinking.budget_tokens must be less than max_tokens")
        format = self.output_config.format or self.output_format
        return self.prompt_options(processor).updated(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=format and format.required_schema("output_config.format"),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            num_return_sequences=1,
        )


async def create(call: Call) -> Response:
    body = await call.read(MessagesRequest, MESSAGES)
    await call.choose_by_label(body.model)
    generation = await Generation.start(call, [body.prompt], body.options)

    message: Fields = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.model or call.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage(generation.prompt_tokens, generation.cached_tokens, 0, 0)),
    }
    if body.stream:
        events = (typed_event(event) async for event in _events(generation, body, message))
        return call.stream(
            events,
            lambda failure: typed_event(failure.for_anthropic()),
            lambda: typed_event({"type": "ping"}),
        )
    ((_, done),) = await generation.complete()
    return json_response(
        message
        | {"content": _content(done, body), "usage": _usage(done.usage)}
        | _ending(done, body)
    )


async def count_tokens(call: Call) -> Response:
    body = await call.read(Conversation, unsupported={})
    await call.choose_by_label(body.model)
    ids = await prompt_ids(call, body.prompt, body.prompt_options)
    return json_response({"input_tokens": len(ids)})


def _content(done: Completion, body: MessagesRequest) -> list[Fields]:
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


def _ending(done: Completion, body: MessagesRequest) -> Fields:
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


async def _events(
    generation: Generation, body: MessagesRequest, message: Fields
) -> AsyncIterator[Fields]:
    yield {"type": "message_start", "message": message}
    blocks = _ContentBlocks(omits_thinking=body.omits_thinking)
    async for _, update in generation.updates():
        for event in blocks.add(update) if isinstance(update, Delta) else blocks.close():
            yield event
        if isinstance(update, Completion):
            yield {
                "type": "message_delta",
                "delta": _ending(update, body),
                "usage": _usage(update.usage),
            }
    yield {"type": "message_stop"}


class _ContentBlocks(BlockStream):
    def __init__(self, *, omits_thinking: bool) -> None:
        super().__init__()
        self._omits_thinking, self._hidden = omits_thinking, ""

    def on_open(self, kind: Kind, call: ToolCall | None) -> Events:
        if call:
            block = _use(call)
        elif kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        yield {"type": "content_block_start", "index": self.index, "content_block": block}

    def on_delta(self, kind: Kind, text: str, logprobs: Sequence[Logprob]) -> Events:
        if kind == "text":
            yield self._delta("text_delta", text=text)
        elif kind == "tool_call":
            yield self._delta("input_json_delta", partial_json=text)
        elif self._omits_thinking:
            self._hidden += text
        else:
            yield self._delta("thinking_delta", thinking=text)

    def on_close(self, kind: Kind) -> Events:
        if kind == "reasoning":
            yield self._delta("signature_delta", signature=signature(self._hidden))
        yield {"type": "content_block_stop", "index": self.index}

    def _delta(self, kind: str, **facts: Any) -> Fields:
        return {"type": "content_block_delta", "index": self.index, "delta": {"type": kind} | facts}
