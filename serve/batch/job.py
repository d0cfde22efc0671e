"""A batch from start to end: which rows are left, and keeping the model busy with them."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import uvloop
from starlette.types import Message

from jaxinfer.config import Settings
from jaxinfer.config.keys import changed, replace
from jaxinfer.errors import ConfigError, EngineError, EngineStopped
from jaxinfer.frontend.shared_grammars import shared
from jaxinfer.loader.conversions import despite_damage
from jaxinfer.loader.models import TextModel, load_model, model_type
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.stored_plans import stored_plan
from jaxinfer.platform.console import counting
from jaxinfer.platform.device import find_device
from jaxinfer.platform.storage import digest
from jaxinfer.serve.app import create_app
from jaxinfer.serve.batch.requests import Mistake, Request, RequestFile, Row
from jaxinfer.serve.batch.results import Response, ResultFile
from jaxinfer.serve.journal import Journal
from jaxinfer.serve.models import Models
from jaxinfer.serve.served import Served
from jaxinfer.serve.service import Service

log = logging.getLogger(__name__)

_CPU_ROWS = 64  # that run at once, as nobody waits for any one of them
_RETRY_SECONDS, _RETRIES = 0.5, 10  # while the row is the only one that runs


def run_batch(settings: Settings, source: Path, target: Path, *, retries: bool) -> ResultFile:
    """Both files are checked before the model loads."""
    with ExitStack() as held:
        rows = RequestFile(source, held)
        keys, names = _survey(rows)
        results = ResultFile(target, _identity(settings), held)
        if source != Path("-") and target.samefile(source):
            raise ConfigError(f"{target} is the input, and cannot take the results")
        results.resume(keys, retries=retries)
        if len(results.done) < len(keys):
            loaded = load_model(_for_throughput(settings), compile_all=False)
            held.enter_context(closing(loaded))
            if isinstance(loaded, TextModel) and loaded.compile_grammar:
                loaded.compile_grammar = shared(loaded.compile_grammar)
            client = _Client(Served(loaded), names)
            gc.freeze()
            left = (row for row in rows if row.key not in results.done)
            interval = settings.logging.stats_interval / 1000
            with counting("rows", len(keys), len(results.done), interval) as advance:
                uvloop.run(_answer_all(client, left, results, advance))
            results.sync()
        return results


def _survey(rows: RequestFile) -> tuple[set[str], set[str | None]]:
    """The rows' keys, and the models that they name."""
    keys, names, first = set[str](), set[str | None](), ""
    for row in rows:
        keys.add(row.key)
        if isinstance(row.content, Request):
            names.add(row.content.model)
        elif not first:
            first = f": at line {row.line}, {row.content.message}"
    if not names:
        raise ConfigError(f"{rows.path} has no request in OpenAI's Batch format{first}")
    return keys, names


def _identity(settings: Settings) -> str:
    """Other settings may change between runs, such as a context that was too short."""
    path = settings.model.path
    return digest(
        os.path.realpath(path) if Path(path).is_absolute() else path, settings.model.quantize
    )


@despite_damage
def _for_throughput(settings: Settings) -> Settings:
    """No row waits too long or needs a key. On a CPU, more run at once in the usual KV cache."""
    values = {"engine.pending_timeout": 0, "server.api_key": "", "server.allowed_hosts": ()}
    engine = settings.engine
    is_spread = any(key.startswith("distributed.") for key in changed(settings))
    if not (engine.max_concurrency or is_spread):
        device = find_device(engine.device)
        if device.platform == "cpu" and model_type(open_model(settings.model)) is TextModel:
            usual = engine.context_capacity or stored_plan(settings, device).kv.bytes
            values |= {"engine.max_concurrency": _CPU_ROWS, "engine.context_capacity": usual}
    return replace(settings, values)


class _Client:
    """Calls the server's application as uvicorn would."""

    def __init__(self, served: Served, names: set[str | None]) -> None:
        settings, self._loaded = served.settings, served.loaded
        journal = Journal(settings.logging.request_jsonl)
        models = Models.alone(served, journal)
        self._app = create_app(Service.of(models, journal), on_loopback=False)
        running = served.places - settings.engine.max_pending_requests
        self.most_rows = min(2 * running, served.places)
        self._running = 0

        # Other names for MODEL: as it was typed, or the only one of a file made for a service.
        own, path = models.slots[0].name, settings.model.path
        unknown = {name for name in names if name and not models.named(name)}
        self._aliases = {its for its in unknown if path in (its, str(Path.cwd() / its))}
        if len(names) == 1 and unknown - self._aliases and not settings.adapters:
            log.warning("All rows ask for %.200r, and %s answers them", *unknown, own)
            self._aliases = unknown

    async def answer(self, request: Request, id: str) -> tuple[Response, Mistake | None]:
        """What is no fault of the row's is not its result."""
        unnamed = {"model": None} if request.model in self._aliases else {}
        body, patience = msgspec.json.encode({**request.body, **unnamed}), _RETRIES
        while (response := await self._post(request.url, body, id)).status_code != 200:
            error = msgspec.json.decode(response.body)["error"]
            if self._loaded.stopped:
                raise EngineStopped(self._loaded.stopped)
            if response.status_code != 429:  # as when other rows fill `server.request_memory`
                return response, Mistake(error["code"] or error["type"], error["message"])
            if not (patience := _RETRIES if self._running else patience - 1):
                raise EngineError(error["message"])
            await asyncio.sleep(_RETRY_SECONDS)
        return response, None

    async def _post(self, url: str, body: bytes, id: str) -> Response:
        inbox, sent = asyncio.Queue[Message](), list[Message]()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"x-request-id", id.encode()), (b"content-length", b"%d" % len(body))]
        scope = {"type": "http", "method": "POST", "path": url, "query_string": b""}
        self._running += 1
        try:
            await self._app(scope | {"headers": headers}, inbox.get, send)
        finally:
            self._running -= 1
        start, *parts = sent
        return Response(start["status"], id, msgspec.Raw(b"".join(its["body"] for its in parts)))


async def _answer_all(
    client: _Client, rows: Iterator[Row], results: ResultFile, advance: Callable[[], None]
) -> None:
    async def take_rows() -> None:
        for row in rows:
            if isinstance(row.content, Mistake):
                results.add(row, None, row.content)
            else:
                results.add(row, *await client.answer(row.content, f"req_{row.key}"))
            advance()

    await asyncio.gather(*(take_rows() for _ in range(client.most_rows)))
