"""The routes, and what surrounds them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jaxinfer.errors import Error
from jaxinfer.pipeline import Pipeline
from jaxinfer.serve.auth import RequireKey
from jaxinfer.serve.chat import chat_completions
from jaxinfer.serve.service import Service, service_of
from jaxinfer.serve.stats import log_throughput
from jaxinfer.serve.wire import error_response, json_response

_STARTED = int(time.time())


async def _health(request: Request) -> Response:
    if reason := service_of(request).pipeline.engine.stopped:
        return json_response({"status": "failed", "reason": reason}, 503)
    return json_response({"status": "ok"})


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_id,
        "object": "model",
        "created": _STARTED,
        "owned_by": "jaxinfer",
        "max_model_len": service.pipeline.plan.max_context,
    }


async def _models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_model_card(service_of(request))]})


async def _model(request: Request) -> Response:
    service_of(request).check_model(request.path_params["id"])
    return json_response(_model_card(service_of(request)))


async def _on_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def create_app(pipeline: Pipeline) -> Starlette:
    server, interval = pipeline.settings.server, pipeline.settings.logging.stats_interval

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[dict[str, Service]]:
        stats = asyncio.create_task(log_throughput(pipeline.engine, interval / 1000))
        yield {"service": Service(pipeline)}
        stats.cancel()

    middleware = []
    if server.cors:
        every = ["*"]
        middleware.append(
            Middleware(
                CORSMiddleware, allow_origins=every, allow_methods=every, allow_headers=every
            )
        )
    if server.api_key:
        middleware.append(Middleware(RequireKey, key=server.api_key))
    routes = [
        Route("/health", _health),
        Route("/v1/models", _models),
        Route("/v1/models/{id:path}", _model),
        Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    ]
    handlers = dict.fromkeys([Error, HTTPException, ClientDisconnect], _on_error)
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers=handlers, lifespan=lifespan
    )
