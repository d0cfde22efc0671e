"""Running out of memory, files or threads, which each library reports in a way of its own."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jaxinfer.errors import Error, ResourceError

_SPARE_FILES = 24  # Orbax and TensorStore read with so many, and report a lack with much noise
_ADVICE = {
    r"too many open files": "out of open files: raise the limit, which `ulimit -n` shows",
    r"can't start new thread|Resource temporarily unavailable": (
        "cannot start a thread: free some memory, or raise the limit that `ulimit -u` shows"
    ),
    r"MemoryError|out of memory|allocate memory|bad_alloc|failed to map segment": (
        "out of memory: free some, or use a smaller model or engine.context_capacity"
    ),
}


def shortage_in(error: BaseException | None, since: BaseException | None = None) -> str | None:
    """What ran out. It may lie behind another error, such as one that calls a file unreadable."""
    while error and error is not since:
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, _said(error), re.IGNORECASE):
                return advice
        error = error.__cause__ or error.__context__
    return None


def _said(error: BaseException) -> str:
    """Without a file's name or our own messages, which may hold any words."""
    if isinstance(error, Error | BlockingIOError):
        return ""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}"


def require_spare_files() -> None:
    with ExitStack() as opened:
        for _ in range(_SPARE_FILES):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


@contextmanager
def explained() -> Iterator[None]:
    earlier = sys.exception()  # the caller may be recovering from one
    try:
        yield
    except Exception as error:
        if advice := shortage_in(error, earlier):
            raise ResourceError(advice) from error
        raise
