"""The cache of processed media, by content, and a bound on the memory that all media take."""

import gc
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from jaxinfer.config.values import format_bytes
from jaxinfer.errors import MediaError

T = TypeVar("T")


class MediaCache(Generic[T]):
    """An array counts for as long as the cache or any request holds it. Any thread may use this."""

    def __init__(self, cache_capacity: int, live_capacity: int) -> None:
        self._cache_capacity, self._live_capacity = cache_capacity, live_capacity
        self._recent = OrderedDict[bytes, tuple[T, int]]()
        self._cached = self._live = 0
        self._freed = deque[int]()  # a finalizer may run while its thread holds the lock
        self._lock = threading.Condition()
        self._decoding = Counter[int]()  # by thread, its passing holds, unless it is waiting

    def find(self, key: bytes) -> T | None:
        with self._lock:
            if key not in self._recent:
                return None
            self._recent.move_to_end(key)
            return self._recent[key][0]

    def keep(self, key: bytes, value: T, size: int) -> None:
        with self._lock:
            if key not in self._recent and size <= self._cache_capacity:
                self._recent[key], self._cached = (value, size), self._cached + size
            while self._cached > self._cache_capacity:
                self._forget()

    def count(self, array: Any) -> None:
        self._take(array.nbytes)
        weakref.finalize(array, self._freed.append, array.nbytes)

    @contextmanager
    def passing(self, size: int) -> Iterator[None]:
        with self._lock:
            self._take(size)
            self._decoding[thread := threading.get_ident()] += 1
        try:
            yield
        finally:
            with self._lock:
                self._live -= size
                self._decoding[thread] -= 1
                self._lock.notify_all()

    def check(self, size: int) -> None:
        if size > self._live_capacity:
            raise MediaError(
                f"it needs {format_bytes(size)}, which is more than media.live_capacity",
                "media_budget_exceeded",
            )

    def _take(self, size: int) -> None:
        self.check(size)
        with self._lock:
            own = self._decoding.pop(thread := threading.get_ident(), 0)
            while self._lacks(size) and self._decoding.total():  # others will soon give some back
                self._lock.wait()
            self._decoding[thread] = own
            while self._lacks(size) and self._recent:
                self._forget()
            if self._lacks(size):
                gc.collect()  # a request that has ended may be part of a cycle
            if self._lacks(size):
                message = "media.live_capacity is taken up by the pictures of current requests"
                raise MediaError(message, "media_budget_exceeded")
            self._live += size

    def _lacks(self, size: int) -> bool:
        while self._freed:
            self._live -= self._freed.pop()
        return self._live + size > self._live_capacity

    def _forget(self) -> None:
        self._cached -= self._recent.popitem(last=False)[1][1]
