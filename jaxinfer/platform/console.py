"""What people see on stderr: the log and progress bars."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LEVELS = {"trace": logging.DEBUG - 5, "off": logging.CRITICAL + 1}

_bars: list[Any] = []  # the one display that all threads share, while it has a bar
_changing = threading.RLock()


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, as notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging(level: str) -> None:
    """Sets our log level, and prints the log unless the application handles logging itself."""
    log = logging.getLogger("jaxinfer")
    log.setLevel(_LEVELS.get(level, level.upper()))
    if not log.hasHandlers():
        handler = _Stderr()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
        log.propagate = False


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, which shows in terminals and notebooks."""
    if not ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        yield lambda _: None
        return
    with _changing:
        _bars[:] = _bars or [_display()]
        task = (display := _bars[0]).add_task(description, total=total)
        display.start()
        display.console.show_cursor()  # a signal may end the process under another thread's bar
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        with _changing:
            display.remove_task(task)
            if not display.tasks:
                _bars.pop().stop()


def _display() -> Any:
    from rich import progress as bars  # slow to import
    from rich.console import Console

    console = Console(stderr=True)
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
