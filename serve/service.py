"""The pipeline, as coroutines see it."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request

from jaxinfer.engine.request import Event
from jaxinfer.pipeline import Pipeline
from jaxinfer.reply import Completion, Delta, Reply
from jaxinfer.serve.wire import Refused
from jaxinfer.text.prompts import Prompt


class Service:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.settings = pipeline.settings.server
        self.model_id = self.settings.model_id or pipeline.plan.bundle.info.name

    def check_model(self, name: str) -> None:
        if name != self.model_id:
            message = f"the model {name[:200]!r} is not served here; {self.model_id!r} is"
            raise Refused(404, "model_not_found", message)

    async def prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        return await asyncio.to_thread(self.pipeline.prepare, prompt, options)

    async def stream(self, reply: Reply) -> AsyncGenerator[Delta, None]:
        """Runs the request. Closing the generator cancels it."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def listener(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        cancel = self.pipeline.engine.submit(reply.request, listener)
        try:
            while not reply.is_done:
                if delta := reply.feed(await events.get()):
                    yield delta
        finally:
            cancel()

    async def complete(self, reply: Reply, client: Request) -> Completion:
        """Runs the request to its end, or until the client, whose body has been read, leaves."""

        async def drain() -> None:
            async with aclosing(self.stream(reply)) as deltas:
                async for _ in deltas:
                    pass

        work, departure = asyncio.create_task(drain()), asyncio.ensure_future(client.receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            work.result()
        finally:
            work.cancel()
            departure.cancel()
        return reply.completion()


def service_of(request: Request) -> Service:
    return request.state.service
