"""Workflows as MCP tools. A call only records and waits, so a thread outlives the call, the client and this process."""

import json
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, TextIO

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from ratoon.client.service import ThreadService, traceable
from ratoon.errors import InvalidAnswer, NotAllowed, RatoonError, UsageError, near_misses
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.results import Question, RunResult
from ratoon.nodes.base import BaseNode, input_type_of
from ratoon.nodes.inputs import needs_input
from ratoon.server.access import Access, Opened
from ratoon.server.describing import json_schema
from ratoon.server.files import received
from ratoon.server.redaction import redacted
from ratoon.server.texts import sendable, text_of
from ratoon.server.worker import ServerWorker
from ratoon.values.answers import check_json
from ratoon.values.conversion import Unfit

_TIMEOUT = 45.0
"""Seconds that a call waits. Clients often give up after a minute, and would never learn the thread's id."""
_MOST_ROUNDS = 8
"""Of forms in one call, for the same reason: the `mcp` package's client gives up after ten."""
_FORMS_AS_RESULTS = "2026-07-28"
"""From this version of the protocol on, a server sends no requests. It returns its forms, and is called again."""

_ANSWER, _GET, _RESUME, _CANCEL = "ratoon_answer", "ratoon_get_thread", "ratoon_resume", "ratoon_cancel"
_FIELD = "answer"
_KEPT = ("type", "title", "description", "default", "enum", "minimum", "maximum", "minLength", "maxLength")
_ID = {"type": "string", "minLength": 1}
_NEXT = {
    "running": f"It is still running. Call {_GET} to wait for it.",
    "paused": f"It waits for a time, a message or somebody else's answer. Call {_GET} later.",
    "asking": f"Put the questions to the user, and pass their answers to {_ANSWER}.",
    "failed": f"{_RESUME} tries it again, and repeats no finished work.",
}


async def serve(worker: ServerWorker, out: TextIO) -> None:
    """Until the client closes stdin. `out` is the real stdout, which nothing else may write to."""
    tools = _Tools(worker.service)
    await worker.service.threads(limit=1)  # A bad store fails now. Later its error would wait for stdin to close.
    server = Server("ratoon", version=version("ratoon"), on_list_tools=tools.listed, on_call_tool=tools.call)
    async with stdio_server(stdout=anyio.wrap_file(out)) as (reading, writing):
        try:
            await worker.open()  # Only now, when no node that it resumes could read the client's messages from stdin.
            await server.run(reading, writing, server.create_initialization_options())
        finally:
            await worker.close()


class _Tools:
    """Owns the list of tools, and carries out their calls."""

    def __init__(self, service: ThreadService) -> None:
        self._service, self._access = service, Access(None, service, Opened(frozenset(), frozenset(), ()))
        answers = {"type": "object", "description": "By question id, a value that fits that question's schema."}
        own = [
            _about_thread(_ANSWER, "Gives a paused thread the user's answers, and goes on.", answers=answers),
            _about_thread(_GET, "Where a thread stands. If it is running, this waits a while for it to pause or end."),
            _about_thread(_RESUME, "Tries a failed thread again. Finished work is not repeated."),
            _about_thread(_CANCEL, "Ends a thread's unfinished turn for good."),
        ]
        if taken := [tool.name for tool in own if tool.name in service.runners]:
            raise UsageError(f"{taken[0]!r} is the name of one of ratoon's own tools. Rename that workflow.")
        self._tools = {tool.name: tool for tool in [*(_tool_of(r.workflow) for r in service.runners.values()), *own]}

    async def listed(self, ctx: ServerRequestContext, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(self._tools.values()))

    async def call(
        self, ctx: ServerRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            if params.request_state is None:
                (thread_id, turn), rounds = await self._do(params.name, params.arguments or {}), 0
            else:
                rounds, thread_id, turn = _read_state(params.request_state)
            await self._service.runner_of(thread_id)
            return await self._follow(ctx, thread_id, turn, params, rounds)
        except RatoonError as error:
            return types.CallToolResult(content=[types.TextContent(text=text_of(str(error)))], is_error=True)

    async def _do(self, name: str, given: dict[str, Any]) -> tuple[str, int | str | None]:
        """Returns the thread's id, and the turn whose result is wanted, as `ThreadService.result` takes it."""
        service = self._service
        if name not in self._tools:
            raise UsageError(f"There is no tool {name!r}. {near_misses(name, self._tools)}")
        schema = self._tools[name].input_schema
        try:  # The input is left to its own type, which says more than its schema does.
            loose: dict[str, Any] = {key: {} if key == "input" else each for key, each in schema["properties"].items()}
            check_json(given, schema | {"properties": loose})
        except Unfit as error:
            raise UsageError(f"The arguments of {name} do not fit: {error}.") from None
        given = await received(given, partial(self._access.shown_result, given.get("thread_id")))
        if name in service.runners:
            request_id, if_busy = (
                traceable(given.get("thread_id"), given.get("request_id")),
                given.get("if_busy", "refuse"),
            )
            started = await service.start(
                name, given.get("thread_id"), given.get("input"), None, request_id, if_busy=if_busy
            )
            return started, request_id or 1
        thread_id: str = given["thread_id"]
        await service.runner_of(thread_id)  # The threads of other apps in the store are not on offer.
        thread = await service.info(thread_id)
        if name == _ANSWER:
            await service.answer_and_resume(thread_id, given["answers"], check=_check_unaddressed)
        elif name == _RESUME:
            await service.resume(thread_id)
        elif name == _CANCEL:
            await service.cancel_turn(thread)
        return thread_id, None if name == _GET else thread.head.turn

    async def _follow(
        self,
        ctx: ServerRequestContext,
        thread_id: str,
        turn: int | str | None,
        params: types.CallToolRequestParams,
        rounds: int,
    ) -> types.CallToolResult | types.InputRequiredResult:
        replies: dict[str, Any] = dict(params.input_responses or {})
        may_ask = params.name != _GET and _shows_forms(ctx)
        while True:
            try:
                may_ask &= await self._take(thread_id, replies)
            except InvalidAnswer as error:
                return _shown(await self._service.result(thread_id), str(error))
            result = await self._service.result(thread_id, _TIMEOUT, of=turn)
            forms = {question.id: Form(question) for question in result.questions if question.to is None}
            if not (may_ask and result.status == "paused" and forms) or rounds >= _MOST_ROUNDS:
                return _shown(result)
            if ctx.protocol_version >= _FORMS_AS_RESULTS:
                requests: dict[str, Any] = {key: _request(form) for key, form in forms.items()}
                return types.InputRequiredResult(
                    input_requests=requests, request_state=json.dumps([rounds + 1, thread_id, turn])
                )
            key, form = next(iter(forms.items()))  # One at a time, so that each answer is stored as it is given.
            try:
                replies = {key: await ctx.session.elicit_form(form.message, form.schema, ctx.request_id)}
            except MCPError:
                return _shown(result)

    async def _take(self, thread_id: str, replies: dict[str, Any]) -> bool:
        """Stores the forms that were filled in, and says whether all were. To decline one is not to answer "no"."""
        filled = {k: r for k, r in replies.items() if isinstance(r, types.ElicitResult) and r.action == "accept"}
        refusals = []
        for question in await (await self._service.runner_of(thread_id)).questions(thread_id) if filled else ():
            if reply := filled.get(question.id):
                try:
                    shown = partial(self._access.shown_result, thread_id)
                    answer = await received(Form(question).answer(reply.content or {}), shown)
                    await self._service.answer_and_resume(thread_id, {question.id: answer}, check=_check_unaddressed)
                except InvalidAnswer as error:
                    refusals.append(str(error))
        if refusals:
            raise InvalidAnswer(" ".join(refusals))
        return len(filled) == len(replies)


def _read_state(text: str) -> tuple[int, str, int | str | None]:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case [int(rounds), str(thread_id), int() | str() | None as turn]:
                return rounds, thread_id, turn
    raise UsageError("The request's state is not one that this server gave. Call the tool anew.")


def _check_unaddressed(question: Recorded, _: object) -> None:
    """Nobody signs in here, and the caller is a model."""
    if question.asked and question.asked.to is not None:
        raise NotAllowed(
            f"The question {question.asked.id} is addressed to {question.asked.to!r}, who answer it in the server's "
            "inbox or with `ratoon answer`."
        )


def _shows_forms(ctx: ServerRequestContext) -> bool:
    offer = ctx.session.client_capabilities.elicitation if ctx.session.client_capabilities else None
    return offer is not None and (offer.form is not None or offer.url is None)  # An empty offer means forms.


def _request(form: "Form") -> types.ElicitRequest:
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=form.message, requested_schema=form.schema))


def _shown(result: RunResult, refusal: str | None = None) -> types.CallToolResult:
    """The state is left out: a workflow's output is what it chose to tell."""
    error = refusal or (f"The thread {result.thread_id!r} failed: {result.error}" if result.error else None)
    is_asking = result.status == "paused" and any(each.to is None for each in result.questions)
    questions = [each if each.to is None else redacted(each, lambda _: False) for each in result.questions]
    advice = _NEXT.get("asking" if is_asking else result.status)
    more = {"questions": questions, "wake_at": result.wake_at, "queued": result.queued, "error": error, "next": advice}
    shown = {"thread_id": result.thread_id, "status": result.status, "output": result.output}
    shown = sendable(shown | {key: value for key, value in more.items() if value})
    text = types.TextContent(text=json.dumps(shown, ensure_ascii=False))
    return types.CallToolResult(content=[text], structured_content=shown, is_error=error is not None)


def _tool_of(root: BaseNode[Any]) -> types.Tool:
    given = dict(json_schema(input_type_of(root)) or {"type": "string"})
    shared = {"$defs": given.pop("$defs")} if "$defs" in given else {}  # References count from the top.
    properties = {
        "input": given,
        "thread_id": _ID | {"description": "To go on with an earlier conversation. Leave it out for a new one."},
        "request_id": _ID | {"description": "A call that repeats this id starts nothing new."},
        "if_busy": {"enum": ["refuse", "queue", "interrupt"], "description": "If the thread has an unfinished turn."},
    }
    schema = _object(properties, ["input"] if needs_input(root) else []) | shared
    description = root.description or f"Runs the workflow {root.name}."
    return types.Tool(name=root.name, description=description, input_schema=schema)


def _about_thread(name: str, description: str, **more: Any) -> types.Tool:
    schema = _object({"thread_id": _ID, **more}, ["thread_id", *more])
    hints = types.ToolAnnotations(read_only_hint=name == _GET)
    return types.Tool(name=name, description=description, input_schema=schema, annotations=hints)


def _object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class Form:
    """A question as one flat object of simple fields. Any other answer is typed as JSON."""

    def __init__(self, question: Question) -> None:
        self._id, schema = question.id, sendable(question.schema) or {"type": "string"}
        shown = [question.message or f"{question.path} needs an answer.", question.changed, question.payload]
        self.message = "\n\n".join(text_of(each) for each in shown if each is not None)
        fields = {name: _field(each, schema) for name, each in schema.get("properties", {}).items()}
        self._is_object, self._is_json = bool(fields) and all(fields.values()), False
        required = schema.get("required", [])
        if not self._is_object:
            self._is_json = (single := _field(schema, schema)) is None
            as_json = {"type": "string", "description": f"JSON that fits this schema: {text_of(schema)}"}
            fields, required = {_FIELD: single or as_json}, [_FIELD]
        self.schema: dict[str, Any] = {"type": "object", "properties": fields, "required": required}

    def answer(self, filled: dict[str, Any]) -> Any:
        if self._is_object:
            return filled
        if _FIELD not in filled:
            raise InvalidAnswer(f"The form for the question {self._id} came back without its field {_FIELD!r}.")
        try:
            return json.loads(filled[_FIELD]) if self._is_json else filled[_FIELD]
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidAnswer(f"The answer to {self._id} must be JSON: {error}.") from None


def _field(schema: Any, whole: dict[str, Any]) -> dict[str, Any] | None:
    """None if a form has no such field."""
    match schema:
        case {"anyOf": [dict(inner), {"type": "null"}], "default": None, **rest}:
            return _field(inner | rest, whole)
        case {"$ref": str(ref), **rest}:
            target = whole.get("$defs", {}).get(ref.removeprefix("#/$defs/"))
            return _field(target | rest, {}) if isinstance(target, dict) else None
        case {"type": ["boolean", "object"]}:  # A tool's confirmation.
            return {"type": "boolean"}
        case {"type": "string" | "integer" | "number" | "boolean" as kind} if kind == "string" or "enum" not in schema:
            return {key: schema[key] for key in _KEPT if schema.get(key) is not None}
    return None
