"""OpenAI's Chat Completions, translated to and from the pipeline's requests."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from jaxinfer.errors import Error, RequestError
from jaxinfer.reply import Completion, Reply
from jaxinfer.serve.service import Service, service_of
from jaxinfer.serve.wire import describe_error, event, json_response, read_json

_OPTIONS = ["max_tokens", "temperature", "top_k", "top_p", "seed", "ignore_eos", "stop_token_ids"]

# Fields that would change the answer and are not supported, with the values that change nothing.
_UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [0] for name in ["presence_penalty", "frequency_penalty", "min_p", "min_tokens"]},
    **{name: [[]] for name in ["stop", "tools", "functions"]},
    **{name: [{}] for name in ["logit_bias", "chat_template_kwargs", "structured_outputs"]},
    **{name: ["auto", "none"] for name in ["tool_choice", "function_call"]},
    **{name: [] for name in ["reasoning_effort", "enable_thinking", "audio", "web_search_options"]},
    **{name: [] for name in ["guided_json", "guided_regex", "guided_choice", "guided_grammar"]},
    **{name: [] for name in ["json_schema", "regex", "choice", "grammar", "allowed_token_ids"]},
    **{name: [False] for name in ["echo", "continue_final_message", "use_beam_search"]},
    **{name: [True] for name in ["add_generation_prompt", "skip_special_tokens"]},
    "bad_words": [[]],
    "repeat_penalty": [1],
    "n": [1],
    "repetition_penalty": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


async def chat_completions(request: Request) -> Response:
    service = service_of(request)
    fields = await read_json(request, service.settings.max_request_size)
    try:
        body = msgspec.convert(fields, _Body)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    service.check_model(body.model or service.model_id)
    reply = await service.prepare(body.messages, _options(fields))

    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": service.model_id,
    }
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        chunks = _chunks(service, reply, head | {"object": "chat.completion.chunk"}, with_usage)
        return StreamingResponse(chunks, 200, {"cache-control": "no-cache"}, "text/event-stream")
    done = await service.complete(reply, request)
    message = {"role": "assistant", "content": done.text} | _reasoning(done.reasoning)
    choices = _choices(message=message, finish_reason=done.finish_reason)
    return json_response(head | {"object": "chat.completion", "usage": _usage(done)} | choices)


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    for name, harmless in _UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise RequestError(f"{name} is not supported yet")
    options = {name: fields.get(name) for name in _OPTIONS}
    if fields.get("max_completion_tokens") is not None:
        options["max_tokens"] = fields["max_completion_tokens"]
    return options


async def _chunks(
    service: Service, reply: Reply, head: dict[str, Any], with_usage: bool
) -> AsyncIterator[bytes]:
    yield event(head | _choices(delta={"role": "assistant", "content": ""}))
    try:
        async with aclosing(service.stream(reply)) as deltas:
            async for delta in deltas:
                content = {"content": delta.text} if delta.text else {}
                yield event(head | _choices(delta=content | _reasoning(delta.reasoning)))
    except Error as error:
        yield event(describe_error(error)[1])
        return
    done = reply.completion()
    yield event(head | _choices(delta={}, finish_reason=done.finish_reason))
    if with_usage:
        yield event(head | {"choices": [], "usage": _usage(done)})
    yield b"data: [DONE]\n\n"


def _reasoning(text: str) -> dict[str, str]:
    return {"reasoning_content": text} if text else {}


def _choices(**fields: Any) -> dict[str, Any]:
    return {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | fields]}


def _usage(done: Completion) -> dict[str, Any]:
    usage = done.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
