"""The Responses routes."""

import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from starlette.responses import Response

from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.results import Delta
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.fields import RESPONSES, only, refuse_unsupported
from jaxinfer.serve.json_limits import check_values
from jaxinfer.serve.openai import common
from jaxinfer.serve.openai.response_input import as_messages, full_name, read_functions, read_items
from jaxinfer.serve.openai.response_output import ResponseBuilder
from jaxinfer.serve.openai.store import Record
from jaxinfer.serve.openai.truncation import truncated
from jaxinfer.serve.wire import json_response, new_id, typed_event

_ECHOED = """
    instructions previous_response_id max_output_tokens temperature top_p top_logprobs reasoning
    text metadata
"""


class _Body(msgspec.Struct):
    input: str | list[Fields] = msgspec.field(default_factory=list)
    instructions: str = ""
    previous_response_id: str = ""
    tools: list[Fields] = []
    tool_choice: str | Fields = "auto"
    parallel_tool_calls: bool = True
    reasoning: Fields = {}
    text: Fields = {}
    include: list[str] = []
    metadata: dict[str, str] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: Fields = {}
    store: bool | None = None
    stream: bool = False


class _Page(msgspec.Struct):
    after: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Asked(NamedTuple):
    body: _Body
    items: list[Fields]
    functions: dict[str, Fields]
    options: Fields

    async def messages(self, call: Call, options: Fields) -> list[Fields]:
        return await call.aside(partial(self._messages, call.service.processor), options)

    def _messages(self, processor: Processor, options: Fields) -> list[Fields]:
        check_values(self.items, "the conversation")  # stored items come on top of the body's
        body = self.body
        instructions = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        messages = instructions + as_messages(self.items)
        messages = common.with_purpose(messages, body.text.get("format"))
        return truncated(processor, messages, options) if body.truncation == "auto" else messages


def _conversation(call: Call, body: _Body) -> tuple[list[Fields], Any]:
    """Its items, and the `preserve_thinking` of the response before it."""
    store, items, preserves, referred = call.service.responses, [], None, 0

    def stored(id: str) -> Fields:
        nonlocal referred
        referred += len(item := store.find_output(id))
        if referred > call.service.settings.server.max_request_size:
            raise RequestError("the items that input refers to exceed server.max_request_size")
        return msgspec.json.decode(item)

    if body.previous_response_id:
        call.extend_body((previous := store.get(body.previous_response_id)).size)
        items, preserves = previous.conversation(), previous.preserve_thinking
    if not (items := items + read_items(body.input, stored)):
        raise RequestError("input is needed")
    call.extend_body(referred)
    return items, preserves


def _read(call: Call, fields: Fields) -> _Asked:
    call.choose_model(fields.get("model"))
    refuse_unsupported(fields, RESPONSES)
    body = convert(fields, _Body)
    items, preserves = _conversation(call, body)

    if (context := body.reasoning.get("context")) in ("current_turn", "all_turns"):
        is_able = call.service.processor.prompts.chat.can_keep_reasoning
        preserves = False if context == "current_turn" else is_able or None

    functions, choice = read_functions(body.tools), body.tool_choice
    if isinstance(choice, dict) and isinstance(choice.get("name"), str):
        choice = {"name": full_name(choice)}
    same = ("chat_template_kwargs", "thinking_budget", "cache_salt")
    described = ("description", "parameters", "strict")
    options = {name: fields.get(name) for name in same} | {
        "tools": [
            {"name": n} | {key: f.get(key) for key in described} for n, f in functions.items()
        ],
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.get("effort"),
        "thinking": fields.get("enable_thinking"),
        "preserve_thinking": fields.get("preserve_thinking", preserves),
    }
    return _Asked(body, items, functions, options)


async def create(call: Call) -> Response:
    fields = await call.read()
    asked, store = _read(call, fields), call.service.responses
    body, options = asked.body, asked.options | common.read_options(fields)
    options |= common.format_options(body.text.get("format"), "text.format")
    options["max_tokens"] = fields.get("max_output_tokens", options.get("max_tokens"))
    if prewarms := body.prompt_cache_options.get("prewarm"):
        options["max_tokens"] = 0
    if "message.output_text.logprobs" in body.include or fields.get("top_logprobs"):
        options |= {"logprobs": True, "top_logprobs": fields.get("top_logprobs")}

    response = {name: fields.get(name) for name in _ECHOED.split()} | {
        "id": (id := new_id("resp_")),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": body.truncation,
        "store": store.is_on if body.store is None else body.store,
    }
    record = partial(Record.of, response, asked.items, options["preserve_thinking"])
    if response["store"]:
        store.check(record())
    await call.start([await asked.messages(call, options)], options | {"num_return_sequences": 1})

    builder = ResponseBuilder(response, asked.functions)

    async def events() -> AsyncIterator[Fields]:
        for event in builder.begin():
            yield event
        async for _, update in call.updates():
            if prewarms and not isinstance(update, Delta):
                update = replace(update, finish_reason="stop")
            for event in (
                builder.add(update) if isinstance(update, Delta) else builder.finish(update)
            ):
                yield event
        if response["store"]:
            store.put(id, record())
        yield builder.ending()

    def on_failure(failure: Failure) -> bytes:
        builder.fail(failure)
        return typed_event(builder.ending())

    if body.stream:
        return call.stream((typed_event(event) async for event in events()), on_failure)
    async for _ in events():
        pass
    return json_response(response)


async def count_tokens(call: Call) -> Response:
    asked = _read(call, await call.read())
    messages = await asked.messages(call, asked.options)
    ids = await call.tokenize(messages, asked.options, asked.options["cache_salt"])
    return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})


async def retrieve(call: Call) -> Response:
    refuse_unsupported(dict(call.request.query_params), {"stream": only("false")})
    return json_response(call.service.responses.get(call.request.path_params["id"]).response)


async def delete(call: Call) -> Response:
    call.service.responses.delete(id := call.request.path_params["id"])
    return json_response({"id": id, "object": "response", "deleted": True})


async def input_items(call: Call) -> Response:
    query: Fields = dict(call.request.query_params)
    if str(limit := query.get("limit")).isdecimal():
        query["limit"] = int(str(limit)[:9])
    page, record = convert(query, _Page), call.service.responses.get(call.request.path_params["id"])
    items = msgspec.json.decode(record.inputs)
    items = items if page.order == "asc" else items[::-1]
    if page.after:
        if page.after not in (ids := [item["id"] for item in items]):
            raise RequestError("after is not the id of one of the items")
        items = items[len(ids) - ids[::-1].index(page.after) :]
    shown = items[: page.limit]
    first, last = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
    listing = {"object": "list", "data": shown, "first_id": first, "last_id": last}
    return json_response(listing | {"has_more": len(items) > page.limit})
