"""The threads on which transcriptions run, as they wait for the model and cannot on the loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


class Turns:
    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._threads = ThreadPoolExecutor(count, "jaxinfer-speech")

    async def take(self) -> Callable[[], None]:
        """Gives a function that returns it."""
        await self._free.acquire()
        return self._free.release

    async def each(self, items: Iterator[T]) -> AsyncIterator[T]:
        """For whoever has a turn. Nothing is worked out before it is asked for."""
        loop = asyncio.get_running_loop()
        while found := await loop.run_in_executor(self._threads, lambda: [*islice(items, 1)]):
            yield found[0]
