"""What people see on stderr: the log and progress bars."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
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
    if not _shows_bars():
        yield lambda _: None
        return
    with _bar(description, total) as update:
        yield lambda amount: update(advance=amount)


@contextmanager
def counting(things: str, total: int, done: int, interval: float) -> Iterator[Callable[[], None]]:
    """For a long job. Where no bar shows, a line does, at most every `interval` seconds if any."""
    began, before = time.monotonic(), done
    printed = began

    def state() -> str:
        if not (rate := (done - before) / max(time.monotonic() - began, 1e-3)):
            return f"{done} of {total} {things}"
        left = timedelta(seconds=round(max(0, total - done) / rate))
        return (
            f"{done} of {total} {things}, {rate:,.{1 if rate >= 1 else 3}f} a second, {left} left"
        )

    def advance() -> None:
        nonlocal done, printed
        done += 1
        if update:
            update(completed=done, description=state())
        elif 0 < interval <= time.monotonic() - printed:
            printed = time.monotonic()
            with suppress(OSError):  # a log that is lost is no reason to stop
                print(time.strftime("%H:%M:%S"), state(), file=sys.stderr, flush=True)

    with _bar(state(), total) if _shows_bars() else nullcontext() as update:
        if update:
            update(completed=done)
        yield advance


def _shows_bars() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return bool(sys.stderr and sys.stderr.isatty()) or hasattr(shell, "kernel")


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    with _changing:
        _bars[:] = _bars or [_display()]
        task = (display := _bars[0]).add_task(description, total=total)
        display.start()
        display.console.show_cursor()  # a signal may end the process under another thread's bar
    try:
        yield partial(display.update, task)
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
