"""Who may use the socket and the routes."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN_PATHS = re.compile(r"/health|/healthz|/ui|/ui/|/ui/[\w-]+\.(css|js|svg)")


class Access:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "http" and _OPEN_PATHS.fullmatch(scope["path"])
        denial = None if is_open else self._denial(Headers(scope=scope))
        await (denial or self._app)(scope, receive, send)

    def _denial(self, headers: Headers) -> PlainTextResponse | None:
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower():
            return PlainTextResponse("pages from another origin may not use this server\n", 403)
        if self._api_key is None:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() in ("api-key", "bearer") and hmac.compare_digest(
            key.strip().encode(), self._api_key.encode()
        ):
            return None
        message = "the API key is missing or wrong; send 'Authorization: Api-Key KEY' or 'Authorization: Bearer KEY'\n"
        return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})
