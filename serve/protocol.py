"""What the requests of all text protocols have in common.

Each protocol's request is a Struct, which gives a prompt and `Options`. Its types are those of the
JSON, and `Options` checks the ranges. Fields that it does not declare are ignored.
"""

from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.serve.bodies import Fields

T = TypeVar("T")

# None leaves an option as configured. A word undoes that, as "model" does for the model's own.
Option: TypeAlias = T | Literal["default", "model", "none"] | None


class _JsonSchema(Struct):
    schema: Fields | None = None
    description: str | None = None


class OutputFormat(_JsonSchema):
    """Structured output. Chat Completions nests its schema, and the other protocols do not."""

    type: str | None = None
    json_schema: _JsonSchema | None = None

    @property
    def purpose(self) -> str | None:
        return (self.json_schema and self.json_schema.description) or self.description

    def required_schema(self, where: str) -> Fields | None:
        if self.type == "text":
            return None
        nested = self.json_schema.schema if self.json_schema else None
        if (schema := first(nested, self.schema)) is not None:
            return schema
        if self.type == "json_object":
            return {"type": "object"}
        raise RequestError(f"{where} must be text, json_object, or json_schema with a schema")


def thinking_options(
    processor: Processor,
    *,
    thinking: bool | str | None,
    budget: Option[int],
    effort: str | None,
    template_kwargs: Fields | None = None,
) -> Options:
    """The configured options, with these.

    Agents ask every model to think, and one that cannot should still answer them.
    """
    if not processor.prompts.tags:
        thinking = effort = None
        template_kwargs = dict(template_kwargs or {})
        template_kwargs.pop("enable_thinking", None)
    return processor.defaults.updated(
        thinking=thinking,
        thinking_budget=budget,
        reasoning_effort=effort,
        chat_template_kwargs=template_kwargs,
    )


def first(*spellings: T | None) -> T | None:
    """The one that counts, of the fields that stand for one option."""
    return next((value for value in spellings if value is not None), None)
