"""Finding strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache


def undecided_from(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` begins that more text could turn into a marker."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, earliest)
        earliest = earliest if at < 0 else at
    return earliest


def first_marker(text: str, markers: Iterable[str]) -> tuple[int, str] | None:
    """The marker that is complete first, so that where the pieces end makes no difference."""
    found = [(at + len(m), at, m) for m in markers if (at := text.find(m)) >= 0]
    return min(found)[1:] if found else None


class Held:
    """Text that waits. Unlike a string, it is not copied each time that it grows."""

    def __init__(self, text: str = "") -> None:
        self._pieces, self._length = [text], len(text)

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)

    def take(self) -> str:
        text, self._pieces, self._length = str(self), [], 0
        return text


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    `silent` maps the spellings of tokens that give no text to characters that stand in for them.
    """

    def __init__(self, stops: Sequence[str], silent: Mapping[str, str]) -> None:
        self._stops = _spellings(tuple(stops), tuple(silent.items()))
        self._sorted = sorted(self._stops)
        self._initials = {stop[0] for stop in self._stops}
        self._unseen = str.maketrans("", "", "".join(silent.values()))
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        if self.found:
            return ""
        text = self.held + text
        if self._initials.isdisjoint(text):
            return self._seen(text)
        if match := first_marker(text, self._stops):
            self.held, self.found = "", self._stops[match[1]]
            return self._seen(text[: match[0]])
        at = next(at for at in range(len(text) + 1) if self._may_begin(text[at:]))
        self.held = text[at:]
        return self._seen(text[:at])

    def flush(self) -> str:
        text, self.held = self.held, ""
        return self._seen(text)

    def _may_begin(self, text: str) -> bool:
        """Whether a stop string begins so. A place that fails is never tried again."""
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    def _seen(self, text: str) -> str:
        return text.translate(self._unseen) if self._unseen else text


@lru_cache(maxsize=4)  # for all of a request's replies
def _spellings(stops: tuple[str, ...], silent: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Each stop string as it is, and with the characters that stand in for its silent tokens."""
    spelt = list(stops)
    for spelling, letter in sorted(silent, key=lambda pair: -len(pair[0])):
        spelt = [stop.replace(spelling, letter) for stop in spelt]
    return dict(zip([*spelt, *stops], stops * 2, strict=True))
