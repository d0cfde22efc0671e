"""OpenAI-style messages, checked and put into one form."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError

Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # templates differ
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = f"@{secrets.token_hex(8)}@"  # which no message can know
ATTACHED = re.compile(f"{_MARK}([0-9]+){_MARK}")  # in a turn's text, an attachment by its number


class Attachment(NamedTuple):
    kind: str  # image, video or audio
    source: Any
    where: str


def read_messages(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], list[Attachment]]:
    """Content becomes text, `developer` becomes `system`, and a call's arguments a mapping."""
    check_nesting(messages, "messages")
    attached: list[Attachment] = []
    return [_read(m, f"messages[{i}]", attached) for i, m in enumerate(messages)], attached


def trim_parts(content: str) -> str:
    """Without the space around its attachments."""
    if len(pieces := ATTACHED.split(content)) == 1:
        return content
    return _MARK.join(piece.strip() for piece in pieces)


def attachment_first(content: str) -> str:
    """If it is a text and then one attachment."""
    text, *rest = ATTACHED.split(content)
    return content[len(text) :] + text if rest[1:] == [""] else content


def without_space_before(text: str, contents: Iterable[str]) -> str:
    """Of those contents that begin with an attachment."""
    firsts = {found[0] for content in contents if (found := ATTACHED.match(content))}
    return re.sub(f" ({ATTACHED.pattern})", lambda its: its[its[1] in firsts], text)


def media_in(part: object) -> tuple[str, Any] | None:
    """The kind and source of a part, in OpenAI's form or in one of transformers'."""
    match part:
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return "audio", f"data:;base64,{data}"
        case {"type": str(key), **fields} if key.removesuffix("_url") in (
            "image",
            "video",
            "audio",
        ):
            source = next((fields[n] for n in (key, "url", "path") if n in fields), None)
            return key[:5], source.get("url") if isinstance(source, Mapping) else source
    return None


def _read(message: Message, where: str, attached: list[Attachment]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}")
    turn = {key: value for key, value in message.items() if value not in (None, [])}
    role = "system" if turn["role"] == "developer" else turn["role"]
    content = turn.get(
        "content", turn.get("refusal", "") if role in ("assistant", "tool") else None
    )
    if role == "assistant" and "function_call" in turn:  # the form that came before tool_calls
        turn.setdefault("tool_calls", [{"function": turn.pop("function_call")}])
    if isinstance(content, list):
        content = _joined(content, where, attached)
    if not isinstance(content, str):
        raise RequestError(f"{where}.content must be text, or a list of text parts")
    if reasoning := next((turn[name] for name in REASONING_FIELDS if turn.get(name)), None):
        if not isinstance(reasoning, str):
            raise RequestError(f"the reasoning of {where} must be text")
        turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if "tool_calls" in turn:
        if role != "assistant" or not isinstance(turn["tool_calls"], list):
            raise RequestError(f"{where}.tool_calls must be a list, in an assistant's message")
        turn["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in turn["tool_calls"]]
    return turn | {"role": role, "content": content}


def _joined(parts: list[Any], where: str, attached: list[Attachment]) -> str:
    """Texts that follow one another are lines."""
    pieces, separator = [], ""
    for part in parts:
        if media := media_in(part):
            pieces.append(f"{_MARK}{len(attached)}{_MARK}")
            attached.append(Attachment(*media, where))
        else:
            pieces.append(separator + _text(part, where))
        separator = "" if media else "\n"
    return "".join(pieces)


def _text(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise RequestError(f"{where}.content has a part that is not text, an image, a video or audio")


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments = _arguments(function.get("arguments") or {}, where)
            return dict(call) | {
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise RequestError(f"each of {where} needs a function with a name")


def _arguments(given: object, where: str) -> Any:
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return {"arguments": given}  # a model's own broken call must not end the conversation
    check_nesting(arguments, where)
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
