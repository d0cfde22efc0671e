"""What all of a server's requests share."""

import time
from collections.abc import Callable

from jaxinfer.errors import ConfigError
from jaxinfer.pipeline import Pipeline
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.metrics import Metrics
from jaxinfer.serve.openai.store import ResponseStore


class Service:
    """Only the event loop's thread uses it."""

    def __init__(self, pipeline: Pipeline, journal: Journal) -> None:
        self.pipeline, self.journal = pipeline, journal
        self.settings = pipeline.settings
        self.model_id = self.settings.server.model_id or pipeline.plan.bundle.info.name
        self.started = int(time.time())
        self.metrics = Metrics(pipeline.engine)
        self.responses = ResponseStore(self.settings.server.responses)
        self._outstanding: set[object] = set()
        if self.model_id in self.settings.adapters:
            raise ConfigError(f"the adapter {self.model_id!r} has the model's own name")

    @property
    def model_ids(self) -> list[str]:
        return [self.model_id, *self.pipeline.engine.adapters.loaded]

    def check_model(self, name: object) -> str:
        """The id of the model, or of the adapter, that a request's `model` field asks for."""
        if name is not None and name not in (ids := self.model_ids):
            served = ", ".join(map(repr, ids))
            message = f"the model {name!r:.200} is not served here, only {served}"
            raise Refused(404, "model_not_found", message)
        return str(name or self.model_id)

    def admit(self) -> Callable[[], None]:
        """Takes a place among the running and waiting. Gives a function that returns it."""
        engine, ticket = self.settings.engine, object()
        running = engine.max_concurrency * self.settings.distributed.parallel.dp
        if len(self._outstanding) >= running + engine.max_pending_requests:
            message = (
                f"the queue is full: engine.max_pending_requests is {engine.max_pending_requests}"
            )
            raise Refused(429, "server_overloaded", message)
        self._outstanding.add(ticket)
        return lambda: self._outstanding.discard(ticket)
