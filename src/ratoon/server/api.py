"""The routes under /api."""

import json
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qs, unquote

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ratoon.client.inbox import read_inbox
from ratoon.client.shown_state import with_shown_state
from ratoon.client.threads import status_of
from ratoon.engine.loading import LoadedThread
from ratoon.errors import Damaged, NodeNotFound, RatoonError, ThreadNotFound, UnsupportedValue
from ratoon.ledger.history import Turn
from ratoon.ledger.records import Status
from ratoon.ledger.results import RunResult
from ratoon.ledger.tree import CallTree, Outline, one_call, outline
from ratoon.server import shapes
from ratoon.server.describing import described
from ratoon.server.desk import Desk
from ratoon.server.errors import as_json
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.json.outward import jsonable

router = APIRouter()


async def _desk(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    await desk.open()
    return desk


TheDesk = Annotated[Desk, Depends(_desk)]


async def _thread(desk: TheDesk, thread_id: Annotated[str, Path(description="Percent-encoded, slashes too.")]) -> str:
    try:
        return (await desk.threads.info(unquote(thread_id, errors="surrogatepass"))).thread_id
    except ValueError:
        raise ThreadNotFound(f"There is no thread {thread_id[:80]!r}: that cannot be a thread's id.") from None


async def _before(
    request: Request, before: Annotated[str | None, Query(description="The `next` of the page before.")] = None
) -> str | None:
    """It is a thread's id, so it may hold the lone surrogates that the framework replaces."""
    query: bytes = request.scope["query_string"]
    with suppress(KeyError, ValueError):
        return parse_qs(query.decode(), errors="surrogatepass")["before"][-1]
    return before


Thread = Annotated[str, Depends(_thread)]
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the next pause or end.")]
Limit = Annotated[int, Query(ge=1, le=500)]
Before = Annotated[str | None, Depends(_before)]
TurnNumber = Annotated[int | None, Query(ge=1, description="By default the latest.")]


async def _result(desk: Desk, thread_id: str, wait: float = 0) -> Response:
    return await _shown(desk, thread_id, await desk.result(thread_id, wait))


async def _shown(desk: Desk, thread_id: str, value: RunResult | CallTree | None) -> Response:
    return as_json(jsonable(with_shown_state(await desk.root_of(thread_id), value)))


@router.get("/workflows", response_model=list[shapes.WorkflowShape])
async def workflows(desk: TheDesk) -> Response:
    """The workflows that this server runs, with their graphs and schemas."""
    return as_json(jsonable([described(runner.workflow) for runner in desk.runners.values()]))


@router.post("/threads", response_model=RunResult)
async def start(desk: TheDesk, body: shapes.Start, wait: Wait = 0) -> Response:
    """Starts a thread, or its next turn. It runs on whether or not you wait."""
    thread_id = await desk.start(body.workflow, body.thread_id, body.input, body.state, body.request_id)
    return await _result(desk, thread_id, wait)


@router.get("/threads", response_model=shapes.ThreadPage)
async def threads(
    desk: TheDesk,
    before: Before,
    status: Status | None = None,
    workflow: str | None = None,
    search: Annotated[str | None, Query(description="Text that the thread's id contains.")] = None,
    limit: Limit = 50,
) -> Response:
    """A page of threads, newest first."""
    found = await desk.listed(status, workflow, search, limit + 1, before)
    return as_json({"threads": [_summary(thread) for thread in found[:limit]], "next": _next(found, limit)})


@router.get("/inbox", response_model=shapes.InboxPage)
async def inbox(desk: TheDesk, before: Before, workflow: str | None = None, limit: Limit = 20) -> Response:
    """The open questions of a page of threads."""
    found = await desk.threads.threads(asking=True, workflow=workflow, limit=limit + 1, before=before)
    read = await read_inbox(desk.threads, found[:limit], plain=False)
    questions = [
        {"thread_id": thread.thread_id, "workflow": thread.workflow, "asked_at": each.at, "question": each.as_json}
        for thread, asked in read.asking
        for each in asked
    ]
    unreadable = [{"thread_id": t.thread_id, "workflow": t.workflow, "error": why} for t, why in read.unreadable]
    return as_json({"questions": questions, "unreadable": unreadable, "next": _next(found, limit)})


@router.get("/threads/{thread_id}", response_model=RunResult)
async def get(desk: TheDesk, thread: Thread, wait: Wait = 0) -> Response:
    """Where the thread stands."""
    return await _result(desk, thread, wait)


@router.delete("/threads/{thread_id}", status_code=204)
async def delete(desk: TheDesk, thread: Thread) -> None:
    """Removes the thread. One that is running must be cancelled first."""
    await desk.threads.delete(thread)


@router.post("/threads/{thread_id}/answers", response_model=RunResult)
async def answer(desk: TheDesk, thread: Thread, body: shapes.Answers, wait: Wait = 0) -> Response:
    """Answers questions, by their ids, and goes on."""
    await desk.answer(thread, body.answers, body.state)
    return await _result(desk, thread, wait)


@router.post("/threads/{thread_id}/send", response_model=RunResult)
async def send(desk: TheDesk, thread: Thread, body: shapes.Message, wait: Wait = 0) -> Response:
    """Leaves a message on a topic."""
    await desk.send(thread, body.topic, body.value)
    return await _result(desk, thread, wait)


@router.post("/threads/{thread_id}/cancel", response_model=RunResult)
async def cancel(desk: TheDesk, thread: Thread) -> Response:
    """Ends the unfinished turn."""
    ended = await desk.threads.cancel(thread)
    try:
        return await _result(desk, thread)
    except (Damaged, UnsupportedValue) as error:  # The cancel has worked all the same.
        return await _shown(desk, thread, RunResult(thread, ended.status, error=str(error)))


@router.post("/threads/{thread_id}/resume", response_model=RunResult)
async def resume(desk: TheDesk, thread: Thread, body: shapes.Resume | None = None, wait: Wait = 0) -> Response:
    """Tries a failed thread again, or takes up a fork."""
    await desk.resume(thread, body.on_divergence if body else "fail")
    return await _result(desk, thread, wait)


@router.post("/threads/{thread_id}/fork", response_model=RunResult)
async def fork(desk: TheDesk, thread: Thread, body: shapes.Fork, wait: Wait = 0) -> Response:
    """Makes a thread that has what finished before the call at a path. It stays paused unless `resume` is set."""
    runner = await desk.runner_of(thread)
    state = await desk.returned_state(runner, thread, body.state)
    made = await runner.fork(thread, at=body.at, new_thread_id=body.new_thread_id, state=state)
    if body.resume:
        await desk.resume(made.thread_id)
    return await _result(desk, made.thread_id, wait)


@router.get("/threads/{thread_id}/history", response_model=CallTree | None)
async def history(desk: TheDesk, thread: Thread, turn: TurnNumber = None) -> Response:
    """A turn's call tree, with all of its values."""
    if turn is not None:
        _turn(await desk.threads._load(thread, all_turns=True), turn)
    return await _shown(desk, thread, await (await desk.reader_of(thread)).history(thread, turn=turn))


@router.get("/threads/{thread_id}/calls", response_model=Outline)
async def calls(desk: TheDesk, thread: Thread, turn: TurnNumber = None) -> Response:
    """A turn's calls as a flat list without their values, which stays small for a large thread."""
    reading = await desk.threads._load(thread, all_turns=turn is not None)
    return as_json(outline(reading.history, _turn(reading, turn)))


@router.get("/threads/{thread_id}/calls/{call_id}", response_model=CallTree)
async def call(desk: TheDesk, thread: Thread, call_id: int) -> Response:
    """One call in full, without its children."""
    reading = await desk.threads._load(thread, all_turns=call_id < (await desk.threads.info(thread)).head.turn)
    if (found := reading.history.calls.get(call_id)) is None or found.parent is None:
        raise NodeNotFound(f"The thread {thread!r} has no call with the id {call_id}.")
    return await _shown(
        desk, thread, one_call(reading.history, found, is_foreign=reading.thread.workflow not in desk.runners)
    )


@router.get("/threads/{thread_id}/events", response_class=EventSourceResponse)
async def events(
    desk: TheDesk,
    thread: Thread,
    after: Annotated[int, Query(ge=0, lt=2**32, description="The seq of the last event that you have.")] = 0,
    follow: Annotated[bool, Query(description="Go on through pauses and failures, until the turn is over.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**32)] = None,
) -> AsyncIterable[ServerSentEvent]:
    """The stored events and then live ones, up to the next pause or end. Tokens are not stored, and have no id."""
    try:
        reader, root = await desk.reader_of(thread), await desk.root_of(thread)
        async for event in reader.events(thread, after=last_event_id or after, through_pauses=follow):
            seq = None if event.kind == "token" else str(event.seq)
            shown = jsonable(with_shown_state(root, event))
            yield ServerSentEvent(raw_data=json.dumps(shown), event=event.kind, id=seq)
    except RatoonError as error:  # The status line has gone out long ago.
        yield ServerSentEvent(raw_data=json.dumps({"error": type(error).__name__, "detail": str(error)}), event="error")


def _turn(reading: LoadedThread, number: int | None) -> Turn:
    turns = reading.history.turns
    if number is not None and number > len(turns):
        raise NodeNotFound(f"The thread has the turns 1 to {len(turns)}.")
    return turns[number - 1 if number else -1]


def _summary(thread: ThreadInfo) -> shapes.ThreadSummary:
    return {
        "thread_id": thread.thread_id,
        "workflow": thread.workflow,
        "status": status_of(thread),
        "questions": thread.head.questions,
        "tokens": thread.head.tokens,
        "waits_for": thread.waits_for,
        "created_at": thread.created_at,
        "updated_at": thread.updated_at,
    }


def _next(found: list[ThreadInfo], limit: int) -> Any:
    return found[limit - 1].thread_id if len(found) > limit else None
