"""Segments for a model that gives only tokens: they end with a sentence, or at a pause."""

from collections.abc import Iterable

from jaxinfer.speech.transcript import Segment, TimedToken, begins_word, words_of

_STOPS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")
_PAUSE, _LONGEST = 1.5, 12.0  # seconds
_MOST_TOKENS = 1000


class Sentences:
    def __init__(self, *, with_words: bool) -> None:
        self._with_words, self._open = with_words, list[TimedToken]()

    def add(self, tokens: Iterable[TimedToken]) -> list[Segment]:
        """Gives those that have ended."""
        ended = []
        for token in tokens:
            ended += self.end() if self._ends_before(token) else []
            self._open.append(token)
        return ended

    def end(self) -> list[Segment]:
        tokens, self._open = self._open, []
        if not (text := "".join(token.text for token in tokens).strip()):
            return []
        ids, logprob = [t.id for t in tokens], sum(t.logprob for t in tokens) / len(tokens)
        words = words_of(tokens) if self._with_words else []
        return [Segment(text, tokens[0].start, tokens[-1].end, ids, logprob, words=words)]

    def _ends_before(self, token: TimedToken) -> bool:
        if not (tokens := self._open) or not begins_word(token.text):
            return len(tokens) >= _MOST_TOKENS
        is_late = (
            token.start - tokens[-1].end >= _PAUSE or token.start - tokens[0].start >= _LONGEST
        )
        return is_late or tokens[-1].text.endswith(_STOPS)
