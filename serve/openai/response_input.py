"""The items and tools of a Responses request, as messages and functions."""

import json
from bisect import bisect_left
from collections.abc import Callable
from itertools import groupby
from typing import Any

from jaxinfer.config import Options
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.serve.bodies import Fields, no_media, note_skipped
from jaxinfer.serve.openai.common import SYSTEM_ROLES
from jaxinfer.serve.protocol import Option
from jaxinfer.serve.wire import new_id
from jaxinfer.text.tools.definitions import read_tools

_LONGEST_NAMESPACE = 256  # as each of its functions repeats it


def read_items(given: str | list[Fields], stored: Callable[[str], Fields]) -> list[Fields]:
    """In full, as `input_items` lists them."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [_item(item, stored, f"input[{index}]") for index, item in enumerate(items)]


def _item(item: Fields, stored: Callable[[str], Fields], where: str) -> Fields:
    known = {
        "id": item["id"] if isinstance(item.get("id"), str) else new_id("item_"),
        "status": "completed",
    }
    match {"type": "message" if "role" in item else "item_reference"} | item:
        case {
            "type": "message",
            "role": "user" | "system" | "developer" | "assistant" as role,
            "content": content,
        }:
            kind = (
                {"type": "output_text", "annotations": []}
                if role == "assistant"
                else {"type": "input_text"}
            )
            parts = _parts(content, kind, where)
            return known | {"type": "message", "role": role, "content": parts}
        case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str()}:
            return item | known
        case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
            return (
                item | known | {"type": "function_call", "arguments": json.dumps({"input": text})}
            )
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(),
            "output": output,
        }:
            output = _parts(output, {"type": "input_text"}, where)
            if all("text" in part for part in output):
                output = "\n".join(part["text"] for part in output)
            return item | known | {"type": "function_call_output", "output": output}
        case {"type": "reasoning"}:
            texts = _texts(item.get("content") or item.get("summary") or [], where)
            parts = [{"type": "reasoning_text", "text": text} for text in texts]
            return known | {"type": "reasoning", "summary": [], "content": parts}
        case {"type": "item_reference", "id": str(id)}:
            return stored(id)
    raise RequestError(f"{where}, of type {item.get('type')!r:.60}, is not whole or not supported")


def _parts(content: Any, kind: Fields, where: str) -> list[Fields]:
    def read(part: Any) -> Fields:
        match part:
            case {"type": "input_image", "image_url": str(url)} if kind["type"] == "input_text":
                return {"type": "input_image", "image_url": url, "detail": "auto"}
            case {"type": "input_image"}:
                raise RequestError(f"an image in {where} needs an image_url, in a user's input")
        return kind | {"text": _texts([part], where)[0]}

    return list(map(read, content if isinstance(content, list) else [{"text": content}]))


def _texts(content: Any, where: str) -> list[str]:
    texts = []
    for part in content if isinstance(content, list) else [{"text": content}]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "input_file"}:
                raise no_media(f"a part of {where}")
            case _:
                raise RequestError(f"{where} needs text, or a list of text parts")
    return texts


def as_messages(items: list[Fields]) -> list[Fields]:
    """Reasoning, text and calls that follow one another were one turn of the model's."""
    messages: list[Fields] = []
    for is_ours, run in groupby(items, _is_the_models):
        together = list(run)
        messages += [_turn(together)] if is_ours else map(_message, together)
    return messages


def _is_the_models(item: Fields) -> bool:
    return (
        item["role"] == "assistant"
        if item["type"] == "message"
        else item["type"] != "function_call_output"
    )


def _message(item: Fields) -> Fields:
    if item["type"] == "function_call_output":
        return {
            "role": "tool",
            "tool_call_id": item["call_id"],
            "content": _content(item["output"]),
        }
    return {"role": item["role"], "content": _content(item["content"])}


def _content(parts: str | list[Fields]) -> Any:
    if isinstance(parts, str):
        return parts
    return [
        {"type": "text", "text": p["text"]}
        if "text" in p
        else {"type": "image", "url": p["image_url"]}
        for p in parts
    ] or ""


def _turn(items: list[Fields]) -> Fields:
    calls = [
        {
            "id": item["call_id"],
            "function": {"name": full_name(item), "arguments": item["arguments"]},
        }
        for item in items
        if item["type"] == "function_call"
    ]
    texts = {"content": _joined(items, "message"), "reasoning_content": _joined(items, "reasoning")}
    return {"role": "assistant", "tool_calls": calls} | texts


def _joined(items: list[Fields], kind: str) -> str:
    return "\n".join(
        part["text"] for item in items if item["type"] == kind for part in item["content"]
    )


def truncated(
    processor: Processor, messages: list[Fields], options: Options, wanted: Option[int]
) -> list[Fields]:
    """Drops the earliest turns of what does not fit, leaving room for the `wanted` reply.

    Whole turns go, a call with its results. System messages and the last user's stay.
    """
    prompts, tools = processor.prompts, read_tools(options.tools)
    roles = [message["role"] for message in messages]
    asked = max((i for i, role in enumerate(roles) if role == "user"), default=0)
    cuts = [i for i, role in enumerate(roles) if role == ("user" if i <= asked else "assistant")]

    def rest(cut: int) -> list[Fields]:
        kept = SYSTEM_ROLES
        return [m for i, m in enumerate(messages) if i >= cut or i == asked or roles[i] in kept]

    def fits(cut: int, room: int) -> bool:
        try:
            prompts.longest_request(prompts.encode(rest(cut), options, tools), room)
        except ContextLengthError:
            return False
        return True

    if not cuts or fits(0, 1):
        return messages
    context = processor.plan.max_context
    room = max(1, min(wanted, context // 2) if isinstance(wanted, int) else context // 4)
    return rest(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut, room))])


def full_name(function: Fields) -> str:
    space = function.get("namespace")
    return f"{space}.{function.get('name')}" if space else function["name"]


def allowed_names(listed: list[Any], functions: dict[str, Fields]) -> list[Any]:
    """Of an `allowed_tools` choice. The tools that were skipped are left out here too."""
    names = []
    for entry in listed:
        match entry:
            case {"type": "namespace", "name": space}:
                names += [name for name, its in functions.items() if its["namespace"] == space]
            case {"type": "function", "name": str()}:
                names.append(full_name(entry))
            case {"type": str(kind)} if kind != "function":
                pass
            case _:
                names.append(entry)
    return names


def read_functions(tools: list[Fields]) -> dict[str, Fields]:
    """By the name that the model sees."""
    functions, skipped = {}, set()
    for index, tool in enumerate(tools):
        is_space = tool.get("type") == "namespace" and isinstance(tool.get("tools"), list)
        if is_space and len(str(tool.get("name"))) > _LONGEST_NAMESPACE:
            raise RequestError(f"tools[{index}].name has over {_LONGEST_NAMESPACE} characters")
        for entry in tool["tools"] if is_space else [tool]:
            match entry:
                case {"allowed_callers": [_, *_] as callers} if "direct" not in callers:
                    skipped.add("programmatic")
                case {"type": "function", "name": str()}:
                    function = entry | {"namespace": tool.get("name") if is_space else None}
                    functions[full_name(function)] = function
                case {"type": str(kind)} if kind != "function":
                    skipped.add(kind)
                case _:
                    raise RequestError(f"tools[{index}] needs a type and a name")
    note_skipped(skipped)
    return functions
