"""Which of a reply's tokens spell its text, once reasoning, calls and stop strings are cut out."""

from collections import deque
from dataclasses import replace

from jaxinfer.results import Logprob
from jaxinfer.text.stops import Held


class TextAligner:
    """Follows the decoded text, each part of which is either shown or dropped, in order.

    A token is listed once, when the last of it is settled, and with only the bytes that are shown.
    """

    def __init__(self) -> None:
        self._undecoded: list[Logprob] = []  # tokens that have given no text yet
        self._unsettled: deque[Logprob] = deque()  # each with its share of `_text` as its bytes
        self._text, self._shown = Held(), b""  # the second is of the first unsettled token

    def add(self, logprob: Logprob | None, text: str) -> None:
        """`text` is what the detokenizer gave for the token, or at the end for none."""
        self._undecoded += [logprob] if logprob else []
        if not text:
            return
        rest, shares = text.encode(), deque[Logprob]()
        while self._undecoded:
            token = self._undecoded.pop()
            start = max(0, len(rest) - len(token.bytes)) if self._undecoded else 0
            shares.appendleft(replace(token, bytes=rest[start:]))
            rest = rest[:start]
        self._unsettled += shares
        self._text.add(text)

    def show(self, text: str, *, is_cut: bool = False) -> list[Logprob]:
        """Drops what comes before `text`. If it `is_cut`, no more of its last token follows."""
        listed = self._settle(max(0, str(self._text).find(text)), is_shown=False)
        listed += self._settle(len(text), is_shown=True)
        return listed + self._list_first() if is_cut else listed

    def drop(self, but: int) -> list[Logprob]:
        """All but so many last characters."""
        return self._settle(max(0, len(self._text) - but), is_shown=False)

    def _settle(self, characters: int, *, is_shown: bool) -> list[Logprob]:
        if not characters:
            return []
        text = self._text.take()
        size, self._text = len(text[:characters].encode()), Held(text[characters:])
        listed = []
        while size and self._unsettled:
            token = self._unsettled[0]
            self._shown += token.bytes[:size] * is_shown
            if size < len(token.bytes):
                self._unsettled[0] = replace(token, bytes=token.bytes[size:])
                break
            listed += self._list_first()
            size -= len(self._unsettled.popleft().bytes)
        return listed

    def _list_first(self) -> list[Logprob]:
        shown, self._shown = self._shown, b""
        return [replace(self._unsettled[0], bytes=shown)] if shown else []
