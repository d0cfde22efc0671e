"""Constraints and tool calls as llguidance's grammars. This runs in a sandbox."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import llguidance

from jaxinfer.config.json_schema import Schema
from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError
from jaxinfer.text.controls import is_markup
from jaxinfer.text.gbnf import read_rules
from jaxinfer.text.gbnf_to_lark import to_lark
from jaxinfer.text.lark import ANYTHING, Lark, quoted
from jaxinfer.text.schemas import counts_keys
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.unique_items import has_unique_items, without_unique_items

MAX_GRAMMAR_BYTES = 2**20

_LARK = re.compile(r"^[ \t]*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)
_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


class Answer(NamedTuple):
    field: str  # json_schema, regex, choice or grammar
    given: Any


class Calls(NamedTuple):
    style: Style
    tools: Sequence[Tool]  # that may be called
    only_one: bool
    are_required: bool
    barred: Sequence[Tool] = ()  # the others that the prompt shows


class Constraint(NamedTuple):
    """A reply is the answer or the calls. Unless those are required, no answer means any text."""

    answer: Answer | None = None
    calls: Calls | None = None

    @property
    def field(self) -> str:
        return self.answer.field if self.answer else "tools"

    @property
    def strict_tools(self) -> list[Tool]:
        return [tool for tool in self.calls.tools if tool.is_strict] if self.calls else []

    @property
    def counts_keys(self) -> bool:
        schemas = [tool.schema for tool in self.strict_tools]
        if self.answer and self.field == "json_schema":
            schemas.append(self.answer.given)
        return any(counts_keys(_schema(schema)) for schema in schemas)

    @property
    def schema_with_unique_items(self) -> Schema | None:
        is_json = self.answer and self.field == "json_schema"
        schema = _schema(self.answer.given) if self.answer and is_json else {}
        return schema if has_unique_items(schema) else None


def grammar_of(constraint: Constraint, tokenizer: Tokenizer, controls: dict[str, int]) -> str:
    """`controls` are the added tokens that no quoted string matches."""
    answer, calls = constraint
    grammars = [{"name": "answer", "lark_grammar": _answer(*answer, tokenizer)}] if answer else []
    if calls:
        lark = Lark({m: controls[m] for m in calls.style.markers if m in controls})
        grammars.insert(0, {"lark_grammar": _whole(lark, _reply(lark, calls, bool(answer)))})
    return json.dumps({"grammars": grammars})


def arguments_grammar(tool: Tool) -> str:
    lark = Lark({})
    return _whole(lark, lark.arguments(tool))


def check_size(text: str, field: str) -> str:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than {MAX_GRAMMAR_BYTES} bytes")
    return text


def _dumped(value: Any, field: str) -> str:
    try:
        return check_size(json.dumps(value, allow_nan=False), field)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field} is not JSON: {error}") from None


def _reply(lark: Lark, calls: Calls, has_answer: bool) -> str:
    style, opener = calls.style, calls.style.opener
    first = '""' if style.may_lead else lark.text(opener)
    if has_answer or calls.are_required:
        return f"{'@answer | ' * has_answer}{first} {_calls(lark, calls)}"
    text = ANYTHING
    if style.may_lead:
        leading = llguidance.regex_to_lark(style.leading([*calls.tools, *calls.barred]), "")
        text += f" & ~/{leading}(?s:.*)/"
    if not calls.tools:  # with only its last character barred, a model would write a call anyway
        stem = opener[:-1] if is_markup(opener or " ") else opener
        return lark.rule("TEXT", lark.without(stem, text) if opener else text)
    plain = lark.rule("TEXT", lark.without(opener, text) if opener else text)
    starts = [first] * style.may_lead + ([lark.until(opener, text)] if opener else [])
    return f"{plain} | ({' | '.join(starts)}) {_calls(lark, calls)}"


def _calls(lark: Lark, calls: Calls) -> str:
    style = calls.style
    for tool in calls.tools:
        _dumped(tool.schema, "tools")
    lark.define("call", " | ".join([style.rule(lark, tool) for tool in calls.tools]))
    check_size("".join(lark.rules), "tools")
    more = "" if calls.only_one else f"({lark.text(style.separator)} call)*"
    return f"{lark.text(style.lead)} call {more} {lark.text(style.closer)}"


def _whole(lark: Lark, start: str) -> str:
    return "\n".join([f"start: {start}", *lark.rules])


def _answer(field: str, given: Any, tokenizer: Tokenizer) -> str:
    if field == "json_schema":
        lark, schema = Lark({}), _schema(given)
        schema = without_unique_items(schema) if has_unique_items(schema) else schema
        return _whole(lark, lark.json(schema, is_strict=True))
    if field == "regex":
        return f"start: /{llguidance.regex_to_lark(given, 'd')}/" if given else 'start: ""'
    if field == "choice":
        return f"start: CHOICE\nCHOICE: {check_size(' | '.join(map(quoted, given)), field)}"
    text = given.removeprefix("\ufeff")
    is_lark = _LARK.search(text) and not _GBNF.search(text)
    return text if is_lark else to_lark(read_rules(text, tokenizer))


def _schema(given: str | Schema) -> Schema:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("json_schema must be a JSON object")
    check_nesting(schema, "json_schema")
    return json.loads(_dumped(schema, "json_schema"))
