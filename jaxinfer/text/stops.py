"""Finding strings in a text that arrives in pieces."""

from collections.abc import Iterable, Sequence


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
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._initials = {stop[0] for stop in stops}
        self.found: str | None = None

    def add(self, text: str) -> str:
        if self.found:
            return ""
        text = self._held + text
        if self._initials.isdisjoint(text):
            return text
        if match := first_marker(text, self._stops):
            self._held, (at, self.found) = "", match
            return text[:at]
        at = undecided_from(text, self._stops)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
