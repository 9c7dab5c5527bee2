"""The routes under /api."""

import json
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import parse_qs, unquote

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ratoon.client.messages import ChatMessage
from ratoon.client.question_status import QuestionStatus
from ratoon.client.service import ThreadService, summary, traceable
from ratoon.client.shown_state import with_shown_state
from ratoon.errors import Damaged, NodeNotFound, RatoonError, ThreadNotFound, UnsupportedValue, UsageError
from ratoon.ledger.events import LIVE
from ratoon.ledger.records import Status
from ratoon.ledger.results import RunResult
from ratoon.ledger.tree import CallTree, Outline, one_call, outline
from ratoon.server import shapes
from ratoon.server.describing import described
from ratoon.server.errors import as_json, error_name
from ratoon.server.files import attachment, received
from ratoon.server.worker import ServerWorker
from ratoon.values.json.files import without_bytes
from ratoon.values.json.outward import jsonable

router = APIRouter()


async def _service(request: Request) -> ThreadService:
    worker: ServerWorker = request.app.state.worker
    await worker.open()
    return worker.service


Service = Annotated[ThreadService, Depends(_service)]


async def _thread(
    service: Service, thread_id: Annotated[str, Path(description="Percent-encoded, slashes too.")]
) -> str:
    try:
        return (await service.info(unquote(thread_id, errors="surrogatepass"))).thread_id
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
Only = Annotated[dict[str, Any], Depends(_only)]
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the next pause or end.")]
Limit = Annotated[int, Query(ge=1, le=500)]
Before = Annotated[str | None, Depends(_before)]
TurnNumber = Annotated[int | None, Query(ge=1, description="By default the latest.")]
Files = Annotated[bool, Query(description="Give each file's `data`, in place of its `size` and `digest`.")]


async def _result(service: ThreadService, thread_id: str, wait: float, of: int | str) -> Response:
    return await _shown(service, thread_id, await service.result(thread_id, wait, of=of))


async def _shown(
    service: ThreadService, thread_id: str, value: RunResult | CallTree | None, files: bool = False
) -> Response:
    plain = jsonable(with_shown_state(await service.root_of(thread_id), value))
    return as_json(plain if files else without_bytes(plain))


async def _with_attachments(service: ThreadService, body: shapes.Start, given: Any) -> Any:
    from ratoon.agents.attachments import input_with_files  # It imports pydantic-ai, which is slow.

    workflow = body.workflow
    if workflow is None and body.thread_id is not None:
        with suppress(LookupError):
            workflow = (await service.info(body.thread_id)).workflow
    runner = service.runner(workflow)
    runner._encoder.encode(given, "The input")  # Limits first: validating what is too deep could crash.
    said = given if isinstance(given, list) else [] if given in (None, "") else [given]
    files = [attachment(f"Attachment {number}", each) for number, each in enumerate(body.attachments, 1)]
    return input_with_files(runner.workflow, [*said, *files])


@router.get("/workflows", response_model=list[shapes.WorkflowShape])
async def workflows(service: Service) -> Response:
    """The workflows that this server runs, with their graphs and schemas."""
    return as_json(jsonable([described(runner.workflow) for runner in service.runners.values()]))


@router.post("/threads", response_model=RunResult)
async def start(service: Service, body: shapes.Start, wait: Wait = 0) -> Response:
    """Starts a thread, or its next turn. It runs on whether or not you wait."""
    given, state = await received(service, body.thread_id, [body.input, body.state])
    if body.attachments:
        given = await _with_attachments(service, body, given)
    request_id = traceable(body.thread_id, body.request_id)
    options = body.model_dump(include={"expect", "user", "labels", "if_busy", "priority"})
    thread_id = await service.start(body.workflow, body.thread_id, given, state, request_id, **options)
    return await _result(service, thread_id, wait, request_id or 1)


@router.get("/threads", response_model=shapes.ThreadPage)
async def threads(
    service: Service,
    before: Before,
    only: Only,
    status: Status | None = None,
    search: Annotated[str | None, Query(description="Text that the thread's id contains.")] = None,
    limit: Limit = 50,
) -> Response:
    """A page of threads, newest first."""
    page = await service.page(limit, before, status=status, search=search, **only)
    return as_json(
        {"threads": [summary(each, questions=each.head.questions) for each in page.threads], "next": page.next}
    )


@router.get("/inbox", response_model=shapes.InboxPage)
async def inbox(service: Service, before: Before, only: Only, limit: Limit = 20) -> Response:
    """The open questions of a page of threads."""
    page = await service.page(limit, before, asking=True, **only)
    read = await service.inbox(page.threads)
    questions = [
        {"thread_id": thread.thread_id, "workflow": thread.workflow, "asked_at": each.at, "question": each.as_json}
        for thread, asked in read.asking
        for each in asked
        if only["to"] in (None, each.question.to)
    ]
    unreadable = [{"thread_id": t.thread_id, "workflow": t.workflow, "error": why} for t, why in read.unreadable]
    return as_json({"questions": without_bytes(questions), "unreadable": unreadable, "next": page.next})


@router.get("/threads/{thread_id}", response_model=RunResult)
async def get(service: Service, thread: Thread, wait: Wait = 0, files: Files = False) -> Response:
    """Where the thread stands."""
    return await _shown(service, thread, await service.result(thread, wait), files)


@router.get("/threads/{thread_id}/summary", response_model=shapes.ThreadProgress)
async def progress(
    service: Service,
    thread: Thread,
    after: Annotated[int, Query(ge=0, lt=2**32, description="The `seq` that you last got. It saves reading.")] = 0,
) -> Response:
    """Something small to poll, which changes whenever the thread does."""
    found = await service.current(thread)
    seq = await service.last_seq(found, after)
    return as_json(summary(found, questions=found.head.questions, posted=found.posted, seq=seq))


@router.get("/threads/{thread_id}/questions/{question_id}", response_model=QuestionStatus)
async def question(service: Service, thread: Thread, question_id: str, files: Files = False) -> Response:
    """A question, and what has become of it."""
    if (found := await service.question(thread, question_id)) is None:
        raise NodeNotFound(f"The thread {thread!r} has no question {question_id[:80]!r}.")
    return as_json(jsonable(found) if files else without_bytes(jsonable(found)))


@router.delete("/threads/{thread_id}", status_code=204)
async def delete(service: Service, thread: Thread) -> None:
    """Removes the thread. One that is running must be cancelled first."""
    await service.delete(thread)


@router.post("/threads/{thread_id}/answers", response_model=RunResult)
async def answer(service: Service, thread: Thread, body: shapes.Answers, wait: Wait = 0) -> Response:
    """Answers questions, by their ids, and goes on."""
    turn = (await service.info(thread)).head.turn
    await service.answer_and_resume(thread, *await received(service, thread, [body.answers, body.state]), by=body.by)
    return await _result(service, thread, wait, turn)


@router.post("/threads/{thread_id}/send", response_model=RunResult)
async def send(service: Service, thread: Thread, body: shapes.Message, wait: Wait = 0) -> Response:
    """Leaves a message on a topic."""
    turn = (await service.info(thread)).head.turn
    await service.send(thread, body.topic, await received(service, thread, body.value))
    return await _result(service, thread, wait, turn)


@router.post("/threads/{thread_id}/cancel", response_model=RunResult)
async def cancel(service: Service, thread: Thread, body: shapes.Cancel | None = None) -> Response:
    """Ends the unfinished turn. Inputs that are queued behind it go on."""
    ended = await service.cancel_turn(before := await service.info(thread), body.turn if body else None)
    try:
        return await _result(service, thread, 0, before.head.turn)
    except (Damaged, UnsupportedValue) as error:  # The cancel has worked all the same.
        return await _shown(service, thread, RunResult(thread, ended.status, error=str(error)))


@router.post("/threads/{thread_id}/resume", response_model=RunResult)
async def resume(service: Service, thread: Thread, body: shapes.Resume | None = None, wait: Wait = 0) -> Response:
    """Tries a failed thread again, or takes up a fork. `retry` also runs the failed calls that a parent caught."""
    body, turn = body or shapes.Resume(), (await service.info(thread)).head.turn
    await service.resume(thread, body.on_divergence, body.retry)
    return await _result(service, thread, wait, turn)


@router.post("/threads/{thread_id}/fork", response_model=RunResult)
async def fork(service: Service, thread: Thread, body: shapes.Fork, wait: Wait = 0) -> Response:
    """Makes a thread that has what finished before the call at a path. It stays paused unless `resume` is set."""
    made = await service.fork(thread, body.at, body.new_thread_id, await received(service, thread, body.state))
    if body.resume:
        await service.resume(made)
    return await _result(service, made, wait, (await service.info(made)).head.turn)


@router.get("/threads/{thread_id}/history", response_model=CallTree | None)
async def history(service: Service, thread: Thread, turn: TurnNumber = None, files: Files = False) -> Response:
    """A turn's call tree, with all of its values."""
    if turn is not None:
        await service.load_turn(thread, turn)  # A turn that is not there is a 404.
    return await _shown(service, thread, await (await service.reader_of(thread)).history(thread, turn=turn), files)


@router.get("/threads/{thread_id}/messages", response_model=list[ChatMessage])
async def messages(service: Service, thread: Thread, files: Files = False) -> Response:
    """The whole conversation, oldest first."""
    plain = jsonable(await service.messages(thread))
    return as_json(plain if files else without_bytes(plain))


@router.get("/threads/{thread_id}/calls", response_model=Outline)
async def calls(service: Service, thread: Thread, turn: TurnNumber = None) -> Response:
    """A turn's calls as a flat list without their values, which stays small for a large thread."""
    loaded, found = await service.load_turn(thread, turn)
    return as_json(outline(loaded.history, found))


@router.get("/threads/{thread_id}/calls/{call_id}", response_model=CallTree)
async def call(service: Service, thread: Thread, call_id: int, files: Files = False) -> Response:
    """One call in full, without its children."""
    loaded = await service.load(thread, all_turns=call_id < (await service.info(thread)).head.turn)
    if (found := loaded.history.calls.get(call_id)) is None or found.parent is None:
        raise NodeNotFound(f"The thread {thread!r} has no call with the id {call_id}.")
    is_foreign = loaded.thread.workflow not in service.runners
    return await _shown(service, thread, one_call(loaded.history, found, is_foreign=is_foreign), files)


@router.get("/threads/{thread_id}/events", response_class=EventSourceResponse)
async def events(
    service: Service,
    thread: Thread,
    after: Annotated[int, Query(ge=0, lt=2**32, description="The seq of the last event that you have.")] = 0,
    follow: Annotated[bool, Query(description="Go on through pauses and failures, until the turn is over.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**32)] = None,
) -> AsyncIterable[ServerSentEvent]:
    """The stored events and then live ones, up to the next pause or end. Tokens are not stored, and have no id."""
    try:
        reader, root = await service.reader_of(thread), await service.root_of(thread)
        async for event in reader.events(thread, after=last_event_id or after, through_pauses=follow):
            seq = None if event.kind in LIVE else str(event.seq)
            shown = without_bytes(jsonable(with_shown_state(root, event)))
            yield ServerSentEvent(raw_data=json.dumps(shown), event=event.kind, id=seq)
    except RatoonError as error:  # The status line has gone out long ago.
        yield ServerSentEvent(raw_data=json.dumps({"error": error_name(error), "detail": str(error)}), event="error")
