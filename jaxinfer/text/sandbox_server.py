"""The program behind sandbox.py. It forks for each socket that it is sent, and reports deaths."""

import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from jaxinfer.errors import Error

SECONDS = struct.Struct("d")  # which a call may take. Its method and arguments follow

_STACK, _MOST_GROWTH = 2**26, 2**26  # bytes
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# Rust aborts when it can get no memory.
_LIMITS: dict[int, str] = {signal.SIGPROF: "time", signal.SIGABRT: "memory"}
_LIMITS |= {signal.SIGSEGV: "depth", signal.SIGBUS: "depth"}


def _serve(host: object, control: socket.socket) -> NoReturn:
    deaths, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, Connection] = {}
    while True:
        poller = select.poll()
        for source in (control, deaths):
            poller.register(source, select.POLLIN)
        for connection in children.values():
            poller.register(connection, select.POLLHUP)
        ready = dict(poller.poll())
        for pid in [pid for pid, its in children.items() if its.fileno() in ready]:
            os.kill(pid, signal.SIGKILL)
            children.pop(pid).close()
        if deaths.fileno() in ready:
            deaths.recv(4096)
            _reap(children)
        if control.fileno() in ready:
            message, descriptors, *_ = socket.recv_fds(control, 1, 1)
            if not message:
                os.killpg(0, signal.SIGKILL)
            for connection in map(Connection, descriptors):
                try:
                    pid = os.fork()
                except OSError as error:
                    _end(connection, "failed", f"no process could be started: {error}")
                    continue
                if not pid:
                    signal.set_wakeup_fd(-1)
                    for other in (control, deaths, alarm):
                        other.close()
                    children.clear()  # which closes them
                    _answer(host, connection)
                children[pid] = connection


def _reap(children: dict[int, Connection]) -> None:
    with suppress(ChildProcessError):
        while (death := os.waitpid(-1, os.WNOHANG))[0]:
            if connection := children.pop(death[0], None):
                code = os.waitstatus_to_exitcode(death[1])
                if -code in _LIMITS:
                    _end(connection, "passed", _LIMITS[-code])
                else:
                    _end(connection, "failed", f"its process ended with {code}")


def _end(connection: Connection, outcome: str, reason: str) -> None:
    with connection, suppress(OSError):
        connection.send((outcome, reason, 0.0, True))


def _answer(host: object, connection: Connection) -> NoReturn:
    try:
        os.dup2(1, 2)  # which leads nowhere. Its last words might quote a user
        most = _peak() + _MOST_GROWTH
        while True:
            message, began = connection.recv_bytes(), time.process_time()
            signal.setitimer(signal.ITIMER_PROF, *SECONDS.unpack_from(message))  # which kills
            outcome = _outcome(host, message[SECONDS.size :])
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send((*outcome, time.process_time() - began, _peak() > most))
    finally:
        os._exit(1)


def _outcome(host: object, call: bytes) -> tuple[str, Any]:
    if isinstance(host, Error):
        return "raised", host
    try:
        method, arguments = pickle.loads(call)
        return "returned", getattr(host, method)(*arguments)
    except Error as error:
        return "raised", error
    except MemoryError:
        return "passed", "memory"
    except RecursionError:
        return "passed", "depth"
    except Exception as error:
        return "failed", f"{error!r:.500}"


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def _limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    with suppress(ValueError):  # a lower one is in force already
        resource.setrlimit(kind, (most, hard))


def _main() -> NoReturn:
    try:
        with Connection(os.dup(0)) as connection:
            name, arguments = connection.recv()
        host = pkgutil.resolve_name(name)(*arguments)
    except (EOFError, ConnectionError):
        sys.exit()
    except Error as error:
        host = error
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK)
    _limit(resource.RLIMIT_DATA, int(sys.argv[1]))
    _serve(host, socket.socket(fileno=0))


if __name__ == "__main__":
    _main()
