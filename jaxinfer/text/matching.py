"""llguidance's matchers for one grammar, each under a number. This runs in a sandbox."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import llguidance
from llguidance import LLMatcher

from jaxinfer.errors import RequestError
from jaxinfer.text.constraints import Constraint, grammar_of, strict_grammar
from jaxinfer.text.keys import Keys
from jaxinfer.text.tokenizer import Tokenizer, added_tokens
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


class Matchers:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer, size, ends)
        self._mask_bytes = -(-size // 32) * 4
        is_control = self._vocabulary.compiled.is_special_token
        self._controls = {t.content: i for i, t in added_tokens(tokenizer).items() if is_control(i)}
        self._field = ""
        self._states: dict[int, tuple[LLMatcher, Keys | None]] = {}

    def compile(self, constraint: Constraint) -> Choices:
        """In place of any earlier grammar. Gives the first mask, which shows if nothing matches."""
        self._field, self._states = constraint.field, {}
        grammar = grammar_of(constraint, self._tokenizer, self._controls)
        for tool in constraint.strict_tools:
            strict = json.dumps({"grammars": [{"lark_grammar": strict_grammar(tool)}]})
            matcher = LLMatcher(_BYTES, strict, log_level=0, limits=_LIMITS)
            _mask(matcher, f"the strict tool {tool.name}")
        matcher = LLMatcher(self._vocabulary.compiled, grammar, log_level=0, limits=_LIMITS)
        self._states[START] = matcher, Keys() if constraint.counts_keys else None
        return self.mask([], START)

    def mask(self, changes: Iterable[Change], number: int) -> Choices:
        self._apply(changes)
        matcher, keys = self._states[number]
        forced = matcher.compute_ff_tokens()[:_MOST_FORCED]  # first, as the mask then reuses them
        mask = _mask(matcher, self._field)[: self._mask_bytes]
        return Choices(mask if keys is None else self._without_repeats(mask, keys), forced)

    def _apply(self, changes: Iterable[Change]) -> None:
        for kind, number, value in changes:
            if kind == "copy":
                matcher, keys = self._states[value]
                self._states[number] = matcher.deep_copy(), keys
            elif kind == "accept":
                matcher, keys = self._states[number]
                matcher.consume_token(value)  # its next mask reports any error
                if keys:
                    spelling = self._vocabulary.tokens[value]
                    self._states[number] = matcher, keys.after(spelling) or keys
            else:
                del self._states[number]

    def _without_repeats(self, mask: bytes, keys: Keys) -> bytes:
        """Bars the tokens that would repeat a key."""
        bits = bytearray(mask)
        for token in self._vocabulary.with_quotes:
            byte, bit = divmod(token, 8)
            is_allowed = byte < len(bits) and bits[byte] >> bit & 1
            if is_allowed and keys.after(self._vocabulary.tokens[token]) is None:
                bits[byte] ^= 1 << bit
        if not any(bits):
            raise RequestError(f"{self._field}: minProperties needs a key that is not repeated")
        return bytes(bits)


def _mask(matcher: LLMatcher, field: str) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        if "symbols.len() < u16::MAX" in (error := matcher.get_error()):
            raise RequestError(f"{field} has more than 65,000 rules and alternatives")
        lines = error.partition("<backtrace>")[0].splitlines()  # among them, the grammar itself
        reason = " ".join(line.strip() for line in lines if not re.match(r" *(\d+ \||\^)", line))
        raise RequestError(f"{field}: {reason[:500]}")
    return mask
