"""Constraints and tool calls as llguidance grammars, and the masks that they give."""

import json
import re
import threading
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self

import llguidance
import numpy as np
from llguidance import LLMatcher

from jaxinfer.config import Options
from jaxinfer.config.json_schema import Schema
from jaxinfer.decoding.picks import Mask
from jaxinfer.errors import RequestError
from jaxinfer.nesting import check_nesting
from jaxinfer.text.gbnf import read_rules
from jaxinfer.text.keys import Keys
from jaxinfer.text.lark import ANYTHING, Lark, quoted
from jaxinfer.text.lexemes import to_lark
from jaxinfer.text.schemas import counts_keys
from jaxinfer.text.tokenizer import Tokenizer, added_tokens
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.styles import Style
from jaxinfer.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 2**20

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_BYTES = llguidance.LLTokenizer("byte", slices=[])
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start\s*:(?!:=))", re.MULTILINE)

Grammar = dict[str, Any]  # one entry of llguidance's list of grammars


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, inner: LLMatcher, field: str, vocabulary: int) -> None:
        self._inner, self._field, self._words = inner, field, -(-vocabulary // 32)

    def mask(self) -> Mask:
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint32)[: self._words]
        self._check()
        return mask

    def allows(self, token: int) -> bool:
        return self._inner.validate_tokens([token]) == 1

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()

    def copy(self) -> Self:
        twin = copy(self)
        twin._inner = self._inner.deep_copy()
        return twin

    def _check(self) -> None:
        if self._inner.is_error():
            lines = (
                self._inner.get_error().splitlines()
            )  # among them, the grammar that it was given
            reason = " ".join(
                line.strip() for line in lines if not re.match(r" *(\d+ \||\^)", line)
            )
            raise RequestError(f"{self._field}: {reason[:500]}")


class _DistinctKeys(Matcher):
    """Also bars the tokens that would repeat a key."""

    def __init__(self, inner: LLMatcher, field: str, size: int, vocabulary: Vocabulary) -> None:
        super().__init__(inner, field, size)
        self._vocabulary, self._keys = vocabulary, Keys()

    def mask(self) -> Mask:
        mask = super().mask().copy()
        for token in self._vocabulary.with_quotes:
            word, bit = divmod(token, 32)
            is_allowed = word < len(mask) and mask[word] >> bit & 1
            if is_allowed and self._keys.after(self._vocabulary.tokens[token]) is None:
                mask[word] ^= np.uint32(1 << bit)
        if not mask.any():
            raise RequestError(f"{self._field}: minProperties needs a key that is not repeated")
        return mask

    def accept(self, token: int) -> None:
        super().accept(token)
        self._keys = self._keys.after(self._vocabulary.tokens[token]) or self._keys


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, list(ends)
        self._made: Vocabulary | None = None
        self._making = threading.Lock()

    def for_constraint(self, field: str, options: Options) -> Matcher:
        return self._matcher(
            field, [_constraint(field, options, self._tokenizer)], [options.json_schema]
        )

    def for_calls(self, style: Style, tools: Sequence[Tool], *, only_one: bool) -> Matcher:
        """The answer is calls, and nothing else."""
        lark = self._lark(style)
        start = f"{lark.text(style.opener)} {_calls(lark, style, tools, only_one)}"
        return self._matcher("tools", [_grammar(lark, start)], _strict_schemas(tools))

    def for_text_or_calls(
        self, style: Style, tools: Sequence[Tool], field: str | None, options: Options
    ) -> Matcher:
        """The answer is what the constraint in `field` allows, or else valid calls."""
        lark = self._lark(style)
        calls = _calls(lark, style, tools, not options.parallel_tool_calls)
        if field:
            either = _grammar(lark, f"@answer | {lark.text(style.opener)} {calls}")
            answer = _constraint(field, options, self._tokenizer) | {"name": "answer"}
            return self._matcher(
                field, [either, answer], [options.json_schema, *_strict_schemas(tools)]
            )
        start = f"{ANYTHING} | {lark.until(style.opener)}" if style.opener else "/[^{](?s:.*)/ |"
        return self._matcher("tools", [_grammar(lark, f"{start} {calls}")], _strict_schemas(tools))

    def _lark(self, style: Style) -> Lark:
        ids = {token.content: id for id, token in added_tokens(self._tokenizer).items()}
        is_control = self._tokens().compiled.is_special_token
        return Lark({m: ids[m] for m in style.markers if m in ids and is_control(ids[m])})

    def _matcher(
        self, field: str, grammars: list[Grammar], schemas: Iterable[Schema | str | None]
    ) -> Matcher:
        text, tokens = _dumped({"grammars": grammars}, field), self._tokens()
        inner = LLMatcher(tokens.compiled, text, log_level=0, limits=_LIMITS)
        matcher = Matcher(inner, field, self._vocabulary)
        if any(schema and counts_keys(_schema(schema)) for schema in schemas):
            matcher = _DistinctKeys(inner, field, self._vocabulary, tokens)
        matcher.mask()  # which also finds a grammar that nothing matches
        return matcher

    def _tokens(self) -> Vocabulary:
        """Its trie of all tokens takes up to a second to build, so that waits for the first use."""
        with self._making:
            if self._made is None:
                if not self._ends:
                    raise RequestError("a constraint needs a model with an end-of-sequence token")
                self._made = Vocabulary(self._tokenizer, self._vocabulary, self._ends)
            return self._made


def _dumped(value: Any, field: str) -> str:
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field} is not JSON: {error}") from None
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than {MAX_GRAMMAR_BYTES} bytes")
    return text


def _calls(lark: Lark, style: Style, tools: Sequence[Tool], only_one: bool) -> str:
    for tool in tools:
        _dumped(tool.schema, "tools")
        if tool.is_strict:
            _check_enforceable(tool)
    lark.define("call", " | ".join([style.rule(lark, tool) for tool in tools]))
    more = "" if only_one else f"({lark.text(style.separator)} call)*"
    return f"{lark.text(style.lead)} call {more} {lark.text(style.closer)}"


def _strict_schemas(tools: Sequence[Tool]) -> list[Schema]:
    return [tool.schema for tool in tools if tool.is_strict]


def _check_enforceable(tool: Tool) -> None:
    """A call's grammar skips what it cannot enforce, which a strict tool does not allow."""
    lark, field = Lark({}), f"the strict tool {tool.name}"
    text = _dumped({"grammars": [_grammar(lark, lark.json(tool.schema, is_strict=True))]}, field)
    Matcher(LLMatcher(_BYTES, text, log_level=0, limits=_LIMITS), field, 256).mask()


def _grammar(lark: Lark, start: str) -> Grammar:
    return {"lark_grammar": "\n".join([f"start: {start}", *lark.rules])}


def _constraint(field: str, options: Options, tokenizer: Tokenizer) -> Grammar:
    given = getattr(options, field)
    if isinstance(given, str) and len(given) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than {MAX_GRAMMAR_BYTES} bytes")
    if field == "json_schema":
        lark = Lark({})
        return _grammar(lark, lark.json(_schema(given), is_strict=True))
    if field == "regex":
        expression = f"/{llguidance.regex_to_lark(given, 'd')}/" if given else '""'
        return {"lark_grammar": f"start: {expression}"}
    if field == "choice":
        choices = " | ".join(map(quoted, given))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    text = given.removeprefix("\ufeff")
    return {"lark_grammar": text if _LARK.search(text) else to_lark(read_rules(text, tokenizer))}


def _schema(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("json_schema must be a JSON object")
    check_nesting(schema, "json_schema")
    return json.loads(_dumped(schema, "json_schema"))
