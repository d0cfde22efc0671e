"""What all of a server's requests share."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

from jaxinfer.serve import open_files
from jaxinfer.serve.allowance import Allowance
from jaxinfer.serve.bodies import BodyReader
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.metrics import Metrics
from jaxinfer.serve.models import Models
from jaxinfer.serve.openai.store import ResponseStore

_SPARE_CONNECTIONS = 4096  # beyond those that have a place


class Service:
    """Only the event loop's thread uses it."""

    def __init__(self, models: Models, journal: Journal) -> None:
        self.models, self.journal, self.settings = models, journal, models.settings
        self.started, self.metrics = int(time.time()), Metrics(models)
        server, places = self.settings.server, models.places
        self.most_connections = open_files.make_room(places + _SPARE_CONNECTIONS)
        self.read_timeout = server.read_timeout / 1000 or math.inf
        self.idle_timeout = server.idle_timeout / 1000 or math.inf
        self.sessions = Allowance(places, f"{places} sessions are open, which is the most")
        self.responses = ResponseStore(server.responses)
        self.bodies = BodyReader(server, places)
        # Apart from the threads that prepare prompts, which must not wait for a long answer.
        self.composers = ThreadPoolExecutor(places, "jaxinfer-answers")

    def count_refusal(self, failure: Failure, id: str | None = None) -> None:
        """Of a request that has reached no route."""
        self.metrics.count_request("", "", failure.status)
        self.journal.write("request_rejected", id=id, status=failure.status, code=failure.code)
