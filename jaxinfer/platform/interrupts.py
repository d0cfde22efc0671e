"""Ctrl-C is never lost, and ends a command promptly and without a traceback."""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_CLEAN_UP_SECONDS = 5
_RESEND_SECONDS = 0.005  # sent at once, it would find the same code running


def insisting() -> AbstractContextManager[object]:
    """Ctrl-C in the block reaches its caller, unless the application handles the signal itself."""
    is_usual = _own_handler() is signal.default_int_handler
    return _interrupted_by([signal.SIGINT]) if is_usual else nullcontext()


def exempt(items: Any) -> Any:
    """The caller's own iterator may catch Ctrl-C, to end its input."""

    def passed() -> Iterator[Any]:
        while True:
            is_ours = getattr(_own_handler(), "__module__", None) == __name__
            with raising() if is_ours else nullcontext():
                taken = list(islice(items, 1))
            if not taken:
                return
            yield from taken

    return passed() if isinstance(items, Iterator) and not hasattr(items, "read") else items


@contextmanager
def ending_the_process() -> Iterator[None]:
    """A signal unwinds the block, so that half-written files go, and then takes its usual effect.

    Native code may print the interrupt, turn it into any error, or wait for a thread that is
    compiling. None of that shows, or keeps the process for long.
    """
    received: list[int] = []

    def note(number: int) -> None:
        received.append(number)
        sys.excepthook = lambda *_: None
        _later(_CLEAN_UP_SECONDS, os._exit, 128 + number)

    with _interrupted_by(_ENDING, note):
        try:
            yield
        finally:
            if received:
                _die_of(received[0])
            atexit.register(ending_at_once)


def ending_at_once() -> ExitStack:
    """A signal kills the process, whatever it is doing."""
    return handled(_ENDING, signal.SIG_DFL)


def raising() -> ExitStack:
    """For a part in which Ctrl-C may be caught, and is then no reason to end."""
    return handled([signal.SIGINT], signal.default_int_handler)


class _Witness:
    """It lives as long as the exception that holds it, which cannot be watched itself."""


@contextmanager
def _interrupted_by(
    numbers: Iterable[int], note: Callable[[int], None] = lambda _: None
) -> Iterator[None]:
    """A signal raises KeyboardInterrupt, and is sent again if that dies within the block.

    Python drops what a finalizer raises, or a callback of its collector such as JAX's. And some
    native code, such as msgspec's, clears any error from the Python that it calls.
    """
    thread, report = threading.get_ident(), sys.unraisablehook

    def watched(number: int) -> KeyboardInterrupt:
        error = KeyboardInterrupt()
        vars(error)["witness"] = witness = _Witness()
        resending = _RESEND_SECONDS, signal.pthread_kill, thread, number
        undoing.callback(weakref.finalize(witness, _later, *resending).detach)
        return error

    def interrupt(number: int, frame: FrameType | None) -> None:
        note(number)
        raise watched(number)

    def report_others(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)

    def restore_hook() -> None:
        if sys.unraisablehook is report_others:  # or else the block has set one that is to stay
            sys.unraisablehook = report

    with ExitStack() as undoing:
        undoing.callback(restore_hook)
        sys.unraisablehook = report_others
        with handled(numbers, interrupt):
            yield


def _own_handler() -> object:
    """Only the main thread has one."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


def handled(numbers: Iterable[int], handler: Any) -> ExitStack:
    """Closing the result undoes it. Signals that are ignored, as under `nohup`, stay so."""
    undoing = ExitStack()
    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:
            undoing.callback(signal.signal, number, signal.signal(number, handler))
    return undoing


def _later(seconds: float, work: Callable[..., object], *arguments: object) -> None:
    """Unlike `threading.Timer`, it takes no lock that the interrupted code might hold."""

    def run() -> None:
        time.sleep(seconds)
        work(*arguments)

    _thread.start_new_thread(run, ())


def _die_of(number: int) -> NoReturn:
    """By the signal itself, as only then does a shell stop the script that ran us."""
    ending_at_once()
    with suppress(OSError):
        sys.stdout.flush()
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is immune
