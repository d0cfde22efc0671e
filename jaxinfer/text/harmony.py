"""Harmony, the format of gpt-oss. A reply is several messages, each of which has a header that
names its channel: `analysis` for reasoning, `final` for the answer, and `commentary` for calls."""

import re
from collections.abc import Collection
from copy import copy

import numpy as np

from jaxinfer.sampling.metadata import Mask
from jaxinfer.text.grammars import Matcher
from jaxinfer.text.reasoning import ReasoningSplitter, State, Tags
from jaxinfer.text.stops import undecided_from
from jaxinfer.text.tokenizer import Tokenizer, token_bytes

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_BOUNDS = _END, _START, _CHANNEL  # of a message's text
_BOUND = re.compile("|".join(map(re.escape, _BOUNDS)))
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_LONGEST_HEADER = 512  # characters


class _Tags(Tags):
    def state_after(self, prompt: str) -> State:
        """Every prompt ends as reasoning does."""
        return "undecided"


TAGS: Tags = _Tags(f"{_CHANNEL}analysis{_MESSAGE}", f"{_END}{_START}assistant")
EFFORTS = "low", "medium", "high"


class HarmonySplitter(ReasoningSplitter):
    """Headers are dropped, but for a call's, which joins the answer in one form."""

    def __init__(self) -> None:
        super().__init__(TAGS, "undecided")
        self._is_header = True
        self._begun: set[State] = set()  # whose next message is a new paragraph

    @property
    def held(self) -> int:
        return len(self._held) * (self.state != "reasoning")

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        found = {"reasoning": "", "answer": ""}
        self._held += text
        while self._held:
            if self._is_header:
                header, is_whole, rest = self._held.partition(_MESSAGE)
                if is_whole:
                    opening = self._open(header)
                    found[self.state], self._held = found[self.state] + opening, rest
                elif _may_be_header(header):
                    break
                else:  # a model that has lost the format still gets its say
                    self.state, self._held = "answer", _BOUND.sub("", header)
                self._is_header = False
            elif bound := _BOUND.search(self._held):
                found[self.state] += self._held[: bound.start()]
                self._held, self._is_header = self._held[bound.start() :].removeprefix(_END), True
            else:
                certain = len(self._held) if is_last else undecided_from(self._held, _BOUNDS)
                found[self.state] += self._held[:certain]
                self._held = self._held[certain:]
                break
        return found["reasoning"], found["answer"]

    def _open(self, header: str) -> str:
        """Sets the state, and gives what is to stand before the message."""
        if recipient := _RECIPIENT.search(header):
            self.state = "answer"
            return f"{_CHANNEL}commentary to=functions.{recipient[1]}{_MESSAGE}"
        self.state = "reasoning" if f"{_CHANNEL}analysis" in header else "answer"
        gap, self._begun = "\n\n" * (self.state in self._begun), self._begun | {self.state}
        return gap


def _may_be_header(text: str) -> bool:
    starts, text = (*_BOUNDS, "to="), text.lstrip()
    is_like = any(text.startswith(start) or start.startswith(text) for start in starts)
    return is_like and len(text) <= _LONGEST_HEADER


class HarmonyProcessor:
    """It leads the model through each header that it may write, and ends reasoning at its budget.

    A grammar has the answer without its header, or else a call with it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        budget: int | None,
        matcher: Matcher | None,
        ends: Collection[int],
    ) -> None:
        self._tokenizer, self._budget, self._matcher = tokenizer, budget, matcher
        self._words = -(-vocabulary // 32)
        self._end, start, self._channel = (tokenizer.encode(its)[0] for its in _BOUNDS)
        self._in_reasoning = ~self._mask([start, self._channel, *(ends if matcher else ())])
        self._channels = {"final": f"final{_MESSAGE}", "commentary": "commentary"}
        if matcher and not matcher.allows(self._channel):
            del self._channels["commentary"]
        if matcher and not self._may_answer(matcher):
            del self._channels["final"]
        self._state = ""  # a channel, once its header is whole
        self._headers = self._headers_after("")
        if budget != 0:
            self._headers["analysis"] = tokenizer.encode(TAGS.opening)

    def allowed(self) -> int | Mask | None:
        if not self._state:
            return self._mask([tokens[0] for tokens in self._headers.values()])
        if self._state == "analysis":
            return self._end if self._budget == 0 else self._in_reasoning
        if not self._matcher:
            return None
        mask = self._matcher.mask_at_once()
        return mask & ~self._mask([self._channel]) if self._state == "final" else mask

    @property
    def forces(self) -> bool:
        return bool(self._matcher) and self._state in self._channels

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens() if self._matcher and self.forces else []

    def accept(self, token: int) -> None:
        if not self._state:
            self._follow_header(token)
        elif self._state != "analysis":
            if self._matcher:
                self._matcher.accept(token)
        elif token == self._end:
            self._state, self._headers = "", self._headers_after(f"{_START}assistant")
        else:
            self._budget = self._budget and self._budget - 1

    def fork(self) -> "HarmonyProcessor":
        twin = copy(self)
        twin._matcher = self._matcher and self._matcher.copy()
        return twin

    def _follow_header(self, token: int) -> None:
        self._headers = {name: its[1:] for name, its in self._headers.items() if its[0] == token}
        self._state = next((name for name, rest in self._headers.items() if not rest), "")
        if self._state == "commentary" and self._matcher:
            for each in self._tokenizer.encode(f"{_CHANNEL}commentary"):
                self._matcher.accept(each)

    def _headers_after(self, lead: str) -> dict[str, list[int]]:
        return {
            name: self._tokenizer.encode(lead + _CHANNEL + its)
            for name, its in self._channels.items()
        }

    def _may_answer(self, matcher: Matcher) -> bool:
        """Unless a call is required, which only space may precede."""
        firsts = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))
        others = (int(token) for token in firsts if token != self._channel)
        return any(token_bytes(self._tokenizer, token).strip() for token in others)

    def _mask(self, tokens: Collection[int]) -> Mask:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask
