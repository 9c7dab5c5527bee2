"""The routes under /api."""

import json
from collections.abc import AsyncIterable
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Header, Path, Query, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ratoon.client.messages import ChatMessage
from ratoon.client.question_status import QuestionStatus
from ratoon.client.resume_choices import resume_choices
from ratoon.client.runner import Runner
from ratoon.client.service import summary, traceable
from ratoon.client.shown_state import with_shown_state
from ratoon.engine.cancelling import CANCEL_TIMEOUT
from ratoon.engine.loading import LoadedThread
from ratoon.errors import Damaged, NodeNotFound, RatoonError, UnsupportedValue, UsageError
from ratoon.ledger.events import LIVE
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Status
from ratoon.ledger.results import RunResult
from ratoon.ledger.tree import CallTree, call_tree, one_call, outline, state_at, turn_of
from ratoon.server import addressed, shapes
from ratoon.server.access import Access
from ratoon.server.chat import chat_of
from ratoon.server.describing import described
from ratoon.server.errors import as_json, error_name
from ratoon.server.exchange import exchange_of
from ratoon.server.files import attachment, received
from ratoon.server.parameters import Before, Caller, Files, Limit, Only, Service, Thread, ThreadId, TurnNumber, Wait
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.json.files import without_bytes
from ratoon.values.json.outward import jsonable

router = APIRouter()


async def _result(access: Access, thread_id: str, wait: float, of: int | str) -> Response:
    return await _shown(access, thread_id, await access.service.result(thread_id, wait, of=of))


async def _shown(access: Access, thread_id: str, value: Any, files: bool = False) -> Response:
    plain = await access.shown(thread_id, value)
    return as_json(plain if files else without_bytes(plain))


def _summary(access: Access, thread: ThreadInfo, **more: int) -> dict[str, Any]:
    shown = summary(thread, questions=thread.head.questions, **more)
    return shown if access.is_admin else shown | {"waits_for": None}  # It may quote values that the code refuses.


async def _latest_turn(access: Access, thread_id: str) -> int:
    return (await access.service.info(thread_id)).head.turn


def _with_attachments(runner: Runner, body: shapes.Start, given: Any) -> Any:
    from ratoon.agents.attachments import input_with_files  # It imports pydantic-ai, which is slow.

    runner._encoder.encode(given, "The input")  # Limits first: validating what is too deep could crash.
    said = given if isinstance(given, list) else [] if given in (None, "") else [given]
    files = [attachment(f"Attachment {number}", each) for number, each in enumerate(body.attachments, 1)]
    return input_with_files(runner.workflow, [*said, *files])


@router.get("/me", response_model=shapes.Me)
async def me(access: Caller) -> Response:
    """Who the server takes you for."""
    return as_json({"id": access.id, "roles": list(access.roles), "is_admin": access.is_admin})


@router.get("/workflows", response_model=list[shapes.WorkflowShape])
async def workflows(access: Caller) -> Response:
    """The workflows that you may start, with their graphs and schemas."""
    runners = access.service.runners
    return as_json(jsonable([described(runners[name].workflow) for name in runners if access.may_start(name)]))


@router.post("/threads", response_model=RunResult)
async def start(access: Caller, body: shapes.Start, wait: Wait = 0) -> Response:
    """Starts a thread, or its next turn. It runs on whether or not you wait."""
    service, options = access.service, await access.turn_options(body.thread_id, body)
    if body.expect == "existing" and body.thread_id is not None:
        await service.info(body.thread_id)  # Or it would be asked for its workflow.
    runner = access.runner_to_start(await service.workflow_for(body.workflow, body.thread_id))
    access.check_state(runner.workflow, body.state)
    given, state = await received([body.input, body.state], partial(access.shown_result, body.thread_id))
    if body.attachments:
        given = _with_attachments(runner, body, given)
    name, request_id = runner.workflow.name, traceable(body.thread_id, body.request_id)
    if body.will_listen:
        await service.expect_listener(body.thread_id)
    thread_id = await service.start(name, body.thread_id, given, state, request_id, expect=body.expect, **options)
    return await _result(access, thread_id, wait, request_id or 1)


@router.get("/threads", response_model=shapes.ThreadPage)
async def threads(
    access: Caller,
    before: Before,
    only: Only,
    status: Status | None = None,
    search: Annotated[str | None, Query(description="Text that the thread's id contains.")] = None,
    limit: Limit = 50,
) -> Response:
    """A page of threads, newest first."""
    page = await access.service.page(limit, before, status=status, search=search, **only)
    return as_json({"threads": [_summary(access, each) for each in page.threads], "next": page.next})


@router.get("/inbox", response_model=shapes.InboxPage)
async def inbox(access: Caller, before: Before, only: Only, limit: Limit = 20) -> Response:
    """The open questions that you may answer, of a page of threads."""
    return as_json(without_bytes(await addressed.inbox(access, limit, before, only)))


@router.get("/inbox/count", response_model=shapes.InboxCount)
async def inbox_count(access: Caller) -> Response:
    """How many open questions you may answer."""
    return as_json(await addressed.count(access))


@router.get("/threads/{thread_id}", response_model=RunResult)
async def get(
    access: Caller, thread: Thread, wait: Wait = 0, turn: TurnNumber = None, files: Files = False
) -> Response:
    """Where the thread stands, or stood at the end of a turn."""
    of = None if turn is None else await access.service.turn_seq(thread, turn)
    return await _shown(access, thread, await access.service.result(thread, wait, of=of), files)


@router.get("/threads/{thread_id}/summary", response_model=shapes.ThreadProgress)
async def progress(
    access: Caller,
    thread: ThreadId,
    after: Annotated[int, Query(ge=0, lt=2**32, description="The `seq` that you last got. It saves reading.")] = 0,
) -> Response:
    """Something small to poll, which changes whenever the thread does."""
    found = await access.service.current(thread)
    return as_json(_summary(access, found, posted=found.posted, seq=await access.service.last_seq(found, after)))


@router.get("/threads/{thread_id}/questions/{question_id}", response_model=QuestionStatus)
async def question(access: Caller, thread: ThreadId, question_id: str, files: Files = False) -> Response:
    """A question, and what has become of it."""
    plain = jsonable(await addressed.question(access, thread, question_id))
    return as_json(plain if files else without_bytes(plain))


@router.delete("/threads/{thread_id}", status_code=204)
async def delete(service: Service, thread: Thread) -> None:
    """Removes the thread. One that is running must be cancelled first."""
    await service.delete(thread)


@router.post("/threads/{thread_id}/answers", response_model=RunResult | shapes.StillOpen)
async def answer(access: Caller, thread: ThreadId, body: shapes.Answers, wait: Wait = 0) -> Response:
    """Answers questions, by their ids, and goes on. Of another's thread you get only the questions for your roles."""
    if not await access.has(thread):
        return as_json(without_bytes(await addressed.answer_anothers(access, thread, body, wait)))
    turn = await _latest_turn(access, thread)
    await addressed.answer_own(access, thread, body)
    return await _result(access, thread, wait, turn)


@router.post("/threads/{thread_id}/send", response_model=RunResult)
async def send(access: Caller, thread: Thread, body: shapes.Message, wait: Wait = 0) -> Response:
    """Leaves a message on a topic."""
    access.check_topic(body.topic)
    turn = await _latest_turn(access, thread)
    await access.service.send(thread, body.topic, await received(body.value, partial(access.shown_result, thread)))
    return await _result(access, thread, wait, turn)


@router.post("/threads/{thread_id}/cancel", response_model=RunResult)
async def cancel(access: Caller, thread: Thread, body: shapes.ForTurn | None = None) -> Response:
    """Ends the unfinished turn. Inputs that are queued behind it go on."""
    before = await access.service.info(thread)
    ended = await access.service.cancel_turn(before, body.turn if body else None)
    try:  # A turn that has calls to undo is ended by a worker.
        return await _result(access, thread, 0 if ended.has_ended else CANCEL_TIMEOUT, before.head.turn)
    except (Damaged, UnsupportedValue) as error:  # The cancel has worked all the same.
        return await _shown(access, thread, RunResult(thread, ended.status, error=str(error)))


@router.post("/threads/{thread_id}/resume", response_model=RunResult)
async def resume(access: Caller, thread: Thread, body: shapes.Resume | None = None, wait: Wait = 0) -> Response:
    """Tries a failed thread again, or takes up a fork. `retry` also runs the failed calls that a parent caught."""
    access.check_resume(body := body or shapes.Resume())
    await access.service.check_latest(before := await access.service.info(thread), body.turn, "resumed")
    await access.service.resume(thread, body.on_divergence, body.retry)
    return await _result(access, thread, wait, before.head.turn)


@router.post("/threads/{thread_id}/fork", response_model=RunResult)
async def fork(access: Caller, thread: Thread, body: shapes.Fork, wait: Wait = 0) -> Response:
    """Makes a thread that has what finished before the call at a path. It stays paused unless `resume` is set."""

    async def shown_there() -> Any:
        found = await access.service.call_at(thread, body.at)
        known = found and state_at(*found)
        return [await access.shown_result(thread), jsonable(known)]

    state = await received(body.state, shown_there)
    made = await access.service.fork(thread, body.at, body.new_thread_id, state)
    if body.resume:
        await access.service.resume(made)
    return await _result(access, made, wait, await _latest_turn(access, made))


@router.get("/threads/{thread_id}/history", response_model=CallTree | None)
async def history(access: Caller, thread: Thread, turn: TurnNumber = None, files: Files = False) -> Response:
    """A turn's call tree, with all of its values."""
    loaded, found = await access.service.load_turn(thread, turn)
    is_foreign = loaded.thread.workflow not in access.service.runners
    states = await access.service.states_in(loaded, found) if access.is_admin and not is_foreign else None
    tree = call_tree(loaded.history, found, plain=is_foreign, states=states)
    return await _shown(access, thread, tree, files)


@router.get("/threads/{thread_id}/messages", response_model=list[ChatMessage])
async def messages(access: Caller, thread: Thread, files: Files = False) -> Response:
    """The whole conversation, oldest first."""
    return await _shown(access, thread, await access.service.messages(thread), files)


@router.get("/threads/{thread_id}/chat", response_model=shapes.Chat)
async def chat(
    access: Caller,
    thread: Thread,
    latest: Annotated[bool, Query(description="Only the latest turn.")] = False,
    files: Files = False,
) -> Response:
    """Each turn with its replies, thinking, tool calls, handoffs and questions, and the inputs that are queued."""
    plain = chat_of(access, await access.service.load(thread, all_turns=not latest))
    return as_json(plain if files else without_bytes(plain))


@router.get("/threads/{thread_id}/calls", response_model=shapes.TurnOutline)
async def calls(access: Caller, thread: Thread, turn: TurnNumber = None) -> Response:
    """A turn's calls as a flat list without their values, which stays small for a large thread."""
    loaded, found = await access.service.load_turn(thread, turn)
    choices = resume_choices(found, loaded.thread.waits_for) if access.is_admin and found is loaded.turn else []
    return as_json({**outline(loaded.history, found), "choices": choices})


@router.get("/threads/{thread_id}/calls/{call_id}", response_model=CallTree)
async def call(access: Caller, thread: Thread, call_id: int, files: Files = False) -> Response:
    """One call in full, without its children."""
    loaded, found, is_foreign = await _loaded_call(access, thread, call_id)
    states = await access.service.states_in(loaded, turn_of(loaded.history, found)) if access.is_admin else None
    tree = one_call(loaded.history, found, is_foreign=is_foreign, states=states)
    return await _shown(access, thread, tree, files)


@router.get("/threads/{thread_id}/calls/{call_id}/exchange", response_model=list[shapes.Round])
async def exchange(access: Caller, thread: Thread, call_id: int, files: Files = False) -> Response:
    """An agent's requests to its model, each with the reply and the tool calls that followed."""
    loaded, found, is_foreign = await _loaded_call(access, thread, call_id)
    rounds = exchange_of(loaded.history, found, plain=is_foreign, is_admin=access.is_admin)
    return as_json(rounds if files else without_bytes(rounds))


async def _loaded_call(access: Access, thread_id: str, call_id: int) -> tuple[LoadedThread, Recorded, bool]:
    """With whether it is another app's."""
    thread = await access.service.info(thread_id)
    is_foreign = thread.workflow not in access.service.runners
    loaded = await access.service.load(thread_id, all_turns=is_foreign or call_id < thread.head.turn)
    if (found := loaded.history.calls.get(call_id)) is None or found.parent is None:
        raise NodeNotFound(f"The thread {thread_id!r} has no call with the id {call_id}.")
    return loaded, found, is_foreign


@router.get("/threads/{thread_id}/events", response_class=EventSourceResponse)
async def events(
    access: Caller,
    thread: Thread,
    after: Annotated[int, Query(ge=0, lt=2**32, description="The seq of the last event that you have.")] = 0,
    follow: Annotated[bool, Query(description="Go on through pauses and failures, until the turn is over.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**32)] = None,
) -> AsyncIterable[ServerSentEvent]:
    """The stored events and then live ones, up to the next pause or end. Tokens are not stored, and have no id."""
    try:
        reader, root = await access.service.reader_of(thread), await access.service.root_of(thread)
        async for event in reader.events(thread, after=last_event_id or after, through_pauses=follow):
            seq = None if event.kind in LIVE else str(event.seq)
            shown = without_bytes(jsonable(with_shown_state(root, access.redacted(event))))
            yield ServerSentEvent(raw_data=json.dumps(shown), event=event.kind, id=seq)
    except RatoonError as error:  # The status line has gone out long ago.
        problem = {"error": error_name(error), "detail": access.worded(error)}
        yield ServerSentEvent(raw_data=json.dumps(problem), event="error")


@router.delete("/users/{user}", response_model=shapes.Removed)
async def erase(service: Service, user: Annotated[str, Path(description="Percent-encoded, slashes too.")]) -> Response:
    """Removes a user's threads, running or not, with their memory and cached results. It counts the threads."""
    try:
        name = unquote(user, errors="surrogatepass")
    except ValueError:
        raise UsageError(f"{user[:80]!r} is not a user's id in UTF-8.") from None
    return as_json({"removed": await service.erase(user=name)})


@router.delete("/cache", response_model=shapes.Removed)
async def clear_cache(
    service: Service, node: Annotated[str | None, Query(description="By default, those of every node.")] = None
) -> Response:
    """Removes cached results."""
    return as_json({"removed": await service.clear_cache(node)})
