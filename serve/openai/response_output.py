"""A reply as a Response's output items, and as the events that build them."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.results import Completion, Logprob, ToolCall
from jaxinfer.serve.blocks import BlockStream, Events, Kind
from jaxinfer.serve.bodies import Fields
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.openai.common import described


class ResponseBuilder(BlockStream):
    def __init__(self, response: Fields, functions: Mapping[str, Fields]) -> None:
        super().__init__()
        self.response, self._functions = response, functions
        self._output: list[Fields] = response["output"]
        self._closing_status, self._count = "completed", -1

    def begin(self) -> Events:
        yield self._event("created", response=self.response)
        yield self.progress()

    def progress(self) -> Fields:
        return self._event("in_progress", response=self.response)

    def finish(self, done: Completion) -> Events:
        """Leaves `response` final. `ending` then gives the last event."""
        self._closing_status = status = (
            "incomplete" if done.finish_reason == "length" else "completed"
        )
        if not self._output:
            yield from self.open("text")
        yield from self.close()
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

    def fail(self, failure: Failure) -> Events:
        error = failure.for_openai("input")["error"]
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        if failure.overflow:
            code = error["code"]
            yield self._event("error", error=error) | {"type": "error"}
        self.response |= {"status": "failed", "error": {"code": code, "message": error["message"]}}
        yield self.ending()

    def ending(self) -> Fields:
        return self._event(self.response["status"], response=self.response)

    def on_open(self, kind: Kind, call: ToolCall | None) -> Events:
        if call:
            function = self._functions.get(call.name, {"name": call.name})
            names = {key: function[key] for key in ("name", "namespace") if function.get(key)}
            item: Fields = {"type": "function_call", "call_id": call.id, "arguments": ""} | names
            yield self._add_item("fc", item)
        elif kind == "reasoning":
            yield self._add_item("rs", {"type": "reasoning", "summary": [], "content": []})
            yield self._add_part({"type": "reasoning_text", "text": ""})
        else:
            yield self._add_item("msg", {"type": "message", "role": "assistant", "content": []})
            yield self._add_part(
                {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            )

    def on_delta(self, kind: Kind, text: str, logprobs: Sequence[Logprob]) -> Events:
        if kind == "tool_call":
            self._output[-1]["arguments"] += text
            yield self._about_item("function_call_arguments.delta", delta=text)
            return
        (part,) = self._output[-1]["content"]
        part["text"] += text
        event = self._about_item(f"{part['type']}.delta", content_index=0, delta=text)
        if kind == "text":
            event["logprobs"] = list(map(described, logprobs))
            part["logprobs"] += event["logprobs"]
        yield event

    def on_close(self, kind: Kind) -> Events:
        item = self._output[-1]
        item["status"] = self._closing_status
        if kind == "tool_call":
            yield self._about_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            facts = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **facts)
            yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=self.index, item=item)

    def _add_item(self, prefix: str, item: Fields) -> Fields:
        id = f"{prefix}_{self.response['id'].removeprefix('resp_')}_{self.index}"
        self._output.append(item := item | {"id": id, "status": "in_progress"})
        return self._event("output_item.added", output_index=self.index, item=item)

    def _add_part(self, part: Fields) -> Fields:
        self._output[-1]["content"].append(part)
        return self._about_item("content_part.added", content_index=0, part=part)

    def _about_item(self, kind: str, **facts: Any) -> Fields:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=self.index, **facts)

    def _event(self, kind: str, **facts: Any) -> Fields:
        self._count += 1
        return {"type": f"response.{kind}", "sequence_number": self._count} | facts
