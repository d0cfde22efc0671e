"""An Anthropic conversation as our messages, and the options that shape its prompt."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.serve.bodies import Fields, no_media, note_skipped
from jaxinfer.serve.protocol import Option, OutputFormat, thinking_options

_FUNCTION = (None, "custom")  # as a tool's type
_SIGNATURE = "jaxinfer"  # clients hand it back with the thinking, and it is not checked
_BILLING = "x-anthropic-billing-header"  # begins a line that Claude Code changes in each request


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Fields]


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Conversation(msgspec.Struct, dict=True):
    """All of a request to count tokens, and the part of one for a message that makes its prompt."""

    messages: Annotated[list[_Turn], msgspec.Meta(min_length=1)]
    model: str = ""
    system: str | list[Fields] = ""
    tools: list[Fields] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    cache_salt: str | None = None
    preserve_thinking: Option[bool] = None

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    @property
    def thinking_budget(self) -> int | None:
        return self.thinking.budget_tokens if self.thinking else None

    @cached_property
    def prompt(self) -> list[Fields]:
        messages: list[Fields] = []
        if self.system:
            _add(messages, _Turn("system", self.system), "system")
        for index, turn in enumerate(self.messages):
            _add(messages, turn, f"messages[{index}]")
        for message in messages:
            if message["role"] != "tool":
                message["reasoning_content"] = "".join(message["reasoning_content"])
        return messages

    def functions(self) -> list[Fields]:
        note_skipped([tool.get("type") for tool in self.tools if not _is_callable(tool)])
        return [_function(tool) for tool in self.tools if _is_callable(tool)]

    def prompt_options(self, processor: Processor) -> Options:
        choice, messages = self.tool_choice, self.prompt
        thinks = self.thinking.type in ("enabled", "adaptive") if self.thinking else None
        renamed = {"any": "required", "tool": {"name": choice.name}}
        return thinking_options(
            processor,
            thinking=thinks,
            budget=self.thinking_budget,
            effort=None if thinks is False else self.output_config.effort,
        ).updated(
            tools=self.functions(),
            tool_choice=renamed.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            cache_salt=self.cache_salt,
            preserve_thinking=self.preserve_thinking,
        )


def signature(hidden: str) -> str:
    """It carries thinking that the client is not shown, to give that back in the next turn."""
    return _SIGNATURE + b64encode(hidden.encode()).decode()


def _hidden_in(signed: Any) -> str:
    with suppress(ValueError):
        if isinstance(signed, str) and signed.startswith(_SIGNATURE):
            return b64decode(signed.removeprefix(_SIGNATURE)).decode()
    return ""


def _add(messages: list[Fields], turn: _Turn, where: str) -> None:
    """Turns of one role that follow one another are one message."""

    def current() -> Fields:
        if not messages or messages[-1]["role"] != turn.role:
            messages.append(
                {"role": turn.role, "content": [], "reasoning_content": [], "tool_calls": []}
            )
        return messages[-1]

    if turn.role == "user" and not turn.content:
        raise RequestError(f"{where} is empty")
    for block in _blocks(turn.content):
        match turn.role, block:
            case "system", {"text": str(text)} if text.startswith(_BILLING):
                if rest := text.partition("\n")[2]:
                    current()["content"].append(_text(rest))
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                current()["reasoning_content"].append(text or _hidden_in(block.get("signature")))
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {
                "type": "tool_use",
                "id": str(id),
                "name": name,
                "input": dict(given),
            }:
                current()["tool_calls"].append(
                    {"id": id, "function": {"name": name, "arguments": given}}
                )
            case "user", {"type": "tool_result", "tool_use_id": str(id)}:
                parts = _parts(block.get("content") or [], where)
                has_failed = block.get("is_error") or block.get("status") == "failed"
                failed = [_text("The call failed.")] * bool(has_failed)
                messages.append({"role": "tool", "tool_call_id": id, "content": failed + parts})
            case _:
                current()["content"] += _parts([block], where)


def _text(text: Any) -> Fields:
    return {"type": "text", "text": text}


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [_text(content)]


def _parts(content: Any, where: str) -> list[Fields]:
    """A document or a search result comes after what is said about it."""
    parts = []
    for block in _blocks(content):
        match block:
            case (
                {"type": "search_result", "content": inner}
                | {"source": {"type": "text", "data": str(inner)}}
                | {"type": "document", "source": {"type": "content", "content": inner}}
            ):
                about = {name: block.get(name) for name in ("title", "source", "context")}
                parts += [
                    _text(f"{n.title()}: {v}") for n, v in about.items() if v and type(v) is str
                ]
                parts += _parts(inner, where)
            case _:
                parts.append(_part(block, where))
    return parts


def _part(block: Any, where: str) -> Fields:
    match block:
        case {"type": "text", "text": str(text)} | {
            "type": "tool_reference",
            "tool_name": str(text),
        }:
            return _text(text)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image", "url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image", "url": url}
        case {"type": "document"}:
            raise no_media(f"a block of {where}")
    kind = block.get("type") if isinstance(block, dict) else None
    raise RequestError(f"a block of {where}, of type {kind!r:.60}, is not whole or not supported")


def _is_callable(tool: Fields) -> bool:
    """By the model itself, and not by code that only its vendor can run."""
    callers = tool.get("allowed_callers")
    is_indirect = isinstance(callers, list) and callers and "direct" not in callers
    return tool.get("type") in _FUNCTION and not is_indirect


def _function(tool: Fields) -> Fields:
    described = {key: tool.get(key) for key in ("name", "description", "strict")}
    if examples := tool.get("input_examples"):  # templates show no other key
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        described["description"] = f"{described['description'] or ''}\n{shown}".lstrip()
    return described | {"parameters": tool.get("input_schema")}
