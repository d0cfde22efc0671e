"""Chat Completions."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.results import Completion, Delta, Logprob, ToolCall
from jaxinfer.serve.bodies import Fields, convert, no_media
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import CHAT, only, refuse_unsupported
from jaxinfer.serve.openai import common
from jaxinfer.serve.wire import event, json_response, new_id

_SAME_NAMES = """
    tools tool_choice parallel_tool_calls chat_template_kwargs continue_final_message
    reasoning_effort preserve_thinking thinking_budget
"""


class _Conversation(msgspec.Struct):
    messages: Annotated[list[Fields], msgspec.Meta(min_length=1)]
    add_generation_prompt: bool = True


async def create(call: Call) -> Response:
    fields = await call.read()
    call.choose_model(fields.get("model"))
    refuse_unsupported(fields, CHAT | {"best_of": only(fields.get("n", 1))})
    streaming, (messages, options) = convert(fields, common.Streaming), read_conversation(fields)
    options["logprobs"] = fields.get("logprobs")
    options["top_logprobs"] = fields.get("top_logprobs", fields.get("n_probs"))
    await call.start([messages], options | common.read_options(fields))

    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": call.model}
    if streaming.stream:
        chunks = _chunks(call, head | {"object": "chat.completion.chunk"}, streaming)
        return call.stream(chunks, common.failure_event)
    replies = await call.complete()
    choices = await call.compose(lambda: [_choice(done) for _, done in replies])
    return json_response(head | {"object": "chat.completion", "choices": choices} | _totals(call))


def read_conversation(fields: Fields) -> tuple[list[Fields], Fields]:
    """The messages, and the options that shape the prompt."""
    body = convert(fields, _Conversation)
    options = {name: fields.get(name) for name in _SAME_NAMES.split()}
    if not body.add_generation_prompt and not options["continue_final_message"]:
        raise RequestError("add_generation_prompt = false needs continue_final_message")
    for index, message in enumerate(body.messages):
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type") == "file":
                raise no_media(f"a part of messages[{index}]")
    budget = fields.get("reasoning_budget_tokens", fields.get("thinking_budget_tokens", -1))
    if budget not in (-1, 0):  # llama.cpp's
        options["thinking_budget"] = budget
    match False if budget == 0 else fields.get("thinking", fields.get("enable_thinking")):
        case {"type": "enabled" | "disabled" as kind, **rest}:
            options["thinking"] = kind == "enabled"
            options["thinking_budget"] = rest.get("budget_tokens", options["thinking_budget"])
        case thinking:
            options["thinking"] = thinking
    if isinstance(reasoning := fields.get("reasoning"), dict):
        options["reasoning_effort"] = reasoning.get("effort", options["reasoning_effort"])
        options["thinking"] = reasoning.get("enabled", options["thinking"])
    return common.with_purpose(body.messages, fields.get("response_format")), options


def _choice(done: Completion) -> Fields:
    message = done.message | {"content": done.text or (None if done.tool_calls else "")}
    return {
        "index": done.index,
        "message": message,
        "logprobs": None if done.text_logprobs is None else _logprobs(done.text_logprobs),
        "finish_reason": done.finish_reason,
    }


async def _chunks(call: Call, head: Fields, streaming: common.Streaming) -> AsyncIterator[bytes]:
    def chunk(index: int, delta: Fields, **more: Any) -> Fields:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return head | {"choices": [choice | more]}

    for index in range(len(call.request_states[0].replies)):
        yield event(chunk(index, {"role": "assistant", "content": ""}))
    async for _, update in call.updates():
        if isinstance(update, Completion):
            yield event(chunk(update.index, {}, finish_reason=update.finish_reason))
        else:
            logprobs = _logprobs(update.text_logprobs) if update.text_logprobs else None
            yield event(chunk(update.index, _delta(update), logprobs=logprobs))
    if streaming.stream_options.include_usage:
        yield event(head | {"choices": []} | _totals(call))
    yield common.DONE


def _delta(delta: Delta) -> Fields:
    calls = list(map(_call_piece, delta.tool_calls))
    parts = {"reasoning_content": delta.reasoning, "content": delta.text, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _call_piece(call: ToolCall) -> Fields:
    if call.arguments:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": ""}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprobs(logprobs: Sequence[Logprob]) -> Fields:
    return {"content": list(map(common.described, logprobs)), "refusal": None}


def _totals(call: Call) -> Fields:
    """The timings have llama.cpp's names."""
    prompt, first = len(call.request_states[0].prompt), call.completions[0]
    tokens, timings = first.usage.completion_tokens, first.timings
    return {
        "usage": common.usage(prompt, call.completions),
        "timings": {
            "cache_n": first.usage.cached_tokens,
            "prompt_n": prompt - first.usage.cached_tokens,
            "prompt_ms": 1000 * timings.prefill,
            "predicted_n": tokens,
            "predicted_ms": 1000 * timings.decode,
            "predicted_per_second": max(tokens - 1, 0) / timings.decode,
            "draft_n": timings.drafted_tokens,
            "draft_n_accepted": timings.accepted_tokens,
        },
    }
