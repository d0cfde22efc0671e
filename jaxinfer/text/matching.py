"""llguidance's matchers for one grammar, each under a number. This runs in a sandbox."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Literal, NamedTuple

import llguidance
from llguidance import LLMatcher

from jaxinfer.config.json_schema import Schema
from jaxinfer.errors import RequestError
from jaxinfer.text.constraints import Calls, Constraint, arguments_grammar, grammar_of
from jaxinfer.text.keys import Keys
from jaxinfer.text.schemas import TYPES
from jaxinfer.text.tokenizer import Tokenizer, added_tokens
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.unique_items import Items
from jaxinfer.text.vocabulary import Vocabulary

START = 0  # the number of the matcher that has read nothing

# What has become of a matcher: it copies another, it accepts a token, or it is dropped.
Change = tuple[Literal["copy", "accept", "drop"], int, int]
_MOST_FORCED = 64

# The usual ones would fail a GBNF that is merely ambiguous. A million items take about 50 ms.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=10**5, step_max_items=10**6, max_grammar_size=2**22, verbose_errors=False
)
_BYTES = llguidance.LLTokenizer("byte", slices=[])


class Choices(NamedTuple):
    """Those that a grammar leaves for the next token."""

    mask: bytes
    forced: list[int]  # the next few tokens, if it allows no others


class _State(NamedTuple):
    matcher: LLMatcher
    keys: Keys | None
    items: Items | None


class Matchers:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer, size, ends)
        self._mask_bytes = -(-size // 32) * 4
        is_control = self._vocabulary.compiled.is_special_token
        self._controls = {t.content: i for i, t in added_tokens(tokenizer).items() if is_control(i)}
        self._field = ""
        self._states: dict[int, _State] = {}

    def compile(self, constraint: Constraint) -> Choices:
        """In place of any earlier grammar. Gives the first mask, which shows if nothing matches."""
        self._field, self._states = constraint.field, {}
        if calls := constraint.calls:
            for tool in constraint.strict_tools:
                _check_strict(tool, calls.style)
        try:
            matcher = self._matcher(constraint)
        except RequestError:
            if not calls:
                raise
            tools = [self._enforceable(tool, calls) for tool in calls.tools]
            matcher = self._matcher(constraint._replace(calls=calls._replace(tools=tools)))
        schema = constraint.schema_with_unique_items
        keys, items = Keys() if constraint.counts_keys else None, Items(schema) if schema else None
        self._states[START] = _State(matcher, keys, items)
        return self.mask([], START)

    def mask(self, changes: Iterable[Change], number: int) -> Choices:
        self._apply(changes)
        matcher, keys, items = self._states[number]
        forced = matcher.compute_ff_tokens()[:_MOST_FORCED]  # first, as the mask then reuses them
        mask = _mask(matcher, self._field)[: self._mask_bytes]
        if keys:
            spelt, quoting = self._vocabulary.tokens, _among(self._vocabulary.with_quotes, mask)
            repeating = [token for token in quoting if keys.after(spelt[token]) is None]
            mask = self._without(mask, repeating, "minProperties needs a key")
        if items:
            repeating = self._repeating(matcher, items, mask)
            mask = self._without(mask, repeating, "uniqueItems needs an item")
        return Choices(mask, forced)

    def _matcher(self, constraint: Constraint) -> LLMatcher:
        grammar = grammar_of(constraint, self._tokenizer, self._controls)
        matcher = LLMatcher(self._vocabulary.compiled, grammar, log_level=0, limits=_LIMITS)
        _check(matcher, self._field)
        return matcher

    def _enforceable(self, tool: Tool, calls: Calls) -> Tool:
        """Unless it is strict, without the parts of its schema that make no grammar."""

        def compiles(schema: Schema) -> bool:
            alone = calls._replace(tools=[tool.with_parameters(schema)], are_required=True)
            with suppress(RequestError):
                return bool(self._matcher(Constraint(calls=alone)))
            return False

        if tool.is_strict or compiles(tool.schema):
            return tool
        shared = {key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema}
        properties = {}
        for name, given in tool.properties.items():
            ways = [given, {"type": sorted(tool.types(given) & {*TYPES, "integer"}) or TYPES}]
            alone = (shared | {"properties": {name: way}, "required": [name]} for way in ways)
            properties[name] = next(compress(ways, map(compiles, alone)), {})
        required = [name for name in properties if name in tool.required]
        plain = shared | {"properties": properties, "required": required}
        return tool.with_parameters(plain if compiles(plain) else {"additionalProperties": True})

    def _apply(self, changes: Iterable[Change]) -> None:
        for kind, number, value in changes:
            if kind == "copy":
                state = self._states[value]
                self._states[number] = state._replace(matcher=state.matcher.deep_copy())
            elif kind == "accept":
                matcher, keys, items = self._states[number]
                matcher.consume_token(value)  # its next mask reports any error
                spelling = self._vocabulary.tokens[value]
                keys = keys and (keys.after(spelling) or keys)
                self._states[number] = _State(matcher, keys, items and items.after(spelling))
            else:
                del self._states[number]

    def _repeating(self, matcher: LLMatcher, items: Items, mask: bytes) -> list[int]:
        """The tokens that repeat an item, or after which the grammar has only such tokens."""
        vocabulary, known = self._vocabulary, dict[bytes, bool]()

        def leads_on(matcher: LLMatcher, items: Items, token: int, before: bytes) -> bool:
            if (after := items.after(spelling := vocabulary.tokens[token])) is None:
                return False
            if next(after.repetitions(), None) is None:
                return True
            if (text := before + spelling) not in known:
                (twin := matcher.deep_copy()).consume_token(token)
                following = _tokens_in(_mask(twin, self._field))
                known[text] = any(leads_on(twin, after, its, text) for its in following)
            return known[text]

        doubtful: Iterable[int] = _tokens_in(mask)
        if items.is_in_string:  # which may allow most of the vocabulary
            begun = [token for its in items.repetitions() for token in vocabulary.beginning(its)]
            doubtful = _among([*vocabulary.with_quotes, *begun], mask)
        return [token for token in doubtful if not leads_on(matcher, items, token, b"")]

    def _without(self, mask: bytes, tokens: list[int], need: str) -> bytes:
        bits = bytearray(mask)
        for token in tokens:
            bits[token // 8] &= ~(1 << token % 8)
        if not any(bits):
            raise RequestError(f"{self._field}: {need} that is not repeated")
        return bytes(bits)


def _among(tokens: Iterable[int], mask: bytes) -> list[int]:
    return [
        token for token in tokens if token < 8 * len(mask) and mask[token // 8] >> token % 8 & 1
    ]


def _tokens_in(mask: bytes) -> Iterator[int]:
    for found in re.finditer(rb"[^\0]", mask):
        yield from _among(range(8 * found.start(), 8 * found.end()), mask)


def _check_strict(tool: Tool, style: Style) -> None:
    field = f"the strict tool {tool.name}"
    try:
        grammar = json.dumps({"grammars": [{"lark_grammar": arguments_grammar(tool)}]})
    except RequestError as error:
        raise RequestError(f"{field}: {error}") from None
    _mask(LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS), field)
    if skipped := sorted(style.unenforced(tool)):
        raise RequestError(
            f"{field}: this model's style of call cannot enforce its {' and '.join(skipped)}"
        )


def _mask(matcher: LLMatcher, field: str) -> bytes:
    mask = matcher.compute_bitmask()
    _check(matcher, field)
    return mask


def _check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        if "symbols.len() < u16::MAX" in (error := matcher.get_error()):
            raise RequestError(f"{field} has more than 65,000 rules and alternatives")
        lines = error.partition("<backtrace>")[0].splitlines()  # among them, the grammar itself
        reason = " ".join(line.strip() for line in lines if not re.match(r" *(\d+ \||\^)", line))
        reason = re.sub(
            r"oneOf constraints are not supported.*", "oneOf's branches overlap", reason
        )
        raise RequestError(f"{field}: {reason[:500]}")
