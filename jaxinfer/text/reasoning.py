"""Dividing a reply into its reasoning and its answer, while it arrives."""

from copy import copy
from typing import Literal, NamedTuple

from jaxinfer.text.stops import Held, undecided_from

State = Literal["undecided", "reasoning", "answer"]


class Tags(NamedTuple):
    opening: str
    closing: str

    def state_after(self, prompt: str) -> State:
        """A template may have begun the reasoning, or ended it too."""
        if prompt.rstrip().endswith(self.opening):
            return "reasoning"
        return "answer" if prompt.rstrip().endswith(self.closing) else "undecided"


KNOWN_TAGS = [
    Tags("<think>", "</think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
]


class ReasoningSplitter:
    """Reasoning comes first or not at all. The tags, and the space around them, are dropped."""

    def __init__(self, tags: Tags, state: State, *, trims_answer: bool = True) -> None:
        self._opening, self._closing = tags
        self._trimmed = ("reasoning", "answer") if trims_answer else ("reasoning",)
        self.state, self._held, self._after_tag = state, "", state in self._trimmed
        self._space = Held()  # that follows a `_held` of nothing but space

    def fork(self) -> "ReasoningSplitter":
        twin = copy(self)
        twin._space = Held(str(self._space))
        return twin

    @property
    def held(self) -> int:
        """How many of the last characters may yet turn out to be the answer."""
        return len(self._held) + len(self._space) if self.state == "undecided" else 0

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. What may begin a tag is held back."""
        if self.state == "answer" and not self._after_tag:
            return "", text
        if not (is_last or text.strip() or self._held.strip()) and self._closing.strip():
            self._space.add(text)
            return "", ""
        self._held += self._space.take() + text
        if self.state == "undecided":
            start = self._held.lstrip()
            if start.startswith(self._opening):
                self._enter("reasoning", start.removeprefix(self._opening))
            elif is_last or not self._opening.startswith(start):
                self.state = "answer"

        reasoning = ""
        if self.state == "reasoning":
            before, closed, after = self._held.partition(self._closing)
            if not (closed or is_last):
                before = before[: undecided_from(before, [self._closing])]
            reasoning = self._release(len(before.rstrip()))
            if closed:
                self._enter("answer", after)
        return reasoning, self._release(len(self._held)) if self.state == "answer" else ""

    def _enter(self, state: State, rest: str) -> None:
        self.state, self._held, self._after_tag = state, rest, state in self._trimmed

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        text = text.lstrip() if self._after_tag else text
        self._after_tag = self._after_tag and not text
        return text
