"""Steering a reply: its reasoning is free but may have a budget, and a grammar binds its answer."""

import codecs
from collections import deque
from collections.abc import Collection
from copy import copy

import numpy as np

from jaxinfer.sampling.metadata import Mask
from jaxinfer.text.grammars import Matcher
from jaxinfer.text.reasoning import ReasoningSplitter, State, Tags
from jaxinfer.text.tokenizer import Tokenizer, token_bytes, token_id


def wrap_up(tokenizer: Tokenizer, tags: Tags, matcher: Matcher | None) -> list[int]:
    """What ends reasoning that has spent its budget. A grammar owns all that follows the tag."""
    return tokenizer.encode(f"\n{tags.closing}" + ("" if matcher else "\n\n"))


class GrammarProcessor:
    forces = True

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher

    def allowed(self) -> Mask:
        return self._matcher.mask_at_once()

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens()

    def accept(self, token: int) -> None:
        self._matcher.accept(token)

    def fork(self) -> "GrammarProcessor":
        return GrammarProcessor(self._matcher.copy())


class ReasoningProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        tags: Tags,
        state: State,
        budget: int | None,
        matcher: Matcher | None,
        ends: Collection[int],
    ) -> None:
        self._tokenizer, self._tags, self._budget = tokenizer, tags, budget
        self._matcher = matcher
        self._splitter = ReasoningSplitter(tags, state)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = ""  # of the reasoning
        self._forced: deque[int] = deque()
        self._opening = tokenizer.encode(tags.opening)
        self._unending: Mask | None = None
        if matcher:  # a reply that ended in its reasoning would have no answer
            self._unending = np.full_like(matcher.mask(), 2**32 - 1)
            for token in ends:
                self._unending[token // 32] &= ~np.uint32(1 << token % 32)
        self._end_if_due()

    def allowed(self) -> int | Mask | None:
        if self._forced:
            return self._forced[0]
        if self._matcher is None or self._splitter.state == "reasoning":
            return self._unending
        mask = self._matcher.mask_at_once()
        if self._splitter.state == "undecided":
            mask = mask.copy()
            mask[self._opening[0] // 32] |= np.uint32(1 << self._opening[0] % 32)
        return mask

    @property
    def forces(self) -> bool:
        return bool(self._forced or (self._matcher and self._splitter.state == "answer"))

    def forced_tokens(self) -> list[int]:
        if self._matcher and self.forces and not self._forced:
            return self._matcher.forced_tokens()
        return list(self._forced)

    def accept(self, token: int) -> None:
        state, matcher = self._splitter.state, self._matcher
        if self._forced:
            self._forced.popleft()
        elif state == "reasoning":
            self._budget = self._budget and self._budget - 1
        elif matcher and state == "undecided" and not matcher.allows(token):
            self._forced.extend(self._opening[1:])
        elif matcher:
            matcher.accept(token)
            self._splitter.state = "answer"
        if self._splitter.state != "answer":
            text = self._decoder.decode(token_bytes(self._tokenizer, token))
            self._tail = (self._tail + text)[-len(self._tags.closing) :]
            self._splitter.add(text)
        self._end_if_due()

    def fork(self) -> "ReasoningProcessor":
        twin = copy(self)
        twin._splitter, twin._decoder = self._splitter.fork(), copy(self._decoder)
        twin._forced, twin._matcher = self._forced.copy(), self._matcher and self._matcher.copy()
        return twin

    def _end_if_due(self) -> None:
        if self._splitter.state == "reasoning" and not self._forced:
            self._forced.extend(self._ending())

    def _ending(self) -> list[int]:
        closing = self._tags.closing
        # Where the tag is plain text, its last token could otherwise run on into the answer.
        if self._matcher and self._tail.endswith(closing[:-1]):
            last = token_id(self._tokenizer, closing[-1])
            return [] if last is None else [last]
        is_between_characters = not self._decoder.getstate()[0]
        return (
            wrap_up(self._tokenizer, self._tags, self._matcher)
            if self._budget == 0 and is_between_characters
            else []
        )
