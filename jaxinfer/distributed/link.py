"""Typed messages over a TCP connection: a length, and then MessagePack. Nothing is unpickled."""

import socket
import threading
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

import msgspec
import numpy as np

from jaxinfer.distributed.messages import Message

HEARTBEAT_SECONDS, SILENCE_SECONDS = 1, 15  # after such a silence, the other side is lost

_ARRAYS = tuple[str, tuple[int, ...], bytes]
_TYPES = ("float32", "int32", "uint32", "uint8")


class Broken(Exception):
    """Its message goes on from the name of the other side."""


def _from_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    return value.item() if isinstance(value, np.generic) else list(value)


def _to_array(kind: type, value: Any) -> Any:
    name, shape, data = msgspec.convert(value, _ARRAYS)
    if name not in _TYPES:
        raise ValueError("an array of an unknown type")
    return np.frombuffer(data, name).reshape(shape)


_DECODER = msgspec.msgpack.Decoder(reduce(or_, Message.__subclasses__()), dec_hook=_to_array)


class Link:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._sending = connection, threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # for data that nobody acknowledges
            connection.setsockopt(socket.IPPROTO_TCP, option, 1000 * SILENCE_SECONDS)

    def send(self, message: Message) -> None:
        """A failure shows when receiving."""
        self.send_encoded(encode(message))

    def send_encoded(self, frame: bytes) -> None:
        with self._sending:
            try:
                rest = memoryview(frame)
                while rest:  # `sendall` would put the timeout on all of it
                    rest = rest[self.socket.send(rest) :]
            except OSError:
                self.hang_up()

    def receive(self, most_bytes: int = 2**36) -> Message:
        try:
            if (size := int.from_bytes(self._read(8), "big")) > most_bytes:
                raise Broken("does not speak jaxinfer's protocol")
            return _DECODER.decode(self._read(size))
        except TimeoutError:
            raise Broken(f"has been silent for {SILENCE_SECONDS} s") from None
        except OSError:
            raise Broken("has gone") from None
        except (msgspec.DecodeError, RecursionError):
            raise Broken("does not speak jaxinfer's protocol") from None

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError
            rest = rest[count:]
        return data

    def hang_up(self) -> None:
        """Also wakes a thread that is receiving."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=_from_array)
    return len(body).to_bytes(8, "big") + body
