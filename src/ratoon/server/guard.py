"""What every request passes first: who may call, from where, and with how much."""

import hmac
from collections.abc import Sequence
from urllib.parse import unquote

from anyio import BrokenResourceError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ratoon.server.errors import problem

_ALWAYS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
]


class RequestGuard:
    """Middleware that owns the token, the allowed origins and the limit on a body's size."""

    def __init__(self, app: ASGIApp, token: str, origins: Sequence[str], max_bytes: int) -> None:
        self._app, self._token, self._origins, self._max_bytes = app, token.encode(), origins, max_bytes
        self._too_large = f"The request's body is larger than {max_bytes:,} bytes."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        # All is closed but the inspector's own files, which hold nothing of any thread.
        is_public = path in ("", "/") or path.startswith("/assets/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = (b"cache-control", b"no-cache" if is_public else b"no-store")
                own = [header for header in message.get("headers", ()) if header[0] != caching[0]]
                message["headers"] = [*own, *_ALWAYS, caching]
            await send(message)

        if not is_public:
            if refusal := self._refusal(Headers(scope=scope)):
                return await refusal(scope, receive, send_with_headers)
            if raw := scope.get("raw_path"):  # A thread id may hold a slash, so routes see it still escaped.
                root = scope.get("root_path", "")
                rest = raw.partition(b"?")[0].decode("latin-1").split("/")[root.count("/") + 1 :]
                if unquote(escaped := "/".join(["", *rest])) == path:
                    scope = {**scope, "path": root + escaped}
        is_gone, size = False, 0

        async def watched() -> Message:
            nonlocal is_gone, size
            message = await receive()
            is_gone = is_gone or message["type"] == "http.disconnect"
            size += len(message.get("body", b""))
            if size > self._max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        try:
            await self._app(scope, watched, send_with_headers)
        except* BrokenResourceError:
            # FastAPI's event streams raise it if the client leaves while an event is on its way. That is no fault.
            if not is_gone:
                raise

    def _refusal(self, headers: Headers) -> ASGIApp | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._token)):
            detail = "Send the server's token as `Authorization: Bearer <token>`."
            return problem(401, "Unauthorized", detail, {"WWW-Authenticate": "Bearer"})
        if (origin := headers.get("origin")) and not self._is_own(origin, headers):
            return problem(403, "Forbidden", "Pages of other sites may not call this API. See `allow_origins`.")
        if (length := headers.get("content-length", "")).isdecimal() and int(length[:20]) > self._max_bytes:
            return problem(413, "LimitExceeded", self._too_large)
        return None

    def _is_own(self, origin: str, headers: Headers) -> bool:
        if origin in self._origins or headers.get("sec-fetch-site") == "same-origin":
            return True
        return origin.partition("://")[2] == headers.get("host")
