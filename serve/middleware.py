"""What every request passes through: its id, the checks of its host and key, and the start."""

import hmac
import ipaddress
import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.serve.errors import Failure
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import new_id

OPEN_PATHS = ("/", "/health", "/livez")  # the chat page is static, and asks for the key itself
_EARLY_PATHS = (*OPEN_PATHS, "/version", "/openapi.json")
_KEY_PROTOCOL = "openai-insecure-api-key."
# No web page can have these names. With the last two, a container reaches its host's loopback.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


class RequestIds:
    """Keeps a client's own `x-request-id` if that is safe in a header and a log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        offered = Headers(scope=scope).get("x-request-id", "")
        id = offered if re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", offered) else new_id("req_")

        async def send_with_id(message: Message) -> None:
            if message["type"].endswith(("http.response.start", "websocket.accept")):
                ours = [(name, id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message.get("headers", ()), *ours]}
            await send(message)

        await self._app({**scope, "request_id": id}, receive, send_with_id)


class RequireHost:
    """Against DNS rebinding, by which a web page has its own name lead to this machine."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, server = app, service, service.settings.server
        self._names = [_host_name(n) for n in (*_LOCAL_NAMES, server.host, *server.allowed_hosts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hosts = [] if scope["type"] == "lifespan" else Headers(scope=scope).getlist("host")
        if (name := next((n for n in map(_host_name, hosts) if not self._admits(n)), None)) is None:
            return await self._app(scope, receive, send)
        refusal = Failure(403, "host_not_allowed", f"server.allowed_hosts lacks {name!r:.200}")
        self._service.count_refusal(refusal, scope)
        await refusal.response(scope["path"])(scope, receive, send)

    def _admits(self, name: str) -> bool:
        """An address involves no DNS."""
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return any(fnmatchcase(name, allowed) for allowed in self._names)
        return True


def _host_name(host: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", host.lower())


class RequireKey:
    """The key is a Bearer token, in `x-api-key`, or in a WebSocket's subprotocol, as OpenAI's."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._key = app, service, service.settings.server.api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._admits(scope):
            return await self._app(scope, receive, send)
        refusal = Failure(401, "invalid_api_key", "the API key is missing or wrong")
        self._service.count_refusal(refusal, scope)
        await refusal.response(scope["path"])(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        protocols = (name.partition(_KEY_PROTOCOL) for name in scope.get("subprotocols", ()))
        offered += [key.encode() for before, _, key in protocols if not before][:1]
        return any(hmac.compare_digest(key.strip(), self._key) for key in offered)


class AwaitStart:
    """Holds every request that needs the models until they have loaded."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in _EARLY_PATHS:
            await self._service.start_ended.wait()
            if not self._service.is_ready:
                refusal = Failure(503, "model_unavailable", "the server did not start")
                return await refusal.response(scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)
