"""Chat Completions."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.responses import Response

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.results import Completion, Delta, Logprob, ToolCall
from jaxinfer.serve.bodies import Fields, no_media
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import CHAT
from jaxinfer.serve.generation import Generation
from jaxinfer.serve.openai import common
from jaxinfer.serve.protocol import Option, first, thinking_options
from jaxinfer.serve.wire import event, json_response, new_id


class _Thinking(Struct):
    type: str
    budget_tokens: Option[int] = None


class _Reasoning(Struct):
    effort: str | None = None
    enabled: Option[bool] = None


class ChatRequest(common.ChoicesRequest, kw_only=True):
    messages: Annotated[list[Fields], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: Option[bool] = None
    chat_template_kwargs: Fields | None = None
    logprobs: Option[bool | int] = None
    top_logprobs: Option[int] = None

    tools: list[Fields] | None = None
    tool_choice: str | Fields | None = None
    parallel_tool_calls: Option[bool] = None

    reasoning: _Reasoning | bool | str | None = None  # only an object acts
    reasoning_effort: str | None = None
    thinking: Option[_Thinking | bool] = None
    enable_thinking: Option[bool] = None
    preserve_thinking: Option[bool] = None
    thinking_budget: Option[int] = None
    reasoning_budget_tokens: int | None = None  # llama.cpp's, where -1 is none and 0 is off
    thinking_budget_tokens: int | None = None  # its other name

    def prompt(self) -> list[Fields]:
        if not self.add_generation_prompt and not self.continue_final_message:
            raise RequestError("add_generation_prompt = false needs continue_final_message")
        for index, message in enumerate(self.messages):
            for part in message["content"] if isinstance(message.get("content"), list) else ():
                if isinstance(part, dict) and part.get("type") == "file":
                    raise no_media(f"a part of messages[{index}]")
        return common.with_purpose(self.messages, self.response_format)

    def prompt_options(self, processor: Processor) -> Options:
        """Those that counting its tokens needs too."""
        thinking, budget = self._thinking()
        reasoning = self.reasoning if isinstance(self.reasoning, _Reasoning) else _Reasoning()
        options = thinking_options(
            processor,
            thinking=first(reasoning.enabled, thinking),
            budget=budget,
            effort=first(reasoning.effort, self.reasoning_effort),
            template_kwargs=self.chat_template_kwargs,
        ).updated(
            preserve_thinking=self.preserve_thinking,
            continue_final_message=self.continue_final_message,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            cache_salt=self.cache_salt,
        )
        return self.with_truncation(options)

    def options(self, processor: Processor) -> Options:
        return self.with_decoding(self.prompt_options(processor)).updated(
            logprobs=self.logprobs, top_logprobs=first(self.top_logprobs, self.n_probs)
        )

    def _thinking(self) -> tuple[bool | str | None, Option[int]]:
        """Whether to think, and the budget."""
        tokens = first(self.reasoning_budget_tokens, self.thinking_budget_tokens)
        budget = self.thinking_budget if tokens in (None, -1, 0) else tokens
        if tokens == 0:
            return False, budget
        if isinstance(given := self.thinking, _Thinking):
            switch = {"enabled": True, "disabled": False}.get(given.type, given.type)
            return switch, first(given.budget_tokens, budget)
        return first(given, self.enable_thinking), budget


async def create(call: Call) -> Response:
    body = await call.read(ChatRequest, CHAT)
    await call.choose_model(body.model)
    body.check_best_of()
    generation = await Generation.start(call, [body.prompt()], body.options)

    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": call.model}
    if body.stream:
        chunks = _chunks(generation, body, head | {"object": "chat.completion.chunk"})
        return call.stream(chunks, common.failure_event)
    replies = await generation.complete()
    choices = await generation.compose(
        lambda: [_choice(done) | body.token_ids(token_ids=done.token_ids) for _, done in replies]
    )
    answer = {"object": "chat.completion", "choices": choices}
    answer |= body.token_ids(prompt_token_ids=generation.states[0].prompt)
    return json_response(head | answer | _totals(generation))


def _choice(done: Completion) -> Fields:
    message = done.message | {"content": done.text or (None if done.tool_calls else "")}
    return {
        "index": done.index,
        "message": message,
        "logprobs": None if done.text_logprobs is None else _logprobs(done.text_logprobs),
        "finish_reason": done.finish_reason,
    }


async def _chunks(generation: Generation, body: ChatRequest, head: Fields) -> AsyncIterator[bytes]:
    def chunk(index: int, delta: Fields, **more: Any) -> Fields:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return head | {"choices": [choice | more]}

    for index in range(len(generation.states[0].replies)):
        ids = {} if index else body.token_ids(prompt_token_ids=generation.states[0].prompt)
        yield event(chunk(index, {"role": "assistant", "content": ""}) | ids)
    async for _, update in generation.updates():
        if isinstance(update, Completion):
            ids = body.token_ids(token_ids=update.token_ids)
            yield event(chunk(update.index, {}, finish_reason=update.finish_reason, **ids))
        else:
            logprobs = _logprobs(update.text_logprobs) if update.text_logprobs else None
            yield event(chunk(update.index, _delta(update), logprobs=logprobs))
    if body.stream_options.include_usage:
        yield event(head | {"choices": []} | _totals(generation))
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


def _totals(generation: Generation) -> Fields:
    return {"usage": common.usage(generation), "timings": common.timings(generation.completions[0])}
