"""A thread that owns a copy of the model: its inbox, and how it stops."""

import logging
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from jaxinfer.errors import EngineStopped, Error
from jaxinfer.platform.device import own_semantics
from jaxinfer.platform.shortages import shortage_in

log = logging.getLogger(__name__)

R = TypeVar("R")


class EngineThread(Generic[R]):
    """Any thread may use its public methods. All else happens on its own, which starts here."""

    def __init__(self, runner: R) -> None:
        self._runner: R | None = runner
        self.stopped: str | None = None  # why, once it has
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._gate = threading.Lock()  # keeps a request from slipping in as the loop stops
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _step_until_stopped(self, runner: R) -> None:
        raise NotImplementedError

    def _fail_all(self) -> None:
        raise NotImplementedError

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _post(self, work: Callable[[], None]) -> None:
        with self._gate:
            if self.stopped:
                raise EngineStopped(self.stopped)
            self._inbox.put(work)

    def _read_inbox(self, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            self._inbox.get()()
            wait = False

    def _run(self) -> None:
        try:
            with own_semantics():
                self._step_until_stopped(cast(R, self._runner))
        except Exception as error:  # a failed step may have consumed a donated cache
            if not ((shortage := shortage_in(error)) or isinstance(error, Error)):
                log.exception("The engine has stopped")
            self.stopped = self.stopped or f"the engine has stopped: {shortage or error}"
            traceback.clear_frames(error.__traceback__)
        self._runner = None  # the last hold on the device's memory
        with self._gate:
            self._read_inbox(wait=False)
        self._fail_all()
