"""The API key check."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from jaxinfer.serve.wire import Refused, error_response


class RequireKey:
    """Guards every route but /health. The key comes as a Bearer token or in `x-api-key`."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._admits(scope):
            return await self._app(scope, receive, send)
        refusal = Refused(401, "invalid_api_key", "the API key is missing or wrong")
        await error_response(refusal)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        return any(hmac.compare_digest(key.strip(), self._key) for key in offered)
