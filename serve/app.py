"""The routes, and what surrounds them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute

from jaxinfer.serve import adapters, info, llama_cpp, pooling
from jaxinfer.serve.anthropic import messages
from jaxinfer.serve.call import Endpoint, Handler
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.metrics import log_throughput
from jaxinfer.serve.middleware import RequestIds, RequireHost, RequireKey
from jaxinfer.serve.openai import audio, chat, completions, realtime, responses
from jaxinfer.serve.service import Service

ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/", info.page),
    ("GET", "/health", info.health),
    ("GET", "/metrics", info.metrics),
    ("GET", "/v1/models", info.models),
    ("GET", "/v1/models/{id:path}", info.model),
    ("POST", "/tokenize", info.tokenize),
    ("POST", "/detokenize", info.detokenize),
    ("GET", "/props", llama_cpp.props),
    ("POST", "/completion", llama_cpp.complete),
    ("POST", "/completions", llama_cpp.complete),
    ("POST", "/infill", llama_cpp.infill),
    ("POST", "/v1/load_lora_adapter", adapters.load),
    ("POST", "/v1/unload_lora_adapter", adapters.unload),
    ("POST", "/v1/chat/completions", chat.create),
    ("POST", "/v1/completions", completions.create),
    ("POST", "/v1/responses", responses.create),
    ("POST", "/v1/responses/input_tokens", responses.count_tokens),
    ("GET", "/v1/responses/{id}", responses.retrieve),
    ("DELETE", "/v1/responses/{id}", responses.delete),
    ("GET", "/v1/responses/{id}/input_items", responses.input_items),
    ("POST", "/v1/embeddings", pooling.embed),
    *(("POST", path, pooling.rerank) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    ("POST", "/classify", pooling.classify),
    ("POST", "/v1/audio/transcriptions", audio.transcribe),
    ("POST", "/v1/audio/translations", audio.translate),
    ("POST", "/v1/messages", messages.create),
    ("POST", "/v1/messages/count_tokens", messages.count_tokens),
]


async def _no_route(request: Request, error: Exception) -> Response:
    return Failure.of(error).response(request.scope["path"])


def create_app(service: Service, *, on_loopback: bool) -> Starlette:
    server, interval = service.settings.server, service.settings.logging.stats_interval / 1000

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        residency = service.models.residency
        chores = (
            log_throughput(service.models, service.journal, interval),
            residency.unload_unwanted(),
        )
        running = [asyncio.create_task(chore) for chore in chores]
        yield
        for task in running:
            task.cancel()

    middleware = [Middleware(RequestIds)]
    if server.allowed_hosts or (on_loopback and not server.api_key):
        middleware.append(Middleware(RequireHost, service=service))
    if server.cors:
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=["*"],
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "request-id"],
            )
        )
    if server.api_key:
        middleware.append(Middleware(RequireKey, service=service))
    routes = [Route(path, Endpoint(service, handler), methods=[m]) for m, path, handler in ROUTES]
    return Starlette(
        routes=[*routes, WebSocketRoute("/v1/realtime", partial(realtime.serve, service))],
        middleware=middleware,
        exception_handlers={HTTPException: _no_route},
        lifespan=lifespan,
    )
