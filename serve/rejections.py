"""A line in the log for each request that is refused, with its cause and none of its text."""

import logging
import re
import time

from starlette.types import Scope

from jaxinfer.serve.errors import Failure

log = logging.getLogger(__name__)

_MOST_LINES, _PERIOD_SECONDS = 100, 10
_LONGEST_PATH, _LONGEST_CAUSE = 100, 300

# As `repr` writes a string, which a limit on its length may have cut short.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)
_OF_TYPES = re.compile(r"(?i)expected `|object (missing|contains) |invalid value …")  # msgspec's


def cause_of(failure: Failure) -> str:
    """A message may quote the request. After a colon, so may a template or a library."""
    if failure.code == "host_not_allowed":
        return failure.message
    parts = _QUOTED.sub("…", failure.message).split(": ")
    ours = 2 if failure.code or (parts[1:] and _OF_TYPES.match(parts[1])) else 1
    ours = 1 if "template" in parts[0] else ours
    return ": ".join(parts[:ours] + ["…"] * (len(parts) > ours))


class RejectionLog:
    """No client can fill the disk through it."""

    def __init__(self) -> None:
        self._lines, self._until = 0, 0.0

    def write(self, failure: Failure, scope: Scope) -> None:
        """The scope is empty if the request's head was not read."""
        if (now := time.monotonic()) > self._until:
            self._lines, self._until = 0, now + _PERIOD_SECONDS
        self._lines += 1
        if self._lines <= _MOST_LINES:
            path = scope.get("path", "")[:_LONGEST_PATH]
            request = scope.get("request_id"), scope.get("method"), path
            words = "Rejected", *request, "with", str(failure.status), failure.code
            line = f"{' '.join(filter(None, words))}: {cause_of(failure)[:_LONGEST_CAUSE]}"
            log.warning("%s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
        elif self._lines == _MOST_LINES + 1:
            log.warning("Further rejections in these %d s are only counted", _PERIOD_SECONDS)
