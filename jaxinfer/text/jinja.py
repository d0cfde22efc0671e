"""Jinja with the settings that transformers uses. This runs in a sandbox."""

import json
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from jaxinfer.errors import ModelError, RequestError

MAX_RENDERED = 2**25  # characters


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    value = list(value) if isinstance(value, Iterator) else value  # as from `map`
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Unlike in transformers, it may append to a list, as Kimi K2's does. Its data is a copy."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[LoopControlExtension, _Generation]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(
            f"the chat template is not valid at line {error.lineno}: {error.message}"
        ) from None


class Renderer:
    def compile(self, source: str) -> None:
        _compiled(source)

    def render(self, source: str, variables: dict[str, Any]) -> str:
        template = _compiled(source)
        try:
            text = template.render(variables)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused the messages: {error!s:.2000}") from None
        if len(text) > MAX_RENDERED:
            raise RequestError(f"the chat template wrote more than {MAX_RENDERED} characters")
        return text
