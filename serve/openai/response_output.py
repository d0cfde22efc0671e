"""A reply as a Response's output items, and as the events that build them."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxinfer.results import Completion, Delta, ToolCall
from jaxinfer.serve.bodies import Fields
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.openai.common import described

Events = Iterator[Fields]  # each must be sent before the next is made, as they share their items


class ResponseBuilder:
    def __init__(self, response: Fields, functions: Mapping[str, Fields]) -> None:
        self.response, self._functions = response, functions
        self._output: list[Fields] = response["output"]
        self._open: Fields | None = None
        self._count = -1

    def begin(self) -> Events:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def add(self, delta: Delta) -> Events:
        if delta.reasoning:
            if not self._is_open("reasoning"):
                part = {"type": "reasoning_text", "text": ""}
                yield from self._start(
                    "rs", {"type": "reasoning", "summary": [], "content": []}, part
                )
            yield self._extend("reasoning_text", delta.reasoning)
        if delta.text or (delta.text_logprobs and self._is_open("message")):
            if not self._is_open("message"):
                yield from self._start_message()
            logprobs = list(map(described, delta.text_logprobs))
            self._output[-1]["content"][0]["logprobs"] += logprobs
            yield self._extend("output_text", delta.text) | {"logprobs": logprobs}
        for call in delta.tool_calls:
            yield from self._add_call(call)

    def finish(self, done: Completion) -> Events:
        """Leaves `response` final. `ending` then gives the last event."""
        status = "incomplete" if done.finish_reason == "length" else "completed"
        if not self._output:
            yield from self._start_message()
        yield from self._close(status)
        usage = done.usage
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def fail(self, failure: Failure) -> None:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": failure.message}}

    def ending(self) -> Fields:
        return self._event(self.response["status"], response=self.response)

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _start_message(self) -> Events:
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        return self._start("msg", {"type": "message", "role": "assistant", "content": []}, part)

    def _start(self, prefix: str, item: Fields, part: Fields | None = None) -> Events:
        yield from self._close("completed")
        id = f"{prefix}_{self.response['id'].removeprefix('resp_')}_{len(self._output)}"
        self._open = item = item | {"id": id, "status": "in_progress"}
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        if part:
            item["content"].append(part)
            yield self._about_item("content_part.added", content_index=0, part=part)

    def _extend(self, kind: str, text: str) -> Fields:
        self._output[-1]["content"][0]["text"] += text
        return self._about_item(f"{kind}.delta", content_index=0, delta=text)

    def _add_call(self, call: ToolCall) -> Events:
        if call.arguments:
            self._output[-1]["arguments"] += call.arguments
            yield self._about_item("function_call_arguments.delta", delta=call.arguments)
            return
        function = self._functions.get(call.name, {"name": call.name})
        names = {key: function[key] for key in ("name", "namespace") if function.get(key)}
        yield from self._start(
            "fc", {"type": "function_call", "call_id": call.id, "arguments": ""} | names
        )

    def _close(self, status: str) -> Events:
        if (item := self._open) is None:
            return
        self._open, item["status"] = None, status
        if item["type"] == "function_call":
            yield self._about_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            facts = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **facts)
            yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _about_item(self, kind: str, **facts: Any) -> Fields:
        return self._event(
            kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **facts
        )

    def _event(self, kind: str, **facts: Any) -> Fields:
        self._count += 1
        return {"type": f"response.{kind}", "sequence_number": self._count} | facts
