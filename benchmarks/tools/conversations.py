"""One task's conversation, in each official client, and with the prompt of the model's card."""

import json
import re
from pathlib import Path
from typing import Any, Protocol

import anthropic
import openai
from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment

from benchmarks.tools.functions import definition
from benchmarks.tools.tasks import Call, Task

MOST_TOKENS = 128


class Conversation(Protocol):
    def __init__(self, url: str, model: str, task: Task) -> None: ...

    def reply(self) -> tuple[str, list[Call]]: ...

    def add(self, text: str, calls: list[Call], results: list[str]) -> None: ...


class Chat:
    def __init__(self, url: str, model: str, task: Task) -> None:
        self.client: Any = openai.OpenAI(base_url=url, api_key="unused")
        self.messages: list[Any] = [{"role": "user", "content": task.question}]
        self.tools = list(map(definition, task.functions))
        self.usual = {"model": model, "temperature": 0}

    def ids(self, calls: list[Call]) -> list[tuple[str, str, str]]:
        """Each with its name and arguments."""
        return [
            (f"call_{len(self.messages)}_{n}", call.name, json.dumps(call.arguments))
            for n, call in enumerate(calls)
        ]

    def complete(self, **more: Any) -> Any:
        create = self.client.chat.completions.create
        reply = create(messages=self.messages, max_tokens=MOST_TOKENS, **self.usual, **more)
        return reply.choices[0].message

    def reply(self) -> tuple[str, list[Call]]:
        said = self.complete(tools=[{"type": "function", "function": its} for its in self.tools])
        return said.content or "", [_call(its.function) for its in said.tool_calls or ()]

    def add(self, text: str, calls: list[Call], results: list[str]) -> None:
        named = self.ids(calls)
        made = [{"id": id, "function": {"name": name, "arguments": its}} for id, name, its in named]
        self.messages.append({"role": "assistant", "content": text, "tool_calls": made})
        for (id, *_), result in zip(named, results, strict=True):
            self.messages.append({"role": "tool", "tool_call_id": id, "content": result})


def _call(function: Any) -> Call:
    try:
        return Call(function.name, json.loads(function.arguments))
    except ValueError:  # at the length limit
        return Call(function.name, {})


class Responses(Chat):
    def reply(self) -> tuple[str, list[Call]]:
        tools = [{"type": "function"} | its for its in self.tools]
        reply = self.client.responses.create(
            input=self.messages, tools=tools, max_output_tokens=MOST_TOKENS, **self.usual
        )
        return reply.output_text, [
            _call(its) for its in reply.output if its.type == "function_call"
        ]

    def add(self, text: str, calls: list[Call], results: list[str]) -> None:
        named = self.ids(calls)
        self.messages += [{"role": "assistant", "content": text}] * bool(text)
        for id, name, its in named:
            self.messages.append(
                {"type": "function_call", "call_id": id, "name": name, "arguments": its}
            )
        for (id, *_), result in zip(named, results, strict=True):
            self.messages.append({"type": "function_call_output", "call_id": id, "output": result})


class Messages(Chat):
    def __init__(self, url: str, model: str, task: Task) -> None:
        super().__init__(url, model, task)
        self.client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="unused")
        for tool in self.tools:
            tool["input_schema"] = tool.pop("parameters")

    def reply(self) -> tuple[str, list[Call]]:
        blocks = self.client.messages.create(
            model="any",
            messages=self.messages,
            tools=self.tools,
            max_tokens=MOST_TOKENS,
            extra_body={"temperature": 0},
        ).content
        text = "".join(its.text for its in blocks if its.type == "text")
        return text, [Call(its.name, its.input) for its in blocks if its.type == "tool_use"]

    def add(self, text: str, calls: list[Call], results: list[str]) -> None:
        said: list[Any] = [{"type": "text", "text": text}] * bool(text)
        told = []
        for (id, name, _), call, result in zip(self.ids(calls), calls, results, strict=True):
            said.append({"type": "tool_use", "id": id, "name": name, "input": call.arguments})
            told.append({"type": "tool_result", "tool_use_id": id, "content": result})
        self.messages += [{"role": "assistant", "content": said}, {"role": "user", "content": told}]


class Card(Chat):
    """It sends no tools. The card says nothing of results, so they come back in Hermes's tags."""

    def __init__(self, url: str, model: str, task: Task) -> None:
        super().__init__(url, model, task)
        card = Path(hf_hub_download(model, "README.md")).read_text("utf-8")
        (template,) = re.findall(r'system_prompt = Template\("""(.*?)"""\)', card, re.DOTALL)
        tools = json.dumps([{"type": "function", "function": its} for its in self.tools])
        prompt = SandboxedEnvironment().from_string(template).render(tools=tools)
        self.messages.insert(0, {"role": "system", "content": prompt})

    def reply(self) -> tuple[str, list[Call]]:
        text = self.complete().content
        try:
            before, listed, after = re.split(
                "<tool_call>(.*?)</tool_call>", text, maxsplit=1, flags=re.DOTALL
            )
            calls = [Call(its["name"], its["arguments"]) for its in json.loads(listed)]
        except (ValueError, KeyError, TypeError):
            return text, []
        return (before + after).strip(), calls

    def add(self, text: str, calls: list[Call], results: list[str]) -> None:
        listed = json.dumps([call._asdict() for call in calls])
        told = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        self.messages.append(
            {"role": "assistant", "content": f"{text}<tool_call>{listed}</tool_call>"}
        )
        self.messages.append({"role": "user", "content": told})


OFFICIAL: list[type[Conversation]] = [Chat, Responses, Messages]
