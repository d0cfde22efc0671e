"""An Anthropic conversation as our messages, and the options that shape its prompt."""

from typing import Annotated, Any, Literal

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer.serve.bodies import Fields, no_media, note_skipped

_FUNCTION = (None, "custom")  # as a tool's type
_BILLING = "x-anthropic-billing-header"  # begins a line that Claude Code changes in each request


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Fields]


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Conversation(msgspec.Struct):
    messages: Annotated[list[_Turn], msgspec.Meta(min_length=1)]
    system: str | list[Fields] = ""
    tools: list[Fields] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: Fields = {}

    def read(self) -> tuple[list[Fields], Fields]:
        messages: list[Fields] = []
        if self.system:
            _add(messages, _Turn("system", self.system), "system")
        for index, turn in enumerate(self.messages):
            _add(messages, turn, f"messages[{index}]")
        note_skipped([tool["type"] for tool in self.tools if tool.get("type") not in _FUNCTION])
        choice, thinking = self.tool_choice, self.thinking
        is_off = thinking is not None and thinking.type == "disabled"
        return messages, {
            "tools": [_function(tool) for tool in self.tools if tool.get("type") in _FUNCTION],
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": thinking and not is_off,
            "thinking_budget": thinking and thinking.budget_tokens,
            "reasoning_effort": None if is_off else self.output_config.get("effort"),
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        }


def _add(messages: list[Fields], turn: _Turn, where: str) -> None:
    """Turns of one role that follow one another are one message."""

    def current() -> Fields:
        if not messages or messages[-1]["role"] != turn.role:
            messages.append(
                {"role": turn.role, "content": [], "reasoning_content": "", "tool_calls": []}
            )
        return messages[-1]

    if turn.role == "user" and not turn.content:
        raise RequestError(f"{where} is empty")
    for block in _blocks(turn.content):
        match turn.role, block:
            case "system", {"text": str(text)} if text.startswith(_BILLING):
                if rest := text.partition("\n")[2]:
                    current()["content"].append({"type": "text", "text": rest})
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                current()["reasoning_content"] += text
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
                parts = [_part(part, where) for part in _blocks(block.get("content") or [])]
                failed = [{"type": "text", "text": "The call failed."}] * bool(
                    block.get("is_error")
                )
                messages.append({"role": "tool", "tool_call_id": id, "content": failed + parts})
            case _:
                current()["content"].append(_part(block, where))


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _part(block: Any, where: str) -> Fields:
    match block:
        case {"type": "text", "text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": name}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image", "url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image", "url": url}
        case {"type": "document"}:
            raise no_media(f"a block of {where}")
    kind = block.get("type") if isinstance(block, dict) else None
    raise RequestError(f"a block of {where}, of type {kind!r:.60}, is not whole or not supported")


def _function(tool: Fields) -> Fields:
    described = {key: tool.get(key) for key in ("name", "description", "strict")}
    return described | {"parameters": tool.get("input_schema")}
