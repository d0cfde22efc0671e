"""Chat templates, rendered in a sandbox with the settings that transformers uses."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxinfer.errors import ModelError, RequestError

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[LoopControlExtension, _Generation]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        try:
            self._template = environment.from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is not valid at line {error.lineno}: {error.message}"
            ) from None

    def render(self, messages: Sequence[Message]) -> str:
        turns = [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]
        try:
            return self._template.render(
                messages=turns, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused the messages: {error}") from None


def _plain(message: Message, where: str) -> dict[str, Any]:
    """The message as templates expect it: text content, and no `developer` role."""
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text(part, where) for part in content)
    if not isinstance(content, str):
        raise RequestError(f"{where}.content must be text, or a list of text parts")
    role = "system" if message["role"] == "developer" else message["role"]
    return {k: v for k, v in message.items() if v is not None} | {"role": role, "content": content}


def _text(part: object, where: str) -> str:
    if (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    ):
        return part["text"]
    raise RequestError(f"{where}.content has a part that is not text, which is not supported")
