"""Every error as JSON that names its cause."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ratoon.errors import (
    LimitExceeded,
    NodeNotFound,
    NotAllowed,
    RatoonError,
    RequestReused,
    StoreError,
    ThreadBusy,
    ThreadNotFound,
)
from ratoon.server.access import SCOPE_KEY

_STATUS = {
    NotAllowed: 403,
    ThreadNotFound: 404,
    NodeNotFound: 404,
    ThreadBusy: 409,
    LimitExceeded: 413,
    StoreError: 503,
}


class Problem(BaseModel):
    error: str
    detail: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning}
    for status, meaning in {
        400: "The body cannot be read.",
        401: "Nobody is signed in, and the token is missing or wrong.",
        403: "The user may not do this, or the request comes from another site's page.",
        404: "There is no such thread, call or workflow.",
        409: "The thread is busy, unfinished, or not as the request expects.",
        413: "The body or a value in it is too large.",
        422: "The input, the state or an answer does not fit.",
        503: "The store cannot be reached.",
    }.items()
}


def as_json(plain: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since stored text may hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(plain, separators=(",", ":")), status, headers, "application/json")


def problem(status: int, error: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return as_json({"error": error, "detail": detail}, status, headers)


def error_name(error: RatoonError) -> str:
    """Clients know only the public classes, and these two are not among them."""
    if isinstance(error, RequestReused):
        return "UsageError"
    return "StoreError" if isinstance(error, StoreError) else type(error).__name__


def refusal(scope: Scope, error: RatoonError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        name = "LimitExceeded" if error.status_code == 413 else HTTPStatus(error.status_code).phrase.replace(" ", "")
        return problem(error.status_code, name, error.detail, error.headers)
    status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 422)
    return problem(status, error_name(error), scope[SCOPE_KEY].worded(error))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RatoonError)
    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: RatoonError | HTTPException) -> Response:
        return refusal(request.scope, error)

    @app.exception_handler(RequestValidationError)
    async def unfit(_: Request, error: RequestValidationError) -> Response:
        causes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]]
        if isinstance(error.body, bytes):
            causes = ["Send the body as JSON, with `Content-Type: application/json`."]
        return problem(422, "UsageError", "; ".join(causes))

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return problem(500, "InternalServerError", f"The request met a {type(error).__name__}. See the server's log.")
