"""Dividing a reply into its reasoning and its answer, while it arrives."""

from typing import Literal


def opens_reasoning(prompt: str, tags: tuple[str, str]) -> bool:
    """Whether the template has begun the reasoning, so that the reply will lack the opening tag."""
    return prompt.rstrip().endswith(tags[0])


class ReasoningSplitter:
    """Reasoning comes first or not at all. The tags, and the space around them, are dropped."""

    def __init__(self, tags: tuple[str, str], *, is_open: bool) -> None:
        self._opening, self._closing = tags
        self._state: Literal["undecided", "reasoning", "answer"]
        self._state = "reasoning" if is_open else "undecided"
        self._held, self._after_tag = "", is_open

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. What may begin a tag is held back."""
        self._held += text
        if self._state == "undecided":
            start = self._held.lstrip()
            if start.startswith(self._opening):
                self._enter("reasoning", start.removeprefix(self._opening))
            elif is_last or not self._opening.startswith(start):
                self._state = "answer"

        reasoning = ""
        if self._state == "reasoning":
            before, closed, after = self._held.partition(self._closing)
            if not (closed or is_last):
                starts = range(max(len(before) - len(self._closing), 0), len(before) + 1)
                before = before[: next(i for i in starts if self._closing.startswith(before[i:]))]
            reasoning = self._release(len(before.rstrip()))
            if closed:
                self._enter("answer", after)
        return reasoning, self._release(len(self._held)) if self._state == "answer" else ""

    def _enter(self, state: Literal["reasoning", "answer"], rest: str) -> None:
        self._state, self._held, self._after_tag = state, rest, True

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        text = text.lstrip() if self._after_tag else text
        self._after_tag = self._after_tag and not text
        return text
