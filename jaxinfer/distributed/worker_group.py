"""Node 0's hold on its workers: admitting them, hearing from them, and letting them go."""

import hmac
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from jaxinfer.config.schema import Distributed
from jaxinfer.distributed import compatibility
from jaxinfer.distributed.launch import Process
from jaxinfer.distributed.link import SILENCE_SECONDS, Broken, Link, encode
from jaxinfer.distributed.messages import Fault, Heartbeat, Hello, Message, Orders, Stop, Welcome
from jaxinfer.distributed.topology import Topology
from jaxinfer.errors import EngineStopped
from jaxinfer.platform.machine import listen

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

_HELLO_BYTES = 2**16
_EXIT_SECONDS = 0.25


class WorkerGroup:
    """Losing one worker ends them all, as the others may be waiting for it in a collective."""

    def __init__(
        self, settings: Distributed, topology: Topology, key: str, common: Mapping[str, str]
    ) -> None:
        self._settings, self._topology, self._key, self._common = settings, topology, key, common
        self._listener = listen(settings.control_host or "127.0.0.1", settings.control_port)
        self.host, self.port = self._listener.getsockname()[:2]
        self.on_loss: Callable[[str], None] = lambda reason: None
        self._links: dict[int, Link] = {}
        self._processes: list[Process] = []
        self._readers: list[threading.Thread] = []
        self._inboxes = [queue.SimpleQueue[Message | None]() for _ in topology.places]
        self._lock, self._ending = threading.Lock(), threading.Lock()
        self._telling = threading.Lock()  # all ranks must stop after the same step
        self.ended: str | None = None  # why, once it has
        threading.Thread(target=self._accept, name="workers", daemon=True).start()

    def start(self, rank: int, orders: Orders) -> None:
        node = self._topology.node_of(rank)
        self._processes.append(Process(node, rank, orders, partial(self.lose, rank)))

    def await_all(self) -> None:
        self.from_all(Hello, f"connect to {self.host}:{self.port}")
        self._stop_listening()

    def name(self, rank: int) -> str:
        return f"rank {rank} on node {self._topology.places[rank].node}"

    def tell(self, ranks: Iterable[int], message: Message) -> None:
        frame = encode(message)
        with self._telling:
            if self.ended:
                raise EngineStopped(self.ended)
            for rank in ranks:
                self._links[rank].send_encoded(frame)

    def has_mail(self, rank: int) -> bool:
        return not self._inboxes[rank].empty()

    def receive(self, rank: int, seconds: float | None = None, late: str = "") -> Message:
        """If it takes longer, the rank is lost for the reason `late`."""
        with suppress(queue.Empty):
            if not self.ended and (message := self._inboxes[rank].get(timeout=seconds)) is not None:
                return message
        self.lose(rank, late)
        raise EngineStopped(self.ended)

    def expect(self, rank: int, kind: type[M], seconds: float | None = None, late: str = "") -> M:
        if not isinstance(message := self.receive(rank, seconds, late), kind):
            self.lose(rank, f"has sent {type(message).__name__} in place of {kind.__name__}")
            raise EngineStopped(self.ended)
        return message

    def from_all(self, kind: type[M], task: str) -> list[M]:
        deadline = time.monotonic() + self._settings.connect_timeout / 1000
        late = f"did not {task} within distributed.connect_timeout"
        ranks = range(len(self._inboxes))
        return [self.expect(n, kind, max(0, deadline - time.monotonic()), late) for n in ranks]

    def lose(self, rank: int, how: str) -> None:
        if self._end(reason := f"{self.name(rank)} {how}"):
            self.on_loss(reason)
            self._dismiss(Fault(reason))
            threading.Thread(target=self._reap, daemon=True).start()

    def close(self) -> None:
        with self._telling:
            if self._end("the model has been closed"):
                self._dismiss(Stop())
        self._reap()

    def abandon(self, reason: str) -> None:
        """Like `close`, but the workers leave whatever they are doing."""
        if self._end(reason):
            self._dismiss(Fault(reason))
        self._reap()

    def _end(self, reason: str) -> bool:
        """Whether it had not ended before."""
        with self._lock:
            is_first, self.ended = not self.ended, self.ended or reason
        for inbox in self._inboxes:
            inbox.put(None)
        return is_first

    def _dismiss(self, last: Message) -> None:
        self._stop_listening()
        for link in list(self._links.values()):  # each on a thread, as one may be stuck
            threading.Thread(target=link.send, args=[last], daemon=True).start()
        if len(self._links) < len(self._inboxes):
            for process in self._processes:
                process.release()

    def _reap(self) -> None:
        with self._ending:
            deadline = time.monotonic() + self._settings.shutdown_timeout / 1000
            for process in self._processes:
                process.end(deadline - time.monotonic())
            for reader in self._readers:
                reader.join(max(0, deadline - time.monotonic()))
            for link in self._links.values():
                link.hang_up()

    def _stop_listening(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, address = self._listener.accept()
                threading.Thread(
                    target=self._serve, args=(connection, address), daemon=True
                ).start()

    def _serve(self, connection: socket.socket, address: tuple[str, int]) -> None:
        with connection:
            connection.settimeout(SILENCE_SECONDS)
            try:
                hello = self._admit(link := Link(connection))
            except (Broken, OSError) as fault:
                log.warning("A connection from %s is refused: it %s", address[0], fault)
                return
            if difference := compatibility.difference(hello.facts, self._common, "node 0"):
                self.lose(hello.rank, f"is refused: {difference}")
            else:
                link.send(Welcome())
            self._read(hello.rank, link, hello)

    def _admit(self, link: Link) -> Hello:
        hello = link.receive(_HELLO_BYTES)
        with self._lock:
            if not isinstance(hello, Hello):
                fault = "does not speak jaxinfer's protocol"
            elif not hmac.compare_digest(hello.key.encode(), self._key.encode()):
                fault = "has another JAXINFER_CLUSTER_KEY"
            elif (
                self.ended or hello.rank in self._links or not 0 <= hello.rank < len(self._inboxes)
            ):
                fault = f"would be rank {hello.rank}, which is not wanted"
            else:
                self._links[hello.rank] = link
                self._readers.append(threading.current_thread())
                return hello
        link.send(Fault(f"this worker is refused: it {fault}"))
        raise Broken(fault)

    def _read(self, rank: int, link: Link, message: Message) -> None:
        """If a process has ended, how it did says more than a closed link or a peer's fault."""
        try:
            while not isinstance(message, Fault):
                if not isinstance(message, Heartbeat):
                    self._inboxes[rank].put(message)
                message = link.receive()
            how, patience = f"has failed: {message.reason:.1000}", 2 * _EXIT_SECONDS
        except Broken as fault:
            how, patience = str(fault), _EXIT_SECONDS
        link.hang_up()
        time.sleep(0 if self.ended else patience)
        self.lose(rank, how)
