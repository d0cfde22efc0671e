"""What all of a server's requests share."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from starlette.types import Scope

from jaxinfer.config import Settings
from jaxinfer.serve import open_files
from jaxinfer.serve.allowance import Allowance
from jaxinfer.serve.bodies import BodyReader
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.metrics import Metrics
from jaxinfer.serve.models import Models
from jaxinfer.serve.openai.store import ResponseStore
from jaxinfer.serve.rejections import RejectionLog

_SPARE_CONNECTIONS = 4096  # beyond those that have a place


class Service:
    """Only the event loop's thread uses it. It takes connections before it has its models."""

    models: Models  # once it is ready

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings, self.journal, self.rejections = settings, journal, RejectionLog()
        self.started, self.metrics = int(time.time()), Metrics(bool(settings.models))
        self.read_timeout = settings.server.read_timeout / 1000 or math.inf
        self.idle_timeout = settings.server.idle_timeout / 1000 or math.inf
        self.responses = ResponseStore(settings.server.responses)
        self.is_ready, self.start_ended = False, asyncio.Event()  # well or not
        self._make_room(places=1)

    @classmethod
    def of(cls, models: Models, journal: Journal) -> Self:
        """One that is ready."""
        (service := cls(models.settings, journal)).open(models)
        return service

    def open(self, models: Models) -> None:
        self.models, self.is_ready = models, True
        self.metrics.watch(models)
        self._make_room(models.places)
        self.start_ended.set()

    def _make_room(self, places: int) -> None:
        self.most_connections = open_files.make_room(places + _SPARE_CONNECTIONS)
        self.sessions = Allowance(places, f"{places} sessions are open, which is the most")
        self.bodies = BodyReader(self.settings.server, places)
        # Apart from the threads that prepare prompts, which must not wait for a long answer.
        self.composers = ThreadPoolExecutor(places, "jaxinfer-answers")

    @property
    def has_failed(self) -> bool:
        """For good. One of several models can load again."""
        is_alone = self.is_ready and not self.models.are_several
        return is_alone and any(served.loaded.stopped for _, served in self.models.residency)

    def count_refusal(self, failure: Failure, scope: Scope) -> None:
        """Of a request that has reached no route."""
        self.metrics.count_request("", "", failure.status)
        self.rejections.write(failure, scope)
        id = scope.get("request_id")
        self.journal.write("request_rejected", id=id, status=failure.status, code=failure.code)
