"""The threads on which transcriptions run, as they wait for the model and cannot on the loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


class SpeechThreads:
    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "jaxinfer-speech")

    async def each(self, items: Iterator[T]) -> AsyncIterator[T]:
        """Nothing is worked out before it is asked for, and no thread is held in between."""
        loop = asyncio.get_running_loop()
        while found := await loop.run_in_executor(self._threads, lambda: [*islice(items, 1)]):
            yield found[0]
