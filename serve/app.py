"""The application: the routes, within what surrounds them."""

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

from jaxinfer.serve.call import Endpoint
from jaxinfer.serve.errors import Failure
from jaxinfer.serve.metrics import log_throughput
from jaxinfer.serve.middleware import AwaitStart, RequestIds, RequireHost, RequireKey
from jaxinfer.serve.openai import realtime
from jaxinfer.serve.routes import ROUTES
from jaxinfer.serve.service import Service


async def _no_route(service: Service, request: Request, error: Exception) -> Response:
    service.count_refusal(failure := Failure.of(error), request.scope)
    return failure.response(request.scope["path"])


async def _do_chores(service: Service) -> None:
    await service.start_ended.wait()
    if service.is_ready:
        interval = service.settings.logging.stats_interval / 1000
        await asyncio.gather(
            log_throughput(service.models, service.journal, interval),
            service.models.residency.unload_unwanted(),
        )


def create_app(service: Service, *, on_loopback: bool) -> Starlette:
    server = service.settings.server

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        chores = asyncio.create_task(_do_chores(service))
        yield
        chores.cancel()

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
    middleware.append(Middleware(AwaitStart, service=service))
    routes = [Route(r.path, Endpoint(service, r.handler), methods=[r.method]) for r in ROUTES]
    return Starlette(
        routes=[*routes, WebSocketRoute("/v1/realtime", partial(realtime.serve, service))],
        middleware=middleware,
        exception_handlers={HTTPException: partial(_no_route, service)},
        lifespan=lifespan,
    )
