"""Every error as JSON that names its cause."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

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
        401: "The token is missing or wrong.",
        403: "The request comes from another site's page.",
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


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RatoonError)
    async def ours(_: Request, error: RatoonError) -> Response:
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 422)
        return problem(status, error_name(error), str(error))

    @app.exception_handler(RequestValidationError)
    async def unfit(_: Request, error: RequestValidationError) -> Response:
        causes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]]
        if isinstance(error.body, bytes):
            causes = ["Send the body as JSON, with `Content-Type: application/json`."]
        return problem(422, "UsageError", "; ".join(causes))

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return problem(500, "InternalServerError", f"The request met a {type(error).__name__}. See the server's log.")

    @app.exception_handler(HTTPException)
    async def other(_: Request, error: HTTPException) -> Response:
        name = "LimitExceeded" if error.status_code == 413 else HTTPStatus(error.status_code).phrase.replace(" ", "")
        return problem(error.status_code, name, error.detail, error.headers)
