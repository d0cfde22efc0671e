"""Finding strings in a text that arrives in pieces."""

from collections.abc import Iterable, Mapping, Sequence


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


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    `silent` maps the spellings of tokens that give no text to characters that stand in for them.
    """

    def __init__(self, stops: Sequence[str], silent: Mapping[str, str]) -> None:
        self._stops = {_standing_in(stop, silent): stop for stop in stops} | {s: s for s in stops}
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
        at = undecided_from(text, self._stops)
        self.held = text[at:]
        return self._seen(text[:at])

    def flush(self) -> str:
        text, self.held = self.held, ""
        return self._seen(text)

    def _seen(self, text: str) -> str:
        return text.translate(self._unseen) if self._unseen else text


def _standing_in(stop: str, silent: Mapping[str, str]) -> str:
    for spelling in sorted(silent, key=len, reverse=True):
        stop = stop.replace(spelling, silent[spelling])
    return stop
