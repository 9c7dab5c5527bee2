"""The AG-UI endpoint: what a front end's request asks of its thread. `agui_events` tells what then happens.

A front end sends back all the messages and all the state that it has, every time. The ledger has the true ones,
so only the last user message counts, and of the state only the keys that the app has opened to clients.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

from ag_ui import core as ag
from fastapi import APIRouter, Depends
from fastapi.sse import EventSourceResponse, ServerSentEvent

from ratoon.client.service import ThreadService
from ratoon.client.shown_state import by_key_name, shown_state
from ratoon.engine.inputs import checked_id
from ratoon.engine.repeats import check_same_input
from ratoon.errors import RatoonError, ThreadBusy, ThreadNotFound, UsageError
from ratoon.ledger.writes import MESSAGES
from ratoon.nodes.base import input_type_of
from ratoon.nodes.inputs import fitted_input
from ratoon.server import shapes
from ratoon.server.access import Access
from ratoon.server.addressed import answer_own
from ratoon.server.agui_events import EventTranslator
from ratoon.server.agui_messages import RunInput, has_new_message, last_message, turn_options
from ratoon.server.errors import error_name
from ratoon.server.files import received
from ratoon.server.parameters import Caller
from ratoon.server.redaction import APP_MEMORY
from ratoon.server.texts import sendable
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.codec import NONE, decode, encode
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.outward import revealed

router = APIRouter()


def client_keys(service: ThreadService, keys: Iterable[str]) -> frozenset[str]:
    """Checks the `client_state` of `create_app`."""
    if isinstance(keys, str):
        raise UsageError(f"client_state is a list of state keys: `client_state=[{keys!r}]`.")
    for key in (opened := frozenset(keys)):
        if key.startswith(APP_MEMORY):
            raise UsageError(f"client_state cannot have {key!r}: one client would write it for all. Use `user:`.")
        if key == MESSAGES or any(key in service.keys_with_reducers(name) for name in service.runners):
            raise UsageError(
                f"client_state cannot have {key!r}: that key has a reducer, so the value that a front end sends "
                "back would be added to itself. Open a key without one."
            )
    return opened


async def _begun(access: Caller, body: RunInput) -> AsyncIterator[ServerSentEvent]:
    """As a dependency it is done before the stream, which ends when the client leaves."""
    return await _Run(access, None, body).begun()


async def _begun_of(access: Caller, workflow: str, body: RunInput) -> AsyncIterator[ServerSentEvent]:
    return await _Run(access, unquote(workflow), body).begun()


# FastAPI sends keep-alives only for a route that is a generator itself.
@router.post("/agui", response_class=EventSourceResponse)
async def agui(events: Annotated[Any, Depends(_begun)]) -> AsyncIterable[ServerSentEvent]:
    """An AG-UI run of the server's only workflow."""
    async for event in events:
        yield event


@router.post("/agui/{workflow}", response_class=EventSourceResponse)
async def agui_of(events: Annotated[Any, Depends(_begun_of)]) -> AsyncIterable[ServerSentEvent]:
    """An AG-UI run of that workflow."""
    async for event in events:
        yield event


class _Run:
    """Owns one request of a front end, from what it asks to its last event."""

    def __init__(self, access: Access, workflow: str | None, body: RunInput) -> None:
        self._access, self._service, self._runner = access, access.service, access.runner_to_start(workflow)
        self._id, self._body = body.thread_id, body
        self._said = None if body.resume else last_message(body)
        self._turn: int | str = body.run_id
        """The one to tell of: its seq, or the id of the request that begins it."""

    async def begun(self) -> AsyncIterator[ServerSentEvent]:
        try:
            events = self._events(await self._begin())
        except RatoonError as error:
            if isinstance(error, ThreadNotFound) and not self._access.is_admin:
                raise
            events = self._events(error)
        return (ServerSentEvent(raw_data=event.model_dump_json(by_alias=True)) async for event in events)

    async def _begin(self) -> int:
        """Does what was asked, and returns the seq up to which the client has heard of the thread."""
        runner, thread = self._runner, None
        checked_id("run id", self._body.run_id)
        options = await self._access.turn_options(self._id, turn_options(self._body))
        with suppress(ThreadNotFound):
            thread = await runner.info(self._id)
        await self._service.expect_listener(self._id)
        if thread:
            self._service.check_workflow(runner.workflow.name, thread)
            self._turn = thread.head.turn
        if self._body.resume:
            return await self._answer(self._body.resume)
        said, is_new = self._said, has_new_message(self._body)
        if thread and (await self._is_repeat(thread, said) or (not is_new and await self._only_listens(thread))):
            return 0
        given = None if said is None else await self._received(self._input(said))
        if thread and thread.status == "failed":
            history = (await self._service.load(self._id)).history
            inputs = decode(history.turns[-1].start.input or NONE), fitted_input(runner.workflow, given)
            before, now = (revealed(each, by_alias=False) for each in inputs)
            if before == now:
                await self._service.resume(self._id)
                return history.seq
            if not is_new:
                return 0
            await self._service.cancel_turn(thread)  # A chat has no other way past a failure.
            options |= {"if_busy": "queue"} if thread.queued else {}
        elif thread and not thread.has_ended and options["if_busy"] == "refuse":
            ids = ", ".join(question.id for question in await runner.questions(self._id))
            advice = f"Answer or cancel its interrupts with `resume`: {ids}." if ids else "Wait for it to end."
            raise ThreadBusy(f"The thread {self._id!r} is unfinished, so it takes no new message. {advice}")
        edits, self._turn = await self._received(await self._edits(thread)), self._body.run_id
        await self._service.start(runner.workflow.name, self._id, given, edits, self._body.run_id, **options)
        return 0

    async def _events(self, heard: int | RatoonError) -> AsyncIterator[ag.BaseEvent]:
        yield ag.RunStartedEvent(thread_id=sendable(self._id), run_id=sendable(self._body.run_id))
        try:
            if isinstance(heard, RatoonError):
                raise heard
            async for event in EventTranslator(self._access, self._runner, self._body, heard).events(self._turn):
                yield event
        except RatoonError as error:
            yield ag.RunErrorEvent(message=sendable(self._access.worded(error)), code=error_name(error))

    async def _received(self, sent: Any) -> Any:
        return await received(sent, partial(self._access.shown_result, self._id))

    async def _answer(self, entries: list[ag.ResumeEntry]) -> int:
        loaded = await self._service.load(self._id)
        abandoned = {entry.interrupt_id for entry in entries if entry.status == "cancelled"}
        # One that has expired is also sent as cancelled, and the thread has gone on without it.
        if any(question.id in abandoned for question in loaded.questions(plain=True)):
            await self._service.cancel_turn(loaded.thread)
        else:
            answers = {entry.interrupt_id: entry.payload for entry in entries if entry.status == "resolved"}
            await answer_own(self._access, self._id, shapes.Answers(answers=answers))
        return loaded.history.seq

    async def _only_listens(self, thread: ThreadInfo) -> bool:
        """For a run with no new message. It may still retry a failure, or start a workflow that takes no input."""
        if self._said is not None:
            return thread.status != "failed"
        return not thread.has_ended or ((await self._service.load(self._id)).turn.start.input or NONE) != NONE

    async def _is_repeat(self, thread: ThreadInfo, said: list[Any] | None) -> bool:
        turn = await self._service.turn_of_request(thread, self._body.run_id)
        if turn and turn != thread.head.turn:
            raise UsageError(f"The runId {self._body.run_id!r} began an earlier turn of this thread. Use a new one.")
        if turn and said is not None:
            first = (await self._service.load(self._id)).turn.start.input or NONE
            given = fitted_input(self._runner.workflow, self._input(said))
            check_same_input(self._body.run_id, first, encode(given))
        return bool(turn)

    def _input(self, said: list[Any]) -> Any:
        if not all(isinstance(part, str) for part in said):
            from ratoon.agents.attachments import input_with_files  # It imports pydantic-ai, which is slow.

            return input_with_files(self._runner.workflow, [part for part in said if part != ""])
        text, convert = "\n".join(said), Converter(input_type_of(self._runner.workflow))
        with suppress(Unfit):
            convert(text)
            return text
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{self._runner.workflow.name!r} takes a {convert}, so the message must be JSON: {error}."
            ) from None

    async def _edits(self, thread: ThreadInfo | None) -> dict[str, Any]:
        """A value that only came back is no write. As JSON it may have lost its type."""
        root = self._runner.workflow
        sent = by_key_name(root, self._body.state) if isinstance(self._body.state, dict) else {}
        if not (keys := sorted(self._access.opened.state & sent.keys())):
            return {}
        state = by_key_name(root, shown_state(root, (await self._runner.get(self._id)).state)) if thread else {}
        return {key: sent[key] for key in keys if key not in state or sendable(state[key]) != sent[key]}
