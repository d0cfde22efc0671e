"""Running other people's programs, such as grammars and templates, in processes of their own.

Native code can overflow its stack, and no thread can be stopped. A process can be given so much
time and memory, and whatever becomes of it, only its own request fails.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from jaxinfer.errors import EngineError, EngineStopped, Error, RequestError
from jaxinfer.text import sandbox_server

_PATIENCE = 0.05  # seconds between looks at whether the work is still wanted
_CANCELLED = ContextVar[threading.Event | None]("cancelled", default=None)
_MOST_IDLE = 8
_WAS_CANCELLED, _WAS_CLOSED = "the request has been cancelled", "the model has been closed"
_ALONE = {"TOKENIZERS_PARALLELISM": "false"}  # as what forks must have no threads


class Overrun(RequestError):
    """The work has passed a limit."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Within it, this thread's work in a sandbox ends with an error once the event is set."""
    before = _CANCELLED.set(event)
    try:
        yield
    finally:
        _CANCELLED.reset(before)


def wait_for(is_ready: Callable[[float | None], bool]) -> None:
    """`is_ready` waits for at most so many seconds."""
    cancelled = _CANCELLED.get()
    while not (cancelled and cancelled.is_set()):
        if is_ready(_PATIENCE if cancelled else None):
            return
    raise EngineError(_WAS_CANCELLED)


class Sandboxes:
    """One process makes `host(*arguments)`, and each sandbox is a fork of it."""

    def __init__(self, host: str, *arguments: Any, memory: int) -> None:
        """`host` is `module:name`, and must not import JAX. `memory` is in bytes."""
        self.memory, self._setup = memory, (host, arguments)
        self._idle = deque[Connection](maxlen=_MOST_IDLE)
        self._server: _Server | None = None
        self._lock, self.is_closed = threading.Lock(), False

    def start(self) -> None:
        """Ahead of the first use, and without waiting for it."""
        with self._lock:
            self._running()

    def take(self) -> "Sandbox":
        """It is given back when it is dropped, and keeps what earlier calls have left in it."""
        with self._lock:
            server = self._running()
            while self._idle:
                if not (connection := self._idle.pop()).poll():  # or else it has been killed
                    return Sandbox(self, connection, self._idle.append)
            return Sandbox(self, server.fork(), self._idle.append)

    def close(self) -> None:
        self.is_closed = True
        if self._server:
            self._server.stop()

    def _running(self) -> "_Server":
        if self.is_closed:
            raise EngineStopped(_WAS_CLOSED)
        if self._server is None or not self._server.is_ours():
            self._idle = deque(maxlen=_MOST_IDLE)
            self._server = _Server(self.memory, self._setup)
        return self._server


class Sandbox:
    """For one thread at a time."""

    def __init__(
        self, owner: Sandboxes, connection: Connection, give_back: Callable[[Connection], None]
    ) -> None:
        self._owner, self._connection = owner, connection
        self._is_busy = is_busy = list[bool]()  # then it is killed instead, as it has yet to answer
        self._give_back = weakref.finalize(self, lambda: None if is_busy else give_back(connection))
        self._failure: tuple[type[Error], str] | None = None
        self.spent = 0.0  # seconds of processor time, by the last call

    def call(self, subject: str, seconds: float, method: str, *arguments: Any) -> Any:
        """A method of the host, for so much processor time. Errors name the work as `subject`."""
        self.send(subject, seconds, method, *arguments)
        return self.receive()

    def send(self, subject: str, seconds: float, method: str, *arguments: Any) -> None:
        """The first half of `call`."""
        try:
            message = cloudpickle.dumps((method, arguments))  # which takes a notebook's classes
        except Exception as error:  # an object says for itself how it is pickled
            raise RequestError(f"{subject} takes only what can be pickled: {error}") from None
        self._asked, self._is_busy[:] = (subject, seconds), [True]
        if self._failure is None:
            with suppress(ConnectionError):  # which shows when receiving
                self._connection.send_bytes(sandbox_server.SECONDS.pack(seconds) + message)

    def has_answered(self, patience: float) -> bool:
        return self._failure is not None or self._connection.poll(patience)

    def receive(self) -> Any:
        if self._failure is None:
            subject, seconds = self._asked
            match self._outcome():
                case "returned", value:
                    return value
                case "raised", Error() as refusal:
                    raise refusal
                case "passed", limit:
                    self._end(Overrun, f"{subject} {self._excess(limit, seconds)}")
                case _ if self._owner.is_closed:
                    self._end(EngineStopped, _WAS_CLOSED)
                case _, reason:
                    self._end(EngineError, f"{subject} has failed: {reason}")
        assert self._failure
        raise self._failure[0](self._failure[1])

    def _outcome(self) -> tuple[str, Any]:
        try:
            if _CANCELLED.get():
                wait_for(self._connection.poll)
            outcome, value, self.spent, has_grown = self._connection.recv()
        except (EOFError, ConnectionError):
            return "failed", "its process has ended"
        except BaseException:
            self._end(EngineError, _WAS_CANCELLED)
            raise
        self._is_busy.clear()
        if has_grown:  # its memory comes back only when it ends
            self._give_back.detach()
        return outcome, value

    def _end(self, kind: type[Error], message: str) -> None:
        self._failure = kind, message
        self._give_back.detach()
        self._connection.close()  # upon which it is killed

    def _excess(self, limit: str, seconds: float) -> str:
        if limit == "time":
            return f"needs more than {seconds:.2g} s of processor time"
        if limit == "memory":
            return f"needs more than {self._owner.memory >> 20} MiB of memory"
        return "nests or chains its parts too deeply"


class _Server:
    def __init__(self, memory: int, setup: object) -> None:
        self._control, theirs = _socket_pair()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", sandbox_server.__name__, str(memory)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ALONE | {"PYTHONPATH": paths},
                start_new_session=True,  # Ctrl-C is for us
            )
        self._parent = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._process, self._control, self._parent)
        with suppress(OSError), Connection(os.dup(self._control.fileno())) as connection:
            connection.send(setup)

    def is_ours(self) -> bool:
        """Not if it has been killed, or if this process is a fork of the one that started it."""
        return self._parent == os.getpid() and self._process.poll() is None

    def fork(self) -> Connection:
        ours, theirs = _socket_pair()
        with theirs, suppress(OSError):  # if it has ended, so has the connection
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return Connection(ours.detach())


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    for end in (pair := socket.socketpair()):
        end.setblocking(True)  # whatever default timeout the application has set
    return pair


def _stop(process: subprocess.Popen[bytes], control: socket.socket, parent: int) -> None:
    control.close()
    if parent == os.getpid() and process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
