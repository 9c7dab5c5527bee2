"""What every request passes first: who may call, from where, and with how much."""

import hmac
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias
from urllib.parse import unquote

from anyio import BrokenResourceError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ratoon.errors import RatoonError
from ratoon.server.access import SCOPE_KEY, Access, Opened, User
from ratoon.server.errors import problem, refusal
from ratoon.server.worker import ServerWorker

Authenticate: TypeAlias = Callable[[Request], User | Awaitable[User | None] | None]
_ALWAYS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
]


class RequestGuard:
    """Middleware that owns the token, signing in, the allowed origins and the limit on a body's size."""

    def __init__(
        self,
        app: ASGIApp,
        token: str,
        authenticate: Authenticate | None,
        worker: ServerWorker,
        opened: Opened,
        origins: Sequence[str],
        max_bytes: int,
    ) -> None:
        self._authenticate, self._worker, self._opened = authenticate, worker, opened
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
            scope, root = {**scope}, scope.get("root_path", "")
            if raw := scope.get("raw_path"):  # A thread id may hold a slash, so routes see it still escaped.
                rest = raw.partition(b"?")[0].decode("latin-1").split("/")[root.count("/") + 1 :]
                if unquote(escaped := "/".join(["", *rest])) == path:
                    scope["path"], path = root + escaped, escaped
            if refused := await self._refusal(scope, path):
                return await refused(scope, receive, send_with_headers)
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

    async def _refusal(self, scope: Scope, path: str) -> ASGIApp | None:
        """If there is none, it leaves the caller's `Access` in the scope."""
        headers, user = Headers(scope=scope), None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._token)):
            try:
                user = await self._signed_in(Request(scope))
            except HTTPException as error:
                return refusal(scope, error)
            if user is None:
                how = "Sign in, or send" if self._authenticate else "Send"
                detail = f"{how} the server's token as `Authorization: Bearer <token>`."
                return problem(401, "Unauthorized", detail, {"WWW-Authenticate": "Bearer"})
        if (origin := headers.get("origin")) and not self._is_own(origin, headers):
            return problem(403, "Forbidden", "Pages of other sites may not call this API. See `allow_origins`.")
        if (length := headers.get("content-length", "")).isdecimal() and int(length[:20]) > self._max_bytes:
            return problem(413, "LimitExceeded", self._too_large)
        access = scope[SCOPE_KEY] = Access(user, self._worker.service, self._opened)
        try:
            await access.admit(scope["method"], path)
        except RatoonError as error:
            return refusal(scope, error)
        return None

    async def _signed_in(self, request: Request) -> User | None:
        if (authenticate := self._authenticate) is None:
            return None
        request.state.deps = await self._worker.deps()
        is_async = inspect.iscoroutinefunction(authenticate)
        found = authenticate(request) if is_async else await run_in_threadpool(authenticate, request)
        user = await found if inspect.isawaitable(found) else found
        if not isinstance(user, User | None):
            raise TypeError(f"authenticate must return a ratoon.server.User or None, not a {type(user).__name__}.")
        return user

    def _is_own(self, origin: str, headers: Headers) -> bool:
        if origin in self._origins or headers.get("sec-fetch-site") == "same-origin":
            return True
        return origin.partition("://")[2] == headers.get("host")
