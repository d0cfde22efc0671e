"""Keeping connections within the process's limit on open files, and going on if it is reached."""

import errno
import logging
import math
import os
import resource
import time
from contextlib import suppress

log = logging.getLogger(__name__)

_RESERVE = 32  # for the journal, adapters and pictures' URLs
_QUIET_SECONDS = 60

_last_shortage = -math.inf


def make_room(connections: int) -> int:
    """Raises the limit as far as is needed and allowed, and gives how many of them then fit.

    Each may have an upload on disk as well.
    """
    taken = len(os.listdir("/dev/fd")) + _RESERVE  # noqa: PTH208
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = taken + 2 * connections
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return connections
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    return max(1, (soft - taken) // 2)


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def probe() -> None:
    """The event loop turns clients away without a word when it cannot accept them."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if is_shortage(error):
            note_shortage()


def note_shortage(fact: str = "it cannot open another") -> None:
    """One line, until there has been none for a while."""
    global _last_shortage
    if (now := time.monotonic()) - _last_shortage > _QUIET_SECONDS:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        log.warning(
            "The server is out of open files, and turns some clients away: %s (ulimit -n is %d)",
            fact,
            limit,
        )
    _last_shortage = now
