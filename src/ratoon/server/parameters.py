"""What several routes take from a request."""

from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qs

from fastapi import Depends, Path, Query, Request

from ratoon.client.service import ThreadService
from ratoon.errors import UsageError
from ratoon.server.access import SCOPE_KEY, Access, thread_id_in


async def _caller(request: Request) -> Access:
    await request.app.state.worker.open()
    access: Access = request.scope[SCOPE_KEY]
    return access


Caller = Annotated[Access, Depends(_caller)]


async def _service(access: Caller) -> ThreadService:
    return access.service


async def _thread_id(thread_id: Annotated[str, Path(description="Percent-encoded, slashes too.")]) -> str:
    return thread_id_in(thread_id)


Service = Annotated[ThreadService, Depends(_service)]
"""It has only the threads that the caller may read."""
ThreadId = Annotated[str, Depends(_thread_id)]


async def _thread(service: Service, thread_id: ThreadId) -> str:
    return (await service.info(thread_id)).thread_id


async def _before(
    request: Request, before: Annotated[str | None, Query(description="The `next` of the page before.")] = None
) -> str | None:
    """It is a thread's id, so it may hold the lone surrogates that the framework replaces."""
    query: bytes = request.scope["query_string"]
    with suppress(KeyError, ValueError):
        return parse_qs(query.decode(), errors="surrogatepass")["before"][-1]
    return before


async def _only(
    workflow: str | None = None,
    user: str | None = None,
    to: Annotated[str | None, Query(description="A role that an open question is addressed to.")] = None,
    label: Annotated[list[str] | None, Query(description="As `key=value`. All must match.")] = None,
) -> dict[str, Any]:
    labels: dict[str, str] = {}
    for each in label or ():
        key, has_value, value = each.partition("=")
        if not has_value or labels.setdefault(key, value) != value:
            raise UsageError(f"label is `key=value`, once for each key, not {each[:80]!r}.")
    return {"workflow": workflow, "user": user, "to": to, "labels": labels}


Thread = Annotated[str, Depends(_thread)]
"""The id of one that exists."""
Only = Annotated[dict[str, Any], Depends(_only)]
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the next pause or end.")]
Limit = Annotated[int, Query(ge=1, le=500)]
Before = Annotated[str | None, Depends(_before)]
TurnNumber = Annotated[int | None, Query(ge=1, description="By default the latest.")]
Files = Annotated[bool, Query(description="Give each file's `data`, in place of its `size` and `digest`.")]
