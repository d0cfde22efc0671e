"""The Responses routes."""

import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Literal

import msgspec
from starlette.responses import Response

from jaxinfer.config import Options
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.results import Delta
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.fields import RESPONSES, only, refuse_unsupported
from jaxinfer.serve.generation import Generation, prompt_ids
from jaxinfer.serve.json_limits import check_values
from jaxinfer.serve.openai import common
from jaxinfer.serve.openai.response_input import (
    allowed_names,
    as_messages,
    full_name,
    read_functions,
    read_items,
    truncated,
)
from jaxinfer.serve.openai.response_output import ResponseBuilder
from jaxinfer.serve.openai.store import Record
from jaxinfer.serve.protocol import Option, OutputFormat, first, thinking_options
from jaxinfer.serve.wire import comment, json_response, new_id, typed_event


class _CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class ResponsesRequest(common.OpenAIRequest):
    """Its objects are mostly left as they came, as a response repeats them."""

    input: str | list[Fields] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Fields | None = None

    tools: list[Fields] = []
    tool_choice: str | Fields = "auto"
    parallel_tool_calls: bool = True

    reasoning: Fields | None = None
    enable_thinking: Option[bool] = None
    preserve_thinking: Option[bool] = None
    thinking_budget: Option[int] = None

    max_output_tokens: Option[int] = None
    text: Fields | None = None
    include: list[str] = []
    top_logprobs: Option[int] = None
    prompt_cache_options: _CacheOptions = msgspec.field(default_factory=_CacheOptions)
    metadata: dict[str, str] | None = None
    store: bool | None = None

    @cached_property
    def functions(self) -> dict[str, Fields]:
        return read_functions(self.tools)

    @cached_property
    def format(self) -> OutputFormat | None:
        given = (self.text or {}).get("format")
        return None if given is None else convert(given, OutputFormat, "text.format")

    @property
    def token_limit(self) -> Option[int]:
        if self.prompt_cache_options.prewarm:
            return 0
        return first(self.max_output_tokens, super().token_limit)

    def prompt(self, processor: Processor, items: list[Fields], room: Option[int]) -> list[Fields]:
        """`room` is what truncation is to leave for the reply."""
        check_values(items, "the conversation")  # stored items come on top of the body's
        instructions = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        messages = common.with_purpose(instructions + as_messages(items), self.format)
        if self.truncation == "disabled":
            return messages
        return truncated(processor, messages, self.prompt_options(processor), room)

    def prompt_options(self, processor: Processor) -> Options:
        """Those that counting its tokens needs too."""
        choice = self.tool_choice
        if isinstance(choice, dict) and isinstance(choice.get("name"), str):
            choice = {"name": full_name(choice)}
        elif isinstance(choice, dict) and isinstance(listed := choice.get("tools"), list):
            choice = choice | {"tools": allowed_names(listed, self.functions)}
        tools = [
            {"name": name} | {key: tool.get(key) for key in ("description", "parameters", "strict")}
            for name, tool in self.functions.items()
        ]
        options = thinking_options(
            processor,
            thinking=self.enable_thinking,
            budget=self.thinking_budget,
            effort=(self.reasoning or {}).get("effort"),
            template_kwargs=self.chat_template_kwargs,
        ).updated(
            preserve_thinking=self.preserve_thinking,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            cache_salt=self.cache_salt,
        )
        return self.with_truncation(options)

    def options(self, processor: Processor) -> Options:
        options = self.with_decoding(self.prompt_options(processor)).updated(
            json_schema=self.format and self.format.required_schema("text.format"),
            num_return_sequences=1,
        )
        if "message.output_text.logprobs" in self.include or self.top_logprobs:
            return options.updated(logprobs=True, top_logprobs=self.top_logprobs)
        return options

    def echoed(self) -> Fields:
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "reasoning": self.reasoning,
            "text": self.text,
            "metadata": self.metadata,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": self.truncation,
        }


class _Page(msgspec.Struct):
    after: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def _read(call: Call) -> tuple[ResponsesRequest, list[Fields]]:
    """The request and all its items, with what it takes over from stored responses."""
    body = await call.read(ResponsesRequest, RESPONSES)
    await call.choose_model(body.model)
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

    if (context := (body.reasoning or {}).get("context")) in ("current_turn", "all_turns"):
        is_able = call.processor.prompts.chat.can_keep_reasoning
        preserves = False if context == "current_turn" else is_able or None
    body.preserve_thinking = first(body.preserve_thinking, preserves)
    return body, items


async def create(call: Call) -> Response:
    (body, items), store = await _read(call), call.service.responses
    response: Fields = body.echoed() | {
        "id": (id := new_id("resp_")),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "store": store.is_on if body.store is None else body.store,
    }
    builder = ResponseBuilder(response, body.functions)
    record = partial(Record.of, response, items, body.preserve_thinking)
    if response["store"]:
        store.check(record())
    processor = call.processor
    prompt = await call.preprocess(partial(body.prompt, processor, items, body.token_limit))
    try:
        generation: Generation | Exception = await Generation.start(call, [prompt], body.options)
    except ContextLengthError as error:  # OpenAI reports it in the stream, where Codex looks for it
        generation = error

    async def events() -> AsyncIterator[Fields]:
        for event in builder.begin():
            yield event
        if isinstance(generation, Exception):
            raise generation
        async for _, update in generation.updates():
            if body.prompt_cache_options.prewarm and not isinstance(update, Delta):
                update = replace(update, finish_reason="stop")
            for event in (
                builder.add(update) if isinstance(update, Delta) else builder.finish(update)
            ):
                yield event
        if response["store"]:
            store.put(id, record())
        yield builder.ending()

    def on_failure(failure: Failure) -> bytes:
        return b"".join(map(typed_event, builder.fail(failure)))

    def heartbeat() -> bytes:
        """Codex takes no notice of a comment."""
        return typed_event(builder.progress()) if response["status"] == "in_progress" else comment()

    if body.stream:
        return call.stream((typed_event(event) async for event in events()), on_failure, heartbeat)
    async for _ in events():
        pass
    return json_response(response)


async def count_tokens(call: Call) -> Response:
    body, items = await _read(call)
    prompt = await call.preprocess(partial(body.prompt, call.processor, items, None))
    ids = await prompt_ids(call, prompt, body.prompt_options)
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
