"""Running a request from an asyncio task. Leaving early cancels what still runs."""

import asyncio
from collections.abc import AsyncGenerator

from jaxinfer.errors import Error
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.request_state import RequestState, Update
from jaxinfer.results import Completion, Delta


async def updates(
    processor: Processor, state: RequestState, wanted: type | tuple[type, ...]
) -> AsyncGenerator[Delta | Completion, None]:
    """Each reply's completion, and whatever else is `wanted`. Nothing else wakes the loop."""
    loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Update]()

    def sink(update: Update) -> None:
        if isinstance(update, (wanted, Completion, Error)):
            loop.call_soon_threadsafe(arrivals.put_nowait, update)

    remaining, cancel = len(state.replies), state.start(processor.engine, sink)
    try:
        while remaining:
            if isinstance(update := await arrivals.get(), Error):
                raise update
            if isinstance(update, Delta | Completion):
                remaining -= isinstance(update, Completion)
                yield update
    finally:
        cancel()
