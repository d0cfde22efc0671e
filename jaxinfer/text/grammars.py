"""Constraints and tool calls as llguidance grammars, and the masks that they give."""

import json
import re
import threading
from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from jaxinfer.config import Options
from jaxinfer.decoding.picks import Mask
from jaxinfer.errors import RequestError
from jaxinfer.nesting import check_nesting
from jaxinfer.text.lark import ANYTHING, JSON_OPTIONS, Lark
from jaxinfer.text.tokenizer import Tokenizer, added_tokens, tokenizer_json
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.styles import Style

MAX_GRAMMAR_BYTES = 2**20

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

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

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy(), self._field, 32 * self._words)

    def _check(self) -> None:
        if self._inner.is_error():
            lines = (
                self._inner.get_error().splitlines()
            )  # among them, the grammar that it was given
            reason = " ".join(
                line.strip() for line in lines if not re.match(r" *(\d+ \||\^)", line)
            )
            raise RequestError(f"{self._field}: {reason[:500]}")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, list(ends)
        self._made: llguidance.LLTokenizer | None = None
        self._making = threading.Lock()

    def for_constraint(self, field: str, options: Options) -> Matcher:
        return self._matcher(field, [_constraint(field, options)])

    def for_calls(self, style: Style, tools: Sequence[Tool], *, only_one: bool) -> Matcher:
        """The answer is calls, and nothing else."""
        lark = self._lark(style)
        start = f"{lark.text(style.opener)} {_calls(lark, style, tools, only_one)}"
        return self._matcher("tools", [_grammar(lark, start)])

    def for_text_or_calls(
        self, style: Style, tools: Sequence[Tool], field: str | None, options: Options
    ) -> Matcher:
        """The answer is what the constraint in `field` allows, or else valid calls."""
        lark = self._lark(style)
        calls = _calls(lark, style, tools, not options.parallel_tool_calls)
        if field:
            either = _grammar(lark, f"@answer | {lark.text(style.opener)} {calls}")
            return self._matcher(field, [either, _constraint(field, options) | {"name": "answer"}])
        start = f"{ANYTHING} | {lark.until(style.opener)}" if style.opener else "/[^{](?s:.*)/ |"
        return self._matcher("tools", [_grammar(lark, f"{start} {calls}")])

    def _lark(self, style: Style) -> Lark:
        ids = {token.content: id for id, token in added_tokens(self._tokenizer).items()}
        is_control = self._llguidance().is_special_token
        return Lark({m: ids[m] for m in style.markers if m in ids and is_control(ids[m])})

    def _matcher(self, field: str, grammars: list[Grammar]) -> Matcher:
        try:
            text = json.dumps({"grammars": grammars}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RequestError(f"{field} is not JSON: {error}") from None
        if len(text) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{field} is larger than {MAX_GRAMMAR_BYTES} bytes")
        inner = LLMatcher(self._llguidance(), text, log_level=0, limits=_LIMITS)
        matcher = Matcher(inner, field, self._vocabulary)
        matcher.mask()  # which also finds a grammar that nothing matches
        return matcher

    def _llguidance(self) -> llguidance.LLTokenizer:
        """Its trie of all tokens takes up to a second to build, so that waits for the first use."""
        with self._making:
            if self._made is None:
                if not self._ends:
                    raise RequestError("a constraint needs a model with an end-of-sequence token")
                size = max(self._vocabulary, max(added_tokens(self._tokenizer), default=0) + 1)
                try:
                    self._made = llguidance.LLTokenizer(
                        tokenizer_json(self._tokenizer), size, self._ends
                    )
                except ValueError as error:
                    raise RequestError(f"constraints cannot use this tokenizer: {error}") from None
            return self._made


def _calls(lark: Lark, style: Style, tools: Sequence[Tool], only_one: bool) -> str:
    lark.define("call", " | ".join([style.rule(lark, tool) for tool in tools]))
    more = "" if only_one else f"({lark.text(style.separator)} call)*"
    return f"{lark.text(style.lead)} call {more} {lark.text(style.closer)}"


def _grammar(lark: Lark, start: str) -> Grammar:
    return {"lark_grammar": "\n".join([f"start: {start}", *lark.rules])}


def _constraint(field: str, options: Options) -> Grammar:
    given = getattr(options, field)
    if isinstance(given, str) and len(given) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than {MAX_GRAMMAR_BYTES} bytes")
    if field == "json_schema":
        return {"json_schema": {"x-guidance": JSON_OPTIONS} | _schema(given)}
    if field == "regex":
        expression = f"/{llguidance.regex_to_lark(given, 'd')}/" if given else '""'
        return {"lark_grammar": f"start: {expression}"}
    if field == "choice":
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in given)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    try:
        return {"lark_grammar": any_to_lark(given.removeprefix("\ufeff"))}
    except Exception as error:  # its parser raises no narrower type
        raise RequestError(f"grammar is not valid GBNF: {str(error)[:300]}") from None


def _schema(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("json_schema must be a JSON object")
    check_nesting(schema, "json_schema")
    return schema
